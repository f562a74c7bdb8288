/* GEMV on Hopper with the GEMMs' bits: y = x w^T for a tiled matrix and up to 16 rows of x, or for one row's experts.
 *
 * Tiling:   a thread block takes all the columns or a split of them. A producer warp fills a ring buffer with TMA
 *           copies, and each of four warps multiplies a strip of w. Two thread blocks fit on an SM, so the next matrix
 *           starts to arrive while this one is still being multiplied. Experts take no split-K, and have too few tiles
 *           to load the SMs evenly, so there a warp takes one fragment, and a thread block half a tile.
 * Budget:   memory, but at 4 bits an SM dequantizes and multiplies at only about 1.3 times its share of an H200's rate.
 * Numerics: as grouped_gemm.cu. Hopper's mma.sync and wgmma round alike, and both take the columns in order. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int WARPS = TILE_STRIPS, THREADS = (WARPS + 1) * WARP, STRIP_ROWS = TILE_ROWS / TILE_STRIPS;
constexpr int STAGES = 4, STAGES_MAX = 8; /* the experts' down projection has few thread blocks, and takes the most */
constexpr int SHARED_BYTES = 113 * 1024;  /* half an SM's */

/* The stages follow it. Each holds its steps of weights, and then those of each row of x. */
template <matrix_layout LAYOUT, int N, int FRAGS>
struct alignas(128) ring {
    static constexpr int STRIPS = WARPS * FRAGS / 2;
    static constexpr int DEPTH = 16 / LAYOUT_BITS(LAYOUT); /* steps in a stage */
    static constexpr int X_PITCH = DEPTH * TILE_COLS + 8;  /* spreads the rows over the banks */

    barrier filled[STAGES_MAX], drained[STAGES_MAX];

    __host__ __device__ static int weight_bytes(const gemm_job &job) { return DEPTH * STRIPS * job.w.strip_bytes; }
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
    const int lane = threadIdx.x % WARP, bytes = r.STRIPS * job.w.strip_bytes, strip = blockIdx.x * r.STRIPS;
    const char *weights = first_step(job.w, mine.expert, strip / TILE_STRIPS) + strip % TILE_STRIPS * job.w.strip_bytes;
    const auto fetch_weights = [&](int step, int stage) {
        const int steps = min(r.DEPTH, end - step);
        if (!elect_one()) return;
        r.filled[stage].expect(steps * (bytes + mine.rows * TILE_COLS * 2));
        constexpr int RUN_STEPS = Ring::STRIPS == TILE_STRIPS ? Ring::DEPTH : 1; /* that are adjacent in memory */
#pragma unroll
        for (int i = 0; i < r.DEPTH; i += RUN_STEPS)
            if (i == 0 || i < steps)
                stream.copy(shared_address(r.weights(job, stage)) + i * bytes, weights + (step + i) * step_bytes(job.w),
                            min(RUN_STEPS, steps) * bytes, r.filled[stage]);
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
template <matrix_layout LAYOUT, int N, int FRAGS>
__device__ void multiply(const gemm_job &job, ring<LAYOUT, N, FRAGS> &r, int stages, chunk mine, int steps) {
    const int lane = threadIdx.x % WARP, strip = threadIdx.x / WARP * FRAGS / 2, frag = threadIdx.x / WARP * FRAGS % 2;
    const typename strip_share<LAYOUT, FRAGS>::offsets own(job.w.groups, strip * job.w.strip_bytes, lane, frag);
    const int slot = (blockIdx.x * r.STRIPS + strip) * STRIP_ROWS + lane / 4 * 4 + 2 * frag;
    const result_writer writer(job, mine.expert, slot, blockIdx.y, 2 * FRAGS);
    float sums[N / 8][FRAGS][4] = {};
    const auto multiply_step = [&](int stage, int step) {
        multiply_padded_step<LAYOUT>(sums, r.weights(job, stage) + step * r.STRIPS * job.w.strip_bytes, own,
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

template <matrix_layout LAYOUT, int N, int FRAGS>
__global__ void __launch_bounds__(THREADS, 4) ordered_gemv(const __grid_constant__ gemm_job job, int stages) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(ATOM_BYTES) char shared[];
        auto &r = *reinterpret_cast<ring<LAYOUT, N, FRAGS> *>(shared);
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

template <matrix_layout LAYOUT, int N, int FRAGS>
void launch_shape(cuda_queue *q, const gemm_job &job) {
    using own_ring = ring<LAYOUT, N, FRAGS>;
    /* The MMAs read N rows of x, which from the last stage reach past the ring. */
    const int fixed_bytes = sizeof(own_ring) + max(N - job.rows, 0) * own_ring::X_PITCH * 2;
    const int wanted = job.from_pairs ? min(ceil_div(job.w.steps, own_ring::DEPTH), STAGES_MAX) : STAGES;
    const int stages = min((SHARED_BYTES - fixed_bytes) / own_ring::stage_bytes(job), wanted);
    leave_room_beside(q, ordered_gemv<LAYOUT, N, FRAGS>);
    launch(q, ordered_gemv<LAYOUT, N, FRAGS>,
           dim3(ceil_div(job.w.rows, own_ring::STRIPS * STRIP_ROWS), job.splits, most_chunks(job, N)), THREADS,
           fixed_bytes + stages * own_ring::stage_bytes(job), job, stages);
}

} // namespace

void launch_ordered_gemv(cuda_queue *q, const gemm_job *job) {
    with_layout(job->w.layout, [&](auto layout) {
        constexpr matrix_layout LAYOUT = decltype(layout)::value;
        (job->route.counts ? launch_shape<LAYOUT, 8, 1>
         : job->rows <= 8  ? launch_shape<LAYOUT, 8, 2>
                           : launch_shape<LAYOUT, ORDERED_GEMV_ROWS, 2>)(q, *job);
    });
}
