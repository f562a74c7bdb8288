/* The ordinary forward pass runs on a CPU backend whose table of operations is replaced by one that watches them. It
 * loads each matrix only for the operation that reads it, so a model need not fit in memory to be converted. */

#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/engine/placement.h"
#include "workbench/convert/calibration.h"

enum { USUAL_ROWS = 16 };

typedef struct {
    backend_ops ops; /* first, so that an operation finds its observer through the backend */
    const backend_ops *real;
    float **squares; /* by matrix number: [cols], summed over the tokens */
    gesso_error fault;
} observer;

static observer *observer_of(const backend *be) { return (observer *)be->ops; }

static void observe(observer *o, const matrix *w, const float *x, size_t rows) {
    float **sums = &o->squares[w->number];
    if (!*sums && !(*sums = calloc(w->cols, sizeof **sums))) {
        o->fault.kind = error_no_memory(&o->fault);
        return;
    }
    for (size_t row = 0; row < rows; row++)
        for (size_t c = 0; c < w->cols; c++) (*sums)[c] += x[row * w->cols + c] * x[row * w->cols + c];
}

static bool bring(backend *be, const matrix *w) {
    observer *o = observer_of(be);
    if (!o->fault.kind) o->fault.kind = o->real->load_matrix(be, (matrix *)w, &o->fault);
    return !o->fault.kind;
}

static void drop(backend *be, const matrix *w) {
    observer_of(be)->real->free_matrix(be, (matrix *)w);
    weight_stack_release(&w->source, 0, w->source.rows);
}

static gesso_status load_later(backend *be, matrix *w, gesso_error *err) {
    (void)be, (void)w, (void)err;
    return GESSO_OK;
}

static void watch_embed(backend *be, const embed_op *op) {
    if (bring(be, op->table)) observer_of(be)->real->embed(be, op);
    drop(be, op->table);
}

static void watch_linear(backend *be, const linear_op *op) {
    observe(observer_of(be), op->w, op->x, op->rows);
    if (bring(be, op->w)) observer_of(be)->real->linear(be, op);
    drop(be, op->w);
}

/* Each expert sees too few tokens for figures of its own, so all share those of their input. */
static void watch_moe(backend *be, const moe_op *op) {
    observe(observer_of(be), op->router, op->router_x, op->rows);
    observe(observer_of(be), op->gate_up, op->x, op->rows);
    if (bring(be, op->router) && bring(be, op->gate_up) && bring(be, op->down)) observer_of(be)->real->moe(be, op);
    drop(be, op->router);
    drop(be, op->gate_up);
    drop(be, op->down);
}

/* Nothing reads the logits. */
static void watch_head(backend *be, const head_op *op) {
    if (op->w) observe(observer_of(be), op->w, op->x, CALIBRATION_TOKENS);
}

static gesso_status run_rows(plan *p, backend *be, const token_list *tokens, gesso_error *err) {
    const gesso_model_options one_row = GESSO_MODEL_OPTIONS(.context = CALIBRATION_TOKENS, .max_requests = 1);
    placement place = placement_measure(p->m, &one_row, be, CALIBRATION_TOKENS);
    place.pages.budget = SIZE_MAX; /* the pools grow only as far as one row needs */
    size_t largest = 0;            /* the matrices are loaded as they are needed, and dropped again */
    for (size_t i = 0; i < p->m->text.matrix_count; i++)
        largest = size_max(largest, be->ops->matrix_bytes(be, &place.limits, p->m->text.matrices[i]));
    TRY(plan_claim_memory(p, largest + place.scratch_bytes + placement_sequence_bytes(&place, CALIBRATION_TOKENS),
                          err));
    gesso_status status = model_load(p->m, be, &place.limits, err);
    convert_progress progress = {"calibrating", "rows", 0, tokens->count / CALIBRATION_TOKENS};
    for (; status == GESSO_OK && progress.done < progress.total; progress.done++) {
        status = plan_report(p, &progress, err);
        if (status == GESSO_OK)
            status = calibration_run(p->m, &place.pages, tokens->ids + progress.done * CALIBRATION_TOKENS, NULL, err);
        const gesso_error *fault = &observer_of(be)->fault;
        if (status == GESSO_OK && fault->kind) status = error_set(err, fault->kind, "%s", fault->message);
    }
    model_unload(p->m);
    kv_cache_free_idle(&place.pages);
    return status;
}

static gesso_status watch_model(plan *p, const token_list *tokens, gesso_error *err) {
    if (!(p->importance = (float **)calloc(p->m->text.matrix_count, sizeof *p->importance)))
        return error_no_memory(err);
    backend *be = NULL;
    TRY(cpu_backend_open(&(backend_options){.precision = GESSO_PRECISION_EXACT, .threads = p->options->threads}, &be,
                         err));
    observer o = {.ops = *be->ops, .real = be->ops, .squares = p->importance};
    o.ops.load_matrix = load_later;
    o.ops.embed = watch_embed;
    o.ops.linear = watch_linear;
    o.ops.moe = watch_moe;
    o.ops.head = watch_head;
    be->ops = &o.ops;
    const gesso_status status = run_rows(p, be, tokens, err);
    o.real->close(be);
    return status;
}

static bool is_usable(const float *squares, size_t count) {
    float sum = 0;
    for (size_t i = 0; squares && i < count; i++) sum += squares[i];
    return sum > 0 && isfinite(sum);
}

gesso_status imatrix_measure(plan *p, gesso_error *err) {
    passages rows = {0};
    gesso_status status = calibration_read(p, USUAL_ROWS, &rows, err);
    const bool untokenized = status != GESSO_OK && status != GESSO_NO_MEMORY && !p->options->calibration;
    if (status == GESSO_OK) status = watch_model(p, &rows.tokens, err);
    passages_free(&rows);
    if (untokenized) return GESSO_OK;
    TRY(status);
    for (planned_module *m = p->modules; m < p->modules + p->module_count; m++) {
        const float *squares = plan_is_text(p, m) ? p->importance[m->from.in->number] : NULL;
        if (is_usable(squares, m->from.in->cols)) m->importance = squares;
    }
    return GESSO_OK;
}
