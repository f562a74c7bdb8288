#include "runtime/engine/fit.h"

#include <string.h>

#include "base/size.h"
#include "runtime/engine/speed.h"
#include "runtime/engine/split.h"

enum { TOKENIZER_BYTES_PER_TOKEN = 96 }; /* its text, its merge, and their hash tables */

typedef struct {
    const model *m;
    const gesso_model_options *options;
    double cpu_bandwidth;
    backend *be;
    beside_bytes beside;
    fit_report *report;
} fitting;

static fit_point fit_at(const fitting *f, size_t context) {
    /* As in loading, a default context that has shrunk keeps the scratch of the whole one. */
    const placement p = placement_measure(f->m, f->options, f->be, f->options->context ? context : f->m->context);
    fit_point at = {.context = context, .weight_bytes = p.weight_bytes};
    at.kv_bytes = speed_kv_bytes(&p, context);
    at.total_bytes =
        p.weight_bytes + p.scratch_bytes + placement_sequence_bytes(&p, context) + f->report->facts.runtime_bytes;
    if (backend_is_cpu(f->be) && !f->m->source.synthetic)
        at.total_bytes += f->m->vocabulary * TOKENIZER_BYTES_PER_TOKEN;
    at.total_bytes += beside_stage(&f->beside, p.stages);
    at.transient_bytes = at.total_bytes - at.weight_bytes - at.kv_bytes;
    at.fits = at.total_bytes <= f->report->usable_bytes;
    at.decode_tps = speed_predict(f->m, &p, at.kv_bytes, (host_rates){.cpu = f->cpu_bandwidth});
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

/* A GPU's is what loading would find. CUDA's context is not in what is free, nor in a whole model's budget, so it is
 * added. Of the host's memory, other programs will need some. */
static size_t usable_bytes(const gesso_model_options *o, backend *be) {
    const device_facts facts = be->ops->describe(be);
    if (backend_is_cpu(be)) return o->memory_budget ? o->memory_budget : facts.memory_bytes / 100 * 75;
    return size_min(device_most_free_bytes(be), o->memory_budget ? o->memory_budget : SIZE_MAX) + facts.runtime_bytes;
}

static void name_device(fitting *f, backend *be) {
    fit_report *r = f->report;
    f->be = be;
    snprintf(r->device, sizeof r->device, "%s", be->name);
    r->facts = be->ops->describe(be);
    if (backend_is_cpu(be)) r->facts.bandwidth = f->cpu_bandwidth;
}

static gesso_status report_on(void *context, backend *be, gesso_error *err) {
    fitting *f = context;
    const gesso_model_options *o = f->options;
    fit_report *r = f->report;
    const size_t least = placement_least_context(f->m, o);
    const placement smallest = placement_measure(f->m, o, be, least);
    TRY(placement_check_kernels(f->m, &smallest, err));
    TRY(placement_measure_beside(f->m, o, be, &f->beside, err));

    name_device(f, be);
    r->usable_bytes = usable_bytes(o, be);
    r->max_safe_context = find_max_safe_context(f);
    r->asked = fit_at(f, o->context ? o->context : size_max(r->max_safe_context, least));
    r->typical = fit_at(f, size_min(FIT_TYPICAL_CONTEXT, r->max_safe_context));
    return r->asked.fits ? GESSO_OK : error_set(err, GESSO_NO_MEMORY, "the model does not fit %s", be->name);
}

/* The figures are those of the GPUs together. What the CPU holds beside them is only in `host_bytes`. */
static gesso_status report_on_split(void *context, device_list *devices, gesso_error *err) {
    fitting *f = context;
    const gesso_model_options *o = f->options;
    fit_report *r = f->report;
    split_request request;
    TRY(split_request_init(&request, f->m, o, devices, true, err));
    placement p;
    const gesso_status status = split_place(&request, &p, err);
    if (status != GESSO_OK && err) snprintf(r->split, sizeof r->split, "%s", err->message);
    if (status != GESSO_OK && devices->named) report_on(f, devices->be[0], NULL), r->asked.fits = false;
    TRY(status);

    name_device(f, p.be);
    const host_rates rates = {f->cpu_bandwidth, p.host_expert_bytes ? p.be->ops->link_rate(p.be) : 0};
    fit_point at = {.context = p.context, .fits = true};
    at.decode_tps = speed_predict(f->m, &p, speed_kv_bytes(&p, p.context), rates);
    r->link_rate = rates.link;
    r->host_bytes = p.host_expert_bytes;
    r->usable_bytes = 0;
    placement on_gpus = p;
    for (size_t i = 0; i < p.stage_count; i++) {
        const backend *be = p.stages[i].be;
        if (backend_is_cpu(be) && !backend_is_cpu(p.be)) {
            r->host_bytes += p.stage_bytes[i];
            on_gpus.pages.part_count--;
            continue;
        }
        at.weight_bytes += p.stage_weight_bytes[i];
        const size_t device = device_list_index(devices, be), overhead = split_overhead_bytes(&request, device);
        at.total_bytes += p.stage_bytes[i] + overhead;
        r->usable_bytes += size_min(request.room[device] + overhead, o->memory_budget ? o->memory_budget : SIZE_MAX);
    }
    at.kv_bytes = speed_kv_bytes(&on_gpus, p.context);
    at.transient_bytes = at.total_bytes - at.weight_bytes - at.kv_bytes;
    r->asked = r->typical = at;
    r->max_safe_context = p.context;
    r->typical.context = size_min(FIT_TYPICAL_CONTEXT, p.context);
    r->typical.decode_tps = speed_predict(f->m, &p, speed_kv_bytes(&p, r->typical.context), rates);
    snprintf(r->split, sizeof r->split, "%s", split_describe(&p, 0).text);
    return GESSO_OK;
}

gesso_status fit_model(const model *m, const gesso_model_options *options, double cpu_bandwidth, fit_report *out,
                       gesso_error *err) {
    *out = (fit_report){0};
    TRY(placement_check_options(options, err));
    char name[DEVICE_NAME_MAX];
    const gesso_model_options on_first = device_first_of_list(options, name);
    if (m->kind == GESSO_MODEL_ENCODER) options = &on_first;
    fitting f = {.m = m, .options = options, .cpu_bandwidth = cpu_bandwidth, .report = out};
    backend *be = NULL;
    const gesso_status status = device_choose_or_split(options, report_on, report_on_split, &f, &be, err);
    if (be) *out->split = '\0';
    if (be) memcpy(out->passed_over, be->passed_over, sizeof out->passed_over);
    if (be) be->ops->close(be);
    return status == GESSO_NO_MEMORY && *out->device ? GESSO_OK : status;
}
