/* Running one function on several threads at once. */
#pragma once

typedef void (*ThreadFunction)(void *argument, int index, int threads);

/* Returns when all have. There may be fewer threads than `wanted`, and the caller is the first. */
void run_on_threads(ThreadFunction function, void *argument, int wanted);

/* Tells the core that this thread is spinning. */
static inline __attribute__((always_inline)) void relax(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
