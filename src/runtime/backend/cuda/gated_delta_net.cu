/* Gated DeltaNet, in three launches: the causal convolution, the delta rule's recurrence, and the gated RMSNorm.
 * Tiling:   the columns of a head's state do not affect each other, so a thread block takes 16 of them through all of a
 *           span's rows. Eight lanes keep a column in registers, and the state is stored column by column.
 * Budget:   a step reads and writes the state once. A prompt is bound by the latency from one token to the next.
 * Numerics: float32, a token at a time, so a sequence's results do not depend on where its chunks end. */
#include "runtime/backend/cuda/common.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP, COLUMN_LANES = 8, COLUMNS = THREADS / COLUMN_LANES;
constexpr float UNIT_EPSILON = 1e-6f;

struct gdn_job {
    device_batch work;
    bool tentative; /* which spans this round is for */
    int key_heads, value_heads, key_dim, value_dim, taps;
    int channels, width; /* of q, k and v together; and of those with z */
    const float *convolution, *decay, *decay_bias, *out_norm;
    size_t state_offset;
    float epsilon;
    const device_bf16 *qkvz, *rates;
    float *convolved; /* [rows, channels]; the recurrence leaves its result in the place of v */
    device_bf16 *out;

    __device__ int first_value() const { return 2 * key_heads * key_dim; }
    __device__ float *history(const device_span &s) const {
        return s.recurrent_state + state_offset + value_heads * key_dim * value_dim;
    }
    /* The convolution's input number `index`, counted through the saved history and then the span. */
    __device__ float input(const device_span &s, int index, int channel) const {
        if (index >= taps - 1) return widen(qkvz[size_t(s.first_row + index - (taps - 1)) * width + channel]);
        return s.position ? history(s)[index * channels + channel] : 0;
    }
};

/* A warp takes one head of q, k or v in one row. */
__global__ void __launch_bounds__(THREADS) convolve(const __grid_constant__ gdn_job job) {
    const int row = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / WARP, value_head = head - 2 * job.key_heads;
    const device_span &s = job.work.spans[job.work.row_spans[row]];
    await_inputs();
    if (s.tentative != job.tentative || value_head >= job.value_heads) return;
    const int start = value_head < 0 ? head * job.key_dim : job.first_value() + value_head * job.value_dim;
    const int first = start + threadIdx.x % WARP, end = start + (value_head < 0 ? job.key_dim : job.value_dim);
    float *out = job.convolved + size_t(row) * job.channels, squares = 0;
    for (int channel = first; channel < end; channel += WARP) {
        float sum = 0;
#pragma unroll 4
        for (int tap = 0; tap < job.taps; tap++)
            sum += job.input(s, row - s.first_row + tap, channel) * job.convolution[tap * job.channels + channel];
        sum *= sigmoid(sum);
        squares += sum * sum;
        out[channel] = sum;
    }
    if (value_head >= 0) return;
    const float factor = rsqrtf((warp_sum(squares) + UNIT_EPSILON) * (head < job.key_heads ? job.key_dim : 1));
    for (int channel = first; channel < end; channel += WARP) out[channel] *= factor;
}

__device__ float column_sum(float x) {
    for (int step = COLUMN_LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

/* Some rows' inputs in shared memory, so that no token waits for global memory. Keys are zero-padded to KEY_DIM. */
template <int KEY_DIM>
struct staged_rows {
    static constexpr int ROWS = 4096 / KEY_DIM;
    float2 query_and_key[ROWS][KEY_DIM];
    float values[ROWS][COLUMNS], kept[ROWS], rates[ROWS];

    __device__ void load(const gdn_job &job, int first_row, int count, int head, int first_column) {
        const float *from = job.convolved + size_t(first_row) * job.channels;
        const float *q = from + head / (job.value_heads / job.key_heads) * job.key_dim, *k = q + job.first_value() / 2;
#pragma unroll 8
        for (int i = threadIdx.x; i < count * KEY_DIM; i += THREADS) {
            const int row = i / KEY_DIM, dim = i % KEY_DIM, at = row * job.channels + dim;
            query_and_key[row][dim] = dim < job.key_dim ? float2{q[at], k[at]} : float2{};
        }
        const float *v = from + job.first_value() + head * job.value_dim + first_column;
        for (int i = threadIdx.x; i < count * COLUMNS; i += THREADS) {
            const int row = i / COLUMNS, column = i % COLUMNS;
            values[row][column] = first_column + column < job.value_dim ? v[row * job.channels + column] : 0;
        }
        if (threadIdx.x >= count) return;
        const device_bf16 *b = job.rates + size_t(first_row + threadIdx.x) * 2 * job.value_heads + head;
        const float a = widen(b[job.value_heads]) + job.decay_bias[head];
        kept[threadIdx.x] = expf(-job.decay[head] * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
        rates[threadIdx.x] = sigmoid(widen(*b));
    }
};

template <int KEY_DIM>
__global__ void __launch_bounds__(THREADS) recur(const __grid_constant__ gdn_job job) {
    constexpr int EACH = KEY_DIM / COLUMN_LANES;
    __shared__ staged_rows<KEY_DIM> staged;
    const device_span s = job.work.spans[blockIdx.z];
    const int head = blockIdx.y, lane = threadIdx.x % COLUMN_LANES, own = threadIdx.x / COLUMN_LANES;
    const int column = blockIdx.x * COLUMNS + own, channel = head * job.value_dim + column;
    await_inputs();
    if (s.tentative != job.tentative) return;
    float *stored = s.recurrent_state + job.state_offset + size_t(channel) * job.key_dim + lane, state[EACH];
    const auto exists = [&](int i) { return column < job.value_dim && i * COLUMN_LANES + lane < job.key_dim; };
#pragma unroll
    for (int i = 0; i < EACH; i++) state[i] = s.position && exists(i) ? stored[i * COLUMN_LANES] : 0;

    for (int first = s.first_row, end = first + s.rows; first < end; first += staged.ROWS) {
        const int count = min(staged.ROWS, end - first);
        __syncthreads();
        staged.load(job, first, count, head, blockIdx.x * COLUMNS);
        __syncthreads();
#pragma unroll 2
        for (int row = 0; row < count; row++) {
            const float2 *qk = staged.query_and_key[row] + lane;
            const float kept = staged.kept[row];
            float recalled = 0, out = 0;
#pragma unroll
            for (int i = 0; i < EACH; i++) recalled += qk[i * COLUMN_LANES].y * state[i];
            const float change = (staged.values[row][own] - column_sum(recalled) * kept) * staged.rates[row];
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                state[i] = fmaf(qk[i * COLUMN_LANES].y, change, state[i] * kept);
                out += qk[i * COLUMN_LANES].x * state[i];
            }
            out = column_sum(out);
            if (lane == 0 && column < job.value_dim)
                job.convolved[size_t(first + row) * job.channels + job.first_value() + channel] = out;
        }
    }
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (!s.tentative && exists(i)) stored[i * COLUMN_LANES] = state[i];
}

/* A warp takes one head of one row. The thread blocks of a span's last row also save the convolution's history. */
__global__ void __launch_bounds__(THREADS) norm_and_gate(const __grid_constant__ gdn_job job) {
    const int row = blockIdx.x, head = blockIdx.y * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const device_span &s = job.work.spans[job.work.row_spans[row]];
    await_inputs();
    if (s.tentative != job.tentative) return;
    if (!s.tentative && row + 1 == s.first_row + s.rows)
        for (int channel = blockIdx.y * THREADS + threadIdx.x; channel < job.channels; channel += gridDim.y * THREADS)
            for (int i = 0; i + 1 < job.taps; i++)
                job.history(s)[i * job.channels + channel] = job.input(s, s.rows + i, channel);
    if (head >= job.value_heads) return;

    const float *x = job.convolved + size_t(row) * job.channels + job.first_value() + head * job.value_dim;
    const device_bf16 *z = job.qkvz + size_t(row) * job.width + job.channels + head * job.value_dim;
    device_bf16 *out = job.out + (size_t(row) * job.value_heads + head) * job.value_dim;
    float squares = 0;
    for (int i = lane; i < job.value_dim; i += WARP) squares += x[i] * x[i];
    const float factor = rsqrtf(warp_sum(squares) / job.value_dim + job.epsilon);
    for (int i = lane; i < job.value_dim; i += WARP)
        out[i] = narrow(x[i] * factor * job.out_norm[i] * activate(ACTIVATION_SILU, widen(z[i])));
}

} // namespace

void launch_gdn(cuda_queue *q, const device_batch *work, const gdn_op *op, bool tentative, float *convolved) {
    const gdn_shape &d = *op->shape;
    const gdn_job job = {*work,
                         tentative,
                         int(d.key_heads),
                         int(d.value_heads),
                         int(d.key_dim),
                         int(d.value_dim),
                         int(d.taps),
                         int(gdn_channels(&d)),
                         int(gdn_channels(&d) + d.value_heads * d.value_dim),
                         d.convolution->data,
                         d.decay->data,
                         d.decay_bias->data,
                         d.out_norm->data,
                         d.state_offset,
                         op->epsilon,
                         static_cast<const device_bf16 *>(op->qkvz),
                         static_cast<const device_bf16 *>(op->rates),
                         convolved,
                         static_cast<device_bf16 *>(op->out)};
    launch(q, convolve, dim3(work->rows, ceil_div(2 * job.key_heads + job.value_heads, WARPS)), THREADS, 0, job);
    launch(q, job.key_dim <= 128 ? recur<128> : recur<512>,
           dim3(ceil_div(job.value_dim, COLUMNS), job.value_heads, work->span_count), THREADS, 0, job);
    launch(q, norm_and_gate, dim3(work->rows, ceil_div(job.value_heads, WARPS)), THREADS, 0, job);
}
