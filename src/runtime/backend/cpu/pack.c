#include "runtime/backend/cpu/pack.h"

#include <stdlib.h>

#include "runtime/backend/cpu/code_panels.h"

enum {
    HEADER_BYTES = 576,    /* the packed_matrix, before its panels */
    ROUND_BYTES = 8 << 20, /* about this much of the file is resident at a time */
};
_Static_assert(sizeof(packed_matrix) <= HEADER_BYTES, "the panels would overlap their description");

/* ---- Sizes ---- */

static bool is_packed(const cpu_backend *cpu, const matrix *m) {
    return !cpu->exact && (m->uses & ~USE_ADAPTER) != USE_LOOKUP;
}

static panel_format format_of(const cpu_backend *cpu, const matrix *m, const weight_stack *source) {
    if (source->format == WEIGHT_FLOAT)
        return (panel_format){.type = source->type,
                              .int16 = m->may_round && cpu->kernels->int16 && m->cols % PANEL == 0};
    /* A router is small, and rounding its input would change which experts are chosen. */
    if (m->uses & USE_ROUTER) return (panel_format){.type = DTYPE_F32};
    return code_format_of(source);
}

static bool stored_alike(weight *a, weight *b) {
    const weight_stack first = weight_stack_of(a, 1), second = weight_stack_of(b, 1);
    return a->blocks == b->blocks && first.format == second.format && first.bits == second.bits &&
           first.group == second.group && first.type == second.type;
}

/* A band ends where the storage changes, if a panel ends there too. The panels are not yet placed. */
static packed_matrix plan_bands(const cpu_backend *cpu, const matrix *m) {
    packed_matrix plan = {0};
    weight *first = m->source.parts, *const end = first + m->source.part_count;
    size_t rows = 0, panels = 0;
    for (weight *part = first; part < end; part++) {
        rows += part->rows;
        const bool may_end = !m->gate && m->count == 1 && rows % PANEL == 0 && plan.band_count + 1 < MOST_BANDS;
        if (part + 1 < end && (!may_end || stored_alike(part, part + 1))) continue;
        band *b = &plan.bands[plan.band_count++];
        b->source = weight_stack_of(first, (size_t)(part + 1 - first));
        b->format = format_of(cpu, m, &b->source);
        b->panel_bytes = panel_bytes(b->format, m->cols);
        b->first_panel = panels;
        b->panel_count = (part + 1 < end ? rows / PANEL : panel_count(m)) - panels;
        panels += b->panel_count;
        first = part + 1;
    }
    return plan;
}

static size_t band_bytes(const matrix *m, const band *b) { return m->count * b->panel_count * b->panel_bytes; }

static size_t transposed_bytes(const matrix *m) {
    if (!(m->uses & USE_SOFT_EMBEDDING) || m->source.format == WEIGHT_FLOAT || m->cols % PANEL) return 0;
    return div_up(m->rows, MIX_DEPTH) * (m->cols / PANEL) * panel_bytes(MIX_FORMAT, MIX_DEPTH);
}

size_t cpu_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m) {
    (void)limits;
    if (!is_packed((const cpu_backend *)be, m)) return 0;
    const packed_matrix plan = plan_bands((const cpu_backend *)be, m);
    size_t bytes = HEADER_BYTES + transposed_bytes(m);
    for (size_t i = 0; i < plan.band_count; i++) bytes += band_bytes(m, &plan.bands[i]);
    return bytes;
}

unsigned char *transposed_panel(const matrix *table, size_t row, size_t panel) {
    const packed_matrix *packed = table->packed;
    return packed->transposed + (row / MIX_DEPTH * (table->cols / PANEL) + panel) * panel_bytes(MIX_FORMAT, MIX_DEPTH);
}

/* ---- Packing ---- */

typedef struct {
    const cpu_backend *cpu;
    const matrix *m;
    const band *b;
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

static void pack_floats(const pack_job *job, size_t row, unsigned char *panel, size_t place, float *scratch) {
    const kernel_set *kernels = job->cpu->kernels;
    const panel_format f = job->b->format;
    const size_t cols = job->m->cols, bytes = f.int16 ? sizeof(float) : dtype_bytes(f.type);
    weight_stack_read_floats(&job->b->source, row, scratch);
    if (f.int16) { /* each pair of integers, and then the scale, takes the place of a float */
        kernels->int16->round_row(scratch, cols, scratch + cols);
        scatter(kernels->rows, scratch + cols, cols / 2 + 1, DTYPE_F32, panel + place * bytes, PANEL * bytes);
    } else {
        scatter(kernels->rows, scratch, cols, f.type, panel + place * bytes, PANEL * bytes);
    }
}

static void pack_panel(void *context, size_t index, size_t worker) {
    const pack_job *job = context;
    const matrix *m = job->m;
    const band *b = job->b;
    const size_t expert = (job->first + index) / b->panel_count;
    const size_t number = b->first_panel + (job->first + index) % b->panel_count;
    unsigned char *panel = band_panel(b, expert, number);
    float *scratch = worker_scratch(job->cpu, worker);
    size_t rows[PANEL]; /* of the band's source */
    for (size_t place = 0; place < PANEL; place++)
        rows[place] = expert * m->rows + panel_row(m, number, place) - b->first_panel * PANEL;
    if (b->format.codes)
        code_panel_pack(&(code_row){b->format, m->cols, panel, 0}, &b->source, rows, scratch);
    else
        for (size_t place = 0; place < PANEL; place++) pack_floats(job, rows[place], panel, place, scratch);
}

static void pack_band(const cpu_backend *cpu, const matrix *m, const band *b) {
    const size_t total = m->count * b->panel_count, expert_rows = b->source.rows / m->count;
    const size_t per_round = round_up(div_up(ROUND_BYTES, b->panel_bytes), thread_pool_size(cpu->team));
    for (size_t first = 0; first < total; first += per_round) {
        const size_t count = size_min(per_round, total - first), expert = first / b->panel_count;
        parallel_for(cpu->team, count, pack_panel, &(pack_job){.cpu = cpu, .m = m, .b = b, .first = first});
        weight_stack_release(&b->source, expert * expert_rows,
                             (div_up(first + count, b->panel_count) - expert) * expert_rows);
    }
}

/* Quantizes each of PANEL columns of values [MIX_GROUP, stride] symmetrically. */
static void quantize_columns(const float *values, size_t stride, const code_row *to, size_t first) {
    float peaks[PANEL] = {0}, inverses[PANEL];
    for (size_t i = 0; i < MIX_GROUP; i++)
        for (size_t j = 0; j < PANEL; j++) {
            const float size = fabsf(values[i * stride + j]);
            peaks[j] = size > peaks[j] ? size : peaks[j];
        }
    bf16 scales[PANEL];
    for (size_t j = 0; j < PANEL; j++) {
        scales[j] = f32_to_bf16(peaks[j] / 126.9f); /* rounded down, it still keeps the peak under 127.5 steps */
        const float scale = bf16_to_f32(scales[j]);
        inverses[j] = scale > 1e-30f ? 1 / scale : 0;
    }
    memcpy(factors_at(to, first), scales, sizeof scales);
    uint32_t words[MIX_GROUP / 4][PANEL] = {0};
    for (size_t i = 0; i < MIX_GROUP; i++)
        for (size_t j = 0; j < PANEL; j++) /* adding 2^23 leaves the nearest integer in the low bits */
            words[i / 4][j] |= (f32_to_bits(values[i * stride + j] * inverses[j] + (0x1p23f + 128)) & 255) << i % 4 * 8;
    memcpy(unit_at(to, first), words, sizeof words);
}

static void transpose_group(void *context, size_t index, size_t worker) {
    const pack_job *job = context;
    const matrix *m = job->m;
    const size_t first = (job->first + index) * MIX_GROUP, count = size_min(MIX_GROUP, m->rows - first);
    float *rows = job->rows + worker * MIX_GROUP * m->cols;
    for (size_t i = 0; i < count; i++) weight_stack_read_floats(&m->source, first + i, rows + i * m->cols);
    memset(rows + count * m->cols, 0, (MIX_GROUP - count) * m->cols * sizeof *rows);
    for (size_t panel = 0; panel < m->cols / PANEL; panel++)
        quantize_columns(rows + panel * PANEL, m->cols,
                         &(code_row){MIX_FORMAT, MIX_DEPTH, transposed_panel(m, first, panel), 0}, first % MIX_DEPTH);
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
    packed_matrix *packed = m->packed;
    *packed = plan_bands(cpu, m);
    memory += HEADER_BYTES;
    for (band *b = packed->bands; b < packed->bands + packed->band_count; memory += band_bytes(m, b++)) {
        b->panels = memory;
        pack_band(cpu, m, b);
    }
    packed->transposed = transposed ? memory : NULL;
    return transposed ? pack_transposed(cpu, m, err) : GESSO_OK;
}

void cpu_free_matrix(backend *be, matrix *m) {
    (void)be;
    arena_give_back(m->packed);
    m->packed = NULL;
}

/* ---- Reading back ---- */

void matrix_read_packed(const matrix *m, size_t expert, size_t row, size_t first, size_t count, float *out) {
    const bool multiplied = row >= matrix_width(m); /* it is an up row, not a gate row */
    const size_t output = multiplied ? row - matrix_width(m) : row;
    const size_t panel = m->gate ? output / (PANEL / 2) : output / PANEL;
    const size_t place = output - panel * panel_outputs(m) + (multiplied ? PANEL / 2 : 0);
    const band *b = ((const packed_matrix *)m->packed)->bands;
    while (panel >= b->first_panel + b->panel_count) b++;
    unsigned char *data = band_panel(b, expert, panel);
    if (b->format.codes)
        code_row_read(&(code_row){b->format, m->cols, data, place}, first, count, out);
    else
        for (size_t c = 0; c < count; c++) out[c] = panel_float(data, b->format.type, (first + c) * PANEL + place);
}

void matrix_read_row(const matrix *m, size_t row, float *out) {
    if (m->packed)
        matrix_read_packed(m, 0, row, 0, m->cols, out);
    else
        weight_stack_read_floats(&m->source, row, out);
}
