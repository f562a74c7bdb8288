#include "engine/placement.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "engine/scheduler.h"

enum {
    CARDS_MAX = 64,
    DEFAULT_REQUESTS = 16,
    REQUESTS_MAX = 1024,
    PACKED_MAX = 256,
    SHORT_TEXT_TOKENS = 8,   /* there is room for a pass full of texts this short */
    SHORT_READ_TOKENS = 128, /* or on a diffusion model, of prompts and canvases */
    CHUNK_ROWS_MAX = 1 << 16,
    LEAST_USEFUL_CONTEXT = 2048,
};

static double gigabytes(size_t bytes) { return (double)bytes / 1e9; }

static size_t sequence_bytes(const placement *p, size_t context) {
    return cache_bytes_for(&p->pages, context + p->limits.canvas_length, p->limits.rows);
}

/* The largest context, up to `wanted`, whose one sequence fits the cache's budget. */
static size_t context_that_fits(const placement *p, size_t wanted) {
    size_t low = 0, high = wanted;
    while (low < high) {
        const size_t middle = high - (high - low) / 2;
        if (sequence_bytes(p, middle) <= p->pages.budget)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static gesso_status fit(const model *m, const gesso_model_options *o, backend *be, placement *p, gesso_error *err) {
    const size_t wanted = o->context ? o->context : m->context;
    *p = (placement){.be = be,
                     .chunk_rows = size_min(o->prefill_step_size ? o->prefill_step_size : be->prefill_rows, wanted),
                     .max_requests = o->max_requests ? o->max_requests : DEFAULT_REQUESTS,
                     .signal_bytes = 2 * m->canvas_length * m->hidden * sizeof(float)};
    const size_t image_rows = m->vision ? m->vision->format.budget.most_tokens : 0;
    const size_t rows = size_max(size_max(p->chunk_rows, 2 * m->canvas_length), size_max(p->max_requests, image_rows));
    p->max_packed = size_min(div_up(rows, m->canvas_length ? SHORT_READ_TOKENS : SHORT_TEXT_TOKENS), PACKED_MAX);
    p->limits = model_limits(m, rows, (p->max_requests + p->max_packed) * DECODER_SPANS_MAX + BRANCHES_MAX, wanted);

    for (size_t i = 0; be->ops->accepts && i < m->matrix_count; i++)
        TRY(be->ops->accepts(&p->limits, m->matrices[i], err));
    const model_footprint bytes = model_measure(m, be, &p->limits);
    const size_t fixed = bytes.weights + bytes.scratch + p->max_requests * p->signal_bytes;
    const size_t available = size_min(be->ops->free_bytes(be), o->memory_budget ? o->memory_budget : SIZE_MAX);
    p->usable_bytes = available;
    p->weight_bytes = bytes.weights;
    p->pages = (cache){.be = be, .window = p->limits.window, .budget = available > fixed ? available - fixed : 0};
    memcpy(p->pages.page_bytes, bytes.page, sizeof bytes.page);

    /* A context that was asked for is kept. The default gives way to the memory that there is. */
    const size_t least = o->context ? wanted : size_min(wanted, LEAST_USEFUL_CONTEXT);
    p->context = context_that_fits(p, wanted);
    if (p->context >= least) return GESSO_OK;
    return error_set(
        err, GESSO_NO_MEMORY,
        "the model needs %.3g GB on %s (weights %.3g, scratch %.3g, and %.3g for a context of %zu tokens), "
        "but %.3g GB %s",
        gigabytes(fixed + sequence_bytes(p, least)), be->name, gigabytes(bytes.weights),
        gigabytes(fixed - bytes.weights), gigabytes(sequence_bytes(p, least)), least, gigabytes(available),
        available == o->memory_budget ? "is the memory budget" : "is free");
}

/* A card of -1 is the CPU. */
static gesso_status try_device(const model *m, const gesso_model_options *o, int card, placement *p, gesso_error *err) {
    const bool any_kernels = !o->kernels || strcmp(o->kernels, "auto") == 0;
    const backend_options options = {any_kernels ? NULL : o->kernels, o->precision, o->threads, card};
    backend *be = NULL;
    TRY(card < 0 ? cpu_backend_open(&options, &be, err) : cuda_backend_open(&options, &be, err));
    const gesso_status status = fit(m, o, be, p, err);
    if (status == GESSO_OK) return GESSO_OK;
    be->ops->close(be);
    p->be = NULL;
    return status;
}

/* The first card that the model fits. If there is none, the first card's reason. */
static gesso_status try_cards(const model *m, const gesso_model_options *o, placement *p, gesso_error *err) {
    const gesso_status first = try_device(m, o, 0, p, err);
    gesso_status status = first;
    for (int card = 1; status != GESSO_OK && status != GESSO_NOT_FOUND && card < CARDS_MAX; card++)
        status = try_device(m, o, card, p, NULL);
    return status == GESSO_OK ? GESSO_OK : first;
}

static gesso_status check_options(const gesso_model_options *o, gesso_error *err) {
    if (o->precision != GESSO_PRECISION_FAST && o->precision != GESSO_PRECISION_EXACT)
        return error_set(err, GESSO_INVALID, "precision %d is unknown", (int)o->precision);
    if (o->context > CONFIG_SIZE_MAX)
        return error_set(err, GESSO_INVALID, "the context may be at most %d tokens", CONFIG_SIZE_MAX);
    if (o->prefill_step_size > CHUNK_ROWS_MAX)
        return error_set(err, GESSO_INVALID, "prefill_step_size may be at most %d", CHUNK_ROWS_MAX);
    if (o->max_requests > REQUESTS_MAX)
        return error_set(err, GESSO_INVALID, "max_requests may be at most %d", REQUESTS_MAX);
    return GESSO_OK;
}

gesso_status place_model(const model *m, const gesso_model_options *o, placement *out, gesso_error *err) {
    *out = (placement){0};
    TRY(check_options(o, err));
    const char *device = o->device ? o->device : "auto", *kernels = o->kernels ? o->kernels : "auto";
    if (strcmp(device, "cpu") == 0) return try_device(m, o, -1, out, err);
    if (strcmp(device, "cuda") == 0) return try_cards(m, o, out, err);
    if (strcmp(device, "auto") == 0) {
        if (strncmp(kernels, "sm", 2) == 0) return try_cards(m, o, out, err);
        const bool any_device = strcmp(kernels, "auto") == 0 && o->precision == GESSO_PRECISION_FAST;
        if (any_device && try_cards(m, o, out, NULL) == GESSO_OK) return GESSO_OK;
        return try_device(m, o, -1, out, err);
    }
    char *end = NULL;
    const long card = strncmp(device, "cuda:", 5) == 0 ? strtol(device + 5, &end, 10) : -1;
    if (card < 0 || card >= CARDS_MAX || *end || end == device + 5)
        return error_set(err, GESSO_INVALID, "the device \"%s\" is unknown; use auto, cpu, cuda or cuda:N", device);
    return try_device(m, o, (int)card, out, err);
}
