/* Computes the logprobs that the spans ask for: of given tokens, of the sampled token, and of the best tokens.
 * Tiling:   a thread block takes a row, and sweeps it twice. To list the best tokens, each thread keeps the best of its
 *           own share, and only the thread that wins a place looks through its share again.
 * Budget:   one thread block's reads from the L2 cache: 2 MB for a row of 262,144.
 * Numerics: float32, in a fixed order. */
#include "runtime/backend/cuda/row_sweep.cuh"

namespace {

/* Of this thread's tokens, the best that ranks after `last`. */
__device__ ranked own_best_after(const head_job &job, const logit_row &row, ranked last) {
    ranked best = ranked::none();
    sweep(job, row, [&](float z, int token) {
        if (z < last.value || (z == last.value && token > last.index)) best.keep_better({z, token});
    });
    return best;
}

__global__ void __launch_bounds__(SWEEP_THREADS)
    answer_queries(const __grid_constant__ head_job job, row_logprobs *answers) {
    const device_span &s = span_of(job, blockIdx.x);
    logit_row row(job, blockIdx.x);
    row.inverse_divisor = 1;
    await_inputs();
    if (!s.query.wanted) return;

    ranked own = own_best_after(job, row, {INFINITY, -1});
    const float peak = best_of(own).value;
    float2 mass = {};
    sweep(job, row, [&](float z, int) { mass.x += expf(z - peak); });
    const float log_mass = logf(total_of(mass).x);
    const auto logprob_of = [&](int token) {
        return token < 0 || row.raw[token] == MASKED_LOGIT ? -INFINITY : row.z(row.raw[token]) - peak - log_mass;
    };

    row_logprobs &answer = answers[blockIdx.x];
    const size_t output = job.first_output + int(blockIdx.x) - s.first_output;
    for (int i = threadIdx.x; i < s.query.id_count; i += SWEEP_THREADS)
        answer.of_ids[i] = logprob_of(s.query.ids[output * s.query.id_count + i]);
    if (threadIdx.x == 0) answer.of_pick = logprob_of(job.choices[blockIdx.x].pick);
    for (int place = 0; place < s.query.top_count; place++) {
        const ranked next = best_of(own);
        const int token = next.index < job.vocabulary ? next.index : -1;
        if (threadIdx.x == 0) answer.top[place] = {token, logprob_of(token)};
        if (own.index == token) own = own_best_after(job, row, next);
    }
}

} // namespace

void launch_logprobs(cuda_queue *q, const head_job *job, row_logprobs *answers) {
    launch(q, answer_queries, job->rows, SWEEP_THREADS, 0, *job, answers);
}
