/* Matmuls with weights: whether each goes to cuBLASLt, a GEMV or a GEMM, and with what split-K. */
#include "base/size.h"
#include "runtime/backend/adapters.h"
#include "runtime/backend/cuda/few_rows.h"
#include "runtime/backend/cuda/gpu.h"

/* Below this many rows a GEMM is bound by reading its weights, and their INT8 copy is no smaller. */
enum { INT8_ROWS_LEAST = 128 };

/* More rows than this choose enough experts to fill the GPU with Hopper's grouped GEMM. */
enum { EXPERT_GEMV_ROWS = 1 };

bool takes_int8(const gpu *c, size_t rows) { return c->int8 && (rows >= INT8_ROWS_LEAST || c->deterministic); }

static bool uses_int8(const gpu *c, const matrix *m, size_t rows) {
    return ((const gpu_matrix *)m->packed)->int8.data && takes_int8(c, rows);
}

static bool suits_ordered_gemv(const gpu *c, const gemm_job *job) {
    const int most_rows = job->route.counts ? EXPERT_GEMV_ROWS : ORDERED_GEMV_ROWS;
    return c->queue.hopper && job->rows <= most_rows && job->w.tiles > 1 && job->w.layout != LAYOUT_TILES_INT8 &&
           job->w.cols % TILE_COLS == 0;
}

/* The GEMV adds in another order than the GEMMs, so in deterministic mode a matrix uses it always or never. A matrix of
 * one tile, such as a router, cannot fill the GPU with a GEMM, whatever the rows. */
static bool suits_gemv(const gpu *c, const gemm_job *job) {
    const bool is_short = job->w.tiles == 1 && !job->route.counts;
    if (job->w.layout == LAYOUT_TILES_INT8) return false;
    if (c->deterministic) return is_short;
    if (job->route.counts) return job->rows <= (c->queue.hopper ? EXPERT_GEMV_ROWS : GEMV_ROWS);
    return job->rows <= (is_short ? 64 * GEMV_ROWS : c->queue.hopper ? GEMV_ROWS : 3 * GEMV_ROWS);
}

gemm_kernel choose_gemm(const gpu *c, const gemm_job *job, bool may_split) {
    if (suits_ordered_gemv(c, job)) return KERNEL_ORDERED_GEMV;
    if (suits_gemv(c, job)) return KERNEL_GEMV;
    if (!c->queue.hopper || job->y_pitch % (job->w.gate ? 2 : 4)) return KERNEL_TILED;
    if (job->w.layout == LAYOUT_TILES_INT8) return KERNEL_DENSE;
    if (job->route.counts || job->w.layout == LAYOUT_TILES_16) return KERNEL_GROUPED;
    if (job->rows <= SKINNY_ROWS_MAX) return KERNEL_SKINNY;
    const bool fills_gpu = may_split || job->w.tiles > c->queue.sm_count;
    return job->rows <= 128 && fills_gpu ? KERNEL_GROUPED : KERNEL_DENSE;
}

/* The split-K that fills the GPU once. In deterministic mode it is that of one request's step, whatever the rows. */
static int choose_splits(const gpu *c, gemm_job job) {
    enum { STEPS_LEAST = 4 };
    if (c->deterministic) job.rows = (int)size_max(c->limits.canvas_length, 1);
    const size_t rows = (size_t)job.rows, tiles = (size_t)job.w.tiles, sm_count = (size_t)c->queue.sm_count;
    size_t to_fill = 1;
    switch (choose_gemm(c, &job, true)) {
    case KERNEL_GEMV: /* each of its warps needs several steps of columns */
        if (!c->deterministic)
            to_fill =
                size_min(2 * sm_count / (tiles * TILE_STRIPS * div_up(rows, GEMV_ROWS)), (size_t)job.w.steps / 24);
        break;
    case KERNEL_ORDERED_GEMV: to_fill = 2 * sm_count / tiles; break;
    case KERNEL_TILED: to_fill = 2 * sm_count / (tiles * div_up(rows, 64)); break;
    case KERNEL_GROUPED: to_fill = sm_count / (div_up(tiles, GROUPED_TILES) * div_up(rows, GROUPED_ROWS_MAX)); break;
    case KERNEL_DENSE: return dense_gemm_splits(&c->queue, &job);
    case KERNEL_SKINNY: return skinny_gemm_splits(&c->queue, &job);
    }
    return (int)size_max(size_min(size_min(to_fill, SPLITS_MAX), (size_t)job.w.steps / STEPS_LEAST), 1);
}

/* Returns the job with INT8 operands. x is quantized here, unless the residual kernel has done that already. */
static gemm_job in_int8(gpu *c, const matrix *m, gemm_job job, const void *quantized_of) {
    if (quantized_of != job.x) launch_quantize_rows(&c->queue, job.x, job.rows, job.w.cols, c->scratch.quantized);
    const activation gate = job.w.gate;
    job.w = ((const gpu_matrix *)m->packed)->int8;
    job.w.gate = gate;
    job.x = (const device_bf16 *)c->scratch.quantized.codes;
    job.x_scales = c->scratch.quantized.scales;
    return job;
}

/* With `may_split`, the result may be left as split-K partial sums, which the reader gets from take_parts. */
static void matmul_tiles(gpu *c, const matrix *m, gemm_job job, bool may_split) {
    static void (*const launchers[])(cuda_queue *, const gemm_job *) = {launch_gemv,       launch_ordered_gemv,
                                                                        launch_tiled_gemm, launch_grouped_gemm,
                                                                        launch_dense_gemm, launch_skinny_gemm};
    if (uses_int8(c, m, (size_t)job.rows)) {
        job = in_int8(c, m, job, c->quantized_of);
        c->quantized_of = NULL;
    }
    job.splits = may_split ? choose_splits(c, job) : 1;
    if (job.splits > 1) {
        job.y = c->scratch.parts;
        c->parts = job.splits;
    }
    launchers[choose_gemm(c, &job, may_split)](&c->queue, &job);
}

split_values take_parts(gpu *c, const void *y, size_t values) {
    const split_values result = {c->parts > 1 ? c->scratch.parts : y, c->parts, values};
    c->parts = 1;
    c->quantized_of = NULL;
    return result;
}

static bool uses_cublas(const gpu *c, const matrix *m, size_t rows) {
    return on_gpu(m)->layout == LAYOUT_PLAIN && !uses_int8(c, m, rows);
}

gemm_job matmul_to_f32(gpu *c, const matrix *m, int rows, const device_bf16 *x, float *y, int pitch) {
    const device_matrix *w = on_gpu(m);
    const gemm_job job = {
        .w = *w, .bias = bias_of(m), .rows = rows, .x = x, .y = y, .y_pitch = pitch, .y_is_f32 = true};
    if (!uses_cublas(c, m, (size_t)rows))
        matmul_tiles(c, m, job, false);
    else if (!launch_plain_gemv(&c->queue, &job))
        blas_gemm(c, &(blas_shape){.rows = rows, .inner = w->cols, .outputs = pitch, .y_is_f32 = true}, w->data, x, y);
    return job;
}

/* Applies the bias and the gate to `before_gate`, for the rows of the spans [first, end). */
static void gate_spans(gpu *c, const gemm_job *job, const span *first, const span *end,
                       const device_bf16 *before_gate) {
    const size_t each = job->route.counts ? (size_t)job->route.per_row : 1, start = first->first_row * each;
    const size_t stop = size_min(end[-1].first_row + end[-1].rows, (size_t)job->rows) * each;
    if (start < stop)
        launch_gate_pairs(&c->queue, &job->w, job->bias, (int)(stop - start), before_gate + start * (size_t)job->w.rows,
                          (device_bf16 *)job->y + start * (size_t)job->y_pitch);
}

/* LoRA deltas are added before the gate, so a gated GEMM that has some first writes its ungated result to
 * `before_gate`. That rounds once more, so in deterministic mode spans without deltas keep the fused GEMM's result. */
void matmul_tiles_with_lora(gpu *c, const matrix *m, const gemm_job *job, device_bf16 *before_gate) {
    const bool in_two_steps = job->w.gate && batch_adapts(c->work, m);
    if (!in_two_steps || c->deterministic) matmul_tiles(c, m, *job, false);
    if (!in_two_steps) {
        lora_matmul(c, m, job);
        return;
    }
    gemm_job whole = *job;
    whole.w.gate = ACTIVATION_NONE;
    whole.bias = NULL;
    whole.y = before_gate;
    whole.y_pitch = job->w.rows;
    matmul_tiles(c, m, whole, false);
    whole.w.gate = job->w.gate;
    lora_matmul(c, m, &whole);
    const span *first = c->work->spans, *end = first + c->work->count;
    if (!c->deterministic) gate_spans(c, job, first, end, before_gate);
    for (const span *s = first; c->deterministic && s < end; s++)
        if (next_lora_delta(&(lora_walk){.s = s, .m = m})) gate_spans(c, job, s, s + 1, before_gate);
}

static void matmul_cublas(gpu *c, const matrix *m, const gemm_job *job) {
    const device_matrix *w = &job->w;
    device_bf16 *sums = w->gate ? c->scratch.before_gate : job->y;
    blas_gemm(c, &(blas_shape){.rows = job->rows, .inner = w->cols, .outputs = w->rows}, w->data, job->x, sums);
    lora_matmul(c, m, &(gemm_job){.w.cols = w->cols, .rows = job->rows, .x = job->x, .y = sums, .y_pitch = w->rows});
    if (job->bias || w->gate) launch_bias_and_gate(&c->queue, w, job->bias, job->rows, sums, job->y);
}

gemm_job gemm_job_of(const linear_op *op) {
    return (gemm_job){.w = *on_gpu(op->w),
                      .bias = bias_of(op->w),
                      .rows = (int)op->rows,
                      .x = op->x,
                      .y = op->y,
                      .y_pitch = (int)matrix_width(op->w),
                      .splits = 1};
}

void gpu_linear(backend *be, const linear_op *op) {
    gpu *c = gpu_of(be);
    gemm_job job = gemm_job_of(op);
    if (c->quantized_of == op->y) c->quantized_of = NULL; /* the planner has given that buffer to another value */
    if (uses_cublas(c, op->w, op->rows)) {
        if (batch_adapts(c->work, op->w) || !launch_plain_gemv(&c->queue, &job)) matmul_cublas(c, op->w, &job);
    } else if (job.w.gate) {
        matmul_tiles_with_lora(c, op->w, &job, c->scratch.before_gate);
    } else {
        matmul_tiles(c, op->w, job, op->read_once);
        if (c->parts > 1) job.y = c->scratch.parts; /* LoRA deltas are added to the first partial sum */
        lora_matmul(c, op->w, &job);
    }
}
