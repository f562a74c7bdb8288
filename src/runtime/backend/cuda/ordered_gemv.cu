/* GEMV on Hopper with the GEMMs' bits: y = x w^T for one tiled matrix and up to 16 rows of x.
 *
 * Tiling:   a thread block takes 128 rows of w, and all the columns or a split of them. A producer warp fills a ring
 *           buffer with TMA copies, and each of four warps multiplies 32 rows. Three thread blocks fit on an SM, so the
 *           next matrix starts to arrive while this one is still being multiplied.
 * Budget:   memory.
 * Numerics: as grouped_gemm.cu. Hopper's mma.sync and wgmma round alike, and both take the columns in order. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int WARPS = TILE_STRIPS, THREADS = (WARPS + 1) * WARP, STAGES = 3;

template <matrix_layout LAYOUT, int N>
struct ring {
    static constexpr int DEPTH = 16 / LAYOUT_BITS(LAYOUT); /* steps in a stage */
    static constexpr int X_PITCH = DEPTH * TILE_COLS + 8;  /* spreads the rows over the banks */

    struct {
        char weights[DEPTH * most_step_bytes(LAYOUT)];
        device_bf16 x[N][X_PITCH];
    } stages[STAGES];
    barrier filled[STAGES], drained[STAGES];
};

template <class Ring>
__device__ void feed(const gemm_job &job, Ring &r, int first, int end) {
    const weight_stream stream;
    const int lane = threadIdx.x % WARP, bytes = step_bytes(job.w);
    const auto fetch_weights = [&](int step, int stage) {
        const int steps = min(r.DEPTH, end - step);
        if (!elect_one()) return;
        r.filled[stage].expect(steps * (bytes + job.rows * TILE_COLS * 2));
        stream.copy(shared_address(r.stages[stage].weights), first_step(job.w, 0, blockIdx.x) + step * bytes,
                    steps * bytes, r.filled[stage]);
    };
    for (int stage = 0; stage < STAGES && first + stage * r.DEPTH < end; stage++)
        fetch_weights(first + stage * r.DEPTH, stage);
    await_inputs();
    ring_cursor at;
    for (int step = first; step < end; step += r.DEPTH, at.advance(STAGES)) {
        if (at.lap) {
            r.drained[at.stage].template await<true>(at.lap - 1);
            fetch_weights(step, at.stage);
        }
        __syncwarp();
        if (lane < job.rows)
            copy_bulk(shared_address(r.stages[at.stage].x[lane]), job.x + size_t(lane) * job.w.cols + step * TILE_COLS,
                      min(r.DEPTH, end - step) * TILE_COLS * 2, r.filled[at.stage]);
        __syncwarp();
    }
}

/* Rows past the end of x hold whatever was in shared memory. They only reach sums that are dropped. */
template <matrix_layout LAYOUT, int N>
__device__ void multiply(const gemm_job &job, ring<LAYOUT, N> &r, int steps) {
    const int lane = threadIdx.x % WARP;
    const typename strip_share<LAYOUT>::offsets own(job.w.groups, threadIdx.x / WARP * job.w.strip_bytes);
    const result_writer writer(job, 0, blockIdx.x * TILE_ROWS + threadIdx.x / 4 * 4, blockIdx.y);
    float sums[N / 8][2][4] = {};
    const auto multiply_step = [&](const auto &stage, int step) {
        multiply_padded_step<LAYOUT>(sums, stage.weights + step * step_bytes(job.w), own, stage.x[0] + step * TILE_COLS,
                                     r.X_PITCH);
    };
    await_inputs();
    for (ring_cursor at; steps > 0; steps -= r.DEPTH, at.advance(STAGES)) {
        r.filled[at.stage].template await<true>(at.lap);
        if (steps >= r.DEPTH) {
#pragma unroll
            for (int step = 0; step < r.DEPTH; step++) multiply_step(r.stages[at.stage], step);
        } else {
#pragma unroll 1
            for (int step = 0; step < steps; step++) multiply_step(r.stages[at.stage], step);
        }
        __syncwarp();
        r.drained[at.stage].arrive_if(lane == 0);
    }
#pragma unroll
    for (int i = 0; i < N / 4; i++)
        if (const int row = i / 2 * 8 + lane % 4 * 2 + i % 2; row < job.rows)
            writer.write(row, 1, row_sums<LAYOUT>(sums[i / 2], i % 2));
}

template <matrix_layout LAYOUT, int N>
__global__ void __launch_bounds__(THREADS, 4) ordered_gemv(const __grid_constant__ gemm_job job) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(ATOM_BYTES) char shared[];
        auto &r = *reinterpret_cast<ring<LAYOUT, N> *>(shared);
        const int first = job.w.steps * blockIdx.y / job.splits, end = job.w.steps * (blockIdx.y + 1) / job.splits;
        if (threadIdx.x < STAGES) {
            r.filled[threadIdx.x].init(1);
            r.drained[threadIdx.x].init(WARPS);
            fence_for_async<true>();
        }
        __syncthreads();
        if (__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) < WARPS)
            multiply(job, r, end - first);
        else
            feed(job, r, first, end);
    }
}

template <matrix_layout LAYOUT, int N>
void launch_width(cuda_queue *q, const gemm_job &job) {
    launch(q, ordered_gemv<LAYOUT, N>, dim3(job.w.tiles, job.splits), THREADS, sizeof(ring<LAYOUT, N>), job);
}

} // namespace

void launch_ordered_gemv(cuda_queue *q, const gemm_job *job) {
    with_layout(job->w.layout, [&](auto layout) {
        constexpr matrix_layout LAYOUT = decltype(layout)::value;
        (job->rows <= 8 ? launch_width<LAYOUT, 8> : launch_width<LAYOUT, ORDERED_GEMV_ROWS>)(q, *job);
    });
}
