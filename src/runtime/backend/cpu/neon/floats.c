#include "backend/cpu/kernels.h"

#ifdef HAVE_NEON_KERNELS
#include "backend/cpu/neon/simd.h"

#include "backend/cpu/generic/floats.h"

const float_kernels neon_floats = FLOAT_KERNELS;
#endif
