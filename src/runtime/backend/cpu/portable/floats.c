#include "backend/cpu/portable/simd.h"

#include "backend/cpu/generic/floats.h"

const float_kernels portable_floats = FLOAT_KERNELS;
