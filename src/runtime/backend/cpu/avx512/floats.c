#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx512/simd.h"

#include "runtime/backend/cpu/generic/float_matmul.h"

const float_kernels avx512_floats = FLOAT_KERNELS;
#endif
