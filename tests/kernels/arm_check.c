/* Runs every op on seeded input and prints a hash of the results, for `make arm-check`.
 * NEON and AVX2 both fuse their multiply-adds, so matmuls must agree bit for bit. Ops that sum
 * across lanes are printed to three decimals. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops.h"

enum { ROWS = 40, WIDTH = 64, STRIPS = 4, OUTPUTS = STRIPS * STRIP, DIM = 32 };

static uint32_t next(void) {
    static uint32_t state = 1;
    return (state = state * 1664525 + 1013904223) >> 8;
}

static float *floats(int count) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = next() * 0x1p-23f - 1;
    return values;
}

static Matrix matrix(int dtype) {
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

int main(void) {
    float *x = floats(ROWS * WIDTH), *out = floats(ROWS * OUTPUTS), *mixed = floats(ROWS * WIDTH);
    for (int dtype = F32; dtype <= I8; dtype++)
        for (int rows = 1; rows <= 7; rows++) {
            Op op = {LINEAR, .linear = {matrix(dtype), x, NULL, floats(OUTPUTS), NULL, out,
                                        OUTPUTS >> rows % 2, rows % 2}};
            RUN(&op, 1, &(Pass){rows, 2});
            print_hash(out, rows * op.linear.outputs);
        }

    Row layout[ROWS];
    int32_t branches[ROWS], table[] = {1, 0};
    int64_t best[ROWS];
    for (int r = 0; r < ROWS; r++) layout[r] = (Row){0, r, r, 1}, branches[r] = r;
    const Matrix weight = matrix(BF16);
    const Op ops[] = {
        {LINEAR, .linear = {weight, x, floats(WIDTH), NULL, NULL, out, OUTPUTS, 0, 1e-5f}},
        {ATTENTION, .attention = {out, floats(DIM), floats(DIM), floats(2), mixed, 0, 2, 1, DIM, 35,
                                  0, 0, 1e-5f, 0.2f, 3}},
        {TOP_K, .top_k = {mixed, NULL, best, WIDTH, 1}},
        {GATHER, .gather = {weight, best, x}},
    };
    RUN(ops, 4, &(Pass){ROWS, 2, layout, branches, table, floats(ROWS * DIM),
                        floats(2 * STRIP * DIM), floats(2 * STRIP * DIM), 2, 2, ROWS, DIM});
    print_hash(x, ROWS * WIDTH);
    for (int r = 0; r < ROWS; r++) printf("%.3f\n", mixed[r * WIDTH + r]);
}
