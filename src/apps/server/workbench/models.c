/* The routes of the models on this machine: listing, fitting, switching and cleaning up. */
#include <string.h>

#include "apps/server/models/survey.h"
#include "apps/server/workbench/workbench.h"
#include "base/machine.h"
#include "workbench/catalog/catalog.h"
#include "workbench/catalog/find.h"
#include "workbench/hub/gc.h"
#include "workbench/hub/settings.h"

/* The bandwidth probe has an account of its own, and never waits: if memory is short, this listing predicts no speeds.
 */
static double measure_bandwidth(server *s) {
    account *probe = account_open(s->memory, (account_terms){0}), *client = account_enter(probe);
    holding memory = holding_open();
    account_enter(client);
    const bool room = probe && holding_grow(&memory, BANDWIDTH_PROBE_BYTES);
    const double bandwidth = room ? bandwidth_measure(s->options.model_settings.threads) : 0;
    holding_close(&memory);
    account_close(probe);
    return bandwidth;
}

static catalog_setting setting_of(server *s) {
    catalog_setting target = {.options = s->options.model_settings};
    target.options.context = 0;
    pthread_mutex_lock(&s->probe_lock);
    if (!s->cpu_bandwidth) s->cpu_bandwidth = measure_bandwidth(s);
    target.cpu_bandwidth = s->cpu_bandwidth;
    pthread_mutex_unlock(&s->probe_lock);
    return target;
}

static json_t *models_json(exchange *x) {
    const catalog_setting target = setting_of(x->server);
    model_survey served;
    json_t *rows = NULL;
    gesso_error err;
    gesso_status status = survey_served(&x->server->models, &served, &err);
    if (status == GESSO_OK) status = catalog_list(&target, served.count ? served.models->folder : NULL, &rows, &err);
    if (status != GESSO_OK) refuse_outcome(x, &err, MHD_HTTP_BAD_REQUEST);
    survey_free(&served);
    return json_pack("{so}", "models", redact_errors(rows));
}

void route_library(exchange *x) { answer_unless_refused(x, models_json(x)); }

void route_local_models(exchange *x) { answer_ok(x, models_json(x)); }

/* The first model's folder, and its device as the options spell it; that is empty if it is split or not loaded. */
static bool look_at_first(exchange *x, char folder[PATH_MAX], char device[32]) {
    model_survey served;
    gesso_error err;
    if (survey_served(&x->server->models, &served, &err) != GESSO_OK) {
        refuse_error(&x->refusal, &err);
    } else if (!served.count) {
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "no model is loaded; name one with ?model=");
    } else {
        memcpy(folder, served.models->folder, PATH_MAX);
        if (!served.models->is_split)
            snprintf(device, 32, "%.*s", (int)strcspn(served.models->device, " "), served.models->device);
    }
    survey_free(&served);
    return !x->refusal.status;
}

void route_fit(exchange *x) {
    catalog_setting target = setting_of(x->server);
    const char *name = exchange_query(x, "model");
    char folder[PATH_MAX], device[32] = "";
    if (!name) {
        if (!look_at_first(x, folder, device)) return;
        name = folder;
        if (*device) target.options.device = device;
    }
    json_t *fit = NULL;
    gesso_error err;
    const gesso_status status = catalog_fit(&target, name, &fit, &err);
    if (status == GESSO_OK)
        answer_json(x, MHD_HTTP_OK, fit);
    else
        refuse_outcome(x, &err, MHD_HTTP_NOT_FOUND);
}

void route_inspect_model(exchange *x) {
    const char *name = required_word(x, "model_id");
    if (!name) return;
    local_model found;
    json_t *row = NULL;
    gesso_error err;
    gesso_status status = catalog_find(name, HUB_WEIGHTS, &found, &err);
    if (status == GESSO_OK) status = catalog_describe(found.folder, &row, &err);
    redact_errors(row);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST,
                   json_pack("{ss sO sO sf sO sO}", "model_id", *found.repo ? found.repo : name, "arch",
                             json_object_get(row, "model_type"), "support", json_object_get(row, "supported"),
                             "size_gb", json_number_value(json_object_get(row, "size_bytes")) / 1e9, "quant_bits",
                             json_object_get(row, "quant_bits"), "unsupported_reason",
                             json_object_get(row, "unsupported_reason")));
    json_decref(row);
}

void route_serve(exchange *x) {
    const char *name = required_word(x, "model");
    if (!name) return;
    local_model found;
    gesso_error err;
    gesso_status status = catalog_find(name, HUB_WEIGHTS, &found, &err);
    if (*found.repo) name = found.repo;
    if (status == GESSO_OK && x->server->phase == SERVER_LOADING)
        status = error_set(&err, GESSO_BUSY, "the server is loading its first model; try again when it has finished");
    const unsigned if_missing = status == GESSO_OK ? MHD_HTTP_BAD_REQUEST : MHD_HTTP_NOT_FOUND;
    if (status == GESSO_OK) status = manager_switch(&x->server->models, name, found.folder, &err);
    char shown[PATH_MAX];
    redact_model_name(name, shown);
    answer_outcome(x, status, &err, if_missing, json_pack("{so}", "model", text_json(shown)));
}

void route_remove_model(exchange *x) {
    const char *repo = required_word(x, "repo");
    if (!repo) return;
    char cache[PATH_MAX], found[NAME_MAX + 1];
    uint64_t bytes = 0;
    gesso_error err;
    gesso_status status = hub_find_cache(cache, &err);
    if (status == GESSO_OK) status = catalog_find_repo(cache, repo, found, &err);
    if (status == GESSO_OK && strcmp(found, repo) != 0)
        status = error_set(&err, GESSO_INVALID, "to delete %s, give that whole id", found);
    if (status == GESSO_OK) status = hub_remove(cache, found, &bytes, &err);
    answer_outcome(x, status, &err, MHD_HTTP_NOT_FOUND, json_pack("{sI}", "reclaimed_bytes", (json_int_t)bytes));
}

static void answer_gc(exchange *x, gc_options options) {
    char cache[PATH_MAX];
    json_t *result = NULL;
    gesso_error err;
    options.runs = catalog_knows_family;
    gesso_status status = hub_find_cache(cache, &err);
    if (status == GESSO_OK) status = hub_gc(cache, options, &result, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, result);
}

void route_gc_plan(exchange *x) { answer_gc(x, (gc_options){.execute = false}); }

void route_gc_execute(exchange *x) {
    if (json_object_size(x->body) == 1 && json_is_true(json_member(x->body, "yes")))
        answer_gc(x, (gc_options){.execute = true});
    else
        refuse(&x->refusal, MHD_HTTP_BAD_REQUEST, "this deletes files, so the body must be exactly {\"yes\": true}");
}
