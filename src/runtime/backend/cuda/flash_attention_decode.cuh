/* What the decoding kernels share: RMSNorm and RoPE of a row's q and k, the write of its k and v to the KV cache, and
 * finding the thread block that merges the splits. */
#pragma once

#include "runtime/backend/cuda/flash_attention.cuh"
#include "runtime/backend/cuda/rope.cuh"

/* One KV head's part of a row, in shared memory: its queries, then its key, then its value. */
template <int DIM>
struct decode_heads {
    device_bf16 of[DECODE_QUERIES + 2][DIM + 8];

    /* Awaits the kernel's inputs. The first WARPS warps compute the queries, and with `writes` the next two compute the
     * key and the value. A barrier must follow. */
    template <int WARPS>
    __device__ void compute(const attention_job &job, const rope_job &op, int row, int kv_head, bool writes) {
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), gqa_ratio = job.gqa_ratio.value;
        const cached_row cached(job, row, job.work.spans[row]);
        const int own_place = warp < WARPS ? warp : DECODE_QUERIES + warp - WARPS;
        const head_task own(job, op, cached,
                            warp < WARPS ? kv_head * gqa_ratio + min(warp, gqa_ratio - 1)
                                         : job.heads + (warp - WARPS) * job.kv_heads + kv_head);
        const int lane = threadIdx.x % WARP, dim = lane % (DIM / 8) * 4;
        const bool real = lane < DIM / 8;
        const rope_run weights = rope_run::weights(own.norm, dim, DIM / 2);
        const float gain = own.is_query ? query_gain_at(op.gain, cached.position) : 1;
        float2 cos_sin[4];
        run_angles(op, cached.position, dim, cos_sin);
        char *page = warp < WARPS ? nullptr : own.target();
        await_inputs();
        for (int place = own_place; warp < WARPS ? place < gqa_ratio : writes && place == own_place; place += WARPS) {
            const device_bf16 *from = job.qkv.data + own.source() + (place - own_place) * op.query_stride + dim;
            rope_run::stored parts[SPLITS_MAX];
#pragma unroll
            for (int part = 0; part < SPLITS_MAX; part++, from += job.qkv.stride)
                parts[part].load(from, DIM / 2, real && (part == 0 || part < job.qkv.parts));
            rope_run x = rope_run::sum(parts);
            const float factor = own.norm_factor(warp_sum(x.add_squares(0))) * gain;
            if (own.is_value)
                x.finish_value(factor);
            else
                x.normalize_and_rotate(factor, weights, cos_sin);
            for (int side = 0; real && side < 2; side++) {
                x.of[side].store(&of[place][side * DIM / 2 + dim]);
                if (page) x.of[side].store(page + own.offset_in_target(side * DIM / 2 + dim));
            }
        }
    }
    /* The queries as the first rows of an MMA's A operand. */
    __device__ void load_queries(int count, uint32_t (&queries)[DIM / 16][4]) const {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) {
            queries[i / 2][i % 2 * 2 + 1] = 0;
            queries[i / 2][i % 2 * 2] =
                lane / 4 < count ? *reinterpret_cast<const uint32_t *>(&of[lane / 4][8 * i + lane % 4 * 2]) : 0;
        }
    }
    /* A warp puts the key or the value into a tile that was fetched before it was written. */
    __device__ void patch(char *tile, int token, int is_value) const {
        if (const int lane = threadIdx.x % WARP; lane < DIM / 8)
            *reinterpret_cast<uint4 *>(tile + swizzled(DIM, token, lane)) =
                *reinterpret_cast<const uint4 *>(&of[DECODE_QUERIES + is_value][lane * 8]);
        __syncwarp();
    }
};

/* scores [8] += the queries times 16 keys, which start at the shared address `keys`. */
template <int DIM>
__device__ void score_keys(float *scores, const uint32_t (&queries)[DIM / 16][4], uint32_t keys) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < DIM / 16; k++) {
        uint32_t b[4];
        ldmatrix(b, keys + swizzled(DIM, lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        mma(scores, queries[k], b[0], b[1]);
        mma(scores + 4, queries[k], b[2], b[3]);
    }
}

/* Whether this is the last to finish of the `blocks` thread blocks that share a row and a KV head, in a grid of
 * [KV heads, rows, any]. That one sees what all of them have written. Every thread must call it. */
__device__ inline bool finishes_last(const attention_job &job, unsigned blocks) {
    __syncthreads();
    if (blocks == 1) return true;
    unsigned before = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(job.splits_done + blockIdx.y * job.kv_heads + blockIdx.x), "r"(blocks - 1)
                     : "memory");
    return __syncthreads_or(before == blocks - 1);
}
