#include "ops.h"

#ifdef HAVE_X86
#define TARGET "avx2,fma,f16c,prfchw"
#define USE_AVX2
#define RUN run_avx2
#include "target.h"
#endif
