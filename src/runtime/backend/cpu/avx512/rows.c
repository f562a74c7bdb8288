#include "runtime/backend/cpu/kernels.h"

#ifdef __x86_64__
#include "runtime/backend/cpu/avx512/simd.h"

#include "runtime/backend/cpu/generic/rows.h"

const row_kernels avx512_rows = ROW_KERNELS;
#endif
