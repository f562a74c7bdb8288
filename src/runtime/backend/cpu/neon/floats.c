#include "runtime/backend/cpu/kernels.h"

#ifdef HAVE_NEON_KERNELS
#include "runtime/backend/cpu/neon/simd.h"

#include "runtime/backend/cpu/generic/float_matmul.h"

const float_kernels neon_floats = FLOAT_KERNELS;
#endif
