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

/* A constant bound lets Clang unroll before it inlines, in time to keep the sums in registers. */
#define EACH(i, count, most) UNROLL for (int i = 0; i < (most); i++) if (i < (count))

/* Left alone, a compiler keeps an offset for every address and runs out of registers. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

#if defined(USE_AVX2) && !defined(__clang__)
/* A full tile takes 15 of the 16 registers, and GCC then spills sums, which costs a fifth of the
 * speed. These two steps leave it no choices to make. */
INLINE void widen(int dtype, const char *w, vec *to) {
    static const ivec high = {-65536, -65536, -65536, -65536, -65536, -65536, -65536, -65536};
    if (dtype != BF16) load_panel(dtype, w, to);
    else __asm__ volatile("vmovdqu %2, %1; vpslld $16, %1, %0; vpand %3, %1, %1"
                          : "=x"(to[0]), "=x"(to[1]) : "m"(*(const char(*)[32])w), "m"(high));
}

INLINE void add_row(vec *sums, const float *input, const vec *w) {
    __asm__ volatile("vbroadcastss %2, %%ymm15;"
                     "vfmadd231ps %3, %%ymm15, %0; vfmadd231ps %4, %%ymm15, %1"
                     : "+x"(sums[0]), "+x"(sums[1]) : "m"(*input), "x"(w[0]), "x"(w[1]) : "xmm15");
}
#else
#define widen load_panel

INLINE void add_row(vec *sums, const float *input, const vec *w) {
    UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[v] = madd(splat(*input), w[v], sums[v]);
}
#endif

/* Add one input's products to the sums of one panel. Rows 0 to 2 are at x[0], the rest at x[1]. */
INLINE void add_products(Sums sums, int dtype, int rows, int panel, const float *x[2], int k,
                         ptrdiff_t x_stride, const char *w) {
    vec weights[PANEL_VECS];
    widen(dtype, w, weights);
    EACH(r, rows, TILE) {
        OPAQUE(x[r / 3]);
        add_row(&sums[r][panel * PANEL_VECS], x[r / 3] + r % 3 * x_stride + k, weights);
    }
}

/* dtype, rows and panels are constants at each call, so the sums stay in registers. */
INLINE void tile(const Strip *s, int dtype, int rows, int first_panel, int panels) {
    const int vecs = panels * PANEL_VECS;
    const ptrdiff_t x_stride = s->x_stride, phase_stride = s->phase_stride;
    const ptrdiff_t panel_stride = s->panel_stride;
    const ptrdiff_t step = dtype == F32 ? s->step : 2 * PANEL;
    const char *w = s->w + first_panel * panel_stride;
    const ptrdiff_t lead_step = s->ahead_step - step;
    ptrdiff_t lead = s->ahead - s->w;
    const float *x[2] = {s->x, s->x + (rows > 3 ? 3 * x_stride : 0)};
    const float *whole = s->x + s->depth / PHASES * PHASES;
    float *out = s->sums + first_panel * PANEL;

    Sums sums;
    EACH(r, rows, TILE)
        EACH(v, vecs, 2 * PANEL_VECS)
            sums[r][v] = s->accumulate ? load(out + r * s->sums_stride + v * LANES) : splat(0);

    for (; x[0] < whole; x[0] += PHASES, x[1] += PHASES, w += step, lead += lead_step) {
        const char *plane[2] = {w, w + panel_stride};
        UNROLL for (int k = 0; k < PHASES; k++)
            EACH(p, panels, 2) {
                OPAQUE(plane[p]);
                __builtin_prefetch(plane[p] + lead);
                add_products(sums, dtype, rows, p, x, k, x_stride, plane[p]);
                plane[p] += phase_stride;
            }
    }
    for (int k = 0; k < s->depth % PHASES; k++, w += phase_stride)
        EACH(p, panels, 2)
            add_products(sums, dtype, rows, p, x, k, x_stride, w + p * panel_stride);

    EACH(r, rows, TILE)
        EACH(v, vecs, 2 * PANEL_VECS)
            store(out + r * s->sums_stride + v * LANES, sums[r][v]);
}

/* Few rows take both panels at once, to have enough independent sums to hide FMA latency, and
 * with AVX-512 all rows have the registers to.
 * Each shape is a function of its own, so that it has the registers to itself. */
#define SHAPE(dtype, rows)                                                   \
    static __attribute__((noinline)) void dtype##_##rows(const Strip *s) {   \
        if (rows <= TILE / 2 || PANEL_VECS == 1) tile(s, dtype, rows, 0, 2); \
        else for (int p = 0; p < 2; p++) tile(s, dtype, rows, p, 1);         \
    }
#define NAME(dtype, rows) dtype##_##rows,
#define ALL_ROWS(X, dtype) X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4) X(dtype, 5) X(dtype, 6)
#define ALL_SHAPES(X) ALL_ROWS(X, F32) ALL_ROWS(X, BF16) ALL_ROWS(X, F16)

ALL_SHAPES(SHAPE)

INLINE void strip(const Strip *s, int dtype, int rows) {
    static void (*const shapes[])(const Strip *) = {ALL_SHAPES(NAME)};
    shapes[dtype * TILE + rows - 1](s);
}
