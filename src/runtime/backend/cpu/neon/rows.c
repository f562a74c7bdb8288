#include "runtime/backend/cpu/kernels.h"

#ifdef HAVE_NEON_KERNELS
#include "runtime/backend/cpu/neon/simd.h"

#include "runtime/backend/cpu/generic/rows.h"

const row_kernels neon_rows = ROW_KERNELS;
#endif
