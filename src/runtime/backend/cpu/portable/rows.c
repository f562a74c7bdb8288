#include "runtime/backend/cpu/portable/simd.h"

#include "runtime/backend/cpu/generic/rows.h"

const row_kernels portable_rows = ROW_KERNELS;
