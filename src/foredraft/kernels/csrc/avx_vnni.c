/* AVX2 with the instruction that multiplies 8-bit weights, as in Intel's laptops since 2021. */
#include "ops.h"

#ifdef HAVE_AVX_VNNI
#ifndef TARGET /* a check may ask for AVX-512's encoding of that instruction */
#define TARGET "avx2,avxvnni,fma,f16c,prfchw"
#endif
#define USE_AVX2
#define USE_VNNI
#define RUN run_avx_vnni
#include "target.h"
#endif
