/* Cuts a matmul into tiles of TILE_ROWS activation rows by one panel, and runs each epilogue while its tile is hot. */
#include "runtime/backend/cpu/matmul.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

#include "runtime/backend/cpu/pack.h"

enum { RUNS_PER_THREAD = 2, VALUES_PER_QUANTIZE = 16384, LEAST_COLUMNS = 1024 };

typedef struct {
    const cpu_backend *cpu;
    matmul_args p;
    const band *packed;         /* NULL on the exact path */
    const unsigned char *input; /* x as the kernels take it */
    size_t row_bytes;
    size_t first_panel, wanted;
    alignas(64) atomic_size_t claimed; /* of the wanted panels, counted through all the segments */
} matmul_job;

typedef struct {
    const cpu_backend *cpu;
    const float *x;
    size_t rows, cols, padded;
    panel_format format;
    size_t row_bytes, rows_per_task;
    size_t pieces, piece_cols; /* of a row */
} quantize_job;

static void quantize_part(void *context, size_t index, size_t worker) {
    (void)worker;
    const quantize_job *job = context;
    const integer_kernels *kernels = job->cpu->kernels->integers;
    const size_t first = index / job->pieces * job->rows_per_task, col = index % job->pieces * job->piece_cols;
    for (size_t row = first; row < size_min(first + job->rows_per_task, job->rows); row++) {
        const float *x = job->x + row * job->cols;
        unsigned char *out = job->cpu->scratch.quantized + row * job->row_bytes;
        if (job->format.int16)
            job->cpu->kernels->int16->round_row(x, job->cols, out);
        else
            kernels->quantize(x + col, size_min(job->piece_cols, job->cols - col),
                              size_min(job->piece_cols, job->padded - col), job->format.codes,
                              out + kernels->quantized_bytes(job->format.codes, col));
    }
}

size_t matmul_quantize(const cpu_backend *cpu, const float *x, size_t rows, size_t cols, panel_format format) {
    const size_t padded = format.int16 ? cols : round_up(cols, STRIPE);
    quantize_job job = {.cpu = cpu,
                        .x = x,
                        .rows = rows,
                        .cols = cols,
                        .padded = padded,
                        .format = format,
                        .row_bytes = format.int16 ? int16_row_bytes(cols)
                                                  : cpu->kernels->integers->quantized_bytes(format.codes, padded),
                        .rows_per_task = div_up(VALUES_PER_QUANTIZE, cols)};
    /* With few rows, threads share each one. Its values are in other cores' caches, and one core fetches them slowly.
     */
    const size_t tasks = div_up(rows, job.rows_per_task);
    const size_t sharers = format.int16 ? 1 : div_up(thread_pool_size(cpu->team), tasks);
    job.piece_cols = round_up(size_max(div_up(cols, sharers), LEAST_COLUMNS), STRIPE);
    job.pieces = div_up(cols, job.piece_cols);
    parallel_for(cpu->team, tasks * job.pieces, quantize_part, &job);
    return job.row_bytes;
}

/* The activation rows of a tile. */
typedef struct {
    size_t count;
    size_t slots[TILE_ROWS];
    const void *x[TILE_ROWS];
} row_set;

/* With a `spacing`, this is a GEMV over STREAMS panels that lie that many panels apart. */
static void multiply_packed(const matmul_job *job, size_t expert, size_t panel, size_t spacing, const row_set *rows,
                            float *out) {
    const band *packed = job->packed;
    const unsigned char *w = band_panel(packed, expert, panel);
    const tile work = {.w = w,
                       .next = rows->count > 1 ? w + packed->panel_bytes : NULL,
                       .format = packed->format,
                       .depth = job->p.w->cols,
                       .x = rows->x,
                       .rows = rows->count,
                       .out = out,
                       .out_stride = PANEL,
                       .stream_bytes = spacing * packed->panel_bytes};
    const kernel_set *kernels = job->cpu->kernels;
    if (work.format.int16)
        kernels->int16->multiply(&work);
    else
        (work.format.codes ? kernels->integers->multiply : kernels->floats->multiply)(&work);
}

static void multiply_exactly(const matmul_job *job, size_t expert, size_t panel, const void *const *x, size_t rows,
                             float *sums, size_t worker) {
    const matrix *m = job->p.w;
    float *weights = worker_scratch(job->cpu, worker);
    for (size_t place = 0; place < PANEL; place += DOT_ROWS) {
        for (size_t j = 0; j < DOT_ROWS; j++)
            weight_stack_read_floats(&m->source, expert * m->rows + panel_row(m, panel, place + j),
                                     weights + j * m->cols);
        job->cpu->kernels->floats->dot(weights, m->cols, x, rows, sums + place);
    }
}

static void finish_tile(const matmul_job *job, size_t expert, size_t panel, const row_set *set, float *sums) {
    const size_t rows = set->count, *slots = set->slots;
    const matrix *m = job->p.w;
    if (m->bias) {
        float bias[PANEL];
        for (size_t place = 0; place < PANEL; place++)
            bias[place] = m->bias->data[expert * m->rows + panel_row(m, panel, place)];
        for (size_t t = 0; t < rows; t++)
            for (size_t place = 0; place < PANEL; place++) sums[t * PANEL + place] += bias[place];
    }
    const size_t width = matrix_width(m), stride = job->p.y_stride ? job->p.y_stride : width;
    for (size_t t = 0; job->p.addend && t < rows; t++) {
        const float *addend = job->p.addend + slots[t] * (m->gate ? m->rows : stride);
        if (!m->gate && (panel + 1) * PANEL <= width)
            for (size_t place = 0; place < PANEL; place++) sums[t * PANEL + place] += addend[panel * PANEL + place];
        else
            for (size_t place = 0; place < PANEL; place++)
                sums[t * PANEL + place] += addend[panel_row(m, panel, place)];
    }
    const bool halves = m->gate && job->p.plain_outputs;
    if (m->gate && !halves) job->cpu->kernels->rows->gate(sums, rows, m->gate);
    const size_t first = panel * panel_outputs(m);
    const size_t count = size_min(panel_outputs(m), width - first);
    for (size_t t = 0; t < rows; t++) {
        const float gain = job->p.gains ? job->p.gains[slots[t]] : 1;
        float *restrict y = job->p.y + slots[t] * stride + (first - job->p.first_output);
        for (size_t place = 0; place < count; place++) y[place] = sums[t * PANEL + place] * gain;
        if (halves) memcpy(y + width, sums + t * PANEL + PANEL / 2, count * sizeof *y);
    }
}

static void multiply_set(const matmul_job *job, size_t expert, size_t panel, size_t spacing, const row_set *row) {
    alignas(64) float out[STREAMS * PANEL];
    multiply_packed(job, expert, panel, spacing, row, out);
    for (size_t i = 0; i < STREAMS; i++) finish_tile(job, expert, panel + i * spacing, row, out + i * PANEL);
}

static void multiply_panels(const matmul_job *job, size_t expert, size_t first, size_t end, const row_set *rows,
                            size_t worker) {
    alignas(64) float out[TILE_ROWS * PANEL];
    const size_t spacing = job->packed && !job->packed->format.int16 && rows->count == 1 ? (end - first) / STREAMS : 0;
    for (size_t panel = first; panel < first + spacing; panel++) multiply_set(job, expert, panel, spacing, rows);
    for (size_t panel = first + spacing * STREAMS; panel < end; panel++) {
        if (job->packed)
            multiply_packed(job, expert, panel, 0, rows, out);
        else
            multiply_exactly(job, expert, panel, rows->x, rows->count, out, worker);
        finish_tile(job, expert, panel, rows, out);
    }
}

static void multiply_run(const matmul_job *job, const segment *s, size_t first, size_t end, size_t worker) {
    const matmul_args *p = &job->p;
    row_set rows;
    for (size_t done = 0, tiles = div_up(s->count, TILE_ROWS); tiles; done += rows.count, tiles--) {
        rows.count = div_up(s->count - done, tiles);
        for (size_t t = 0; t < rows.count; t++) {
            rows.slots[t] = p->order ? p->order[s->first + done + t] : s->first + done + t;
            rows.x[t] = job->input + rows.slots[t] / p->slots_per_row * job->row_bytes;
        }
        multiply_panels(job, s->expert, first, end, &rows, worker);
    }
}

/* Threads claim runs of panels that shrink with what is left: long runs read memory best, and short ones let all the
 * threads finish together. A MoE's GEMV keeps to whole sets of streams if every run can have one. */
static void multiply_part(void *context, size_t index, size_t worker) {
    (void)index;
    matmul_job *job = context;
    const size_t threads = thread_pool_size(job->cpu->team), total = job->p.segment_count * job->wanted;
    const size_t runs = RUNS_PER_THREAD * threads, least = job->p.rows == 1 && total >= runs * STREAMS ? STREAMS : 1;
    for (size_t at = atomic_load(&job->claimed); at < total;) {
        const size_t share = div_up(total - at, runs), first = at % job->wanted;
        const size_t count = size_min(share < STREAMS ? least : share / STREAMS * STREAMS, job->wanted - first);
        if (!atomic_compare_exchange_weak(&job->claimed, &at, at + count)) continue;
        multiply_run(job, &job->p.segments[at / job->wanted], job->first_panel + first,
                     job->first_panel + first + count, worker);
        at = atomic_load(&job->claimed);
    }
}

/* The first task also takes the panels that fill no set. */
static void gemv_part(void *context, size_t index, size_t worker) {
    const matmul_job *job = context;
    gemv_shares *shares = job->cpu->shares;
    const size_t first = job->first_panel, sets = shares->sets;
    const row_set row = {.count = 1, .x = {job->input}};
    if (!index) multiply_panels(job, 0, first + sets * STREAMS, first + job->wanted, &row, worker);
    for (size_t i = 0, set = 0; i < shares->threads; i++)
        while (gemv_shares_claim(shares, (worker + i) % shares->threads, &set))
            multiply_set(job, 0, first + set, sets, &row);
    thread_pool_read_ahead(job->cpu->team, worker, gemv_shares_upcoming(shares, worker));
}

/* Nothing, unless a GEMV of these panels could give each thread a share. Which experts a MoE will read is not known. */
static gemv_weights weights_to_share(const matmul_job *job) {
    const band *b = job->packed;
    const size_t sets = job->wanted / STREAMS;
    if (!b || b->format.int16 || job->p.segments || sets < RUNS_PER_THREAD * thread_pool_size(job->cpu->team))
        return (gemv_weights){0};
    return (gemv_weights){(uintptr_t)band_panel(b, 0, job->first_panel), b->panel_bytes, sets};
}

/* Multiplies by the wanted panels of a band, or on the exact path, where that is NULL, of the matrix. */
static void multiply_band(const cpu_backend *cpu, const matmul_args *p, const band *b) {
    size_t first = p->first_output / PANEL;
    size_t end = first + (p->plain_outputs ? div_up(p->plain_outputs, PANEL) : panel_count(p->w));
    if (b) {
        first = size_max(first, b->first_panel);
        end = size_min(end, b->first_panel + b->panel_count);
    }
    if (first >= end) return;
    const segment whole = {.count = p->rows};
    matmul_job job = {.cpu = cpu,
                      .p = *p,
                      .packed = b,
                      .input = (const unsigned char *)p->x,
                      .row_bytes = p->w->cols * sizeof(float),
                      .first_panel = first,
                      .wanted = end - first};
    if (b && (b->format.codes || b->format.int16)) {
        job.row_bytes = matmul_quantize(cpu, p->x, p->rows, p->w->cols, b->format);
        job.input = cpu->scratch.quantized;
    }
    const size_t threads = thread_pool_size(cpu->team);
    const gemv_weights weights = weights_to_share(&job);
    gemv_shares_note(cpu->shares, weights);
    if (p->rows == 1 && weights.sets) {
        gemv_shares_divide(cpu->shares, weights.sets, threads);
        parallel_for(cpu->team, threads, gemv_part, &job);
        return;
    }
    if (!p->segments) {
        job.p.segments = &whole;
        job.p.segment_count = job.p.slots_per_row = 1;
    }
    parallel_for(cpu->team, size_min(job.p.segment_count * job.wanted, threads), multiply_part, &job);
}

void matmul_run(const cpu_backend *cpu, const matmul_args *p) {
    if (!p->rows) return;
    const packed_matrix *packed = p->w->packed;
    for (size_t i = 0; i < (packed ? packed->band_count : 1); i++)
        multiply_band(cpu, p, packed ? &packed->bands[i] : NULL);
}
