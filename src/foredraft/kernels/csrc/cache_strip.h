/* The inner loop of both halves of attention: a tile of queries by STRIP columns of the KV cache. */
#pragma once
#include "strip.h"

/* Queries, scores and outputs are all laid out as [columns / STRIP, rows, STRIP], so that constant
 * offsets from one pointer reach every row. This is where column `i` of a row is, from its first. */
INLINE ptrdiff_t striped(int i, int rows) {
    return (ptrdiff_t)((unsigned)i / STRIP) * rows * STRIP + (unsigned)i % STRIP;
}

/* sums[r, c] (+)= sum over k < depth of x[r, k] * w[k, c], for k in ascending order. */
typedef struct {
    const float *x;
    const char *w;
    float *sums;
    ptrdiff_t step; /* bytes from k to k + 1 */
    int depth, accumulate;
    const char *ahead; /* memory to fetch meanwhile: as many bytes as are read, but contiguous */
} CacheStrip;

/* dtype, rows and panels are constants at each call, so the sums stay in registers. */
INLINE void cache_tile(const CacheStrip *s, int dtype, int rows, int first_panel, int panels) {
    const int vecs = panels * PANEL_VECS, panel_bytes = PANEL * dtype_size(dtype);
    const ptrdiff_t step = s->step;
    const char *w = s->w + first_panel * panel_bytes;
    const char *ahead = s->ahead + first_panel * panel_bytes * s->depth;
    float *out = s->sums + first_panel * PANEL;

    Sums sums;
    EACH(r, rows, TALL_TILE)
        EACH(v, vecs, 2 * PANEL_VECS)
            sums[r][v] = s->accumulate ? load(out + r * STRIP + v * LANES) : splat(0);

    for (int first = 0; first < s->depth; first += STRIP) {
        const float *x = s->x + first * rows;
        const float *end = x + min(STRIP, s->depth - first);
        for (; x < end; x++, w += step, ahead += panels * panel_bytes) {
            for (int at = 0; at < panels * panel_bytes; at += 64) __builtin_prefetch(ahead + at);
            EACH(p, panels / JOINT, 2) {
                vec weights[JOINT * PANEL_VECS];
                UNROLL for (int j = 0; j < JOINT; j++)
                    load_panel(dtype, w + (p + j) * panel_bytes, weights + j * PANEL_VECS);
                EACH(r, rows, TALL_TILE) add_row(&sums[r][p * PANEL_VECS], x + r * STRIP, weights);
            }
        }
    }

    EACH(r, rows, TALL_TILE)
        EACH(v, vecs, 2 * PANEL_VECS) store(out + r * STRIP + v * LANES, sums[r][v]);
}

#define CACHE_SHAPE(dtype, rows)                                                        \
    static __attribute__((noinline)) void cache_##dtype##_##rows(const CacheStrip *s) { \
        if (takes_both_panels(rows)) cache_tile(s, dtype, rows, 0, 2);                  \
        else for (int p = 0; p < 2; p++) cache_tile(s, dtype, rows, p, 1);              \
    }
#define CACHE_NAME(dtype, rows) cache_##dtype##_##rows,
TALL_ROWS(CACHE_SHAPE, F32) TALL_ROWS(CACHE_SHAPE, F16)

INLINE void cache_strip(const CacheStrip *s, int dtype, int rows) {
    static void (*const shapes[][TALL_TILE])(const CacheStrip *) = {
        {TALL_ROWS(CACHE_NAME, F32)}, {TALL_ROWS(CACHE_NAME, F16)}};
    shapes[dtype == F16][rows - 1](s);
}
