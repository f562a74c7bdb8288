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
    size_t fixed; /* its weights and scratch */
    size_t least; /* with its part of one sequence, of the adapters and of a draft model */
    size_t headroom;
} stage_bytes;

static stage_bytes measure_stage(const split_request *r, const placement *p, const pipeline_stage *s) {
    stage_bytes bytes = {.own = pipeline_measure(r->m, s, &p->limits)};
    if (!s->first_layer) bytes.own.scratch += p->max_requests * p->soft_embedding_bytes;
    kv_cache pages = p->pages;
    memcpy(pages.page_bytes, bytes.own.page, sizeof pages.page_bytes);
    bytes.fixed = bytes.own.weights + bytes.own.scratch;
    const size_t sequence = kv_cache_bytes_for(&pages, r->context + p->limits.canvas_length, p->limits.rows);
    bytes.least = bytes.fixed + sequence + beside_stage(&r->beside, s);
    /* Up to SPLIT_CONTEXT, headroom would push weights off the GPU. */
    if (!r->options->context && r->context > SPLIT_CONTEXT) bytes.headroom = headroom_beside(sequence);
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
            if ((double)(bytes.least + bytes.headroom) <= room)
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

/* Fills as few devices as hold the model, to equal shares of their room, so that each has KV cache to spare. */
static bool divide(const divider *d, size_t count, placement *p) {
    if (!fill(d, count, 1, p)) return false;
    count = device_list_index(d->request->devices, p->stages[p->stage_count - 1].be) + 1;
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
        if (!takes_the_rest(devices, device_list_index(devices, last->be)) || last->first_layer == least_on_cpu)
            return true;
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
    size_t host_bytes = 0;
    p->context = r->context;
    p->is_split = true;
    p->weight_bytes = p->scratch_bytes = p->usable_bytes = p->host_expert_bytes = p->cpu_bytes = 0;
    p->draft_bytes = r->beside.draft;
    p->adapter_bytes = stage_sum(p->stages, r->beside.adapters);
    p->pages.part_count = p->stage_count - 1;
    for (size_t i = 0; i < p->stage_count; i++) {
        const pipeline_stage *s = &p->stages[i];
        const stage_bytes bytes = measure_stage(r, p, s);
        size_t room = r->room[device_list_index(r->devices, s->be)];
        /* A GPU also rounds up each slab of KV cache pages, and each matrix of a vision tower. */
        if (r->options->memory_budget && !backend_is_cpu(s->be)) room -= (room - bytes.least - bytes.headroom) / 8;
        if (i) p->pages.parts[i - 1] = (kv_part){.be = s->be, .budget = room - bytes.fixed};
        if (!i) p->pages.budget = room - bytes.fixed;
        memcpy(i ? p->pages.parts[i - 1].page_bytes : p->pages.page_bytes, bytes.own.page, sizeof bytes.own.page);
        p->host_expert_bytes += pipeline_measure(r->m, s, &resident).weights - bytes.own.weights;
        p->weight_bytes += p->stage_weight_bytes[i] = bytes.own.weights;
        p->scratch_bytes += bytes.own.scratch;
        p->stage_bytes[i] = bytes.least;
        p->usable_bytes += room;
        if (!backend_is_cpu(s->be)) continue;
        p->cpu_bytes += bytes.fixed;
        host_bytes += bytes.least;
    }
    return host_bytes + p->host_expert_bytes;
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
        const size_t device = device_list_index(r.devices, out->stages[i].be);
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

/* CUDA rounds allocations from 1 MiB on up to 2 MiB. Beside the matrices there are the scratch buffers, and the slabs
 * of one sequence's pages: some dozens, each of which loses half of that on average. */
enum { GRANULE_BYTES = 2 << 20, OTHER_PADDING_BYTES = 64 << 20 };

static size_t padding_of(size_t bytes) {
    return bytes < GRANULE_BYTES / 2 ? 0 : round_up(bytes, GRANULE_BYTES) - bytes;
}

/* The size of a stack of experts is not known until they have been divided, and a matrix with a second copy hides the
 * sizes of both. Those count at their worst. */
static size_t matrix_padding(const matrix *w, const gesso_model_options *o, const backend *be, backend_limits limits) {
    if (w->uses & USE_EXPERTS) return GRANULE_BYTES;
    if (w->uses & USE_SOFT_EMBEDDING || o->activations == GESSO_ACTIVATIONS_INT8) return 2 * (size_t)GRANULE_BYTES;
    const size_t usual = be->ops->matrix_bytes(be, &limits, w);
    limits.lean = true;
    return size_max(padding_of(usual), padding_of(be->ops->matrix_bytes(be, &limits, w)));
}

size_t split_padding_bytes(const model *m, const gesso_model_options *o, const backend *be) {
    if (backend_is_cpu(be)) return 0;
    const backend_limits limits = model_limits(m, 1, 1, 1);
    const program *programs[] = {&m->text, m->draft_head ? &m->draft_head->own->text : NULL};
    size_t bytes = OTHER_PADDING_BYTES;
    for (size_t k = 0; k < COUNT(programs) && programs[k]; k++)
        for (size_t i = 0; i < programs[k]->matrix_count; i++)
            bytes += matrix_padding(programs[k]->matrices[i], o, be, limits);
    return bytes;
}

size_t split_overhead_bytes(const split_request *r, size_t device) {
    const backend *be = r->devices->be[device];
    if (backend_is_cpu(be)) return 0;
    return be->ops->describe(be).runtime_bytes + split_padding_bytes(r->m, r->options, be) +
           (device ? 0 : r->beside.draft_padding);
}

gesso_status split_request_init(split_request *r, const model *m, const gesso_model_options *o,
                                const device_list *devices, bool alone, gesso_error *err) {
    const size_t host_bytes = alone ? host_most_free_bytes() : host_free_bytes();
    *r = (split_request){m, o, devices, .host_room = host_bytes - size_min(o->spare_host_bytes, host_bytes / 4)};
    for (size_t i = 0; i < devices->count; i++)
        r->room[i] =
            (alone ? device_most_free_bytes : device_free_bytes)(devices->be[i]) / device_list_copies(devices, i);
    return placement_measure_beside(m, o, devices->be[0], &r->beside, err);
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
            const size_t overhead = counts_overhead ? split_overhead_bytes(r, i) : 0;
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
