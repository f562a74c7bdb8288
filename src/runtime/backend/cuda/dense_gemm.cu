/* Dense GEMM on Hopper: y = x w^T for one quantized matrix and many rows.
 *
 * Tiling:   thread blocks are persistent, and take pieces of work: 128 rows of w, N rows of x, and all the columns or a
 *           split of them. Two producer warps fill a ring buffer, with weights and with x. Eight warps each dequantize
 *           16 rows of w in registers. In a cluster of two, each thread block multicasts half of x.
 * Budget:   memory up to about 128 rows of 8-bit weights, and then arithmetic. The L2 cache is close to the limit too:
 *           at N = 128 a thread block reads 33 bytes a cycle from it, and would read 49 without its partner.
 * Numerics: the same bits as grouped_gemm.cu. Split-K writes partial sums in bfloat16 for the next kernel to add:
 *           adding them here costs 5 us, in waits for memory. INT8 sums are exact until they are scaled. */
#include "runtime/backend/cuda/dense_gemm.cuh"

namespace {

constexpr int MULTIPLIERS = 8;
/* All of w passes by one band of x's rows, and then by the next. A larger band does not stay in the L2 cache, so every
 * wave of pieces reads it from memory again, which takes power from the tensor cores. */
constexpr int BAND_BYTES = 16 << 20;

/* At width 256 the consumers need the producers' registers, and setmaxnreg moves those only between warpgroups. */
__host__ __device__ constexpr bool trades_registers(int width) { return width == 256; }
__host__ __device__ constexpr int block_threads(int width) {
    return (MULTIPLIERS + (trades_registers(width) ? 4 : 2)) * WARP;
}

template <matrix_layout LAYOUT, int N>
struct ring {
    static constexpr int X_BYTES = N * TILE_COLS * 2, STAGE_BYTES = X_BYTES + most_step_bytes(LAYOUT);
    static constexpr int STAGES = 208 * 1024 / STAGE_BYTES;

    char stages[STAGES][STAGE_BYTES];
    barrier filled[STAGES], drained[STAGES];
};

struct dense_job {
    CUtensorMap x; /* in boxes of N / PAIR rows and one step */
    gemm_job gemm;
    int chunks, splits, pieces;
    int band_chunks, band_pieces; /* of every band but the last */
};

/* Pieces that share weights are adjacent, so that a band reads them from memory once. With an odd number of tiles,
 * the last cluster has a spare thread block, which multicasts its half of x and stores nothing. */
struct piece {
    int tile, chunk, split, first_step, end_step;

    __device__ piece(const dense_job &job, int index) {
        const int first_chunk = index / job.band_pieces * job.band_chunks, pair = index % job.band_pieces / PAIR;
        const int chunks = min(job.band_chunks, job.chunks - first_chunk);
        split = pair % job.splits;
        chunk = first_chunk + pair / job.splits % chunks;
        tile = pair / job.splits / chunks * PAIR + index % PAIR;
        first_step = job.gemm.w.steps * split / job.splits;
        end_step = job.gemm.w.steps * (split + 1) / job.splits;
    }
};

/* Calls fetch(piece, step, stage) for each of the thread block's steps, once the cluster has drained that stage. */
template <bool AWAITS_INPUTS, class Ring, class Fetch>
__device__ void feed(const dense_job &job, Ring &r, Fetch fetch) {
    ring_cursor at;
    for (int index = blockIdx.x; index < job.pieces; index += gridDim.x) {
        const piece mine(job, index);
        if (AWAITS_INPUTS && index == blockIdx.x) await_inputs();
        for (int step = mine.first_step; step < mine.end_step; step++, at.advance(r.STAGES)) {
            if (at.lap) r.drained[at.stage].template await<true>(at.lap - 1);
            fetch(mine, step, at.stage);
        }
    }
    /* The thread block must outlive the other's last arrivals at its barriers. */
    for (int i = 0; i < r.STAGES; i++, at.advance(r.STAGES)) r.drained[at.stage].template await<true>(at.lap - 1);
}

/* The weights start to arrive while the previous kernel is still running. */
template <matrix_layout LAYOUT, int N>
__device__ void feed_weights(const dense_job &job, ring<LAYOUT, N> &r) {
    const device_matrix &w = job.gemm.w;
    const weight_stream stream;
    const int bytes = step_bytes(w);
    feed<false>(job, r, [&](const piece &mine, int step, int stage) {
        r.filled[stage].expect(r.X_BYTES + bytes);
        stream.copy(shared_address(r.stages[stage]) + r.X_BYTES,
                    first_step(w, 0, min(mine.tile, w.tiles - 1)) + step * bytes, bytes, r.filled[stage]);
    });
}

/* Each TMA copy is multicast to both thread blocks of the cluster. */
template <matrix_layout LAYOUT, int N>
__device__ void feed_x(const dense_job &job, ring<LAYOUT, N> &r) {
    const int own_row = blockIdx.x % PAIR * (N / PAIR);
    feed<true>(job, r, [&](const piece &mine, int step, int stage) {
        multicast_box(shared_address(r.stages[stage]) + own_row * TILE_COLS * 2, job.x, step, mine.chunk * N + own_row,
                      r.filled[stage]);
    });
}

template <matrix_layout LAYOUT, int N, class Ring>
__device__ __forceinline__ void multiply_steps(Ring &r, const typename strip_share<LAYOUT, 1>::offsets own, int steps,
                                               ring_cursor &at, sum_type<LAYOUT> (&sums)[N / 2]) {
    const int lane = threadIdx.x % WARP;
    int last_stage = -1;
    pin(sums);
#pragma unroll 1
    for (; steps > 0; steps--, last_stage = at.stage, at.advance(r.STAGES)) {
        r.filled[at.stage].template await<true>(at.lap);
        strip_share<LAYOUT, 1> share;
        if constexpr (LAYOUT != LAYOUT_TILES_INT8) share.load(r.stages[at.stage], own);
        uint32_t a[4][4];
#pragma unroll
        for (int k = 0; k < 4; k++) {                  /* two wgmmas run while the next is unpacked */
            if constexpr (LAYOUT == LAYOUT_TILES_INT8) /* a[k] was in use until the last wait */
                share.load_plane(r.stages[at.stage], own, k);
            else
                share.pin();
            share.operand(0, k, a[k]);
            wgmma_begin();
            wgmma<N>(sums, a[k], describe_operand(shared_address(r.stages[at.stage]), TILE_COLS) + 2 * k);
            wgmma_commit();
            wgmma_await<2>();
            if (k == 1 && last_stage >= 0 && lane < PAIR) r.drained[last_stage].arrive_in_block(lane);
        }
    }
    wgmma_await<0>();
    pin(sums);
    if (lane < PAIR) r.drained[last_stage].arrive_in_block(lane);
}

template <matrix_layout LAYOUT, int N>
__device__ void multiply(const dense_job &job, ring<LAYOUT, N> &r) {
    const device_matrix &w = job.gemm.w;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    /* A warp takes half of the lanes of each fragment, which makes 16 adjacent outputs: a whole sector of y. */
    const int frag = lane / 16, strip_lane = warp % 2 * 16 + lane % 16;
    ring_cursor at;
    for (int index = blockIdx.x; index < job.pieces; index += gridDim.x) {
        const piece mine(job, index);
        sum_type<LAYOUT> sums[N / 2] = {};
        float x_scales[N / WARP] = {}; /* of the chunk's rows, dealt out among the lanes */
#pragma unroll
        for (int i = 0; LAYOUT == LAYOUT_TILES_INT8 && i < N / WARP; i++)
            x_scales[i] = job.gemm.x_scales[mine.chunk * N + i * WARP + lane];
        with_own_layout<LAYOUT>(w.layout, [&](auto layout) {
            multiply_steps<decltype(layout)::value, N>(
                r, {w.groups, r.X_BYTES + warp / 2 * w.strip_bytes, strip_lane, frag}, mine.end_step - mine.first_step,
                at, sums);
        });
        store_results<LAYOUT, N>(job.gemm, mine.tile * TILE_ROWS + warp / 2 * 32 + strip_lane / 4 * 4 + 2 * frag,
                                 mine.chunk * N + lane % 4 * 2, mine.split, sums, x_scales);
    }
}

template <matrix_layout LAYOUT, int N>
__global__ void __launch_bounds__(block_threads(N), 1) dense_gemm(const __grid_constant__ dense_job job) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(ATOM_BYTES) char shared[];
        auto &r = *reinterpret_cast<ring<LAYOUT, N> *>(shared);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        if (threadIdx.x < r.STAGES) {
            r.filled[threadIdx.x].init(1);
            r.drained[threadIdx.x].init(PAIR * MULTIPLIERS);
            fence_for_async<true>();
        }
        if (threadIdx.x == WARP) asm volatile("prefetch.tensormap [%0];" ::"l"(&job.x));
        meet_cluster();
        if (warp < MULTIPLIERS) {
            if constexpr (trades_registers(N)) claim_registers<224>();
            await_inputs();
            multiply(job, r);
        } else {
            if constexpr (trades_registers(N)) yield_registers<56>();
            if (warp == MULTIPLIERS && elect_one()) feed_weights(job, r);
            if (warp == MULTIPLIERS + 1 && elect_one()) feed_x(job, r);
        }
    }
}

struct plan {
    int width, splits;
};

/* Picks the width with the fewest estimated cycles, and unless `keep_splits` the split-K too. That stays within
 * one wave, or two for a canvas, where 72 tiles would otherwise leave 60 of 132 SMs idle. Choosing by timing would
 * change the rounding from run to run. */
plan choose_plan(const cuda_queue *q, const gemm_job &job, bool keep_splits) {
    constexpr int PIECE_CYCLES = 1500, SPLIT_CYCLES = 2500;
    const int sm_count = q->sm_count / PAIR * PAIR;
    plan best = {};
    int64_t least = INT64_MAX;
    for (int width = 64; width <= DENSE_ROWS_MAX; width *= 2) {
        const int whole = paired(job.w.tiles) * ceil_div(job.rows, width), step_cycles = max(4 * width + 100, 450);
        const int waves = width == DENSE_ROWS_MAX && job.rows <= width ? 2 : 1;
        const int most_splits =
            keep_splits ? job.splits : max(1, min(min(waves * sm_count / whole, SPLITS_MAX), job.w.steps));
        for (int splits = keep_splits ? job.splits : 1; splits <= most_splits; splits++) {
            const int64_t cycles = int64_t(ceil_div(whole * splits, sm_count)) *
                                       (ceil_div(job.w.steps, splits) * step_cycles + PIECE_CYCLES) +
                                   splits * SPLIT_CYCLES;
            if (cycles < least) least = cycles, best = {width, splits};
        }
    }
    return best;
}

template <matrix_layout LAYOUT, int N>
void launch_width(cuda_queue *q, const dense_job &job, int blocks) {
    launch_clusters(q, PAIR, dense_gemm<LAYOUT, N>, blocks, block_threads(N), sizeof(ring<LAYOUT, N>), job);
}

} // namespace

int dense_gemm_splits(const cuda_queue *q, const gemm_job *gemm) { return choose_plan(q, *gemm, false).splits; }

void launch_dense_gemm(cuda_queue *q, const gemm_job *gemm) {
    const int width = choose_plan(q, *gemm, true).width;
    dense_job job = {{}, *gemm, ceil_div(gemm->rows, width), gemm->splits};
    job.pieces = paired(gemm->w.tiles) * job.chunks * job.splits;
    job.band_chunks = ceil_div(job.chunks, ceil_div(gemm->rows, BAND_BYTES / (2 * gemm->w.cols)));
    job.band_pieces = paired(gemm->w.tiles) * job.band_chunks * job.splits;
    map_rows(q, *gemm, width / PAIR, &job.x);
    const auto launch_layout = [&](auto layout) {
        constexpr matrix_layout LAYOUT = decltype(layout)::value;
        if constexpr (LAYOUT != LAYOUT_TILES_16)
            (width == 64    ? launch_width<LAYOUT, 64>
             : width == 128 ? launch_width<LAYOUT, 128>
                            : launch_width<LAYOUT, 256>)(q, job, min(job.pieces, q->sm_count / PAIR * PAIR));
    };
    if (gemm->w.layout == LAYOUT_TILES_INT8) return launch_layout(layout_constant<LAYOUT_TILES_INT8>());
    with_kernel_layout(gemm->w.layout, launch_layout);
}
