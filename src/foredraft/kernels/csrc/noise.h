/* The noise of sampling. In PyTorch it takes twenty passes over a vocabulary. */
#pragma once
#include "team.h"

INLINE uvec scramble(uvec bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

/* log((1 + s) / (1 - s)) for |s| < 0.18. */
INLINE vec log_ratio(vec s) {
    vec series = splat(2.f / 9);
    UNROLL for (int n = 7; n > 0; n -= 2) series = madd(series, s * s, splat(2.f / n));
    return series * s;
}

INLINE vec log_positive(vec x) {
    /* x = m * 2^e, with m between the roots of a half and of two. */
    const ivec e = ((ivec)x - 0x3f3504f3) >> 23;
    const vec m = (vec)((uvec)x - ((uvec)e << 23));
    return madd(__builtin_convertvector(e, vec), splat(0.693147181f), log_ratio((m - 1) / (m + 1)));
}

INLINE vec gumbel(const Noise *op, vec ids) {
    const ivec bits = (ivec)scramble(scramble((uvec)ids ^ op->first) + op->second) & 0x7fffffff;
    vec u = (__builtin_convertvector(bits, vec) + 0.5f) * 0x1p-31f;
    u = choose(u < 1, u, splat(1 - 0x1p-24f));
    /* A small u gives the winning noise, and 1 - u would round its bits away. */
    return -log_positive(choose(u < 0.25f, log_ratio(u / (2 - u)), -log_positive(1 - u)));
}

static void run_noise(const Noise *op, int rows, const Worker *me) {
    const Range mine = share(me, rows);
    int at = mine.start;
    for (; at + LANES <= mine.end; at += LANES) store(op->out + at, gumbel(op, load(op->ids + at)));
    vec rest = {0};
    memcpy(&rest, op->ids + at, (mine.end - at) * sizeof(int32_t));
    rest = gumbel(op, rest);
    memcpy(op->out + at, &rest, (mine.end - at) * sizeof(float));
}
