/* The tiled weight layouts and their dequantization. Weights are the A operand of the tensor cores.
 *
 *     [experts, tiles of 128 rows, steps of 64 columns, 4 strips]
 *
 * A strip is one warp's 32 rows: two fragments of 16 rows by 64 columns, then for each group of columns a bfloat16
 * scale and bias for each row. A fragment is stored as the lanes need it, in planes of 16 bytes a lane: one plane at 4
 * bits, two at 8, four at 16. Lane 4g + t holds rows g and g + 8 of a fragment (halves 0 and 1), and of each row the
 * pairs p = 0..7 at columns 8p + 2t and 8p + 2t + 1.
 *
 * Rows are permuted so that the epilogue needs no shuffle: a lane's four rows are four adjacent outputs, or in a gated
 * matrix the gate and up rows of two adjacent outputs.
 *
 * Codes of 2 and 3 bits are kept in 4, and codes of 5 and 6 bits in 8. Floating-point codes have no bias: in its place
 * is a second scale, and the two scales alternate every 16 columns. */
#pragma once

#include <type_traits>

#include "runtime/backend/cuda/mma.cuh"

constexpr int PLANE_BYTES = WARP * 16, GROUP_BYTES = 32 * 4;

__host__ __device__ constexpr bool has_float_codes(matrix_layout layout) {
    return layout == LAYOUT_TILES_E2M1 || layout == LAYOUT_TILES_E4M3;
}

/* A code is unpacked by masking alone. In the low bits of a bfloat16 an integer reads as its value times 2^-133, and in
 * the low bits of the exponent a floating-point code as its value times 2^-126 (E2M1) or 2^-120 (E4M3). The stored
 * scale undoes that, except for CODE_HEADROOM, which would overflow it. The epilogue multiplies by that. */
constexpr float CODE_HEADROOM = 0x1p16f;
__host__ __device__ constexpr float scale_gain(matrix_layout layout) {
    return (layout == LAYOUT_TILES_E2M1 ? 0x1p126 : layout == LAYOUT_TILES_E4M3 ? 0x1p120 : 0x1p133) / CODE_HEADROOM;
}

__host__ __device__ constexpr float sum_gain(matrix_layout layout) {
    return LAYOUT_BITS(layout) < 16 ? CODE_HEADROOM : 1;
}

template <matrix_layout LAYOUT>
using sum_type = std::conditional_t<LAYOUT == LAYOUT_TILES_INT8, int, float>;

template <matrix_layout LAYOUT>
__device__ float4 true_sums(float4 sums) {
    constexpr float GAIN = sum_gain(LAYOUT);
    return {sums.x * GAIN, sums.y * GAIN, sums.z * GAIN, sums.w * GAIN};
}

/* Calls `action` with a tiled layout as a constant. INT8 is left out: the few kernels that take it name it. */
template <matrix_layout LAYOUT>
struct layout_constant {
    static constexpr matrix_layout value = LAYOUT;
};

#pragma nv_exec_check_disable
template <class Action>
__host__ __device__ auto with_layout(matrix_layout layout, Action action) {
    switch (layout) {
    case LAYOUT_TILES_4: return action(layout_constant<LAYOUT_TILES_4>());
    case LAYOUT_TILES_8: return action(layout_constant<LAYOUT_TILES_8>());
    case LAYOUT_TILES_E2M1: return action(layout_constant<LAYOUT_TILES_E2M1>());
    case LAYOUT_TILES_E4M3: return action(layout_constant<LAYOUT_TILES_E4M3>());
    default: return action(layout_constant<LAYOUT_TILES_16>());
    }
}

__host__ __device__ constexpr int frag_bytes(int bits) { return bits / 4 * PLANE_BYTES; }

__device__ inline int step_bytes(const device_matrix &w) { return TILE_STRIPS * w.strip_bytes; }

__host__ __device__ constexpr int most_step_bytes(matrix_layout layout) {
    return TILE_STRIPS * (2 * frag_bytes(LAYOUT_BITS(layout)) + (LAYOUT_BITS(layout) < 16 ? 2 * GROUP_BYTES : 0));
}

__device__ inline char *first_step(const device_matrix &w, int expert, int tile) {
    return w.data + (size_t(expert) * w.tiles + tile) * w.steps * step_bytes(w);
}

struct row_place {
    char *strip; /* in the first step */
    int frag, g, half;
};

/* A row's number in the tiles' order of rows. */
__device__ inline int slot_of_row(const device_matrix &w, int row) {
    const bool up = w.gate && row >= w.rows / 2;
    return w.gate ? (row - (up ? w.rows / 2 : 0)) * 2 + up : row;
}

__device__ inline row_place place_row(const device_matrix &w, int expert, int row) {
    const int slot = slot_of_row(w, row);
    return {first_step(w, expert, slot / TILE_ROWS) + slot % TILE_ROWS / 32 * w.strip_bytes, slot / 2 % 2,
            slot % 32 / 4, slot % 2};
}

/* The offset in a fragment of the word that holds pair p of a lane's row. A word never mixes rows. The pair's first
 * code is at bit p % (16 / bits) * bits of the low half, and its second at the same place in the high half. E2M1 codes
 * are spread over their half instead: see place_code. */
__device__ inline int word_offset(int bits, int lane, int half, int p) {
    if (bits == 4) return lane * 16 + half * 8 + p / 4 * 4;
    if (bits == 8) return half * PLANE_BYTES + lane * 16 + p / 2 * 4;
    return p / 2 * PLANE_BYTES + lane * 16 + (p % 2 * 2 + half) * 4;
}

/* Places pair p's code in a half word. Three of E2M1's four codes lie so that one shift and mask makes a bfloat16. */
__device__ inline uint32_t place_code(matrix_layout layout, uint32_t code, int p) {
    const int bits = LAYOUT_BITS(layout), slot = p % (16 / bits);
    if (layout != LAYOUT_TILES_E2M1) return code << slot * bits;
    if (slot < 3) return ((code & 8) << 12 | (code & 7) << 6) >> 3 * slot;
    return (code & 12) << 11 | (code & 3) << 10;
}

/* The offset in a strip of one row's scale and bias. */
__device__ inline int scale_offset(int bits, int group, int g, int frag, int half) {
    return 2 * frag_bytes(bits) + group * GROUP_BYTES + g * 16 + frag * 8 + half * 4;
}

/* Dequantizes pair p in one multiply-add, which rounds once. Subnormals are spaced like the first normal numbers, so a
 * whole low byte reads as an integer. The byte's upper four bits need no shift, only a sixteenth of the scale. */
template <int BITS>
__device__ uint32_t dequantize_pair(uint32_t word, int p, uint32_t scale_and_bias) {
    constexpr uint32_t SIXTEENTH_AND_ONE = 0x3F803D80;
    __nv_bfloat162 factors = as_pair(scale_and_bias);
    uint32_t codes;
    if constexpr (BITS == 8) {
        codes = __byte_perm(word, 0, p % 2 ? 0x4341 : 0x4240);
    } else {
        codes = word >> p % 4 / 2 * 8 & (p % 2 ? 0x00F000F0 : 0x000F000F);
        if (p % 2) factors = __hmul2_rn(factors, as_pair(SIXTEENTH_AND_ONE));
    }
    return as_bits(__hfma2(as_pair(codes), __low2bfloat162(factors), __high2bfloat162(factors)));
}

template <matrix_layout LAYOUT>
__device__ uint32_t widen_float_codes(uint32_t word, int p) {
    constexpr uint32_t SIGNS = 0x80008000;
    if constexpr (LAYOUT == LAYOUT_TILES_E4M3)
        return p % 2 ? (word & SIGNS) | (word >> 4 & 0x07F007F0) : (word << 8 & SIGNS) | (word << 4 & 0x07F007F0);
    else if (p % 4 < 3)
        return word << p % 4 * 3 & 0x81C081C0;
    else
        return (word << 1 & SIGNS) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00C000C0);
}

/* Dequantizes pair p of a row's step, from the word that holds it and the word of scales for its columns. */
template <matrix_layout LAYOUT>
__device__ uint32_t weight_pair(uint32_t word, int p, uint32_t factors) {
    constexpr int BITS = LAYOUT_BITS(LAYOUT);
    if constexpr (has_float_codes(LAYOUT)) {
        const __nv_bfloat162 scale = p / 2 % 2 ? __high2bfloat162(as_pair(factors)) : __low2bfloat162(as_pair(factors));
        return as_bits(__hmul2(as_pair(widen_float_codes<LAYOUT>(word, p)), scale));
    } else if constexpr (BITS < 16) {
        return dequantize_pair<BITS>(word, p, factors);
    } else {
        return word;
    }
}

__device__ inline uint32_t word_of(uint4 words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

__device__ inline uint32_t word_of(uint2 words, int index) { return index == 0 ? words.x : words.y; }

/* A lane's registers for one strip: for both of its fragments, or for one. */
template <matrix_layout LAYOUT, int FRAGS = 2>
struct strip_share {
    static constexpr int BITS = LAYOUT_BITS(LAYOUT), PLANES = FRAGS * BITS / 4;
    using factors = std::conditional_t<FRAGS == 2, uint4, uint2>;
    uint4 planes[PLANES];
    factors scales[2]; /* for the first and the last 32 columns */

    /* Where a lane's parts lie in any strip. */
    struct offsets {
        int planes, scales[2];

        __device__ offsets(int groups, int base = 0, int lane = threadIdx.x % WARP, int frag = 0) {
            planes = base + frag * frag_bytes(BITS) + lane * 16;
            for (int i = 0; i < 2; i++) scales[i] = base + scale_offset(BITS, i * (groups - 1), lane / 4, frag, 0);
        }
    };

    __device__ void load_plane(const char *strip, const offsets &at, int i) {
        planes[i] = *reinterpret_cast<const uint4 *>(strip + at.planes + i * PLANE_BYTES);
    }
    __device__ void load(const char *strip, const offsets &at) {
#pragma unroll
        for (int i = 0; i < PLANES; i++) load_plane(strip, at, i);
        if constexpr (BITS < 16)
            for (int i = 0; i < 2; i++) scales[i] = *reinterpret_cast<const factors *>(strip + at.scales[i]);
    }

    /* Keeps the compiler from dequantizing an operand before this point. */
    __device__ void pin() {
        static_assert(BITS < 16 && FRAGS == 1);
        for (factors &words : scales) asm volatile("" : "+r"(words.x), "+r"(words.y));
    }

    /* A fragment's A operand for columns 16k to 16k + 15. */
    __device__ void operand(int frag, int k, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int half = i % 2, p = 2 * k + i / 2, at = frag * frag_bytes(BITS) + word_offset(BITS, 0, half, p);
            a[i] = word_of(planes[at / PLANE_BYTES], at % PLANE_BYTES / 4);
            if constexpr (BITS < 16) a[i] = weight_pair<LAYOUT>(a[i], p, word_of(scales[k / 2], 2 * frag + half));
        }
    }
};

/* One step of a strip, in mma.sync, times GROUPS groups of 8 rows of x, which lie in shared memory `pitch` apart. */
template <matrix_layout LAYOUT, int GROUPS>
__device__ void multiply_padded_step(float (&sums)[GROUPS][2][4], const char *step,
                                     const typename strip_share<LAYOUT>::offsets &own, const device_bf16 *x,
                                     int pitch) {
    const int lane = threadIdx.x % WARP;
    strip_share<LAYOUT> share;
    share.load(step, own);
    uint32_t a[4], b[GROUPS][4];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int k = i / 2, frag = i % 2;
        share.operand(frag, k, a);
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
            if (i % 4 == 0) ldmatrix(b[n], shared_address(x + (8 * n + lane % 8) * pitch + 16 * k + lane / 8 * 8));
            mma(sums[n][frag], a, b[n][k % 2 * 2], b[n][k % 2 * 2 + 1]);
        }
    }
}

/* From one such group, a lane's four results for row lane % 4 * 2 + odd. */
template <matrix_layout LAYOUT>
__device__ float4 row_sums(const float (&sums)[2][4], int odd) {
    return true_sums<LAYOUT>({sums[0][odd], sums[0][odd + 2], sums[1][odd], sums[1][odd + 2]});
}

/* Reads eight weights of a row, from column 8 * piece on, in any layout. */
__device__ inline vec8 read_weights(const device_matrix &w, int row, int piece, int expert = 0) {
    if (w.layout == LAYOUT_PLAIN)
        return vec8::load(reinterpret_cast<device_bf16 *>(w.data) + size_t(row) * w.cols + piece * 8);
    const int bits = LAYOUT_BITS(w.layout), p = piece % 8;
    const row_place at = place_row(w, expert, row);
    const char *strip = at.strip + size_t(piece / 8) * step_bytes(w);
    const auto word_at = [&](int offset) { return *reinterpret_cast<const uint32_t *>(strip + offset); };
    const uint32_t factors =
        bits < 16 ? word_at(scale_offset(bits, p / 4 * (w.groups - 1), at.g, at.frag, at.half)) : 0;
    vec8 result;
    for (int t = 0; t < 4; t++) {
        const uint32_t word = word_at(at.frag * frag_bytes(bits) + word_offset(bits, at.g * 4 + t, at.half, p));
        const float2 pair = unpack_pair(
            with_layout(w.layout, [&](auto layout) { return weight_pair<decltype(layout)::value>(word, p, factors); }));
        result.v[2 * t] = pair.x;
        result.v[2 * t + 1] = pair.y;
    }
    return bits < 16 ? result * CODE_HEADROOM : result;
}
