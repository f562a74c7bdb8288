/* Fused attention over bfloat16 cache pages, on Hopper.
 *
 * Tiling:   queries are packed as in attention.cu, and a warpgroup takes 64 of them.
 *           One more warp feeds a ring with tiles of keys and values. Thread blocks are paired, and each fetches half
 *           of every tile for both. A tile's exponentials run while the tile before it is multiplied by its values.
 * Budget:   arithmetic: 4 * queries * keys * head_dim FLOP. Alone, a block of 64 queries would need 64 bytes a cycle
 *           from the L2 cache, which gives an SM about 26.
 * Numerics: as attention.cu. */
#include "backend/cuda/attention.cuh"

namespace {

constexpr int PAIR = 2, THREADS = 3 * GROUP_THREADS, PREFETCH_BYTES = 160 * 1024;

template <int DIM_>
struct config {
    static constexpr bool HOPPER = true;
    static constexpr int DIM = DIM_, OUT_DIM = DIM < 256 ? DIM : 256, QUERIES = DIM <= 256 ? 128 : 64;
    static constexpr int KEYS = DIM <= 256 ? 64 : 32, TILE_BYTES = KEYS * DIM * 2, SLOTS = DIM < 256 ? 8 : 4;
    /* Warpgroups that share their queries each score half of the dimensions, and exchange the halves. */
    static constexpr bool HALVES = DIM > OUT_DIM;
    /* As many of the queries' dimensions as fit stay in registers, in steps of 16: shared memory is the next limit. */
    static constexpr int HELD_STEPS = DIM < 256 ? DIM / 16 : DIM == 256 ? 6 : 12;
};

template <class C>
struct block_memory {
    char slots[C::SLOTS][C::TILE_BYTES], queries[C::QUERIES * C::DIM * 2];
    float4 halves[C::HALVES ? 2 : 1][C::HALVES ? C::KEYS / 8 : 1][C::HALVES ? 2 * GROUP_THREADS : 1]; /* by turns */
    barrier filled[C::SLOTS], drained[C::SLOTS];

    __device__ uint32_t slot(int index) const { return shared_address(slots) + index * C::TILE_BYTES; }
};

template <class C>
__device__ int warps_for(int queries) {
    return queries <= 0 ? 0 : queries <= 64 && !C::HALVES ? 4 : 8;
}

/* By one warp. The ring carries each tile's keys, then its values. */
template <class C>
__device__ void feed(const attention_job &job, const assignment &mine, block_memory<C> &shared) {
    const int lane = threadIdx.x % WARP, page_base = job.cache_kind ? mine.s.page_base[1] : mine.s.page_base[0];
    const bool paired = mine.team_count > C::QUERIES;
    const int bytes = paired ? C::TILE_BYTES / PAIR : C::TILE_BYTES, own = blockIdx.x % PAIR * bytes;
    constexpr int TO_VALUES = PAGE_TOKENS * C::DIM * 2;
    ring_cursor at;
    for (int first = 0; first < mine.tiles; first += WARP) { /* each lane looks up a tile's page */
        const int position = (mine.first_tile + min(first + lane, mine.tiles - 1)) * C::KEYS;
        const char *keys =
            page_keys(job, page_base, position, mine.kv_head, C::DIM) + position % PAGE_TOKENS * C::DIM * 2 + own;
        if (first == 0) { /* Some keys are still being written, but a prefetch to the L2 cache cannot go stale. */
            for (int i = 0; i < 2 && lane < min(mine.tiles, PREFETCH_BYTES / C::TILE_BYTES); i++)
                prefetch_bulk(keys + i * TO_VALUES, bytes);
            await_inputs();
        }
#pragma unroll 1
        for (int item = 0; item < 2 * min(WARP, mine.tiles - first); item++, at.advance(C::SLOTS)) {
            const uint64_t from = __shfl_sync(ALL_LANES, uint64_t(keys), item / 2) + item % 2 * TO_VALUES;
            shared.drained[at.stage].template await<true>(at.lap - 1);
            if (!elect_one()) continue;
            shared.filled[at.stage].expect(C::TILE_BYTES);
            copy_to_team(shared.slot(at.stage) + own, reinterpret_cast<const char *>(from), bytes,
                         shared.filled[at.stage], paired ? PAIR : 1);
        }
    }
}

template <class C>
__device__ __forceinline__ void attend(const attention_job &job, const assignment &mine, block_memory<C> &shared,
                                       int warp) {
    const int lane = threadIdx.x % WARP, group = warp / 4, warps = warps_for<C>(mine.count);
    const int group_query = C::HALVES ? 0 : 64 * group, group_dim = C::HALVES ? C::OUT_DIM * group : 0;
    const int warp_query = group_query + warp % 4 * 16, across = group_dim / ATOM_COLS * ATOM_BYTES;
    running_softmax softmax[2];
    for (int half = 0; half < 2; half++)
        softmax[half].sees = visible_keys(job, mine.s, mine.row(min(warp_query + 8 * half + lane / 4, mine.count - 1)));
    await_inputs();
    load_queries<C>(job, mine, shared.queries);
    asm volatile("bar.sync 1, %0;" ::"n"(2 * GROUP_THREADS) : "memory");
    if (warp >= warps) return;

    const bool signals = lane < (mine.team_count > C::QUERIES ? PAIR : 1);
    const auto release = [&](int slot) {
        if (signals) shared.drained[slot].arrive_in_block(lane);
    };
    uint32_t queries[C::HELD_STEPS][4], weights[C::KEYS / 16][4];
#pragma unroll
    for (int k = 0; k < C::HELD_STEPS; k++)
        load_matrices(queries[k], shared_address(shared.queries) + across +
                                      swizzled(C::DIM, warp_query + lane % 16, 2 * k + lane / 16));
    const uint64_t other_steps =
        describe_operand(shared_address(shared.queries) + group_query * C::DIM * 2 + across, C::DIM);

    float scores[C::KEYS / 2], out[C::OUT_DIM / 2] = {}, factors[2];
    const auto start_scores = [&](ring_cursor keys) {
        const uint64_t b = describe_operand(shared.slot(keys.stage) + across, C::DIM);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::OUT_DIM / 16; k++) {
            const int along = swizzled(C::DIM, 0, 2 * k) >> 4;
            if (k >= C::HELD_STEPS)
                wgmma_shared<C::KEYS>(scores, other_steps + along, b + along, true);
            else if (k == 0)
                wgmma_first<C::KEYS>(scores, queries[k], b);
            else
                wgmma<C::KEYS>(scores, queries[k], b + along);
        }
        wgmma_commit();
    };
    const auto start_mixing = [&](ring_cursor values) {
        shared.filled[values.stage].template await<true>(values.lap);
        const uint64_t b = describe_operand(shared.slot(values.stage) + across, C::DIM);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++)
            wgmma_transposed<C::OUT_DIM>(out, weights[k], b + (swizzled(C::DIM, 16 * k, 0) >> 4));
        wgmma_commit();
    };
    /* Shuffles and shared memory would wait behind the warp's wgmmas, so this runs with none in flight. */
    const auto score = [&](int tile, ring_cursor keys) {
        start_scores(keys);
        wgmma_await<0>();
        pin(scores);
        release(keys.stage);
        if constexpr (C::HALVES) add_other_half(scores, shared.halves[tile % 2]);
        mask_and_raise(softmax, scores, (mine.first_tile + tile) * C::KEYS, job.scale, factors);
    };
    const auto round_weights = [&] {
#pragma unroll
        for (int i = 0; i < C::KEYS / 4; i++) weights[i / 4][i % 4] = pack_pair(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
        for (auto &four : weights) pin(four);
        pin(out);
    };

    const int tiles = __shfl_sync(ALL_LANES, mine.tiles, 0);
    if (tiles) {
        ring_cursor keys, values;
        /* Its branch also keeps ptxas from moving the next wait for the tensor cores above the softmax. */
        const auto await_keys = [&](int tile) {
            if (tile) keys.advance(C::SLOTS), keys.advance(C::SLOTS);
            if (tile < tiles) shared.filled[keys.stage].template await<true>(keys.lap);
        };
        await_keys(0);
        score(0, keys);
        weigh(softmax, scores, job.scale);
        round_weights();
        values.advance(C::SLOTS);
        await_keys(1);
#pragma unroll 1
        for (int tile = 1; tile < tiles; tile++) {
            score(tile, keys);
            start_mixing(values);
            weigh(softmax, scores, job.scale);
            pin(scores);
            const ring_cursor next_values = {keys.stage + 1, keys.lap};
            await_keys(tile + 1);
            wgmma_await<0>();
            pin(out);
            release(values.stage);
            rescale(out, factors);
            round_weights();
            values = next_values;
        }
        start_mixing(values);
        wgmma_await<0>();
        pin(out);
    }
    asm volatile("bar.sync 2, %0;" ::"r"(warps * WARP) : "memory"); /* no wgmma reads the queries any more */
    store_output<C>(job, mine, softmax, out, warp_query, group_dim, shared.queries);
}

template <class C>
__global__ void __launch_bounds__(THREADS, 1) paired_attention(const __grid_constant__ attention_job job) {
    if constexpr (HAS_HOPPER) {
        static_assert(C::SLOTS % 2 == 0);
        extern __shared__ __align__(ATOM_BYTES) char memory[];
        auto &shared = *reinterpret_cast<block_memory<C> *>(memory);
        const assignment mine = assignment::find<C, PAIR>(job);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        const bool busy = __shfl_sync(ALL_LANES, mine.count, 0) > 0;
        if (threadIdx.x < C::SLOTS) {
            shared.filled[threadIdx.x].init(1);
            shared.drained[threadIdx.x].init(warps_for<C>(mine.team_count) +
                                             warps_for<C>(mine.team_count - C::QUERIES));
            fence_for_async<true>();
        }
        sync_cluster();
        if (warp < 8) {
            claim_registers<240>();
            if (busy) attend<C>(job, mine, shared, warp);
        } else {
            yield_registers<24>();
            if (busy && warp == 8) feed<C>(job, mine, shared);
        }
        sync_cluster(); /* the partner may still have to signal this block */
    }
}

template <class C>
void launch_config(cuda_queue *q, const attention_job &job, int query_blocks) {
    launch_clusters(q, PAIR, paired_attention<C>, dim3(job.kv_heads * PAIR, query_blocks / PAIR, job.splits), THREADS,
                    sizeof(block_memory<C>), job);
}

} // namespace

void launch_paired_attention(cuda_queue *q, const attention_job *job, int query_blocks) {
    switch (cached_head_dim(job->head_dim)) {
    case 64: return launch_config<config<64>>(q, *job, query_blocks);
    case 128: return launch_config<config<128>>(q, *job, query_blocks);
    case 256: return launch_config<config<256>>(q, *job, query_blocks);
    default: return launch_wide_attention(q, job, query_blocks);
    }
}
