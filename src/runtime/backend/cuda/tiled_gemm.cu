/* GEMM without Hopper's instructions: y = x w^T for one tiled matrix, or for all of a MoE layer's experts.
 *
 * Tiling:   a thread block of four warps takes 128 rows of w and a chunk of x's rows, and walks the columns 64 at a
 *           time through a ring buffer that cp.async fills. Weights are dequantized in registers and are the A operand,
 *           so a chunk of 16 rows wastes no arithmetic. The loop is compiled for several widths of chunk, and narrower
 *           ones get a deeper ring. Several thread blocks share an SM, and hide each other's waits.
 * Budget:   as grouped_gemm.cu, but arithmetic is the limit from about 50 rows an expert.
 * Numerics: each weight is rounded once to bfloat16; float32 sums in a fixed order, whatever chunk a row falls in.
 *           Split-K writes partial sums, as in dense_gemm.cu. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int THREADS = 4 * WARP;

/* A kernel for NARROW codes has a main loop for each of their layouts, and so fewer widths. */
template <matrix_layout LAYOUT, int CAPACITY, bool NARROW_>
struct config {
    static constexpr bool NARROW = NARROW_;
    static constexpr int BITS = LAYOUT_BITS(LAYOUT);
    static constexpr int STEP_BYTES = most_step_bytes(LAYOUT);
    static constexpr int WIDTH_STEP = CAPACITY / (NARROW ? 2 : 4);
    static constexpr int BLOCKS = CAPACITY > 64 || BITS == 16 ? 2 : BITS == 8 ? 3 : 4; /* thread blocks on an SM */
    static constexpr int SHARED_BYTES = BLOCKS == 2 ? 97 * 1024 : BLOCKS == 3 ? 73 * 1024 : 54 * 1024;
    /* On an SM with less shared memory than Hopper's, the ring shrinks so that two or three thread blocks still fit. */
    static constexpr int LEAST_BYTES = 2 * (CAPACITY * TILE_COLS * 2 + STEP_BYTES);
    static constexpr int SMALL_BYTES = LEAST_BYTES <= 31 * 1024   ? 31 * 1024
                                       : LEAST_BYTES <= 47 * 1024 ? 47 * 1024
                                                                  : SHARED_BYTES;
};

template <int N, matrix_layout LAYOUT>
__device__ void multiply_step(sum_type<LAYOUT> (&sums)[2][N / 2], const strip_share<LAYOUT> &share, uint32_t x_tile) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        uint32_t a[2][4], b[4];
        share.operand(0, k, a[0]);
        share.operand(1, k, a[1]);
        const uint32_t corner = x_tile + swizzled(TILE_COLS, lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
#pragma unroll
        for (int n = 0; n < N / 16; n++) {
            ldmatrix(b, corner + n * 2 * ATOM_BYTES);
#pragma unroll
            for (int frag = 0; frag < 2; frag++) {
                mma(&sums[frag][8 * n], a[frag], b[0], b[1]);
                mma(&sums[frag][8 * n + 4], a[frag], b[2], b[3]);
            }
        }
    }
}

constexpr int STAGES_MAX = 8;

__host__ __device__ constexpr int stages_in(int ring_bytes, int stage_bytes) {
    return ring_bytes / stage_bytes < STAGES_MAX ? ring_bytes / stage_bytes : STAGES_MAX;
}

/* The ring buffer follows it. */
template <int CAPACITY>
struct alignas(128) shared_storage {
    int piece;
    struct {
        int target;
        float weight;
    } rows[CAPACITY];
};

/* One thread block's work. */
struct task {
    const gemm_job &job;
    int tile, split;
    chunk mine;
    const int *tiles_done; /* x is ready once this reaches `tiles_awaited` */
    int tiles_awaited;
    bool small_ring;
};

template <class Config, matrix_layout LAYOUT, int N, class Memory>
__device__ void multiply_chunk(const task &work, Memory &shared) {
    constexpr int X_BYTES = N * TILE_COLS * 2, STAGE_BYTES = X_BYTES + Config::STEP_BYTES;
    constexpr int MOST = stages_in(Config::SHARED_BYTES, STAGE_BYTES),
                  FEWER = stages_in(Config::SMALL_BYTES, STAGE_BYTES);
    const int stages = work.small_ring ? FEWER : MOST;
    static_assert(STAGE_BYTES % ATOM_BYTES == 0);
    const gemm_job &job = work.job;
    const chunk mine = work.mine;
    const int thread = threadIdx.x, bytes = step_bytes(job.w), skipped = job.w.steps * work.split / job.splits;
    const int steps = job.w.steps * (work.split + 1) / job.splits - skipped;
    const char *ring_memory = reinterpret_cast<const char *>(&shared + 1);
    const uint32_t ring = shared_address(ring_memory);

    const char *weights = first_step(job.w, mine.expert, work.tile) + size_t(skipped) * bytes;
    const auto fetch_weights = [&](int stage) {
        const uint32_t to = ring + stage * STAGE_BYTES + X_BYTES;
#pragma unroll
        for (int at = 0; at < Config::STEP_BYTES; at += THREADS * 16)
            if (at < TILE_STRIPS * frag_bytes(Config::BITS) || at + thread * 16 < bytes)
                copy_async(to + at + thread * 16, weights + at + thread * 16);
        weights += bytes;
    };

    /* Eight threads copy a row. Rows past the chunk's end stay as they are: they only reach sums that are dropped. */
    uint32_t x_offsets[N / 16];
#pragma unroll
    for (int i = 0; i < N / 16; i++) {
        const int row = 16 * i + thread / 8;
        x_offsets[i] = row < mine.rows ? source_row(job, mine.target(job, row)) - job.x : 0;
    }
    const device_bf16 *x = job.x + skipped * TILE_COLS + thread % 8 * 8;
    const uint32_t x_to = ring + swizzled(TILE_COLS, thread / 8, thread % 8);
    int cols_left = job.w.cols - skipped * TILE_COLS - thread % 8 * 8;
    const auto fetch_x = [&](int stage) {
#pragma unroll
        for (int i = 0; i < N / 16; i++)
            if (16 * i + thread / 8 < mine.rows)
                copy_async(x_to + stage * STAGE_BYTES + i * 2 * ATOM_BYTES, x + x_offsets[i], cols_left > 0);
        x += TILE_COLS;
        cols_left -= TILE_COLS;
    };

    if (work.tiles_awaited) {
        if (thread == 0) await_count(work.tiles_done, work.tiles_awaited);
        __syncthreads();
    }
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; stage++) {
        if (stage < steps) fetch_weights(stage), fetch_x(stage);
        commit_copies();
    }
#pragma unroll
    for (int row = thread; row < thread + N && row < mine.rows; row += THREADS) {
        const int target = mine.target(job, row);
        shared.rows[row] = {target, job.from_pairs ? job.route.weights[target]
                                    : job.x_scales ? job.x_scales[target]
                                                   : 1};
    }

    sum_type<LAYOUT> sums[2][N / 2] = {};
    const auto main_loop = [&](auto layout) {
        using own_share = strip_share<decltype(layout)::value>;
        const typename own_share::offsets own(job.w.groups, X_BYTES + thread / WARP * job.w.strip_bytes);
#pragma unroll 1
        for (int step = 0, now = 0, before = stages - 1; step < steps; step++) {
            work.small_ring ? await_copies<FEWER - 2>() : await_copies<MOST - 2>();
            __syncthreads();
            if (step + stages - 1 < steps) {
                fetch_weights(before);
                fetch_x(before);
            }
            commit_copies();
            own_share share;
            share.load(ring_memory + now * STAGE_BYTES, own);
            multiply_step<N>(sums, share, ring + now * STAGE_BYTES);
            before = now;
            if (++now == stages) now = 0;
        }
    };
    if constexpr (Config::NARROW)
        with_own_layout<LAYOUT>(job.w.layout, main_loop);
    else
        main_loop(layout_constant<LAYOUT>());

    const int slot = work.tile * TILE_ROWS + thread / 4 * 4;
    const result_writer writer(job, mine.expert, slot, work.split);
    float4 scales = {};
    if constexpr (LAYOUT == LAYOUT_TILES_INT8) scales = *reinterpret_cast<const float4 *>(job.w.row_scales + slot);
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const int row = i / 2 * 8 + thread % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        if (row >= mine.rows) continue;
        const auto [target, weight] = shared.rows[row];
        const float4 y = {float(sums[0][at]), float(sums[0][at + 2]), float(sums[1][at]), float(sums[1][at + 2])};
        if constexpr (LAYOUT == LAYOUT_TILES_INT8)
            writer.write(
                target, 1,
                {y.x * scales.x * weight, y.y * scales.y * weight, y.z * scales.z * weight, y.w * scales.w * weight});
        else
            writer.write(target, weight, true_sums<LAYOUT>(y));
    }
}

/* Runs the main loop with the smallest width N that holds the chunk. */
template <class Config, matrix_layout LAYOUT, int N, class Memory>
__device__ void multiply_narrowest(const task &work, Memory &shared) {
    constexpr int NARROWER = N - Config::WIDTH_STEP;
    if constexpr (NARROWER > 0)
        if (work.mine.rows <= NARROWER) return multiply_narrowest<Config, LAYOUT, NARROWER>(work, shared);
    multiply_chunk<Config, LAYOUT, N>(work, shared);
}

template <matrix_layout LAYOUT, int CAPACITY, bool NARROW>
__global__ void __launch_bounds__(THREADS, config<LAYOUT, CAPACITY, NARROW>::BLOCKS)
    tiled_gemm(const __grid_constant__ gemm_chain chain, int first_pieces, bool small_ring) {
    using Config = config<LAYOUT, CAPACITY, NARROW>;
    extern __shared__ __align__(ATOM_BYTES) char memory[];
    auto &shared = *reinterpret_cast<shared_storage<CAPACITY> *>(memory);
    await_inputs();
    if (threadIdx.x == 0) shared.piece = chain.queue ? atomicAdd(&chain.queue->next, 1) : blockIdx.x;
    __syncthreads();
    const bool second = shared.piece >= first_pieces;
    const gemm_job &job = chain.jobs[second];
    const int piece = shared.piece - second * first_pieces, index = piece / (job.w.tiles * job.splits);
    const chunk mine = find_chunk<CAPACITY>(job, index);
    if (mine.rows == 0) return;
    int *done = chain.queue ? &chain.queue->done[index] : nullptr;
    const task work = {job,
                       piece % job.w.tiles,
                       piece / job.w.tiles % job.splits,
                       mine,
                       done,
                       second ? chain.jobs[0].w.tiles : 0,
                       small_ring};
    multiply_narrowest<Config, LAYOUT, CAPACITY>(work, shared);
    if (!done || second) return;
    __syncthreads();
    if (threadIdx.x == 0) add_to_count(done);
}

template <matrix_layout LAYOUT, int CAPACITY, bool NARROW>
void launch_chunks(cuda_queue *q, const gemm_chain &chain) {
    const auto pieces = [&](const gemm_job &job) {
        return most_chunks(chain.jobs[0], CAPACITY) * job.w.tiles * job.splits;
    };
    using Config = config<LAYOUT, CAPACITY, NARROW>;
    const bool small_ring = Config::BLOCKS * Config::SHARED_BYTES > q->shared_bytes;
    launch(q, tiled_gemm<LAYOUT, CAPACITY, NARROW>, pieces(chain.jobs[0]) + pieces(chain.jobs[1]), THREADS,
           sizeof(shared_storage<CAPACITY>) + (small_ring ? Config::SMALL_BYTES : Config::SHARED_BYTES), chain,
           pieces(chain.jobs[0]), small_ring);
}

template <matrix_layout LAYOUT, bool NARROW = false>
void launch_layout(cuda_queue *q, const gemm_chain &chain) {
    const gemm_job &job = chain.jobs[0];
    const bool wide = job.route.counts ? job.rows * job.route.per_row > 48 * job.route.experts
                                       : job.w.tiles * ceil_div(job.rows, 128) >= 2 * q->sm_count;
    (wide ? launch_chunks<LAYOUT, 128, NARROW> : launch_chunks<LAYOUT, 64, NARROW>)(q, chain);
}

void launch_chain(cuda_queue *q, const gemm_chain &chain) {
    if (chain.jobs[0].w.layout == LAYOUT_TILES_INT8) return launch_layout<LAYOUT_TILES_INT8>(q, chain);
    with_chain_kernel(chain, [&](auto layout, auto narrow) {
        launch_layout<decltype(layout)::value, decltype(narrow)::value>(q, chain);
    });
}

} // namespace

void launch_tiled_gemm(cuda_queue *q, const gemm_job *job) { launch_chain(q, {{*job}}); }

void launch_tiled_mlp(cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, work_queue *queue) {
    launch_chain(q, {{*gate_up, *down}, queue});
}
