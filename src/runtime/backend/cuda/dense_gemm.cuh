/* What the dense wgmma GEMMs share: clusters of two thread blocks that multicast x, and the epilogue. */
#pragma once

#include <cuda.h>

#include "runtime/backend/cuda/weight_tiles.cuh"

constexpr int PAIR = 2;

inline int paired(int count) { return ceil_div(count, PAIR) * PAIR; }

/* Makes the TMA descriptor of x. Rows and columns past its ends read as zeros. */
inline void map_rows(cuda_queue *q, const gemm_job &job, int box_rows, CUtensorMap *map) {
    static const auto encode = [] {
        void *function = nullptr;
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t size[] = {cuuint64_t(job.w.cols), cuuint64_t(job.rows)}, pitch = job.w.cols * sizeof *job.x;
    const cuuint32_t box[] = {TILE_COLS, cuuint32_t(box_rows)}, strides[] = {1, 1};
    if (!encode || encode(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<device_bf16 *>(job.x), size, &pitch, box,
                          strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        queue_note(q, cudaErrorInvalidValue);
}

/* Copies one step of x, from `row` on, to the same address in both thread blocks of the cluster. */
__device__ inline void multicast_box(uint32_t to, const CUtensorMap &x, int step, int row, barrier &filled) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&x), "r"(step * TILE_COLS), "r"(row), "r"(shared_address(&filled)), "h"(uint16_t((1 << PAIR) - 1))
                 : "memory");
}

/* The epilogue. A lane has the tile's rows `slot` and `slot` + 1, for a quarter of the chunk's rows. */
template <matrix_layout LAYOUT, int N>
__device__ void store_results(const gemm_job &job, int slot, int first_row, int split,
                              const sum_type<LAYOUT> (&sums)[N / 2], const float (&x_scales)[N / WARP]) {
    const int rows = slot < job.w.rows ? job.rows - first_row : 0;
    const activation gate = job.w.gate;
    const int output = gate ? slot / 2 : slot, second = gate ? output + job.w.rows / 2 : min(slot + 1, job.w.rows - 1);
    const float2 bias = job.bias && split == 0 && rows > 0 ? float2{job.bias[output], job.bias[second]} : float2{};
    float2 gains = {sum_gain(LAYOUT), sum_gain(LAYOUT)};
    if constexpr (LAYOUT == LAYOUT_TILES_INT8) gains = *reinterpret_cast<const float2 *>(job.w.row_scales + slot);
    const auto for_each_row = [&](uint32_t value_bytes, auto store) {
        const uint32_t row_bytes = job.y_pitch * value_bytes;
        char *y =
            static_cast<char *>(job.y) + (size_t(split) * job.rows + first_row) * row_bytes + output * value_bytes;
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            const int row = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
            const float scale = LAYOUT == LAYOUT_TILES_INT8
                                    ? __shfl_sync(ALL_LANES, x_scales[row / WARP], row % WARP + threadIdx.x % 4 * 2)
                                    : 1;
            store(row < rows, y + uint64_t(row_bytes) * row, fmaf(sums[at] * scale, gains.x, bias.x),
                  fmaf(sums[at + 2] * scale, gains.y, bias.y));
        }
    };
    /* With an `if`, the compiler branches around each store, and no two rows' arithmetic overlaps. */
#define STORE_IF(instruction, ...)                                                                                     \
    asm volatile("{\n.reg .pred real;\nsetp.ne.b32 real, %0, 0;\n@real " instruction ";\n}" ::"r"(int(real)), "l"(to), \
                 __VA_ARGS__)
    if (job.y_is_f32)
        for_each_row(4, [](bool real, char *to, float a, float b) {
            STORE_IF("st.global.cs.v2.f32 [%1], {%2, %3}", "f"(a), "f"(b));
        });
    else if (gate)
        for_each_row(2, [&](bool real, char *to, float a, float b) {
            STORE_IF("st.global.b16 [%1], %2", "h"(narrow(activate(gate, a) * b)));
        });
    else
        for_each_row(
            2, [](bool real, char *to, float a, float b) { STORE_IF("st.global.b32 [%1], %2", "r"(pack_pair(a, b))); });
#undef STORE_IF
}
