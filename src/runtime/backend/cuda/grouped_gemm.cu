/* Grouped GEMM on Hopper: y = x w^T for tiled weights, where each piece of w meets at most 160 rows of x. It runs all
 * of a MoE layer's experts, their shared MLP, and the dense matrices of a large batch of decoding steps.
 *
 * Tiling:   thread blocks are persistent, and take pieces of work: 256 rows of w, and a chunk of x's rows. One warp
 *           finds the next piece, one streams its weights into a ring buffer, and two gather its rows of x. Two
 *           warpgroups each dequantize 128 rows of w in registers. Weights are wgmma's A operand, so a chunk of 16 rows
 *           wastes no arithmetic. The ring runs on between pieces, so memory stays busy during the epilogue.
 * Budget:   in a denoising step of the 26B, a layer's experts are 428 MB at 4 bits and get 16 rows each: memory is the
 *           limit, 141 us at 3.03 TB/s. From about 70 rows an expert, arithmetic is. Every piece reads its x from the
 *           L2 cache again, which would be the limit with only 128 rows of w.
 * Numerics: each weight is rounded once to bfloat16; float32 sums in the order of the columns, whatever chunk a row
 *           falls in. Split-K writes partial sums, as in dense_gemm.cu. */
#include "runtime/backend/cuda/gemm.cuh"

namespace {

constexpr int GROUPS = GROUPED_TILES, MULTIPLIERS = 4 * GROUPS, GATHERERS = 2, THREADS = (MULTIPLIERS + 4) * WARP;
constexpr int CAPACITY = GROUPED_ROWS_MAX, WIDTH_STEP = 16;
constexpr int RING_BYTES = 220 * 1024, STAGES_MAX = 8, PIECES_AHEAD = 3;
constexpr int LEAD_STEPS = 8; /* enough to find the next piece in */

/* With few rows, a step of 4-bit weights takes less time than its barriers. So a stage then holds two steps. */
constexpr int FEW_ROWS = 64;
__host__ __device__ constexpr int depth_of(matrix_layout layout, int rows) {
    return LAYOUT_BITS(layout) == 4 && rows <= FEW_ROWS ? 2 : 1;
}

/* A stage holds DEPTH steps of each warpgroup's weights, and then of x. */
template <matrix_layout LAYOUT, int DEPTH>
struct stage_map {
    static constexpr int GROUP_STRIDE = DEPTH * most_step_bytes(LAYOUT), X = GROUPS * GROUP_STRIDE;
    static constexpr int X_STEP = (DEPTH > 1 ? FEW_ROWS : CAPACITY) * TILE_COLS * 2, END = X + DEPTH * X_STEP;
    static_assert(X % ATOM_BYTES == 0);
};

template <matrix_layout LAYOUT>
constexpr int STAGE_BYTES = stage_map<LAYOUT, depth_of(LAYOUT, 1)>::END;
template <matrix_layout LAYOUT>
constexpr int STAGES = RING_BYTES / STAGE_BYTES<LAYOUT>;

struct grouped_job {
    gemm_chain chain;
    int chunk_rows; /* of a dense job */
    struct {
        fast_divisor chunk_pieces, splits, targets_per_source;
    } of[2];
};

struct piece {
    int second;      /* which of the chain's GEMMs */
    int tile, tiles; /* the last piece of an odd number of tiles leaves a warpgroup idle */
    int expert, chunk, split, first_step, end_step;
    int rows;                   /* 0: there is no more work */
    uint32_t sources[CAPACITY]; /* each row's place in x, in units of 16 bytes */
    struct __align__(8) {
        int row; /* of y; negative past the chunk's end */
        float weight;
    }
    targets[CAPACITY];
};

struct shared_storage {
    char ring[RING_BYTES];
    barrier filled[STAGES_MAX], drained[STAGES_MAX];
    barrier posted[PIECES_AHEAD], retired[PIECES_AHEAD];
    barrier running_out; /* a phase for each piece, when its last weights are about to be fetched */
    piece pieces[PIECES_AHEAD];
};

/* Waits until the piece at `slot` is posted. Returns false if the thread block has no more work. */
__device__ bool await_piece(shared_storage &shared, ring_cursor slot) {
    shared.posted[slot.stage].await<true>(slot.lap);
    return shared.pieces[slot.stage].rows;
}

/* ---- Finding work ---- */

int pieces_in_chunk(const gemm_job &job) { return ceil_div(job.w.tiles, GROUPS) * job.splits; }

/* Pieces are numbered so that those that share rows of x are adjacent, followed by those that share weights. A piece of
 * the experts' down projection may last only 3 us, so one warp must take well under that for this. */
__device__ void describe_piece(const grouped_job &all, const expert_group<CAPACITY> &experts, int number, int chunks,
                               piece &out) {
    const int lane = threadIdx.x % WARP, first_pieces = chunks * all.of[0].chunk_pieces.value;
    const bool second = all.chain.queue && number >= first_pieces;
    const gemm_job &job = all.chain.jobs[second];
    const auto &[chunk_pieces, splits, targets_per_source] = all.of[second];
    number -= second * first_pieces;
    const int index = number / chunk_pieces, within = number % chunk_pieces;
    chunk mine = {};
    if (index < chunks)
        mine = job.route.counts
                   ? experts.find(all.chain.jobs[0], index)
                   : chunk{0, index * all.chunk_rows, min(all.chunk_rows, job.rows - index * all.chunk_rows)};
    const bool routed = job.route.counts;
    const int *pairs = job.route.pairs + (mine.expert * job.rows + mine.first + lane);
    int targets[CAPACITY / WARP];
#pragma unroll
    for (int i = 0; i < CAPACITY / WARP; i++)
        targets[i] = routed && i * WARP + lane < mine.rows ? pairs[i * WARP] : mine.first + i * WARP + lane;
    const int split = within % splits, tile = within / splits * GROUPS;
    if (lane == 0) {
        out.second = second, out.tile = tile, out.tiles = min(GROUPS, job.w.tiles - tile);
        out.expert = mine.expert, out.chunk = index, out.split = split, out.rows = mine.rows;
        out.first_step = job.w.steps * split / splits, out.end_step = job.w.steps * (split + 1) / splits;
    }
#pragma unroll
    for (int i = 0; i < CAPACITY / WARP && i * WARP < mine.rows; i++) {
        const bool real = i * WARP + lane < mine.rows;
        out.sources[i * WARP + lane] = real ? targets[i] / targets_per_source * (unsigned(job.w.cols) / 8) : 0;
        out.targets[i * WARP + lane] = {real ? split * job.rows + targets[i] : -1, 1};
    }
}

/* The scheduler warp. It takes a piece only just before it is needed, so that idle thread blocks get the work. */
__device__ void post_pieces(const grouped_job &all, shared_storage &shared) {
    const gemm_job &job = all.chain.jobs[0];
    work_queue *queue = all.chain.queue;
    const int lane = threadIdx.x % WARP;
    if (queue || job.route.counts) await_inputs();
    const auto draw = [&](int count) {
        return !queue ? int(blockIdx.x + count * gridDim.x) : lane == 0 ? atomicAdd(&queue->next, 1) : 0;
    };
    int number = draw(0);
    const expert_group<CAPACITY> experts(job, 0);
    const int chunks = job.route.counts ? experts.count_all(job) : ceil_div(job.rows, all.chunk_rows);
    ring_cursor at, last;
    for (int count = 0;; last = at, at.advance(PIECES_AHEAD), number = draw(++count)) {
        if (at.lap) shared.retired[at.stage].await<true>(at.lap - 1);
        describe_piece(all, experts, __shfl_sync(ALL_LANES, number, 0), chunks, shared.pieces[at.stage]);
        __syncwarp();
        if (lane == 0) shared.posted[at.stage].arrive();
        /* Marking a piece as done waits for its stores, so this warp does it in place of the consumer warps. */
        if (const piece &before = shared.pieces[last.stage]; queue && count && !before.second) {
            shared.retired[last.stage].await<true>(last.lap);
            if (lane == 0) add_to_count(&queue->done[before.chunk]);
        }
        if (!shared.pieces[at.stage].rows) return;
        shared.running_out.await<true>(count);
    }
}

/* ---- Filling the ring ---- */

/* One thread streams the weights. A dense GEMM's start to arrive while the previous kernel is still running. */
template <matrix_layout LAYOUT>
__device__ void stream_weights(const grouped_job &all, shared_storage &shared) {
    const weight_stream stream;
    ring_cursor at;
    for (ring_cursor slot; await_piece(shared, slot); slot.advance(PIECES_AHEAD)) {
        const piece &p = shared.pieces[slot.stage];
        const device_matrix &w = all.chain.jobs[p.second].w;
        const int bytes = step_bytes(w), tiles = p.tiles, steps = p.end_step - p.first_step,
                  tile_bytes = w.steps * bytes, depth = depth_of(LAYOUT, p.rows), lead = min(LEAD_STEPS, steps);
        const char *from = first_step(w, p.expert, p.tile) + p.first_step * bytes;
#pragma unroll 1
        for (int left = steps; left > 0; left -= depth, from += depth * bytes, at.advance(STAGES<LAYOUT>)) {
            static_assert(GROUPS == 2);
            if (left >= lead && left - depth < lead) shared.running_out.arrive();
            const int run_bytes = min(left, depth) * bytes;
            shared.drained[at.stage].await<true>(at.lap - 1);
            shared.filled[at.stage].expect(tiles * run_bytes);
            const uint32_t to = shared_address(shared.ring) + at.stage * STAGE_BYTES<LAYOUT>;
            stream.copy(to, from, run_bytes, shared.filled[at.stage]);
            if (tiles == 2)
                stream.copy(to + depth * most_step_bytes(LAYOUT), from + tile_bytes, run_bytes,
                            shared.filled[at.stage]);
        }
    }
}

/* Eight threads copy a row, so each round of copies fills one atom. Rows past the chunk's end are zeroed, since
 * the tensor cores draw less power on zeros, and power limits a step. A copy holds its address's register for 50
 * cycles, and ptxas makes all addresses in one register unless they outlive the step. So each row has a pointer that
 * serves a run of steps. */
template <matrix_layout LAYOUT, int ROUNDS = 2>
__device__ void gather_piece(const grouped_job &all, shared_storage &shared, const piece &p, int thread,
                             ring_cursor &at) {
    static_assert(GATHERERS * WARP == 8 * 8);
    constexpr int MORE = ROUNDS < 4 ? 2 : 4, RUN_STEPS = 4, DEPTH = depth_of(LAYOUT, 8 * ROUNDS);
    using map = stage_map<LAYOUT, DEPTH>;
    if constexpr (8 * ROUNDS < CAPACITY)
        if (p.rows > 8 * ROUNDS) return gather_piece<LAYOUT, ROUNDS + MORE>(all, shared, p, thread, at);
    const gemm_job &job = all.chain.jobs[p.second];
    const int rows_left = p.rows - thread / 8, end_col = p.end_step * TILE_COLS, cols = min(job.w.cols, end_col);
    const int width = ceil_div(p.rows, WIDTH_STEP) * WIDTH_STEP;
    const uint32_t corner = shared_address(shared.ring) + map::X + swizzled(TILE_COLS, thread / 8, thread % 8);
#pragma unroll 1
    for (int col = p.first_step * TILE_COLS + thread % 8 * 8; col < end_col;) {
        const uint4 *x = reinterpret_cast<const uint4 *>(job.x + col), *from[ROUNDS];
#pragma unroll
        for (int i = 0; i < ROUNDS; i++)
            from[i] = x + *const_cast<const volatile uint32_t *>(&p.sources[8 * i + thread / 8]);
#pragma unroll
        for (int step = 0; step < RUN_STEPS; step++, col += TILE_COLS) {
            if (step % DEPTH == 0) {
                if (col >= end_col) break;
                shared.drained[at.stage].await<true>(at.lap - 1);
            }
            const uint32_t to = corner + at.stage * STAGE_BYTES<LAYOUT> + step % DEPTH * map::X_STEP;
#pragma unroll
            for (int i = 0; i < ROUNDS; i++)
                if (i < ROUNDS - (ROUNDS <= 4 ? 2 : 4))
                    copy_async(to + i * ATOM_BYTES, from[i] + step * TILE_COLS / 8, col < cols);
                else if (8 * i < width)
                    copy_async(to + i * ATOM_BYTES, from[i] + step * TILE_COLS / 8, col < cols && 8 * i < rows_left);
            if (step % DEPTH < DEPTH - 1) continue;
            shared.filled[at.stage].arrive_after_copies();
            at.advance(STAGES<LAYOUT>);
        }
    }
}

template <matrix_layout LAYOUT>
__device__ void gather_rows(const grouped_job &all, shared_storage &shared, int thread) {
    await_inputs();
    ring_cursor at;
    for (ring_cursor slot; await_piece(shared, slot); slot.advance(PIECES_AHEAD)) {
        piece &p = shared.pieces[slot.stage];
        /* The pairs' weights arrive with the first stage, which spares the scheduler warp a wait for them. */
        const gemm_job &job = all.chain.jobs[p.second];
#pragma unroll 1
        for (int i = thread; job.from_pairs && i < p.rows; i += GATHERERS * WARP)
            copy_async(&p.targets[i].weight, job.route.weights + p.targets[i].row);
        if (p.second) await_count(&all.chain.queue->done[p.chunk], all.of[0].chunk_pieces.value);
        gather_piece<LAYOUT>(all, shared, p, thread, at);
    }
    commit_copies();
    await_copies<0>();
}

/* ---- Multiplying ---- */

/* The main loop. A warp's strip is two fragments of 16 rows. No wgmma stays outstanding from one step to the next,
 * because ptxas would then keep the operands of every width N in registers at once. */
template <matrix_layout LAYOUT, int N>
__device__ __forceinline__ void multiply_steps(shared_storage &shared, const device_matrix &w, int steps, bool in_turns,
                                               ring_cursor &at, float (&sums)[2][N / 2]) {
    using map = stage_map<LAYOUT, 1>;
    using share = strip_share<LAYOUT, 1>;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int strip = warp / 4 * map::GROUP_STRIDE + warp % 4 * w.strip_bytes;
    const typename share::offsets own[2] = {{w.groups, strip, lane, 0}, {w.groups, strip, lane, 1}};
    share codes[2];
    uint32_t a[2][4][4];
    const ping_pong turn = {__shfl_sync(ALL_LANES, warp / 4, 0)};
    const auto load = [&](int frag, int stage) {
        codes[frag].load(shared.ring + stage * STAGE_BYTES<LAYOUT>, own[frag]);
    };
    const auto unpack = [&](int frag, int stage) {
        if constexpr (share::BITS == 16) load(frag, stage); /* loads into `a`, so `a` must be free first */
#pragma unroll
        for (int k = 0; k < 4; k++) codes[frag].operand(0, k, a[frag][k]), pin(a[frag][k]);
    };
    const auto multiply_frag = [&](int frag, uint64_t x) {
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < 4; k++) wgmma<N>(sums[frag], a[frag][k], x + 2 * k);
        wgmma_commit();
    };
    pin(sums[0]), pin(sums[1]);
    shared.filled[at.stage].await<true>(at.lap);
    if constexpr (share::BITS < 16) load(0, at.stage), load(1, at.stage);
    unpack(0, at.stage);
#pragma unroll 1
    do {
        const int stage = at.stage;
        const uint64_t x =
            describe_operand(shared_address(shared.ring) + stage * STAGE_BYTES<LAYOUT> + map::X, TILE_COLS);
        at.advance(STAGES<LAYOUT>);
        const bool ready = shared.filled[at.stage].has_passed(at.lap);
        unpack(1, stage);
        if (--steps && !ready) shared.filled[at.stage].await<true>(at.lap);
        /* A load from shared memory waits behind the warp's wgmmas, so these go first. */
        if constexpr (share::BITS < 16) load(0, at.stage), load(1, at.stage);
        if (in_turns) turn.await();
        multiply_frag(0, x);
        multiply_frag(1, x);
        if (in_turns) turn.pass();
        wgmma_await<1>();
        if (steps) unpack(0, at.stage); /* the branch keeps ptxas from moving the next wait above it */
        wgmma_await<0>();
        shared.drained[stage].arrive_if(lane == 0);
    } while (steps);
    pin(sums[0]), pin(sums[1]);
}

/* The main loop for stages of two steps. The second is dequantized while the first multiplies. */
template <matrix_layout LAYOUT, int N>
__device__ __forceinline__ void multiply_step_pairs(shared_storage &shared, const device_matrix &w, int steps,
                                                    ring_cursor &at, float (&sums)[2][N / 2]) {
    using map = stage_map<LAYOUT, 2>;
    using share = strip_share<LAYOUT>;
    const int warp = threadIdx.x / WARP, strip = warp / 4 * map::GROUP_STRIDE + warp % 4 * w.strip_bytes;
    const typename share::offsets own[2] = {{w.groups, strip}, {w.groups, strip + step_bytes(w)}};
    share codes[2];
    uint32_t a[2][8][4];
    const auto load = [&] {
        for (int step = 0; step < 2; step++) codes[step].load(shared.ring + at.stage * STAGE_BYTES<LAYOUT>, own[step]);
    };
    const auto unpack = [&](int step) {
#pragma unroll
        for (int i = 0; i < 8; i++) codes[step].operand(i % 2, i / 2, a[step][i]), pin(a[step][i]);
    };
    const auto multiply_step = [&](int step, uint64_t x) {
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 8; i++) wgmma<N>(sums[i % 2], a[step][i], x + step * (map::X_STEP >> 4) + i / 2 * 2);
        wgmma_commit();
    };
    const auto x_in = [&](int stage) {
        return describe_operand(shared_address(shared.ring) + stage * STAGE_BYTES<LAYOUT> + map::X, TILE_COLS);
    };
    pin(sums[0]), pin(sums[1]);
    shared.filled[at.stage].await<true>(at.lap);
    load();
    unpack(0);
#pragma unroll 1
    while (steps >= 2) {
        const int stage = at.stage;
        at.advance(STAGES<LAYOUT>);
        steps -= 2;
        const bool ready = shared.filled[at.stage].has_passed(at.lap);
        multiply_step(0, x_in(stage));
        unpack(1);
        if (steps && !ready) shared.filled[at.stage].await<true>(at.lap);
        load();
        multiply_step(1, x_in(stage));
        wgmma_await<1>();
        if (steps) unpack(0);
        wgmma_await<0>();
        shared.drained[stage].arrive_if(threadIdx.x % WARP == 0);
    }
    if (steps) {
        multiply_step(0, x_in(at.stage));
        wgmma_await<0>();
        shared.drained[at.stage].arrive_if(threadIdx.x % WARP == 0);
        at.advance(STAGES<LAYOUT>);
    }
    pin(sums[0]), pin(sums[1]);
}

/* Adds the bias, and clamps what gpt-oss's experts gate. Few matrices need either, so it stays out of the stores. */
template <matrix_layout LAYOUT, int N>
__device__ __forceinline__ void bias_and_clamp(const gemm_job &job, const piece &p, int output, int width,
                                               float (&sums)[2][N / 2]) {
    constexpr float GAIN = sum_gain(LAYOUT);
    const activation gate = job.w.gate;
    float bias[4] = {};
    if (job.bias && p.split == 0) {
        const float *own = job.bias + p.expert * job.w.rows;
#pragma unroll
        for (int i = 0; i < 4; i++)
            bias[i] = own[min(output + (gate ? i / 2 : i), width - 1) + (gate ? i % 2 * width : 0)];
    }
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        const int side = i % 2, at = i / 4 * 4 + i / 2 % 2;
        float first = fmaf(sums[side][at], GAIN, bias[2 * side]),
              second = fmaf(sums[side][at + 2], GAIN, bias[2 * side + 1]);
        if (gate == ACTIVATION_CLAMPED_SWIGLU) clamp_for_swiglu(first, second);
        sums[side][at] = first * (1 / GAIN), sums[side][at + 2] = second * (1 / GAIN);
    }
}

/* The epilogue. A lane has the four results from `slot` on, in the tiles' row order, for a quarter of the chunk.
 * The chunk is known to have more than LEAST rows. */
template <matrix_layout LAYOUT, int N, int LEAST>
__device__ __forceinline__ void store_results(const gemm_job &job, const piece &p, int slot, float (&sums)[2][N / 2]) {
    if (slot >= job.w.rows) return;
    const activation gate = job.w.gate;
    const int output = gate ? slot / 2 : slot, width = gate ? job.w.rows / 2 : job.w.rows;
    if (job.bias || gate == ACTIVATION_CLAMPED_SWIGLU) bias_and_clamp<LAYOUT, N>(job, p, output, width, sums);
    const auto *targets = p.targets + threadIdx.x % 4 * 2;
    const uint32_t value_bytes = job.y_is_f32 ? 4 : 2, row_bytes = job.y_pitch * value_bytes;
    char *column = static_cast<char *>(job.y) + output * value_bytes;
    const auto for_each_row = [&](auto gain_of, auto store) {
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            const auto target = targets[i / 2 * 8 + i % 2];
            const auto result = [&](int j) {
                return sums[j / 2][i / 2 * 4 + i % 2 + j % 2 * 2] * gain_of(target.weight);
            };
            store(column + uint64_t(uint32_t(target.row)) * row_bytes, i < LEAST / 4 || target.row >= 0,
                  float4{result(0), result(1), result(2), result(3)});
        }
    };
    if (gate)
        for_each_row([](float) { return sum_gain(LAYOUT); },
                     [&](char *to, bool real, float4 y) {
                         const uint32_t pair = pack_pair(activate(gate, y.x) * y.y, activate(gate, y.z) * y.w);
                         if (real) *reinterpret_cast<uint32_t *>(to) = pair;
                     });
    else
        for_each_row([](float weight) { return weight * sum_gain(LAYOUT); },
                     [&](char *to, bool real, float4 y) {
                         const uint2 pairs = {pack_pair(y.x, y.y), pack_pair(y.z, y.w)};
                         if (real && value_bytes == 2) *reinterpret_cast<uint2 *>(to) = pairs;
                         if (real && value_bytes == 4) *reinterpret_cast<float4 *>(to) = y;
                     });
}

/* Runs the main loop with the smallest width N that holds the piece's rows. A kernel for narrow codes has a loop for
 * each of their layouts, and so has fewer widths: they take minutes to compile. */
template <matrix_layout LAYOUT, bool NARROW, int N = WIDTH_STEP>
__device__ __forceinline__ void multiply_piece(shared_storage &shared, const gemm_job &job, const piece &p, int rows,
                                               int steps, ring_cursor &at) {
    constexpr int STRIDE = (NARROW ? 2 : 1) * WIDTH_STEP;
    if constexpr (N < CAPACITY)
        if (rows > N)
            return multiply_piece<LAYOUT, NARROW, N + (N < STRIDE ? N : STRIDE)>(shared, job, p, rows, steps, at);
    float sums[2][N / 2] = {};
    const auto main_loop = [&](auto own) {
        constexpr matrix_layout OWN = decltype(own)::value;
        if constexpr (depth_of(OWN, N) == 2)
            multiply_step_pairs<OWN, N>(shared, job.w, steps, at, sums);
        else
            multiply_steps<OWN, N>(shared, job.w, steps, __shfl_sync(ALL_LANES, p.tiles, 0) == GROUPS, at, sums);
    };
    if constexpr (NARROW)
        with_own_layout<LAYOUT>(matrix_layout(__shfl_sync(ALL_LANES, job.w.layout, 0)), main_loop);
    else
        main_loop(layout_constant<LAYOUT>());
    store_results<LAYOUT, N, N - STRIDE>(job, p, p.tile * TILE_ROWS + threadIdx.x / 4 * 4, sums);
}

template <matrix_layout LAYOUT, bool NARROW>
__device__ __forceinline__ void multiply(const grouped_job &all, shared_storage &shared, int group) {
    const bool leads = threadIdx.x % WARP == 0;
    ping_pong{group}.begin();
    await_inputs();
    ring_cursor at;
    for (ring_cursor slot; await_piece(shared, slot); slot.advance(PIECES_AHEAD)) {
        const piece &p = shared.pieces[slot.stage];
        /* The shuffles tell the compiler that the warp's branches stay together, as wgmma needs. */
        const gemm_job &job = all.chain.jobs[__shfl_sync(ALL_LANES, p.second, 0)];
        const int rows = __shfl_sync(ALL_LANES, p.rows, 0);
        int steps = __shfl_sync(ALL_LANES, p.end_step - p.first_step, 0);
        if (group < __shfl_sync(ALL_LANES, p.tiles, 0)) {
            multiply_piece<LAYOUT, NARROW>(shared, job, p, rows, steps, at);
        } else {
            for (; steps > 0; steps -= depth_of(LAYOUT, rows), at.advance(STAGES<LAYOUT>)) {
                shared.filled[at.stage].await<true>(at.lap);
                __syncwarp();
                if (leads) shared.drained[at.stage].arrive();
            }
        }
        __syncwarp();
        if (leads) shared.retired[slot.stage].arrive();
    }
}

template <matrix_layout LAYOUT, bool NARROW>
__global__ void __launch_bounds__(THREADS, 1) grouped_gemm(const __grid_constant__ grouped_job all) {
    if constexpr (HAS_HOPPER) {
        static_assert(STAGES<LAYOUT> <= STAGES_MAX && stage_map<LAYOUT, 1>::END <= STAGE_BYTES<LAYOUT>);
        extern __shared__ __align__(ATOM_BYTES) char memory[];
        auto &shared = *reinterpret_cast<shared_storage *>(memory);
        const int thread = threadIdx.x, warp = __shfl_sync(ALL_LANES, thread / WARP, 0);
        if (thread < STAGES_MAX)
            shared.filled[thread].init(1 + GATHERERS * WARP), shared.drained[thread].init(MULTIPLIERS);
        if (thread < PIECES_AHEAD) shared.posted[thread].init(1), shared.retired[thread].init(MULTIPLIERS);
        if (thread == 0) shared.running_out.init(1);
        fence_for_async<true>();
        __syncthreads();
        if (warp < MULTIPLIERS) {
            claim_registers<224>();
            multiply<LAYOUT, NARROW>(all, shared, warp / 4);
        } else {
            yield_registers<56>();
            if (warp == MULTIPLIERS) post_pieces(all, shared);
            if (warp == MULTIPLIERS + 1 && elect_one()) stream_weights<LAYOUT>(all, shared);
            if (warp >= MULTIPLIERS + 2) gather_rows<LAYOUT>(all, shared, thread - (MULTIPLIERS + 2) * WARP);
        }
    }
}

void launch_chain(cuda_queue *q, const gemm_chain &chain, int most_blocks) {
    const gemm_job &job = chain.jobs[0];
    const int chunks = most_chunks(job, CAPACITY);
    grouped_job all = {chain, ceil_div(job.rows, chunks)};
    for (int i = 0; i < (chain.queue ? 2 : 1); i++) {
        const gemm_job &own = chain.jobs[i];
        all.of[i] = {fast_divisor_of(pieces_in_chunk(own)), fast_divisor_of(own.splits),
                     fast_divisor_of(own.route.counts && !own.from_pairs ? own.route.per_row : 1)};
    }
    const int pieces = chunks * max(all.of[0].chunk_pieces.value, all.of[1].chunk_pieces.value);
    const auto kernel = with_chain_kernel(
        chain, [](auto layout, auto narrow) { return grouped_gemm<decltype(layout)::value, decltype(narrow)::value>; });
    launch(q, kernel, min(pieces, most_blocks), THREADS, sizeof(shared_storage), all);
}

} // namespace

void launch_grouped_gemm(cuda_queue *q, const gemm_job *job) { launch_chain(q, {{*job}}, q->sm_count); }

void launch_grouped_mlp(cuda_queue *q, const gemm_job *gate_up, const gemm_job *down, work_queue *queue) {
    if (gate_up->route.counts) return launch_chain(q, {{*gate_up, *down}, queue}, q->sm_count);
    /* A shared MLP leaves a quarter of the SMs to the router. The experts then take those, and the rest as they come
     * free. With few rows that is most SMs, which are enough to keep the memory busy. */
    launch_chain(q, {{*gate_up, *down}, queue}, q->sm_count - q->sm_count / 4);
}
