#include "backend/cpu/kernels.h"

#ifdef HAVE_NEON_KERNELS
#include "backend/cpu/neon/simd.h"

#include "backend/cpu/generic/rows.h"

const row_kernels neon_rows = ROW_KERNELS;
#endif
