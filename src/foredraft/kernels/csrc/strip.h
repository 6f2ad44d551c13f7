/* The inner loop of matmul and of both halves of attention: up to TILE rows by STRIP columns. */
#pragma once
#include "simd.h"

/* sums[r, c] (+)= sum over k < depth of x[r, k] * w[k, c], for k in ascending order. */
typedef struct {
    const float *x;
    const char *w;
    float *sums;
    ptrdiff_t x_stride, sums_stride; /* floats from one row to the next */
    /* Bytes from k to k + 1, from k to k + PHASES, and from the first panel to the second. */
    ptrdiff_t phase_stride, step, panel_stride;
    int depth, accumulate;
    /* Memory to fetch while the arithmetic runs. It is laid out as w is, but has its own step. */
    const char *ahead;
    ptrdiff_t ahead_step;
} Strip;

typedef vec Sums[TILE][2 * PANEL_VECS];

/* Add one input's products to the sums of one panel. */
INLINE void add_products(Sums sums, int dtype, int rows, int panel, const float *x,
                         ptrdiff_t x_stride, const char *w) {
    vec weights[PANEL_VECS];
    load_panel(dtype, w, weights);
    UNROLL for (int r = 0; r < rows; r++) {
        const vec input = splat(x[r * x_stride]);
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            vec *sum = &sums[r][panel * PANEL_VECS + v];
            *sum = madd(input, weights[v], *sum);
        }
    }
    /* Keeps the compiler from hoisting later loads, which would push sums out of registers. */
    __asm__ volatile("" ::: "memory");
}

/* dtype, rows and panels are constants at each call, so the sums stay in registers. */
INLINE void tile(const Strip *s, int dtype, int rows, int first_panel, int panels) {
    const int vecs = panels * PANEL_VECS;
    const ptrdiff_t x_stride = s->x_stride, phase_stride = s->phase_stride;
    const ptrdiff_t panel_stride = s->panel_stride, ahead_step = s->ahead_step;
    const ptrdiff_t step = dtype == F32 ? s->step : 2 * PANEL;
    const char *w = s->w + first_panel * panel_stride;
    const char *ahead = s->ahead + first_panel * panel_stride;
    const float *x = s->x, *whole = x + s->depth / PHASES * PHASES;
    float *out = s->sums + first_panel * PANEL;

    Sums sums;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++)
            sums[r][v] = s->accumulate ? load(out + r * s->sums_stride + v * LANES) : splat(0);

    for (; x < whole; x += PHASES, w += step, ahead += ahead_step) {
        /* Opaque, or the compiler keeps an offset for every address and runs out of registers. */
        __asm__("" : "+r"(x), "+r"(w), "+r"(ahead));
        UNROLL for (int k = 0; k < PHASES; k++)
            UNROLL for (int p = 0; p < panels; p++) {
                const ptrdiff_t plane = k * phase_stride + p * panel_stride;
                __builtin_prefetch(ahead + plane);
                add_products(sums, dtype, rows, p, x + k, x_stride, w + plane);
            }
    }
    for (; x < s->x + s->depth; x++, w += phase_stride)
        UNROLL for (int p = 0; p < panels; p++)
            add_products(sums, dtype, rows, p, x, x_stride, w + p * panel_stride);

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++)
            store(out + r * s->sums_stride + v * LANES, sums[r][v]);
}

/* Few rows take both panels at once, to have enough independent sums to hide FMA latency. */
#define STRIP_CASES(dtype)                                                          \
    switch (rows) {                                                                 \
    case 1: tile(s, dtype, 1, 0, 2); break;                                         \
    case 2: tile(s, dtype, 2, 0, 2); break;                                         \
    case 3: tile(s, dtype, 3, 0, 2); break;                                         \
    case 4: for (int p = 0; p < 2; p++) tile(s, dtype, 4, p, 1); break;             \
    case 5: for (int p = 0; p < 2; p++) tile(s, dtype, 5, p, 1); break;             \
    default: for (int p = 0; p < 2; p++) tile(s, dtype, TILE, p, 1);                \
    }

static __attribute__((noinline)) void strip(const Strip *s, int dtype, int rows) {
    if (dtype == BF16) STRIP_CASES(BF16)
    else if (dtype == F16) STRIP_CASES(F16)
    else STRIP_CASES(F32)
}
