/* Tree attention over a paged KV cache in fp32 or fp16.
 *
 * A branch lies in the cache in position order, with other branches' entries in between. Those
 * get a weight of exactly zero, which changes no sum, so a row's result is bit for bit what it
 * would be with its ancestors committed.
 */
#pragma once
#include "cache_strip.h"
#include "rowwise.h"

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

INLINE char *keys_of(const Attention *op, const Pass *pass, ptrdiff_t block) {
    return pass->keys + block * op->dim * STRIP * dtype_size(pass->cache_dtype);
}

INLINE char *values_of(const Attention *op, const Pass *pass, ptrdiff_t block) {
    return pass->values + block * STRIP * round_up(op->dim, STRIP) * dtype_size(pass->cache_dtype);
}

INLINE const float *head_of(const Attention *op, ptrdiff_t row, int head) {
    return op->qkv + (row * (op->heads + 2 * op->kv_heads) + head) * op->dim;
}

/* One head, and then a tile's queries, outputs and scores. */
static size_t attention_scratch(const Attention *op, const Pass *pass) {
    const size_t padded = round_up(op->dim, STRIP);
    return padded + TALL_TILE * (2 * padded + round_up(pass->extent, STRIP));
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

/* Store a head, which is padded to whole vectors, with its numbers `stride` apart. */
INLINE void store_head(int dtype, const float *head, int dim, char *to, int stride) {
    if (dtype == F32) {
        for (int d = 0; d < dim; d++) ((float *)to)[d * stride] = head[d];
        return;
    }
    uint16_t halves[round_up(dim, LANES)];
    for (int d = 0; d < dim; d += LANES) {
        const hvec part = narrow_to_f16(load(head + d));
        memcpy(halves + d, &part, sizeof part);
    }
    for (int d = 0; d < dim; d++) ((uint16_t *)to)[d * stride] = halves[d];
}

static void write_entry(const Attention *op, const Pass *pass, int r, int kv_head, float *head) {
    const Row *row = &pass->layout[r];
    const int entry = own_entry(pass, row), dtype = pass->cache_dtype;
    const int offset = entry % STRIP * dtype_size(dtype);
    const ptrdiff_t block = block_at(op, pass, kv_head, row->slot, entry / STRIP);
    norm_and_rotate(op, pass, r, op->heads + kv_head, op->k_norm, head);
    store_head(dtype, head, op->dim, keys_of(op, pass, block) + offset, STRIP);
    memcpy(head, head_of(op, r, op->heads + op->kv_heads + kv_head), op->dim * sizeof(float));
    store_head(dtype, head, op->dim, values_of(op, pass, block) + offset * round_up(op->dim, STRIP), 1);
}

INLINE vec soft_cap(vec x, float cap) {
    const ivec negative = x < splat(0);
    const vec e = exp_nonpositive(choose(negative, x, -x) * (2 / cap));
    return choose(negative, e - 1, 1 - e) / (1 + e) * cap;
}

/* Turn one row's scores from `start` to `end` into unnormalised weights, zero where unseen, and
 * return their sum. The row is one of `count`, which are striped. */
static float softmax(const Attention *op, const Pass *pass, const Row *row, int head,
                     float *scores, int count, int start, int end) {
#define SCORE(i) (scores + striped(i, count))
    const int32_t *branch = pass->branches + row->branch_start;
    const int first = horizon(op, row), own = own_entry(pass, row);
    const float scale = op->cap ? 1 : op->scale;
    if (op->cap)
        for (int i = start; i < end; i += LANES)
            store(SCORE(i), soft_cap(load(SCORE(i)) * op->scale, op->cap));
    for (int i = start; i < min(first, row->prefix); i++) *SCORE(i) = -INFINITY;
    for (int i = max(start, row->prefix), b = max(0, first - row->prefix); i < end; i++) {
        if (b < row->branch_size && branch[b] == i) b++;
        else if (i < own || i > own + ahead(op, row)) *SCORE(i) = -INFINITY;
    }

    vec peaks = splat(-INFINITY);
    for (int i = start; i < end; i += LANES) peaks = vmax(load(SCORE(i)), peaks);
    const float peak = max_lane(peaks);

    vec whole = splat(0);
    const int whole_end = max(start, row->prefix / LANES * LANES);
    for (int i = start; i < end; i += LANES) {
        const vec weights = exp_nonpositive((load(SCORE(i)) - peak) * scale);
        store(SCORE(i), weights);
        if (i < whole_end) whole += weights;
    }

    /* A key's lane follows from its position, not from where it lies in the cache. */
    float sums[LANES];
    store(sums, whole);
    for (int i = whole_end; i < row->prefix; i++) sums[i % LANES] += *SCORE(i);
    for (int b = max(0, first - row->prefix); b < row->branch_size; b++)
        sums[(row->prefix + b) % LANES] += *SCORE(branch[b]);
    for (int a = 1; a <= ahead(op, row); a++) sums[(position(row) + a) % LANES] += *SCORE(own + a);
    /* A sink far above the peak overflows to infinity, which rightly leaves the values no weight. */
    return sum_lanes(load(sums)) + (op->sinks ? expf(op->sinks[head] - peak * scale) : 0);
#undef SCORE
}

/* The blocks of the cache that a tile of queries reads. */
typedef struct {
    int kv_head, slot, first, count;
} Reading;

/* The nth block in the order that they are read: all keys, all values, and then the next head's
 * keys, which are most likely what this thread wants next. */
INLINE const char *nth_read(const Attention *op, const Pass *pass, const Reading *reading, int n) {
    const int is_values = n >= reading->count && n < 2 * reading->count;
    const int kv_head = reading->kv_head + (n >= 2 * reading->count);
    while (n >= reading->count) n -= reading->count;
    const ptrdiff_t block =
        block_at(op, pass, min(kv_head, op->kv_heads - 1), reading->slot, reading->first + n);
    return is_values ? values_of(op, pass, block) : keys_of(op, pass, block);
}

/* Attend for `count` <= TALL_TILE queries of one slot and KV head, numbered row * group + member. */
static void attend(const Attention *op, const Pass *pass, int kv_head, int query, int count,
                   float *scratch) {
    const int group = op->heads / op->kv_heads, dim = op->dim, padded = round_up(dim, STRIP);
    const int dtype = pass->cache_dtype, size = dtype_size(dtype);
    float *head = scratch, *queries = head + padded, *mixed = queries + TALL_TILE * padded;
    float *scores = mixed + TALL_TILE * padded;

    int start = pass->extent, end = 0;
    for (int q = 0; q < count; q++) {
        const int r = (query + q) / group;
        norm_and_rotate(op, pass, r, kv_head * group + (query + q) % group, op->q_norm, head);
        for (int d = 0; d < padded; d += STRIP)
            memcpy(queries + d * count + q * STRIP, head + d, STRIP * sizeof(float));
        start = min(start, horizon(op, &pass->layout[r]) / STRIP * STRIP);
        end = max(end, own_entry(pass, &pass->layout[r]) + ahead(op, &pass->layout[r]) + 1);
    }
    const Reading reading = {kv_head, pass->layout[query / group].slot, start / STRIP,
                             (round_up(end, STRIP) - start) / STRIP};

    /* Entries past `end` are masked, and their values never read. */
    CacheStrip s = {.x = queries, .step = STRIP * size, .depth = dim};
    for (int n = 0; n < reading.count; n++) {
        s.w = nth_read(op, pass, &reading, n);
        s.ahead = nth_read(op, pass, &reading, n + 1);
        s.sums = scores + striped(start + n * STRIP, count);
        cache_strip(&s, dtype, count);
    }

    float totals[TALL_TILE];
    for (int q = 0; q < count; q++)
        totals[q] = softmax(op, pass, &pass->layout[(query + q) / group],
                            kv_head * group + (query + q) % group, scores + q * STRIP, count, start,
                            round_up(end, STRIP));

    s.step = padded * size;
    for (int n = 0; n < reading.count; n++) {
        const int at = start + n * STRIP;
        const char *values = nth_read(op, pass, &reading, reading.count + n);
        const char *next = nth_read(op, pass, &reading, reading.count + n + 1);
        s.x = scores + striped(at, count);
        s.depth = min(STRIP, end - at);
        s.accumulate = n > 0;
        for (int d = 0; d < padded; d += STRIP) {
            s.w = values + d * size;
            s.ahead = next + d * STRIP * size;
            s.sums = mixed + striped(d, count);
            cache_strip(&s, dtype, count);
        }
    }

    for (int q = 0; q < count; q++) {
        const ptrdiff_t r = (query + q) / group;
        for (int d = 0; d < padded; d += LANES)
            store(head + d, load(mixed + q * STRIP + striped(d, count)) / totals[q]);
        float *out = op->out + (r * op->heads + kv_head * group + (query + q) % group) * dim;
        memcpy(out, head, dim * sizeof(float));
    }
}

static void run_attention(const Attention *op, const Pass *pass, Worker *me) {
    memset(me->scratch, 0, round_up(op->dim, STRIP) * sizeof(float)); /* a head's padding */
    /* Work is dealt head by head, so that threads mostly keep to different parts of the cache. */
    const Range entries = share(me, op->kv_heads * pass->rows);
    for (int i = entries.start; i < entries.end; i++)
        write_entry(op, pass, i % pass->rows, i / pass->rows, me->scratch);
    barrier(me);

    const int group = op->heads / op->kv_heads, queries = pass->rows * group;
    const Range mine = share(me, op->kv_heads * queries);
    for (int i = mine.start; i < mine.end;) {
        const int query = i % queries, slot = pass->layout[query / group].slot;
        const int limit = min(TALL_TILE, min(mine.end - i, queries - query));
        int count = 1;
        while (count < limit && pass->layout[(query + count) / group].slot == slot) count++;
        attend(op, pass, i / queries, query, count, me->scratch);
        i += count;
    }
}
