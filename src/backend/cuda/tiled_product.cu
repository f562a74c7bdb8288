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

template <int BITS, int CAPACITY, bool HOPPER>
struct config {
    static constexpr int STEP_BYTES = TILE_BLOCKS * (BITS / 4 * PLANE_BYTES + (BITS < 16 ? 2 * GROUP_BYTES : 0));
    static constexpr int BLOCKS = CAPACITY > 64 || BITS == 16 ? 2 : BITS == 8 ? 3 : 4; /* on a processor */
    static constexpr int SHARED_BYTES = BLOCKS == 2 ? (HOPPER ? 110 : 97) * 1024 : BLOCKS == 3 ? 73 * 1024 : 54 * 1024;
};

template <int N, bool HOPPER, int BITS>
__device__ void multiply_step(float (&sums)[2][N / 2], const block_share<BITS> (&shares)[2], uint32_t x_tile) {
    if constexpr (HOPPER) {
        uint32_t a[2][4][4];
#pragma unroll
        for (int block = 0; block < 2; block++) { /* the second block is unpacked while the first is multiplied */
#pragma unroll
            for (int k = 0; k < 4; k++) shares[block].operand(k, a[block][k]);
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
            shares[0].operand(k, a[0]);
            shares[1].operand(k, a[1]);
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

struct chunk_row {
    int target;
    float weight;
};

template <class Config, int BITS, int N, bool HOPPER>
__device__ void multiply_chunk(const product_job &job, chunk mine, chunk_row *rows, char *ring) {
    constexpr int X_BYTES = N * TILE_COLS * 2, ROOM = Config::SHARED_BYTES / (Config::STEP_BYTES + X_BYTES);
    constexpr int STAGES = ROOM < 8 ? ROOM : 8;
    const int thread = threadIdx.x, steps = job.w.steps, step_bytes = TILE_BLOCKS * job.w.block_bytes;
    const uint32_t x_ring = shared_address(ring), w_ring = x_ring + STAGES * X_BYTES;
    const char *weights =
        job.w.data + (size_t(mine.expert) * job.w.tiles + blockIdx.x) * steps * step_bytes + thread * 16;

    /* Eight threads copy a row. Rows past the chunk's end stay as they are: they only reach sums that are dropped. */
    uint32_t x_offsets[N / 16];
#pragma unroll
    for (int i = 0; i < N / 16; i++) {
        const int row = 16 * i + thread / 8;
        x_offsets[i] = row < mine.rows ? source_row(job, mine.target(job, row)) - job.x + thread % 8 * 8 : 0;
    }
    const auto fetch = [&](int step, int stage) {
        if (step < steps) {
#pragma unroll
            for (int at = 0; at < Config::STEP_BYTES; at += THREADS * 16)
                if (at + THREADS * 16 <= TILE_BLOCKS * BITS / 4 * PLANE_BYTES || at + thread * 16 < step_bytes)
                    copy_async(w_ring + stage * Config::STEP_BYTES + at + thread * 16,
                               weights + size_t(step) * step_bytes + at);
            const bool inside = step * TILE_COLS + thread % 8 * 8 < job.w.cols;
            const device_bf16 *x = job.x + (inside ? step * TILE_COLS : -(thread % 8 * 8));
            const uint32_t to = x_ring + stage * X_BYTES + swizzled(TILE_COLS, thread / 8, thread % 8);
#pragma unroll
            for (int i = 0; i < N / 16; i++)
                if (16 * i + thread / 8 < mine.rows) copy_async(to + i * 2 * ATOM_BYTES, x + x_offsets[i], inside);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) fetch(step, step);
    for (int row = thread; row < mine.rows; row += THREADS) {
        const int target = mine.target(job, row);
        rows[row] = {target, job.from_pairs ? job.route.weights[target] : 1};
    }

    float sums[2][N / 2] = {};
    const char *own_blocks = ring + STAGES * X_BYTES + thread / WARP * 2 * job.w.block_bytes;
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; step++, stage = stage + 1 == STAGES ? 0 : stage + 1) {
        await_copies<STAGES - 2>();
        __syncthreads();
        block_share<BITS> shares[2];
        shares[0].load(own_blocks + stage * Config::STEP_BYTES, job.w.groups);
        shares[1].load(own_blocks + stage * Config::STEP_BYTES + job.w.block_bytes, job.w.groups);
        fetch(step + STAGES - 1, stage ? stage - 1 : STAGES - 1);
        multiply_step<N, HOPPER>(sums, shares, x_ring + stage * X_BYTES);
    }

    const result_writer writer(job, blockIdx.x * TILE_ROWS + thread / 4 * 4);
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const int row = i / 2 * 8 + thread % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        if (row < mine.rows)
            writer.write(rows[row].target, rows[row].weight,
                         {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]});
    }
}

template <int BITS, int CAPACITY, bool HOPPER>
__global__ void __launch_bounds__(THREADS, config<BITS, CAPACITY, HOPPER>::BLOCKS)
    tiled_product(const __grid_constant__ product_job job) {
    if constexpr (HAS_HOPPER || !HOPPER) {
        using Config = config<BITS, CAPACITY, HOPPER>;
        extern __shared__ __align__(ATOM_BYTES) char ring[];
        chunk_row *rows = reinterpret_cast<chunk_row *>(ring + Config::SHARED_BYTES);
        await_inputs();
        const chunk mine = find_chunk<CAPACITY>(job, blockIdx.y);
        constexpr int QUARTER = CAPACITY / 4;
        if (mine.rows > 3 * QUARTER)
            multiply_chunk<Config, BITS, CAPACITY, HOPPER>(job, mine, rows, ring);
        else if (mine.rows > 2 * QUARTER)
            multiply_chunk<Config, BITS, 3 * QUARTER, HOPPER>(job, mine, rows, ring);
        else if (mine.rows > QUARTER)
            multiply_chunk<Config, BITS, 2 * QUARTER, HOPPER>(job, mine, rows, ring);
        else if (mine.rows > 0)
            multiply_chunk<Config, BITS, QUARTER, HOPPER>(job, mine, rows, ring);
    }
}

template <int BITS, int CAPACITY, bool HOPPER>
void launch_chunks(cuda_queue *q, const product_job &job) {
    const int shared_bytes = config<BITS, CAPACITY, HOPPER>::SHARED_BYTES + CAPACITY * sizeof(chunk_row);
    launch(q, tiled_product<BITS, CAPACITY, HOPPER>, dim3(job.w.tiles, most_chunks(job, CAPACITY)), THREADS,
           shared_bytes, job);
}

template <int BITS, bool HOPPER>
void launch_bits(cuda_queue *q, const product_job &job) {
    const bool wide = job.route.counts ? job.rows * job.route.per_row > 48 * job.route.experts
                                       : job.w.tiles * ceil_div(job.rows, 128) >= 2 * q->processors;
    (wide ? launch_chunks<BITS, 128, HOPPER> : launch_chunks<BITS, 64, HOPPER>)(q, job);
}

template <bool HOPPER>
void launch_layout(cuda_queue *q, const product_job &job) {
    const int bits = layout_bits(job.w.layout);
    (bits == 4 ? launch_bits<4, HOPPER> : bits == 8 ? launch_bits<8, HOPPER> : launch_bits<16, HOPPER>)(q, job);
}

} // namespace

void launch_tiled_product(cuda_queue *q, const product_job *job) {
    (q->hopper ? launch_layout<true> : launch_layout<false>)(q, *job);
}
