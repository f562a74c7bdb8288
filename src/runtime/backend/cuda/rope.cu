/* Prepares attention's inputs: applies RMSNorm and RoPE to q and k, and writes k and v to the KV cache.
 * Tiling:   a warp takes one or a few heads of one row. Usually a lane holds dimensions i..i+3 and their partners half
 *           a head on. With partial or 2D RoPE, or a quantized KV cache, a head passes through shared memory.
 * Budget:   memory: one read and one write of q, k and v.
 * Numerics: the angle is position * frequency in float32, as in transformers, reduced mod 2 pi for the fast sine. */
#include "runtime/backend/cuda/rope.cuh"

namespace {

constexpr int WARPS = 8, HEAD_DIM_MAX = 512;

/* A warp takes HEADS of the row's heads, which share their angles. */
template <int RUNS, int HEADS, int AHEAD>
__global__ void __launch_bounds__(WARPS *WARP)
    rope_halves(const __grid_constant__ attention_job job, const __grid_constant__ rope_job op) {
    const cached_row row(job, blockIdx.x);
    const rope_angles<RUNS> rope(job, op, row.position);
    const int first = (blockIdx.y * WARPS + __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0)) * HEADS;
    await_inputs();
    typename rope_angles<RUNS>::share x[HEADS];
#pragma unroll
    for (int i = 0; i < HEADS; i++)
        x[i] = rope.template load<AHEAD>(head_task(job, op, row, min(first + i, op.written_heads - 1)));
#pragma unroll
    for (int i = 0; i < HEADS; i++) {
        const head_task task(job, op, row, first + i);
        if (!task.exists()) break;
        rope.add_parts_from(AHEAD, task, x[i]);
        rope.apply(task, x[i], [&](int dim, vec4 values) { values.store(task.target() + task.offset_in_target(dim)); });
    }
}

/* A whole warp quantizes a head as runtime/checkpoint/affine.c does. Adjacent lanes hold one group. */
__device__ void store_codes(const quantized_head &head, int token, int piece, const vec8 &x) {
    float low = x.v[0], high = x.v[0], poison = 0; /* a NaN has no code, so it is carried in the scale */
    for (float value : x.v) low = fminf(low, value), high = fmaxf(high, value), poison += 0 * value;
    for (int step = 1; step < 1 << head.group_shift; step *= 2) {
        low = fminf(low, __shfl_xor_sync(ALL_LANES, low, step));
        high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, step));
        poison += __shfl_xor_sync(ALL_LANES, poison, step);
    }
    if (piece >= head.pieces) return;
    const bool from_low = fabsf(low) > fabsf(high);
    const float top = (1 << head.bits) - 1, size = fmaxf((high - low) / top, 1e-7f);
    const float edge = from_low ? low : high, step = from_low ? size : -size, steps = rintf(edge / step);
    const float scale = steps != 0 ? edge / steps : step, bias = steps != 0 ? edge : 0;
    uint64_t codes = 0;
    for (int i = 0; i < 8; i++)
        codes |= uint64_t(rintf(fminf(fmaxf((x.v[i] - bias) / scale, 0), top))) << i * head.bits;
    if (head.bits == 8)
        *reinterpret_cast<uint64_t *>(head.codes_of(token, piece)) = codes;
    else
        *reinterpret_cast<uint32_t *>(head.codes_of(token, piece)) = codes;
    if (piece % (1 << head.group_shift) == 0) head.factors_of(token, piece) = __floats2half2_rn(scale + poison, bias);
}

/* One warp processes one head, using `x` in shared memory. */
__device__ void rope_head(const head_task &task, const float2 *cos_sin, int angle_count, float *x) {
    const attention_job &job = task.job;
    const int lane = threadIdx.x % WARP, pairs = task.op.pairs;
    float squares = 0;
    __syncwarp();
    for (int dim = lane * 8; dim < job.head_dim; dim += WARP * 8) {
        const vec8 values = add_parts<2>(job.qkv, task.source() + dim);
        squares += values.squares();
        (task.norm ? values * vec8::load(task.norm + dim) : values).store(x + dim);
    }
    const float factor = task.norm_factor(squares),
                gain = task.is_query ? query_gain_at(task.op.gain, task.position) : 1;
    __syncwarp();
    for (int i = lane; !task.is_value && i < angle_count; i += WARP) {
        const int first = i < pairs ? i : i + pairs;
        rotate(x[first], x[first + pairs], {cos_sin[i].x * gain, cos_sin[i].y * gain});
    }
    __syncwarp();
    for (int piece = lane; (piece - lane) * 8 < job.head_dim; piece += WARP) {
        const bool real = piece * 8 < job.head_dim;
        vec8 values = real ? vec8::load(x + piece * 8) * factor : vec8{};
        if (!task.is_query && is_quantized(job, task.position)) {
            store_codes(quantized_head(job, task.page_base, task.position, task.kv_head, task.is_value),
                        task.position % PAGE_TOKENS, piece, values);
        } else if (real) {
            for (int i = 0; task.is_value && i < 8; i++) values.v[i] = finite(values.v[i]);
            values.store(reinterpret_cast<device_bf16 *>(task.target() + task.offset_in_target(piece * 8)));
        }
    }
}

/* As attention_shape's mrope_pairs, and the rows' positions if the batch has images. */
struct mrope {
    unsigned line_pairs, column_pairs;
    const image_extent *row_images;

    __device__ int place(const device_batch &work, const cached_row &at, int pair) const {
        if (!row_images) return at.position - work.spans[work.row_spans[at.row]].rope_shift;
        const int axis = pair % 3;
        return row_images[at.row].places[pair / 3 < (axis == 1 ? line_pairs : column_pairs) ? axis : 0];
    }
};

__global__ void __launch_bounds__(WARPS *WARP)
    rope_any(const __grid_constant__ attention_job job, const __grid_constant__ rope_job op, mrope axes) {
    __shared__ __align__(16) float heads[WARPS][HEAD_DIM_MAX];
    __shared__ float2 cos_sin[HEAD_DIM_MAX / 2];
    const cached_row row(job, blockIdx.x);
    const int warp = threadIdx.x / WARP, position = row.position;
    const int angle_count = (op.grid_across ? 2 : 1) * op.pairs;
    for (int i = threadIdx.x; i < angle_count; i += WARPS * WARP) {
        const int axis = i >= op.pairs;
        const int place = !op.grid_across ? position : axis ? position / op.grid_across : position % op.grid_across;
        cos_sin[i] =
            rope_cos_sin(axes.line_pairs ? axes.place(job.work, row, i) : place, op.frequencies[i - axis * op.pairs]);
    }
    __syncthreads();
    await_inputs();
    for (int head = blockIdx.y * WARPS + warp; head < op.written_heads; head += gridDim.y * WARPS)
        rope_head(head_task(job, op, row, head), cos_sin, angle_count, heads[warp]);
}

} // namespace

void launch_rope_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op,
                           const image_extent *row_images) {
    const rope_job task = rope_job_of(op);
    const int rows = job->work.rows;
    const auto launch_with = [&](auto kernel, int heads, auto... more) {
        launch(q, kernel, dim3(rows, ceil_div(task.written_heads, WARPS * heads)), WARPS * WARP, 0, *job, task,
               more...);
    };
    if (job->cache_bits || 2 * task.pairs != job->head_dim) /* with many rows, a thread block takes all heads */
        launch_with(rope_any, rows >= 4 * q->sm_count ? task.written_heads : 1,
                    mrope{op->shape->mrope_pairs[0], op->shape->mrope_pairs[1], row_images});
    else if (job->head_dim > 256)
        launch_with(rope_halves<2, 3, 1>, 3);
    else if (rows < q->sm_count)
        launch_with(rope_halves<1, 1, SPLITS_MAX>, 1);
    else
        launch_with(job->qkv.parts > 1 ? rope_halves<1, 4, 2> : rope_halves<1, 4, 1>, 4);
}
