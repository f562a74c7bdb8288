/* Prepares attention's inputs: applies RMSNorm and RoPE to q and k, and writes k and v to the KV cache.
 * Tiling:   usually a team of up to 32 lanes takes a few heads of one row, and keeps them in registers. With partial or
 *           2D RoPE, or a quantized KV cache, a warp takes a head, which passes through shared memory.
 * Budget:   memory: one read and one write of q, k and v. Working out addresses for each head would take longer.
 * Numerics: the angle is position * frequency in float32, as in transformers, reduced mod 2 pi for the fast sine. */
#include "runtime/backend/cuda/rope.cuh"

namespace {

constexpr int WARPS = 8, HEAD_DIM_MAX = 512;

/* How rope_halves deals out a row's heads of up to DIM. A team takes HEADS of one kind, which share their angles and
 * weights, and lie at even strides. */
template <int DIM, int HEADS>
struct teams {
    static constexpr int LANES = DIM / 8 < WARP ? DIM / 8 : WARP, RUNS = DIM / 8 / LANES, THREADS = 4 * WARP;
    int of_queries, of_keys;

    __host__ __device__ teams(const attention_job &job, const rope_job &op)
        : of_queries(ceil_div(job.heads, HEADS)), of_keys(ceil_div((op.written_heads - job.heads) / 2, HEADS)) {}
    __host__ __device__ int count() const { return of_queries + 2 * of_keys; }

    /* A team's first head, and how many are left of its kind. Past the last team, none are. */
    __device__ int2 heads_of(const attention_job &job, int team) const {
        if (team < of_queries) return {team * HEADS, job.heads - team * HEADS};
        if (team >= count()) return {0, 0};
        const bool values = team >= of_queries + of_keys;
        const int first = (team - of_queries - values * of_keys) * HEADS;
        return {job.heads + values * job.kv_heads + first, job.kv_heads - first};
    }
};

/* There are at most PARTS split-K partial sums, whose loads are all issued before any is used. */
template <int DIM, int HEADS, int PARTS>
__global__ void __launch_bounds__(teams<DIM, HEADS>::THREADS)
    rope_halves(const __grid_constant__ attention_job job, const __grid_constant__ rope_job op) {
    using layout = teams<DIM, HEADS>;
    constexpr int LANES = layout::LANES, RUNS = layout::RUNS;
    const auto [first, count] = layout(job, op).heads_of(job, (blockIdx.y * layout::THREADS + threadIdx.x) / LANES);
    const head_task task(job, op, cached_row(job, blockIdx.x), first);
    const int half = job.head_dim / 2, from_stride = task.is_query ? op.query_stride : job.head_dim;
    const int to_stride = (task.is_query ? job.head_dim : 2 * PAGE_TOKENS * DIM) * sizeof(device_bf16);
    const float gain = task.is_query ? query_gain_at(op.gain, task.position) : 1;
    const device_bf16 *from[RUNS];
    char *to[RUNS][2];
    int heads[RUNS]; /* none past the head's end */
    rope_run weights[RUNS];
    float2 cos_sin[RUNS][4];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        const int own = (run * LANES + threadIdx.x % LANES) * 4, dim = min(own, half - 4);
        heads[run] = own < half ? count : 0;
        from[run] = job.qkv.data + task.source() + dim;
        for (int side = 0; side < 2; side++) to[run][side] = task.target() + task.offset_in_target(side * half + dim);
        weights[run] = rope_run::weights(task.norm, dim, half);
        if (DIM == HEAD_DIM_MAX && job.keys_from_values && task.is_query && dim >= ROTATED_DIMS) {
            rope_run of_keys = rope_run::weights(op.k_norm, dim, half);
            for (int i = 0; i < 8; i++) weights[run][i] *= of_keys[i];
        }
        run_angles(op, task.position, dim, cos_sin[run]);
    }
    await_inputs();

    rope_run::stored parts[HEADS * RUNS][PARTS];
#pragma unroll
    for (int i = 0; i < HEADS * RUNS; i++)
        for (int part = 0; part < PARTS; part++)
            parts[i][part].load(from[i % RUNS] + part * job.qkv.stride + i / RUNS * from_stride, half,
                                i / RUNS < heads[i % RUNS] && (part == 0 || part < job.qkv.parts));
    rope_run x[HEADS * RUNS];
#pragma unroll
    for (int i = 0; i < HEADS * RUNS; i++) x[i] = rope_run::sum(parts[i]);
    float factors[HEADS] = {};
#pragma unroll
    for (int i = 0; i < HEADS * RUNS; i++) factors[i / RUNS] = x[i].add_squares(factors[i / RUNS]);
#pragma unroll
    for (float &factor : factors) factor = task.norm_factor(warp_sum<LANES>(factor)) * gain;
    if (task.is_value) {
#pragma unroll
        for (int i = 0; i < HEADS * RUNS; i++) x[i].finish_value(factors[i / RUNS]);
    } else {
#pragma unroll
        for (int i = 0; i < HEADS * RUNS; i++)
            x[i].normalize_and_rotate(factors[i / RUNS], weights[i % RUNS], cos_sin[i % RUNS]);
    }
#pragma unroll
    for (int i = 0; i < HEADS * RUNS; i++)
        for (int side = 0; side < 2 && i / RUNS < heads[i % RUNS]; side++)
            x[i].of[side].store(to[i % RUNS][side] + i / RUNS * to_stride);
}

template <int DIM, int HEADS, int PARTS>
void launch_teams(cuda_queue *q, const attention_job &job, const rope_job &op) {
    const teams<DIM, HEADS> row(job, op);
    launch(q, rope_halves<DIM, HEADS, PARTS>, dim3(job.work.rows, ceil_div(row.count() * row.LANES, row.THREADS)),
           row.THREADS, 0, job, op);
}

/* With few rows, a team takes one head, so that they fill the GPU. So it does with many partial sums. */
template <int DIM>
void launch_halves(cuda_queue *q, const attention_job &job, const rope_job &op) {
    constexpr int HEADS = DIM > 256 ? 2 : 4;
    if (job.work.rows < q->sm_count || job.qkv.parts > 3) return launch_teams<DIM, 1, SPLITS_MAX>(q, job, op);
    (job.qkv.parts > 1 ? launch_teams<DIM, HEADS, 3> : launch_teams<DIM, HEADS, 1>)(q, job, op);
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
    const float factor = task.norm_factor(warp_sum(squares)),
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
    if (job->cache_bits || 2 * task.pairs != job->head_dim) { /* with many rows, a thread block takes all heads */
        const dim3 grid(rows, rows >= 4 * q->sm_count ? 1 : ceil_div(task.written_heads, WARPS));
        return launch(q, rope_any, grid, WARPS * WARP, 0, *job, task,
                      mrope{op->shape->mrope_pairs[0], op->shape->mrope_pairs[1], row_images});
    }
    switch (task.cached_dim) {
    case 64: return launch_halves<64>(q, *job, task);
    case 128: return launch_halves<128>(q, *job, task);
    case 256: return launch_halves<256>(q, *job, task);
    default: return launch_halves<512>(q, *job, task);
    }
}
