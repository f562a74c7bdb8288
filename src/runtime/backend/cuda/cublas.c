/* Dense bfloat16 products through cuBLASLt. It is column-major, so it computes y^T = w x^T.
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

static cublasLtMatrixLayout_t make_layout(gpu *c, cudaDataType type, int along, int across) {
    cublasLtMatrixLayout_t layout = NULL;
    note(c, cublasLtMatrixLayoutCreate(&layout, type, (uint64_t)along, (uint64_t)across, along));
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

static void make_plan(gpu *c, const blas_shape *s, blas_plan *plan) {
    const cublasOperation_t transpose = s->w_is_inner_major ? CUBLAS_OP_N : CUBLAS_OP_T;
    note(c, cublasLtMatmulDescCreate(&plan->desc, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    note(c, cublasLtMatmulDescSetAttribute(plan->desc, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose));
    plan->w = s->w_is_inner_major ? make_layout(c, CUDA_R_16BF, s->outputs, s->inner)
                                  : make_layout(c, CUDA_R_16BF, s->inner, s->outputs);
    plan->x = make_layout(c, CUDA_R_16BF, s->inner, s->rows);
    plan->y = make_layout(c, s->y_is_f32 ? CUDA_R_32F : CUDA_R_16BF, s->outputs, s->rows);

    choose_algorithm(c, plan, ALIGNED);
    if (c->blas_fault == CUBLAS_STATUS_SUCCESS) plan->shape = *s;
}

static const blas_plan *find_plan(gpu *c, const blas_shape *shape) {
    for (const blas_plan *plan = c->plans; plan < c->plans + BLAS_PLANS; plan++)
        if (memcmp(&plan->shape, shape, sizeof *shape) == 0) return plan;
    blas_plan *oldest = &c->plans[c->plans_made++ % BLAS_PLANS];
    free_plan(oldest);
    make_plan(c, shape, oldest);
    return oldest;
}

static void run_plan(gpu *c, const blas_plan *plan, const void *w, const void *x, void *y, float scale, float kept) {
    if (c->blas_fault != CUBLAS_STATUS_SUCCESS) return;
    note(c, cublasLtMatmul(c->blas, plan->desc, &scale, w, plan->w, x, plan->x, &kept, y, plan->y, y, plan->y,
                           &plan->algorithm, c->scratch.blas_workspace, BLAS_WORKSPACE_BYTES, c->queue.stream));
}

void blas_gemm(gpu *c, const blas_shape *shape, const void *w, const device_bf16 *x, void *y) {
    run_plan(c, find_plan(c, shape), w, x, y, 1, 0);
}

/* Also gathers the low bits of its addresses. */
static cublasLtMatrixLayout_t layout_of(gpu *c, blas_operand o, size_t count, uintptr_t *addresses) {
    const int32_t items = (int32_t)count;
    const int64_t step = (int64_t)o.step;
    cublasLtMatrixLayout_t layout = NULL;
    note(c,
         cublasLtMatrixLayoutCreate(&layout, o.is_bf16 ? CUDA_R_16BF : CUDA_R_32F, o.width, o.rows, (int64_t)o.stride));
    note(c, cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &items, sizeof items));
    note(c, cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step));
    *addresses |= (uintptr_t)o.data | (o.stride | o.step) * (o.is_bf16 ? sizeof(device_bf16) : sizeof(float));
    return layout;
}

void blas_batched_gemm(gpu *c, blas_operand a, blas_operand b, blas_operand to, size_t count, float scale, bool add) {
    const cublasOperation_t transposes[] = {b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                                            a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
    blas_plan plan = {0};
    uintptr_t addresses = ALIGNED;
    note(c, cublasLtMatmulDescCreate(&plan.desc, a.is_bf16 ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_FAST_TF32,
                                     CUDA_R_32F));
    note(c, cublasLtMatmulDescSetAttribute(plan.desc, CUBLASLT_MATMUL_DESC_TRANSA, &transposes[0], sizeof *transposes));
    note(c, cublasLtMatmulDescSetAttribute(plan.desc, CUBLASLT_MATMUL_DESC_TRANSB, &transposes[1], sizeof *transposes));
    plan.w = layout_of(c, b, count, &addresses);
    plan.x = layout_of(c, a, count, &addresses);
    plan.y = layout_of(c, to, count, &addresses);
    choose_algorithm(c, &plan, 1U << __builtin_ctzll(addresses));
    run_plan(c, &plan, b.data, a.data, (void *)to.data, scale, add);
    free_plan(&plan);
}
