/* y = x w^T for tiled weights: every expert of a layer in one launch, or a dense matrix that runs beside them
 * or without Hopper.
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
    static constexpr int STEP_BYTES = most_step_bytes(LAYOUT);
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

__device__ void await_count(const int *counter, int wanted) {
    for (int seen = 0; threadIdx.x == 0 && seen < wanted;)
        asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    __syncthreads();
}

__device__ void add_to_count(int *counter) {
    __syncthreads();
    if (threadIdx.x == 0) asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

constexpr int STAGES_MAX = 8;

template <class Config, int CAPACITY>
struct block_memory {
    char ring[Config::SHARED_BYTES];
    barrier filled[STAGES_MAX]; /* Hopper's, for the weights */
    struct {
        int target;
        float weight;
    } rows[CAPACITY];
};

/* What a block has to do. */
struct task {
    const product_job &job;
    int tile;
    chunk mine;
    const int *tiles_done; /* x is ready once this reaches `tiles_awaited` */
    int tiles_awaited;
};

template <class Config, matrix_layout LAYOUT, int N, bool HOPPER, class Memory>
__device__ void multiply_chunk(const task &work, Memory &shared) {
    constexpr int X_BYTES = N * TILE_COLS * 2, STAGE_BYTES = X_BYTES + Config::STEP_BYTES;
    constexpr int ROOM = Config::SHARED_BYTES / STAGE_BYTES, STAGES = ROOM < STAGES_MAX ? ROOM : STAGES_MAX;
    static_assert(STAGE_BYTES % ATOM_BYTES == 0);
    const product_job &job = work.job;
    const chunk mine = work.mine;
    const int thread = threadIdx.x, steps = job.w.steps, bytes = step_bytes(job.w);
    const uint32_t ring = shared_address(shared.ring);

    const char *weights = first_step(job.w, mine.expert, work.tile);
    const auto fetch_weights = [&](int stage) {
        const uint32_t to = ring + stage * STAGE_BYTES + X_BYTES;
        if constexpr (HOPPER) {
            if (thread == 0) {
                shared.filled[stage].expect(bytes);
                stream_bulk(to, weights, bytes, shared.filled[stage]);
            }
        } else {
#pragma unroll
            for (int at = 0; at < Config::STEP_BYTES; at += THREADS * 16)
                if (at < TILE_STRIPS * 2 * block_bytes(Config::BITS) || at + thread * 16 < bytes)
                    copy_async(to + at + thread * 16, weights + at + thread * 16);
        }
        weights += bytes;
    };

    /* Eight threads copy a row. Rows past the chunk's end stay as they are: they only reach sums that are dropped. */
    uint32_t x_offsets[N / 16];
#pragma unroll
    for (int i = 0; i < N / 16; i++) {
        const int row = 16 * i + thread / 8;
        x_offsets[i] = row < mine.rows ? source_row(job, mine.target(job, row)) - job.x : 0;
    }
    const device_bf16 *x = job.x + thread % 8 * 8;
    const uint32_t x_to = ring + swizzled(TILE_COLS, thread / 8, thread % 8);
    int cols_left = job.w.cols - thread % 8 * 8;
    const auto fetch_x = [&](int stage) {
#pragma unroll
        for (int i = 0; i < N / 16; i++)
            if (16 * i + thread / 8 < mine.rows)
                copy_async(x_to + stage * STAGE_BYTES + i * 2 * ATOM_BYTES, x + x_offsets[i], cols_left > 0);
        x += TILE_COLS;
        cols_left -= TILE_COLS;
    };

    /* Bulk copies keep their own count, so they need not wait for x. */
#pragma unroll 1
    for (int stage = 0; HOPPER && stage < min(STAGES - 1, steps); stage++) fetch_weights(stage);
    if (work.tiles_awaited) await_count(work.tiles_done, work.tiles_awaited);
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
        if (stage < steps && !HOPPER) fetch_weights(stage);
        if (stage < steps) fetch_x(stage);
        commit_copies();
    }
#pragma unroll
    for (int row = thread; row < thread + N && row < mine.rows; row += THREADS) {
        const int target = mine.target(job, row);
        shared.rows[row] = {target, job.from_pairs ? job.route.weights[target] : 1};
    }

    float sums[2][N / 2] = {};
    const typename strip_share<LAYOUT>::offsets own(job.w.groups, X_BYTES + thread / WARP * job.w.strip_bytes);
#pragma unroll 1
    for (int step = 0, lap = 0, now = 0, before = STAGES - 1; step < steps; step++) {
        await_copies<STAGES - 2>();
        fence_for_async<HOPPER>();
        __syncthreads();
        if (step + STAGES - 1 < steps) {
            fetch_weights(before);
            fetch_x(before);
        }
        commit_copies();
        if constexpr (HOPPER) shared.filled[now].template await<true>(lap);
        strip_share<LAYOUT> share;
        share.load(shared.ring + now * STAGE_BYTES, own);
        multiply_step<N, HOPPER>(sums, share, ring + now * STAGE_BYTES);
        before = now;
        if (++now == STAGES) now = 0, lap++;
    }

    const result_writer writer(job, work.tile * TILE_ROWS + thread / 4 * 4);
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const int row = i / 2 * 8 + thread % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        if (row < mine.rows)
            writer.write(shared.rows[row].target, shared.rows[row].weight,
                         true_sums<LAYOUT>({sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]}));
    }
}

/* With the narrowest loop that holds the chunk. */
template <class Config, matrix_layout LAYOUT, int N, bool HOPPER, class Memory>
__device__ void multiply_narrowest(const task &work, Memory &shared) {
    constexpr int NARROWER = N - Config::WIDTH_STEP;
    if constexpr (NARROWER > 0)
        if (work.mine.rows <= NARROWER) return multiply_narrowest<Config, LAYOUT, NARROWER, HOPPER>(work, shared);
    multiply_chunk<Config, LAYOUT, N, HOPPER>(work, shared);
}

/* One product, or two of which the second reads the first. The second's blocks come later in the grid, and each waits
 * only for its own chunk, so they fill the processors as the first product drains. Blocks start in order, so whatever
 * a block waits for is already running. */
struct product_chain {
    product_job jobs[2];
    int length, first_blocks;
};

template <matrix_layout LAYOUT, int CAPACITY, bool HOPPER>
__global__ void __launch_bounds__(THREADS, config<LAYOUT, CAPACITY, HOPPER>::BLOCKS)
    tiled_product(const __grid_constant__ product_chain chain) {
    if constexpr (HAS_HOPPER || !HOPPER) {
        using Config = config<LAYOUT, CAPACITY, HOPPER>;
        extern __shared__ __align__(ATOM_BYTES) char memory[];
        auto &shared = *reinterpret_cast<block_memory<Config, CAPACITY> *>(memory);
        const bool second = blockIdx.x >= chain.first_blocks;
        const product_job &job = chain.jobs[second];
        const int block = blockIdx.x - second * chain.first_blocks, tile = block % job.w.tiles,
                  index = block / job.w.tiles;
        if (HOPPER && threadIdx.x == 0) {
            for (barrier &filled : shared.filled) filled.init(1);
            fence_for_async<HOPPER>();
        }
        await_inputs();
        const chunk mine = find_chunk<CAPACITY>(job, index);
        if (mine.rows == 0) return;
        const task work = {job, tile, mine, job.route.tiles_done + index, second ? chain.jobs[0].w.tiles : 0};
        multiply_narrowest<Config, LAYOUT, CAPACITY, HOPPER>(work, shared);
        if (chain.length == 2 && !second) add_to_count(&job.route.tiles_done[index]);
    }
}

template <matrix_layout LAYOUT, int CAPACITY, bool HOPPER>
void launch_chunks(cuda_queue *q, product_chain chain) {
    const int chunks = most_chunks(chain.jobs[0], CAPACITY);

    chain.first_blocks = chunks * chain.jobs[0].w.tiles;
    launch(q, tiled_product<LAYOUT, CAPACITY, HOPPER>, chain.first_blocks + chunks * chain.jobs[1].w.tiles, THREADS,
           sizeof(block_memory<config<LAYOUT, CAPACITY, HOPPER>, CAPACITY>), chain);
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
