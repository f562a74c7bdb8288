/* Before attention: norms and rotates q and k, and writes k and v to the cache pages.
 * Tiling:   a warp takes one head of one row. Usually a lane holds dimensions i..i+3 and their partners half a head on.
 *           A head that turns in another pattern, or is quantized, passes through shared memory instead.
 * Budget:   memory: one read and one write of q, k and v.
 * Numerics: the angle is the float32 product, as in the references, and is reduced to one turn before the fast sine. */
#include "backend/cuda/pages.cuh"

namespace {

constexpr int WARPS = 8, HEAD_DIM_MAX = 512;

struct rotate_job {
    const device_bf16 *qkv;
    const float *q_norm, *k_norm, *frequencies;
    float epsilon;
    int pairs, grid_across; /* of dimensions that turn, on each axis; and as in attention_op */
    int row_width, query_stride, written_heads, cached_dim;
    bool normalize_values, values_from_keys;
};

/* The head that a warp takes: they are numbered through the queries, the keys and the values. */
struct head_task {
    const attention_job &job;
    const rotate_job &op;
    int row, head, kv_head, position, page_base;
    bool is_query, is_value;
    const float *norm;

    __device__ head_task(const attention_job &job, const rotate_job &op, int head)
        : job(job), op(op), row(blockIdx.x), head(head) {
        const device_span &s = job.work.spans[job.work.row_spans[row]];
        is_query = head < job.heads;
        is_value = head >= job.heads + job.kv_heads;
        kv_head = head - job.heads - is_value * job.kv_heads;
        position = s.position + row - s.first_row;
        page_base = s.page_base[job.cache_kind];
        norm = is_query ? op.q_norm : is_value ? nullptr : op.k_norm;
    }
    __device__ bool exists() const { return head < op.written_heads; }
    __device__ const device_bf16 *source() const {
        const int after_queries = kv_head + (is_value && !op.values_from_keys) * job.kv_heads;
        return op.qkv + size_t(row) * op.row_width +
               (is_query ? head * op.query_stride : job.heads * op.query_stride + after_queries * job.head_dim);
    }
    /* From each lane's sum of squares. */
    __device__ float norm_factor(float squares) const {
        const bool normalize = is_value ? op.normalize_values : norm != nullptr;
        return normalize ? rsqrtf(warp_sum(squares) / job.head_dim + op.epsilon) : 1;
    }
    /* Unless it is quantized. */
    __device__ char *target() const {
        if (is_query) return reinterpret_cast<char *>(job.queries + (size_t(row) * job.heads + head) * job.head_dim);
        return page_keys(job, page_base, position, kv_head, op.cached_dim) +
               is_value * PAGE_TOKENS * op.cached_dim * sizeof(device_bf16);
    }
    __device__ int offset_in_target(int dim) const {
        return is_query ? dim * 2 : swizzled(op.cached_dim, position % PAGE_TOKENS, dim / 8) + dim % 8 * 2;
    }
};

/* The cosine and the sine. */
__device__ float2 turn_at(int place, float frequency) {
    const float angle = __fmul_rn(float(place), frequency), turns = rintf(angle * 0.15915494f);
    float2 turn;
    __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &turn.y, &turn.x); /* 2 pi, in two parts */
    return turn;
}

__device__ void rotate(float &a, float &b, float2 turn) {
    const float first = a * turn.x - b * turn.y;
    b = b * turn.x + a * turn.y;
    a = first;
}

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
__global__ void __launch_bounds__(WARPS *WARP)
    rotate_halves(const __grid_constant__ attention_job job, const __grid_constant__ rotate_job op) {
    const head_task task(job, op, blockIdx.y * WARPS + threadIdx.x / WARP);
    const int half = job.head_dim / 2;
    const auto first_dim = [](int run) { return int(run * WARP + threadIdx.x % WARP) * 4; };
    four frequencies[RUNS], weights[RUNS][2], x[RUNS][2] = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        const int dim = min(first_dim(run), half - 4);
        frequencies[run] = four::load(op.frequencies + dim);
        for (int side = 0; side < 2; side++)
            weights[run][side] = task.norm ? four::load(task.norm + side * half + dim) : four{{1, 1, 1, 1}};
    }
    char *to = task.target();
    await_inputs();
    if (!task.exists()) return;

    float squares = 0;
#pragma unroll
    for (int run = 0; run < RUNS; run++)
        for (int side = 0; side < 2; side++) {
            if (first_dim(run) < half) x[run][side] = four::load(task.source() + side * half + first_dim(run));
            for (float value : x[run][side].v) squares += value * value;
        }
    const float factor = task.norm_factor(squares);
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        if (first_dim(run) >= half) break;
        for (int i = 0; i < 4; i++) {
            for (int side = 0; side < 2; side++) x[run][side].v[i] *= factor * weights[run][side].v[i];
            if (task.is_value)
                for (int side = 0; side < 2; side++) x[run][side].v[i] = finite(x[run][side].v[i]);
            else
                rotate(x[run][0].v[i], x[run][1].v[i], turn_at(task.position, frequencies[run].v[i]));
        }
        for (int side = 0; side < 2; side++)
            x[run][side].store(to + task.offset_in_target(side * half + first_dim(run)));
    }
}

/* affine_quantize of checkpoint/affine.c, by a whole warp. A group is held by adjacent lanes. */
__device__ void store_codes(const coded_head &head, int token, int piece, const eight &x) {
    float low = x.v[0], high = x.v[0], poison = 0; /* a NaN has no code, but must still spoil its request */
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

/* By one warp, through `x` in shared memory. */
__device__ void rotate_head(const head_task &task, const float2 *turns, int turn_count, float *x) {
    const attention_job &job = task.job;
    const int lane = threadIdx.x % WARP, pairs = task.op.pairs;
    float squares = 0;
    __syncwarp();
    for (int dim = lane * 8; dim < job.head_dim; dim += WARP * 8) {
        const eight values = eight::load(task.source() + dim);
        squares += values.squares();
        (task.norm ? values * eight::load(task.norm + dim) : values).store(x + dim);
    }
    const float factor = task.norm_factor(squares);
    __syncwarp();
    for (int i = lane; !task.is_value && i < turn_count; i += WARP) {
        const int first = i < pairs ? i : i + pairs;
        rotate(x[first], x[first + pairs], turns[i]);
    }
    __syncwarp();
    for (int piece = lane; (piece - lane) * 8 < job.head_dim; piece += WARP) {
        const bool real = piece * 8 < job.head_dim;
        eight values = real ? eight::load(x + piece * 8) * factor : eight{};
        if (!task.is_query && is_quantized(job, task.position)) {
            store_codes(coded_head(job, task.page_base, task.position, task.kv_head, task.is_value),
                        task.position % PAGE_TOKENS, piece, values);
        } else if (real) {
            for (int i = 0; task.is_value && i < 8; i++) values.v[i] = finite(values.v[i]);
            values.store(reinterpret_cast<device_bf16 *>(task.target() + task.offset_in_target(piece * 8)));
        }
    }
}

__global__ void __launch_bounds__(WARPS *WARP)
    rotate_any(const __grid_constant__ attention_job job, const __grid_constant__ rotate_job op) {
    __shared__ __align__(16) float heads[WARPS][HEAD_DIM_MAX];
    __shared__ float2 turns[HEAD_DIM_MAX / 2];
    const int warp = threadIdx.x / WARP, position = head_task(job, op, 0).position;
    const int turn_count = (op.grid_across ? 2 : 1) * op.pairs;
    for (int i = threadIdx.x; i < turn_count; i += WARPS * WARP) {
        const int axis = i >= op.pairs;
        const int place = !op.grid_across ? position : axis ? position / op.grid_across : position % op.grid_across;
        turns[i] = turn_at(place, op.frequencies[i - axis * op.pairs]);
    }
    __syncthreads();
    await_inputs();
    for (int head = blockIdx.y * WARPS + warp; head < op.written_heads; head += gridDim.y * WARPS)
        rotate_head(head_task(job, op, head), turns, turn_count, heads[warp]);
}

} // namespace

void launch_rotate_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op) {
    const attention_shape &shape = *op->shape;
    const rotate_job rotation = {static_cast<const device_bf16 *>(op->qkv),
                                 data_of(shape.q_norm),
                                 data_of(shape.k_norm),
                                 shape.frequencies->data,
                                 op->epsilon,
                                 int(shape.frequencies->length),
                                 int(op->grid_across),
                                 int(attention_input_width(&shape)),
                                 int(attention_query_width(&shape) / shape.heads),
                                 job->heads + (shape.borrows_cache ? 0 : 2 * job->kv_heads),
                                 cached_head_dim(shape.head_dim),
                                 shape.normalize_values,
                                 shape.values_from_keys};
    const bool halves = !job->cache_bits && 2 * rotation.pairs == job->head_dim;
    const auto kernel = !halves ? rotate_any : job->head_dim <= 256 ? rotate_halves<1> : rotate_halves<2>;
    /* Where there are rows enough to fill the card, a block takes all of its row's heads, which share their angles. */
    const int blocks = !halves && job->work.rows >= 4 * q->processors ? 1 : ceil_div(rotation.written_heads, WARPS);
    launch(q, kernel, dim3(job->work.rows, blocks), WARPS * WARP, 0, *job, rotation);
}
