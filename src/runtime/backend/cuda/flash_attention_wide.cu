/* Flash attention on Hopper, for heads of 512 over a bfloat16 KV cache.
 *
 * Tiling:   a thread block takes 64 queries, and each of two warpgroups computes half of their output's dimensions. The
 *           warpgroups alternate on tiles of 32 keys: one scores a tile and passes its softmax weights to the other, so
 *           one multiplies while the other does its softmax. Each has a producer warp. Thread blocks run in clusters of
 *           two, as in flash_attention_paired.cu.
 * Budget:   a tile takes 1,024 cycles of the tensor cores, and 1,340 of shared memory. With keys_from_values it fetches
 *           40 KB in place of 64, and takes 1,150.
 * Numerics: as flash_attention.cu. The softmax's reference maxima are integers, so rescaling rounds nothing. */
#include "runtime/backend/cuda/flash_attention.cuh"

namespace {

struct config {
    static constexpr bool HOPPER = true;
    static constexpr int DIM = 512, OUT_DIM = 256, QUERIES = 64, KEYS = 32;
};

using C = config;
constexpr int PAIR = 2, THREADS = 3 * GROUP_THREADS;
constexpr int TILE_BYTES = C::KEYS * C::DIM * 2, TO_VALUES = PAGE_TOKENS * C::DIM * 2;
constexpr int HELD_STEPS = 10; /* steps of 16 query dimensions that stay in registers */

/* A warpgroup's buffers: the keys of its own tile, and its half of the values of the previous tile and of its own. */
enum { KEYS_SLOT, EARLIER_VALUES, OWN_VALUES, SLOTS };

/* With keys_from_values, a warpgroup's keys are only their rotated parts, and whole tiles of values are shared. */
constexpr int ROTATED_COLS = 2 * ROTATED_DIMS, VALUE_STAGES = 4;
static_assert(ROTATED_DIMS == ATOM_COLS);

template <bool FROM_VALUES>
struct shared_storage {
    char queries[C::QUERIES * C::DIM * 2];
    char keys[2][C::KEYS * (FROM_VALUES ? ROTATED_COLS : C::DIM) * 2];
    std::conditional_t<FROM_VALUES, char[VALUE_STAGES][TILE_BYTES], char[2][2][TILE_BYTES / 2]> values;
    uint4 weights[2][C::KEYS / 16][GROUP_THREADS]; /* from each warpgroup to the other */
    float2 tops[2][GROUP_THREADS];
    barrier filled[2][SLOTS], drained[2][SLOTS];
};

/* The barriers of a tile's shared values. Those of the tiles of each warpgroup are its two slots for values. */
__device__ barrier &of_values(barrier (&barriers)[2][SLOTS], int tile) {
    return barriers[tile % 2][EARLIER_VALUES + tile / 2 % 2];
}

__device__ const char *find_keys(const attention_job &job, const assignment &mine, int tile) {
    const int page_base = job.cache_kind ? mine.s.page_base[1] : mine.s.page_base[0];
    const int position = mine.first_key<C::KEYS>(job, min(tile, mine.tiles - 1));
    return page_keys(job, page_base, position, mine.kv_head, C::DIM) + position % PAGE_TOKENS * C::DIM * 2;
}

/* The producer warp of one warpgroup's tiles, with keys_from_values. */
__device__ void feed(const attention_job &job, const assignment &mine, shared_storage<true> &shared, int group) {
    constexpr int KEY_ATOMS = sizeof shared.keys[0] / ATOM_BYTES, ATOMS_APART = C::DIM / 2 / ATOM_COLS;
    const int blocks = mine.cluster_queries > C::QUERIES ? PAIR : 1, rank = blockIdx.x % PAIR;
    const int bytes = TILE_BYTES / blocks;
    const char *found = nullptr;
    for (int count = 0, tile = group; tile < mine.tiles; count++, tile += 2) {
        if (count % WARP == 0) found = find_keys(job, mine, tile + threadIdx.x % WARP * 2); /* a tile for each lane */
        if (count == 0) await_inputs();
        const char *keys = reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, uint64_t(found), count % WARP));
        if (!elect_one()) continue;
        of_values(shared.drained, tile).await<true>(tile / VALUE_STAGES - 1);
        of_values(shared.filled, tile).expect(TILE_BYTES);
        copy_to_cluster(shared_address(shared.values[tile % VALUE_STAGES]) + rank * bytes,
                        keys + TO_VALUES + rank * bytes, bytes, of_values(shared.filled, tile), blocks);
        shared.drained[group][KEYS_SLOT].await<true>(count - 1);
        shared.filled[group][KEYS_SLOT].expect(sizeof shared.keys[0]);
#pragma unroll 1
        for (int atom = rank; atom < KEY_ATOMS; atom += blocks)
            copy_to_cluster(shared_address(shared.keys[group]) + atom * ATOM_BYTES,
                            keys + atom * ATOMS_APART * ATOM_BYTES, ATOM_BYTES, shared.filled[group][KEYS_SLOT],
                            blocks);
    }
}

/* The producer warp of one warpgroup. */
__device__ void feed(const attention_job &job, const assignment &mine, shared_storage<false> &shared, int group) {
    const int blocks = mine.cluster_queries > C::QUERIES ? PAIR : 1, rank = blockIdx.x % PAIR;
    const auto start = [&](int slot, int count, int bytes) {
        shared.drained[group][slot].await<true>(count - 1);
        shared.filled[group][slot].expect(bytes);
    };
    /* In the swizzled layout, a warpgroup's half of the values of 8 keys is one contiguous run. */
    const auto fetch_values = [&](int slot, int count, const char *keys) {
        constexpr int RUNS = C::KEYS / 8, RUN_BYTES = TILE_BYTES / 2 / RUNS;
        start(slot, count, TILE_BYTES / 2);
#pragma unroll 1
        for (int run = rank; run < RUNS; run += blocks)
            copy_to_cluster(shared_address(shared.values[group][slot - EARLIER_VALUES]) + run * RUN_BYTES,
                            keys + TO_VALUES + (2 * run + group) * RUN_BYTES, RUN_BYTES, shared.filled[group][slot],
                            blocks);
    };
    const char *found = nullptr;
    for (int tile = 0; tile < mine.tiles; tile++) {
        if (tile % WARP == 0) found = find_keys(job, mine, tile + threadIdx.x % WARP);
        if (tile == 0) await_inputs();
        const auto keys_of = [&](int wanted) {
            return reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, uint64_t(found), wanted % WARP));
        };
        const char *keys = keys_of(tile), *next = keys_of(tile + 1);
        if (!elect_one()) continue;
        const auto fetch_keys = [&](int count, const char *from) {
            const int bytes = TILE_BYTES / blocks;
            start(KEYS_SLOT, count, TILE_BYTES);
            copy_to_cluster(shared_address(shared.keys[group]) + rank * bytes, from + rank * bytes, bytes,
                            shared.filled[group][KEYS_SLOT], blocks);
        };
        /* The slots come free in this order: keys, earlier values, own values. */
        const bool is_own = tile % 2 == group;
        if (is_own && tile % WARP == 0) fetch_keys(tile / 2, keys);
        if (!is_own && tile + 1 < mine.tiles && (tile + 1) % WARP) fetch_keys((tile + 1) / 2, next);
        fetch_values(is_own ? OWN_VALUES : EARLIER_VALUES, tile / 2, keys);
    }
}

/* The thread block must outlive the other's last arrivals at its barriers. */
template <bool FROM_VALUES>
__device__ void await_last_releases(const assignment &mine, shared_storage<FROM_VALUES> &shared, int group) {
    const int own = (mine.tiles + 1 - group) / 2;
    barrier(&drained)[SLOTS] = shared.drained[group];
    drained[KEYS_SLOT].template await<true>(own - 1);
    drained[EARLIER_VALUES].template await<true>((FROM_VALUES ? (own + 1) / 2 : mine.tiles - own) - 1);
    drained[OWN_VALUES].template await<true>((FROM_VALUES ? own / 2 : own) - 1);
}

template <bool FROM_VALUES>
__device__ __forceinline__ void attend(const attention_job &job, const assignment &mine,
                                       shared_storage<FROM_VALUES> &shared, int warp) {
    const int lane = threadIdx.x % WARP, thread = threadIdx.x % GROUP_THREADS, group = warp / 4,
              warp_query = warp % 4 * 16;
    online_softmax softmax[2];
    for (int half = 0; half < 2; half++)
        softmax[half].sees = visible_keys(job, mine.s, mine.row(min(warp_query + 8 * half + lane / 4, mine.count - 1)));
    await_inputs();
    load_queries<C>(job, mine, shared.queries);
    asm volatile("bar.sync 1, %0;" ::"n"(2 * GROUP_THREADS) : "memory");
    uint32_t queries[HELD_STEPS][4];
#pragma unroll
    for (int k = 0; k < HELD_STEPS; k++)
        ldmatrix(queries[k],
                 shared_address(shared.queries) + swizzled(C::DIM, warp_query + lane % 16, 2 * k + lane / 16));

    const bool signals = lane < (mine.cluster_queries > C::QUERIES ? PAIR : 1);
    const auto release = [&](barrier &drained) {
        if (signals) drained.arrive_in_block(lane);
    };
    float out[C::OUT_DIM / 2] = {};
    const auto mix = [&](int slot, int tile, uint32_t(&weights)[C::KEYS / 16][4]) {
        constexpr int COLS = FROM_VALUES ? C::DIM : C::OUT_DIM;
        uint64_t b;
        if constexpr (FROM_VALUES) {
            if (slot == EARLIER_VALUES) of_values(shared.filled, tile).template await<true>(tile / VALUE_STAGES);
            b = describe_operand(
                shared_address(shared.values[tile % VALUE_STAGES]) + swizzled(COLS, 0, group * C::OUT_DIM / 8), COLS);
        } else {
            shared.filled[group][slot].template await<true>(tile / 2);
            b = describe_operand(shared_address(shared.values[group][slot - EARLIER_VALUES]), COLS);
        }
        pin(out), pin(weights[0]), pin(weights[1]);
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++)
            wgmma_transposed<C::OUT_DIM>(out, weights[k], b + (swizzled(COLS, 16 * k, 0) >> 4));
        wgmma_commit();
        wgmma_await<0>();
        pin(out);
        release(FROM_VALUES ? of_values(shared.drained, tile) : shared.drained[group][slot]);
    };
    /* Takes the weights from the matching warp of the other warpgroup, and the factors that rescale the output. */
    const auto receive = [&](uint32_t(&weights)[C::KEYS / 16][4], float(&factors)[2]) {
        asm volatile("bar.sync %0, %1;" ::"r"(3 + (warp ^ 4)), "n"(2 * WARP) : "memory");
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++) {
            const uint4 four = shared.weights[group ^ 1][k][thread];
            weights[k][0] = four.x, weights[k][1] = four.y, weights[k][2] = four.z, weights[k][3] = four.w;
        }
        const float2 tops = shared.tops[group ^ 1][thread];
        factors[0] = softmax[0].move_to(tops.x), factors[1] = softmax[1].move_to(tops.y);
    };

    const int tiles = __shfl_sync(ALL_LANES, mine.tiles, 0);
    int tile = group;
#pragma unroll 1
    for (; tile < tiles; tile += 2) {
        float scores[C::KEYS / 2], earlier_factors[2] = {1, 1}, factors[2];
        const uint64_t a = describe_operand(shared_address(shared.queries), C::DIM);
        const uint64_t keys = describe_operand(shared_address(shared.keys[group]), FROM_VALUES ? ROTATED_COLS : C::DIM);
        uint64_t others = keys;
        if constexpr (FROM_VALUES) {
            others = describe_operand(shared_address(shared.values[tile % VALUE_STAGES]), C::DIM);
            of_values(shared.filled, tile).template await<true>(tile / VALUE_STAGES);
        }
        shared.filled[group][KEYS_SLOT].template await<true>(tile / 2);
        wgmma_begin();
        wgmma_first<C::KEYS>(scores, queries[0], keys);
#pragma unroll
        for (int k = 1; k < C::DIM / 16; k++) {
            const int along = swizzled(C::DIM, 0, 2 * k) >> 4, side = 16 * k / (C::DIM / 2),
                      dim = 16 * k % (C::DIM / 2);
            const uint64_t b = FROM_VALUES && dim < ROTATED_DIMS
                                   ? keys + (swizzled(ROTATED_COLS, 0, (side * ROTATED_DIMS + dim) / 8) >> 4)
                                   : others + along;
            if (k < HELD_STEPS)
                wgmma<C::KEYS>(scores, queries[k], b);
            else
                wgmma_shared<C::KEYS>(scores, a + along, b, true);
        }
        wgmma_commit();
        wgmma_await<0>();
        pin(scores);
        release(shared.drained[group][KEYS_SLOT]);

        uint32_t earlier[C::KEYS / 16][4] = {}, own[C::KEYS / 16][4];
        if (tile) receive(earlier, earlier_factors);
        mask_and_raise(softmax, scores, mine.first_key<C::KEYS>(job, tile), job.scale, factors);
        weigh(softmax, scores, job.scale);
#pragma unroll
        for (int i = 0; i < C::KEYS / 4; i++) {
            own[i / 4][i % 4] = pack_pair(scores[2 * i], scores[2 * i + 1]);
            earlier[i / 4][i % 4] =
                as_bits(__hmul2(as_pair(earlier[i / 4][i % 4]), __float2bfloat162_rn(factors[i % 2])));
        }
#pragma unroll
        for (int k = 0; k < C::KEYS / 16; k++)
            shared.weights[group][k][thread] = {own[k][0], own[k][1], own[k][2], own[k][3]};
        shared.tops[group][thread] = {softmax[0].top, softmax[1].top};
        asm volatile("bar.arrive %0, %1;" ::"r"(3 + warp), "n"(2 * WARP) : "memory");

        rescale(out, {earlier_factors[0] * factors[0], earlier_factors[1] * factors[1]});
        if (tile) mix(EARLIER_VALUES, tile - 1, earlier);
        mix(OWN_VALUES, tile, own);
    }
    if (tile == tiles && tiles) {
        uint32_t last[C::KEYS / 16][4];
        float factors[2];
        receive(last, factors);
        rescale(out, factors);
        mix(EARLIER_VALUES, tile - 1, last);
    }

    asm volatile("bar.sync 1, %0;" ::"n"(2 * GROUP_THREADS) : "memory"); /* the queries and the tops have been read */
    shared.tops[group][thread] = {softmax[0].sum, softmax[1].sum};
    asm volatile("bar.sync 1, %0;" ::"n"(2 * GROUP_THREADS) : "memory");
    softmax[0].sum += shared.tops[group ^ 1][thread].x, softmax[1].sum += shared.tops[group ^ 1][thread].y;
    store_output<C>(job, mine, softmax, out, warp_query, group * C::OUT_DIM, shared.queries);
}

template <bool FROM_VALUES>
__global__ void __launch_bounds__(THREADS, 1) flash_attention_wide(const __grid_constant__ attention_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(ATOM_BYTES) char memory[];
    auto &shared = *reinterpret_cast<shared_storage<FROM_VALUES> *>(memory);
    const assignment mine = assignment::find<C, PAIR>(job);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    const bool busy = __shfl_sync(ALL_LANES, mine.count, 0) > 0;
    if (threadIdx.x < 2 * SLOTS) {
        shared.filled[threadIdx.x / SLOTS][threadIdx.x % SLOTS].init(1);
        const int readers = FROM_VALUES && threadIdx.x % SLOTS != KEYS_SLOT ? 8 : 4;
        shared.drained[threadIdx.x / SLOTS][threadIdx.x % SLOTS].init(mine.cluster_queries > C::QUERIES ? readers * PAIR
                                                                                                        : readers);
        fence_for_async<true>();
    }
    meet_cluster();
    if (warp < 8) {
        claim_registers<232>();
        if (busy) attend(job, mine, shared, warp);
    } else {
        yield_registers<40>();
        if (busy && warp < 10) feed(job, mine, shared, warp - 8), await_last_releases(mine, shared, warp - 8);
    }
#endif
}

} // namespace

void launch_wide_attention(cuda_queue *q, const attention_job *job, int query_blocks) {
    const bool from_values = job->keys_from_values;
    launch_clusters(q, PAIR, from_values ? flash_attention_wide<true> : flash_attention_wide<false>,
                    dim3(job->kv_heads * PAIR, query_blocks / PAIR, job->splits), THREADS,
                    from_values ? sizeof(shared_storage<true>) : sizeof(shared_storage<false>), *job);
}
