#include "runtime/backend/cpu/portable/simd.h"

#include "runtime/backend/cpu/generic/floats.h"

const float_kernels portable_floats = FLOAT_KERNELS;
