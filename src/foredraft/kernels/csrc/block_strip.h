/* The inner loop of matmul for block-quantised weights.
 *
 * A sub-block is unpacked into registers once, and every row then passes by it, so a further token
 * costs only its dot products. Each row is rounded to 8 bits by itself, a sub-block's sum is an
 * integer, and those are added in order: a row's result ignores its company.
 */
#pragma once
#include "blocks.h"

/* One row's SUB inputs, rounded. */
typedef struct {
    int32_t quads[SUB_QUADS];
    float scale;
    union {
        float total;      /* with a minimum: the sum of the rounded inputs, which multiplies it */
        int32_t start[2]; /* else: what takes the weights' offset off the sum, or off each half's */
    };
} SubInputs;

/* Rounds one row. Its sub-blocks are written `stride` apart, so that those of all rows lie together. */
static void round_subs(const Matrix *w, const float *x, SubInputs *out, ptrdiff_t stride) {
    const int offset = format_of(w->dtype).offset;
    for (const float *end = x + w->inputs; x < end; x += SUB, out += stride) {
        ivec rounded[SUB / LANES];
        out->scale = round_to_bytes(x, SUB, rounded, out->quads);
        ivec halves[2] = {0};
        UNROLL for (int v = 0; v < SUB / LANES; v++) halves[v * LANES / (SUB / 2)] += rounded[v];
        if (w->dtype == Q6_K) {
            out->start[0] = -offset * sum_int_lanes(halves[0]);
            out->start[1] = -offset * sum_int_lanes(halves[1]);
        } else if (has_minimum(w->dtype)) {
            out->total = out->scale * sum_int_lanes(halves[0] + halves[1]);
        } else {
            out->start[0] = -offset * sum_int_lanes(halves[0] + halves[1]);
        }
    }
}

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
        /* So many pairs of products fit in 16 bits: 8 * 2 * 15 * 127 < 2^15. */
        const int at_once = min(count, 8 >> (bits - 4));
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

INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }

/* sums[r] += x[r] . w, for up to SUB_ROWS rows. `dtype` and `rows` are constants at each call. */
INLINE void add_sub(int dtype, const Sub *w, const SubInputs *x, int rows, float *sums) {
    const int bits = format_of(dtype).bits;
    const int parts = dtype == Q6_K ? 2 : 1; /* that have scales of their own */
    Dots dots[2];
    EACH(part, parts, 2) {
        EACH(r, rows, SUB_ROWS) EACH(v, SUB_VECS, 2)
            dots[part][r][v] = (has_minimum(dtype) ? 0 : x[r].start[part]) + (ivec){0};
        add_dots(dots[part], bits, w, x, rows, part * SUB_QUADS / parts, SUB_QUADS / parts);
    }
    EACH(r, rows, SUB_ROWS) EACH(v, SUB_VECS, 2) {
        float *at = sums + r * STRIP + v * LANES;
        vec sum = load(at);
        if (dtype == Q6_K) {
            const vec low = to_float(dots[0][r][v]) * w[v].scale;
            sum = madd(madd(to_float(dots[1][r][v]), w[v].second, low), splat(x[r].scale), sum);
        } else {
            if (has_minimum(dtype)) sum = madd(w[v].second, splat(x[r].total), sum);
            sum = madd(to_float(dots[0][r][v]), w[v].scale * x[r].scale, sum);
        }
        store(at, sum);
    }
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
#define BLOCK_TYPES(X) X(Q4_0) X(Q5_0) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K)
BLOCK_TYPES(BLOCK_SHAPE)

INLINE void block_strip(const Matrix *w, int index, const SubInputs *x, int rows, float *sums) {
    static void (*const tiles[])(const char *, int, const SubInputs *, int, float *) = {
        BLOCK_TYPES(BLOCK_NAME)};
    const char *data = w->data + (ptrdiff_t)index * blocks_of(w) * block_bytes(w->dtype);
    tiles[w->dtype - Q4_0](data, blocks_of(w), x, rows, sums);
}
