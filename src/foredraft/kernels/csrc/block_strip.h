/* The inner loop of matmul for block-quantised weights.
 *
 * A sub-block is unpacked into registers once, and every row then passes by it, so a further token
 * costs only its dot products.
 */
#pragma once
#include "block_sums.h"

/* The vectors of columns that share each broadcast of an input, and the rows that are interleaved
 * to hide the dot product's latency. Both are as many as the registers hold. */
#if defined(USE_AVX512) || defined(__aarch64__)
enum { SUB_VECS = 2 };
#else
enum { SUB_VECS = 1 };
#endif
#if defined(USE_AVX2) && defined(USE_VNNI)
enum { SUB_ROWS = 3 };
#else
enum { SUB_ROWS = 2 };
#endif

typedef ivec Dots[SUB_ROWS][SUB_VECS];

/* Add the products of `count` quads from `first` on. */
INLINE void add_dots(Dots dots, int bits, const Sub *w, const SubInputs *x, int rows, int first,
                     int count) {
#ifdef HAVE_PAIR_DOT
    if (bits < 8) {
        const int at_once = min(count, quads_in_16_bits(bits));
        UNROLL for (int start = first; start < first + count; start += at_once)
            EACH(r, rows, SUB_ROWS) EACH(v, SUB_VECS, 2) {
                svec pairs = pair_dot(w[v].quads[start], x[r].quads[start]);
                UNROLL for (int k = start + 1; k < start + at_once; k++) {
                    pairs += pair_dot(w[v].quads[k], x[r].quads[k]);
                    __asm__("" : "+v"(pairs)); /* or GCC sums as a tree, and spills */
                }
                dots[r][v] += add_pairs(pairs);
            }
        return;
    }
#endif
    UNROLL for (int k = first; k < first + count; k++)
        EACH(r, rows, SUB_ROWS) EACH(v, SUB_VECS, 2)
            dots[r][v] = dot(dots[r][v], w[v].quads[k], x[r].quads[k]);
}

/* sums[r] += x[r] . w, for up to SUB_ROWS rows. `dtype` and `rows` are constants at each call. */
INLINE void add_sub(int dtype, const Sub *w, const SubInputs *x, int rows, float *sums) {
    const int bits = format_of(dtype).bits;
    const int parts = parts_of(dtype);
    Dots dots[2];
    EACH(part, parts, 2) {
        EACH(r, rows, SUB_ROWS) EACH(v, SUB_VECS, 2) dots[part][r][v] = start_of(dtype, &x[r], part);
        add_dots(dots[part], bits, w, x, rows, part * SUB_QUADS / parts, SUB_QUADS / parts);
    }
    EACH(r, rows, SUB_ROWS) EACH(v, SUB_VECS, 2)
        add_scaled(dtype, dots[0][r][v], dots[parts - 1][r][v], &w[v].scales, &x[r],
                   sums + r * STRIP + v * LANES);
}

/* Bytes fetched ahead: far enough into L2 to cover the memory's latency, and then into L1. On a
 * Xeon that is about 5% faster than one fetch into L1, at any distance. */
enum { FAR_LEAD = 9216, NEAR_LEAD = 1024 };
enum { INTO_L2 = 2 }; /* the locality that __builtin_prefetch takes */

/* sums [rows, STRIP] = x [sub-blocks, rows] times one strip of weights. */
INLINE void block_tile(int dtype, const char *data, int blocks, const SubInputs *x, int rows,
                       float *sums) {
    const int subs = format_of(dtype).subs, columns = SUB_VECS * LANES;
    /* Fetching is spread evenly through the arithmetic, so that each hides the other. */
    const int fetched = block_bytes(dtype) / (subs * STRIP / columns);
    memset(sums, 0, (size_t)rows * STRIP * sizeof(float));
    for (; blocks--; data += block_bytes(dtype), x += subs * rows) {
        const char *ahead = data;
        for (int column = 0; column < STRIP; column += columns) {
            Block block[SUB_VECS];
            EACH(v, SUB_VECS, 2) block[v] = open_block(dtype, data, column + v * LANES);
            const SubInputs *inputs = x;
            EACH(sub, subs, 8) {
                UNROLL for (int at = 0; at < fetched; at += 64) {
                    __builtin_prefetch(ahead + FAR_LEAD + at, 0, INTO_L2);
                    __builtin_prefetch(ahead + NEAR_LEAD + at);
                }
                ahead += fetched;
                Sub w[SUB_VECS];
                EACH(v, SUB_VECS, 2) w[v] = unpack(dtype, &block[v], sub);
                float *out = sums + column;
                int left = rows;
                for (; left >= SUB_ROWS; left -= SUB_ROWS) {
                    add_sub(dtype, w, inputs, SUB_ROWS, out);
                    inputs += SUB_ROWS;
                    out += SUB_ROWS * STRIP;
                }
                for (; left; left--) {
                    add_sub(dtype, w, inputs++, 1, out);
                    out += STRIP;
                }
            }
        }
    }
}

#define BLOCK_SHAPE(dtype)                                                                       \
    static __attribute__((noinline)) void tile_##dtype(const char *data, int blocks,             \
                                                       const SubInputs *x, int rows, float *sums) { \
        block_tile(dtype, data, blocks, x, rows, sums);                                          \
    }
#define BLOCK_NAME(dtype) tile_##dtype,
BLOCK_TYPES(BLOCK_SHAPE)

INLINE void block_strip(const Matrix *w, int index, const SubInputs *x, int rows, float *sums) {
    static void (*const tiles[])(const char *, int, const SubInputs *, int, float *) = {
        BLOCK_TYPES(BLOCK_NAME)};
    const char *data = w->data + (ptrdiff_t)index * blocks_of(w) * block_bytes(w->dtype);
    tiles[w->dtype - Q4_0](data, blocks_of(w), x, rows, sums);
}
