#include "runtime/backend/cpu/pack.h"

#include <stdlib.h>

#include "base/float16.h"
#include "runtime/checkpoint/affine.h"

enum {
    HEADER_BYTES = 64,     /* the packed_matrix, before its panels */
    ROUND_BYTES = 8 << 20, /* about this much of the file is resident at a time */
};
_Static_assert(sizeof(packed_matrix) <= HEADER_BYTES, "the panels would overlap their description");

/* ---- Sizes ---- */

static bool is_packed(const cpu_backend *cpu, const matrix *m) {
    return !cpu->exact && (m->uses & ~USE_ADAPTER) != USE_LOOKUP;
}

static panel_format format_of(const cpu_backend *cpu, const matrix *m) {
    const weight_stack *source = &m->source;
    if (source->format == WEIGHT_FLOAT)
        return (panel_format){.type = source->type,
                              .int16 = m->may_round && cpu->kernels->int16 && m->cols % PANEL == 0};
    /* A router is small, and rounding its input would change which experts are chosen. */
    if (m->uses & USE_ROUTER) return (panel_format){.type = DTYPE_F32};
    if (source->format == WEIGHT_E2M1) return (panel_format){CODES_E2M1, source->group, DTYPE_BF16, false};
    if (source->format == WEIGHT_E4M3) return (panel_format){CODES_8, source->group, DTYPE_F32, false};
    return (panel_format){source->bits <= 4 ? CODES_4 : CODES_8, source->group, source->type, false};
}

static size_t transposed_bytes(const matrix *m) {
    if (!(m->uses & USE_SOFT_EMBEDDING) || m->source.format == WEIGHT_FLOAT || m->cols % PANEL) return 0;
    return div_up(m->rows, MIX_DEPTH) * (m->cols / PANEL) * panel_bytes(MIX_FORMAT, MIX_DEPTH);
}

size_t cpu_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m) {
    (void)limits;
    if (!is_packed((const cpu_backend *)be, m)) return 0;
    return HEADER_BYTES + m->count * panel_count(m) * panel_bytes(format_of((const cpu_backend *)be, m), m->cols) +
           transposed_bytes(m);
}

unsigned char *transposed_group(const matrix *table, size_t row, size_t panel) {
    const packed_matrix *packed = table->packed;
    return packed->transposed + (row / MIX_DEPTH * (table->cols / PANEL) + panel) * panel_bytes(MIX_FORMAT, MIX_DEPTH) +
           row % MIX_DEPTH / MIX_GROUP * group_bytes(MIX_FORMAT);
}

/* ---- Packing ---- */

typedef struct {
    const cpu_backend *cpu;
    const matrix *m;
    size_t first; /* the round's first panel, counted through all the experts; or its first group of table rows */
    float *rows;  /* for transposing: [threads, MIX_GROUP, cols] */
} pack_job;

/* Stores values, which `type` holds exactly, `stride` bytes apart. */
static void scatter(const row_kernels *kernels, const float *values, size_t count, dtype type, unsigned char *to,
                    size_t stride) {
    if (type == DTYPE_F32) {
        for (size_t i = 0; i < count; i++) memcpy(to + i * stride, &values[i], sizeof(float));
    } else if (type == DTYPE_BF16) {
        for (size_t i = 0; i < count; i++) memcpy(to + i * stride, &(bf16){(bf16)(f32_to_bits(values[i]) >> 16)}, 2);
    } else {
        f16 halves[PANEL];
        for (size_t i = 0; i < count; i++) {
            if (i % PANEL == 0) kernels->narrow(values + i, size_min(PANEL, count - i), halves);
            memcpy(to + i * stride, &halves[i % PANEL], sizeof(f16));
        }
    }
}

/* Stores one group of one row's codes in a panel. `to` is the row's first word. */
static void scatter_codes(const uint8_t *codes, size_t count, size_t bits, unsigned char *to) {
    for (size_t i = 0; i < count; i += bits == 4 ? 8 : 4, to += sizeof(uint32_t) * PANEL) {
        uint32_t word, high = 0;
        memcpy(&word, codes + i, sizeof word);
        if (bits == 4) memcpy(&high, codes + i + 4, sizeof high);
        word |= high << 4;
        memcpy(to, &word, sizeof word);
    }
}

/* Reads a row as its panel will hold it. No CPU multiplies FP8, so that is quantized again to 8-bit integers, whose
 * steps are a sixteenth of FP8's at the top of a group's range. */
static void read_codes(const weight_stack *source, size_t row, uint8_t *codes, float *scales, float *biases,
                       float *values) {
    const size_t group = source->group, groups = source->cols / group;
    if (source->format == WEIGHT_E4M3) {
        weight_stack_read_floats(source, row, values);
        for (size_t g = 0; g < groups; g++) {
            const affine_factors f = affine_quantize(values + g * group, group, 8, codes + g * group);
            scales[g] = f.scale;
            biases[g] = f.bias;
        }
        return;
    }
    weight_stack_read_codes(source, row, codes, scales, biases);
    for (size_t g = 0; source->format == WEIGHT_E2M1 && g < groups; g++)
        scales[g] = bf16_to_f32(f32_to_bf16(scales[g] / 2));
}

static void pack_panel(void *context, size_t index, size_t worker) {
    const pack_job *job = context;
    const matrix *m = job->m;
    const packed_matrix *packed = m->packed;
    const row_kernels *kernels = job->cpu->kernels->rows;
    const panel_format f = packed->format;
    const size_t number = job->first + index, bytes = dtype_bytes(f.type);
    unsigned char *panel = packed->panels + number * packed->panel_bytes;
    float *scratch = worker_scratch(job->cpu, worker);
    for (size_t place = 0; place < PANEL; place++) {
        const size_t row = number / panel_count(m) * m->rows + panel_row(m, number % panel_count(m), place);
        if (f.int16) { /* each pair of integers, and then the scale, takes the place of a float */
            weight_stack_read_floats(&m->source, row, scratch);
            job->cpu->kernels->int16->round_row(scratch, m->cols, scratch + m->cols);
            scatter(kernels, scratch + m->cols, m->cols / 2 + 1, DTYPE_F32, panel + place * sizeof(float),
                    PANEL * sizeof(float));
            continue;
        }
        if (!f.codes) {
            weight_stack_read_floats(&m->source, row, scratch);
            scatter(kernels, scratch, m->cols, f.type, panel + place * bytes, PANEL * bytes);
            continue;
        }
        const size_t groups = m->cols / f.group, stride = group_bytes(f);
        float *scales = scratch + m->cols, *biases = scales + groups;
        uint8_t *codes = (uint8_t *)(biases + groups);
        read_codes(&m->source, row, codes, scales, biases, scratch);
        scatter(kernels, scales, groups, f.type, panel + place * bytes, stride);
        if (f.codes != CODES_E2M1) scatter(kernels, biases, groups, f.type, panel + (PANEL + place) * bytes, stride);
        for (size_t g = 0; g < groups; g++)
            scatter_codes(codes + g * f.group, f.group, code_bits(f.codes),
                          panel + g * stride + factor_bytes(f) + place * sizeof(uint32_t));
    }
}

static void pack_panels(const cpu_backend *cpu, const matrix *m) {
    const size_t per_expert = panel_count(m), total = m->count * per_expert, threads = thread_pool_size(cpu->team);
    const size_t per_round = round_up(div_up(ROUND_BYTES, ((const packed_matrix *)m->packed)->panel_bytes), threads);
    for (size_t first = 0; first < total; first += per_round) {
        const size_t count = size_min(per_round, total - first), expert = first / per_expert;
        parallel_for(cpu->team, count, pack_panel, &(pack_job){.cpu = cpu, .m = m, .first = first});
        weight_stack_release(&m->source, expert * m->rows, (div_up(first + count, per_expert) - expert) * m->rows);
    }
}

/* Quantizes each of PANEL columns of values [MIX_GROUP, stride] symmetrically. */
static void quantize_columns(const float *values, size_t stride, unsigned char *group) {
    float peaks[PANEL] = {0}, inverses[PANEL];
    for (size_t i = 0; i < MIX_GROUP; i++)
        for (size_t j = 0; j < PANEL; j++) {
            const float size = fabsf(values[i * stride + j]);
            peaks[j] = size > peaks[j] ? size : peaks[j];
        }
    bf16 factors[2][PANEL];
    for (size_t j = 0; j < PANEL; j++) {
        factors[0][j] = f32_to_bf16(peaks[j] / 126.9f); /* rounded down, it still keeps the peak under 127.5 steps */
        const float scale = bf16_to_f32(factors[0][j]);
        factors[1][j] = f32_to_bf16(-128 * scale);
        inverses[j] = scale > 1e-30f ? 1 / scale : 0;
    }
    memcpy(group, factors, sizeof factors);
    uint32_t words[MIX_GROUP / 4][PANEL] = {0};
    for (size_t i = 0; i < MIX_GROUP; i++)
        for (size_t j = 0; j < PANEL; j++) /* adding 2^23 leaves the nearest integer in the low bits */
            words[i / 4][j] |= (f32_to_bits(values[i * stride + j] * inverses[j] + (0x1p23f + 128)) & 255) << i % 4 * 8;
    memcpy(group + sizeof factors, words, sizeof words);
}

static void transpose_group(void *context, size_t index, size_t worker) {
    const pack_job *job = context;
    const matrix *m = job->m;
    const size_t first = (job->first + index) * MIX_GROUP, count = size_min(MIX_GROUP, m->rows - first);
    float *rows = job->rows + worker * MIX_GROUP * m->cols;
    for (size_t i = 0; i < count; i++) weight_stack_read_floats(&m->source, first + i, rows + i * m->cols);
    memset(rows + count * m->cols, 0, (MIX_GROUP - count) * m->cols * sizeof *rows);
    for (size_t panel = 0; panel < m->cols / PANEL; panel++)
        quantize_columns(rows + panel * PANEL, m->cols, transposed_group(m, first, panel));
}

static gesso_status pack_transposed(const cpu_backend *cpu, const matrix *m, gesso_error *err) {
    const size_t threads = thread_pool_size(cpu->team), total = div_up(m->rows, MIX_GROUP);
    const size_t per_round = round_up(div_up(ROUND_BYTES, MIX_GROUP * m->cols), threads);
    pack_job job = {.cpu = cpu, .m = m, .rows = malloc(threads * MIX_GROUP * m->cols * sizeof(float))};
    if (!job.rows) return error_no_memory(err);
    for (; job.first < total; job.first += per_round) {
        parallel_for(cpu->team, size_min(per_round, total - job.first), transpose_group, &job);
        weight_stack_release(&m->source, 0, m->rows);
    }
    free(job.rows);
    return GESSO_OK;
}

gesso_status cpu_load_matrix(backend *be, matrix *m, gesso_error *err) {
    cpu_backend *cpu = cpu_of(be);
    if (!is_packed(cpu, m)) return GESSO_OK;
    const size_t bytes = cpu_matrix_bytes(be, NULL, m), transposed = transposed_bytes(m);
    unsigned char *memory = arena_take(&cpu->weights, bytes);
    if (!memory) return error_set(err, GESSO_NO_MEMORY, "no room for %zu MiB more of weights", div_up(bytes, 1 << 20));
    m->packed = memory;
    *(packed_matrix *)m->packed = (packed_matrix){.format = format_of(cpu, m),
                                                  .panel_bytes = panel_bytes(format_of(cpu, m), m->cols),
                                                  .panels = memory + HEADER_BYTES,
                                                  .transposed = transposed ? memory + bytes - transposed : NULL};
    pack_panels(cpu, m);
    return transposed ? pack_transposed(cpu, m, err) : GESSO_OK;
}

void cpu_free_matrix(backend *be, matrix *m) {
    (void)be;
    arena_give_back(m->packed);
    m->packed = NULL;
}

/* ---- Reading back ---- */

static float float_at(const unsigned char *values, dtype type, size_t index) {
    if (type == DTYPE_F32) return ((const float *)values)[index];
    const uint16_t half = ((const uint16_t *)values)[index];
    return type == DTYPE_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
}

void matrix_read_packed(const matrix *m, size_t expert, size_t row, size_t first, size_t count, float *out) {
    const packed_matrix *packed = m->packed;
    const panel_format f = packed->format;
    const bool multiplied = row >= matrix_width(m); /* it is an up row, not a gate row */
    const size_t output = multiplied ? row - matrix_width(m) : row;
    const size_t panel = m->gate ? output / (PANEL / 2) : output / PANEL;
    const size_t place = output - panel * panel_outputs(m) + (multiplied ? PANEL / 2 : 0);
    const unsigned char *data = packed->panels + (expert * panel_count(m) + panel) * packed->panel_bytes;
    if (!f.codes) {
        for (size_t c = 0; c < count; c++) out[c] = float_at(data, f.type, (first + c) * PANEL + place);
        return;
    }
    const unsigned char *group = data + first / f.group * group_bytes(f);
    for (size_t c = first % f.group; count; c = 0, group += group_bytes(f)) {
        const bool e2m1 = f.codes == CODES_E2M1;
        const float scale = float_at(group, f.type, place);
        const float bias = e2m1 ? -E2M1_RAISE * scale : float_at(group, f.type, PANEL + place);
        const unsigned char *codes = group + factor_bytes(f) + place * sizeof(uint32_t);
        for (; c < f.group && count; c++, count--) {
            const unsigned byte = codes[c * code_bits(f.codes) / 32 * sizeof(uint32_t) * PANEL + c % 4];
            const unsigned code = f.codes == CODES_8 ? byte : byte >> (c & 4) & 15;
            *out++ = scale * (float)(e2m1 ? e2m1_levels[code] : code) + bias;
        }
    }
}

void matrix_read_row(const matrix *m, size_t row, float *out) {
    if (m->packed)
        matrix_read_packed(m, 0, row, 0, m->cols, out);
    else
        weight_stack_read_floats(&m->source, row, out);
}
