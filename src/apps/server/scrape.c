/* GET /metrics: the figures that other parts keep, and then those of metrics.c. */
#include <stddef.h>

#include "apps/server/models/survey.h"
#include "apps/server/routes.h"
#include "base/machine.h"
#include "base/size.h"

#define OF(member) offsetof(model_status, member)

/* Each is written for every model as model_NAME, and `summed` over them as NAME. */
static const struct {
    const char *name, *help;
    size_t offset; /* of a size_t */
    bool summed;
} model_figures[] = {
    {"requests_running", "Replies that the engine is working on.", OF(stats.running), true},
    {"requests_waiting", "Replies in the queue.", OF(stats.waiting), true},
    {"preemptions_total", "Replies that were preempted, and gave their batch slot to another request.",
     OF(stats.preemptions), true},
    {"passes_total", "Forward passes.", OF(stats.passes), true},
    {"pass_rows_total", "Tokens in the batches of all forward passes.", OF(stats.batched_tokens), true},
    {"speculation_drafted_total", "Draft tokens that were verified.", OF(stats.drafted_tokens), true},
    {"speculation_accepted_total", "Draft tokens that were accepted.", OF(stats.accepted_tokens), true},
    {"prefix_cache_hits_total", "Replies that began with part of their prompt cached.", OF(stats.prefix_hits), true},
    {"prefix_cache_misses_total", "Replies that began with none of it cached.", OF(stats.prefix_misses), true},
    {"prefix_cache_bytes", "KV cache that the prefix cache holds.", OF(stats.prefix_bytes), true},
    {"prefix_cache_pages", "The same, in pages.", OF(stats.prefix_pages), true},
    {"cache_pages", "KV cache pages that replies or the prefix cache hold.", OF(stats.kv_cache_pages), true},
    {"cache_bytes", "Memory taken from the device for the KV cache.", OF(stats.kv_cache_bytes), true},
    {"weight_bytes", "Weights, as held on the device.", OF(info.weight_bytes), true},
    {"usable_bytes", "Memory that weights, scratch and the KV cache may take together.", OF(info.usable_bytes), true},
    {"loads_total", "How often a model has loaded.", OF(loads), true},
    {"prompt_tokens_total", "Prompt tokens, cached ones included.", OF(counts[COUNT_PROMPT_TOKENS]), false},
    {"cached_tokens_total", "Of those, the ones that the prefix cache supplied.", OF(counts[COUNT_CACHED_TOKENS]),
     false},
    {"generated_tokens_total", "Tokens of replies.", OF(counts[COUNT_GENERATED_TOKENS]), false},
};

static size_t figure_at(const model_status *m, size_t offset) { return *(const size_t *)((const char *)m + offset); }

static void write_models(buffer *out, const model_survey *survey) {
    const model_status *end = survey->models + survey->count;
    for (size_t i = 0; i < COUNT(model_figures); i++) {
        char name[64];
        snprintf(name, sizeof name, "model_%s", model_figures[i].name);
        metrics_write_heading(out, name, model_figures[i].help);
        size_t sum = 0;
        for (const model_status *m = survey->models; m < end; m++) {
            sum += figure_at(m, model_figures[i].offset);
            metrics_write_of_model(out, name, m->name, figure_at(m, model_figures[i].offset));
        }
        if (model_figures[i].summed) metrics_write_value(out, model_figures[i].name, model_figures[i].help, sum);
    }
    metrics_write_heading(out, "model_loaded", "1 while the model is loaded.");
    for (const model_status *m = survey->models; m < end; m++)
        metrics_write_of_model(out, "model_loaded", m->name, m->loaded);
}

void route_metrics(exchange *x) {
    server *s = x->server;
    model_survey survey;
    buffer text = {0};
    text.failed = survey_served(&s->models, &survey, NULL) != GESSO_OK;
    const ledger_stats memory = ledger_statistics(s->memory);
    const struct {
        const char *name, *help;
        size_t value;
    } values[] = {
        {"requests_awaiting_model", "Requests that wait for their model to load.", survey.waiting},
        {"connections", "Open HTTP connections.", connections_count(&s->connections)},
        {"request_body_bytes", "Bodies of the requests that are under way.", s->body_bytes},
        {"request_memory_bytes", "Host memory that requests hold.", memory.used},
        {"request_memory_peak_bytes", "The most that they have held.", memory.peak},
        {"peak_resident_bytes", "The process's largest resident set so far.", machine_peak_bytes()},
    };
    write_models(&text, &survey);
    survey_free(&survey);
    for (size_t i = 0; i < COUNT(values); i++)
        metrics_write_value(&text, values[i].name, values[i].help, values[i].value);
    metrics_write(s->metrics, &text);
    answer_text(x, MHD_HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &text);
}
