/* GEMV on Hopper with the GEMMs' bits: y = x w^T for a tiled matrix and up to 16 rows of x, or for one row's experts.
 *
 * Tiling:   a thread block takes 128 rows of w, and all the columns or a split of them. A producer warp fills a ring
 *           buffer with TMA copies, and each of four warps multiplies 32 rows. Two thread blocks fit on an SM, so the
 *           next matrix starts to arrive while this one is still being multiplied.
 * Budget:   memory.
 * Numerics: as grouped_gemm.cu. Hopper's mma.sync and wgmma round alike, and both take the columns in order. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int WARPS = TILE_STRIPS, THREADS = (WARPS + 1) * WARP, STAGES = 4;
constexpr int STAGES_MAX = 5;            /* for the experts' down projection, which has few thread blocks */
constexpr int SHARED_BYTES = 113 * 1024; /* half an SM's */

/* The stages follow it. Each holds its steps of weights, and then those of each row of x. */
template <matrix_layout LAYOUT, int N>
struct alignas(128) ring {
    static constexpr int DEPTH = 16 / LAYOUT_BITS(LAYOUT); /* steps in a stage */
    static constexpr int X_PITCH = DEPTH * TILE_COLS + 8;  /* spreads the rows over the banks */

    barrier filled[STAGES_MAX], drained[STAGES_MAX];

    __host__ __device__ static int weight_bytes(const gemm_job &job) { return DEPTH * TILE_STRIPS * job.w.strip_bytes; }
    __host__ __device__ static int stage_bytes(const gemm_job &job) {
        return weight_bytes(job) + ceil_div(min(job.rows, N) * X_PITCH * 2, 128) * 128;
    }
    __device__ char *weights(const gemm_job &job, int stage) {
        return reinterpret_cast<char *>(this + 1) + stage * stage_bytes(job);
    }
    __device__ device_bf16 *x(const gemm_job &job, int stage) {
        return reinterpret_cast<device_bf16 *>(weights(job, stage) + weight_bytes(job));
    }
};

template <class Ring>
__device__ void feed(const gemm_job &job, Ring &r, int stages, chunk mine, int first, int end) {
    const weight_stream stream;
    const int lane = threadIdx.x % WARP, bytes = step_bytes(job.w);
    const char *weights = first_step(job.w, mine.expert, blockIdx.x);
    const auto fetch_weights = [&](int step, int stage) {
        const int steps = min(r.DEPTH, end - step);
        if (!elect_one()) return;
        r.filled[stage].expect(steps * (bytes + mine.rows * TILE_COLS * 2));
        stream.copy(shared_address(r.weights(job, stage)), weights + step * bytes, steps * bytes, r.filled[stage]);
    };
    for (int stage = 0; stage < stages && first + stage * r.DEPTH < end; stage++)
        fetch_weights(first + stage * r.DEPTH, stage);
    const device_bf16 *x = source_row(job, mine.target(job, lane < mine.rows ? lane : 0));
    await_inputs();
    ring_cursor at;
    for (int step = first; step < end; step += r.DEPTH, at.advance(stages)) {
        if (at.lap) {
            r.drained[at.stage].template await<true>(at.lap - 1);
            fetch_weights(step, at.stage);
        }
        __syncwarp();
        if (lane < mine.rows)
            copy_bulk(shared_address(r.x(job, at.stage) + lane * r.X_PITCH), x + step * TILE_COLS,
                      min(r.DEPTH, end - step) * TILE_COLS * 2, r.filled[at.stage]);
        __syncwarp();
    }
}

/* Rows past the end of x hold whatever was in shared memory. They only reach sums that are dropped. */
template <matrix_layout LAYOUT, int N>
__device__ void multiply(const gemm_job &job, ring<LAYOUT, N> &r, int stages, chunk mine, int steps) {
    const int lane = threadIdx.x % WARP;
    const typename strip_share<LAYOUT>::offsets own(job.w.groups, threadIdx.x / WARP * job.w.strip_bytes);
    const result_writer writer(job, mine.expert, blockIdx.x * TILE_ROWS + threadIdx.x / 4 * 4, blockIdx.y);
    float sums[N / 8][2][4] = {};
    const auto multiply_step = [&](int stage, int step) {
        multiply_padded_step<LAYOUT>(sums, r.weights(job, stage) + step * step_bytes(job.w), own,
                                     r.x(job, stage) + step * TILE_COLS, r.X_PITCH);
    };
    int targets[N / 4];
    float weights[N / 4];
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        targets[i] = row < mine.rows ? mine.target(job, row) : -1;
        weights[i] = row < mine.rows && job.from_pairs ? job.route.weights[targets[i]] : 1;
    }
    await_inputs();
    for (ring_cursor at; steps > 0; steps -= r.DEPTH, at.advance(stages)) {
        r.filled[at.stage].template await<true>(at.lap);
        if (steps >= r.DEPTH) {
#pragma unroll
            for (int step = 0; step < r.DEPTH; step++) multiply_step(at.stage, step);
        } else {
#pragma unroll 1
            for (int step = 0; step < steps; step++) multiply_step(at.stage, step);
        }
        __syncwarp();
        r.drained[at.stage].arrive_if(lane == 0);
    }
#pragma unroll
    for (int i = 0; i < N / 4; i++)
        if (targets[i] >= 0) writer.write(targets[i], weights[i], row_sums<LAYOUT>(sums[i / 2], i % 2));
}

template <matrix_layout LAYOUT, int N>
__global__ void __launch_bounds__(THREADS, 4) ordered_gemv(const __grid_constant__ gemm_job job, int stages) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(ATOM_BYTES) char shared[];
        auto &r = *reinterpret_cast<ring<LAYOUT, N> *>(shared);
        const int first = job.w.steps * blockIdx.y / job.splits, end = job.w.steps * (blockIdx.y + 1) / job.splits;
        if (threadIdx.x < STAGES_MAX) {
            r.filled[threadIdx.x].init(1);
            r.drained[threadIdx.x].init(WARPS);
            fence_for_async<true>();
        }
        __syncthreads();
        /* The down projection follows the kernel that awaited the router, so its weights too can be fetched early. */
        if (job.route.counts && !job.from_pairs) await_inputs();
        const chunk mine = find_chunk<N>(job, blockIdx.z);
        if (!mine.rows) return await_inputs();
        if (__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) < WARPS)
            multiply(job, r, stages, mine, end - first);
        else
            feed(job, r, stages, mine, first, end);
    }
}

template <matrix_layout LAYOUT, int N>
void launch_width(cuda_queue *q, const gemm_job &job) {
    using own_ring = ring<LAYOUT, N>;
    /* The MMAs read N rows of x, which from the last stage reach past the ring. */
    const int fixed_bytes = sizeof(own_ring) + max(N - job.rows, 0) * own_ring::X_PITCH * 2;
    const int stages =
        min((SHARED_BYTES - fixed_bytes) / own_ring::stage_bytes(job), job.from_pairs ? STAGES_MAX : STAGES);
    launch(q, ordered_gemv<LAYOUT, N>, dim3(job.w.tiles, job.splits, most_chunks(job, N)), THREADS,
           fixed_bytes + stages * own_ring::stage_bytes(job), job, stages);
}

} // namespace

void launch_ordered_gemv(cuda_queue *q, const gemm_job *job) {
    with_layout(job->w.layout, [&](auto layout) {
        constexpr matrix_layout LAYOUT = decltype(layout)::value;
        (job->rows <= 8 ? launch_width<LAYOUT, 8> : launch_width<LAYOUT, ORDERED_GEMV_ROWS>)(q, *job);
    });
}
