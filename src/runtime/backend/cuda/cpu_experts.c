/* Tiling:   a thread takes a run of strips (weight_tiles.cuh), and up to four rows of x at a time. A word of codes
 *           unpacks into pairs of 16-bit integers with a shift and a mask, so x is permuted to match, and not w.
 * Budget:   with one row, about 5 bytes of weights a cycle and core, which is more than memory gives.
 * Numerics: a row of x is rounded to 16-bit integers of one scale, and the weights are not rounded at all.
 * Only x86-64 has the kernel. The ARM machines that have NVIDIA GPUs share memory with them, or have a faster link. */
#include "runtime/backend/cuda/cpu_experts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/float16.h"
#include "base/size.h"

enum { LANES = 8, ROWS_AT_ONCE = 4, STRIP_ROWS = TILE_ROWS / TILE_STRIPS };

/* One step of a row of x, as the kernel reads it. */
typedef struct {
    uint32_t pairs[8][LANES]; /* two integers for each pair of codes in 64 bytes; 8-bit codes use half */
    float sums[LANES];        /* of the integers that each lane meets, for the biases */
    float scale, padding[LANES - 1];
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

bool cpu_experts_take(const device_matrix *w) {
    return (w->layout == LAYOUT_TILES_4 || w->layout == LAYOUT_TILES_8) && __builtin_cpu_supports("avx2") &&
           __builtin_cpu_supports("fma");
}

/* ---- Rounding x ---- */

INLINE_KERNEL __m256i load_words(const void *from) { return _mm256_loadu_si256((const __m256i *)from); }

KERNEL static float largest_magnitude(const float *x, int cols) {
    __m256 tops = _mm256_setzero_ps(), poison = tops;
    for (int col = 0; col < cols; col += LANES) {
        const __m256 values = _mm256_loadu_ps(x + col);
        tops = _mm256_max_ps(tops, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), values));
        poison = _mm256_fmadd_ps(values, _mm256_setzero_ps(), poison); /* max would drop a NaN */
    }
    float top = 0, nan_or_zero = 0;
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top, nan_or_zero += poison[lane];
    return top + nan_or_zero;
}

/* Lane 4t + k of a fragment's 16 words holds `slots` pairs, from pair k * slots on, wrapping into its second row. */
KERNEL static void round_row(const device_matrix *w, const float *x, x_step *to) {
    const int slots = 16 / LAYOUT_BITS(w->layout);
    const float top = largest_magnitude(x, w->cols);
    const __m256 gain = _mm256_set1_ps(top > 1e-30f ? INT16_MAX / top : 0);
    for (int first = 0; first < w->cols; first += TILE_COLS, to++) {
        __m128i pairs[8] = {0}; /* pair p of each t */
        for (int p = 0, col = first; p < 8 && col < w->cols; p++, col += 8) {
            const __m256i whole = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + col), gain));
            pairs[p] = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
        }
        __m256i sums = _mm256_setzero_si256();
        for (int slot = 0; slot < slots; slot++) {
            __m128 by_t[4];
            for (int k = 0; k < 4; k++) by_t[k] = _mm_castsi128_ps(pairs[(k * slots + slot) % 8]);
            _MM_TRANSPOSE4_PS(by_t[0], by_t[1], by_t[2], by_t[3]);
            for (int side = 0; side < 2; side++) {
                const __m256i both = _mm256_castps_si256(_mm256_set_m128(by_t[2 * side + 1], by_t[2 * side]));
                _mm256_storeu_si256((__m256i *)to->pairs[side * slots + slot], both);
                sums = _mm256_add_epi32(sums, _mm256_madd_epi16(both, _mm256_set1_epi16(1)));
            }
        }
        _mm256_storeu_ps(to->sums, _mm256_cvtepi32_ps(sums));
        to->scale = top / INT16_MAX;
    }
}

/* ---- Multiplying ---- */

/* These undo the gains with which scales and biases are stored: see scale_gain in weight_tiles.cuh. */
static const float SCALE_FACTOR = 0x1p-117f, BIAS_FACTOR = 0x1p16f;

/* A "run" is the 64 bytes of a strip that hold two rows of 4-bit codes, or one of 8-bit codes. This is its first row.
 */
static inline int run_row(int bits, int run) { return run % 8 * 4 + run / 8 * (8 / bits); }

/* Each lane's scale and bias. */
INLINE_KERNEL __m256i run_factors(int bits, const char *first_group, const char *last_group) {
    int64_t first = 0, last = 0;
    memcpy(&first, first_group, 32 / bits);
    memcpy(&last, last_group, 32 / bits);
    if (bits == 4) return _mm256_unpacklo_epi32(_mm256_set1_epi64x(first), _mm256_set1_epi64x(last));
    return _mm256_unpacklo_epi64(_mm256_set1_epi32((int)first), _mm256_set1_epi32((int)last));
}

INLINE_KERNEL void multiply_strip(int bits, const device_matrix *w, const char *strip, const x_step *const *x, int step,
                                  int rows, __m256 (*sums)[ROWS_AT_ONCE]) {
    const int slots = 16 / bits, runs = 4 * bits, ahead = 2 * TILE_STRIPS * w->strip_bytes;
    const char *first_group = strip + runs * 64, *last_group = strip + w->strip_bytes - STRIP_ROWS * 4;
    for (const char *line = first_group; line < strip + w->strip_bytes; line += 64) __builtin_prefetch(line + ahead);
    for (int run = 0; run < runs; run++, strip += 64) {
        __builtin_prefetch(strip + ahead);
        const __m256i factors =
            run_factors(bits, first_group + 4 * run_row(bits, run), last_group + 4 * run_row(bits, run));
        const __m256 scale = _mm256_castsi256_ps(_mm256_slli_epi32(factors, 16)) * SCALE_FACTOR;
        const __m256 bias =
            _mm256_castsi256_ps(_mm256_blend_epi16(factors, _mm256_setzero_si256(), 0x55)) * BIAS_FACTOR;
        __m256i codes[8];
#pragma GCC unroll 8
        for (int i = 0; i < 2 * slots; i++) {
            codes[i] = _mm256_srli_epi16(load_words(strip + i / slots * 32), i % slots * bits);
            if (i % slots < slots - 1) codes[i] &= _mm256_set1_epi16((short)((1 << bits) - 1));
        }
        for (int row = 0; row < rows; row++) {
            const x_step *own = x[row] + step;
            __m256i dot = _mm256_setzero_si256();
#pragma GCC unroll 8
            for (int i = 0; i < 2 * slots; i++)
                dot = _mm256_add_epi32(dot, _mm256_madd_epi16(codes[i], load_words(own->pairs[i])));
            sums[run][row] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dot), scale,
                                             _mm256_fmadd_ps(bias, _mm256_loadu_ps(own->sums), sums[run][row]));
        }
    }
}

/* Writes y [rows, TILE_ROWS], in the tiles' order of rows, for strips [first, end) of one tile. */
KERNEL static void multiply_strips(const device_matrix *w, const char *tile, int first, int end, const x_step *const *x,
                                   int rows, float (*y)[TILE_ROWS]) {
    const int bits = LAYOUT_BITS(w->layout), runs = 4 * bits;
    __m256 sums[TILE_STRIPS][STRIP_ROWS][ROWS_AT_ONCE];
    for (int s = first; s < end; s++) memset(sums[s], 0, (size_t)runs * sizeof sums[s][0]);
    for (int step = 0; step < w->steps; step++)
        for (int s = first; s < end; s++) {
            const char *strip = tile + (size_t)(step * TILE_STRIPS + s) * w->strip_bytes;
            if (bits == 8)
                multiply_strip(8, w, strip, x, step, rows, sums[s]);
            else if (rows == 1)
                multiply_strip(4, w, strip, x, step, 1, sums[s]);
            else
                multiply_strip(4, w, strip, x, step, rows, sums[s]);
        }
    for (int row = 0; row < rows; row++)
        for (int s = first; s < end; s++)
            for (int run = 0; run < runs; run++) {
                const __m256 all = sums[s][run][row] * x[row]->scale;
                const __m128 by_k = _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
                float *to = &y[row][s * STRIP_ROWS + run_row(bits, run)];
                to[0] = by_k[0] + by_k[1];
                if (bits == 4)
                    to[1] = by_k[2] + by_k[3];
                else
                    to[0] += by_k[2] + by_k[3];
            }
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
