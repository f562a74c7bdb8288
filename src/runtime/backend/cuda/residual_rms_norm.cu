/* The residual stream: token embedding, and the fused residual add and RMSNorms between two sublayers.
 * Tiling:   a thread block takes a row, and a thread keeps 8 of its values in registers through every RMSNorm.
 * Budget:   memory in a prefill; in a step, the latency of one launch and up to three reductions.
 * Numerics: float32, in a fixed order. */
#include "runtime/backend/cuda/int8.cuh"
#include "runtime/backend/cuda/weight_tiles.cuh"

namespace {

__device__ float inverse_rms(float squares, int hidden, float epsilon) {
    return rsqrtf(fmaf(squares, fast_reciprocal(hidden), epsilon));
}

/* A table of per-layer inputs may need several thread blocks a row. Such a table has no self-conditioning norm. */
__global__ void __launch_bounds__(HIDDEN_MAX / 8)
    embed(device_batch work, device_matrix table, const image_extent *row_images, embed_op op,
          const float *self_conditioning_norm) {
    await_inputs();
    const int row = blockIdx.x, col = blockIdx.y * HIDDEN_MAX + threadIdx.x * 8, hidden = table.cols;
    const int token = row_images && row_images[row].end ? op.image_token : work.tokens[row];
    const size_t at = size_t(row) * hidden + col;
    if (col < hidden) (read_weights(table, token, col / 8) * op.scale).store(op.residual + at);
    if (!self_conditioning_norm || row >= work.canvas_rows) return;

    __shared__ float slots[WARP];
    const device_span &s = work.spans[work.row_spans[row]];
    const vec8 soft_embedding = s.soft_embedding_in && col < hidden
                                    ? vec8::load(s.soft_embedding_in + size_t(row - s.first_row) * hidden + col)
                                    : vec8{};
    const float factor = inverse_rms(block_sum(soft_embedding.squares(), slots), hidden, op.epsilon);
    if (col < hidden)
        (soft_embedding * factor * vec8::load(self_conditioning_norm + col))
            .store(static_cast<device_bf16 *>(op.self_conditioning) + at);
}

enum { BRANCH, EXPERTS, SUM, READER, NORMS = READER + RESIDUAL_READERS };
struct residual_norms {
    const float *of[NORMS];
};

constexpr int NARROW_THREADS = 384;

/* A row is WIDE past NARROW_THREADS. With MANY rows, a third thread block on an SM gains more than early loads do. */
enum row_kind { FEW, MANY, WIDE };

/* RMSNorm weights are not in the L2 cache, and each would add a trip to memory. So those that a layer usually needs are
 * loaded ahead, as registers allow: the experts' outputs need 32 of them, or their loads would wait for each other. */
enum load_time { BEFORE_INPUTS, BEFORE_REDUCTIONS, WHEN_USED };

__host__ __device__ constexpr load_time time_of(int norm, row_kind kind, bool after_experts) {
    if (kind != FEW) return kind == WIDE && norm == READER ? BEFORE_INPUTS : WHEN_USED;
    if (!after_experts) return norm == EXPERTS || norm == SUM ? WHEN_USED : BEFORE_INPUTS;
    return norm <= EXPERTS ? BEFORE_INPUTS : norm <= READER ? BEFORE_REDUCTIONS : WHEN_USED;
}

template <row_kind KIND, bool AFTER_EXPERTS>
__global__ void __launch_bounds__(KIND == WIDE ? HIDDEN_MAX / 8 : NARROW_THREADS, KIND == WIDE  ? 1
                                                                                  : KIND == FEW ? 2
                                                                                                : 3)
    residual_rms_norm(residual_op op, residual_norms norms, int canvas_rows, split_values branch, int8_rows quantized) {
    __shared__ std::conditional_t<AFTER_EXPERTS, float2, float> first_slots[WARP];
    __shared__ float slots[2][WARP];
    const int hidden = op.hidden, row = blockIdx.x;
    /* Threads past the row's end read its first values again, and add nothing to the sums. */
    const bool real = threadIdx.x * 8 < hidden;
    const int col = real ? threadIdx.x * 8 : min(threadIdx.x % 8 * 8, hidden - 8);
    const size_t at = size_t(row) * hidden + col;
    const auto squares_of = [&](const vec8 &values) { return real ? values.squares() : 0; };
    const auto factor_of = [&](float squares) { return inverse_rms(squares, hidden, op.epsilon); };
    vec8 loaded[NORMS];
    const auto load_norms = [&](load_time now) {
#pragma unroll
        for (int norm = 0; norm < NORMS; norm++) {
            const bool due = time_of(norm, KIND, AFTER_EXPERTS) == now;
            if (norms.of[norm] && due) loaded[norm] = vec8::load(norms.of[norm] + col);
            if (norms.of[norm] && !due && now == BEFORE_INPUTS && row == 0) prefetch(norms.of[norm] + col);
        }
    };
    const auto weights = [&](int norm) {
        return time_of(norm, KIND, AFTER_EXPERTS) == WHEN_USED ? vec8::load(norms.of[norm] + col) : loaded[norm];
    };
    load_norms(BEFORE_INPUTS);
    await_inputs();

    vec8 x = vec8::load(op.residual + at);
    if (AFTER_EXPERTS || op.branch) {
        const uint4 first = load_if(true, branch.data + at);
        vec8 added = {}, experts = {};
        if constexpr (AFTER_EXPERTS)
            experts = add_parts<8>({static_cast<const device_bf16 *>(op.experts), int(op.experts_per_row), op.hidden},
                                   row * op.experts_per_row * hidden + col);
        const split_values others = {branch.data + branch.stride, branch.parts - 1, branch.stride};
        constexpr int AHEAD = KIND == WIDE && !AFTER_EXPERTS ? SPLITS_MAX - 1 : 2;
        if (others.parts) added = add_parts<AHEAD>(others, at);
        added = added + vec8::unpack(first);
        load_norms(BEFORE_REDUCTIONS);
        if (norms.of[BRANCH] || norms.of[EXPERTS]) {
            float2 squares = {squares_of(added), squares_of(experts)};
            if constexpr (AFTER_EXPERTS)
                squares = block_sum(squares, first_slots);
            else
                squares.x = block_sum(squares.x, first_slots);
            if (norms.of[BRANCH]) added = added * factor_of(squares.x) * weights(BRANCH);
            if (AFTER_EXPERTS && norms.of[EXPERTS]) experts = experts * factor_of(squares.y) * weights(EXPERTS);
        }
        if (op.branch_gate) added = added * sigmoid(widen(static_cast<const device_bf16 *>(op.branch_gate)[row]));
        if (AFTER_EXPERTS) added = added + experts;
        if (norms.of[SUM]) added = added * weights(SUM) * factor_of(block_sum(squares_of(added), slots[0]));
        x = x + added;
    }
    x = x * (row < canvas_rows ? op.scalar[ROLE_DENOISE] : op.scalar[ROLE_CONTEXT]);

    const float squares = block_sum(squares_of(x), slots[1]);
    float factor = factor_of(squares);
    if (op.normalize) {
        x = x * factor;
        factor = factor_of(squares * factor * factor);
    }
    if (real) x.store(op.residual + at);
    if (real && op.copy) x.store(static_cast<device_bf16 *>(op.copy) + at);
#pragma unroll
    for (int i = 0; i < RESIDUAL_READERS; i++) {
        if (!norms.of[READER + i]) break;
        if (real) (x * factor * weights(READER + i)).store(static_cast<device_bf16 *>(op.readers[i].out) + at);
    }
    if (quantized.codes) store_quantized((x * factor * weights(READER)).rounded(), real, quantized, at);
}

} // namespace

void launch_embed(cuda_queue *q, const device_batch *work, const device_matrix *table, const image_extent *row_images,
                  const embed_op *op) {
    launch(q, embed, dim3(work->rows, ceil_div(table->cols, HIDDEN_MAX)), row_threads(min(table->cols, HIDDEN_MAX)), 0,
           *work, *table, row_images, *op, data_of(op->self_conditioning_norm));
}

void launch_residual(cuda_queue *q, const residual_op *op, int canvas_rows, split_values branch, int8_rows quantized) {
    residual_norms norms = {
        {data_of(op->branch_norm), op->experts ? data_of(op->experts_norm) : nullptr, data_of(op->sum_norm)}};
    for (int i = 0; i < RESIDUAL_READERS; i++) norms.of[READER + i] = data_of(op->readers[i].norm);
    const int threads = row_threads(op->hidden);
    auto kernel = op->experts ? residual_rms_norm<FEW, true> : residual_rms_norm<FEW, false>;
    if (op->experts && op->rows > 4 * q->sm_count) kernel = residual_rms_norm<MANY, true>;
    if (threads > NARROW_THREADS) kernel = op->experts ? residual_rms_norm<WIDE, true> : residual_rms_norm<WIDE, false>;
    launch(q, kernel, op->rows, threads, 0, *op, norms, canvas_rows, branch, quantized);
}
