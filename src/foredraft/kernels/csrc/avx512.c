#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,prfchw"
#define USE_AVX512
#define RUN run_avx512
#include "x86.h"
