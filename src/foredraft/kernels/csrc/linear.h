/* Matmul with the norm before it and the bias, SwiGLU and residual after it. */
#pragma once
#include "rowwise.h"
#include "strip.h"

INLINE ptrdiff_t strip_bytes(const Matrix *w) {
    return (ptrdiff_t)w->inputs * STRIP * dtype_size(w->dtype);
}

/* Rows that share one sweep over the weights: about what stays in L2, but enough to be
 * bound by arithmetic. */
INLINE int sweep_rows(const Linear *op) { return round_up(max(48, 49152 / op->weight.inputs), TILE); }

static size_t linear_scratch(const Linear *op, int rows) {
    return op->norm ? (size_t)min(rows, sweep_rows(op)) * op->weight.inputs : 0;
}

INLINE vec silu(vec x) {
    const ivec negative = x < splat(0);
    const vec e = exp_nonpositive(choose(negative, x, -x));
    return choose(negative, x * e, x) / (1 + e);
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

/* `next` is the matrix that the run reads after this one, or NULL. Each strip fetches the one
 * after it, so memory streams through barriers and through the arithmetic of extra rows. */
static void run_linear(const Linear *op, const Matrix *next, int rows, const Worker *me) {
    const Matrix *w = &op->weight;
    const Range mine = share(me, w->strips);
    const ptrdiff_t bytes = strip_bytes(w);
    float sums[TILE][STRIP] __attribute__((aligned(64)));
    Strip s = {.sums = sums[0], .sums_stride = STRIP, .x_stride = w->inputs, .depth = w->inputs,
               .w_stride = PANEL * dtype_size(w->dtype), .panel_stride = bytes / 2};
    if (mine.start == mine.end) return;

    for (int first = 0; first < rows; first += sweep_rows(op)) {
        const int count = min(sweep_rows(op), rows - first);
        const int tiles = (count + TILE - 1) / TILE;
        const float *x = op->x + (ptrdiff_t)first * w->inputs;
        if (op->norm) { /* every thread norms its own copy, which is cheaper than a barrier */
            for (ptrdiff_t r = 0; r < count; r++)
                rms_norm(x + r * w->inputs, op->norm, op->eps, w->inputs,
                         me->scratch + r * w->inputs);
            x = me->scratch;
        }
        for (int index = mine.start; index < mine.end; index++) {
            s.w = w->data + index * bytes;
            const char *ahead = s.w + bytes;
            ptrdiff_t ahead_bytes = bytes;
            if (index + 1 == mine.end) {
                const Matrix *then = first + count < rows || !next ? w : next;
                ahead = then->data + share(me, then->strips).start * strip_bytes(then);
                if (then == w && first + count == rows) ahead = s.w, ahead_bytes = 0;
            }
            s.ahead_bytes = ahead_bytes / tiles;
            for (int t = 0; t < tiles; t++) {
                const int start = count * t / tiles, size = count * (t + 1) / tiles - start;
                s.x = x + (ptrdiff_t)start * w->inputs;
                s.ahead = ahead + t * s.ahead_bytes;
                strip(&s, w->dtype, size);
                for (int r = 0; r < size; r++) finish_row(op, sums[r], first + start + r, index);
            }
        }
    }
}
