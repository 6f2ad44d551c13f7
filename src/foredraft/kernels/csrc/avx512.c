#include "ops.h"

#ifdef HAVE_X86
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,prfchw"
#define USE_AVX512
#define RUN run_avx512
#include "target.h"
#endif
