/* The kernels on 128-bit vectors: NEON on Arm, SSE2 on x86, or whatever the compiler has. */
#include "system.h"

#define RUN run_portable
#include "run.h"
