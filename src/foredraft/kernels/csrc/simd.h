/* Each instruction set's vector type, FMA and widening loads. */
#pragma once
#include "ops.h"

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(USE_AVX512)
enum { LANES = 16 };
#elif defined(USE_AVX2)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { PANEL_VECS = PANEL / LANES };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int round_up(int n, int unit) { return (n + unit - 1) / unit * unit; }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}
INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
INLINE vec vmax(vec a, vec b) {
#if defined(USE_AVX512)
    return _mm512_max_ps(a, b);
#elif defined(USE_AVX2)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* Fusing is spelled out, and turned off in the compiler, so that every tile rounds alike. */
INLINE vec madd(vec a, vec b, vec c) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE vec load_f16(const char *from) {
#if defined(USE_AVX512)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(USE_AVX2)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vld1_f16((const float16_t *)from));
#else
    hvec half;
    memcpy(&half, from, sizeof half);
    uvec bits = __builtin_convertvector(half, uvec);
    /* Scaling rebiases the exponent, subnormals included. Weights are finite. */
    vec magnitude = (vec)((bits & 0x7fff) << 13) * 0x1p112f;
    return (vec)((uvec)magnitude | (bits & 0x8000) << 16);
#endif
}

/* Rounds to the nearest fp16, or to the largest: an infinite key or value would spoil every sum. */
INLINE hvec narrow_to_f16(vec x) {
    const vec largest = splat(65504);
    x = choose(x > largest, largest, choose(x < -largest, -largest, x));
#if defined(USE_AVX512)
    return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_AVX2)
    return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (hvec)vcvt_f16_f32(x);
#else
    const uvec sign = (uvec)x >> 16 & 0x8000;
    const vec magnitude = (vec)((uvec)x & 0x7fffffff);
    /* Adding 2^13 times its power of two leaves just the bits that fp16 has. Scaling then rebiases
     * the exponent, subnormals included. */
    const vec rounder = (vec)((uvec)vmax(magnitude, splat(0x1p-14f)) & 0x7f800000) * 0x1p13f;
    const vec rounded = magnitude + rounder - rounder;
    return __builtin_convertvector((uvec)(rounded * 0x1p-112f) >> 13 | sign, hvec);
#endif
}

/* The bytes that a column takes at each step along a plane. */
INLINE int dtype_size(int dtype) { return dtype == F32 || dtype == I8 ? 4 : 2; }

INLINE int groups_of(const Matrix *w) { return round_up(w->inputs, GROUP) / GROUP; }

/* What one strip takes up in each plane. */
INLINE ptrdiff_t strip_bytes(const Matrix *w) {
    const int steps = w->dtype == I8 ? groups_of(w) * GROUP / QUAD : round_up(w->inputs, PHASES);
    return (ptrdiff_t)steps / PHASES * PANEL * dtype_size(w->dtype);
}

/* Widen the PANEL weights that one input has in one panel. */
INLINE void load_panel(int dtype, const char *from, vec *to) {
    if (dtype == BF16) {
#ifdef USE_AVX512
        /* Both halves get all eight words. One then keeps their low columns, and one their high. */
        const __m512i pairs = _mm512_broadcast_i32x8(_mm256_loadu_si256((const __m256i *)from));
        const ivec word = {0, 4, 8, 12, 0, 4, 8, 12, 2, 6, 10, 14, 2, 6, 10, 14};
        to[0] = (vec)_mm512_shuffle_epi8(pairs, (__m512i)(word * 0x01010000 + 0x01008080));
#endif
        UNROLL for (int v = 0; v < PANEL_VECS / 2; v++) {
            uvec pairs = (uvec)load(from + v * sizeof(vec));
            to[v] = (vec)(pairs << 16);
            to[v + PANEL_VECS / 2] = (vec)(pairs & 0xffff0000u);
        }
    } else {
        UNROLL for (int v = 0; v < PANEL_VECS; v++)
            to[v] = dtype == F16 ? load_f16(from + v * sizeof(hvec)) : load(from + v * sizeof(vec));
    }
}

INLINE float sum_lanes(vec v) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

/* Unlike a sum of floats, these two are the same in any order, so each set takes its fastest. */
INLINE float max_lane(vec v) {
#if defined(USE_AVX512)
    return _mm512_reduce_max_ps(v);
#elif defined(USE_AVX2)
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
#else
    float best = v[0];
    UNROLL for (int i = 1; i < LANES; i++) best = v[i] > best ? v[i] : best;
    return best;
#endif
}

INLINE int32_t sum_int_lanes(ivec v) {
#if defined(USE_AVX512)
    return _mm512_reduce_add_epi32((__m512i)v);
#elif defined(USE_AVX2)
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128((__m256i)v),
                                 _mm256_extracti128_si256((__m256i)v, 1));
    half = _mm_add_epi32(half, _mm_unpackhi_epi64(half, half));
    return _mm_cvtsi128_si32(half) + _mm_extract_epi32(half, 1);
#else
    return v[0] + v[1] + v[2] + v[3];
#endif
}

/* e^x for x <= 0, and exactly 0 below -87, so that a masked key adds nothing to any sum. */
INLINE vec exp_nonpositive(vec x) {
    const vec rounder = splat(0x1.8p23f); /* adding it leaves an integer in the low bits */
    vec shifted = madd(x, splat(1.44269504f), rounder);
    vec n = shifted - rounder;
    /* x = n ln 2 + r, with ln 2 in two parts so that r keeps its precision. */
    vec r = madd(n, splat(-1.42860677e-6f), madd(n, splat(-0.693145752f), x));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = madd(series, r, splat(taylor[i]));
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return choose(x < splat(-87), splat(0), series * power);
}
