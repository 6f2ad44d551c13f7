/* The inner loop of matmul for block-quantised weights, on AVX2 with no VNNI, for GCC.
 *
 * GCC cannot keep an unpacked sub-block in sixteen registers through the rows, and spilling it costs
 * more than a row does. So here the sums of up to BLOCK_TILE rows stay in registers, and the
 * sub-block is unpacked past them, a few quads at a time.
 */
#pragma once
#include "block_sums.h"

enum { BLOCK_TILE = 8 };
/* Bytes fetched ahead of the next block. The first columns already touch all through a block. */
enum { BLOCK_LEAD = 3072 };

#define ROLLED _Pragma("GCC unroll 1")
/* Keeps a value in a register and in its place. GCC would otherwise sum as a tree, and spill. */
#define PIN(value) __asm__ volatile("" : "+x"(value))

/* The vectors of columns that share each broadcast of an input: two, if their sums fit. */
INLINE int tile_vecs(int dtype, int rows) {
    return format_of(dtype).bits == 4 && rows <= 5 ? 2 : 1;
}

/* The sub-blocks in one turn of the loop. Unrolling makes their shifts constant, but a loop that
 * outgrows the cache of decoded instructions is a third slower. */
INLINE int subs_unrolled(int dtype, int rows) {
    if (dtype == Q4_K) return 2; /* the low nibbles, and the high */
    return rows <= 2 ? format_of(dtype).subs : 1;
}

/* sums[r] += x[r] . sub-block. `dtype` and `rows` are constants at each call. */
INLINE void add_sub(int dtype, const Block *block, size_t sub, const Scales *scales,
                    const SubInputs *x, int rows, float *sums) {
    const int bits = format_of(dtype).bits, vecs = tile_vecs(dtype, rows);
    const int part_quads = SUB_QUADS / parts_of(dtype);
    const int summed = bits < 8 ? quads_in_16_bits(bits) : 1;
    const int held = bits == 4 ? 2 / vecs : summed; /* quads that are unpacked at a time */
    ivec dots[2][BLOCK_TILE][2];
    svec pairs[BLOCK_TILE][2];
    UNROLL for (int first = 0; first < SUB_QUADS; first += held) {
        ivec w[4][2];
        EACH(i, held, 4) EACH(v, vecs, 2) {
            w[i][v] = (ivec)unpack_quad(dtype, &block[v], sub, first + i);
            PIN(w[i][v]);
        }
        EACH(r, rows, BLOCK_TILE) EACH(i, held, 4) EACH(v, vecs, 2) {
            const int k = first + i, part = k / part_quads;
            ivec total;
            if (bits < 8) {
                const svec products = pair_dot(w[i][v], x[r].quads[k]);
                pairs[r][v] = k % summed ? pairs[r][v] + products : products;
                PIN(pairs[r][v]);
                if ((k + 1) % summed) continue;
                total = add_pairs(pairs[r][v]);
            } else {
                total = dot((ivec){0}, w[i][v], x[r].quads[k]);
            }
            total += k % part_quads < summed ? start_of(dtype, &x[r], part) : dots[part][r][v];
            PIN(total);
            dots[part][r][v] = total;
        }
    }
    EACH(v, vecs, 2) EACH(r, rows, BLOCK_TILE)
        add_scaled(dtype, dots[0][r][v], dots[parts_of(dtype) - 1][r][v], &scales[v], &x[r],
                   sums + r * STRIP + v * LANES);
}

/* sums [rows, STRIP] = some rows of x [sub-blocks, stride] times one strip of weights. */
INLINE void block_tile(int dtype, const char *data, int blocks, const SubInputs *x, int stride,
                       int rows, float *sums) {
    const int subs = format_of(dtype).subs, vecs = tile_vecs(dtype, rows), columns = vecs * LANES;
    /* Fetching is spread evenly through the arithmetic, so that each hides the other. */
    const int fetched = block_bytes(dtype) / (subs * STRIP / columns);
    const int unrolled = subs_unrolled(dtype, rows);
    memset(sums, 0, (size_t)rows * STRIP * sizeof(float));
    for (; blocks--; data += block_bytes(dtype), x += subs * stride) {
        const char *ahead = data + block_bytes(dtype) + BLOCK_LEAD;
        ROLLED for (int column = 0; column < STRIP; column += columns) {
            OPAQUE(column);
            Block block[2];
            Scales scales[8][2];
            EACH(v, vecs, 2) {
                block[v] = open_block(dtype, data, column + v * LANES);
                EACH(sub, subs, 8) scales[sub][v] = unpack_scales(dtype, &block[v], sub);
            }
            const SubInputs *inputs = x;
            OPAQUE(inputs);
            ROLLED for (size_t group = 0; group < (size_t)(subs / unrolled); group++)
                EACH(i, unrolled, 8) {
                    UNROLL for (int at = 0; at < fetched; at += 64) __builtin_prefetch(ahead + at);
                    ahead += fetched;
                    /* Loading a word again is cheaper than keeping it for its high nibbles. */
                    __asm__ volatile("" ::: "memory");
                    const size_t sub = group * unrolled + i;
                    add_sub(dtype, block, sub, scales[sub], inputs, rows, sums + column);
                    inputs += stride;
                }
        }
    }
}

typedef void BlockTile(const char *data, int blocks, const SubInputs *x, int stride, float *sums);

#define BLOCK_ROWS(X, dtype) \
    X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4) X(dtype, 5) X(dtype, 6) X(dtype, 7) X(dtype, 8)
#define BLOCK_SHAPE(dtype, rows)                                                        \
    static __attribute__((noinline)) void tile_##dtype##_##rows(                        \
        const char *data, int blocks, const SubInputs *x, int stride, float *sums) {    \
        block_tile(dtype, data, blocks, x, stride, rows, sums);                         \
    }
#define BLOCK_NAME(dtype, rows) tile_##dtype##_##rows,
#define BLOCK_SHAPES(dtype) BLOCK_ROWS(BLOCK_SHAPE, dtype)
#define BLOCK_NAMES(dtype) {BLOCK_ROWS(BLOCK_NAME, dtype)},
BLOCK_TYPES(BLOCK_SHAPES)

INLINE void block_strip(const Matrix *w, int index, const SubInputs *x, int rows, float *sums) {
    static BlockTile *const shapes[][BLOCK_TILE] = {BLOCK_TYPES(BLOCK_NAMES)};
    const char *data = w->data + (ptrdiff_t)index * blocks_of(w) * block_bytes(w->dtype);
    const int tiles = (rows + BLOCK_TILE - 1) / BLOCK_TILE;
    for (int t = 0; t < tiles; t++) {
        const int start = rows * t / tiles, end = rows * (t + 1) / tiles;
        BlockTile *const shape = shapes[w->dtype - Q4_0][end - start - 1];
        shape(data, blocks_of(w), x + start, rows, sums + start * STRIP);
    }
}
