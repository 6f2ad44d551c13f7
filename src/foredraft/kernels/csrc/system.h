/* System headers, included before any target pragma so that it applies to our code alone. */
#pragma once
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
