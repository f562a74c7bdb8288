/* What the GEMM kernels share: which rows a thread block takes, and where its results go. */
#pragma once

#include "runtime/backend/cuda/weight_tiles.cuh"

/* Some of one expert's rows of x. An expert's rows are divided evenly among as few chunks as will hold them. */
struct chunk {
    int expert, first, rows; /* with no rows, the thread block has nothing to do */

    /* The row of y for the chunk's row i. */
    __device__ int target(const gemm_job &job, int i) const {
        return job.route.counts ? job.route.pairs[expert * job.rows + first + i] : first + i;
    }
};

/* The row of x for a row of y. */
__device__ inline int source_of(const gemm_job &job, int target) {
    return job.route.counts && !job.from_pairs ? target / job.route.per_row : target;
}

__device__ inline const device_bf16 *source_row(const gemm_job &job, int target) {
    return job.x + size_t(source_of(job, target)) * job.w.cols;
}

inline int most_chunks(const gemm_job &job, int capacity) {
    if (!job.route.counts) return ceil_div(job.rows, capacity);
    const int pairs = job.rows * job.route.per_row;
    return min(pairs, job.route.experts + (job.rows > capacity ? pairs / capacity : 0));
}

/* The chunks of 128 experts from `first` on. Each warp works them out from the counts, which spares a sorting kernel.
 */
template <int CAPACITY>
struct expert_group {
    static constexpr int EACH = 4, EXPERTS = EACH * WARP;
    int first, counts[EACH], before, chunks; /* `before`: the chunks of earlier lanes' experts */

    __device__ expert_group(const gemm_job &job, int first) : first(first) {
        int own = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int expert = first + threadIdx.x % WARP * EACH + i;
            counts[i] = job.route.counts && expert < job.route.experts ? job.route.counts[expert] : 0;
            own += chunks_of(counts[i]);
        }
        const int through = warp_inclusive_sum(own);
        before = through - own, chunks = __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    __device__ static int chunks_of(unsigned rows) { return (rows + CAPACITY - 1) / CAPACITY; }

    /* Of this group's experts and all later ones. */
    __device__ int count_all(const gemm_job &job) const {
        int total = chunks;
#pragma unroll 1
        for (int next = first + EXPERTS; next < job.route.experts; next += EXPERTS)
            total += expert_group(job, next).chunks;
        return total;
    }
    /* Returns chunk number `index` of those. */
    __device__ chunk find(const gemm_job &job, int index) const {
        expert_group group = *this;
#pragma unroll 1
        for (; index >= group.chunks; group = expert_group(job, group.first + EXPERTS)) {
            if (group.first + EXPERTS >= job.route.experts) return {};
            index -= group.chunks;
        }
        int expert = group.first + threadIdx.x % WARP * EACH, part = index - group.before, rows = group.counts[0];
#pragma unroll
        for (int i = 1, left = part; i < EACH; i++)
            if ((left -= chunks_of(group.counts[i - 1])) >= 0) expert++, part = left, rows = group.counts[i];
        const int finder = __popc(__ballot_sync(ALL_LANES, group.before <= index)) - 1;
        expert = __shfl_sync(ALL_LANES, expert, finder), part = __shfl_sync(ALL_LANES, part, finder);
        rows = __shfl_sync(ALL_LANES, rows, finder);
        if (rows <= CAPACITY) return {expert, 0, rows};
        const int size = ceil_div(rows, chunks_of(rows));
        return {expert, part * size, min(size, rows - part * size)};
    }
};

template <int CAPACITY>
__device__ chunk find_chunk(const gemm_job &job, int index) {
    if (!job.route.counts) return {0, index * CAPACITY, min(CAPACITY, job.rows - index * CAPACITY)};
    return expert_group<CAPACITY>(job, 0).find(job, index);
}

/* One GEMM, or two of which the second reads the first. Each piece of the second waits only for its own chunk, so it
 * fills the SMs as the first drains. This cannot deadlock: thread blocks take pieces from `queue` in order, so whatever
 * a piece waits for belongs to a thread block that is already running. */
struct gemm_chain {
    gemm_job jobs[2];
    work_queue *queue; /* NULL for one GEMM, whose pieces need no order */
};

/* Calls action(layout, narrow) with the constants that select the chain's kernel. A narrow kernel has a main loop for
 * each layout of that width in registers. */
template <class Action>
auto with_chain_kernel(const gemm_chain &chain, Action action) {
    const matrix_layout first = chain.jobs[0].w.layout, last = chain.jobs[chain.queue != nullptr].w.layout;
    if (CODE_BITS(first) % 4 || CODE_BITS(last) % 4)
        return with_one_of<LAYOUT_TILES_4, LAYOUT_TILES_8>(
            matrix_layout(LAYOUT_BITS(first)), [&](auto layout) { return action(layout, std::true_type()); });
    return with_kernel_layout(first, [&](auto layout) { return action(layout, std::false_type()); });
}

__device__ inline void await_count(const int *counter, int wanted) {
    for (int seen = 0; seen < wanted;)
        asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

/* Publishes finished work. The caller must first have passed a barrier with the threads that stored it. */
__device__ inline void add_to_count(int *counter) {
    asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

/* The epilogue: stores a lane's four or two sums for a row of y. `slot` numbers the first, in the tiles' row order. */
struct result_writer {
    char *column;
    int row_bytes, valid;
    activation gate;
    bool is_f32, aligned;
    float bias[4];

    __device__ result_writer(const gemm_job &job, int expert, int slot, int split, int sums = 4)
        : gate(job.w.gate), is_f32(job.y_is_f32), bias{} {
        const int first = gate ? slot / 2 : slot, width = gate ? job.w.rows / 2 : job.w.rows, bytes = is_f32 ? 4 : 2;
        column = static_cast<char *>(job.y) + first * bytes;
        row_bytes = job.y_pitch * bytes;
        column += size_t(split) * job.rows * row_bytes;
        valid = min(gate ? sums / 2 : sums, width - first);
        aligned = valid == (gate ? 2 : 4) && job.y_pitch % 4 == 0 && !is_f32;
        for (int i = 0; job.bias && split == 0 && i < 4; i++)
            if ((gate ? i / 2 : i) < valid)
                bias[i] = job.bias[expert * job.w.rows + (gate ? first + i / 2 + i % 2 * width : first + i)];
    }

    __device__ void write(int target, float weight, float4 sums) const {
        float4 y = {sums.x + bias[0], sums.y + bias[1], sums.z + bias[2], sums.w + bias[3]};
        if (gate == ACTIVATION_CLAMPED_SWIGLU) clamp_for_swiglu(y.x, y.y), clamp_for_swiglu(y.z, y.w);
        if (gate) y = {activate(gate, y.x) * y.y, activate(gate, y.z) * y.w, 0, 0};
        y = {y.x * weight, y.y * weight, y.z * weight, y.w * weight};
        char *to = column + size_t(target) * row_bytes;
        if (!aligned)
            write_one_by_one(to, y, valid, is_f32);
        else if (gate)
            *reinterpret_cast<uint32_t *>(to) = pack_pair(y.x, y.y);
        else
            *reinterpret_cast<uint2 *>(to) = {pack_pair(y.x, y.y), pack_pair(y.z, y.w)};
    }

    __device__ __noinline__ static void write_one_by_one(char *to, float4 y, int count, bool is_f32) {
        const float values[4] = {y.x, y.y, y.z, y.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i < count && is_f32) reinterpret_cast<float *>(to)[i] = values[i];
            if (i < count && !is_f32) reinterpret_cast<__nv_bfloat16 *>(to)[i] = __float2bfloat16(values[i]);
        }
    }
};
