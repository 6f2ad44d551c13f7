/* The inner loop of matmul for floating-point weights: a tile of rows by STRIP columns. */
#pragma once
#include "simd.h"

/* 16-bit weights have the tallest tiles that the registers hold, so as to be widened less often. */
#ifdef USE_AVX512
enum { TALL_TILE = 2 * TILE };
#else
enum { TALL_TILE = TILE };
#endif

/* sums[r, c] = sum over k < depth of x[r, k] * w[k, c], for k in ascending order.
 * For 16-bit weights x is interleaved, as [depth / PHASES, rows, PHASES], so that one pointer and
 * constant offsets reach every row. */
typedef struct {
    const float *x;
    const char *w;
    float *sums; /* [rows, STRIP] */
    ptrdiff_t x_stride; /* floats from one row to the next */
    /* Bytes from k to k + 1, from k to k + PHASES, and from the first panel to the second. */
    ptrdiff_t phase_stride, step, panel_stride;
    int depth;
    /* Memory to fetch while the arithmetic runs. It is laid out as w is, but has its own step. */
    const char *ahead;
    ptrdiff_t ahead_step;
} Strip;

typedef vec Sums[TALL_TILE][2 * PANEL_VECS];

enum { JOINT = PANEL_VECS == 1 ? 2 : 1 }; /* panels that share each broadcast of an input */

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
    const vec x = splat(*input);
    UNROLL for (int v = 0; v < JOINT * PANEL_VECS; v++) sums[v] = madd(x, w[v], sums[v]);
}
#endif

/* Add input k's products to the sums of JOINT panels. With a stride, rows 3 to 5 are at x[1]. */
INLINE void add_products(Sums sums, int dtype, int rows, int panel, const float *x[2], int k,
                         ptrdiff_t x_stride, const char *const *w) {
    vec weights[JOINT * PANEL_VECS];
    UNROLL for (int p = 0; p < JOINT; p++) widen(dtype, w[panel + p], weights + p * PANEL_VECS);
    EACH(r, rows, TALL_TILE) {
        const int half = dtype == F32 && r >= 3;
        OPAQUE(x[half]);
        add_row(&sums[r][panel * PANEL_VECS], x[half] + (r - 3 * half) * x_stride + k, weights);
    }
}

/* dtype, rows and panels are constants at each call, so the sums stay in registers. */
INLINE void tile(const Strip *s, int dtype, int rows, int first_panel, int panels) {
    const int vecs = panels * PANEL_VECS;
    const ptrdiff_t x_stride = dtype == F32 ? s->x_stride : PHASES;
    const ptrdiff_t x_step = dtype == F32 ? PHASES : rows * PHASES;
    const ptrdiff_t phase_stride = s->phase_stride, panel_stride = s->panel_stride;
    const ptrdiff_t step = dtype == F32 ? s->step : 2 * PANEL;
    const char *w = s->w + first_panel * panel_stride;
    const ptrdiff_t lead_step = s->ahead_step - step;
    ptrdiff_t lead = s->ahead - s->w;
    const float *x[2] = {s->x, s->x + (rows > 3 ? 3 * x_stride : 0)};
    const float *whole = s->x + s->depth / PHASES * x_step;
    float *out = s->sums + first_panel * PANEL;

    Sums sums;
    EACH(r, rows, TALL_TILE)
        EACH(v, vecs, 2 * PANEL_VECS) sums[r][v] = splat(0);

    for (; x[0] < whole; x[0] += x_step, x[1] += x_step, w += step, lead += lead_step) {
        const char *plane[2] = {w, w + panel_stride};
        UNROLL for (int k = 0; k < PHASES; k++)
            EACH(p, panels, 2) {
                OPAQUE(plane[p]);
                __builtin_prefetch(plane[p] + lead);
                if ((p + 1) % JOINT) continue;
                add_products(sums, dtype, rows, p + 1 - JOINT, x, k, x_stride, plane);
                UNROLL for (int j = 0; j < JOINT; j++) plane[p - j] += phase_stride;
            }
    }
    for (int k = 0; k < s->depth % PHASES; k++, w += phase_stride)
        EACH(p, panels / JOINT, 2)
            add_products(sums, dtype, rows, p, x, k, x_stride, (const char *[]){w, w + panel_stride});

    EACH(r, rows, TALL_TILE)
        EACH(v, vecs, 2 * PANEL_VECS)
            store(out + r * STRIP + v * LANES, sums[r][v]);
}

/* Few rows take both panels at once, to have enough independent sums to hide FMA latency, and
 * with AVX-512 all rows have the registers to. */
#define takes_both_panels(rows) ((rows) <= TILE / 2 || PANEL_VECS == 1)

/* Each shape is a function of its own, so that it has the registers to itself. */
#define SHAPE(dtype, rows)                                                   \
    static __attribute__((noinline)) void dtype##_##rows(const Strip *s) {   \
        if (takes_both_panels(rows)) tile(s, dtype, rows, 0, 2);             \
        else for (int p = 0; p < 2; p++) tile(s, dtype, rows, p, 1);         \
    }
#define NAME(dtype, rows) dtype##_##rows,
#define ALL_ROWS(X, dtype) X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4) X(dtype, 5) X(dtype, 6)
#ifdef USE_AVX512
#define TALL_ROWS(X, dtype) \
    ALL_ROWS(X, dtype) X(dtype, 7) X(dtype, 8) X(dtype, 9) X(dtype, 10) X(dtype, 11) X(dtype, 12)
#else
#define TALL_ROWS ALL_ROWS
#endif

ALL_ROWS(SHAPE, F32) TALL_ROWS(SHAPE, BF16) TALL_ROWS(SHAPE, F16)

INLINE void strip(const Strip *s, int dtype, int rows) {
    static void (*const shapes[][TALL_TILE])(const Strip *) = {
        {ALL_ROWS(NAME, F32)}, {TALL_ROWS(NAME, BF16)}, {TALL_ROWS(NAME, F16)}};
    shapes[dtype][rows - 1](s);
}
