#include "runtime/model/forward.h"

#include <string.h>

#include "base/float16.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/pipeline.h"
#include "runtime/model/plan.h"
#include "runtime/model/vision.h"

static void run_layers(backend *be, const model *m, const batch *work, bool cache_only) {
    const exec_pass pass = {{[ROWS_ALL] = work->rows, [ROWS_CANVAS] = work->canvas_rows}, .cache_only = cache_only};
    exec_run(m->text.plan, be, &pass);
}

static void head(backend *be, const model *m, const void *x, bool compact) {
    be->ops->head(be, &(head_op){.w = m->head,
                                 .table = m->embeddings,
                                 .table_scale = m->embedding_scale,
                                 .cap = m->logit_cap,
                                 .x = x,
                                 .compact = compact});
}

void forward_layers_pass(backend *be, const batch *work, void *context) { run_layers(be, context, work, false); }

void forward_head_pass(backend *be, const batch *work, void *context) {
    const model *m = context;
    if (work->outputs) head(be, m, m->text.plan->output, false);
}

static bool only_head_reads(const model *m, const batch *work) { return !work->wants_states && !model_has_mtp(m); }

static bool only_fills_cache(const model *m, const batch *work) { return !work->outputs && only_head_reads(m, work); }

/* A backend tells canvases' and adapters' rows by their places in the batch, so those cannot move. */
static bool narrows_to_outputs(const model *m, const batch *work) {
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        if (s->adapter_count) return false;
    return work->outputs && work->outputs <= work->rows / 2 && !work->canvas_rows && only_head_reads(m, work);
}

static void pass_before_head(backend *be, const batch *work, void *context) {
    const model *m = context;
    if (narrows_to_outputs(m, work))
        exec_run_for_outputs(m->text.plan, be, work);
    else
        run_layers(be, m, work, only_fills_cache(m, work));
}

static void pass_from_head(backend *be, const batch *work, void *context) {
    const model *m = context;
    if (work->outputs) head(be, m, m->text.plan->output, narrows_to_outputs(m, work));
}

void forward_pass(backend *be, const batch *work, void *context) {
    pass_before_head(be, work, context);
    pass_from_head(be, work, context);
}

bool forward_overlaps_masks(const model *m) { return m->be->ops->queue && !m->pipeline; }

gesso_status forward_begin(const model *m, batch *work, backend_pass **rest, gesso_error *err) {
    bool owes_masks = false;
    for (size_t i = 0; i < work->count; i++) owes_masks |= work->spans[i].write_masks != NULL;
    *rest = forward_pass;
    if (m->pipeline) {
        TRY(pipeline_run_layers(m, work, only_fills_cache(m, work), err));
        *rest = forward_head_pass;
    } else if (owes_masks && !work->canvas_rows) { /* a canvas reports experts_touched, which `queue` does not count */
        TRY(m->be->ops->queue(m->be, work, pass_before_head, (void *)m, err));
        *rest = pass_from_head;
    }
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        if (s->write_masks) s->write_masks(s->mask_context);
    return GESSO_OK;
}

void forward_prepare(batch *work) {
    *work = (batch){.spans = work->spans, .count = work->count, .replayable = true};
    for (size_t i = 0, canvases = 0; i < work->count; i++) {
        if (work->spans[i].role != ROLE_DENOISE) continue;
        const span canvas = work->spans[i];
        work->spans[i] = work->spans[canvases];
        work->spans[canvases++] = canvas;
    }
    for (span *s = work->spans; s < work->spans + work->count; s++) {
        s->first_row = work->rows;
        work->rows += s->rows;
        work->outputs += s->outputs;
        if (s->role == ROLE_DENOISE) work->canvas_rows += s->rows;
        if (s->last_state) work->wants_states = true;
        if (s->image_count) work->has_images = true;
    }
    /* A CUDA graph is found by the batch's shape, which does not show that the last layer is needed. */
    if (work->wants_states) work->replayable = false;
}

gesso_status forward_download(backend *be, const void *from, size_t count, float *to, gesso_error *err) {
    TRY(be->ops->download(be, to, from, count * be->activation_bytes, err));
    /* Widened in place, from the end. */
    for (size_t i = count; be->activation_bytes == sizeof(bf16) && i--;) {
        bf16 narrow = 0;
        memcpy(&narrow, (const char *)to + i * sizeof narrow, sizeof narrow);
        to[i] = bf16_to_f32(narrow);
    }
    return GESSO_OK;
}

gesso_status forward_upload(backend *be, float *from, size_t count, void *to, gesso_error *err) {
    for (size_t i = 0; be->activation_bytes == sizeof(bf16) && i < count; i++) {
        const bf16 narrow = f32_to_bf16(from[i]);
        memcpy((char *)from + i * sizeof narrow, &narrow, sizeof narrow);
    }
    return be->ops->upload(be, to, from, count * be->activation_bytes, err);
}

static gesso_status fetch_last_state(const model *m, const span *s, gesso_error *err) {
    const size_t offset = (s->first_row + s->rows - 1) * m->hidden * m->be->activation_bytes;
    return forward_download(m->be, (const char *)m->text.plan->output + offset, m->hidden, s->last_state, err);
}

static void states_pass(backend *be, const batch *work, void *context) {
    head(be, context, work->spans->states_in, false);
}

/* Runs the spans that need only the head, each as a batch of its own, and takes them out of `work`. */
static gesso_status run_heads(const model *m, batch *work, gesso_error *err) {
    size_t others = 0;
    for (span *s = work->spans; s < work->spans + work->count; s++) {
        if (!s->states_in) {
            work->spans[others++] = *s;
            continue;
        }
        batch alone = {.spans = s, .count = 1, .rows = s->rows, .outputs = s->outputs};
        s->first_row = 0;
        TRY(m->be->ops->run(m->be, &alone, states_pass, (void *)m, err));
    }
    work->count = others;
    return GESSO_OK;
}

/* Leaves each image's features in its rows of the plan's input. */
static gesso_status encode_images(const model *m, const span *s, gesso_error *err) {
    const size_t row_bytes = m->hidden * m->be->activation_bytes;
    char *rows = (char *)m->text.plan->input + s->first_row * row_bytes;
    for (size_t i = 0; i < s->image_count; i++) {
        const placed_image *p = &s->images[i];
        const void *features = NULL;
        TRY(vision_encode(m->vision, p->image, &features, err));
        char *to = rows + (p->position - s->position) * row_bytes;
        if (m->vision->be->activation_bytes == m->be->activation_bytes)
            TRY(m->be->ops->copy(m->be, to, features, p->image->tokens * row_bytes, err));
        else /* the tower is on the CPU, beside a GPU */
            TRY(forward_upload(m->be, (float *)features, p->image->tokens * m->hidden, to, err));
    }
    return GESSO_OK;
}

static void encoder_pass(backend *be, const batch *work, void *context) {
    const model *m = context;
    exec_run(m->text.plan, be, &(exec_pass){.rows = {[ROWS_ALL] = work->rows, [ROWS_OUTPUTS] = work->outputs}});
}

static gesso_status run_encoder(const model *m, batch *work, gesso_error *err) {
    const size_t width = program_output(&m->text)->width;
    work->replayable = false; /* the same lengths seldom come twice */
    TRY(m->be->ops->run(m->be, work, encoder_pass, (void *)m, err));
    TRY(m->be->ops->download(m->be, m->results, m->text.plan->output, work->outputs * width * sizeof(float), err));
    const float *next = m->results;
    for (const span *s = work->spans; s < work->spans + work->count; next += s++->outputs * width)
        memcpy(s->results, next, s->outputs * width * sizeof *next);
    return GESSO_OK;
}

static gesso_status run_batch(const model *m, batch *work, bool rare, gesso_error *err) {
    TRY(run_heads(m, work, err));
    forward_prepare(work);
    if (rare) work->replayable = false;
    if (!work->count) return GESSO_OK;
    if (m->kind == GESSO_MODEL_ENCODER) return run_encoder(m, work, err);
    for (size_t i = 0; i < work->count; i++) TRY(encode_images(m, &work->spans[i], err));
    backend_pass *rest = NULL;
    TRY(forward_begin(m, work, &rest, err));
    TRY(model_has_mtp(m) ? draft_head_run_with_target(m, work, rest, err)
                         : m->be->ops->run(m->be, work, rest, (void *)m, err));
    for (const span *s = work->spans; s < work->spans + work->count; s++)
        if (s->last_state) TRY(fetch_last_state(m, s, err));
    return GESSO_OK;
}

gesso_status model_forward(const model *m, batch *work, gesso_error *err) { return run_batch(m, work, false, err); }

gesso_status model_forward_rare(const model *m, batch *work, gesso_error *err) { return run_batch(m, work, true, err); }
