/* Before attention: norms and rotates q and k, and writes k and v to the cache pages.
 * Tiling:   a warp takes one head of one row. A lane holds dimensions i..i+3 and their partners half a head on.
 * Budget:   memory: one read and one write of q, k and v.
 * Numerics: the angle is the float32 product, as in the references, and is reduced to one turn before the fast sine. */
#include "backend/cuda/pages.cuh"

namespace {

constexpr int WARPS = 8;

struct rotate_job {
    const device_bf16 *qkv;
    const float *q_norm, *k_norm, *frequencies;
    float epsilon;
    bool normalize_values, values_from_keys;
};

struct four {
    float v[4];

    __device__ static four load(const device_bf16 *from) {
        const uint2 bits = *reinterpret_cast<const uint2 *>(from);
        return {{unpack_pair(bits.x).x, unpack_pair(bits.x).y, unpack_pair(bits.y).x, unpack_pair(bits.y).y}};
    }
    __device__ static four load(const float *from) {
        const float4 values = *reinterpret_cast<const float4 *>(from);
        return {{values.x, values.y, values.z, values.w}};
    }
    __device__ void store(void *to) const {
        *static_cast<uint2 *>(to) = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3])};
    }
};

template <int RUNS>
__global__ void __launch_bounds__(WARPS *WARP) rotate_and_cache(attention_job job, rotate_job op, int cached_dim) {
    const int row = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / WARP, half = job.head_dim / 2;
    const bool is_query = head < job.heads, is_value = head >= job.heads + job.kv_heads;
    const bool exists = head < job.heads + 2 * job.kv_heads;
    const float *norm = is_query ? op.q_norm : is_value ? nullptr : op.k_norm;
    const auto first_dim = [](int run) { return int(run * WARP + threadIdx.x % WARP) * 4; };
    four frequencies[RUNS], weights[RUNS][2], x[RUNS][2] = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        const int dim = min(first_dim(run), half - 4);
        frequencies[run] = four::load(op.frequencies + dim);
        for (int side = 0; side < 2; side++)
            weights[run][side] = norm ? four::load(norm + side * half + dim) : four{{1, 1, 1, 1}};
    }
    const device_span &s = job.work.spans[job.work.row_spans[row]];
    await_inputs();
    if (!exists) return;

    const int stored_heads = job.heads + (op.values_from_keys ? 1 : 2) * job.kv_heads;
    const device_bf16 *from =
        op.qkv + (size_t(row) * stored_heads + head - (head < stored_heads ? 0 : job.kv_heads)) * job.head_dim;
    float squares = 0;
#pragma unroll
    for (int run = 0; run < RUNS; run++)
        for (int side = 0; side < 2; side++) {
            if (first_dim(run) < half) x[run][side] = four::load(from + side * half + first_dim(run));
            for (float value : x[run][side].v) squares += value * value;
        }
    const int position = s.position + row - s.first_row;
    char *to = is_query ? reinterpret_cast<char *>(job.queries + (size_t(row) * job.heads + head) * job.head_dim)
                        : page_keys(job, s.page_base[job.cache_kind], position, (head - job.heads) % job.kv_heads,
                                    cached_dim) +
                              is_value * PAGE_TOKENS * cached_dim * sizeof(device_bf16);
    const bool normalize = is_value ? op.normalize_values : norm != nullptr;
    const float factor = normalize ? rsqrtf(warp_sum(squares) / job.head_dim + op.epsilon) : 1;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        if (first_dim(run) >= half) break;
        for (int i = 0; i < 4; i++) {
            for (int side = 0; side < 2; side++) x[run][side].v[i] *= factor * weights[run][side].v[i];
            if (is_value)
                for (int side = 0; side < 2; side++) x[run][side].v[i] = finite(x[run][side].v[i]);
            else
                rotate(x[run][0].v[i], x[run][1].v[i], __fmul_rn(float(position), frequencies[run].v[i]));
        }
        for (int side = 0; side < 2; side++) {
            const int dim = side * half + first_dim(run);
            x[run][side].store(
                to + (is_query ? dim * 2 : swizzled(cached_dim, position % PAGE_TOKENS, dim / 8) + dim % 8 * 2));
        }
    }
}

} // namespace

void launch_rotate_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op) {
    const attention_shape &shape = *op->shape;
    const rotate_job rotation = {static_cast<const device_bf16 *>(op->qkv),
                                 shape.q_norm ? shape.q_norm->data : nullptr,
                                 shape.k_norm ? shape.k_norm->data : nullptr,
                                 shape.frequencies->data,
                                 op->epsilon,
                                 shape.normalize_values,
                                 shape.values_from_keys};
    launch(q, job->head_dim <= 256 ? rotate_and_cache<1> : rotate_and_cache<2>,
           dim3(job->work.rows, ceil_div(job->heads + 2 * job->kv_heads, WARPS)), WARPS * WARP, 0, *job, rotation,
           cached_head_dim(shape.head_dim));
}
