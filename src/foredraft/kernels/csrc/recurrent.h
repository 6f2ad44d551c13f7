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

/* A matrix, two updates, a query, and what the key and the query read from a matrix. */
static size_t scan_scratch(const Scan *op) {
    const size_t matrix = (size_t)op->key_dim * op->value_dim;
    return matrix + 2 * update_size(op) + op->key_dim + 2 * op->value_dim;
}

static float inner_product(const float *a, const float *b, int count) {
    vec sums = splat(0);
    for (int i = 0; i < count; i += LANES)
        sums = madd(load_some(a + i, count - i), load_some(b + i, count - i), sums);
    return sum_lanes(sums);
}

/* The query or key of a row, scaled to `length` under the delta rule. */
static void take_vector(const Scan *op, const float *from, float length, float *to) {
    float scale = 1;
    if (op->delta_rule) scale = length / sqrtf(inner_product(from, from, op->key_dim) + 1e-6f);
    for (int i = 0; i < op->key_dim; i++) to[i] = from[i] * scale;
}

enum {
    SWEEP_VECS = 4,   /* with a key's and a query's sums for each, enough to hide FMA latency */
    MOST_UPDATES = 8, /* that one sweep applies */
};

/* One head's state in hand: `matrix`, once the updates have been applied to it. They wait for the
 * next token, so that one sweep over the matrix serves them all, and a leaf's is never applied. */
typedef struct {
    const float *matrix;
    const float *updates[MOST_UPDATES];
    int count;
    float *saved;   /* the stored state that the result is to become, or NULL */
    float *unsaved; /* where it goes otherwise */
} Hand;

/* What a sweep also computes: by_key = k @ matrix, and by_query = q @ matrix. */
typedef struct {
    const float *k, *q;
    float *by_key, *by_query;
} Readout;

/* Sweep `vecs` vectors of columns from `column` on, of which the last has `lanes`. */
INLINE void sweep_columns(const Scan *op, const Hand *hand, int count, float *to,
                          const Readout *read, int column, int vecs, int lanes) {
    const int rows = op->key_dim, columns = op->value_dim;
    /* A stored matrix is followed by the next head's, which this thread most likely takes next. */
    const int is_stored = hand->matrix != hand->unsaved;
    const float *ahead = hand->matrix + (columns + column) * rows;
    const float *from = hand->matrix + column;
    to += column;
    vec key_sums[SWEEP_VECS] = {0}, query_sums[SWEEP_VECS] = {0};
    for (int r = 0; r < rows; r++, from += columns, to += columns, ahead += vecs * LANES) {
        vec entries[SWEEP_VECS];
        EACH(v, vecs, SWEEP_VECS) {
            if (is_stored && v * LANES % PANEL == 0) __builtin_prefetch(ahead + v * LANES, 0, 2);
            entries[v] = load_some(from + v * LANES, lanes);
        }
        for (int i = 0; i < count; i++) {
            const float *u = hand->updates[i] + rows;
            const vec key = splat(hand->updates[i][r]), decay = splat(u[columns]);
            EACH(v, vecs, SWEEP_VECS)
                entries[v] = madd(key, load_some(u + column + v * LANES, lanes), decay * entries[v]);
        }
        EACH(v, vecs, SWEEP_VECS) {
            if (count) store_some(to + v * LANES, entries[v], lanes);
            key_sums[v] = madd(entries[v], splat(read->k[r]), key_sums[v]);
            query_sums[v] = madd(entries[v], splat(read->q[r]), query_sums[v]);
        }
    }
    EACH(v, vecs, SWEEP_VECS) {
        store_some(read->by_key + column + v * LANES, key_sums[v], lanes);
        store_some(read->by_query + column + v * LANES, query_sums[v], lanes);
    }
}

/* Apply the waiting updates, each as matrix = decay * matrix + outer(k, u), and read the result. */
static void sweep(const Scan *op, Hand *hand, const Readout *readout) {
    /* Copies, which the compiler knows that no store changes. */
    const Scan sizes = *op;
    const Hand held = *hand;
    const Readout read = *readout;
    float *to = held.saved ? held.saved : held.unsaved;
    int c = 0;
    for (; c + SWEEP_VECS * LANES <= sizes.value_dim; c += SWEEP_VECS * LANES) {
        if (held.count == 1) sweep_columns(&sizes, &held, 1, to, &read, c, SWEEP_VECS, LANES);
        else sweep_columns(&sizes, &held, held.count, to, &read, c, SWEEP_VECS, LANES);
    }
    for (; c < sizes.value_dim; c += LANES)
        sweep_columns(&sizes, &held, held.count, to, &read, c, 1, sizes.value_dim - c);
    if (held.count) hand->matrix = to;
    hand->count = 0;
    hand->saved = NULL;
}

/* A sweep for the sake of the matrix alone. */
static void settle(const Scan *op, Hand *hand, float *scratch) {
    const float *any_key = hand->updates[0];
    sweep(op, hand, &(Readout){any_key, any_key, scratch, scratch});
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

/* A row's output and update for one head, from its parent's state, which is in hand. */
static void run_token(const Scan *op, ptrdiff_t row, int head, Hand *hand, float *update,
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

    sweep(op, hand, &(Readout){k, q, by_key, by_query});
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
    float *matrices = pass->states + op->state_offset + head * size;
    Hand hand = {.unsaved = scratch};
    /* Two take turns, since a token's update is written while its parent's is waiting. */
    float *unrecorded = scratch + size, *vectors = unrecorded + 2 * update_size(op);

    for (int i = pass->walks[walk]; i < pass->walks[walk + 1]; i++) {
        const Step *step = &pass->steps[i];
        const int joins_sweep = step->row != NONE && step->load == NONE;
        if (!joins_sweep && (hand.saved || hand.count == MOST_UPDATES)) settle(op, &hand, vectors);
        if (step->load != NONE) {
            hand.count = 0;
            hand.matrix = step->load == EMPTY ? memset(hand.unsaved, 0, size * sizeof(float))
                                              : matrices + step->load * pass->state_floats;
        }
        float *update = unrecorded + i % 2 * update_size(op);
        if (step->record != NONE) update = record_at(pass, step->record, record_offset);
        if (step->row != NONE) run_token(op, step->row, head, &hand, update, vectors);
        hand.updates[hand.count++] = update;
        if (step->save != NONE) hand.saved = matrices + step->save * pass->state_floats;
    }
    if (hand.saved) settle(op, &hand, vectors);
}

static void run_scan(const Scan *op, const StatePass *pass, const Worker *me) {
    /* Work is dealt head by head, so that a long prefill is spread over all threads. */
    const Range mine = share(me, op->heads * pass->walk_count);
    for (int walk = 0; walk < pass->walk_count; walk++)
        for (int head = 0; head < op->heads; head++) {
            const int item = head * pass->walk_count + walk;
            if (mine.start <= item && item < mine.end) run_walk(op, pass, walk, head, me->scratch);
        }
}
