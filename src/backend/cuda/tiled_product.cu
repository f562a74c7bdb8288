/* y = x w^T for tiled weights: every expert of a layer in one launch, or one dense matrix.
 *
 * Tiling:   a block of four warps takes 128 rows of w and a chunk of x's rows, and walks the columns 64 at a time
 *           through a ring of asynchronous copies. Weights are unpacked in registers and are the tall operand, so a
 *           chunk of 16 rows wastes no arithmetic. The loop is compiled for several widths of chunk, and narrower
 *           chunks get a deeper ring. Several blocks share a processor, and hide each other's waits.
 * Budget:   in a denoising step of the 26B, a layer's experts are 428 MB at 4 bits and get 16 rows each: memory is
 *           the limit, 141 us at 3.03 TB/s. From about 50 rows an expert, arithmetic is.
 * Numerics: each weight is rounded once to bfloat16; float32 sums in a fixed order, whatever chunk a row falls in. */
#include "backend/cuda/product.cuh"

namespace {

constexpr int THREADS = 4 * WARP;

template <matrix_layout LAYOUT, int CAPACITY, bool HOPPER>
struct config {
    static constexpr int BITS = LAYOUT_BITS(LAYOUT);
    static constexpr int STEP_BYTES = TILE_STRIPS * (2 * block_bytes(BITS) + (BITS < 16 ? 2 * GROUP_BYTES : 0));
    static constexpr int WIDTH_STEP = CAPACITY > 64 ? 32 : 16;
    static constexpr int BLOCKS = CAPACITY > 64 || BITS == 16 ? 2 : BITS == 8 ? 3 : 4; /* on a processor */
    static constexpr int SHARED_BYTES = BLOCKS == 2 ? (HOPPER ? 110 : 97) * 1024 : BLOCKS == 3 ? 73 * 1024 : 54 * 1024;
};

template <int N, bool HOPPER, matrix_layout LAYOUT>
__device__ void multiply_step(float (&sums)[2][N / 2], const strip_share<LAYOUT> &share, uint32_t x_tile) {
    if constexpr (HOPPER) {
        uint32_t a[2][4][4];
#pragma unroll
        for (int block = 0; block < 2; block++) { /* the second block is unpacked while the first is multiplied */
#pragma unroll
            for (int k = 0; k < 4; k++) share.operand(block, k, a[block][k]);
            pin(sums[block]);
            wgmma_begin();
#pragma unroll
            for (int k = 0; k < 4; k++) wgmma<N>(sums[block], a[block][k], describe_operand(x_tile, TILE_COLS) + 2 * k);
            wgmma_commit();
        }
        wgmma_await<0>();
        pin(sums[0]);
        pin(sums[1]);
    } else {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < 4; k++) {
            uint32_t a[2][4], b[4];
            share.operand(0, k, a[0]);
            share.operand(1, k, a[1]);
            const uint32_t corner = x_tile + swizzled(TILE_COLS, lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
#pragma unroll
            for (int n = 0; n < N / 16; n++) {
                load_matrices(b, corner + n * 2 * ATOM_BYTES);
#pragma unroll
                for (int block = 0; block < 2; block++) {
                    mma(&sums[block][8 * n], a[block], b[0], b[1]);
                    mma(&sums[block][8 * n + 4], a[block], b[2], b[3]);
                }
            }
        }
    }
}

__device__ const char *first_step(const product_job &job, int expert, int tile) {
    return job.w.data + (size_t(expert) * job.w.tiles + tile) * job.w.steps * TILE_STRIPS * job.w.strip_bytes;
}

struct chunk_row {
    int target;
    float weight;
};

template <class Config, matrix_layout LAYOUT, int N, bool HOPPER>
__device__ void multiply_chunk(const product_job &job, int tile, chunk mine, chunk_row *rows, char *ring) {
    constexpr int X_BYTES = N * TILE_COLS * 2, ROOM = Config::SHARED_BYTES / (Config::STEP_BYTES + X_BYTES);
    constexpr int STAGES = ROOM < 8 ? ROOM : 8;
    constexpr int STAGE_BYTES = X_BYTES + Config::STEP_BYTES;
    static_assert(STAGE_BYTES % ATOM_BYTES == 0);
    const int thread = threadIdx.x, steps = job.w.steps, step_bytes = TILE_STRIPS * job.w.strip_bytes;
    const uint32_t ring_address = shared_address(ring);
    const char *weights = first_step(job, mine.expert, tile) + thread * 16;

    /* Eight threads copy a row. Rows past the chunk's end stay as they are: they only reach sums that are dropped. */
    uint32_t x_offsets[N / 16];
#pragma unroll
    for (int i = 0; i < N / 16; i++) {
        const int row = 16 * i + thread / 8;
        x_offsets[i] = row < mine.rows ? source_row(job, mine.target(job, row)) - job.x : 0;
    }
    const device_bf16 *x = job.x + thread % 8 * 8;
    const uint32_t x_to = ring_address + swizzled(TILE_COLS, thread / 8, thread % 8),
                   weights_to = ring_address + X_BYTES + thread * 16;
    int cols_left = job.w.cols - thread % 8 * 8, steps_left = steps;
    const auto fetch_next = [&](int stage_offset) {
        if (steps_left-- > 0) {
#pragma unroll
            for (int at = 0; at < Config::STEP_BYTES; at += THREADS * 16)
                if (at < TILE_STRIPS * 2 * block_bytes(Config::BITS) || at + thread * 16 < step_bytes)
                    copy_async(weights_to + stage_offset + at, weights + at);
#pragma unroll
            for (int i = 0; i < N / 16; i++)
                if (16 * i + thread / 8 < mine.rows)
                    copy_async(x_to + stage_offset + i * 2 * ATOM_BYTES, x + x_offsets[i], cols_left > 0);
            weights += step_bytes;
            x += TILE_COLS;
            cols_left -= TILE_COLS;
        }
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) fetch_next(stage * STAGE_BYTES);
#pragma unroll
    for (int row = thread; row < thread + N && row < mine.rows; row += THREADS) {
        const int target = mine.target(job, row);
        rows[row] = {target, job.from_pairs ? job.route.weights[target] : 1};
    }

    float sums[2][N / 2] = {};
    const typename strip_share<LAYOUT>::offsets own(job.w.groups, X_BYTES + thread / WARP * job.w.strip_bytes);
#pragma unroll 1
    for (int step = 0, now = 0, before = (STAGES - 1) * STAGE_BYTES; step < steps; step++) {
        await_copies<STAGES - 2>();
        fence_for_async<HOPPER>();
        __syncthreads();
        strip_share<LAYOUT> share;
        share.load(ring + now, own);
        fetch_next(before);
        multiply_step<N, HOPPER>(sums, share, ring_address + now);
        before = now;
        now = now == (STAGES - 1) * STAGE_BYTES ? 0 : now + STAGE_BYTES;
    }

    const result_writer writer(job, tile * TILE_ROWS + thread / 4 * 4);
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const int row = i / 2 * 8 + thread % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        if (row < mine.rows)
            writer.write(rows[row].target, rows[row].weight,
                         true_sums<LAYOUT>({sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]}));
    }
}

/* With the narrowest loop that holds the chunk. */
template <class Config, matrix_layout LAYOUT, int N, bool HOPPER>
__device__ void multiply_narrowest(const product_job &job, int tile, chunk mine, chunk_row *rows, char *ring) {
    constexpr int NARROWER = N - Config::WIDTH_STEP;
    if constexpr (NARROWER > 0)
        if (mine.rows <= NARROWER)
            return multiply_narrowest<Config, LAYOUT, NARROWER, HOPPER>(job, tile, mine, rows, ring);
    multiply_chunk<Config, LAYOUT, N, HOPPER>(job, tile, mine, rows, ring);
}

/* One product, or two of which the second reads the first. The second's blocks come later in the grid, and each waits
 * only for its own chunk, so they fill the processors as the first product drains. Blocks start in order, so whatever
 * a block waits for is already running. */
struct product_chain {
    product_job jobs[2];
    int length, first_blocks;
};

__device__ void prefetch_weights(const product_job &job, int tile) {
    const int bytes = min(job.w.steps, 6) * TILE_STRIPS * job.w.strip_bytes;
    for (int at = threadIdx.x * 128; at < bytes; at += THREADS * 128) prefetch(first_step(job, 0, tile) + at);
}

__device__ void await_count(const int *counter, int wanted) {
    for (int seen = 0; threadIdx.x == 0 && seen < wanted;)
        asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    __syncthreads();
}

__device__ void add_to_count(int *counter) {
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

template <matrix_layout LAYOUT, int CAPACITY, bool HOPPER>
__global__ void __launch_bounds__(THREADS, config<LAYOUT, CAPACITY, HOPPER>::BLOCKS)
    tiled_product(const __grid_constant__ product_chain chain) {
    if constexpr (HAS_HOPPER || !HOPPER) {
        using Config = config<LAYOUT, CAPACITY, HOPPER>;
        extern __shared__ __align__(ATOM_BYTES) char ring[];
        chunk_row *rows = reinterpret_cast<chunk_row *>(ring + Config::SHARED_BYTES);
        const bool second = blockIdx.x >= chain.first_blocks;
        const product_job &job = chain.jobs[second];
        const int block = blockIdx.x - second * chain.first_blocks, tile = block % job.w.tiles,
                  index = block / job.w.tiles;
        if (!job.route.counts && index == 0) prefetch_weights(job, tile);
        await_inputs();
        const chunk mine = find_chunk<CAPACITY>(job, index);
        if (mine.rows == 0) return;
        if (second) await_count(&job.route.tiles_done[index], chain.jobs[0].w.tiles);

        multiply_narrowest<Config, LAYOUT, CAPACITY, HOPPER>(job, tile, mine, rows, ring);
        if (chain.length == 2 && !second) add_to_count(&job.route.tiles_done[index]);
    }
}

template <matrix_layout LAYOUT, int CAPACITY, bool HOPPER>
void launch_chunks(cuda_queue *q, product_chain chain) {
    const int chunks = most_chunks(chain.jobs[0], CAPACITY);

    chain.first_blocks = chunks * chain.jobs[0].w.tiles;
    launch(q, tiled_product<LAYOUT, CAPACITY, HOPPER>, chain.first_blocks + chunks * chain.jobs[1].w.tiles, THREADS,
           config<LAYOUT, CAPACITY, HOPPER>::SHARED_BYTES + CAPACITY * sizeof(chunk_row), chain);
}

template <matrix_layout LAYOUT, bool HOPPER>
void launch_layout(cuda_queue *q, const product_chain &chain) {
    const product_job &job = chain.jobs[0];
    const bool wide = job.route.counts ? job.rows * job.route.per_row > 48 * job.route.experts
                                       : job.w.tiles * ceil_div(job.rows, 128) >= 2 * q->processors;
    (wide ? launch_chunks < LAYOUT, HOPPER ? 160 : 128, HOPPER > : launch_chunks<LAYOUT, 64, HOPPER>)(q, chain);
}

void launch_chain(cuda_queue *q, const product_chain &chain) {
    with_layout(chain.jobs[0].w.layout, [&](auto layout) {
        constexpr matrix_layout LAYOUT = decltype(layout)::value;
        (q->hopper ? launch_layout<LAYOUT, true> : launch_layout<LAYOUT, false>)(q, chain);
    });
}

} // namespace

void launch_tiled_product(cuda_queue *q, const product_job *job) { launch_chain(q, {{*job}, 1}); }

void launch_tiled_experts(cuda_queue *q, const product_job *gate_up, const product_job *down) {
    if (gate_up->w.layout == down->w.layout) return launch_chain(q, {{*gate_up, *down}, 2});
    launch_tiled_product(q, gate_up);
    launch_tiled_product(q, down);
}
