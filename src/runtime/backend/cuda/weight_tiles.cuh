/* The tiled weight layouts and their dequantization. Weights are the A operand of the tensor cores.
 *
 *     [experts, tiles of 128 rows, steps of 64 columns, 4 strips]
 *
 * A strip is one warp's 32 rows: two fragments of 16 rows by 64 columns, then for each group of columns a bfloat16
 * scale and bias for each row. A fragment is stored as the lanes need it, a word a lane for each bit of a code, in
 * planes of four words a lane, and then of two and of one. Lane 4g + t holds rows g and g + 8 of a fragment (halves 0
 * and 1), and of each row the pairs p = 0..7 at columns 8p + 2t and 8p + 2t + 1.
 *
 * Rows are permuted so that the epilogue needs no shuffle: a lane's four rows are four adjacent outputs, or in a gated
 * matrix the gate and up rows of two adjacent outputs.
 *
 * In registers a code has a field of 4 or 8 bits. Narrower codes leave the top of their fields spare, and a fragment's
 * last words are stored there, so a few shifts and masks restore them.
 *
 * Floating-point codes have no bias: in its place is a second scale, and the two scales alternate every 16 columns.
 * The fine layouts, of GGUF's Q2_K, Q3_K and Q6_K, have a scale and a bias for every 16 columns. A word then holds the
 * scales of both halves, and the biases follow all the scales. They are left out if the middle code stands for zero. */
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

template <matrix_layout LAYOUT>
struct layout_constant {
    static constexpr matrix_layout value = LAYOUT;
};

/* Calls `action` with `layout` as a constant. It is one of those listed. */
#pragma nv_exec_check_disable
template <matrix_layout FIRST, matrix_layout... OTHERS, class Action>
__host__ __device__ __forceinline__ auto with_one_of(matrix_layout layout, Action action) {
    if constexpr (sizeof...(OTHERS) > 0)
        if (layout != FIRST) return with_one_of<OTHERS...>(layout, action);
    return action(layout_constant<FIRST>());
}

/* A GEMM's epilogue is most of its code, so it is compiled only for these layouts. Within it, with_own_layout chooses
 * the main loop. INT8 is left out: the few kernels that take it name it. */
template <class Action>
auto with_kernel_layout(matrix_layout layout, Action action) {
    return with_one_of<LAYOUT_TILES_4, LAYOUT_TILES_8, LAYOUT_TILES_E2M1, LAYOUT_TILES_E4M3, LAYOUT_TILES_16>(
        KERNEL_LAYOUT(layout), action);
}

#pragma nv_exec_check_disable
template <matrix_layout KERNEL, class Action>
__host__ __device__ __forceinline__ auto with_own_layout(matrix_layout layout, Action action) {
    if constexpr (KERNEL == LAYOUT_TILES_4)
        return with_one_of<KERNEL, LAYOUT_TILES_3, LAYOUT_TILES_2, LAYOUT_FINE_3, LAYOUT_FINE_2>(layout, action);
    else if constexpr (KERNEL == LAYOUT_TILES_8)
        return with_one_of<KERNEL, LAYOUT_TILES_6, LAYOUT_TILES_5, LAYOUT_FINE_6>(layout, action);
    else
        return action(layout_constant<KERNEL>());
}

/* For a small kernel, which is compiled for every tiled layout. */
template <class Action>
auto with_layout(matrix_layout layout, Action action) {
    return with_kernel_layout(layout,
                              [&](auto kernel) { return with_own_layout<decltype(kernel)::value>(layout, action); });
}

__host__ __device__ constexpr int frag_bytes(int bits) { return bits * WARP * 4; }

__device__ inline int step_bytes(const device_matrix &w) { return TILE_STRIPS * w.strip_bytes; }

/* Of any layout that has this one's width in registers. */
__host__ __device__ constexpr int most_step_bytes(matrix_layout layout) {
    return TILE_STRIPS * (2 * frag_bytes(LAYOUT_BITS(layout)) + (LAYOUT_BITS(layout) < 16 ? 2 * GROUP_BYTES : 0));
}

__device__ inline char *first_step(const device_matrix &w, int expert, int tile) {
    const size_t tile_bytes = size_t(w.steps) * step_bytes(w);
    return (w.experts ? w.experts[expert] : w.data + expert * w.tiles * tile_bytes) + tile * tile_bytes;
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

/* Which of a lane's words holds pair p of a row, in fields of `bits`. A word never mixes rows. The pair's first code is
 * at bit p % (16 / bits) * bits of the low half, and its second at the same place in the high half. E2M1 codes are
 * spread over their half instead: see place_code. */
__device__ inline int word_number(int bits, int half, int p) {
    return bits == 16 ? 2 * p + half : half * bits / 2 + p * bits / 16;
}

/* The offset in a fragment of a lane's stored word. */
__device__ inline int word_offset(int code_bits, int lane, int word) {
    const int plane_words = word < code_bits / 4 * 4 ? 4 : word < code_bits / 2 * 2 ? 2 : 1;
    const int index = word & (plane_words - 1);
    return frag_bytes(word - index) + (lane * plane_words + index) * 4;
}

/* Calls part(stored word, shift, mask) for each part of a lane's word: its bits under `mask` are stored shifted left.
 */
template <class Part>
__device__ __forceinline__ void for_each_part(matrix_layout layout, int word, Part part) {
    const int bits = CODE_BITS(layout), spare = LAYOUT_BITS(layout) - bits, first = (word - bits) * bits;
    const uint32_t fields = LAYOUT_BITS(layout) == 4 ? 0x11111111 : 0x01010101;
    if (word < bits) return part(word, 0, spare ? ((1 << bits) - 1) * fields : ~0u);
#pragma unroll
    for (int stored = 0; stored < 6; stored++) {
        const int from = max(first, stored * spare) - first, to = min(first + bits, (stored + 1) * spare) - first;
        if (from < to) part(stored, bits + first - stored * spare, ((1 << to) - (1 << from)) * fields);
    }
}

template <class Stored>
__device__ __forceinline__ uint32_t restore_word(matrix_layout layout, int word, Stored stored) {
    uint32_t codes = 0;
    for_each_part(layout, word, [&](int index, int shift, uint32_t mask) { codes |= stored(index) >> shift & mask; });
    return codes;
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

/* The same in a fine layout, of the scale for columns 16k to 16k + 15. Its bias lies FINE_BIASES further. */
constexpr int FINE_BIASES = 2 * GROUP_BYTES;
__device__ inline int fine_scale_offset(int bits, int k, int g, int frag, int half) {
    return 2 * frag_bytes(bits) + g * 32 + frag * 16 + k * 4 + half * 2;
}

/* Where a fine layout has no biases, they are its scales times this: minus the middle code, as a subnormal. */
__device__ inline uint32_t centring_factor(int bits) { return 0x80008000 | 0x00010001 << (bits - 1); }

__device__ inline __nv_bfloat162 spread(uint32_t pair, bool high) {
    return high ? __high2bfloat162(as_pair(pair)) : __low2bfloat162(as_pair(pair));
}

constexpr uint32_t ONES = 0x3F803F80, SIXTEENTHS = 0x3D803D80, SIXTEENTH_AND_ONE = 0x3F803D80;

__device__ inline uint32_t times(uint32_t pair, uint32_t factors) {
    return as_bits(__hmul2_rn(as_pair(pair), as_pair(factors)));
}

/* Pair p's codes as bfloat16, for one multiply-add, which rounds once. Subnormals are spaced like the first normal
 * numbers, so a whole low byte reads as an integer. The byte's upper four bits need no shift, only a sixteenth of the
 * scale. */
__device__ inline __nv_bfloat162 integer_codes(int bits, uint32_t word, int p) {
    return as_pair(bits == 8 ? __byte_perm(word, 0, p % 2 ? 0x4341 : 0x4240)
                             : word >> p % 4 / 2 * 8 & (p % 2 ? 0x00F000F0 : 0x000F000F));
}

__device__ inline __nv_bfloat162 float_codes(matrix_layout layout, uint32_t word, int p) {
    constexpr uint32_t SIGNS = 0x80008000;
    if (layout == LAYOUT_TILES_E4M3)
        return as_pair(p % 2 ? (word & SIGNS) | (word >> 4 & 0x07F007F0)
                             : (word << 8 & SIGNS) | (word << 4 & 0x07F007F0));
    if (p % 4 < 3) return as_pair(word << p % 4 * 3 & 0x81C081C0);
    return as_pair((word << 1 & SIGNS) | (word >> 5 & 0x01000100) | (word >> 4 & 0x00C000C0));
}

/* Dequantizes pair p of a row's step, from the word that holds it and the word of factors for its columns. */
__device__ __forceinline__ uint32_t weight_pair(matrix_layout layout, uint32_t word, int p, uint32_t factors) {
    const int bits = LAYOUT_BITS(layout);
    if (bits == 16) return word;
    if (has_float_codes(layout)) return as_bits(__hmul2(float_codes(layout, word, p), spread(factors, p / 2 % 2)));
    if (bits == 4 && p % 2) factors = times(factors, SIXTEENTH_AND_ONE);
    return as_bits(__hfma2(integer_codes(bits, word, p), spread(factors, false), spread(factors, true)));
}

/* Loads one, two or four words in one access. */
template <int COUNT>
__device__ void load_words(uint32_t *to, const char *from) {
    if constexpr (COUNT == 4) {
        const uint4 words = *reinterpret_cast<const uint4 *>(from);
        to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
    } else if constexpr (COUNT == 2) {
        const uint2 words = *reinterpret_cast<const uint2 *>(from);
        to[0] = words.x, to[1] = words.y;
    } else {
        to[0] = *reinterpret_cast<const uint32_t *>(from);
    }
}

/* A lane's registers for one strip: for both of its fragments, or for one. */
template <matrix_layout LAYOUT, int FRAGS = 2>
struct strip_share {
    static constexpr int BITS = LAYOUT_BITS(LAYOUT), WORDS = CODE_BITS(LAYOUT);
    static constexpr bool FINE = LAYOUT_IS_FINE(LAYOUT);
    uint32_t words[FRAGS][WORDS];
    /* For the first and the last 32 columns; in a fine layout, the scales and then the biases. */
    uint32_t factors[2][FRAGS * (FINE ? 4 : 2)];
    uint32_t bias_factor;

    /* Where a lane's parts lie in any strip. */
    struct offsets {
        int fours, two, one, factors[2];
        uint32_t bias_factor;

        __device__ offsets(int groups, int base = 0, int lane = threadIdx.x % WARP, int frag = 0) {
            const auto place = [&](int word) {
                return base + frag * frag_bytes(WORDS) + word_offset(WORDS, lane, word);
            };
            fours = place(0), two = place(WORDS / 4 * 4), one = place(WORDS - 1);
            for (int i = 0; i < 2; i++)
                factors[i] =
                    base + (FINE ? fine_scale_offset(WORDS, 0, lane / 4, frag, 0) + i * (groups / 4) * FINE_BIASES
                                 : scale_offset(WORDS, i * (groups - 1), lane / 4, frag, 0));
            bias_factor = groups == 4 ? ONES : centring_factor(WORDS);
        }
    };

    __device__ void load_plane(const char *strip, const offsets &at, int i, int frag = 0) {
        load_words<4>(&words[frag][4 * i], strip + at.fours + frag * frag_bytes(WORDS) + i * PLANE_BYTES);
    }
    __device__ void load(const char *strip, const offsets &at) {
#pragma unroll
        for (int frag = 0; frag < FRAGS; frag++) {
#pragma unroll
            for (int i = 0; i < WORDS / 4; i++) load_plane(strip, at, i, frag);
            if constexpr (WORDS & 2)
                load_words<2>(&words[frag][WORDS / 4 * 4], strip + at.two + frag * frag_bytes(WORDS));
            if constexpr (WORDS & 1) load_words<1>(&words[frag][WORDS - 1], strip + at.one + frag * frag_bytes(WORDS));
        }
#pragma unroll
        for (int i = 0; BITS < 16 && i < 2; i++) {
            load_words<FINE ? 4 : 2 * FRAGS>(factors[i], strip + at.factors[i]);
            if constexpr (FINE && FRAGS == 2) load_words<4>(factors[i] + 4, strip + at.factors[i] + 16);
        }
        bias_factor = at.bias_factor;
    }

    /* Keeps the compiler from dequantizing an operand before this point. */
    __device__ void pin() {
        static_assert(BITS < 16);
        for (auto &half : factors)
            for (uint32_t &word : half) asm volatile("" : "+r"(word));
    }

    /* A fragment's A operand for columns 16k to 16k + 15. */
    __device__ void operand(int frag, int k, uint32_t (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int half = i % 2, p = 2 * k + i / 2;
            a[i] = restore_word(LAYOUT, word_number(BITS, half, p), [&](int word) { return words[frag][word]; });
            if constexpr (FINE) {
                const uint32_t scales = factors[0][4 * frag + k], biases = times(factors[1][4 * frag + k], bias_factor);
                a[i] = as_bits(__hfma2(integer_codes(BITS, a[i], p),
                                       spread(BITS == 4 && p % 2 ? times(scales, SIXTEENTHS) : scales, half),
                                       spread(biases, half)));
            } else if constexpr (BITS < 16) {
                a[i] = weight_pair(LAYOUT, a[i], p, factors[k / 2][2 * frag + half]);
            }
        }
    }
};

/* One step of a strip or a fragment, in mma.sync, times GROUPS groups of 8 rows of x, which lie in shared memory
 * `pitch` apart. */
template <matrix_layout LAYOUT, int GROUPS, int FRAGS>
__device__ void multiply_padded_step(float (&sums)[GROUPS][FRAGS][4], const char *step,
                                     const typename strip_share<LAYOUT, FRAGS>::offsets &own, const device_bf16 *x,
                                     int pitch) {
    const int lane = threadIdx.x % WARP;
    strip_share<LAYOUT, FRAGS> share;
    share.load(step, own);
    uint32_t a[4], b[GROUPS][4];
#pragma unroll
    for (int i = 0; i < 4 * FRAGS; i++) {
        const int k = i / FRAGS, frag = i % FRAGS;
        share.operand(frag, k, a);
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
            if (i % (2 * FRAGS) == 0)
                ldmatrix(b[n], shared_address(x + (8 * n + lane % 8) * pitch + 16 * k + lane / 8 * 8));
            mma(sums[n][frag], a, b[n][k % 2 * 2], b[n][k % 2 * 2 + 1]);
        }
    }
}

/* From one such group, a lane's two results in each fragment, for row lane % 4 * 2 + odd. */
template <matrix_layout LAYOUT, int FRAGS>
__device__ float4 row_sums(const float (&sums)[FRAGS][4], int odd) {
    return true_sums<LAYOUT>({sums[0][odd], sums[0][odd + 2], sums[FRAGS - 1][odd], sums[FRAGS - 1][odd + 2]});
}

/* The word of factors for a row's pair p, in any quantized layout. */
__device__ inline uint32_t read_factors(const device_matrix &w, const char *strip, row_place at, int p) {
    const int bits = CODE_BITS(w.layout);
    if (!LAYOUT_IS_FINE(w.layout))
        return *reinterpret_cast<const uint32_t *>(strip +
                                                   scale_offset(bits, p / 4 * (w.groups - 1), at.g, at.frag, at.half));
    const auto *scale =
        reinterpret_cast<const device_bf16 *>(strip + fine_scale_offset(bits, p / 2, at.g, at.frag, at.half));
    return *scale | (w.groups == 4 ? scale[FINE_BIASES / sizeof *scale] : times(*scale, centring_factor(bits))) << 16;
}

/* Reads eight weights of a row, from column 8 * piece on, in any layout. */
__device__ inline vec8 read_weights(const device_matrix &w, int row, int piece, int expert = 0) {
    if (w.layout == LAYOUT_PLAIN)
        return vec8::load(reinterpret_cast<device_bf16 *>(w.data) + size_t(row) * w.cols + piece * 8);
    const int bits = CODE_BITS(w.layout), p = piece % 8;
    const row_place at = place_row(w, expert, row);
    const char *strip = at.strip + size_t(piece / 8) * step_bytes(w), *frag = strip + at.frag * frag_bytes(bits);
    const uint32_t factors = bits < 16 ? read_factors(w, strip, at, p) : 0;
    uint32_t words[4] = {};
    for_each_part(w.layout, word_number(LAYOUT_BITS(w.layout), at.half, p), [&](int stored, int shift, uint32_t mask) {
        for (int t = 0; t < 4; t++)
            words[t] |=
                *reinterpret_cast<const uint32_t *>(frag + word_offset(bits, at.g * 4 + t, stored)) >> shift & mask;
    });
    for (uint32_t &word : words) word = weight_pair(w.layout, word, p, factors);
    const vec8 result = vec8::unpack({words[0], words[1], words[2], words[3]});
    return bits < 16 ? result * CODE_HEADROOM : result;
}
