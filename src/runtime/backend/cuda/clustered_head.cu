/* One row's logits for the tokens of its best clusters, in place of the LM head's GEMV.
 * Tiling:   a thread block takes a cluster, and counts those that beat it. If it is kept, 8 lanes take each of its
 *           tokens; otherwise it masks them.
 * Budget:   latency. With 32 of 2,048 clusters it reads a 64th of the weights, 2 MB of 134 at a width of 256.
 * Numerics: float32, in a fixed order. */
#include "runtime/backend/cuda/weight_tiles.cuh"

namespace {

constexpr int THREADS = 256, TOKEN_LANES = 8;

__device__ int rank_of(const head_clusters &clusters, int own) {
    __shared__ float slots[WARP];
    const auto score = [&](int cluster) {
        const uint16_t bits = static_cast<const uint16_t *>(clusters.scores)[cluster];
        return __uint_as_float(uint32_t(bits) << 16);
    };
    const float bar = score(own);
    float ahead = 0;
    for (int other = threadIdx.x; other < int(clusters.count); other += THREADS)
        ahead += score(other) > bar || (score(other) == bar && other < own);
    return int(block_sum(ahead, slots));
}

__global__ void __launch_bounds__(THREADS)
    cluster_logits(device_matrix w, head_clusters clusters, const device_bf16 *x, float *logits) {
    const int size = w.rows / int(clusters.count), lane = threadIdx.x % TOKEN_LANES;
    const uint32_t *tokens = clusters.tokens + blockIdx.x * size;
    await_inputs();
    if (rank_of(clusters, blockIdx.x) >= int(clusters.kept)) {
        for (int i = threadIdx.x; i < size; i += THREADS) logits[tokens[i]] = MASKED_LOGIT;
        return;
    }
    for (int first = 0; first < size; first += THREADS / TOKEN_LANES) {
        /* Lanes past the cluster's end repeat its last token, so that whole warps reach the shuffles. */
        const int token = tokens[min(first + int(threadIdx.x) / TOKEN_LANES, size - 1)];
        float sum = 0;
        for (int piece = lane; piece < w.cols / 8; piece += TOKEN_LANES) {
            const vec8 products = read_weights(w, token, piece) * vec8::load(x + piece * 8);
            for (float product : products.v) sum += product;
        }
        for (int step = TOKEN_LANES / 2; step; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
        if (lane == 0) logits[token] = sum;
    }
}

} // namespace

void launch_cluster_logits(cuda_queue *q, const device_matrix *w, const head_clusters *clusters, const device_bf16 *x,
                           float *logits) {
    launch(q, cluster_logits, clusters->count, THREADS, 0, *w, *clusters, x, logits);
}
