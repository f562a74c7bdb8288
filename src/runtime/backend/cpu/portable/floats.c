#include "runtime/backend/cpu/portable/simd.h"

#include "runtime/backend/cpu/generic/float_matmul.h"

const float_kernels portable_floats = FLOAT_KERNELS;
