/* Matmul with the norm before it and the bias, SwiGLU and residual after it. */
#pragma once
#include "int8.h"
#include "rowwise.h"

enum { LEAD = 512 }; /* bytes fetched ahead in each plane; much more is slower */

/* Rows that share one sweep over the weights: about what stays in L2, but enough to be
 * bound by arithmetic. */
INLINE int sweep_rows(const Linear *op) { return round_up(max(48, 49152 / op->weight.inputs), TILE); }

/* Floats from one row to the next, once `prepare_rows` has them. */
INLINE int row_floats(const Matrix *w) {
    return w->dtype == I8 ? groups_of(w) * GROUP_FLOATS : w->inputs;
}

static size_t linear_scratch(const Linear *op, int rows) {
    const Matrix *w = &op->weight;
    const size_t floats = (size_t)min(rows, sweep_rows(op)) * row_floats(w);
    return w->dtype == I8 ? floats + groups_of(w) * GROUP : op->norm ? floats : 0;
}

/* Normed and rounded, as the op asks. Every thread makes its own, which is cheaper than a barrier. */
static const float *prepare_rows(const Linear *op, const float *x, int count, float *scratch) {
    const int inputs = op->weight.inputs, groups = groups_of(&op->weight);
    if (op->weight.dtype != I8) {
        for (ptrdiff_t r = 0; op->norm && r < count; r++)
            rms_norm(x + r * inputs, op->norm, op->eps, inputs, scratch + r * inputs);
        return op->norm ? scratch : x;
    }
    float *row = scratch, *rounded = scratch + groups * GROUP;
    memset(row + inputs, 0, (groups * GROUP - inputs) * sizeof(float));
    for (ptrdiff_t r = 0; r < count; r++) {
        if (op->norm) rms_norm(x + r * inputs, op->norm, op->eps, inputs, row);
        else memcpy(row, x + r * inputs, inputs * sizeof(float));
        round_row(row, groups, (Group *)rounded + r * groups);
    }
    return rounded;
}

INLINE vec silu(vec x) {
    const ivec negative = x < splat(0);
    const vec e = exp_nonpositive(choose(negative, x, -x));
    return choose(negative, x * e, x) / (1 + e);
}

/* Another core read these outputs last, so ask for their cache lines before the sums are ready. */
INLINE void claim_row(const Linear *op, ptrdiff_t row, int index) {
    const float *out = op->out + row * op->outputs + index * (op->gated ? PANEL : STRIP);
    __builtin_prefetch(out, 1);
    if (!op->gated) __builtin_prefetch(out + PANEL, 1);
}

INLINE void finish_row(const Linear *op, float *sums, ptrdiff_t row, int index) {
    if (op->bias)
        UNROLL for (int c = 0; c < STRIP; c += LANES)
            store(sums + c, load(sums + c) + load(op->bias + index * STRIP + c));
    if (op->gated)
        UNROLL for (int c = 0; c < PANEL; c += LANES)
            store(sums + c, silu(load(sums + c)) * load(sums + PANEL + c));

    const int width = op->gated ? PANEL : STRIP;
    const int columns = min(width, op->outputs - index * width);
    const ptrdiff_t at = row * op->outputs + index * width;
    const float *residual = op->residual;
    float *out = op->out + at;
    int c = 0;
    for (; c + LANES <= columns; c += LANES)
        store(out + c, residual ? load(sums + c) + load(residual + at + c) : load(sums + c));
    for (; c < columns; c++) out[c] = residual ? sums[c] + residual[at + c] : sums[c];
}

/* Start on the first bytes of each plane, so that memory keeps streaming through a barrier. */
static void fetch_start(const Matrix *w, const Worker *me) {
    const char *start = w->data + share(me, w->strips).start * strip_bytes(w);
    for (int at = 0; at < LEAD; at += 64)
        for (int plane = 0; plane < 2 * PHASES; plane++)
            __builtin_prefetch(start + plane * w->plane_bytes + at);
}

static void run_linear(const Linear *op, int rows, const Worker *me) {
    const Matrix *w = &op->weight;
    const Range mine = share(me, w->strips);
    const ptrdiff_t bytes = strip_bytes(w);
    float sums[TILE][STRIP] __attribute__((aligned(64)));
    Strip s = {.sums = sums[0], .sums_stride = STRIP, .x_stride = row_floats(w),
               .depth = w->dtype == I8 ? groups_of(w) : w->inputs,
               .phase_stride = w->plane_bytes, .panel_stride = PHASES * w->plane_bytes,
               .step = PANEL * dtype_size(w->dtype)};
    if (mine.start == mine.end) return;

    for (int first = 0; first < rows; first += sweep_rows(op)) {
        const int count = min(sweep_rows(op), rows - first);
        const int tiles = (count + TILE - 1) / TILE;
        const float *x = prepare_rows(op, op->x + (ptrdiff_t)first * w->inputs, count, me->scratch);
        for (int index = mine.start; index < mine.end; index++) {
            s.w = w->data + index * bytes;
            s.ahead_step = (s.step + tiles - 1) / tiles;
            for (int t = 0; t < tiles; t++) {
                const int start = count * t / tiles, size = count * (t + 1) / tiles - start;
                s.x = x + start * s.x_stride;
                /* Several tiles share the fetching of the next strip, to hide it in arithmetic. */
                s.ahead = s.w + (tiles == 1 ? LEAD : bytes + bytes * t / tiles);
                for (int r = 0; r < size; r++) claim_row(op, first + start + r, index);
                if (w->dtype != I8) strip(&s, w->dtype, size);
                else strip_i8(&s, w->scales + (ptrdiff_t)index * s.depth * 2 * STRIP, size);
                for (int r = 0; r < size; r++) finish_row(op, sums[r], first + start + r, index);
            }
        }
    }
}
