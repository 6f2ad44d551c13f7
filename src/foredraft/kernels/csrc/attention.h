/* Tree attention over a paged fp32 cache.
 *
 * A branch lies in the cache in position order, with other branches' entries in between. Those
 * get a weight of exactly zero, which changes no sum, so a row's result is bit for bit what it
 * would be with its ancestors committed.
 */
#pragma once
#include "rowwise.h"
#include "strip.h"

INLINE int position(const Row *row) { return row->prefix + row->branch_size - 1; }

INLINE int own_entry(const Pass *pass, const Row *row) {
    return pass->branches[row->branch_start + row->branch_size - 1];
}

INLINE int ahead(const Attention *op, const Row *row) { return op->causal ? 0 : row->ahead; }

/* The first position that a row sees. */
INLINE int horizon(const Attention *op, const Row *row) {
    if (!op->window) return 0;
    if (op->chunked) return position(row) / op->window * op->window;
    return max(0, position(row) + 1 - op->window);
}

/* The number of a slot's nth block for one head, counted through all layers and heads. */
INLINE ptrdiff_t block_at(const Attention *op, const Pass *pass, int kv_head, int slot, int n) {
    return ((ptrdiff_t)op->layer * op->kv_heads + kv_head) * pass->blocks +
           pass->tables[(ptrdiff_t)slot * pass->table_stride + n];
}

INLINE const float *head_of(const Attention *op, ptrdiff_t row, int head) {
    return op->qkv + (row * (op->heads + 2 * op->kv_heads) + head) * op->dim;
}

static size_t attention_scratch(const Attention *op, const Pass *pass) {
    return (size_t)TILE * (2 * round_up(op->dim, STRIP) + round_up(pass->extent, STRIP));
}

static void norm_and_rotate(const Attention *op, const Pass *pass, int row, int head,
                            const float *norm, float *out) {
    const int half = pass->rotary / 2;
    const float *cos = pass->rope + (ptrdiff_t)position(&pass->layout[row]) * pass->rotary;
    const float *sin = cos + half;
    if (norm) rms_norm(head_of(op, row, head), norm, op->eps, op->dim, out);
    else memcpy(out, head_of(op, row, head), op->dim * sizeof(float));
    for (int i = 0; i < half; i++) {
        const float a = out[i], b = out[half + i];
        out[i] = a * cos[i] - b * sin[i];
        out[half + i] = b * cos[i] + a * sin[i];
    }
}

static void write_entry(const Attention *op, const Pass *pass, int r, int kv_head, float *key) {
    const Row *row = &pass->layout[r];
    const int entry = own_entry(pass, row), offset = entry % STRIP;
    const ptrdiff_t block = block_at(op, pass, kv_head, row->slot, entry / STRIP);
    norm_and_rotate(op, pass, r, op->heads + kv_head, op->k_norm, key);
    for (int d = 0; d < op->dim; d++) pass->keys[(block * op->dim + d) * STRIP + offset] = key[d];
    memcpy(pass->values + (block * STRIP + offset) * round_up(op->dim, STRIP),
           head_of(op, r, op->heads + op->kv_heads + kv_head), op->dim * sizeof(float));
}

INLINE vec soft_cap(vec x, float cap) {
    const ivec negative = x < splat(0);
    const vec e = exp_nonpositive(choose(negative, x, -x) * (2 / cap));
    return choose(negative, e - 1, 1 - e) / (1 + e) * cap;
}

/* Turn scores[start, end) into unnormalised weights, zero where unseen, and return their sum. */
static float softmax(const Attention *op, const Pass *pass, const Row *row, int head,
                     float *scores, int start, int end) {
    const int32_t *branch = pass->branches + row->branch_start;
    const int first = horizon(op, row), own = own_entry(pass, row);
    const float scale = op->cap ? 1 : op->scale;
    if (op->cap)
        for (int i = start; i < end; i += LANES)
            store(scores + i, soft_cap(load(scores + i) * op->scale, op->cap));
    for (int i = start; i < min(first, row->prefix); i++) scores[i] = -INFINITY;
    for (int i = max(start, row->prefix), b = max(0, first - row->prefix); i < end; i++) {
        if (b < row->branch_size && branch[b] == i) b++;
        else if (i < own || i > own + ahead(op, row)) scores[i] = -INFINITY;
    }

    vec peaks = splat(-INFINITY);
    for (int i = start; i < end; i += LANES) peaks = vmax(load(scores + i), peaks);
    const float peak = max_lane(peaks);
    for (int i = start; i < end; i += LANES)
        store(scores + i, exp_nonpositive((load(scores + i) - peak) * scale));

    /* A key's lane follows from its position, not from where it lies in the cache. */
    vec sums = splat(0);
    int i = start;
    for (; i + LANES <= row->prefix; i += LANES) sums += load(scores + i);
    for (; i < row->prefix; i++) sums[i % LANES] += scores[i];
    for (int b = max(0, first - row->prefix); b < row->branch_size; b++)
        sums[(row->prefix + b) % LANES] += scores[branch[b]];
    for (int a = 1; a <= ahead(op, row); a++)
        sums[(position(row) + a) % LANES] += scores[own + a];
    /* A sink far above the peak overflows to infinity, which rightly leaves the values no weight. */
    return sum_lanes(sums) + (op->sinks ? expf(op->sinks[head] - peak * scale) : 0);
}

/* Keys and values are plain row-major matrices of `width` floats a row. */
INLINE Strip cache_strip(int width) {
    const ptrdiff_t row = width * sizeof(float);
    return (Strip){.phase_stride = row, .step = PHASES * row, .panel_stride = PANEL * sizeof(float)};
}

/* Attend for `count` <= TILE queries of one slot and KV head, numbered row * group + member. */
static void attend(const Attention *op, const Pass *pass, int kv_head, int query, int count,
                   float *scratch) {
    const int group = op->heads / op->kv_heads, dim = op->dim, padded = round_up(dim, STRIP);
    const int stride = round_up(pass->extent, STRIP), slot = pass->layout[query / group].slot;
    float *queries = scratch, *mixed = queries + TILE * padded, *scores = mixed + TILE * padded;

    int start = pass->extent, end = 0;
    for (int q = 0; q < count; q++) {
        const int r = (query + q) / group, head = kv_head * group + (query + q) % group;
        norm_and_rotate(op, pass, r, head, op->q_norm, queries + q * padded);
        start = min(start, horizon(op, &pass->layout[r]) / STRIP * STRIP);
        end = max(end, own_entry(pass, &pass->layout[r]) + ahead(op, &pass->layout[r]) + 1);
    }

    /* Each block of keys fetches its values; entries past `end` are masked, then never read. */
    Strip s = cache_strip(STRIP);
    s.x = queries, s.x_stride = padded, s.sums_stride = stride, s.depth = dim;
    s.ahead_step = s.step;
    for (int at = start; at < end; at += STRIP) {
        const ptrdiff_t block = block_at(op, pass, kv_head, slot, at / STRIP);
        s.w = (const char *)(pass->keys + block * dim * STRIP);
        s.ahead = (const char *)(pass->values + block * STRIP * padded);
        s.sums = scores + at;
        strip(&s, F32, count);
    }

    float totals[TILE];
    for (int q = 0; q < count; q++)
        totals[q] = softmax(op, pass, &pass->layout[(query + q) / group],
                            kv_head * group + (query + q) % group, scores + q * stride, start,
                            round_up(end, STRIP));

    s = cache_strip(padded);
    s.x_stride = stride, s.sums_stride = padded, s.ahead = (const char *)pass->values;
    for (int at = start; at < end; at += STRIP) {
        const ptrdiff_t block = block_at(op, pass, kv_head, slot, at / STRIP);
        s.x = scores + at;
        s.depth = min(STRIP, end - at);
        s.accumulate = at > start;
        for (int d = 0; d < padded; d += STRIP) {
            s.w = (const char *)(pass->values + block * STRIP * padded + d);
            s.sums = mixed + d;
            strip(&s, F32, count);
        }
    }

    for (int q = 0; q < count; q++) {
        const ptrdiff_t r = (query + q) / group, head = kv_head * group + (query + q) % group;
        float *out = op->out + (r * op->heads + head) * dim;
        for (int d = 0; d < dim; d++) out[d] = mixed[q * padded + d] / totals[q];
    }
}

static void run_attention(const Attention *op, const Pass *pass, Worker *me) {
    /* Work is dealt head by head, so that threads mostly keep to different parts of the cache. */
    const Range entries = share(me, op->kv_heads * pass->rows);
    for (int i = entries.start; i < entries.end; i++)
        write_entry(op, pass, i % pass->rows, i / pass->rows, me->scratch);
    barrier(me);

    const int group = op->heads / op->kv_heads, queries = pass->rows * group;
    const Range mine = share(me, op->kv_heads * queries);
    for (int i = mine.start; i < mine.end;) {
        const int query = i % queries, slot = pass->layout[query / group].slot;
        const int limit = min(TILE, min(mine.end - i, queries - query));
        int count = 1;
        while (count < limit && pass->layout[(query + count) / group].slot == slot) count++;
        attend(op, pass, i / queries, query, count, me->scratch);
        i += count;
    }
}
