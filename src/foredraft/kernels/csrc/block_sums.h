/* The arithmetic of matmul for block-quantised weights, which both of its inner loops share.
 *
 * Each row is rounded to 8 bits by itself, a sub-block's sum is an integer, and those are added in
 * order: a row's result ignores its company.
 */
#pragma once
#include "blocks.h"

#define BLOCK_TYPES(X) X(Q4_0) X(Q5_0) X(Q8_0) X(Q4_K) X(Q5_K) X(Q6_K)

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

/* The parts of a sub-block that have scales of their own, and so are summed apart. */
INLINE int parts_of(int dtype) { return dtype == Q6_K ? 2 : 1; }

/* What the integer sum of one part starts from. */
INLINE ivec start_of(int dtype, const SubInputs *x, int part) {
    return (has_minimum(dtype) ? 0 : x->start[part]) + (ivec){0};
}

#ifdef HAVE_PAIR_DOT
/* The quads whose pairs of products fit in 16 bits together: 8 * 2 * 15 * 127 < 2^15. */
INLINE int quads_in_16_bits(int bits) { return 8 >> (bits - 4); }
#endif

INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }

/* Scale the integer sums of a sub-block's first and last part, and add them to `sums` [LANES]. */
INLINE void add_scaled(int dtype, ivec first, ivec last, const Scales *w, const SubInputs *x,
                       float *sums) {
    vec sum = load(sums);
    if (dtype == Q6_K) {
        const vec low = to_float(first) * w->scale;
        sum = madd(madd(to_float(last), w->second, low), splat(x->scale), sum);
    } else {
        if (has_minimum(dtype)) sum = madd(w->second, splat(x->total), sum);
        sum = madd(to_float(first), w->scale * x->scale, sum);
    }
    store(sums, sum);
}
