/* Flash attention on Hopper, for heads of up to 256 over a bfloat16 KV cache.
 *
 * Tiling:   queries are packed as in flash_attention.cu, and each of two warpgroups takes 64 of them. A producer warp
 *           fills a ring buffer with tiles of keys and values. Thread blocks run in clusters of two, and each
 *           multicasts half of every tile. The warpgroups ping-pong: one does its softmax while the other multiplies.
 *           With IN_TURN, a thread block takes all the splits of striped keys, and merges them in registers.
 * Budget:   arithmetic: 4 * queries * keys * head_dim FLOP. Without its partner, a thread block would need 32 bytes a
 *           cycle from the L2 cache, which gives an SM about 26.
 * Numerics: as flash_attention.cu. */
#include "runtime/backend/cuda/flash_attention.cuh"

namespace {

constexpr int PAIR = 2, THREADS = 3 * GROUP_THREADS, PREFETCH_BYTES = 160 * 1024;

template <int DIM_, bool IN_TURN_ = false>
struct config {
    static constexpr bool HOPPER = true, IN_TURN = IN_TURN_;
    static constexpr int DIM = DIM_, OUT_DIM = DIM, QUERIES = 128, KEYS = PAGE_TOKENS;
    static constexpr int TILE_BYTES = KEYS * DIM * 2, SLOTS = DIM < 256 ? 8 : 4;
    /* Shared memory's bandwidth is the next limit, so this many steps of 16 query dimensions stay in registers. */
    static constexpr int HELD_STEPS = IN_TURN ? 4 : DIM < 256 ? DIM / 16 : 6;
};

template <class C>
struct shared_storage {
    char slots[C::SLOTS][C::TILE_BYTES], queries[C::QUERIES * C::DIM * 2];
    barrier filled[C::SLOTS], drained[C::SLOTS];
};

__device__ int warps_for(int queries) { return queries <= 0 ? 0 : queries <= 64 ? 4 : 8; }

/* The producer warp. The ring buffer carries each tile's keys, then its values. */
template <class C>
__device__ void feed(const attention_job &job, const assignment &mine, shared_storage<C> &shared) {
    const int lane = threadIdx.x % WARP, page_base = job.cache_kind ? mine.s.page_base[1] : mine.s.page_base[0];
    const bool paired = mine.cluster_queries > C::QUERIES;
    const int bytes = paired ? C::TILE_BYTES / PAIR : C::TILE_BYTES, own = blockIdx.x % PAIR * bytes;
    constexpr int TO_VALUES = PAGE_TOKENS * C::DIM * 2;
    ring_cursor at;
    for (int first = 0; first < mine.tiles; first += WARP) { /* each lane looks up a tile's page */
        const int tile = min(first + lane, mine.tiles - 1);
        const int position = C::IN_TURN ? first_key_in_turn(job, mine.keys, tile) : mine.first_key<C::KEYS>(job, tile);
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
            copy_to_cluster(shared_address(shared.slots[at.stage]) + own, reinterpret_cast<const char *>(from), bytes,
                            shared.filled[at.stage], paired ? PAIR : 1);
        }
    }
    /* The thread block must outlive the other's last arrivals at its barriers. The last item is not released. */
#pragma unroll 1
    for (int i = 1; i < C::SLOTS; i++, at.advance(C::SLOTS)) shared.drained[at.stage].template await<true>(at.lap - 1);
}

/* With IN_TURN: the merged output of the splits that are done, and the place in the one that is not. */
template <class C>
struct split_walk {
    key_range keys;
    key_split own;
    int split = 0, tile = 0;
    merge_weights weights[2];
    float merged[C::DIM / 2] = {};

    /* Merges the output, rounded as if it had been stored, and starts the next split. */
    __device__ void end_split(const attention_job &job, const assignment &mine, int query, online_softmax (&softmax)[2],
                              float (&out)[C::DIM / 2]) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto [factor, log_sum] =
                softmax[half].finish(job.sinks && split == 0 ? job.sinks + mine.head(query + 8 * half) : nullptr);
            weights[half].next(log_sum, 1);
            softmax[half] = {softmax[half].sees};
#pragma unroll
            for (int i = 2 * half; i < C::DIM / 2; i += 4) {
                const float2 part = __bfloat1622float2(as_pair(pack_pair(out[i] * factor, out[i + 1] * factor)));
                merged[i] = weights[half].merged(merged[i], part.x);
                merged[i + 1] = weights[half].merged(merged[i + 1], part.y);
                out[i] = out[i + 1] = 0;
            }
        }
        own = key_split::of<C::KEYS>(job, keys, ++split);
        tile = 0;
    }
};

template <class C>
__device__ __forceinline__ void attend(const attention_job &job, const assignment &mine, shared_storage<C> &shared,
                                       int warp) {
    const int lane = threadIdx.x % WARP, warps = __shfl_sync(ALL_LANES, warps_for(mine.count), 0);
    online_softmax softmax[2];
    for (int half = 0; half < 2; half++)
        softmax[half].sees = visible_keys(job, mine.s, mine.row(min(warp * 16 + 8 * half + lane / 4, mine.count - 1)));
    await_inputs();
    load_queries<C>(job, mine, shared.queries);
    asm volatile("bar.sync 3, %0;" ::"n"(2 * GROUP_THREADS) : "memory");
    if (warp >= warps) return;

    uint32_t queries[C::HELD_STEPS][4], weights[C::KEYS / 16][4];
#pragma unroll
    for (int k = 0; k < C::HELD_STEPS; k++)
        ldmatrix(queries[k],
                 shared_address(shared.queries) + swizzled(C::DIM, warp * 16 + lane % 16, 2 * k + lane / 16));
    const uint64_t other_steps = describe_operand(shared_address(shared.queries) + warp / 4 * 64 * C::DIM * 2, C::DIM);

    /* Item 2i of the ring is tile i's keys, and the next its values. */
    const auto await_item = [&](unsigned item) {
        shared.filled[item % C::SLOTS].template await<true>(item / C::SLOTS);
        return describe_operand(shared_address(shared.slots[item % C::SLOTS]), C::DIM);
    };
    const bool signals = lane < (mine.cluster_queries > C::QUERIES ? PAIR : 1);
    const auto release = [&](unsigned item) {
        if (signals) shared.drained[item % C::SLOTS].arrive_in_block(lane);
    };
    float scores[C::KEYS / 2], out[C::DIM / 2] = {};
    const auto start_scores = [&](uint64_t keys) {
        wgmma_begin();
        wgmma_first<C::KEYS>(scores, queries[0], keys);
#pragma unroll
        for (int k = 1; k < C::DIM / 16; k++) {
            const int along = swizzled(C::DIM, 0, 2 * k) >> 4;
            if (k < C::HELD_STEPS)
                wgmma<C::KEYS>(scores, queries[k], keys + along);
            else
                wgmma_shared<C::KEYS>(scores, other_steps + along, keys + along, true);
        }
        wgmma_commit();
    };
    const auto start_mixing = [&](uint64_t values) {
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++)
            wgmma_transposed<C::DIM>(out, weights[k], values + (swizzled(C::DIM, 16 * k, 0) >> 4));
        wgmma_commit();
    };
    const key_range keys = {0, __shfl_sync(ALL_LANES, mine.keys.end, 0)};
    split_walk<C> walk = {keys, key_split::of<C::KEYS>(job, keys, 0)};
    const auto first_key = [&](int tile) {
        if constexpr (!C::IN_TURN) return mine.first_key<C::KEYS>(job, tile);
        if (walk.tile == walk.own.tiles) walk.end_split(job, mine, warp * 16 + lane / 4, softmax, out);
        return walk.own.template first_key<C::KEYS>(job, walk.tile++);
    };
    const auto make_weights = [&](int tile) {
        float factors[2];
        pin(scores), pin(out);
        mask_and_raise(softmax, scores, first_key(tile), job.scale, factors);
        weigh(softmax, scores, job.scale);
        rescale(out, factors);
#pragma unroll
        for (int i = 0; i < C::KEYS / 4; i++) weights[i / 4][i % 4] = pack_pair(scores[2 * i], scores[2 * i + 1]);
#pragma unroll
        for (auto &four : weights) pin(four);
        pin(out);
    };

    if (const int tiles = __shfl_sync(ALL_LANES, mine.tiles, 0)) {
        const ping_pong turn = {warp / 4};
        const bool in_turns = warps == 8;
        if (in_turns) turn.begin();
        start_scores(await_item(0));
        wgmma_await<0>();
        release(0);
        make_weights(0);
#pragma unroll 1
        for (int tile = 1; tile < tiles; tile++) {
            const uint64_t values = await_item(2 * tile - 1), keys = await_item(2 * tile);
            if (in_turns) turn.await();
            start_mixing(values);
            start_scores(keys);
            if (in_turns) turn.pass();
            wgmma_await<1>();
            release(2 * tile - 1);
            wgmma_await<0>();
            release(2 * tile);
            make_weights(tile);
        }
        start_mixing(await_item(2 * tiles - 1));
        wgmma_await<0>();
        pin(out);
    }
    /* The output takes the place of the queries, which the warpgroup's other warps may still be reading. */
    asm volatile("bar.sync %0, %1;" ::"r"(4 + warp / 4), "n"(GROUP_THREADS) : "memory");
    if constexpr (C::IN_TURN) {
        walk.end_split(job, mine, warp * 16 + lane / 4, softmax, out);
        store_output<C>(job, mine, walk.weights, walk.merged, warp * 16, 0, shared.queries);
    } else {
        store_output<C>(job, mine, softmax, out, warp * 16, 0, shared.queries);
    }
}

template <class C>
__global__ void __launch_bounds__(THREADS, 1) flash_attention_paired(const __grid_constant__ attention_job job) {
    if constexpr (HAS_HOPPER) {
        static_assert(C::SLOTS % 2 == 0);
        extern __shared__ __align__(ATOM_BYTES) char memory[];
        auto &shared = *reinterpret_cast<shared_storage<C> *>(memory);
        assignment mine = assignment::find<C, PAIR>(job);
        if (C::IN_TURN) mine.tiles = ceil_div(mine.keys.end, C::KEYS);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        const bool busy = __shfl_sync(ALL_LANES, mine.count, 0) > 0;
        if (threadIdx.x < C::SLOTS) {
            shared.filled[threadIdx.x].init(1);
            shared.drained[threadIdx.x].init(warps_for(mine.cluster_queries) +
                                             warps_for(mine.cluster_queries - C::QUERIES));
            fence_for_async<true>();
        }
        meet_cluster();
        if (warp < 8) {
            claim_registers<240>();
            if (busy) attend<C>(job, mine, shared, warp);
        } else {
            yield_registers<24>();
            if (busy && warp == 8) feed<C>(job, mine, shared);
        }
    }
}

template <class C>
void launch_config(cuda_queue *q, const attention_job &job, int query_blocks) {
    launch_clusters(q, PAIR, flash_attention_paired<C>, dim3(job.kv_heads * PAIR, query_blocks / PAIR, job.splits),
                    THREADS, sizeof(shared_storage<C>), job);
}

template <int DIM>
void launch_narrow(cuda_queue *q, const attention_job &job, int query_blocks) {
    const bool in_turn = job.stripes && job.splits == 1;
    (in_turn ? launch_config<config<DIM, true>> : launch_config<config<DIM>>)(q, job, query_blocks);
}

} // namespace

void launch_paired_attention(cuda_queue *q, const attention_job *job, int query_blocks) {
    switch (cached_head_dim(job->head_dim)) {
    case 64: return launch_narrow<64>(q, *job, query_blocks);
    case 128: return launch_narrow<128>(q, *job, query_blocks);
    case 256: return launch_config<config<256>>(q, *job, query_blocks);
    default: return launch_wide_attention(q, job, query_blocks);
    }
}
