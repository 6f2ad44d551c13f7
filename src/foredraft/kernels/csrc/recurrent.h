/* A hybrid model's ops: a short convolution, a linear recurrence, and an output gate.
 *
 * A token's output comes from its parent's state, and that state from the same updates in the same
 * order, whether they are new or replayed. So a draft token's result is bit for bit what it would
 * be with its ancestors committed.
 */
#pragma once
#include "linear.h"

/* A vector's first `count` lanes, which may be more than it has. The rest are zero. */
INLINE vec load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    vec v = splat(0);
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void store_some(float *to, vec v, int count) {
    if (count >= LANES) store(to, v);
    else memcpy(to, &v, count * sizeof(float));
}

INLINE vec sigmoid(vec x) {
    const ivec negative = x < splat(0);
    const vec e = exp_nonpositive(choose(negative, x, -x));
    return choose(negative, e, splat(1)) / (1 + e);
}

static void run_gating(const Gating *op, int rows, const Worker *me) {
    const int groups = op->width / op->group;
    const Range mine = share(me, rows * groups);
    for (ptrdiff_t i = mine.start; i < mine.end; i++) {
        const float *x = op->x + i * op->group;
        const float *gates = op->gates + i / groups * op->gates_stride + i % groups * op->group;
        float *out = op->out + i * op->group;
        if (op->norm) {
            rms_norm(x, op->norm, op->eps, op->group, out);
            x = out;
        }
        for (int c = 0; c < op->group; c += LANES) {
            const int left = op->group - c;
            const vec gate = load_some(gates + c, left);
            const vec factor = op->norm ? silu(gate) : sigmoid(gate);
            store_some(out + c, load_some(x + c, left) * factor, left);
        }
    }
}

INLINE float *record_at(const StatePass *pass, int record, ptrdiff_t offset) {
    return pass->records + record * pass->record_floats + offset;
}

/* The input of the token `distance` before a row's, or NULL before the start of the text. */
INLINE const float *conv_input(const Conv *op, const Pass *pass, ptrdiff_t row, int distance) {
    const StatePass *state = &pass->state;
    const ptrdiff_t source = distance ? state->earlier[(row + 1) * state->history - distance] : row;
    if (source == NONE) return NULL;
    if (source < pass->rows) return op->x + source * op->x_stride;
    return record_at(state, source - pass->rows, op->record_offset);
}

static void run_conv(const Conv *op, const Pass *pass, const Worker *me) {
    const Range panels = share(me, round_up(op->channels, PANEL) / PANEL);
    const int start = panels.start * PANEL, end = min(op->channels, panels.end * PANEL);
    if (start >= end) return;
    for (ptrdiff_t r = 0; r < pass->rows; r++) {
        const float *inputs[op->width];
        for (int w = 0; w < op->width; w++) inputs[w] = conv_input(op, pass, r, op->width - 1 - w);
        for (int c = start; c < end; c += LANES) {
            const int left = end - c;
            vec sum = op->bias ? load_some(op->bias + c, left) : splat(0);
            for (int w = 0; w < op->width; w++) {
                const vec weight = load_some(op->weight + w * op->channels + c, left);
                if (inputs[w]) sum = madd(load_some(inputs[w] + c, left), weight, sum);
            }
            store_some(op->out + r * op->channels + c, op->silu ? silu(sum) : sum, left);
        }
        const int record = pass->state.own_records[r];
        if (record != NONE)
            memcpy(record_at(&pass->state, record, op->record_offset) + start,
                   inputs[op->width - 1] + start, (end - start) * sizeof(float));
    }
}

/* One head's part of a record: k, then u, then the decay. */
INLINE int update_size(const Scan *op) { return op->key_dim + op->value_dim + 1; }

/* A matrix, and then a query, an update, and what the key and the query read from a matrix. */
static size_t scan_scratch(const Scan *op) {
    return (size_t)op->key_dim * op->value_dim + op->key_dim + update_size(op) + 2 * op->value_dim;
}

static float inner_product(const float *a, const float *b, int count) {
    vec sums = splat(0);
    for (int i = 0; i < count; i += LANES)
        sums = madd(load_some(a + i, count - i), load_some(b + i, count - i), sums);
    return sum_lanes(sums);
}

/* The query or key of a row, scaled to `length` under the delta rule. */
static void take_vector(const Scan *op, const float *from, float length, float *to) {
    const float scale = op->delta_rule ? length / sqrtf(inner_product(from, from, op->key_dim) + 1e-6f) : 1;
    for (int i = 0; i < op->key_dim; i++) to[i] = from[i] * scale;
}

enum { READ_VECS = 4 }; /* with a key's and a query's sums for each, enough to hide FMA latency */

/* by_key = k @ matrix, and by_query = q @ matrix. */
static void read_matrix(const Scan *op, const float *matrix, const float *k, const float *q,
                        float *by_key, float *by_query) {
    const int rows = op->key_dim, columns = op->value_dim;
    int c = 0;
    for (; c + READ_VECS * LANES <= columns; c += READ_VECS * LANES) {
        vec key_sums[READ_VECS] = {0}, query_sums[READ_VECS] = {0};
        for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < READ_VECS; v++) {
                const vec entries = load(matrix + r * columns + c + v * LANES);
                key_sums[v] = madd(entries, splat(k[r]), key_sums[v]);
                query_sums[v] = madd(entries, splat(q[r]), query_sums[v]);
            }
        UNROLL for (int v = 0; v < READ_VECS; v++) {
            store(by_key + c + v * LANES, key_sums[v]);
            store(by_query + c + v * LANES, query_sums[v]);
        }
    }
    for (; c < columns; c += LANES) {
        vec key_sum = splat(0), query_sum = splat(0);
        for (int r = 0; r < rows; r++) {
            const vec entries = load_some(matrix + r * columns + c, columns - c);
            key_sum = madd(entries, splat(k[r]), key_sum);
            query_sum = madd(entries, splat(q[r]), query_sum);
        }
        store_some(by_key + c, key_sum, columns - c);
        store_some(by_query + c, query_sum, columns - c);
    }
}

enum { STATE_LEAD = 512 }; /* floats of a stored matrix that are fetched ahead */

/* to = decay * from + outer(k, u). The two may be one matrix. */
static void apply_update(const Scan *op, const float *update, const float *from, float *to) {
    const int rows = op->key_dim, columns = op->value_dim;
    const float *u = update + rows;
    const vec decay = splat(u[columns]);
    for (int r = 0; r < rows; r++, from += columns, to += columns) {
        const vec key = splat(update[r]);
        int c = 0;
        for (; c + PANEL <= columns; c += PANEL) {
            __builtin_prefetch(from + c + STATE_LEAD);
            UNROLL for (int v = c; v < c + PANEL; v += LANES)
                store(to + v, madd(key, load(u + v), decay * load(from + v)));
        }
        for (; c < columns; c += LANES) {
            const int left = columns - c;
            const vec decayed = decay * load_some(from + c, left);
            store_some(to + c, madd(key, load_some(u + c, left), decayed), left);
        }
    }
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/* A row's output and update for one head, from its parent's matrix, which is only read. */
static void run_token(const Scan *op, ptrdiff_t row, int head, const float *matrix, float *update,
                      float *scratch) {
    const int key_dim = op->key_dim, value_dim = op->value_dim;
    const int key_width = op->key_heads * key_dim;
    const float *qkv = op->qkv + row * (2 * key_width + op->heads * value_dim);
    const float *query = qkv + head / (op->heads / op->key_heads) * key_dim;
    const float *v = qkv + 2 * key_width + head * value_dim;
    float *q = scratch, *by_key = q + key_dim, *by_query = by_key + value_dim;
    float *k = update, *u = k + key_dim;
    take_vector(op, query, 1 / sqrtf(key_dim), q);
    take_vector(op, query + key_width, 1, k);

    float strength = op->gates[row * op->gates_stride + head];
    float log_decay = op->gates[row * op->gates_stride + op->heads + head];
    if (op->a_log) {
        strength = 1 / (1 + expf(-strength));
        log_decay = -expf(op->a_log[head]) * softplus(log_decay + op->dt_bias[head]);
    }
    const float decay = expf(log_decay), overlap = inner_product(q, k, key_dim);
    u[value_dim] = decay;

    read_matrix(op, matrix, k, q, by_key, by_query);
    float *out = op->out + (row * op->heads + head) * value_dim;
    for (int c = 0; c < value_dim; c++) {
        u[c] = strength * (op->delta_rule ? v[c] - decay * by_key[c] : v[c]);
        out[c] = decay * by_query[c] + overlap * u[c];
    }
}

/* One request's steps for one head. */
static void run_walk(const Scan *op, const StatePass *pass, int walk, int head, float *scratch) {
    const ptrdiff_t size = (ptrdiff_t)op->key_dim * op->value_dim;
    const ptrdiff_t record_offset = op->record_offset + (ptrdiff_t)head * update_size(op);
    const ptrdiff_t state_offset = op->state_offset + head * size;
    float *unsaved = scratch, *unrecorded = unsaved + size;
    const float *matrix = NULL;
    const Step *end = pass->steps + pass->walks[walk + 1];
    for (const Step *step = pass->steps + pass->walks[walk]; step < end; step++) {
        if (step->load == EMPTY) matrix = memset(unsaved, 0, size * sizeof(float));
        else if (step->load != NONE)
            matrix = pass->states + step->load * pass->state_floats + state_offset;
        float *update = unrecorded;
        if (step->record != NONE) update = record_at(pass, step->record, record_offset);
        if (step->row != NONE)
            run_token(op, step->row, head, matrix, update, unrecorded + update_size(op));

        const int is_leaf = step + 1 == end || step[1].load != NONE;
        if (is_leaf && step->save == NONE) continue; /* nothing reads its matrix */
        float *next = unsaved;
        if (step->save != NONE) next = pass->states + step->save * pass->state_floats + state_offset;
        apply_update(op, update, matrix, next);
        matrix = next;
    }
}

static void run_scan(const Scan *op, const StatePass *pass, const Worker *me) {
    /* Work is dealt head by head, so that a long prefill is spread over all threads. */
    const Range mine = share(me, op->heads * pass->walk_count);
    for (int i = mine.start; i < mine.end; i++)
        run_walk(op, pass, i % pass->walk_count, i / pass->walk_count, me->scratch);
}
