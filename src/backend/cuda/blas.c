/* Dense bfloat16 products through cuBLASLt. It is column-major, so it computes y^T = w x^T.
 * The algorithm is its heuristic's first choice, never a timed one, so that a seed gives one reply run after run. */
#include <string.h>

#include "backend/cuda/card.h"

static void note(card *c, cublasStatus_t result) {
    if (c->blas_fault == CUBLAS_STATUS_SUCCESS) c->blas_fault = result;
}

static void free_plan(blas_plan *plan) {
    if (plan->product) cublasLtMatmulDescDestroy(plan->product);
    if (plan->w) cublasLtMatrixLayoutDestroy(plan->w);
    if (plan->x) cublasLtMatrixLayoutDestroy(plan->x);
    if (plan->y) cublasLtMatrixLayoutDestroy(plan->y);
    *plan = (blas_plan){0};
}

void blas_free_plans(card *c) {
    for (size_t i = 0; i < BLAS_PLANS; i++) free_plan(&c->plans[i]);
}

static cublasLtMatrixLayout_t make_layout(card *c, cudaDataType type, int along, int across) {
    cublasLtMatrixLayout_t layout = NULL;
    note(c, cublasLtMatrixLayoutCreate(&layout, type, (uint64_t)along, (uint64_t)across, along));
    return layout;
}

static void make_plan(card *c, const blas_shape *s, blas_plan *plan) {
    const cublasOperation_t turn = s->w_is_inner_major ? CUBLAS_OP_N : CUBLAS_OP_T;
    note(c, cublasLtMatmulDescCreate(&plan->product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    note(c, cublasLtMatmulDescSetAttribute(plan->product, CUBLASLT_MATMUL_DESC_TRANSA, &turn, sizeof turn));
    plan->w = s->w_is_inner_major ? make_layout(c, CUDA_R_16BF, s->outputs, s->inner)
                                  : make_layout(c, CUDA_R_16BF, s->inner, s->outputs);
    plan->x = make_layout(c, CUDA_R_16BF, s->inner, s->rows);
    plan->y = make_layout(c, s->y_is_f32 ? CUDA_R_32F : CUDA_R_16BF, s->outputs, s->rows);

    const uint64_t workspace = BLAS_WORKSPACE_BYTES;
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE; /* partial sums stay in float32 */
    cublasLtMatmulPreferenceOpaque_t preference;
    note(c, cublasLtMatmulPreferenceInit(&preference));
    note(c, cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                                 sizeof workspace));
    note(c, cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
                                                 sizeof reductions));
    cublasLtMatmulHeuristicResult_t first = {0};
    int found = 0;
    note(c, cublasLtMatmulAlgoGetHeuristic(c->blas, plan->product, plan->w, plan->x, plan->y, plan->y, &preference, 1,
                                           &first, &found));
    if (!found) note(c, CUBLAS_STATUS_NOT_SUPPORTED);
    plan->algorithm = first.algo;
    if (c->blas_fault == CUBLAS_STATUS_SUCCESS) plan->shape = *s;
}

static const blas_plan *find_plan(card *c, const blas_shape *shape) {
    for (const blas_plan *plan = c->plans; plan < c->plans + BLAS_PLANS; plan++)
        if (memcmp(&plan->shape, shape, sizeof *shape) == 0) return plan;
    blas_plan *oldest = &c->plans[c->plans_made++ % BLAS_PLANS];
    free_plan(oldest);
    make_plan(c, shape, oldest);
    return oldest;
}

void blas_multiply(card *c, const blas_shape *shape, const void *w, const device_bf16 *x, void *y) {
    const blas_plan *plan = find_plan(c, shape);
    const float one = 1, zero = 0;
    if (c->blas_fault != CUBLAS_STATUS_SUCCESS) return;
    note(c, cublasLtMatmul(c->blas, plan->product, &one, w, plan->w, x, plan->x, &zero, y, plan->y, y, plan->y,
                           &plan->algorithm, c->scratch.blas_workspace, BLAS_WORKSPACE_BYTES, c->queue.stream));
}
