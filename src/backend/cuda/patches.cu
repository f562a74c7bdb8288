/* What images need beside the text model's kernels: the two ends of a vision tower, its rotation, and the splice.
 * Tiling:   a block takes a row, and a thread 8 of its values. The rotation gives a warp one head of one row.
 * Budget:   memory. The rotation runs in every layer: 2,520 patches of 48 heads of 72 are 35 MB, read and written.
 * Numerics: float32, in a fixed order. */
#include "backend/cuda/pages.cuh"
#include "backend/cuda/tiles.cuh"

namespace {

__global__ void __launch_bounds__(HIDDEN_MAX / 8) cut_patches(patches_op op, device_matrix positions) {
    await_inputs();
    const int row = blockIdx.x, across = op.grid.across, x = row % across, y = row / across;
    const int side = op.side, run = side * CHANNELS;
    device_bf16 *values = static_cast<device_bf16 *>(op.values) + size_t(row) * side * run;
    for (int i = threadIdx.x; i < side * run; i += blockDim.x) {
        const int level = op.pixels[(size_t(y * side + i / run) * across + x) * run + i % run];
        values[i] = device_bf16(pack_pair(float(2 * level - 255) / 255, 0));
    }
    if (threadIdx.x * 8 < positions.cols)
        (read_weights(positions, x, threadIdx.x) + read_weights(positions, positions.rows / 2 + y, threadIdx.x))
            .store(op.residual + size_t(row) * positions.cols + threadIdx.x * 8);
}

__global__ void __launch_bounds__(HIDDEN_MAX / 8) pool_patches(pool_op op, const float *bias, const float *scale) {
    __shared__ float2 slots[WARP];
    await_inputs();
    const int token = blockIdx.x, hidden = op.hidden, side = op.side, col = threadIdx.x * 8;
    const int patches_across = op.grid.across, across = patches_across / side;
    const int corner = (token / across * patches_across + token % across) * side;
    eight x = {};
    if (col < hidden) {
        for (int patch = 0; patch < side * side; patch++)
            x = x +
                eight::load(op.residual + size_t(corner + patch / side * patches_across + patch % side) * hidden + col);
        x = x * (sqrtf(hidden) / (side * side));
        if (bias) x = (x + eight::load(bias + col) * -1) * eight::load(scale + col);
    }
    const float factor = rsqrtf(block_sum({x.squares(), 0}, slots).x / hidden + op.epsilon);
    if (col < hidden) (x * factor).store(static_cast<device_bf16 *>(op.out) + size_t(token) * hidden + col);
}

constexpr int ROTATE_WARPS = 8;

struct grid_rotation {
    const device_bf16 *qkv;
    const float *q_norm, *k_norm, *frequencies;
    float epsilon;
    int across;
    bool normalize_values, values_from_keys;
};

/* A lane takes two adjacent dimensions at a time, and their partners a quarter of the head on. */
__global__ void __launch_bounds__(ROTATE_WARPS *WARP)
    rotate_grid_and_cache(attention_job job, grid_rotation op, int cached_dim) {
    const int row = blockIdx.x, head = blockIdx.y * ROTATE_WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const device_span &s = job.work.spans[job.work.row_spans[row]];
    await_inputs();
    if (head >= job.heads + 2 * job.kv_heads) return;

    const bool is_query = head < job.heads, is_value = head >= job.heads + job.kv_heads;
    const int stored_heads = job.heads + (op.values_from_keys ? 1 : 2) * job.kv_heads, quarter = job.head_dim / 4;
    const device_bf16 *from =
        op.qkv + (size_t(row) * stored_heads + head - (head < stored_heads ? 0 : job.kv_heads)) * job.head_dim;
    const auto pair_at = [&](int dim) { return unpack_pair(*reinterpret_cast<const uint32_t *>(from + dim)); };
    float squares = 0;
    for (int dim = 2 * lane; dim < job.head_dim; dim += 2 * WARP) {
        const float2 x = pair_at(dim);
        squares += x.x * x.x + x.y * x.y;
    }
    const float *norm = is_query ? op.q_norm : is_value ? nullptr : op.k_norm;
    const bool normalize = is_value ? op.normalize_values : norm != nullptr;
    const float factor = normalize ? rsqrtf(warp_sum(squares) / job.head_dim + op.epsilon) : 1;

    const int position = s.position + row - s.first_row;
    char *to = is_query ? reinterpret_cast<char *>(job.queries + (size_t(row) * job.heads + head) * job.head_dim)
                        : page_keys(job, s.page_base[job.cache_kind], position, (head - job.heads) % job.kv_heads,
                                    cached_dim) +
                              is_value * PAGE_TOKENS * cached_dim * sizeof(device_bf16);
    for (int at = 2 * lane; at < 2 * quarter; at += 2 * WARP) {
        const int axis = at / quarter, wave = at % quarter, dims[2] = {at + axis * quarter, at + (axis + 1) * quarter};
        const float place = axis ? position / op.across : position % op.across;
        float x[2][2];
        for (int side = 0; side < 2; side++) {
            const float2 pair = pair_at(dims[side]);
            x[side][0] = pair.x * factor * (norm ? norm[dims[side]] : 1);
            x[side][1] = pair.y * factor * (norm ? norm[dims[side] + 1] : 1);
        }
        for (int i = 0; i < 2; i++) {
            if (is_value)
                x[0][i] = finite(x[0][i]), x[1][i] = finite(x[1][i]);
            else
                rotate(x[0][i], x[1][i], __fmul_rn(place, op.frequencies[wave + i]));
        }
        for (int side = 0; side < 2; side++) {
            const int dim = dims[side];
            *reinterpret_cast<uint32_t *>(
                to + (is_query ? dim * 2 : swizzled(cached_dim, position % PAGE_TOKENS, dim / 8) + dim % 8 * 2)) =
                pack_pair(x[side][0], x[side][1]);
        }
    }
}

__global__ void __launch_bounds__(HIDDEN_MAX / 8)
    splice_features(const image_extent *row_images, embed_op op, int hidden) {
    await_inputs();
    const size_t at = size_t(blockIdx.x) * hidden + threadIdx.x * 8;
    if (row_images[blockIdx.x].end && threadIdx.x * 8 < hidden)
        eight::load(static_cast<const device_bf16 *>(op.features) + at).store(op.residual + at);
}

} // namespace

void launch_patches(cuda_queue *q, const device_matrix *positions, const patches_op *op) {
    launch(q, cut_patches, op->grid.across * op->grid.down, row_threads(positions->cols), 0, *op, *positions);
}

void launch_pool(cuda_queue *q, const pool_op *op) {
    launch(q, pool_patches, op->grid.across * op->grid.down / (op->side * op->side), row_threads(op->hidden), 0, *op,
           data_of(op->bias), data_of(op->scale));
}

void launch_rotate_grid_and_cache(cuda_queue *q, const attention_job *job, const attention_op *op) {
    const attention_shape &shape = *op->shape;
    const grid_rotation rotation = {static_cast<const device_bf16 *>(op->qkv),
                                    data_of(shape.q_norm),
                                    data_of(shape.k_norm),
                                    shape.frequencies->data,
                                    op->epsilon,
                                    int(op->grid_across),
                                    shape.normalize_values,
                                    shape.values_from_keys};
    launch(q, rotate_grid_and_cache, dim3(job->work.rows, ceil_div(job->heads + 2 * job->kv_heads, ROTATE_WARPS)),
           ROTATE_WARPS * WARP, 0, *job, rotation, cached_head_dim(shape.head_dim));
}

void launch_splice_features(cuda_queue *q, const image_extent *row_images, int rows, int hidden, const embed_op *op) {
    launch(q, splice_features, rows, row_threads(hidden), 0, row_images, *op, hidden);
}
