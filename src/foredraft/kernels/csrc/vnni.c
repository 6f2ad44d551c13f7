/* AVX-512 with the instruction that multiplies 8-bit weights. */
#include "ops.h"

#ifdef HAVE_X86
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,prfchw"
#define USE_AVX512
#define USE_VNNI
#define RUN run_vnni
#include "target.h"
#endif
