/* The inner loop of matmul and of both halves of attention: up to TILE rows by STRIP columns. */
#pragma once
#include "simd.h"

/* sums[r, c] (+)= sum over k < depth of x[r, k] * w[k, c], for k in ascending order. */
typedef struct {
    const float *x;
    const char *w;
    float *sums;
    ptrdiff_t x_stride, sums_stride;  /* floats from one row to the next */
    ptrdiff_t w_stride, panel_stride; /* bytes to the next k, and to the second panel */
    int depth, accumulate;
    /* Memory to fetch while the arithmetic runs, spread evenly over it. */
    const char *ahead;
    ptrdiff_t ahead_bytes;
} Strip;

/* dtype, rows and panels are constants at each call, so the sums stay in registers. */
INLINE void tile(const Strip *s, int dtype, int rows, int first_panel, int panels) {
    const int vecs = panels * PANEL_VECS;
    const ptrdiff_t w_stride = dtype == F32 ? s->w_stride : 2 * PANEL;
    const ptrdiff_t x_stride = s->x_stride, panel_stride = s->panel_stride;
    const ptrdiff_t step = s->ahead_bytes * panels / (2 * s->depth);
    const char *ahead = s->ahead + first_panel * s->ahead_bytes / 2;
    const char *w = s->w + first_panel * panel_stride;
    float *out = s->sums + first_panel * PANEL;

    vec sums[TILE][2 * PANEL_VECS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++)
            sums[r][v] = s->accumulate ? load(out + r * s->sums_stride + v * LANES) : splat(0);

    _Pragma("GCC unroll 2") for (const float *x = s->x, *end = x + s->depth; x < end; x++) {
        __builtin_prefetch(ahead, 0, 2);
        if (dtype == F32 && panels == 2) __builtin_prefetch(ahead + 64, 0, 2);
        UNROLL for (int p = 0; p < panels; p++) {
            vec weights[PANEL_VECS];
            load_panel(dtype, w + p * panel_stride, weights);
            UNROLL for (int r = 0; r < rows; r++) {
                vec input = splat(x[r * x_stride]);
                UNROLL for (int v = 0; v < PANEL_VECS; v++) {
                    vec *sum = &sums[r][p * PANEL_VECS + v];
                    *sum = madd(input, weights[v], *sum);
                }
            }
#ifdef USE_AVX2
            /* Reloading an input is free; keeping it for the second panel would spill a sum. */
            __asm__("" : "+r"(x));
#endif
        }
        w += w_stride;
        ahead += step;
    }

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
