/* Matmul with the norm before it and the bias, SwiGLU and residual after it. */
#pragma once
/* Under Clang the general loop is about as fast for 4 bits, and faster for 6. */
#if defined(USE_AVX2) && !defined(USE_VNNI) && !defined(__clang__)
#include "block_strip_avx2.h"
#else
#include "block_strip.h"
#endif
#include "rowwise.h"

enum { LEAD = 512 }; /* bytes fetched ahead in each plane; much more is slower */

INLINE int tile_rows(const Matrix *w) { return dtype_size(w->dtype) == 2 ? TALL_TILE : TILE; }

/* A tile that takes one panel at a time has half the streams, and gains from fetching further. */
INLINE int lead_bytes(const Matrix *w, int rows) {
    return w->dtype == I8 || takes_both_panels(rows) ? LEAD : 3 * LEAD;
}

/* Rows that share one sweep over the weights: about what stays in L2, but enough to be
 * bound by arithmetic. */
INLINE int sweep_rows(const Linear *op) {
    return round_up(max(48, 49152 / op->weight.inputs), TALL_TILE);
}

/* The rows of the nth of `tiles`, which are as even as they can be. */
INLINE Range tile_range(int rows, int tiles, int n) {
    return (Range){(int64_t)rows * n / tiles, (int64_t)rows * (n + 1) / tiles};
}

/* Floats that a row takes up once it is prepared. */
INLINE int row_floats(const Matrix *w) {
    return w->dtype == I8 ? groups_of(w) * GROUP_FLOATS : round_up(w->inputs, PHASES);
}

/* The same for block-quantised weights, whose sums must also stay in L1. */
enum { MOST_BLOCK_ROWS = 64 };
INLINE int block_sweep_rows(const Matrix *w) {
    return min(MOST_BLOCK_ROWS, max(32, 262144 / w->inputs));
}

/* One padded row, then a sweep's prepared rows. */
static size_t linear_scratch(const Linear *op, int rows) {
    const Matrix *w = &op->weight;
    const size_t row = groups_of(w) * GROUP;
    if (!is_blocked(w->dtype)) return row + (size_t)min(rows, sweep_rows(op)) * row_floats(w);
    const size_t subs = (size_t)min(rows, block_sweep_rows(w)) * (w->inputs / SUB);
    return row + subs * sizeof(SubInputs) / sizeof(float);
}

/* One tile's rows: normed, then laid out or rounded for the weights' type. `row` is scratch.
 * Every thread makes its own, which is cheaper than a barrier. */
static void prepare_tile(const Linear *op, const float *x, int rows, float *row, float *out) {
    const Matrix *w = &op->weight;
    const ptrdiff_t floats = row_floats(w);
    memset(row + w->inputs, 0, (groups_of(w) * GROUP - w->inputs) * sizeof(float));
    for (ptrdiff_t r = 0; r < rows; r++, x += w->inputs) {
        if (op->norm) rms_norm(x, op->norm, op->eps, w->inputs, row);
        else memcpy(row, x, w->inputs * sizeof(float));
        if (w->dtype == I8) round_row(row, groups_of(w), (Group *)(out + r * floats));
        else if (w->dtype == F32 || rows == 1) memcpy(out + r * floats, row, floats * sizeof(float));
        else for (ptrdiff_t k = 0; k < floats; k += PHASES)
            memcpy(out + k * rows + r * PHASES, row + k, PHASES * sizeof(float));
    }
}

INLINE vec silu(vec x) {
    const ivec negative = x < splat(0);
    const vec e = exp_nonpositive(choose(negative, x, -x));
    return choose(negative, x * e, x) / (1 + e);
}

/* The outputs that one strip gives. */
INLINE int strip_outputs(const Linear *op) { return op->gate == GATE_IN_PANEL ? PANEL : STRIP; }

/* Another core read these outputs last, so ask for their cache lines before the sums are ready. */
INLINE void claim_row(const Linear *op, ptrdiff_t row, int index) {
    const float *out = op->out + row * op->stride + index * strip_outputs(op);
    __builtin_prefetch(out, 1);
    if (op->gate != GATE_IN_PANEL) __builtin_prefetch(out + PANEL, 1);
}

INLINE void finish_row(const Linear *op, float *sums, ptrdiff_t row, int index) {
    const int width = strip_outputs(op);
    const int columns = min(width, op->outputs - index * width);
    const ptrdiff_t at = row * op->stride + index * width;
    const float *residual = op->residual;
    float *out = op->out + at;

    if (op->bias)
        UNROLL for (int c = 0; c < STRIP; c += LANES)
            store(sums + c, load(sums + c) + load(op->bias + index * STRIP + c));
    if (op->gate == GATE_IN_PANEL) {
        UNROLL for (int c = 0; c < PANEL; c += LANES)
            store(sums + c, silu(load(sums + c)) * load(sums + PANEL + c));
    } else if (op->gate == GATE_IN_OUT) {
        float gate[STRIP] = {0};
        memcpy(gate, out, columns * sizeof(float));
        for (int c = 0; c < STRIP; c += LANES) store(sums + c, silu(load(gate + c)) * load(sums + c));
    }
    int c = 0;
    for (; c + LANES <= columns; c += LANES)
        store(out + c, residual ? load(sums + c) + load(residual + at + c) : load(sums + c));
    for (; c < columns; c++) out[c] = residual ? sums[c] + residual[at + c] : sums[c];
}

enum { BLOCK_START = 2048 }; /* bytes of block-quantised weights, which have one plane */

/* Start on the first bytes of each plane, so that memory keeps streaming through a barrier. */
static void fetch_start(const Matrix *w, const Worker *me) {
    const ptrdiff_t first = share(me, w->strips).start;
    if (is_blocked(w->dtype)) {
        const char *start = w->data + first * blocks_of(w) * block_bytes(w->dtype);
        for (int at = 0; at < BLOCK_START; at += 64) __builtin_prefetch(start + at);
        return;
    }
    const char *start = w->data + first * strip_bytes(w);
    for (int at = 0; at < LEAD; at += 64)
        for (int plane = 0; plane < 2 * PHASES; plane++)
            __builtin_prefetch(start + plane * w->plane_bytes + at);
}

/* From this many rows on, threads round a share each, since that saves more than a barrier costs. */
enum { ROWS_TO_SHARE = 12 };

static void run_block_linear(const Linear *op, int rows, Worker *me) {
    const Matrix *w = &op->weight;
    const Range mine = share(me, w->strips);
    const int shared = rows >= ROWS_TO_SHARE;
    const int sweeps = (rows + block_sweep_rows(w) - 1) / block_sweep_rows(w);
    float *normed = me->scratch;
    SubInputs *x = (SubInputs *)((shared ? me->shared : me->scratch) + groups_of(w) * GROUP);
    float sums[MOST_BLOCK_ROWS][STRIP] __attribute__((aligned(64)));

    for (int sweep = 0; sweep < sweeps; sweep++) {
        const Range part = tile_range(rows, sweeps, sweep);
        const int count = part.end - part.start;
        const Range to_round = shared ? share(me, count) : (Range){0, count};
        if (shared && sweep) barrier(me);
        for (int r = to_round.start; r < to_round.end; r++) {
            const float *row = op->x + (ptrdiff_t)(part.start + r) * w->inputs;
            if (op->norm) rms_norm(row, op->norm, op->eps, w->inputs, normed);
            round_subs(w, op->norm ? normed : row, x + r, count);
        }
        if (shared) barrier(me);
        for (int index = mine.start; index < mine.end; index++) {
            for (int r = 0; r < count; r++) claim_row(op, part.start + r, index);
            block_strip(w, index, x, count, sums[0]);
            for (int r = 0; r < count; r++) finish_row(op, sums[r], part.start + r, index);
        }
    }
}

static void run_linear(const Linear *op, int rows, const Worker *me) {
    const Matrix *w = &op->weight;
    const Range mine = share(me, w->strips);
    const ptrdiff_t bytes = strip_bytes(w);
    float sums[TALL_TILE][STRIP] __attribute__((aligned(64)));
    Strip s = {.sums = sums[0], .x_stride = row_floats(w),
               .depth = w->dtype == I8 ? groups_of(w) : w->inputs,
               .phase_stride = w->plane_bytes, .panel_stride = PHASES * w->plane_bytes,
               .step = PANEL * dtype_size(w->dtype)};
    if (mine.start == mine.end) return;

    for (int first = 0; first < rows; first += sweep_rows(op)) {
        const int count = min(sweep_rows(op), rows - first);
        const int tiles = (count + tile_rows(w) - 1) / tile_rows(w);
        float *x = me->scratch + groups_of(w) * GROUP;
        for (int t = 0; t < tiles; t++) {
            const Range part = tile_range(count, tiles, t);
            prepare_tile(op, op->x + (ptrdiff_t)(first + part.start) * w->inputs,
                         part.end - part.start, me->scratch, x + part.start * s.x_stride);
        }
        for (int index = mine.start; index < mine.end; index++) {
            s.w = w->data + index * bytes;
            s.ahead_step = (s.step + tiles - 1) / tiles;
            for (int t = 0; t < tiles; t++) {
                const Range part = tile_range(count, tiles, t);
                const int start = part.start, size = part.end - start;
                s.x = x + start * s.x_stride;
                /* Several tiles share the fetching of the next strip, to hide it in arithmetic. */
                s.ahead = s.w + (tiles == 1 ? lead_bytes(w, size) : bytes + bytes * t / tiles);
                for (int r = 0; r < size; r++) claim_row(op, first + start + r, index);
                if (w->dtype != I8) strip(&s, w->dtype, size);
                else strip_i8(&s, w->scales + (ptrdiff_t)index * s.depth * 2 * STRIP, size);
                for (int r = 0; r < size; r++) finish_row(op, sums[r], first + start + r, index);
            }
        }
    }
}
