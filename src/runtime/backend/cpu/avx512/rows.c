#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include "backend/cpu/avx512/simd.h"

#include "backend/cpu/generic/rows.h"

const row_kernels avx512_rows = ROW_KERNELS;
#endif
