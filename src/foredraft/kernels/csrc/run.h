/* Run a list of ops in one parallel region. Included once for each instruction set, as RUN. */
#include "attention.h"
#include "linear.h"
#include "noise.h"

static size_t scratch_floats(const Op *ops, int count, const Pass *pass) {
    size_t most = 0;
    for (const Op *op = ops; op < ops + count; op++) {
        const size_t need = op->kind == LINEAR      ? linear_scratch(&op->linear, pass->rows)
                            : op->kind == ATTENTION ? attention_scratch(&op->attention, pass)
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
        case LINEAR: run_linear(&op->linear, pass->rows, me); break;
        case NORM: run_norm(&op->norm, pass->rows, me); break;
        case ATTENTION: run_attention(&op->attention, pass, me); break;
        case TOP_K: run_top_k(&op->top_k, pass->rows, me); break;
        case GATHER: run_gather(&op->gather, pass->rows, me); break;
        case NOISE: run_noise(&op->noise, pass->rows, me); break;
        }
    }
}

int RUN(const Op *ops, int count, const Pass *pass) {
    const size_t floats = scratch_floats(ops, count, pass);
    float *scratch;
    if (posix_memalign((void **)&scratch, 64, pass->threads * floats * sizeof(float))) return -1;
    int arrivals __attribute__((aligned(64))) = 0;
#ifdef _OPENMP
#pragma omp parallel num_threads(pass->threads)
    {
        const int index = omp_get_thread_num();
        Worker me = {index, omp_get_num_threads(), scratch + index * floats, &arrivals, 0};
        work(ops, count, pass, &me);
    }
#else
    work(ops, count, pass, &(Worker){0, 1, scratch, &arrivals, 0});
#endif
    free(scratch);
    return 0;
}
