/* Helpers for kernels in which a thread block takes a whole row of logits, and sweeps it several times. */
#pragma once

#include "runtime/backend/cuda/logits.cuh"

constexpr int SWEEP_THREADS = 1024;

/* The span that has this row of the head's slice. */
__device__ inline const device_span &span_of(const head_job &job, int row) {
    return job.work.spans[job.work.row_spans[job.work.output_rows[job.first_output + row]]];
}

/* Visits this thread's share of the tokens that are not masked, as (z, token), in rising order. */
template <class Visit>
__device__ void sweep(const head_job &job, const logit_row &row, Visit visit) {
#pragma unroll 2
    for (int first = threadIdx.x * 8; first < job.vocabulary; first += SWEEP_THREADS * 8) {
        const vec8 logits = vec8::load(row.raw + first);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (first + i < job.vocabulary && logits.v[i] != MASKED_LOGIT) visit(row.z(logits.v[i]), first + i);
    }
}

/* Reductions over the thread block that may be used any number of times. Every thread must call them. */
__device__ inline float2 total_of(float2 x) {
    __shared__ float2 slots[WARP];
    x = block_sum(x, slots);
    __syncthreads();
    return x;
}

__device__ inline ranked best_of(ranked x) {
    __shared__ ranked slots[WARP];
    x = block_best(x, slots);
    __syncthreads();
    return x;
}
