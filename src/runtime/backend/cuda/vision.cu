/* The vision tower's patch embedding and pooling, and the copy of its features into the text model's embeddings.
 * Tiling:   a thread block takes a row, and a thread 8 of its values.
 * Budget:   memory, once an image.
 * Numerics: float32, in a fixed order. */
#include "runtime/backend/cuda/weight_tiles.cuh"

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
    __shared__ float slots[WARP];
    await_inputs();
    const int token = blockIdx.x, hidden = op.hidden, side = op.side, col = threadIdx.x * 8;
    const int patches_across = op.grid.across, across = patches_across / side;
    const int corner = (token / across * patches_across + token % across) * side;
    vec8 x = {};
    if (col < hidden) {
        for (int patch = 0; patch < side * side; patch++)
            x = x +
                vec8::load(op.residual + size_t(corner + patch / side * patches_across + patch % side) * hidden + col);
        x = x * (sqrtf(hidden) / (side * side));
        if (bias) x = (x + vec8::load(bias + col) * -1) * vec8::load(scale + col);
    }
    const float factor = rsqrtf(block_sum(x.squares(), slots) / hidden + op.epsilon);
    if (col < hidden) (x * factor).store(static_cast<device_bf16 *>(op.out) + size_t(token) * hidden + col);
}

__global__ void __launch_bounds__(HIDDEN_MAX / 8)
    splice_features(const image_extent *row_images, embed_op op, int hidden) {
    await_inputs();
    const size_t at = size_t(blockIdx.x) * hidden + threadIdx.x * 8;
    if (row_images[blockIdx.x].end && threadIdx.x * 8 < hidden)
        vec8::load(static_cast<const device_bf16 *>(op.features) + at).store(op.residual + at);
}

} // namespace

void launch_patches(cuda_queue *q, const device_matrix *positions, const patches_op *op) {
    launch(q, cut_patches, op->grid.across * op->grid.down, row_threads(positions->cols), 0, *op, *positions);
}

void launch_pool(cuda_queue *q, const pool_op *op) {
    launch(q, pool_patches, op->grid.across * op->grid.down / (op->side * op->side), row_threads(op->hidden), 0, *op,
           data_of(op->bias), data_of(op->scale));
}

void launch_splice_features(cuda_queue *q, const image_extent *row_images, int rows, int hidden, const embed_op *op) {
    launch(q, splice_features, rows, row_threads(hidden), 0, row_images, *op, hidden);
}
