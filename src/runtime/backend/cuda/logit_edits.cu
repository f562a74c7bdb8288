/* Applies the soft cap, grammar masks, logit biases and penalties to a slice's logits in place, so that later kernels
 * read plain logits. It also saves the LM head's inputs for the spans that have a states_out.
 * Tiling:   a thread block takes a segment of a row; then a thread block takes a row's edits.
 * Budget:   memory: the logits are read and written once more, 2 MB for a row of 262,144.
 * Numerics: float32. A masked logit is MASKED_LOGIT. */
#include "runtime/backend/cuda/row_sweep.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) cap_and_mask(const __grid_constant__ head_job job, float *logits) {
    const uint32_t *allowed = logit_row(job, blockIdx.y).choose.allowed;
    await_inputs();
    if (job.cap == 0 && !allowed) return;
    float *row = logits + size_t(blockIdx.y) * job.pitch;
    const int start = blockIdx.x * HEAD_SEGMENT, end = min(start + HEAD_SEGMENT, job.vocabulary);
    for (int first = start + threadIdx.x * 8; first < end; first += THREADS * 8) {
        vec8 x = vec8::load(row + first);
        const uint32_t live = allowed ? allowed[first / 32] >> first % 32 : 0xFF;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x.v[i] = capped(x.v[i], job.cap);
            if (!(live >> i & 1)) x.v[i] = MASKED_LOGIT;
        }
        x.store(row + first);
    }
}

__global__ void __launch_bounds__(THREADS) apply_edits(const __grid_constant__ head_job job, float *logits) {
    const sampling how = logit_row(job, blockIdx.x).choose;
    await_inputs();
    float *row = logits + size_t(blockIdx.x) * job.pitch;
    for (uint32_t i = threadIdx.x; i < how.edit_count; i += THREADS) {
        const logit_edit edit = how.edits[i];
        if (row[edit.id] != MASKED_LOGIT) row[edit.id] = logit_edit_apply(edit, row[edit.id]);
    }
}

__global__ void __launch_bounds__(THREADS) store_states(const __grid_constant__ head_job job, const device_bf16 *x) {
    const device_span &s = span_of(job, blockIdx.x);
    await_inputs();
    if (!s.states_out) return;
    device_bf16 *to = s.states_out + size_t(job.first_output + int(blockIdx.x) - s.first_output) * job.hidden;
    for (int col = threadIdx.x * 8; col < job.hidden; col += THREADS * 8)
        vec8::load(x + size_t(blockIdx.x) * job.hidden + col).store(to + col);
}

} // namespace

void launch_edit_logits(cuda_queue *q, const head_job *job, float *logits) {
    launch(q, cap_and_mask, dim3(ceil_div(job->vocabulary, HEAD_SEGMENT), job->rows), THREADS, 0, *job, logits);
    launch(q, apply_edits, job->rows, THREADS, 0, *job, logits);
}

void launch_store_states(cuda_queue *q, const head_job *job, const device_bf16 *x) {
    launch(q, store_states, job->rows, THREADS, 0, *job, x);
}
