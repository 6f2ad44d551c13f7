/* The kernels for the extensions in TARGET, as RUN. module.c calls them only on a processor that
 * has those, so one build runs anywhere. */
#include "system.h"

#define PRAGMA(text) _Pragma(#text)
#define EXPANDED_PRAGMA(text) PRAGMA(text)

#ifdef __clang__
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#else
EXPANDED_PRAGMA(GCC target(TARGET))
#endif

#include "run.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
