#define TARGET "avx2,fma,f16c,prfchw"
#define USE_AVX2
#define RUN run_avx2
#include "x86.h"
