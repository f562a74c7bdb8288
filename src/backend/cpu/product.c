/* Cuts a product into tiles of TILE_ROWS activation rows by one panel, and finishes each while it is in cache. */
#include "backend/cpu/product.h"

#include <stdalign.h>

#include "base/size.h"

enum { TASKS_PER_THREAD = 4 };

typedef struct {
    const cpu_backend *cpu;
    product_op p;
    size_t panels, parts; /* of one expert; a part is a task's run of panels */
} product_job;

/* A gated panel holds the gate's rows and then the rows that they multiply, so it gives half as many outputs. */
static size_t panel_outputs(const matrix *m) { return m->gate ? PANEL / 2 : PANEL; }

/* The row of an expert at a place in a panel. Places past the end repeat the last row, and their results are dropped.
 */
static size_t panel_row(const matrix *m, size_t panel, size_t place) {
    const size_t outputs = panel_outputs(m), width = matrix_width(m);
    return place / outputs * width + size_min(panel * outputs + place % outputs, width - 1);
}

static void multiply_exactly(const product_job *job, size_t expert, size_t panel, const void *const *x, size_t rows,
                             float *tile, size_t worker) {
    const matrix *m = job->p.w;
    float *weights = worker_scratch(job->cpu, worker);
    for (size_t place = 0; place < PANEL; place += DOT_ROWS) {
        for (size_t j = 0; j < DOT_ROWS; j++)
            weight_stack_read_floats(&m->source, expert * m->rows + panel_row(m, panel, place + j),
                                     weights + j * m->cols);
        job->cpu->kernels->floats->dot(weights, m->cols, x, rows, tile + place);
    }
}

static void finish_tile(const product_job *job, size_t panel, const size_t *slots, size_t rows, float *tile) {
    const matrix *m = job->p.w;
    if (m->bias) {
        float bias[PANEL];
        for (size_t place = 0; place < PANEL; place++) bias[place] = m->bias->data[panel_row(m, panel, place)];
        for (size_t t = 0; t < rows; t++)
            for (size_t place = 0; place < PANEL; place++) tile[t * PANEL + place] += bias[place];
    }
    if (m->gate) job->cpu->kernels->rows->gate(tile, rows, m->gate);
    const size_t width = matrix_width(m), first = panel * panel_outputs(m);
    const size_t count = size_min(panel_outputs(m), width - first);
    for (size_t t = 0; t < rows; t++) {
        const float gain = job->p.gains ? job->p.gains[slots[t]] : 1;
        float *restrict y = job->p.y + slots[t] * width + first;
        for (size_t place = 0; place < count; place++) y[place] = tile[t * PANEL + place] * gain;
    }
}

static void multiply_part(void *context, size_t index, size_t worker) {
    const product_job *job = context;
    const product_op *p = &job->p;
    const segment *s = &p->segments[index / job->parts];
    const size_t part = index % job->parts;
    const size_t first_panel = job->panels * part / job->parts, end_panel = job->panels * (part + 1) / job->parts;
    for (size_t done = 0; done < s->count; done += TILE_ROWS) {
        const size_t rows = size_min(TILE_ROWS, s->count - done);
        size_t slots[TILE_ROWS];
        const void *x[TILE_ROWS];
        for (size_t t = 0; t < rows; t++) {
            slots[t] = p->order ? p->order[s->first + done + t] : done + t;
            x[t] = p->x + slots[t] / p->slots_per_row * p->w->cols;
        }
        for (size_t panel = first_panel; panel < end_panel; panel++) {
            alignas(64) float tile[TILE_ROWS * PANEL];
            multiply_exactly(job, s->expert, panel, x, rows, tile, worker);
            finish_tile(job, panel, slots, rows, tile);
        }
    }
}

void product_run(const cpu_backend *cpu, const product_op *p) {
    if (!p->rows) return;
    const segment whole = {.count = p->rows};
    product_job job = {.cpu = cpu, .p = *p, .panels = div_up(matrix_width(p->w), panel_outputs(p->w))};
    if (!p->segments) {
        job.p.segments = &whole;
        job.p.segment_count = job.p.slots_per_row = 1;
    }
    job.parts = size_min(job.panels, div_up(TASKS_PER_THREAD * pool_threads(cpu->team), job.p.segment_count));
    pool_run(cpu->team, job.p.segment_count * job.parts, multiply_part, &job);
}

void cpu_linear(backend *be, const linear_op *op) {
    product_run(cpu_of(be), &(product_op){.w = op->w, .x = op->x, .rows = op->rows, .y = op->y});
}
