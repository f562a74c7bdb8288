/* Skinny GEMM on Hopper: y = x w^T for one quantized matrix and up to 64 rows, as in a batch of decoding steps.
 *
 * Tiling:   a warpgroup dequantizes 64 rows of w in registers. A thread block has two or three warpgroups, whichever
 *           divides the matrix more evenly among the SMs. A stage of the ring buffer is two steps of columns. In a
 *           cluster of two, each thread block multicasts one of those steps of x.
 * Budget:   at 4 bits, memory for 32 rows and arithmetic for 64.
 * Numerics: the same bits as dense_gemm.cu. */
#include "runtime/backend/cuda/dense_gemm.cuh"
#include "runtime/backend/cuda/few_rows.h"

namespace {

constexpr int GROUP_ROWS = 64, GROUP_WARPS = 4, GROUPS_MAX = 3;
constexpr int DEPTH = PAIR;        /* steps in a stage */
constexpr int FEEDERS = DEPTH + 1; /* warps: a copy takes long to issue, so each step's weights have their own */
constexpr int RING_BYTES = 216 * 1024, STAGES_MAX = 16;
/* Stages that are fetched while the previous kernel is still running. More would make its own loads wait. */
constexpr int EARLY_STAGES = 4;

struct skinny_job {
    CUtensorMap x; /* in boxes of N rows and one step */
    gemm_job gemm;
    int groups, pieces;
    int stages, stage_bytes; /* a stage holds its steps of x, and then each warpgroup's steps of weights */
};

struct shared_storage {
    char ring[RING_BYTES];
    barrier filled[STAGES_MAX], drained[STAGES_MAX];
};

/* Bytes of a warpgroup's step of weights, which is half of a tile's. */
__host__ __device__ int group_bytes(const device_matrix &w) { return TILE_STRIPS / 2 * w.strip_bytes; }

/* Warpgroups past the end of w multiply its last rows again, and store nothing. */
struct piece {
    int first_group, split, first_step, steps;

    __device__ piece(const skinny_job &job, int index) {
        const int splits = job.gemm.splits;
        split = index / PAIR % splits;
        first_group = (index / PAIR / splits * PAIR + index % PAIR) * job.groups;
        first_step = job.gemm.w.steps * split / splits;
        steps = job.gemm.w.steps * (split + 1) / splits - first_step;
    }
};

/* Calls fetch(address, barrier, steps left) for each stage of a piece, once the cluster has drained that stage. */
template <class Fetch>
__device__ void feed(const skinny_job &job, shared_storage &shared, int steps, ring_cursor &at, Fetch fetch) {
#pragma unroll 1
    for (; steps > 0; steps -= DEPTH, at.advance(job.stages)) {
        if (at.lap) shared.drained[at.stage].await<true>(at.lap - 1);
        fetch(shared_address(shared.ring) + at.stage * job.stage_bytes, shared.filled[at.stage], steps);
    }
}

/* Fetches step `own` of each stage. */
template <int X_BYTES>
__device__ void feed_weights(const skinny_job &job, shared_storage &shared, int own) {
    const device_matrix &w = job.gemm.w;
    const weight_stream stream;
    const int bytes = group_bytes(w);
    ring_cursor at;
    for (int index = blockIdx.x; index < job.pieces; index += gridDim.x) {
        const piece mine(job, index);
        const char *from[GROUPS_MAX];
#pragma unroll
        for (int group = 0; group < GROUPS_MAX; group++) {
            const int half = min(mine.first_group + group, 2 * w.tiles - 1);
            from[group] = first_step(w, 0, half / 2) + (2 * (mine.first_step + own) + half % 2) * bytes;
        }
        feed(job, shared, mine.steps, at, [&](uint32_t stage, barrier &filled, int left) {
            if (at.stage == EARLY_STAGES && !at.lap) await_inputs();
            filled.expect(own < left ? X_BYTES + job.groups * bytes : 0);
#pragma unroll
            for (int group = 0; group < GROUPS_MAX; from[group++] += DEPTH * step_bytes(w))
                if (group < job.groups && own < left)
                    stream.copy(stage + DEPTH * X_BYTES + (group * DEPTH + own) * bytes, from[group], bytes, filled);
        });
    }
}

template <int X_BYTES>
__device__ void feed_x(const skinny_job &job, shared_storage &shared) {
    const int own = blockIdx.x % PAIR;
    ring_cursor at;
    for (int index = blockIdx.x; index < job.pieces; index += gridDim.x) {
        const piece mine(job, index);
        if (index == blockIdx.x) await_inputs();
        feed(job, shared, mine.steps, at, [&](uint32_t stage, barrier &filled, int left) {
            if (own < left)
                multicast_box(stage + own * X_BYTES, job.x, mine.first_step + mine.steps - left + own, 0, filled);
        });
    }
    /* The thread block must outlive the other's last arrivals at its barriers. */
    feed(job, shared, DEPTH * job.stages, at, [](uint32_t, barrier &, int) {});
}

/* The main loop. A stage's second step is dequantized while its first multiplies. */
template <matrix_layout LAYOUT, int N>
__device__ __forceinline__ void multiply_steps(const skinny_job &job, shared_storage &shared, int steps,
                                               const typename strip_share<LAYOUT, 1>::offsets own, ring_cursor &at,
                                               float (&sums)[N / 2]) {
    constexpr int X_BYTES = N * TILE_COLS * 2;
    const int lane = threadIdx.x % WARP;
    strip_share<LAYOUT, 1> codes[DEPTH];
    uint32_t a[DEPTH][4][4];
    const auto load = [&] {
        for (int step = 0; step < DEPTH; step++)
            codes[step].load(shared.ring + at.stage * job.stage_bytes + step * group_bytes(job.gemm.w), own);
    };
    const auto unpack = [&](int step) {
#pragma unroll
        for (int k = 0; k < 4; k++) codes[step].operand(0, k, a[step][k]), pin(a[step][k]);
    };
    const auto multiply_step = [&](int step, int stage) {
        const uint64_t x = describe_operand(shared_address(shared.ring) + stage * job.stage_bytes, TILE_COLS);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < 4; k++) wgmma<N>(sums, a[step][k], x + step * (X_BYTES >> 4) + 2 * k);
        wgmma_commit();
    };
    const auto release = [&](int stage) {
        if (lane < PAIR) shared.drained[stage].arrive_in_block(lane);
    };
    pin(sums);
    shared.filled[at.stage].await<true>(at.lap);
    load();
    unpack(0);
    int last = -1;
#pragma unroll 1
    while (steps >= DEPTH) {
        const int stage = at.stage;
        at.advance(job.stages);
        steps -= DEPTH;
        const bool ready = shared.filled[at.stage].has_passed(at.lap);
        multiply_step(0, stage);
        wgmma_await<1>();
        if (last >= 0) release(last);
        last = stage;
        unpack(1);
        if (steps && !ready) shared.filled[at.stage].await<true>(at.lap);
        load();
        multiply_step(1, stage);
        wgmma_await<1>();
        if (steps) unpack(0); /* the branch keeps ptxas from moving the next wait above it */
    }
    wgmma_await<0>();
    if (last >= 0) release(last);
    if (steps) {
        multiply_step(0, at.stage);
        wgmma_await<0>();
        release(at.stage);
        at.advance(job.stages);
    }
    pin(sums);
}

/* It need not await the kernel's inputs, since x has arrived before it stores anything. */
template <matrix_layout LAYOUT, int N>
__device__ void multiply(const skinny_job &job, shared_storage &shared, int warp) {
    const device_matrix &w = job.gemm.w;
    /* As in dense_gemm.cu, a warp takes half of the lanes of each fragment of a strip. */
    const int lane = threadIdx.x % WARP, frag = lane / 16, strip_lane = warp % 2 * 16 + lane % 16;
    const int strip = DEPTH * (N * TILE_COLS * 2 + warp / GROUP_WARPS * group_bytes(w)) + warp / 2 % 2 * w.strip_bytes;
    const typename strip_share<LAYOUT, 1>::offsets own(w.groups, strip, strip_lane, frag);
    ring_cursor at;
    for (int index = blockIdx.x; index < job.pieces; index += gridDim.x) {
        const piece mine(job, index);
        float sums[N / 2] = {};
        multiply_steps<LAYOUT, N>(job, shared, mine.steps, own, at, sums);
        store_results<LAYOUT, N>(job.gemm,
                                 mine.first_group * GROUP_ROWS + warp / 2 * 32 + strip_lane / 4 * 4 + 2 * frag,
                                 lane % 4 * 2, mine.split, sums, {});
    }
}

template <matrix_layout LAYOUT, int N>
__global__ void __launch_bounds__((GROUPS_MAX * GROUP_WARPS + FEEDERS) * WARP, 1)
    skinny_gemm(const __grid_constant__ skinny_job job) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(ATOM_BYTES) char memory[];
        auto &shared = *reinterpret_cast<shared_storage *>(memory);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), multipliers = job.groups * GROUP_WARPS;
        if (threadIdx.x < STAGES_MAX) {
            shared.filled[threadIdx.x].init(DEPTH);
            shared.drained[threadIdx.x].init(PAIR * multipliers);
            fence_for_async<true>();
        }
        if (threadIdx.x == WARP) asm volatile("prefetch.tensormap [%0];" ::"l"(&job.x));
        meet_cluster();
        if (warp < multipliers) multiply<LAYOUT, N>(job, shared, warp);
        if (warp == multipliers && elect_one()) feed_x<N * TILE_COLS * 2>(job, shared);
        if (warp > multipliers && elect_one()) feed_weights<N * TILE_COLS * 2>(job, shared, warp - multipliers - 1);
    }
}

struct plan {
    int groups, splits, pieces;
};

/* Picks the warpgroups with the fewest estimated cycles, and unless `keep_splits` the split-K too, within one wave. */
plan choose_plan(const cuda_queue *q, const gemm_job &job, bool keep_splits) {
    constexpr int GROUP_CYCLES = 135, STEP_CYCLES_LEAST = 350, PIECE_CYCLES = 1000, SPLIT_CYCLES = 200;
    const int sm_count = q->sm_count / PAIR * PAIR;
    plan best = {};
    int64_t least = INT64_MAX;
    for (int groups = 2; groups <= GROUPS_MAX; groups++) {
        const int whole = paired(ceil_div(job.w.rows, groups * GROUP_ROWS));
        const int step_cycles = max(groups * GROUP_CYCLES, STEP_CYCLES_LEAST);
        const int most_splits = keep_splits ? job.splits : max(1, min(min(sm_count / whole, SPLITS_MAX), job.w.steps));
        for (int splits = keep_splits ? job.splits : 1; splits <= most_splits; splits++) {
            const int64_t cycles = int64_t(ceil_div(whole * splits, sm_count)) *
                                       (ceil_div(job.w.steps, splits) * step_cycles + PIECE_CYCLES) +
                                   splits * SPLIT_CYCLES;
            if (cycles < least) least = cycles, best = {groups, splits, whole * splits};
        }
    }
    return best;
}

} // namespace

int skinny_gemm_splits(const cuda_queue *q, const gemm_job *gemm) { return choose_plan(q, *gemm, false).splits; }

void launch_skinny_gemm(cuda_queue *q, const gemm_job *gemm) {
    const plan chosen = choose_plan(q, *gemm, true);
    const int width = gemm->rows <= 32 ? 32 : SKINNY_ROWS_MAX;
    skinny_job job = {{}, *gemm, chosen.groups, chosen.pieces};
    job.stage_bytes =
        ceil_div(DEPTH * (width * TILE_COLS * 2 + job.groups * group_bytes(gemm->w)), ATOM_BYTES) * ATOM_BYTES;
    job.stages = min(RING_BYTES / job.stage_bytes, STAGES_MAX);
    map_rows(q, *gemm, width, &job.x);
    with_layout(gemm->w.layout, [&](auto layout) {
        constexpr matrix_layout LAYOUT = decltype(layout)::value;
        if constexpr (LAYOUT != LAYOUT_TILES_16)
            launch_clusters(q, PAIR, width == 32 ? skinny_gemm<LAYOUT, 32> : skinny_gemm<LAYOUT, SKINNY_ROWS_MAX>,
                            min(job.pieces, q->sm_count / PAIR * PAIR), (job.groups * GROUP_WARPS + FEEDERS) * WARP,
                            sizeof(shared_storage), job);
    });
}
