/* The kernels for AVX2 with FMA and F16C. module.c calls them only where the processor has all. */
#include "ops.h"

#ifdef HAVE_X86
#include "system.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,prfchw"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,prfchw")
#endif

#define USE_AVX2
#define RUN run_avx2
#include "run.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
