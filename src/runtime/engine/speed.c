#include "runtime/engine/speed.h"

#include <math.h>
#include <string.h>

#include "base/size.h"

enum { PASSES_PER_BLOCK = 17 }; /* a typical block's steps, and its commit */

/* The shares of a device's peak bandwidth and FLOP/s that dense and MoE models are assumed to reach. */
static const double dense_efficiency = 0.82, expert_efficiency = 0.76;
/* A MoE layer whose experts are partly on the host waits for the host's answer. */
static const double host_layer_s = 50e-6;

static double pass_rows(const model *m) { return m->canvas_length ? (double)m->canvas_length : 1; }

static double chosen_share(const backend_limits *limits) {
    return limits->experts ? (double)limits->experts_per_row / (double)limits->experts : 1;
}

/* The share of experts that no row chooses, if all are equally likely. */
static double untouched_share(const model *m, const backend_limits *limits) {
    return pow(1 - chosen_share(limits), pass_rows(m));
}

/* A pass of the whole model on one device takes the time to read its bytes. A canvas's arithmetic adds to that, since
 * different kernels are bound by each. INFINITY if the device's ceilings are unknown. */
static double pass_seconds(const model *m, const backend *be, backend_limits limits, size_t read_bytes,
                           host_rates rates) {
    device_facts device = be->ops->describe(be);
    if (backend_is_cpu(be)) device.bandwidth = rates.cpu;
    if (!device.bandwidth || (m->canvas_length && !device.flops)) return INFINITY;
    limits.host_experts = 0;
    double bytes = (double)read_bytes, operations = 0;
    for (size_t i = 0; i < m->text.matrix_count; i++) {
        const matrix *w = m->text.matrices[i];
        const bool experts = w->uses & USE_EXPERTS;
        const int matmuls = __builtin_popcount(w->uses & ~(unsigned)USE_LOOKUP);
        if (experts) bytes -= untouched_share(m, &limits) * (double)be->ops->matrix_bytes(be, &limits, w);
        operations +=
            2 * pass_rows(m) * matmuls * (double)(w->count * w->rows * w->cols) * (experts ? chosen_share(&limits) : 1);
    }
    const double arithmetic_s = m->canvas_length ? operations / device.flops : 0;
    return (bytes / device.bandwidth + arithmetic_s) / (limits.experts ? expert_efficiency : dense_efficiency);
}

/* The link and the CPU work at once, and both read host memory. The CPU does little of a canvas. */
static double host_expert_seconds(const model *m, const placement *p, host_rates rates) {
    if (!p->host_expert_bytes) return 0;
    const double rate = m->canvas_length ? rates.link : fmax(rates.link, expert_efficiency * rates.cpu);
    return (1 - untouched_share(m, &p->limits)) * (double)p->host_expert_bytes / rate +
           host_layer_s * (double)m->text.layer_count;
}

double speed_predict(const model *m, const placement *p, size_t kv_bytes, host_rates rates) {
    if (m->kind == GESSO_MODEL_ENCODER) return 0;
    double seconds = host_expert_seconds(m, p, rates);
    for (size_t i = 0; i < p->stage_count; i++) {
        const double share = (double)p->stage_weight_bytes[i] / (double)p->weight_bytes;
        backend_limits resident = p->limits;
        resident.host_experts = 0;
        const size_t weights = model_measure(m, p->stages[i].be, &resident).weights;
        seconds += share * pass_seconds(m, p->stages[i].be, resident, weights + kv_bytes, rates);
    }
    return m->canvas_length ? pass_rows(m) / (PASSES_PER_BLOCK * seconds) : 1 / seconds;
}

/* The KV cache's bytes for a sequence's first tokens, without the empty part of their last page. */
static size_t token_bytes(const kv_cache *c, size_t kind, size_t tokens) {
    const size_t pages = tokens / PAGE_TOKENS;
    return kv_cache_range_bytes(c, kind, 0, pages) +
           kv_cache_range_bytes(c, kind, pages, pages + 1) * (tokens % PAGE_TOKENS) / PAGE_TOKENS;
}

size_t speed_kv_bytes(const placement *p, size_t context) {
    kv_cache all = p->pages;
    for (const kv_part *part = p->pages.parts; part < p->pages.parts + p->pages.part_count; part++)
        for (size_t pool = 0; pool < CACHE_POOLS; pool++) all.page_bytes[pool] += part->page_bytes[pool];
    return token_bytes(&all, CACHE_FULL, context) + token_bytes(&all, CACHE_SLIDING, size_min(context, all.window)) +
           all.page_bytes[CACHE_STATES];
}
