/* The routes that describe the server: its models, its health and its counts. */
#include <string.h>
#include <time.h>

#include "apps/server/models/survey.h"
#include "apps/server/protocols/typesafe.h"
#include "apps/server/routes.h"

void route_health(exchange *x) { answer_json(x, MHD_HTTP_OK, json_pack("{ss}", "status", "ok")); }

static const char *readiness(server *s) {
    const server_phase phase = s->phase;
    if (phase != SERVER_READY) return phase == SERVER_LOADING ? "loading" : "draining";
    if (manager_is_switching(&s->models)) return "switching";
    model_survey served;
    survey_served(&s->models, &served, NULL);
    const char *status = served.count ? "ready" : "no_model";
    for (size_t i = 0; i < served.count; i++)
        if (served.models[i].stats.weights_changed) status = "model_changed";
    survey_free(&served);
    return status;
}

void route_ready(exchange *x) {
    const char *status = readiness(x->server);
    answer_json(x, strcmp(status, "ready") == 0 ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE,
                json_pack("{ss}", "status", status));
}

/* ---- Models ---- */

/* Both dialects ask at one path, so the object has the members of both. */
static json_t *model_json(exchange *x, const model_status *m, const char *name) {
    static const char *const tasks[TASKS] = {"generate", "embed", "rerank", "decide"};
    const server *s = x->server;
    char created_at[32];
    struct tm utc;
    strftime(created_at, sizeof created_at, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&s->started_at, &utc));
    json_t *abilities = json_array();
    for (model_task task = 0; task < TASKS; task++)
        if (model_does(&m->profile, task)) push(&x->refusal, abilities, json_string(tasks[task]));
    return json_pack("{so ss sI ss so ss so ss ss so sb}", "id", text_json(name), "object", "model", "created",
                     (json_int_t)s->started_at, "owned_by", "gesso", "context_length", count_json(m->profile.context),
                     "type", "model", "display_name", text_json(name), "created_at", created_at, "lifecycle", "active",
                     "abilities", abilities, "loaded", m->loaded);
}

/* Each model, and then its adapters, since a request's `model` may name those. Free the survey afterwards. */
static json_t *models_json(exchange *x, model_survey *offered) {
    gesso_error err;
    if (survey_offered(&x->server->models, x->sees_downloads, offered, &err) != GESSO_OK)
        refuse_error(&x->refusal, &err);
    json_t *models = json_array();
    for (const model_status *m = offered->models; m < offered->models + offered->count; m++) {
        push(&x->refusal, models, model_json(x, m, m->name));
        for (size_t i = 0; i < m->adapters.count; i++) {
            if (strcmp(m->adapters.names[i], m->name) == 0) continue;
            json_t *adapter = model_json(x, m, m->adapters.names[i]);
            put(&x->refusal, adapter, "parent", text_json(m->name));
            push(&x->refusal, models, adapter);
        }
    }
    return models;
}

void route_models(exchange *x) {
    model_survey offered;
    json_t *models = models_json(x, &offered), *first_id = json_member(json_array_get(models, 0), "id"),
           *last_id = json_member(json_array_get(models, json_array_size(models) - 1), "id");
    answer_unless_refused(x, json_pack("{ss so sb sO? sO? so}", "object", "list", "data", models, "has_more", false,
                                       "first_id", first_id, "last_id", last_id, "models",
                                       typesafe_models(x->server, &offered)));
    survey_free(&offered);
}

void route_model(exchange *x) {
    model_survey offered;
    json_t *models = models_json(x, &offered), *found = NULL, *model;
    for (size_t i = 0; !found && (model = json_array_get(models, i)); i++)
        if (string_is(json_member(model, "id"), x->tail)) found = model;
    if (!offered.count)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "there is no model \"%.100s\"; this server has none loaded", x->tail);
    else if (!found)
        refuse(&x->refusal, MHD_HTTP_NOT_FOUND, "there is no model \"%.100s\"; this server has \"%.100s\"%s", x->tail,
               offered.models->name, offered.count > 1 ? " and others" : "");
    answer_unless_refused(x, json_incref(found));
    json_decref(models);
    survey_free(&offered);
}

/* ---- Counts ---- */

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

/* Without a model, or for one that is not loaded, its figures are zero. */
static json_t *stats_json(exchange *x, const model_status *m) {
    const server *s = x->server;
    const gesso_model_info info = m->info;
    const gesso_stats e = m->stats;
    const size_t budget = s->options.model_settings.memory_budget;
    const response_store_stats stored = response_store_statistics(s->responses);
    refusal *r = &x->refusal;
    json_t *stats = json_object();
    put(r, stats, "server",
        json_pack("{so sI ss?}", "model", *m->name ? text_json(m->name) : json_null(), "started_at",
                  (json_int_t)s->started_at * 1000, "device", m->loaded ? m->device : NULL));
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
                  budget ? count_json(budget) : json_null(), "usable_bytes", count_json(info.usable_bytes),
                  "weights_bytes", count_json(info.weight_bytes)));
    put(r, stats, "batch",
        json_pack("{so sb so so}", "configured", count_json(info.max_requests), "batched", info.max_requests > 1,
                  "active_rows", count_json(e.running), "waiting", count_json(e.waiting)));
    return stats;
}

void route_stats(exchange *x) {
    const char *name = exchange_query(x, "model");
    model_manager *models = &x->server->models;
    model_survey survey;
    gesso_error err;
    const gesso_status status =
        name ? survey_named(models, name, x->sees_downloads, &survey, &err) : survey_served(models, &survey, &err);
    if (status != GESSO_OK) refuse_error(&x->refusal, &err);
    answer_unless_refused(x, stats_json(x, survey.count ? survey.models : &(model_status){0}));
    survey_free(&survey);
}
