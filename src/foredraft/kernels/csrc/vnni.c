/* AVX-512 with the instruction that multiplies 8-bit weights. */
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,prfchw"
#define USE_AVX512
#define USE_VNNI
#define RUN run_vnni
#include "x86.h"
