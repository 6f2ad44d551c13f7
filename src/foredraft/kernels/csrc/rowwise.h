/* Ops in which one thread takes whole rows: norm, top k and embedding lookup. */
#pragma once
#include "blocks.h"
#include "team.h"

static void rms_norm(const float *x, const float *weight, float eps, int width, float *out) {
    const int whole = width / LANES * LANES;
    vec squares = splat(0);
    for (int i = 0; i < whole; i += LANES) squares = madd(load(x + i), load(x + i), squares);
    float sum = sum_lanes(squares);
    for (int i = whole; i < width; i++) sum += x[i] * x[i];
    const float scale = 1 / sqrtf(sum / width + eps);
    for (int i = 0; i < whole; i += LANES) store(out + i, load(x + i) * scale * load(weight + i));
    for (int i = whole; i < width; i++) out[i] = x[i] * scale * weight[i];
}

static void run_norm(const Norm *op, int rows, const Worker *me) {
    const Range mine = share(me, rows);
    for (ptrdiff_t r = mine.start; r < mine.end; r++)
        rms_norm(op->x + r * op->x_stride, op->weight, op->eps, op->width,
                 op->out + r * op->out_stride);
}

/* Insert x[i] into `best`, which holds `count` indices in descending order of x. */
INLINE void insert_ranked(const float *x, int i, int64_t *best, int count) {
    for (; count > 0 && x[i] > x[best[count - 1]]; count--) best[count] = best[count - 1];
    best[count] = i;
}

static void top_k(const float *x, int width, int k, int64_t *best) {
    enum { STRETCH = 8 * LANES };
    for (int i = 0; i < k; i++) insert_ranked(x, i, best, i);
    for (int start = k; start < width; start += STRETCH) {
        if (start + STRETCH <= width) { /* most hold nothing better than the kth so far */
            vec peak = load(x + start);
            UNROLL for (int i = LANES; i < STRETCH; i += LANES)
                peak = vmax(load(x + start + i), peak);
            if (max_lane(peak) <= x[best[k - 1]]) continue;
        }
        for (int i = start; i < min(start + STRETCH, width); i++)
            if (x[i] > x[best[k - 1]]) insert_ranked(x, i, best, k - 1);
    }
}

static void run_top_k(const TopK *op, int rows, const Worker *me) {
    const Range mine = share(me, rows);
    for (ptrdiff_t r = mine.start; r < mine.end; r++) {
        const float *x = op->x + r * op->width;
        int64_t *best = op->indices + r * op->k;
        top_k(x, op->width, op->k, best);
        if (!op->probs) continue;
        const float peak = x[best[0]];
        const int whole = op->width / LANES * LANES;
        vec sums = splat(0);
        for (int i = 0; i < whole; i += LANES) sums += exp_nonpositive(load(x + i) - peak);
        float total = sum_lanes(sums);
        for (int i = whole; i < op->width; i++) total += expf(x[i] - peak);
        for (int i = 0; i < op->k; i++) op->probs[r * op->k + i] = expf(x[best[i]] - peak) / total;
    }
}

INLINE float weight_at(int dtype, const char *panel, int column) {
    vec weights[PANEL_VECS];
    load_panel(dtype, panel, weights);
    return weights[column / LANES][column % LANES];
}

static void run_gather(const Gather *op, int rows, const Worker *me) {
    const Matrix *w = &op->weight;
    const ptrdiff_t stride = PANEL * dtype_size(w->dtype);
    const Range mine = share(me, rows);
    for (ptrdiff_t r = mine.start; r < mine.end; r++) {
        if (is_blocked(w->dtype)) {
            widen_blocks(w, op->ids[r], op->out + r * w->inputs);
            continue;
        }
        const ptrdiff_t strip = op->ids[r] / STRIP, half = op->ids[r] / PANEL % 2;
        const char *panel = w->data + strip * strip_bytes(w) + half * PHASES * w->plane_bytes;
        const int column = op->ids[r] % PANEL;
        float *out = op->out + r * w->inputs;
        for (int k = 0; k < w->inputs; k++) {
            const int step = w->dtype == I8 ? k / QUAD : k;
            const char *at = panel + step % PHASES * w->plane_bytes + step / PHASES * stride;
            if (w->dtype != I8) {
                out[k] = weight_at(w->dtype, at, column);
                continue;
            }
            const char *scales = w->scales + ((strip * groups_of(w) + k / GROUP) * 2 + half) * STRIP;
            out[k] = (int8_t)at[column * QUAD + k % QUAD] * weight_at(BF16, scales, column);
        }
    }
}
