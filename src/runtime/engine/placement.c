#include "runtime/engine/placement.h"

#include <stdio.h>
#include <string.h>

#include "base/machine.h"
#include "base/settings/table.h"
#include "runtime/engine/scheduler.h"
#include "runtime/engine/split.h"
#include "runtime/model/adapter.h"
#include "runtime/model/draft_head.h"

enum {
    DEFAULT_REQUESTS = 16,
    REQUESTS_MAX = 1024,
    PACKED_MAX = 256,
    SHORT_TEXT_TOKENS = 8,    /* there is room for a pass full of texts this short */
    SHORT_READ_TOKENS = 128,  /* the same for a diffusion model's decisions: a prompt and a canvas */
    ENCODER_ROWS_LEAST = 512, /* a pass of whole texts is never quite full */
    ROWS_LEAST = 16,          /* a probe of an autoregressive model is never split */
};

static double gigabytes(size_t bytes) { return (double)bytes / 1e9; }

size_t placement_sequence_bytes(const placement *p, size_t context) {
    return kv_cache_bytes_for(&p->pages, context + p->limits.canvas_length, p->limits.rows);
}

size_t placement_spare_bytes(const placement *p, size_t stage) {
    kv_cache own = p->pages;
    if (stage) {
        memcpy(own.page_bytes, p->pages.parts[stage - 1].page_bytes, sizeof own.page_bytes);
        own.budget = p->pages.parts[stage - 1].budget;
    }
    return own.budget - kv_cache_bytes_for(&own, p->context + p->limits.canvas_length, p->limits.rows);
}

/* The longest context from `least` to `wanted` that leaves headroom in `bytes`; `least` if none does. */
static size_t context_that_fits(const placement *p, size_t least, size_t wanted, size_t bytes) {
    size_t low = least, high = wanted;
    while (low < high) {
        const size_t middle = high - (high - low) / 2, sequence = placement_sequence_bytes(p, middle);
        if (sequence + headroom_beside(sequence) <= bytes)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* A request keeps the hidden states of its canvas, or for a draft head those of the rows that it has verified. */
static size_t kept_rows(const model *m) { return size_max(m->canvas_length, m->draft_head ? VERIFIED_ROWS_MAX : 0); }

placement placement_measure(const model *m, const gesso_model_options *o, backend *be, size_t context) {
    placement p = {.be = be,
                   .stages = {{be, 0, m->text.layer_count}},
                   .stage_count = 1,
                   .chunk_rows = size_min(o->prefill_step_size ? o->prefill_step_size : be->prefill_rows, context),
                   .max_requests = o->max_requests ? o->max_requests : DEFAULT_REQUESTS,
                   .soft_embedding_bytes = 2 * kept_rows(m) * m->hidden * sizeof(float)};
    const bool encodes = m->kind == GESSO_MODEL_ENCODER; /* it takes a sequence in one pass */
    if (encodes)
        p.chunk_rows = o->prefill_step_size ? o->prefill_step_size : size_max(be->prefill_rows, ENCODER_ROWS_LEAST);
    p.chunk_rows = size_max(p.chunk_rows, m->masks.block); /* a block is never cut */
    const size_t image_rows = m->vision ? m->vision->format.budget.most_tokens : 0;
    const size_t whole_rows = size_max(encodes ? context : size_max(2 * m->canvas_length, image_rows), ROWS_LEAST);
    const size_t rows = size_max(size_max(p.chunk_rows, whole_rows), p.max_requests);
    p.max_packed =
        size_min(div_up(rows, m->kind == GESSO_MODEL_DIFFUSION ? SHORT_READ_TOKENS : SHORT_TEXT_TOKENS), PACKED_MAX);
    p.limits = model_limits(m, rows, (p.max_requests + p.max_packed) * DECODER_SPANS_MAX + FORKS_MAX, context);

    const model_footprint bytes = model_measure(m, be, &p.limits);
    p.weight_bytes = p.stage_weight_bytes[0] = bytes.weights;
    p.scratch_bytes = bytes.scratch + p.max_requests * p.soft_embedding_bytes;
    p.pages = (kv_cache){.be = be, .plain_pages = m->plain_pages, .window = p.limits.window};
    memcpy(p.pages.page_bytes, bytes.page, sizeof bytes.page);
    return p;
}

gesso_status placement_check_kernels(const model *m, const placement *p, gesso_error *err) {
    for (size_t i = 0; p->be->ops->accepts && i < m->text.matrix_count; i++)
        TRY(p->be->ops->accepts(&p->limits, m->text.matrices[i], err));
    return m->draft_head ? placement_check_kernels(m->draft_head->own, p, err) : GESSO_OK;
}

/* A context that the user asked for must fit. The default context shrinks to fit the memory. */
size_t placement_least_context(const model *m, const gesso_model_options *o) {
    if (m->kind == GESSO_MODEL_ENCODER) return m->context;
    return o->context ? o->context : size_min(m->context, LEAST_USEFUL_CONTEXT);
}

static gesso_status measure_draft(const gesso_model_options *o, backend *be, beside_bytes *out, gesso_error *err) {
    const gesso_model_options own =
        GESSO_MODEL_OPTIONS(.path = o->draft_model, .synthetic = o->synthetic, .max_requests = 1);
    model *draft = NULL;
    const gesso_status status = model_describe(&own, &draft, err);
    if (status != GESSO_OK) return error_prefix(err, "the draft model"), status;
    const size_t context = size_min(draft->context, o->context ? o->context : SPLIT_CONTEXT);
    const placement p = placement_measure(draft, &own, be, context);
    out->draft = p.weight_bytes + p.scratch_bytes + placement_sequence_bytes(&p, context);
    out->draft_padding = split_padding_bytes(draft, o, be);
    model_free(draft);
    return GESSO_OK;
}

gesso_status placement_measure_beside(const model *m, const gesso_model_options *o, backend *be, beside_bytes *out,
                                      gesso_error *err) {
    *out = (beside_bytes){0};
    for (size_t i = 0; i < o->adapter_count; i++) {
        adapter *a = NULL;
        TRY(adapter_open(m, o->adapters[i], &a, err));
        adapter_count_bytes(a, m, out->adapters);
        adapter_free(a);
    }
    return options_name_draft_model(o, m) ? measure_draft(o, be, out, err) : GESSO_OK;
}

/* Shrinks the KV cache's budget to leave `spare` bytes free, but never below what the context needs. */
static void leave_spare(placement *p, size_t free_bytes, size_t spare) {
    const size_t sequence = placement_sequence_bytes(p, p->context);
    const size_t least = sequence + headroom_beside(sequence) + p->draft_bytes + p->adapter_bytes;
    p->pages.budget = size_min(p->pages.budget, size_max(free_bytes - size_min(spare, free_bytes), least));
}

typedef struct {
    const model *m;
    const gesso_model_options *options;
    bool alone; /* as if this process held nothing else */
    placement *result;
} placing;

static gesso_status place_on(void *context, backend *be, gesso_error *err) {
    const placing *call = context;
    const gesso_model_options *o = call->options;
    const size_t least = placement_least_context(call->m, o), wanted = o->context ? least : call->m->context;
    placement *p = call->result;
    *p = placement_measure(call->m, o, be, wanted);
    TRY(placement_check_kernels(call->m, p, err));

    beside_bytes beside;
    TRY(placement_measure_beside(call->m, o, be, &beside, err));
    p->draft_bytes = beside.draft;
    p->adapter_bytes = stage_sum(p->stages, beside.adapters);

    const size_t fixed = p->weight_bytes + p->scratch_bytes, others = p->draft_bytes + p->adapter_bytes;
    const size_t needed = fixed + others + placement_sequence_bytes(p, least);
    const size_t free_bytes = !call->alone         ? device_free_bytes(be)
                              : backend_is_cpu(be) ? machine_total_bytes()
                                                   : device_most_free_bytes(be);
    const size_t available = size_min(free_bytes, o->memory_budget ? o->memory_budget : SIZE_MAX);
    if (needed <= available) {
        p->usable_bytes = available;
        p->pages.budget = available - fixed;
        p->context = context_that_fits(p, least, wanted, p->pages.budget - others);
        if (backend_is_cpu(be)) leave_spare(p, free_bytes - fixed, o->spare_host_bytes);
        return GESSO_OK;
    }
    char also[64] = "";
    if (others)
        snprintf(also, sizeof also, "%s %.3g, ",
                 !p->draft_bytes    ? "adapters"
                 : p->adapter_bytes ? "adapters and the draft model"
                                    : "the draft model",
                 gigabytes(others));
    return error_set(
        err, GESSO_NO_MEMORY,
        "the model needs %.3g GB on %s (weights %.3g, scratch %.3g, %sand %.3g for a context of %zu tokens), "
        "but %.3g GB %s",
        gigabytes(needed), be->name, gigabytes(p->weight_bytes), gigabytes(p->scratch_bytes), also,
        gigabytes(placement_sequence_bytes(p, least)), least, gigabytes(available),
        available && available == o->memory_budget ? "is the memory budget"
        : call->alone && backend_is_cpu(be)        ? "is all that it has"
                                                   : "is free");
}

/* ---- Splitting ---- */

static gesso_status split_among(void *context, device_list *devices, gesso_error *err) {
    const placing *call = context;
    split_request r;
    TRY(split_request_init(&r, call->m, call->options, devices, call->alone, err));
    TRY(split_place(&r, call->result, err));
    for (size_t i = 0, stage = 0; i < devices->count && stage < call->result->stage_count; i++)
        if (devices->be[i] == call->result->stages[stage].be) devices->be[i] = NULL, stage++;
    return GESSO_OK;
}

/* ---- Placing ---- */

gesso_status placement_check_options(const gesso_model_options *o, gesso_error *err) {
    TRY(settings_check(&model_settings, o, 0, err));
    if (o->max_requests > REQUESTS_MAX)
        return error_set(err, GESSO_INVALID, "max_requests may be at most %d", REQUESTS_MAX);
    if (o->adapter_count > ADAPTER_STACK_MAX)
        return error_set(err, GESSO_INVALID, "at most %d adapters can be stacked", ADAPTER_STACK_MAX);
    for (size_t i = 0; i < o->adapter_count; i++)
        if (!o->adapters || !o->adapters[i]) return error_set(err, GESSO_INVALID, "an adapter's folder is NULL");
    return GESSO_OK;
}

static gesso_status place(placing call, device_splitter *split, gesso_error *err) {
    *call.result = (placement){0};
    TRY(placement_check_options(call.options, err));
    char name[DEVICE_NAME_MAX];
    const gesso_model_options on_first = device_first_of_list(call.options, name);
    if (call.m->kind == GESSO_MODEL_ENCODER) call.options = &on_first;
    backend *be = NULL;
    const gesso_status status = device_choose_or_split(call.options, place_on, split, &call, &be, err);
    if (status != GESSO_OK) *call.result = (placement){0};
    return status;
}

gesso_status place_model(const model *m, const gesso_model_options *o, placement *out, gesso_error *err) {
    return place((placing){m, o, false, out}, split_among, err);
}

gesso_status place_model_whole(const model *m, const gesso_model_options *o, placement *out, gesso_error *err) {
    return place((placing){m, o, false, out}, NULL, err);
}

gesso_status place_model_alone(const model *m, const gesso_model_options *o, placement *out, gesso_error *err) {
    return place((placing){m, o, true, out}, split_among, err);
}

gesso_status placement_check(const model *m, const gesso_model_options *o, gesso_error *err) {
    placement p;
    const gesso_status status = place_model_alone(m, o, &p, err);
    placement_close(&p);
    return status;
}

gesso_status placement_load(model *m, const placement *p, gesso_error *err) {
    return pipeline_load(m, p->stages, p->stage_count, &p->limits, err);
}

void placement_close(placement *p) {
    kv_cache_free_idle(&p->pages);
    for (size_t i = 0; i < p->stage_count; i++) p->stages[i].be->ops->close(p->stages[i].be);
    *p = (placement){0};
}
