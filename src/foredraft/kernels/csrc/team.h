/* One thread's view of a run: its share of each op, its scratch memory and the barrier. */
#pragma once
#include "simd.h"
#include "threads.h"

typedef struct {
    int index, threads;
    float *scratch;
    float *shared; /* the first thread's scratch */
    int *arrivals; /* shared; counts every thread's arrival at every barrier */
    int barriers;  /* how many this thread has reached */
} Worker;

typedef struct {
    int start, end;
} Range;

INLINE Range share(const Worker *me, int items) {
    return (Range){(int)((int64_t)items * me->index / me->threads),
                   (int)((int64_t)items * (me->index + 1) / me->threads)};
}

/* A pass has hundreds of barriers microseconds apart, and OpenMP's makes a system call in each. */
static void barrier(Worker *me) {
    const int goal = ++me->barriers * me->threads;
    __atomic_fetch_add(me->arrivals, 1, __ATOMIC_ACQ_REL);
    for (int spins = 0; __atomic_load_n(me->arrivals, __ATOMIC_ACQUIRE) < goal;) {
        if (spins == 4096) {
            sched_yield(); /* the others may be waiting for this core */
            continue;
        }
        spins++;
        relax();
    }
}
