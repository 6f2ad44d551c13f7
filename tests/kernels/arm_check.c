/* Runs every op on seeded input and prints a hash of the results, for `make arm-check`.
 * NEON and AVX2 both fuse their multiply-adds, so matmuls must agree bit for bit. Ops that sum
 * across lanes are printed to a few decimals. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops.h"

enum { ROWS = 40, WIDTH = 256, STRIPS = 4, OUTPUTS = STRIPS * STRIP, DIM = 32 };

static uint32_t next(void) {
    static uint32_t state = 1;
    return (state = state * 1664525 + 1013904223) >> 8;
}

static float *floats(int count) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = next() * 0x1p-23f - 1;
    return values;
}

/* Random bytes, but for each block's fp16 fields. */
static Matrix blocked_matrix(int dtype) {
    static const int sizes[] = {18, 22, 34, 144, 176, 210};
    const int size = sizes[dtype - Q4_0] * STRIP, blocks = STRIPS * (dtype < Q4_K ? WIDTH / 32 : 1);
    const int halves = (dtype == Q4_K || dtype == Q5_K ? 2 : 1) * STRIP;
    uint16_t *data = malloc(blocks * size);
    for (int i = 0; i < blocks * size / 2; i++)
        data[i] = i % (size / 2) < halves ? (next() & 0x83ff) | 0x0800 : next();
    return (Matrix){(const char *)data, dtype, WIDTH, STRIPS};
}

static Matrix matrix(int dtype) {
    if (dtype >= Q4_0) return blocked_matrix(dtype);
    uint16_t *data = (uint16_t *)floats(WIDTH * OUTPUTS);
    if (dtype == I8) { /* any byte but -128, on scales like those weights */
        for (int i = 0; i < WIDTH * OUTPUTS; i++) ((int8_t *)data)[i] = next() % 255 - 127;
        return (Matrix){(const char *)data, I8, WIDTH, STRIPS, WIDTH * OUTPUTS / (2 * PHASES),
                        matrix(BF16).data};
    }
    if (dtype != F32) /* a random sign and mantissa, on an exponent near 1/8 */
        for (int i = 0; i < WIDTH * OUTPUTS; i++)
            data[i] = dtype == BF16 ? (next() & 0x807f) | 0x3e00 : (next() & 0x83ff) | 0x3000;
    const int plane = WIDTH * OUTPUTS / (2 * PHASES) * (dtype == F32 ? 4 : 2);
    return (Matrix){(const char *)data, dtype, WIDTH, STRIPS, plane};
}

static void print_hash(const float *values, int count) {
    uint32_t hash = 0, bits;
    for (int i = 0; i < count; i++) memcpy(&bits, values + i, 4), hash = hash * 31 + bits;
    printf("%08x\n", hash);
}

/* One head of a gated delta rule on a prompt, between its convolution and its gate. */
static void check_recurrence(void) {
    enum { TOKENS = 9, KEY = 6, VALUE = 70, CHANNELS = 2 * KEY + VALUE };
    int32_t earlier[TOKENS], own_records[TOKENS];
    const int32_t walks[] = {0, TOKENS};
    Step steps[TOKENS];
    for (int r = 0; r < TOKENS; r++) {
        earlier[r] = r - 1;
        own_records[r] = NONE;
        steps[r] = (Step){r ? NONE : EMPTY, r, NONE, r == 4 ? 0 : NONE};
    }
    float *x = floats(TOKENS * CHANNELS), *qkv = floats(TOKENS * CHANNELS);
    float *mixed = floats(TOKENS * VALUE), *out = floats(TOKENS * VALUE);
    const Op ops[] = {
        {CONV, .conv = {x, floats(2 * CHANNELS), NULL, qkv, CHANNELS, CHANNELS, 2, 1}},
        {SCAN, .scan = {qkv, x, floats(1), floats(1), mixed, CHANNELS, 1, 1, KEY, VALUE, 1}},
        {GATING, .gating = {mixed, x, floats(VALUE), out, VALUE, VALUE, CHANNELS, 1e-6f}},
    };
    const StatePass state = {floats(KEY * VALUE), NULL, earlier, own_records, steps, walks,
                             KEY * VALUE, 0, 1, 1};
    RUN(ops, 3, &(Pass){TOKENS, 2, .state = state});
    for (int r = 0; r < TOKENS; r++) printf("%.3f\n", out[r * VALUE + 8 * r + 5]);
}

int main(void) {
    float *x = floats(ROWS * WIDTH), *out = floats(ROWS * OUTPUTS), *mixed = floats(ROWS * WIDTH);
    const int64_t ids[] = {0, 37, OUTPUTS - 1};
    for (int dtype = F32; dtype <= Q6_K; dtype++) {
        for (int rows = 1; rows <= 14; rows++) {
            const int gated = rows % 2, outputs = OUTPUTS >> gated;
            Op op = {LINEAR, .linear = {matrix(dtype), x, NULL, floats(OUTPUTS), NULL, out, outputs,
                                        gated, outputs}};
            RUN(&op, 1, &(Pass){rows, 2});
            print_hash(out, rows * outputs);
        }
        RUN(&(Op){GATHER, .gather = {matrix(dtype), ids, mixed}}, 1, &(Pass){3, 2});
        print_hash(mixed, 3 * WIDTH);
    }

    Row layout[ROWS];
    int32_t branches[ROWS], table[] = {1, 0};
    int64_t best[ROWS];
    for (int r = 0; r < ROWS; r++) layout[r] = (Row){0, r, r, 1}, branches[r] = r;
    const Matrix weight = matrix(BF16);
    const Op ops[] = {
        {LINEAR, .linear = {weight, x, floats(WIDTH), NULL, NULL, out, OUTPUTS, 0, OUTPUTS, 1e-5f}},
        {ATTENTION, .attention = {out, floats(DIM), floats(DIM), floats(2), mixed, 0, 2, 1, DIM, 35,
                                  0, 0, 1e-5f, 0.2f, 3}},
        {TOP_K, .top_k = {mixed, NULL, best, 2 * DIM, 1}},
        {GATHER, .gather = {weight, best, x}},
    };
    for (int dtype = F32; dtype <= F16; dtype += F16) {
        char *keys = calloc(2 * STRIP * DIM, 4), *values = calloc(2 * STRIP * DIM, 4);
        RUN(ops, 4, &(Pass){ROWS, 2, layout, branches, table, floats(ROWS * DIM), keys, values, 2, 2,
                            ROWS, DIM, dtype});
        print_hash(x, ROWS * WIDTH);
        for (int r = 0; r < ROWS; r++) printf("%.2f\n", mixed[r * 2 * DIM + r]);
    }
    check_recurrence();
}
