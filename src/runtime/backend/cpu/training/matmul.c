/* A frozen matrix's forward matmul uses serving's kernels. Every other matmul packs its right operand into float32
 * panels, a small piece at a time, so that no matrix is ever held transposed or dequantized. The order of a sum depends
 * on the shapes alone, and not on the threads. */
#include <stdalign.h>
#include <string.h>

#include "runtime/backend/cpu/matmul.h"
#include "runtime/backend/cpu/pack.h"

enum {
    DEPTH = 192,     /* of a piece, which stays in the L1 cache */
    BLOCK_ROWS = 60, /* whole tiles of every kernel set */
    STRIP_ROWS = 12, /* likewise, and few enough for the CPU to prefetch along each row */
    TASKS_PER_THREAD = 4,
};

typedef struct {
    const cpu_backend *cpu;
    matmul_op op;
    const project_op *frozen;    /* its matrix replaces b; or NULL */
    size_t depth, panels, parts; /* a part is a task's run of c's rows */
} gemm_job;

static void read_frozen(const project_op *op, size_t row, size_t first, size_t count, float *scratch, float *out) {
    if (op->w->packed) {
        matrix_read_packed(op->w, op->expert, op->first_row + row, first, count, out);
        return;
    }
    weight_stack_read_floats(&op->w->source, op->expert * op->w->rows + op->first_row + row, scratch);
    memcpy(out, scratch + first, count * sizeof *out);
}

typedef struct {
    size_t item;         /* among the op's `count` */
    size_t first, width; /* c's columns */
    size_t from, depth;  /* the range of the inner dimension */
} piece;

static void lay_out(const gemm_job *p, piece at, size_t worker, float *restrict panel) {
    const factor b = p->op.b;
    const float scale = p->op.scale;
    if (at.width < PANEL) memset(panel, 0, at.depth * PANEL * sizeof *panel);
    if (p->frozen) {
        for (size_t i = 0; i < at.depth; i++)
            read_frozen(p->frozen, at.from + i, at.first, at.width, worker_scratch(p->cpu, worker), panel + i * PANEL);
    } else if (b.transposed) {
        const float *from = b.first.data + at.item * b.step + at.first * b.first.stride + at.from;
        for (size_t j = 0; j < at.width; j++)
            for (size_t i = 0; i < at.depth; i++) panel[i * PANEL + j] = from[j * b.first.stride + i] * scale;
    } else {
        const float *from = b.first.data + at.item * b.step + at.from * b.first.stride + at.first;
        for (size_t i = 0; i < at.depth; i++)
            for (size_t j = 0; j < at.width; j++) panel[i * PANEL + j] = from[i * b.first.stride + j] * scale;
    }
}

static void multiply_block(const gemm_job *p, piece at, const float *panel, size_t row, size_t rows) {
    const factor a = p->op.a, c = p->op.c;
    const size_t across = a.transposed ? 1 : a.first.stride, along = a.transposed ? a.first.stride : 1;
    const void *x[BLOCK_ROWS];
    for (size_t t = 0; t < rows; t++) x[t] = a.first.data + at.item * a.step + (row + t) * across + at.from * along;
    float *out = c.first.data + at.item * c.step + row * c.first.stride + at.first;
    tile work = {.w = panel,
                 .format.type = DTYPE_F32,
                 .depth = at.depth,
                 .x = x,
                 .rows = rows,
                 .x_gap = along - 1,
                 .out = out,
                 .out_stride = c.first.stride,
                 .accumulate = p->op.add || at.from};
    if (at.width == PANEL) {
        p->cpu->kernels->floats->multiply(&work);
        return;
    }
    alignas(64) float whole[BLOCK_ROWS * PANEL];
    const bool add = work.accumulate;
    work.out = whole;
    work.out_stride = PANEL;
    work.accumulate = false;
    p->cpu->kernels->floats->multiply(&work);
    for (size_t t = 0; t < rows; t++, out += c.first.stride)
        for (size_t j = 0; j < at.width; j++) out[j] = whole[t * PANEL + j] + (add ? out[j] : 0);
}

static void multiply_part(void *context, size_t index, size_t worker) {
    const gemm_job *p = context;
    const tensor_view c = p->op.c.first;
    const size_t part = index / p->panels % p->parts, blocks = div_up(c.rows, BLOCK_ROWS);
    const size_t end = size_min(blocks * (part + 1) / p->parts * BLOCK_ROWS, c.rows);
    piece at = {.item = index / p->panels / p->parts, .first = index % p->panels * PANEL};
    at.width = size_min(PANEL, c.width - at.first);
    alignas(64) float panel[DEPTH * PANEL];
    for (; at.from < p->depth; at.from += DEPTH) {
        at.depth = size_min(DEPTH, p->depth - at.from);
        lay_out(p, at, worker, panel);
        for (size_t row = blocks * part / p->parts * BLOCK_ROWS; row < end; row += BLOCK_ROWS)
            multiply_block(p, at, panel, row, size_min(BLOCK_ROWS, end - row));
    }
}

/* When the inner dimension is a LoRA rank, the matmul is bound by reading and writing c, so it walks c's rows. */
static void multiply_strip(void *context, size_t index, size_t worker) {
    const gemm_job *p = context;
    const tensor_view c = p->op.c.first;
    alignas(64) float panel[PANEL * PANEL];
    for (piece at = {.depth = p->depth}; at.first < c.width; at.first += PANEL) {
        at.width = size_min(PANEL, c.width - at.first);
        lay_out(p, at, worker, panel);
        multiply_block(p, at, panel, index * STRIP_ROWS, size_min(STRIP_ROWS, c.rows - index * STRIP_ROWS));
    }
}

/* When c is only a LoRA rank wide, a panel would be mostly empty, so dot products are used instead. */
static void dot_strip(void *context, size_t index, size_t worker) {
    (void)worker;
    const gemm_job *p = context;
    const tensor_view a = p->op.a.first, b = p->op.b.first, c = p->op.c.first;
    const size_t first = index * STRIP_ROWS, rows = size_min(STRIP_ROWS, c.rows - first);
    const void *x[STRIP_ROWS];
    float sums[STRIP_ROWS * PANEL];
    for (size_t t = 0; t < rows; t++) x[t] = a.data + (first + t) * a.stride;
    for (size_t j = 0; j < c.width; j += DOT_ROWS)
        p->cpu->kernels->floats->dot(b.data + j * b.width, b.width, x, rows, sums + j);
    for (size_t t = 0; t < rows; t++) {
        float *out = c.data + (first + t) * c.stride;
        for (size_t j = 0; j < c.width; j++) out[j] = sums[t * PANEL + j] * p->op.scale + (p->op.add ? out[j] : 0);
    }
}

static void multiply(const cpu_backend *cpu, const matmul_op *op, const project_op *frozen) {
    gemm_job p = {.cpu = cpu,
                  .op = *op,
                  .frozen = frozen,
                  .depth = op->a.transposed ? op->a.first.rows : op->a.first.width,
                  .panels = div_up(op->c.first.width, PANEL)};
    const tensor_view b = op->b.first;
    const bool narrow = op->b.transposed && b.rows < PANEL && b.rows % DOT_ROWS == 0 && b.stride == b.width;
    if (op->count == 1 && !frozen && (narrow || p.depth <= PANEL)) {
        parallel_for(cpu->team, div_up(op->c.first.rows, STRIP_ROWS), narrow ? dot_strip : multiply_strip, &p);
        return;
    }
    p.parts = size_min(div_up(TASKS_PER_THREAD * thread_pool_size(cpu->team), op->count * p.panels),
                       div_up(op->c.first.rows, BLOCK_ROWS));
    parallel_for(cpu->team, op->count * p.panels * p.parts, multiply_part, &p);
}

void cpu_matmul(backend *be, const matmul_op *op) { multiply(cpu_of(be), op, NULL); }

void cpu_project(backend *be, const project_op *op) {
    if (op->back) {
        multiply(cpu_of(be), &(matmul_op){.a.first = op->y, .c.first = op->x, .count = 1, .add = true}, op);
        return;
    }
    matmul_run(cpu_of(be), &(matmul_args){.w = op->w,
                                          .x = op->x.data,
                                          .rows = op->x.rows,
                                          .y = op->y.data,
                                          .y_stride = op->y.stride,
                                          .plain_outputs = op->y.width,
                                          .first_output = op->first_row,
                                          .slots_per_row = 1,
                                          .segments = &(segment){.expert = op->expert, .count = op->x.rows},
                                          .segment_count = 1});
}
