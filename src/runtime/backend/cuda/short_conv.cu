/* LFM2's gated short convolution.
 * Tiling:   a thread takes one channel of one row. A span's first rows read its saved history, so one thread takes all
 *           of those, and then replaces the history.
 * Budget:   the latency of one launch; in a prompt, memory.
 * Numerics: float32, rounded once, so a sequence's results do not depend on where its chunks end. */
#include "runtime/backend/cuda/common.cuh"

namespace {

constexpr int THREADS = 256;

struct conv_job {
    device_batch work;
    bool tentative; /* which spans this round is for */
    int width, taps;
    const float *convolution, *bias;
    size_t state_offset;
    const device_bf16 *bcx;
    device_bf16 *out;
};

__global__ void __launch_bounds__(THREADS) short_conv(const __grid_constant__ conv_job job) {
    const int channel = blockIdx.y * THREADS + threadIdx.x, kept = job.taps - 1, width = job.width;
    const device_span &s = job.work.spans[job.work.row_spans[blockIdx.x]];
    const int first = blockIdx.x - s.first_row, end = first ? first + 1 : min(max(kept, 1), s.rows);
    await_inputs();
    if (s.tentative != job.tentative || channel >= width || (first && first < kept)) return;
    const device_bf16 *bcx = job.bcx + size_t(s.first_row) * 3 * width + channel;
    float *history = s.recurrent_state + job.state_offset + channel;
    /* The convolution's input number `index`, counted through the saved history and then the span. */
    const auto input = [&](int index) -> float {
        if (index < kept) return s.position ? history[index * width] : 0;
        const device_bf16 *b = bcx + size_t(index - kept) * 3 * width;
        return widen(b[0]) * widen(b[2 * width]);
    };
    for (int row = first; row < end; row++) {
        float sum = job.bias ? job.bias[channel] : 0;
        for (int tap = 0; tap < job.taps; tap++) sum += input(row + tap) * job.convolution[tap * width + channel];
        job.out[size_t(s.first_row + row) * width + channel] = narrow(sum * widen(bcx[(size_t(row) * 3 + 1) * width]));
    }
    for (int i = 0; !first && !s.tentative && i < kept; i++) history[i * width] = input(s.rows + i);
}

} // namespace

void launch_short_conv(cuda_queue *q, const device_batch *work, const short_conv_op *op, bool tentative) {
    const short_conv_shape &d = *op->shape;
    launch(q, short_conv, dim3(work->rows, ceil_div(int(d.width), THREADS)), THREADS, 0,
           conv_job{*work, tentative, int(d.width), int(d.taps), d.convolution->data, data_of(d.bias), d.state_offset,
                    static_cast<const device_bf16 *>(op->bcx), static_cast<device_bf16 *>(op->out)});
}
