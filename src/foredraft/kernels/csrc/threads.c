/* PyTorch's OpenMP threads where the compiler has OpenMP, and else a pool of our own: Apple's
 * compiler has none. */
#include "threads.h"

#ifdef _OPENMP
#include <omp.h>

void run_on_threads(ThreadFunction function, void *argument, int wanted) {
#pragma omp parallel num_threads(wanted)
    function(argument, omp_get_thread_num(), omp_get_num_threads());
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <time.h>
#ifdef __APPLE__
#include <pthread/qos.h>
#endif

enum {
    MOST_THREADS = 256,
    /* A thread stays awake this long, which spans the Python between two passes. */
    AWAKE_NANOSECONDS = 2000000,
};

typedef struct {
    int called; /* set by the caller, and cleared by the thread once it has done its part */
    pthread_cond_t wake;
} __attribute__((aligned(128))) Member;

static struct {
    pthread_mutex_t turn; /* held for a whole run, since Python threads may call at once */
    pthread_mutex_t sleep;
    int started; /* members from 1 to this have a thread */
    ThreadFunction function;
    void *argument;
    int threads;
    Member members[MOST_THREADS];
} pool;

static int is_called(const Member *member) {
    return __atomic_load_n(&member->called, __ATOMIC_ACQUIRE);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

/* Spin until `called` has this value, but briefly. Then offer the core to other threads. */
static int comes_soon(const Member *member, int called) {
    for (int spins = 0; spins < 256; spins++) {
        if (is_called(member) == called) return 1;
        relax();
    }
    sched_yield();
    return 0;
}

static void wait_for_call(Member *me) {
    const int64_t bedtime = nanoseconds() + AWAKE_NANOSECONDS;
    while (nanoseconds() < bedtime)
        if (comes_soon(me, 1)) return;
    pthread_mutex_lock(&pool.sleep);
    while (!is_called(me)) pthread_cond_wait(&me->wake, &pool.sleep);
    pthread_mutex_unlock(&pool.sleep);
}

static void *serve(void *member) {
    Member *me = member;
#ifdef __APPLE__
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); /* prefer a performance core */
#endif
    for (;;) {
        wait_for_call(me);
        pool.function(pool.argument, (int)(me - pool.members), pool.threads);
        __atomic_store_n(&me->called, 0, __ATOMIC_RELEASE);
    }
    return NULL;
}

/* Also what the child of a fork needs, since it inherits no threads. */
static void empty_pool(void) {
    pthread_mutex_init(&pool.turn, NULL);
    pthread_mutex_init(&pool.sleep, NULL);
    pool.started = 0;
}

__attribute__((constructor)) static void open_pool(void) {
    empty_pool();
    pthread_atfork(NULL, NULL, empty_pool);
}

/* Whether it could. The thread blocks every signal, so that Ctrl-C reaches Python's. */
static int start_member(Member *member) {
    sigset_t all, before;
    pthread_t thread;
    member->called = 0;
    pthread_cond_init(&member->wake, NULL);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failed = pthread_create(&thread, NULL, serve, member);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failed) pthread_detach(thread);
    return !failed;
}

void run_on_threads(ThreadFunction function, void *argument, int wanted) {
    pthread_mutex_lock(&pool.turn);
    int threads = 1;
    for (; threads < wanted && threads < MOST_THREADS; threads++) {
        if (threads <= pool.started) continue;
        if (!start_member(&pool.members[threads])) break;
        pool.started = threads;
    }
    pool.function = function;
    pool.argument = argument;
    pool.threads = threads;

    pthread_mutex_lock(&pool.sleep);
    for (int i = 1; i < threads; i++) {
        __atomic_store_n(&pool.members[i].called, 1, __ATOMIC_RELEASE);
        pthread_cond_signal(&pool.members[i].wake);
    }
    pthread_mutex_unlock(&pool.sleep);

    function(argument, 0, threads);
    for (int i = 1; i < threads; i++)
        while (!comes_soon(&pool.members[i], 0)) continue;
    pthread_mutex_unlock(&pool.turn);
}
#endif
