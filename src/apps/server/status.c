/* The routes that describe the server: its model, its health and its counts. */
#include <string.h>
#include <time.h>

#include "apps/server/protocols/typesafe.h"
#include "apps/server/routes.h"
#include "base/machine.h"
#include "base/size.h"

void route_health(exchange *x) { answer_json(x, MHD_HTTP_OK, json_pack("{ss}", "status", "ok")); }

static const char *readiness(server *s) {
    const server_phase phase = s->phase;
    if (phase != SERVER_READY) return phase == SERVER_LOADING ? "loading" : "draining";
    if (manager_is_switching(&s->models) || !manager_try_acquire(&s->models)) return "switching";
    const gesso_model *model = s->served.model;
    const char *status = !model ? "no_model" : model_stats(model).weights_changed ? "model_changed" : "ready";
    manager_release(&s->models);
    return status;
}

void route_ready(exchange *x) {
    const char *status = readiness(x->server);
    answer_json(x, strcmp(status, "ready") == 0 ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE,
                json_pack("{ss}", "status", status));
}

/* Both dialects ask at one path, so the object has the members of both. */
static json_t *model_json(const server *s, const char *name) {
    char created_at[32];
    struct tm utc;
    strftime(created_at, sizeof created_at, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&s->started_at, &utc));
    return json_pack("{so ss sI ss so ss so ss ss}", "id", text_json(name), "object", "model", "created",
                     (json_int_t)s->started_at, "owned_by", "gesso", "context_length",
                     count_json(gesso_model_describe(s->served.model)->context), "type", "model", "display_name",
                     text_json(name), "created_at", created_at, "lifecycle", "active");
}

static json_t *name_json(const server *s) { return s->served.model ? text_json(s->served.name) : json_null(); }

/* The served model, and then its adapters, since a request's `model` may name those. */
static json_t *models_json(exchange *x) {
    const server *s = x->server;
    json_t *models = json_array();
    if (!s->served.model) return models;
    push(&x->refusal, models, model_json(s, s->served.name));
    gesso_adapter_info **mounted = NULL;
    size_t count = 0;
    gesso_error err;
    if (gesso_adapter_list(s->served.model, &mounted, &count, &err) != GESSO_OK) refuse_error(&x->refusal, &err);
    for (size_t i = 0; i < count; i++) {
        if (strcmp(mounted[i]->id, s->served.name) == 0) continue;
        json_t *adapter = model_json(s, mounted[i]->id);
        put(&x->refusal, adapter, "parent", name_json(s));
        push(&x->refusal, models, adapter);
    }
    gesso_free((void *)mounted);
    return models;
}

void route_models(exchange *x) {
    json_t *models = models_json(x), *last_id = json_member(json_array_get(models, json_array_size(models) - 1), "id");
    answer_unless_refused(x, json_pack("{ss so sb so sO? so}", "object", "list", "data", models, "has_more", false,
                                       "first_id", name_json(x->server), "last_id", last_id, "models",
                                       typesafe_models(x->server)));
}

void route_model(exchange *x) {
    const served_model *served = &x->server->served;
    json_t *models = models_json(x), *found = NULL, *model;
    for (size_t i = 0; (model = json_array_get(models, i)); i++)
        if (string_is(json_member(model, "id"), x->tail)) found = model;
    if (!served->model)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "there is no model \"%.100s\"; this server has none loaded", x->tail);
    else if (!found)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "there is no model \"%.100s\"; this server has \"%.100s\"", x->tail,
               served->name);
    answer_unless_refused(x, json_incref(found));
    json_decref(models);
}

/* Without a model, every figure is zero. */
static gesso_model_info model_info(const gesso_model *model) {
    return model ? *gesso_model_describe(model) : (gesso_model_info){0};
}

static json_t *kv_cache_json(refusal *r, const gesso_model_info *info) {
    const char *plain = info->precision == GESSO_PRECISION_EXACT ? "f32" : "bf16";
    const char *mode = info->has_kv_config ? "mixed (kv_config.json)"
                       : info->kv4_layers  ? "uniform-kv4"
                       : info->kv8_layers  ? "uniform-kv8"
                                           : plain;
    const size_t quantized = info->kv4_layers + info->kv8_layers;
    const size_t others = info->full_attention_layers + info->sliding_window_layers - quantized;
    json_t *layers = json_object();
    if (info->kv4_layers) put(r, layers, "kv4", count_json(info->kv4_layers));
    if (info->kv8_layers) put(r, layers, "kv8", count_json(info->kv8_layers));
    if (others || !quantized) put(r, layers, plain, count_json(others));
    return json_pack("{ss so s{so so}}", "mode", mode, "layers", layers, "attention", "global",
                     count_json(info->full_attention_layers), "sliding_window",
                     count_json(info->sliding_window_layers));
}

void route_stats(exchange *x) {
    const server *s = x->server;
    const gesso_model_info info = model_info(s->served.model);
    const gesso_stats e = model_stats(s->served.model);
    const response_store_stats stored = response_store_statistics(s->responses);
    refusal *r = &x->refusal;
    json_t *stats = json_object();
    put(r, stats, "server",
        json_pack("{so sI ss?}", "model", name_json(s), "started_at", (json_int_t)s->started_at * 1000, "device",
                  info.device));
    put(r, stats, "prompt_cache",
        json_pack("{so so so so so}", "entries", count_json(e.prefix_entries), "bytes", count_json(e.prefix_bytes),
                  "max_bytes", count_json(info.prefix_cache_bytes), "hits", count_json(e.prefix_hits), "misses",
                  count_json(e.prefix_misses)));
    put(r, stats, "response_store",
        json_pack("{so so so so}", "entries", count_json(stored.entries), "bytes", count_json(stored.bytes),
                  "max_bytes", count_json(stored.max_bytes), "ttl_ms", count_json(stored.ttl_ms)));
    const ledger_stats memory = ledger_statistics(s->memory);
    put(r, stats, "request_memory",
        json_pack("{so so so}", "bytes", count_json(memory.used), "peak_bytes", count_json(memory.peak), "max_bytes",
                  count_json(memory.bound)));
    put(r, stats, "kv_quant", kv_cache_json(r, &info));
    put(r, stats, "admission",
        json_pack("{so so so so}", "max_safe_context", count_json(info.context), "memory_budget_bytes",
                  info.memory_budget ? count_json(info.memory_budget) : json_null(), "usable_bytes",
                  count_json(info.usable_bytes), "weights_bytes", count_json(info.weight_bytes)));
    put(r, stats, "batch",
        json_pack("{so sb so so}", "configured", count_json(info.max_requests), "batched", info.max_requests > 1,
                  "active_rows", count_json(e.running), "waiting", count_json(e.waiting)));
    answer_unless_refused(x, stats);
}

void route_metrics(exchange *x) {
    server *s = x->server;
    const bool held = manager_try_acquire(&s->models); /* a scrape must not wait for a model to load */
    const gesso_model_info info = model_info(held ? s->served.model : NULL);
    const gesso_stats e = model_stats(held ? s->served.model : NULL);
    if (held) manager_release(&s->models);
    const ledger_stats memory = ledger_statistics(s->memory);
    const struct {
        const char *name, *help;
        size_t value;
    } values[] = {
        {"requests_running", "Replies that the engine is working on.", e.running},
        {"requests_waiting", "Replies in the queue.", e.waiting},
        {"connections", "Open HTTP connections.", connections_count(&s->connections)},
        {"request_body_bytes", "Bodies of the requests that are under way.", s->body_bytes},
        {"request_memory_bytes", "Host memory that requests hold.", memory.used},
        {"request_memory_peak_bytes", "The most that they have held.", memory.peak},
        {"preemptions_total", "Replies that were preempted, and gave their batch slot to another request.",
         e.preemptions},
        {"passes_total", "Forward passes.", e.passes},
        {"pass_rows_total", "Tokens in the batches of all forward passes.", e.batched_tokens},
        {"prefix_cache_hits_total", "Replies that began with part of their prompt cached.", e.prefix_hits},
        {"prefix_cache_misses_total", "Replies that began with none of it cached.", e.prefix_misses},
        {"prefix_cache_bytes", "KV cache that the prefix cache holds.", e.prefix_bytes},
        {"prefix_cache_pages", "The same, in pages.", e.prefix_pages},
        {"cache_pages", "KV cache pages that replies or the prefix cache hold.", e.kv_cache_pages},
        {"cache_bytes", "Memory taken from the device for the KV cache.", e.kv_cache_bytes},
        {"weight_bytes", "The model's weights, as held on the device.", info.weight_bytes},
        {"usable_bytes", "Memory that weights, scratch and the KV cache may take together.", info.usable_bytes},
        {"peak_resident_bytes", "The process's largest resident set so far.", machine_peak_bytes()},
    };
    buffer text = {0};
    for (size_t i = 0; i < COUNT(values); i++)
        metrics_write_value(&text, values[i].name, values[i].help, values[i].value);
    metrics_write(s->metrics, &text);
    answer_text(x, MHD_HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &text);
}
