/* NEON with the instruction that multiplies 8-bit weights. */
#include "ops.h"

#ifdef HAVE_DOTPROD
#define TARGET "arch=armv8.2-a+dotprod"
#define USE_DOTPROD
#define RUN run_dotprod
#include "target.h"
#endif
