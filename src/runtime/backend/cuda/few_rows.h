/* The Hopper kernels for a dense matrix and the few rows of a decoding step. */
#pragma once

#include "runtime/backend/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The GEMV for LAYOUT_PLAIN. Returns false, having launched nothing, unless x is one row and the GPU is a Hopper. */
bool launch_plain_gemv(cuda_queue *q, const gemm_job *job);

/* As launch_dense_gemm and dense_gemm_splits, for codes of up to 8 bits, and not for INT8. */
enum { SKINNY_ROWS_MAX = 64 };
void launch_skinny_gemm(cuda_queue *q, const gemm_job *gemm);
int skinny_gemm_splits(const cuda_queue *q, const gemm_job *gemm);

#ifdef __cplusplus
}
#endif
