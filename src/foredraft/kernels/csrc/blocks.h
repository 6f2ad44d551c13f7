/* GGUF's block-quantised types: where a block's fields lie once packed, and what they mean.
 *
 * Packing only transposes. A strip's block holds the blocks of STRIP columns: first each of their
 * fp16 fields, as [STRIP], then each 32-bit word of the rest, as [STRIP]. So a vector holds the same
 * word of LANES columns, and a lane is decoded as one block of the file would be.
 */
#pragma once
#include "int8.h"

enum {
    SUB = 32,             /* inputs in a sub-block, which is unpacked at once */
    SUB_QUADS = SUB / QUAD,
    HALF_BYTES = STRIP * 2, /* one fp16 field of a strip's block */
    WORD_BYTES = STRIP * 4, /* one word of it */
};

/* A weight is scale * (q - offset) - minimum, for a stored value q of `bits` bits. */
typedef struct {
    int subs, halves, words; /* in a block */
    int bits, offset;
} Format;

INLINE Format format_of(int dtype) {
    switch (dtype) {
    case Q4_0: return (Format){1, 1, 4, 4, 8};
    case Q5_0: return (Format){1, 1, 5, 5, 16};
    case Q8_0: return (Format){1, 1, 8, 8, WEIGHT_SHIFT};
    case Q4_K: return (Format){8, 2, 35, 4, 0};
    case Q5_K: return (Format){8, 2, 43, 5, 0};
    default: return (Format){8, 1, 52, 6, 32}; /* Q6_K */
    }
}

INLINE int is_blocked(int dtype) { return dtype >= Q4_0; }
INLINE int has_minimum(int dtype) { return dtype == Q4_K || dtype == Q5_K; }

INLINE ptrdiff_t block_bytes(int dtype) {
    return format_of(dtype).halves * HALF_BYTES + format_of(dtype).words * WORD_BYTES;
}

INLINE int blocks_of(const Matrix *w) { return w->inputs / (SUB * format_of(w->dtype).subs); }

/* LANES columns of one block, with what its sub-blocks share. */
typedef struct {
    const char *words;
    vec scale, minimum; /* the fp16 fields */
    uvec small[4];      /* the sub-blocks' own scales, and then any minimums, a byte each */
} Block;

INLINE uvec word(const Block *block, size_t index) {
    return (uvec)load(block->words + index * WORD_BYTES);
}

/* `count` bits from bit `from` of each byte, moved to bit `to`. */
INLINE uvec bit_field(uvec bytes, int from, int count, int to) {
    const uint32_t mask = ((1u << count) - 1) * 0x01010101u;
    if (!__builtin_constant_p(from)) return (bytes >> from & mask) << to; /* with no branch */
    const uvec moved = from > to ? bytes >> (from - to) : bytes << (to - from);
    return moved & mask << to;
}

INLINE Block open_block(int dtype, const char *data, int column) {
    Block block = {data + format_of(dtype).halves * HALF_BYTES + column * 4};
    block.scale = load_f16(data + column * 2);
    if (has_minimum(dtype)) {
        block.minimum = -load_f16(data + HALF_BYTES + column * 2);
        /* Sixteen 6-bit numbers in three words. The last four of each kind are split in two. */
        UNROLL for (int kind = 0; kind < 2; kind++) {
            const uvec whole = word(&block, kind);
            block.small[2 * kind] = bit_field(whole, 0, 6, 0);
            block.small[2 * kind + 1] =
                bit_field(word(&block, 2), 4 * kind, 4, 0) | bit_field(whole, 6, 2, 4);
        }
    } else if (dtype == Q6_K) {
        UNROLL for (int i = 0; i < 4; i++) block.small[i] = word(&block, 48 + i);
    }
    return block;
}

/* The nth byte of `small`, which is signed. */
INLINE vec small_number(const Block *block, int n) {
    const ivec top = (ivec)(block->small[n / 4] << (24 - 8 * (n % 4)));
    return __builtin_convertvector(top >> 24, vec);
}

/* What the stored values of one sub-block of LANES columns are multiplied by. */
typedef struct {
    vec scale;
    vec second; /* minus the minimum, or for Q6_K the scale of the last sixteen inputs */
} Scales;

/* One sub-block of LANES columns, with a byte for each weight. */
typedef struct {
    ivec quads[SUB_QUADS];
    Scales scales;
} Sub;

/* VNNI takes any unsigned byte, so a high nibble can stay where it is, on a scale 16 times smaller.
 * Both changes are exact. */
INLINE int nibble_stays(int dtype, int sub) { return WEIGHT_SHIFT && dtype == Q4_K && sub % 2; }

INLINE uvec unpack_quad(int dtype, const Block *block, size_t sub, int k) {
    switch (dtype) {
    case Q4_0: return bit_field(word(block, k % 4), k / 4 * 4, 4, 0);
    case Q5_0: /* packing.py has moved the fifth bit of input 4k + i to bit k of byte i */
        return bit_field(word(block, 1 + k % 4), k / 4 * 4, 4, 0) |
               bit_field(word(block, 0), k, 1, 4);
    case Q8_0: return (uvec)load_quads(block->words + k * WORD_BYTES);
    case Q4_K:
        return bit_field(word(block, 3 + sub / 2 * 8 + k), sub % 2 * 4, 4,
                         nibble_stays(dtype, sub) ? 4 : 0);
    case Q5_K:
        return bit_field(word(block, 11 + sub / 2 * 8 + k), sub % 2 * 4, 4, 0) |
               bit_field(word(block, 3 + k), sub, 1, 4);
    default: /* Q6_K, in two halves of four sub-blocks */
        return bit_field(word(block, sub / 4 * 16 + sub % 2 * 8 + k), sub % 4 / 2 * 4, 4, 0) |
               bit_field(word(block, 32 + sub / 4 * 8 + k), sub % 4 * 2, 2, 4);
    }
}

INLINE Scales unpack_scales(int dtype, const Block *block, int sub) {
    Scales out = {.scale = block->scale};
    if (has_minimum(dtype)) {
        const vec scale = nibble_stays(dtype, sub) ? block->scale * 0x1p-4f : block->scale;
        out.scale = scale * small_number(block, sub);
        out.second = block->minimum * small_number(block, 8 + sub);
    } else if (dtype == Q6_K) {
        out.scale = block->scale * small_number(block, 2 * sub);
        out.second = block->scale * small_number(block, 2 * sub + 1);
    }
    return out;
}

INLINE Sub unpack(int dtype, const Block *block, int sub) {
    Sub out = {.scales = unpack_scales(dtype, block, sub)};
    UNROLL for (int k = 0; k < SUB_QUADS; k++)
        out.quads[k] = (ivec)unpack_quad(dtype, block, sub, k);
    return out;
}

/* One row of the matrix that was packed, in fp32. */
static void widen_blocks(const Matrix *w, ptrdiff_t id, float *out) {
    const int dtype = w->dtype, lane = id % LANES;
    const Format format = format_of(dtype);
    const char *data = w->data + id / STRIP * blocks_of(w) * block_bytes(dtype);
    for (int b = 0; b < blocks_of(w); b++, data += block_bytes(dtype)) {
        const Block block = open_block(dtype, data, id % STRIP - lane);
        for (int sub = 0; sub < format.subs; sub++, out += SUB) {
            const Sub weights = unpack(dtype, &block, sub);
            const Scales scales = weights.scales;
            for (int i = 0; i < SUB; i++) {
                const uint8_t byte = (uint32_t)weights.quads[i / QUAD][lane] >> i % QUAD * 8;
                const int value = dtype == Q8_0 ? (int8_t)(byte - format.offset) : byte - format.offset;
                const vec scale = dtype == Q6_K && i >= SUB / 2 ? scales.second : scales.scale;
                out[i] = scale[lane] * value + (has_minimum(dtype) ? scales.second[lane] : 0);
            }
        }
    }
}
