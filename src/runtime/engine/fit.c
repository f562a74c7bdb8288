#include "runtime/engine/fit.h"

#include <math.h>
#include <string.h>

#include "base/size.h"
#include "runtime/engine/devices.h"
#include "runtime/engine/placement.h"
#include "runtime/model/draft_head.h"

enum {
    PASSES_PER_BLOCK = 17,          /* a typical block's steps, and its commit */
    TOKENIZER_BYTES_PER_TOKEN = 96, /* its text, its merge, and their hash tables */
};

/* The shares of a device's peak bandwidth and FLOP/s that dense and MoE models are assumed to reach. */
static const double dense_efficiency = 0.82, expert_efficiency = 0.76;

typedef struct {
    const model *m, *draft; /* the second may be NULL */
    const gesso_model_options *options;
    double cpu_bandwidth;
    backend *be;
    fit_report *report;
} fitting;

static bool is_cpu(const backend *be) { return strcmp(be->name, "cpu") == 0; }

/* A roofline model: a pass takes as long as reading its bytes or doing its arithmetic, whichever is slower. */
static double predict_speed(const fitting *f, const backend_limits *limits, const fit_point *at) {
    const device_facts *device = &f->report->facts;
    const size_t canvas = f->m->canvas_length;
    if (!device->bandwidth || f->m->kind == GESSO_MODEL_ENCODER || (canvas && !device->flops)) return 0;

    const double rows = canvas ? (double)canvas : 1;
    const double chosen = limits->experts ? (double)limits->experts_per_row / (double)limits->experts : 1;
    const double untouched = pow(1 - chosen, rows); /* the share of experts that no row chooses */
    double bytes = (double)(at->weight_bytes + at->kv_bytes), operations = 0;
    for (size_t i = 0; i < f->m->text.matrix_count; i++) {
        const matrix *w = f->m->text.matrices[i];
        const bool experts = w->uses & USE_EXPERTS;
        const int matmuls = __builtin_popcount(w->uses & ~(unsigned)USE_LOOKUP);
        if (experts) bytes -= untouched * (double)f->be->ops->matrix_bytes(f->be, limits, w);
        operations += 2 * rows * matmuls * (double)(w->count * w->rows * w->cols) * (experts ? chosen : 1);
    }
    const double efficiency = limits->experts ? expert_efficiency : dense_efficiency;
    const double reading_s = bytes / device->bandwidth;
    if (!canvas) return efficiency / reading_s;
    return efficiency * rows / (PASSES_PER_BLOCK * fmax(reading_s, operations / device->flops));
}

/* The KV cache's bytes for a sequence's first tokens, without the empty part of their last page. */
static size_t token_bytes(const kv_cache *c, size_t kind, size_t tokens) {
    const size_t pages = tokens / PAGE_TOKENS;
    return kv_cache_range_bytes(c, kind, 0, pages) +
           kv_cache_range_bytes(c, kind, pages, pages + 1) * (tokens % PAGE_TOKENS) / PAGE_TOKENS;
}

static fit_point fit_at(const fitting *f, size_t context) {
    const placement p = placement_measure(f->m, f->options, f->be, context);
    fit_point at = {.context = context, .weight_bytes = p.weight_bytes};
    at.kv_bytes = token_bytes(&p.pages, CACHE_FULL, context) +
                  token_bytes(&p.pages, CACHE_SLIDING, size_min(context, p.pages.window)) +
                  p.pages.page_bytes[CACHE_STATES];
    at.total_bytes =
        p.weight_bytes + p.scratch_bytes + placement_sequence_bytes(&p, context) + f->report->facts.runtime_bytes;
    if (is_cpu(f->be) && !f->m->source.synthetic) at.total_bytes += f->m->vocabulary * TOKENIZER_BYTES_PER_TOKEN;
    if (f->draft) {
        const placement own = placement_measure(f->draft, &GESSO_MODEL_OPTIONS(.max_requests = 1), f->be, context);
        at.total_bytes += own.weight_bytes + own.scratch_bytes + placement_sequence_bytes(&own, context);
    }
    at.transient_bytes = at.total_bytes - at.weight_bytes - at.kv_bytes;
    at.fits = at.total_bytes <= f->report->usable_bytes;
    at.decode_tps = predict_speed(f, &p.limits, &at);
    return at;
}

static size_t find_max_safe_context(const fitting *f) {
    size_t low = 0, high = f->m->context;
    while (low < high) {
        const size_t middle = high - (high - low) / 2;
        if (fit_at(f, middle).fits)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static gesso_status report_on(void *context, backend *be, gesso_error *err) {
    fitting *f = context;
    const gesso_model_options *o = f->options;
    fit_report *r = f->report;
    const size_t least = placement_least_context(f->m, o);
    const placement smallest = placement_measure(f->m, o, be, least);
    TRY(placement_check_kernels(f->m, &smallest, err));

    f->be = be;
    snprintf(r->device, sizeof r->device, "%s", be->name);
    r->facts = be->ops->describe(be);
    if (is_cpu(be)) r->facts.bandwidth = f->cpu_bandwidth;
    /* Other programs need some of the memory: more of the host's than of a GPU's. */
    r->usable_bytes = o->memory_budget ? o->memory_budget
                                       : r->facts.memory_bytes / 100 * (is_cpu(be) || be->shares_host_memory ? 75 : 90);
    r->max_safe_context = find_max_safe_context(f);
    r->asked = fit_at(f, o->context ? o->context : size_max(r->max_safe_context, least));
    r->typical = fit_at(f, size_min(FIT_TYPICAL_CONTEXT, r->max_safe_context));
    return r->asked.fits ? GESSO_OK : error_set(err, GESSO_NO_MEMORY, "the model does not fit %s", be->name);
}

gesso_status fit_model(const model *m, const gesso_model_options *options, double cpu_bandwidth, fit_report *out,
                       gesso_error *err) {
    *out = (fit_report){0};
    TRY(placement_check_options(options, err));
    model *draft = NULL;
    if (options_name_draft_model(options, m))
        TRY(model_describe(&GESSO_MODEL_OPTIONS(.path = options->draft_model), &draft, err));
    fitting f = {.m = m, .draft = draft, .options = options, .cpu_bandwidth = cpu_bandwidth, .report = out};
    backend *be = NULL;
    const gesso_status status = device_choose(options, report_on, &f, &be, err);
    if (be) memcpy(out->passed_over, be->passed_over, sizeof out->passed_over);
    if (be) be->ops->close(be);
    model_free(draft);
    return status == GESSO_NO_MEMORY && *out->device ? GESSO_OK : status;
}
