/* Tiling:   a thread takes a run of strips (weight_tiles.cuh), and up to eight rows of x at a time. It unpacks one step
 *           of a strip into 16-bit integers, with a row of w in each lane, so nothing is summed across lanes. Only the
 *           unpacking depends on the layout.
 * Budget:   with one row of x and 4 bits, about 5 bytes of weights a cycle and core, which is more than memory gives.
 * Numerics: a row of x is rounded to 16-bit integers of one scale, and the weights are not rounded at all.
 * Only x86-64 has the kernel. The ARM machines that have NVIDIA GPUs share memory with them, or have a faster link. */
#include "runtime/backend/cuda/cpu_experts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/float16.h"
#include "base/size.h"

enum { ROWS_AT_ONCE = 8, STRIP_ROWS = TILE_ROWS / TILE_STRIPS, STEP_PAIRS = TILE_COLS / 2, GROUPS_MAX = 4 };

/* One step of a row of x. */
typedef struct {
    int32_t pairs[STEP_PAIRS]; /* of 16-bit integers */
    float sums[GROUPS_MAX];    /* of each group's integers, for the biases */
    float scale, padding[11];
} x_step;

struct cpu_experts {
    thread_pool *team;
    x_step *x, *middle_steps; /* [rows, steps] and [pairs, steps] */
    float *middle;            /* [pairs, expert_width] */
    const cpu_experts_job *job;
    int pairs[CPU_PAIRS_MAX], rows[CPU_ROWS_MAX]; /* that the job uses */
    size_t parts;
    bool second; /* of the two matmuls */
};

#ifdef __x86_64__
#include <immintrin.h>

#define KERNEL __attribute__((target("avx2,fma")))
#define INLINE_KERNEL KERNEL __attribute__((always_inline)) static inline
#define UNROLL _Pragma("GCC unroll 8")

bool cpu_experts_take(const device_matrix *w) {
    return CODE_BITS(w->layout) <= 8 && w->layout != LAYOUT_TILES_E4M3 && __builtin_cpu_supports("avx2") &&
           __builtin_cpu_supports("fma");
}

/* The groups of a step's columns that have a scale each. */
static inline int scale_groups(const device_matrix *w) {
    return LAYOUT_IS_FINE(w->layout) || w->layout == LAYOUT_TILES_E2M1 ? 4 : w->groups;
}

/* ---- Rounding x ---- */

KERNEL static float largest_magnitude(const float *x, int cols) {
    __m256 tops = _mm256_setzero_ps(), poison = tops;
    for (int col = 0; col < cols; col += 8) {
        const __m256 values = _mm256_loadu_ps(x + col);
        tops = _mm256_max_ps(tops, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), values));
        poison = _mm256_fmadd_ps(values, _mm256_setzero_ps(), poison); /* max would drop a NaN */
    }
    float top = 0, nan_or_zero = 0;
    for (int lane = 0; lane < 8; lane++) top = tops[lane] > top ? tops[lane] : top, nan_or_zero += poison[lane];
    return top + nan_or_zero;
}

KERNEL static void round_row(const device_matrix *w, const float *x, x_step *to) {
    const float top = largest_magnitude(x, w->cols), gain = top > 1e-30f ? INT16_MAX / top : 0;
    const int groups = scale_groups(w);
    for (int first = 0; first < w->cols; first += TILE_COLS, to++) {
        __m128i sums[GROUPS_MAX] = {0};
        for (int col = 0; col < TILE_COLS; col += 8) {
            const __m256 values = first + col < w->cols ? _mm256_loadu_ps(x + first + col) : _mm256_setzero_ps();
            const __m256i whole = _mm256_cvtps_epi32(values * gain);
            const __m128i low = _mm256_castsi256_si128(whole), high = _mm256_extracti128_si256(whole, 1);
            __m128i *sum = &sums[col * groups / TILE_COLS];
            _mm_storeu_si128((__m128i *)&to->pairs[col / 2], _mm_packs_epi32(low, high));
            *sum = _mm_add_epi32(*sum, _mm_add_epi32(low, high));
        }
        const __m128i totals = _mm_hadd_epi32(_mm_hadd_epi32(sums[0], sums[1]), _mm_hadd_epi32(sums[2], sums[3]));
        _mm_storeu_ps(to->sums, _mm_cvtepi32_ps(totals));
        to->scale = top / INT16_MAX;
    }
}

/* ---- Unpacking ---- */

/* One step of a strip. In each vector [.][r], lane g is the strip's row 4g + r, and r is 2 * fragment + half. */
typedef struct {
    __m256i codes[STEP_PAIRS][4];
    __m256 scales[GROUPS_MAX][4], biases[GROUPS_MAX][4];
} strip_step;

/* These undo the gains with which factors are stored: see scale_gain in weight_tiles.cuh. E2M1 unpacks doubled. */
static const float SCALE_FACTOR = 0x1p-117f, BIAS_FACTOR = 0x1p16f, E2M1_SCALE_FACTOR = 0x1p-111f;

/* Lane g of to[i] gets word i from `from + g * stride` on. */
INLINE_KERNEL void load_transposed(const char *from, size_t stride, __m256i to[4]) {
    __m256i in[4];
    UNROLL for (size_t g = 0; g < 4; g++) in[g] =
        _mm256_loadu2_m128i((const __m128i *)(from + (g + 4) * stride), (const __m128i *)(from + g * stride));
    const __m256i a = _mm256_unpacklo_epi32(in[0], in[1]), b = _mm256_unpacklo_epi32(in[2], in[3]);
    const __m256i c = _mm256_unpackhi_epi32(in[0], in[1]), d = _mm256_unpackhi_epi32(in[2], in[3]);
    to[0] = _mm256_unpacklo_epi64(a, b), to[1] = _mm256_unpackhi_epi64(a, b);
    to[2] = _mm256_unpacklo_epi64(c, d), to[3] = _mm256_unpackhi_epi64(c, d);
}

/* As restore_word in weight_tiles.cuh. A code's field is `field` bits wide, and its top bits are left as they come. */
INLINE_KERNEL __m256i restore_word(int bits, int field, const __m256i *stored, int word) {
    if (word < bits) return stored[word];
    const int spare = field - bits, first = (word - bits) * bits, fields = field == 4 ? 0x11111111 : 0x01010101;
    __m256i codes = _mm256_setzero_si256();
    UNROLL for (int i = 0; i < bits; i++) {
        const int from = i * spare > first ? i * spare - first : 0;
        const int to = (i + 1) * spare - first < bits ? (i + 1) * spare - first : bits;
        if (from < to)
            codes |= _mm256_srli_epi32(stored[i], bits + first - i * spare) &
                     _mm256_set1_epi32(((1 << to) - (1 << from)) * fields);
    }
    return codes;
}

/* The pair of codes in a word's `slot`, as place_code in weight_tiles.cuh has put it. */
INLINE_KERNEL __m256i pair_of_codes(matrix_layout layout, __m256i word, int slot) {
    const int bits = CODE_BITS(layout), shift = slot * LAYOUT_BITS(layout);
    if (layout != LAYOUT_TILES_E2M1)
        return _mm256_srli_epi16(word, shift) & _mm256_set1_epi16((short)(shift + bits < 16 ? (1 << bits) - 1 : -1));
    const __m256i doubled = _mm256_set1_epi64x(0x0C08060403020100);
    const __m256i magnitude = slot < 3 ? _mm256_srli_epi16(word, 6 - 3 * slot) & _mm256_set1_epi16(7)
                                       : (_mm256_srli_epi16(word, 11) & _mm256_set1_epi16(4)) |
                                             (_mm256_srli_epi16(word, 10) & _mm256_set1_epi16(3));
    return _mm256_sign_epi16(_mm256_shuffle_epi8(doubled, magnitude), _mm256_slli_epi16(word, slot < 3 ? 3 * slot : 1));
}

INLINE_KERNEL void unpack_codes(matrix_layout layout, const char *strip, strip_step *to) {
    const int bits = CODE_BITS(layout), field = LAYOUT_BITS(layout), slots = 16 / field;
    for (int frag = 0; frag < 2; frag++, strip += (size_t)bits * 128) UNROLL for (int t = 0; t < 4; t++) {
            __m256i stored[8], four[4];
            UNROLL for (int word = 0; word < bits; word++) {
                const int plane_words = word < bits / 4 * 4 ? 4 : word < bits / 2 * 2 ? 2 : 1;
                const int index = t * plane_words + word % plane_words;
                const int offset = (word - word % plane_words) * 128 + index / 4 * 16;
                if (word % plane_words == 0) load_transposed(strip + offset, (size_t)plane_words * 16, four);
                stored[word] = four[index % 4];
            }
            UNROLL for (int word = 0; word < field; word++) {
                const __m256i codes = restore_word(bits, field, stored, word);
                UNROLL for (int slot = 0; slot < slots; slot++) {
                    const int half = word / (field / 2), p = word % (field / 2) * slots + slot;
                    to->codes[4 * p + t][2 * frag + half] = pair_of_codes(layout, codes, slot);
                }
            }
        }
}

INLINE_KERNEL __m256 half_of(__m256i words, int high) {
    return _mm256_castsi256_ps(high ? _mm256_and_si256(words, _mm256_set1_epi32(~0xFFFF))
                                    : _mm256_slli_epi32(words, 16));
}

INLINE_KERNEL void unpack_factors(const device_matrix *w, const char *factors, strip_step *to) {
    __m256i words[4];
    if (!LAYOUT_IS_FINE(w->layout)) {
        const bool e2m1 = w->layout == LAYOUT_TILES_E2M1;
        for (size_t group = 0; group < (e2m1 ? 2 : (size_t)w->groups); group++) {
            load_transposed(factors + group * (w->groups - 1) * 128, 16, words);
            UNROLL for (int r = 0; r < 4; r++) {
                if (!e2m1) to->scales[group][r] = half_of(words[r], 0) * SCALE_FACTOR;
                if (!e2m1) to->biases[group][r] = half_of(words[r], 1) * BIAS_FACTOR;
                for (int i = 0; e2m1 && i < 2; i++) {
                    to->scales[2 * group + i][r] = half_of(words[r], i) * E2M1_SCALE_FACTOR;
                    to->biases[2 * group + i][r] = _mm256_setzero_ps();
                }
            }
        }
        return;
    }
    const float middle_code = (float)(1 << (CODE_BITS(w->layout) - 1));
    for (size_t frag = 0; frag < 2; frag++) {
        __m256i biases[4];
        load_transposed(factors + 16 * frag, 32, words);
        load_transposed(factors + 16 * frag + (w->groups == 4 ? 256 : 0), 32, biases);
        UNROLL for (int i = 0; i < 8; i++) {
            const __m256 scale = to->scales[i / 2][2 * frag + i % 2] = half_of(words[i / 2], i % 2) * SCALE_FACTOR;
            to->biases[i / 2][2 * frag + i % 2] =
                w->groups == 4 ? half_of(biases[i / 2], i % 2) * BIAS_FACTOR : scale * -middle_code;
        }
    }
}

KERNEL static void unpack_strip(const device_matrix *w, const char *strip, strip_step *to) {
    switch (w->layout == LAYOUT_TILES_E2M1 ? 0 : CODE_BITS(w->layout)) {
    case 0: unpack_codes(LAYOUT_TILES_E2M1, strip, to); break;
    case 2: unpack_codes(LAYOUT_TILES_2, strip, to); break;
    case 3: unpack_codes(LAYOUT_TILES_3, strip, to); break;
    case 4: unpack_codes(LAYOUT_TILES_4, strip, to); break;
    case 5: unpack_codes(LAYOUT_TILES_5, strip, to); break;
    case 6: unpack_codes(LAYOUT_TILES_6, strip, to); break;
    default: unpack_codes(LAYOUT_TILES_8, strip, to);
    }
    unpack_factors(w, strip + (size_t)CODE_BITS(w->layout) * 256, to);
}

/* ---- Multiplying ---- */

/* It also prefetches up to 2 KB from `ahead` to `end`, into L2, which keeps more misses in flight than L1 does. */
INLINE_KERNEL void multiply_step(const strip_step *w, int groups, const x_step *x, __m256 sums[4], const char *ahead,
                                 const char *end) {
    for (int group = 0, pair = 0; group < groups; group++) {
        __m256i dots[4] = {0};
        do {
            UNROLL for (int i = 0; i < 8; i++, pair++) {
                const __m256i both = _mm256_set1_epi32(x->pairs[pair]);
                UNROLL for (int r = 0; r < 4; r++) dots[r] =
                    _mm256_add_epi32(dots[r], _mm256_madd_epi16(w->codes[pair][r], both));
                if (ahead < end) __builtin_prefetch(ahead, 0, 2), ahead += 64;
            }
        } while (pair * groups < (group + 1) * STEP_PAIRS);
        UNROLL for (int r = 0; r < 4; r++) sums[r] =
            _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots[r]), w->scales[group][r],
                            _mm256_fmadd_ps(w->biases[group][r], _mm256_set1_ps(x->sums[group]), sums[r]));
    }
}

/* Writes y [rows, TILE_ROWS], in the tiles' order of rows, for strips [first, end) of one tile. */
KERNEL static void multiply_strips(const device_matrix *w, const char *tile, int first, int end, const x_step *const *x,
                                   int rows, float (*y)[TILE_ROWS]) {
    const size_t strip_bytes = (size_t)w->strip_bytes, step_bytes = TILE_STRIPS * strip_bytes;
    const int groups = scale_groups(w);
    __m256 sums[ROWS_AT_ONCE][TILE_STRIPS][4];
    strip_step unpacked;
    memset(sums, 0, (size_t)rows * sizeof *sums);
    for (int step = 0; step < w->steps; step++, tile += step_bytes)
        for (int s = first; s < end; s++) {
            const char *strip = tile + s * strip_bytes, *ahead = strip + 2 * step_bytes;
            unpack_strip(w, strip, &unpacked);
            multiply_step(&unpacked, groups, x[0] + step, sums[0][s], ahead, ahead + strip_bytes);
            for (int row = 1; row < rows; row++)
                multiply_step(&unpacked, groups, x[row] + step, sums[row][s], NULL, NULL);
        }
    for (int row = 0; row < rows; row++)
        for (int at = first * STRIP_ROWS; at < end * STRIP_ROWS; at++)
            y[row][at] = sums[row][at / STRIP_ROWS][at % 4][at % STRIP_ROWS / 4] * x[row]->scale;
}

static float gated(activation kind, float gate, float up) {
    if (kind == ACTIVATION_CLAMPED_SWIGLU) {
        gate = fminf(gate, SWIGLU_LIMIT);
        up = fminf(fmaxf(up, -SWIGLU_LIMIT), SWIGLU_LIMIT) + 1;
    }
    const float slope = kind == ACTIVATION_SILU        ? 1
                        : kind == ACTIVATION_GELU_TANH ? 1.5957691216f + 0.0713548163f * gate * gate
                                                       : SWIGLU_SLOPE;
    return gate / (1 + expf(-slope * gate)) * up;
}

/* Stores y, which holds the results [first, end) of a pair, in the tiles' order of rows. */
static void store_results(const cpu_experts *c, const float *bias, int pair, int first, int end, const float *y) {
    const cpu_experts_job *job = c->job;
    const int width = job->down->cols, hidden = job->down->rows;
    for (int at = first; c->second && at < end; at++, y++)
        job->y[(size_t)pair * hidden + at] = f32_to_bf16((*y + (bias ? bias[at] : 0)) * job->weights[pair]);
    for (int at = first / 2; !c->second && at < end / 2; at++, y += 2)
        c->middle[(size_t)pair * width + at] =
            gated(job->gate_up->gate, y[0] + (bias ? bias[at] : 0), y[1] + (bias ? bias[width + at] : 0));
}

/* Strips [first, end) of one tile, for all of an expert's pairs. */
static void run_strips(const cpu_experts *c, const expert_task *task, int tile, int first, int end) {
    const device_matrix *w = c->second ? c->job->down : c->job->gate_up;
    const expert_weights *own = c->second ? &task->down : &task->gate_up;
    const int first_row = tile * TILE_ROWS + first * STRIP_ROWS;
    const int end_row = (int)size_min((size_t)tile * TILE_ROWS + (size_t)end * STRIP_ROWS, (size_t)w->rows);
    for (size_t done = 0; done < task->pair_count; done += ROWS_AT_ONCE) {
        const int rows = (int)size_min(task->pair_count - done, ROWS_AT_ONCE), *pairs = task->pairs + done;
        const x_step *x[ROWS_AT_ONCE];
        float y[ROWS_AT_ONCE][TILE_ROWS];
        for (int i = 0; i < rows; i++)
            x[i] = c->second ? c->middle_steps + (size_t)pairs[i] * w->steps
                             : c->x + pairs[i] / c->job->per_row * w->steps;
        multiply_strips(w, own->tiles + (size_t)tile * w->steps * TILE_STRIPS * w->strip_bytes, first, end, x, rows, y);
        for (int i = 0; i < rows; i++)
            store_results(c, own->bias, pairs[i], first_row, end_row, &y[i][(size_t)first * STRIP_ROWS]);
    }
}

static void multiply_part(void *context, size_t part, size_t worker) {
    (void)worker;
    const cpu_experts *c = context;
    const size_t each = (size_t)(c->second ? c->job->down : c->job->gate_up)->tiles * TILE_STRIPS;
    const size_t all = c->job->task_count * each, end = all * (part + 1) / c->parts;
    for (size_t strip = all * part / c->parts, count; strip < end; strip += count) {
        const size_t first = strip % TILE_STRIPS;
        count = size_min(TILE_STRIPS - first, end - strip);
        run_strips(c, &c->job->tasks[strip / each], (int)(strip % each / TILE_STRIPS), (int)first,
                   (int)(first + count));
    }
}

KERNEL static void round_input(void *context, size_t index, size_t worker) {
    (void)worker;
    const cpu_experts *c = context;
    const device_matrix *w = c->job->gate_up;
    const size_t row = (size_t)c->rows[index];
    float x[HIDDEN_MAX];
    for (int col = 0; col < w->cols; col++) x[col] = bf16_to_f32(c->job->x[row * w->cols + col]);
    round_row(w, x, c->x + row * w->steps);
}

static void round_middle(void *context, size_t index, size_t worker) {
    (void)worker;
    const cpu_experts *c = context;
    const device_matrix *w = c->job->down;
    const size_t pair = (size_t)c->pairs[index];
    round_row(w, c->middle + pair * w->cols, c->middle_steps + pair * w->steps);
}

void cpu_experts_run(cpu_experts *c, const cpu_experts_job *job) {
    bool listed[CPU_ROWS_MAX] = {0};
    size_t pairs = 0, rows = 0;
    for (const expert_task *task = job->tasks; task < job->tasks + job->task_count; task++)
        for (size_t i = 0; i < task->pair_count; i++) {
            const int row = (c->pairs[pairs++] = task->pairs[i]) / (int)job->per_row;
            if (!listed[row]) c->rows[rows++] = row;
            listed[row] = true;
        }
    c->job = job;
    /* One token's work is so short that claiming a part counts. With more, smaller parts even out the threads. */
    c->parts = thread_pool_size(c->team) * size_min(div_up(pairs, 8), 8);
    parallel_for(c->team, rows, round_input, c);
    c->second = false;
    parallel_for(c->team, c->parts, multiply_part, c);
    parallel_for(c->team, pairs, round_middle, c);
    c->second = true;
    parallel_for(c->team, c->parts, multiply_part, c);
}
#else
bool cpu_experts_take(const device_matrix *w) { return (void)w, false; }
void cpu_experts_run(cpu_experts *c, const cpu_experts_job *job) { (void)c, (void)job; }
#endif

gesso_status cpu_experts_new(const backend_limits *limits, size_t threads, cpu_experts **out, gesso_error *err) {
    cpu_experts *c = *out = calloc(1, sizeof *c);
    if (!c) return error_no_memory(err);
    c->x = aligned_alloc(64, CPU_ROWS_MAX * div_up(limits->hidden, TILE_COLS) * sizeof(x_step));
    c->middle_steps = aligned_alloc(64, CPU_PAIRS_MAX * div_up(limits->expert_width, TILE_COLS) * sizeof(x_step));
    c->middle = calloc(CPU_PAIRS_MAX * limits->expert_width, sizeof(float));
    return c->x && c->middle_steps && c->middle ? thread_pool_new(threads, &c->team, err) : error_no_memory(err);
}

void cpu_experts_free(cpu_experts *c) {
    if (!c) return;
    thread_pool_free(c->team);
    free(c->x);
    free(c->middle_steps);
    free(c->middle);
    free(c);
}
