/* GEMMs through cuBLASLt. The library is column-major, so it is asked for y^T = w x^T.
 * The algorithm is its heuristic's first choice, never a timed one, so that a seed gives one reply run after run. */
#include <string.h>

#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"

enum { ALIGNED = 256 }; /* the most that cuBLASLt asks for, and its default */

static void note(gpu *c, cublasStatus_t result) {
    if (c->blas_fault == CUBLAS_STATUS_SUCCESS) c->blas_fault = result;
}

static void free_plan(blas_plan *plan) {
    if (plan->desc) cublasLtMatmulDescDestroy(plan->desc);
    if (plan->w) cublasLtMatrixLayoutDestroy(plan->w);
    if (plan->x) cublasLtMatrixLayoutDestroy(plan->x);
    if (plan->y) cublasLtMatrixLayoutDestroy(plan->y);
    *plan = (blas_plan){0};
}

void blas_free_plans(gpu *c) {
    for (size_t i = 0; i < BLAS_PLANS; i++) free_plan(&c->plans[i]);
}

static cublasLtMatrixLayout_t layout_of(gpu *c, blas_operand o, size_t count) {
    const int32_t items = (int32_t)count;
    const int64_t step = (int64_t)o.step;
    const cudaDataType type = o.is_bf16 ? CUDA_R_16BF : CUDA_R_32F;
    cublasLtMatrixLayout_t layout = NULL;
    note(c, cublasLtMatrixLayoutCreate(&layout, type, o.width, o.rows, (int64_t)o.stride));
    note(c, cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &items, sizeof items));
    note(c, cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step));
    return layout;
}

/* Every operand's address is a multiple of `alignment`. */
static void choose_algorithm(gpu *c, blas_plan *plan, uint32_t alignment) {
    const uint64_t workspace = BLAS_WORKSPACE_BYTES;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* partial sums stay in float32 */
    static const cublasLtMatmulPreferenceAttributes_t operands[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    cublasLtMatmulPreferenceOpaque_t preference;
    note(c, cublasLtMatmulPreferenceInit(&preference));
    note(c, cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                                 sizeof workspace));
    note(c, cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
                                                 sizeof reductions));
    for (size_t i = 0; i < COUNT(operands); i++)
        note(c, cublasLtMatmulPreferenceSetAttribute(&preference, operands[i], &alignment, sizeof alignment));
    cublasLtMatmulHeuristicResult_t first = {0};
    int found = 0;
    note(c, cublasLtMatmulAlgoGetHeuristic(c->blas, plan->desc, plan->w, plan->x, plan->y, plan->y, &preference, 1,
                                           &first, &found));
    if (!found) note(c, CUBLAS_STATUS_NOT_SUPPORTED);
    plan->algorithm = first.algo;
}

static blas_plan make_plan(gpu *c, blas_operand x, blas_operand w, blas_operand y, size_t count, uint32_t alignment) {
    const cublasOperation_t w_op = w.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    const cublasOperation_t x_op = x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    const cublasComputeType_t compute = x.is_bf16 ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_FAST_TF32;
    blas_plan plan = {.w = layout_of(c, w, count), .x = layout_of(c, x, count), .y = layout_of(c, y, count)};
    note(c, cublasLtMatmulDescCreate(&plan.desc, compute, CUDA_R_32F));
    note(c, cublasLtMatmulDescSetAttribute(plan.desc, CUBLASLT_MATMUL_DESC_TRANSA, &w_op, sizeof w_op));
    note(c, cublasLtMatmulDescSetAttribute(plan.desc, CUBLASLT_MATMUL_DESC_TRANSB, &x_op, sizeof x_op));
    choose_algorithm(c, &plan, alignment);
    return plan;
}

static const blas_plan *find_plan(gpu *c, const blas_shape *s) {
    for (const blas_plan *plan = c->plans; plan < c->plans + BLAS_PLANS; plan++)
        if (memcmp(&plan->shape, s, sizeof *s) == 0) return plan;
    const size_t rows = (size_t)s->rows, inner = (size_t)s->inner, outputs = (size_t)s->outputs;
    const blas_operand w =
        s->w_is_inner_major ? bf16_operand(NULL, inner, outputs, false) : bf16_operand(NULL, outputs, inner, true);
    const blas_operand y = {.rows = rows, .width = outputs, .stride = outputs, .is_bf16 = !s->y_is_f32};
    blas_plan *oldest = &c->plans[c->plans_made++ % BLAS_PLANS];
    free_plan(oldest);
    *oldest = make_plan(c, bf16_operand(NULL, rows, inner, false), w, y, 1, ALIGNED);
    if (c->blas_fault == CUBLAS_STATUS_SUCCESS) oldest->shape = *s;
    return oldest;
}

static void run_plan(gpu *c, const blas_plan *plan, const void *w, const void *x, void *y, float alpha, float beta) {
    if (c->blas_fault != CUBLAS_STATUS_SUCCESS) return;
    note(c, cublasLtMatmul(c->blas, plan->desc, &alpha, w, plan->w, x, plan->x, &beta, y, plan->y, y, plan->y,
                           &plan->algorithm, c->scratch.blas_workspace, BLAS_WORKSPACE_BYTES, c->queue.stream));
}

void blas_gemm(gpu *c, const blas_shape *shape, const void *w, const device_bf16 *x, void *y) {
    run_plan(c, find_plan(c, shape), w, x, y, 1, 0);
}

/* A bit is set here if it may be set in the address of one of the operand's rows. */
static uintptr_t address_bits(blas_operand o) {
    return (uintptr_t)o.data | (o.stride | o.step) * (o.is_bf16 ? sizeof(device_bf16) : sizeof(float));
}

void blas_batched_gemm(gpu *c, blas_operand a, blas_operand b, blas_operand to, size_t count, float scale, bool add) {
    const uintptr_t addresses = ALIGNED | address_bits(a) | address_bits(b) | address_bits(to);
    blas_plan plan = make_plan(c, a, b, to, count, 1U << __builtin_ctzll(addresses));
    run_plan(c, &plan, b.data, a.data, (void *)to.data, scale, add);
    free_plan(&plan);
}
