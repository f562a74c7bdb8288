#include "runtime/engine/split.h"

#include <stdio.h>

#include "base/size.h"
#include "runtime/model/draft_head.h"

/* Chunks of 1,024 tokens free 0.5 GB on the 26B. Shorter ones free little, and each chunk streams the host's experts.
 */
enum { LEAN_CHUNK_ROWS = 1024 };

static double gigabytes(size_t bytes) { return (double)bytes / 1e9; }

/* ---- Sizes ---- */

/* Sets limits.host_experts, and what follows from it. */
static void keep_on_host(const model *m, placement *p, size_t experts) {
    backend_limits *limits = &p->limits;
    const program *programs[] = {&m->text, m->draft_head ? &m->draft_head->own->text : NULL};
    backend_limits resident = *limits;
    resident.host_experts = limits->host_layer_bytes = 0;
    limits->host_experts = experts;
    for (size_t k = 0; k < COUNT(programs) && programs[k]; k++)
        for (size_t i = 0; i < programs[k]->step_count; i++) {
            const program_step *s = programs[k]->steps[i];
            if (s->kind != STEP_MOE) continue;
            const matrix *both[] = {s->moe.gate_up, s->moe.down};
            size_t bytes = 0;
            for (size_t j = 0; j < COUNT(both); j++)
                bytes += p->be->ops->matrix_bytes(p->be, &resident, both[j]) -
                         p->be->ops->matrix_bytes(p->be, limits, both[j]);
            limits->host_layer_bytes = size_max(limits->host_layer_bytes, bytes);
        }
}

typedef struct {
    model_footprint own;
    size_t fixed, sequence; /* all but the KV cache, and its part of one sequence */
} stage_bytes;

static stage_bytes measure_stage(const split_request *r, const placement *p, const pipeline_stage *s) {
    stage_bytes bytes = {.own = pipeline_measure(r->m, s, &p->limits)};
    if (!s->first_layer) bytes.own.scratch += p->max_requests * p->soft_embedding_bytes;
    kv_cache pages = p->pages;
    memcpy(pages.page_bytes, bytes.own.page, sizeof pages.page_bytes);
    bytes.fixed = bytes.own.weights + bytes.own.scratch;
    bytes.sequence = kv_cache_bytes_for(&pages, r->context + p->limits.canvas_length, p->limits.rows);
    return bytes;
}

/* ---- Dividing the layers ---- */

typedef struct {
    const split_request *request;
    size_t cuts[LAYERS_MAX + 1], cut_count; /* the layers at which a stage may end, rising */
} divider;

/* The CPU, after a GPU, takes only what is left over. */
static bool takes_the_rest(const device_list *devices, size_t i) {
    return backend_is_cpu(devices->be[i]) && !backend_is_cpu(devices->be[0]);
}

/* Gives each of the first `count` devices in turn as many layers as fit in a share of its room. A device that the
 * options name gets at least one. Returns whether all the layers were given. */
static bool fill(const divider *d, size_t count, double share, placement *p) {
    const split_request *r = d->request;
    size_t given = 0; /* of the cuts */
    p->stage_count = 0;
    for (size_t i = 0; i < count && given < d->cut_count; i++) {
        pipeline_stage s = {r->devices->be[i], given ? d->cuts[given - 1] : 0, 0};
        const double room = (double)r->room[i] * (takes_the_rest(r->devices, i) ? 1 : share);
        size_t low = given, high = d->cut_count - (r->devices->named ? count - 1 - i : 0);
        while (low < high) {
            const size_t middle = high - (high - low) / 2;
            s.end_layer = d->cuts[middle - 1];
            const stage_bytes bytes = measure_stage(r, p, &s);
            if ((double)(bytes.fixed + bytes.sequence + (i ? 0 : r->beside_bytes)) <= room)
                low = middle;
            else
                high = middle - 1;
        }
        if (low == given && (!i || r->devices->named)) return false;
        if (low == given) continue;
        s.end_layer = d->cuts[(given = low) - 1];
        p->stages[p->stage_count++] = s;
    }
    return given == d->cut_count;
}

static size_t index_of(const device_list *devices, const backend *be) {
    size_t i = 0;
    while (devices->be[i] != be) i++;
    return i;
}

/* Fills as few devices as hold the model, to equal shares of their room, so that each has KV cache to spare. */
static bool divide(const divider *d, size_t count, placement *p) {
    if (!fill(d, count, 1, p)) return false;
    count = index_of(d->request->devices, p->stages[p->stage_count - 1].be) + 1;
    if (count == 1 || takes_the_rest(d->request->devices, count - 1)) return true;
    double low = 0, high = 1;
    for (int halvings = 0; halvings < 24; halvings++) {
        const double middle = (low + high) / 2;
        *(fill(d, count, middle, p) ? &high : &low) = middle;
    }
    return fill(d, count, high, p);
}

static bool divide_with_fewest_on_host(const divider *d, size_t count, placement *p) {
    const model *m = d->request->m;
    size_t low = 1, high = p->limits.experts;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        keep_on_host(m, p, middle);
        if (fill(d, count, 1, p))
            high = middle;
        else
            low = middle + 1;
    }
    keep_on_host(m, p, high);
    return divide(d, count, p);
}

static bool find_split(const divider *d, placement *p) {
    const split_request *r = d->request;
    const device_list *devices = r->devices;
    backend *first = devices->be[0];
    const size_t without_spare_cpu = devices->count - (!devices->named && takes_the_rest(devices, devices->count - 1));
    /* Until nothing else helps, a CPU that the options name gets the least that it can. */
    const size_t least_on_cpu = d->cut_count > 1 ? d->cuts[d->cut_count - 2] : 0;
    gesso_model_options o = *r->options;
    for (int economy = 0; economy < 3; economy++) {
        if (economy == 2 && !o.prefill_step_size) o.prefill_step_size = size_min(first->prefill_rows, LEAN_CHUNK_ROWS);
        *p = placement_measure(r->m, &o, first, r->context);
        p->limits.lean = economy > 0;
        if (!divide(d, without_spare_cpu, p)) continue;
        const pipeline_stage *last = &p->stages[p->stage_count - 1];
        if (!takes_the_rest(devices, index_of(devices, last->be)) || last->first_layer == least_on_cpu) return true;
    }
    const bool can_stream = p->limits.experts && first->ops->link_rate && !first->shares_host_memory &&
                            !takes_the_rest(devices, without_spare_cpu - 1);
    if (can_stream && divide_with_fewest_on_host(d, without_spare_cpu, p)) return true;
    return divide(d, devices->count, p);
}

/* ---- The placement ---- */

/* Each stage's KV cache gets what is left of its room. Returns the host memory that the placement needs. */
static size_t give_budgets(const split_request *r, placement *p) {
    backend_limits resident = p->limits;
    resident.host_experts = 0;
    size_t cpu_bytes = 0;
    p->context = r->context;
    p->is_split = true;
    p->weight_bytes = p->scratch_bytes = p->usable_bytes = p->host_expert_bytes = 0;
    p->pages.part_count = p->stage_count - 1;
    for (size_t i = 0; i < p->stage_count; i++) {
        const pipeline_stage *s = &p->stages[i];
        const stage_bytes bytes = measure_stage(r, p, s);
        const size_t room = r->room[index_of(r->devices, s->be)];
        if (i) p->pages.parts[i - 1] = (kv_part){.be = s->be, .budget = room - bytes.fixed};
        if (!i) p->pages.budget = room - bytes.fixed;
        memcpy(i ? p->pages.parts[i - 1].page_bytes : p->pages.page_bytes, bytes.own.page, sizeof bytes.own.page);
        p->host_expert_bytes += pipeline_measure(r->m, s, &resident).weights - bytes.own.weights;
        p->weight_bytes += p->stage_weight_bytes[i] = bytes.own.weights;
        p->scratch_bytes += bytes.own.scratch;
        p->stage_bytes[i] = bytes.fixed + bytes.sequence;
        p->usable_bytes += room;
        cpu_bytes += backend_is_cpu(s->be) ? p->stage_bytes[i] : 0;
    }
    return cpu_bytes + p->host_expert_bytes;
}

static gesso_status place_at_context(divider d, placement *out, gesso_error *err) {
    split_request r = *d.request;
    d.request = &r;
    /* The CPU has no bound at first, so that a lack of host memory is told apart, and with its amount. */
    for (size_t i = 0; i < r.devices->count; i++)
        if (takes_the_rest(r.devices, i)) r.room[i] = SIZE_MAX / DEVICES_MAX;
    if (!find_split(&d, out))
        return error_set(err, GESSO_UNSUPPORTED,
                         "the model does not fit %s with a context of %zu tokens, however it is split",
                         r.options->device ? r.options->device : "auto", r.context);
    const size_t host_bytes = give_budgets(&r, out);
    if (host_bytes > r.host_room)
        return error_set(err, GESSO_NO_MEMORY,
                         "the model needs %.3g GB of host memory for what does not fit %s, but %.3g GB is free",
                         gigabytes(host_bytes), out->be->name, gigabytes(r.host_room));
    for (size_t i = 1; i < out->stage_count; i++) {
        const size_t device = index_of(r.devices, out->stages[i].be);
        if (takes_the_rest(r.devices, device))
            r.room[device] = out->stage_bytes[i] + (r.host_room - host_bytes) / device_list_copies(r.devices, device);
    }
    give_budgets(&r, out);
    return GESSO_OK;
}

static size_t first_layer_on_cpu(const placement *p) {
    const pipeline_stage *last = &p->stages[p->stage_count - 1];
    return backend_is_cpu(last->be) && !backend_is_cpu(p->be) ? last->first_layer : NO_LAYER;
}

static bool is_as_fast(const placement *a, const placement *b) {
    return a->limits.lean == b->limits.lean && a->limits.rows == b->limits.rows && a->stage_count == b->stage_count &&
           a->limits.host_experts == b->limits.host_experts && first_layer_on_cpu(a) == first_layer_on_cpu(b);
}

static gesso_status place_within(divider d, placement *out, gesso_error *err) {
    split_request r = *d.request;
    d.request = &r;
    if (r.context || (r.context = r.options->context)) return place_at_context(d, out, err);
    r.context = size_min(r.m->context, SPLIT_CONTEXT);
    if (place_at_context(d, out, NULL) != GESSO_OK) {
        r.context = placement_least_context(r.m, r.options);
        TRY(place_at_context(d, out, err));
    }
    for (size_t high = r.m->context; out->context < high;) {
        placement longer;
        r.context = high - (high - out->context) / 2;
        if (place_at_context(d, &longer, NULL) == GESSO_OK && is_as_fast(&longer, out))
            *out = longer;
        else
            high = r.context - 1;
    }
    return GESSO_OK;
}

/* CUDA rounds each matrix up to 2 MiB. */
size_t split_overhead_bytes(const model *m, const backend *be) {
    return backend_is_cpu(be) ? 0 : be->ops->describe(be).runtime_bytes + (m->text.matrix_count << 20);
}

gesso_status split_place(const split_request *r, placement *out, gesso_error *err) {
    const size_t layers = r->m->text.layer_count, budget = r->options->memory_budget;
    split_request within = *r;
    divider d = {.request = &within};
    for (size_t layer = 1; layer <= layers; layer++)
        if (layer == layers || pipeline_can_cut(r->m, layer)) d.cuts[d.cut_count++] = layer;
    if (r->devices->named && d.cut_count < r->devices->count)
        return error_set(err, GESSO_INVALID,
                         "this model's layers cannot be divided among %zu devices; name at most %zu", r->devices->count,
                         d.cut_count);
    /* A budget too small for the overhead still bounds the model's own bytes, as it does for a model that is whole. */
    gesso_status status = GESSO_UNSUPPORTED;
    for (int counts_overhead = budget > 0; counts_overhead >= 0 && status == GESSO_UNSUPPORTED; counts_overhead--) {
        for (size_t i = 0; budget && i < r->devices->count; i++) {
            const size_t overhead = counts_overhead ? split_overhead_bytes(r->m, r->devices->be[i]) : 0;
            within.room[i] = size_min(r->room[i], budget - size_min(budget, overhead));
        }
        status = place_within(d, out, err);
    }
    for (size_t i = 0; status == GESSO_OK && i < out->stage_count; i++)
        status = placement_check_kernels(r->m, &(placement){.be = out->stages[i].be, .limits = out->limits}, err);
    return status;
}

/* ---- Describing ---- */

#define APPEND(to, ...) snprintf((to).text + strlen((to).text), sizeof(to).text - strlen((to).text), __VA_ARGS__)

split_summary split_describe(const placement *p, double tokens_per_s) {
    split_summary out = {0};
    for (size_t i = 0; i < p->stage_count; i++) {
        const pipeline_stage *s = &p->stages[i];
        if (p->stage_count > 1) APPEND(out, "%slayers %zu to %zu, ", i ? "; " : "", s->first_layer + 1, s->end_layer);
        APPEND(out, "%.3g GB of weights on %.*s", gigabytes(p->stage_weight_bytes[i]), (int)strcspn(s->be->name, " "),
               s->be->name);
    }
    if (p->limits.host_experts)
        APPEND(out, "; %zu of each layer's %zu experts, %.3g GB, in host memory", p->limits.host_experts,
               p->limits.experts, gigabytes(p->host_expert_bytes));
    if (p->limits.lean && p->limits.canvas_length) APPEND(out, "; no bfloat16 copies");
    APPEND(out, "; a context of %zu tokens, in chunks of %zu", p->context, p->chunk_rows);
    if (tokens_per_s > 0) APPEND(out, "; expect about %.*f tokens/s", tokens_per_s < 10, tokens_per_s);
    return out;
}
