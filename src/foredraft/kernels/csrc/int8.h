/* The inner loop of matmul for 8-bit weights. Each row is rounded to 8 bits by itself, and sums
 * within a group are integers, so a row's result still ignores its company. */
#pragma once
#include "strip.h"

typedef struct {
    int32_t quads[GROUP / QUAD];
    float scale;
    int32_t start; /* what a sum of this group's products starts from */
} Group;

enum { GROUP_FLOATS = sizeof(Group) / sizeof(float) };
enum { AT_ONCE = LANES == PANEL ? 2 : 1 }; /* vectors of columns whose sums fit in registers */

typedef int8_t bvec __attribute__((vector_size(LANES)));

#if (defined(USE_AVX2) || defined(USE_AVX512)) && !defined(USE_VNNI)
#define HAVE_PAIR_DOT
typedef int16_t svec __attribute__((vector_size(4 * LANES)));

/* The products of w's unsigned bytes with x's signed ones, added in pairs. It saturates. */
INLINE svec pair_products(ivec w, ivec x) {
#ifdef USE_AVX512
    return (svec)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
#else
    return (svec)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
#endif
}

INLINE svec pair_dot(ivec w, int32_t x) { return pair_products(w, x + (ivec){0}); }

INLINE ivec add_pairs(svec pairs) {
#ifdef USE_AVX512
    return (ivec)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#else
    return (ivec)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#endif
}
#endif

/* sums + the products of the four bytes in each lane of w with those of x. */
#if defined(USE_VNNI)
enum { WEIGHT_SHIFT = 128 }; /* the instruction wants one side unsigned */
INLINE ivec load_quads(const char *from) { return (ivec)load(from) ^ (int32_t)0x80808080; }
INLINE ivec dot(ivec sums, ivec w, int32_t x) {
#ifdef USE_AVX512
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, _mm512_set1_epi32(x));
#else
    return (ivec)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)w, _mm256_set1_epi32(x));
#endif
}
#else
enum { WEIGHT_SHIFT = 0 };
INLINE ivec load_quads(const char *from) { return (ivec)load(from); }
INLINE ivec dot(ivec sums, ivec w, int32_t x) {
#if defined(USE_AVX512)
    /* With the signs moved to x, a pair of products cannot overflow 16 bits. */
    const __m512i all = _mm512_set1_epi32(x), zero = _mm512_setzero_si512();
    const __m512i signed_x = _mm512_mask_sub_epi8(all, _mm512_movepi8_mask((__m512i)w), zero, all);
    return sums + add_pairs(pair_products((ivec)_mm512_abs_epi8((__m512i)w), (ivec)signed_x));
#elif defined(USE_AVX2)
    const __m256i signed_x = _mm256_sign_epi8(_mm256_set1_epi32(x), (__m256i)w);
    return sums + add_pairs(pair_products((ivec)_mm256_abs_epi8((__m256i)w), (ivec)signed_x));
#elif defined(USE_DOTPROD) || defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, (int8x16_t)w, (int8x16_t)vdupq_n_s32(x));
#elif defined(__aarch64__)
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)vdupq_n_s32(x);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(a, b)));
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8)
        sums += ((ivec)((uvec)w << shift) >> 24) * ((int32_t)((uint32_t)x << shift) >> 24);
    return sums;
#endif
}
#endif

INLINE void store_bytes(char *to, ivec values) {
#if defined(USE_AVX2) /* a compiler would narrow them one at a time */
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                          _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(words, words));
#else
    const bvec bytes = __builtin_convertvector(values, bvec);
    memcpy(to, &bytes, sizeof bytes);
#endif
}

/* Round `count` inputs to whole numbers from -127 to 127, as vectors and as bytes. Returns their
 * scale. */
INLINE float round_to_bytes(const float *x, int count, ivec *rounded, void *bytes) {
    vec peaks = splat(0);
    UNROLL for (int i = 0; i < count; i += LANES)
        peaks = vmax((vec)((uvec)load(x + i) & 0x7fffffff), peaks);
    const float peak = max_lane(peaks), factor = peak > 1e-30f ? 127 / peak : 0;
    const vec rounder = splat(0x1.8p23f); /* adding it leaves an integer in the low bits */
    UNROLL for (int v = 0; v < count / LANES; v++) {
        rounded[v] = (ivec)(load(x + v * LANES) * factor + rounder) - (ivec)rounder;
        store_bytes((char *)bytes + v * LANES, rounded[v]);
    }
    return peak / 127;
}

/* `x` is padded with zeros to whole groups. */
static void round_row(const float *x, int groups, Group *out) {
    for (; groups--; x += GROUP, out++) {
        ivec rounded[GROUP / LANES], total = {0};
        out->scale = round_to_bytes(x, GROUP, rounded, out->quads);
        UNROLL for (int v = 0; v < GROUP / LANES; v++) total += rounded[v];
        out->start = -WEIGHT_SHIFT * sum_int_lanes(total);
    }
}

/* Here x holds groups, and depth counts them. `rows` is a constant at each call. */
INLINE void tile_i8(const Strip *s, const char *scales, int rows) {
    const Group *x = (const Group *)s->x;
    const char *w = s->w;
    ptrdiff_t lead = s->ahead - w;
    EACH(r, rows, TILE) memset(s->sums + r * STRIP, 0, STRIP * sizeof(float));

    enum { STEPS = GROUP / QUAD / PHASES, STEP = PANEL * QUAD };
    for (int g = 0; g < s->depth; g++, x++, w += STEPS * STEP, scales += 2 * STRIP) {
        vec scale[2 * PANEL_VECS];
        __builtin_prefetch(scales + 512);
        UNROLL for (int p = 0; p < 2; p++)
            load_panel(BF16, scales + p * 2 * PANEL, scale + p * PANEL_VECS);

        for (int first = 0; first < 2 * PANEL_VECS; first += AT_ONCE) {
            ivec sums[TILE][AT_ONCE];
            EACH(r, rows, TILE) EACH(v, AT_ONCE, 2) sums[r][v] = x[r * s->depth].start + (ivec){0};
            for (int step = 0; step < STEPS; step++)
                UNROLL for (int k = 0; k < PHASES; k++)
                    EACH(v, AT_ONCE, 2) {
                        const int panel = (first + v) / PANEL_VECS, part = (first + v) % PANEL_VECS;
                        const char *from = w + panel * s->panel_stride + k * s->phase_stride +
                                           step * STEP + part * sizeof(vec);
                        __builtin_prefetch(from + lead + step * (s->ahead_step - STEP));
                        const ivec weights = load_quads(from);
                        EACH(r, rows, TILE)
                            sums[r][v] =
                                dot(sums[r][v], weights, x[r * s->depth].quads[step * PHASES + k]);
                    }
            EACH(r, rows, TILE) EACH(v, AT_ONCE, 2) {
                float *out = s->sums + r * STRIP + (first + v) * LANES;
                const vec both = scale[first + v] * x[r * s->depth].scale;
                store(out, madd(__builtin_convertvector(sums[r][v], vec), both, load(out)));
            }
        }
        lead += STEPS * (s->ahead_step - STEP);
    }
}

#define SHAPE_I8(dtype, rows)                                                            \
    static __attribute__((noinline)) void dtype##_##rows(const Strip *s, const char *scales) { \
        tile_i8(s, scales, rows);                                                        \
    }
ALL_ROWS(SHAPE_I8, I8)

INLINE void strip_i8(const Strip *s, const char *scales, int rows) {
    static void (*const shapes[])(const Strip *, const char *) = {ALL_ROWS(NAME, I8)};
    shapes[rows - 1](s, scales);
}
