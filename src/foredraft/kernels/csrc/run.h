/* Run a list of ops in one parallel region. Included once for each instruction set, as RUN. */
#include "attention.h"
#include "linear.h"
#include "noise.h"
#include "recurrent.h"
#include "threads.h"

static size_t scratch_floats(const Op *ops, int count, const Pass *pass) {
    size_t most = 0;
    for (const Op *op = ops; op < ops + count; op++) {
        const size_t need = op->kind == LINEAR      ? linear_scratch(&op->linear, pass->rows)
                            : op->kind == ATTENTION ? attention_scratch(&op->attention, pass)
                            : op->kind == SCAN      ? scan_scratch(&op->scan)
                                                    : 0;
        if (need > most) most = need;
    }
    return (most / 16 + 1) * 16; /* whole cache lines, so that threads share none */
}

static void work(const Op *ops, int count, const Pass *pass, Worker *me) {
    for (const Op *op = ops, *end = ops + count; op < end; op++) {
        if (op->kind == LINEAR) fetch_start(&op->linear.weight, me);
        if (op > ops) barrier(me);
        switch (op->kind) {
        case LINEAR:
            if (is_blocked(op->linear.weight.dtype)) run_block_linear(&op->linear, pass->rows, me);
            else run_linear(&op->linear, pass->rows, me);
            break;
        case NORM: run_norm(&op->norm, pass->rows, me); break;
        case ATTENTION: run_attention(&op->attention, pass, me); break;
        case TOP_K: run_top_k(&op->top_k, pass->rows, me); break;
        case GATHER: run_gather(&op->gather, pass->rows, me); break;
        case NOISE: run_noise(&op->noise, pass->rows, me); break;
        case GATING: run_gating(&op->gating, pass->rows, me); break;
        case CONV: run_conv(&op->conv, pass, me); break;
        case SCAN: run_scan(&op->scan, &pass->state, me); break;
        }
    }
}

typedef struct {
    const Op *ops;
    int count;
    const Pass *pass;
    float *scratch;
    size_t floats; /* of scratch, for each thread */
    int arrivals __attribute__((aligned(64)));
} Job;

static void start_worker(void *argument, int index, int threads) {
    Job *job = argument;
    Worker me = {index, threads, job->scratch + index * job->floats, job->scratch, &job->arrivals};
    work(job->ops, job->count, job->pass, &me);
}

int RUN(const Op *ops, int count, const Pass *pass) {
    Job job = {ops, count, pass, .floats = scratch_floats(ops, count, pass)};
    const size_t bytes = pass->threads * job.floats * sizeof(float);
    if (posix_memalign((void **)&job.scratch, 64, bytes)) return -1;
    run_on_threads(start_worker, &job, pass->threads);
    free(job.scratch);
    return 0;
}
