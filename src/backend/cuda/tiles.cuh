/* The tiled weight layouts, in which weights are the tall (A) operand of the tensor cores.
 *
 *     [experts, tiles of 128 rows, steps of 64 columns, 4 strips]
 *
 * A strip is one warp's 32 rows: two blocks of 16 rows by 64 columns, then for each group of columns a bfloat16 scale
 * and bias for each row. A block is stored as the lanes need it, in planes of 16 bytes a lane: one plane at 4 bits, two
 * at 8, four at 16. Lane 4g + t holds rows g and g + 8 of a block (halves 0 and 1), and of each the pairs p = 0..7 at
 * columns (8p + 2t, +1).
 *
 * The rows are dealt out so that a lane's results can be stored as they lie: its four rows are four adjacent outputs,
 * or in a gated matrix the gate and up rows of two adjacent outputs.
 *
 * Codes of 2 and 3 bits are kept in 4, and codes of 5 and 6 bits in 8. */
#pragma once

#include "backend/cuda/mma.cuh"

constexpr int PLANE_BYTES = WARP * 16, GROUP_BYTES = 32 * 4;

__host__ __device__ constexpr int layout_bits(matrix_layout layout) {
    return layout == LAYOUT_TILES_4 ? 4 : layout == LAYOUT_TILES_8 ? 8 : 16;
}

__host__ __device__ constexpr int block_bytes(int bits) { return bits / 4 * PLANE_BYTES; }

struct row_place {
    char *strip; /* in the first step */
    int block, g, half;
};

__device__ inline row_place place_row(const device_matrix &w, int expert, int row) {
    const bool up = w.gate && row >= w.rows / 2;
    const int slot = w.gate ? (row - (up ? w.rows / 2 : 0)) * 2 + up : row;
    const size_t first_step = (size_t(expert) * w.tiles + slot / TILE_ROWS) * w.steps;
    return {w.data + (first_step * TILE_STRIPS + slot % TILE_ROWS / 32) * w.strip_bytes, slot / 2 % 2, slot % 32 / 4,
            slot % 2};
}

/* The 32-bit word of a block that holds pair p of a lane's row. A word never mixes rows. The pair's first code is at
 * bit p % (16 / bits) * bits of the low half, and its second at the same place in the high half. */
__device__ inline int word_offset(int bits, int lane, int half, int p) {
    if (bits == 4) return lane * 16 + half * 8 + p / 4 * 4;
    if (bits == 8) return half * PLANE_BYTES + lane * 16 + p / 2 * 4;
    return p / 2 * PLANE_BYTES + lane * 16 + (p % 2 * 2 + half) * 4;
}

/* In a strip. */
__device__ inline int scale_offset(int bits, int group, int g, int block, int half) {
    return 2 * block_bytes(bits) + group * GROUP_BYTES + g * 16 + block * 8 + half * 4;
}

/* (word & mask) ^ flip, in one instruction. */
__device__ inline __nv_bfloat162 masked(uint32_t word, uint32_t mask, uint32_t flip) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flip));
    return as_pair(word);
}

/* Two weights from the codes at the bottom of each half of `word`. A code placed in the mantissa of 128.0 reads as
 * 128 + code, so the codes come out exact and the product rounds once. 8-bit codes come out less 128, which their
 * stored bias allows for. */
template <int BITS>
__device__ uint32_t dequantize_pair(uint32_t word, uint32_t scale_and_bias) {
    constexpr uint32_t PLUS_128 = 0x43004300, MINUS_128 = 0xC300C300, MINUS_256 = 0xC380C380;
    const __nv_bfloat162 codes = BITS == 4
                                     ? __hadd2(masked(word, 0x000F000F, PLUS_128), as_pair(MINUS_128))
                                     : __hadd2(masked(word, 0x007F007F, PLUS_128), masked(word, 0x00800080, MINUS_256));
    const __nv_bfloat162 both = as_pair(scale_and_bias);
    return as_bits(__hfma2(codes, __low2bfloat162(both), __high2bfloat162(both)));
}

__device__ inline uint32_t word_of(uint4 words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/* A lane's share of one strip. */
template <int BITS>
struct strip_share {
    uint4 planes[2 * BITS / 4];
    uint4 scales[2]; /* for the first and the last 32 columns */

    /* Where a lane's parts lie in any strip. */
    struct offsets {
        int planes, scales[2];

        __device__ offsets(int groups, int base = 0) {
            const int lane = threadIdx.x % WARP;
            planes = base + lane * 16;
            for (int i = 0; i < 2; i++) scales[i] = base + scale_offset(BITS, i * (groups - 1), lane / 4, 0, 0);
        }
    };

    __device__ void load(const char *strip, const offsets &at) {
#pragma unroll
        for (int i = 0; i < 2 * BITS / 4; i++)
            planes[i] = *reinterpret_cast<const uint4 *>(strip + at.planes + i * PLANE_BYTES);
        if constexpr (BITS < 16)
            for (int i = 0; i < 2; i++) scales[i] = *reinterpret_cast<const uint4 *>(strip + at.scales[i]);
    }

    /* A block's A operand for columns 16k to 16k + 15. */
    __device__ void operand(int block, int k, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int half = i % 2, p = 2 * k + i / 2, at = block * block_bytes(BITS) + word_offset(BITS, 0, half, p);
            a[i] = word_of(planes[at / PLANE_BYTES], at % PLANE_BYTES / 4);
            if constexpr (BITS < 16)
                a[i] = dequantize_pair<BITS>(a[i] >> p % (16 / BITS) * BITS, word_of(scales[k / 2], 2 * block + half));
        }
    }
};

/* Eight weights of a row, from column 8 * piece on, in any layout. */
__device__ inline eight read_weights(const device_matrix &w, int row, int piece) {
    if (w.layout == LAYOUT_PLAIN)
        return eight::load(reinterpret_cast<device_bf16 *>(w.data) + size_t(row) * w.cols + piece * 8);
    const int bits = layout_bits(w.layout), p = piece % 8;
    const row_place at = place_row(w, 0, row);
    const char *strip = at.strip + size_t(piece / 8) * TILE_STRIPS * w.strip_bytes;
    const auto word_at = [&](int offset) { return *reinterpret_cast<const uint32_t *>(strip + offset); };
    eight result;
    for (int t = 0; t < 4; t++) {
        uint32_t pair = word_at(at.block * block_bytes(bits) + word_offset(bits, at.g * 4 + t, at.half, p)) >>
                        p % (16 / bits) * bits;
        if (bits < 16) {
            const uint32_t scale_and_bias =
                word_at(scale_offset(bits, p / 4 * (w.groups - 1), at.g, at.block, at.half));
            pair = bits == 4 ? dequantize_pair<4>(pair, scale_and_bias) : dequantize_pair<8>(pair, scale_and_bias);
        }
        result.v[2 * t] = unpack_pair(pair).x;
        result.v[2 * t + 1] = unpack_pair(pair).y;
    }
    return result;
}
