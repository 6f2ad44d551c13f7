/* The kernels for AVX-512. module.c calls them only where the processor has these parts of it. */
#include "ops.h"

#ifdef HAVE_X86
#include "system.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target( \
    "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,prfchw"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,prfchw")
#endif

#define USE_AVX512
#define RUN run_avx512
#include "run.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
