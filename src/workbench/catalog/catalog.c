#include "workbench/catalog/catalog.h"

#include <stdlib.h>
#include <string.h>

#include "base/gguf.h"
#include "base/model_folder.h"
#include "base/optional.h"
#include "base/size.h"
#include "runtime/engine/fit.h"
#include "runtime/model/adapter.h"
#include "text/tokenizer/tokenizer_gguf.h"
#include "workbench/catalog/find.h"
#include "workbench/catalog/gguf_files.h"
#include "workbench/hub/download.h"
#include "workbench/hub/tags.h"
#include "workbench/store/store.h"

static json_t *bytes_json(size_t count) { return json_integer((json_int_t)count); }
static json_t *positive_or_null(double value) { return value > 0 ? json_real(value) : json_null(); }

static gesso_status describe(gesso_model_options options, const char *path, model **out, gesso_error *err) {
    options.path = path;
    return model_describe_served(&options, out, err);
}

gesso_status catalog_check_config(const json_t *settings, gesso_error *err) {
    return model_check_config(settings, err);
}

gesso_status catalog_check_gguf(void *unused, const char *path, gesso_error *err) {
    (void)unused;
    model *m = NULL;
    TRY(describe(GESSO_MODEL_OPTIONS(.path = NULL), path, &m, err));
    model_free(m);
    return catalog_check_tokenizer(path, err);
}

static gesso_status check_gguf_tokenizer(const char *path, gesso_error *err) {
    const gesso_status status = tokenizer_gguf_check(path, err);
    if (status != GESSO_NOT_FOUND) return status;
    return error_set(err, GESSO_UNSUPPORTED, "the file has no tokenizer, so the model can neither read nor write text");
}

gesso_status catalog_check_tokenizer(const char *folder, gesso_error *err) {
    if (gguf_is_file(folder)) return check_gguf_tokenizer(folder, err);
    if (path_exists_in(folder, model_tokenizer_file(folder))) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "the model has no tokenizer.json, so it can neither read nor write text");
}

/* A folder's config.json, or what a GGUF file's metadata comes to; NULL if it cannot be read. */
static gesso_status read_config(const char *path, json_t **out) {
    if (!gguf_is_file(path)) return if_readable(json_read_optional(path, model_config_file(path), out, NULL), NULL);
    checkpoint c;
    const gesso_status status = checkpoint_open(&c, path, NULL);
    *out = status == GESSO_OK ? json_incref(c.config) : NULL;
    checkpoint_close(&c);
    return if_readable(status, NULL);
}

bool catalog_knows_family(const char *folder) {
    json_t *file = NULL;
    read_config(folder, &file);
    const bool known = model_type_is_known(json_text(file, "model_type"));
    json_decref(file);
    return known;
}

/* ---- Rows ---- */

static json_t *integer_or_null(const json_t *object, const char *key) {
    json_t *value = json_member(object, key);
    return json_is_integer(value) ? json_incref(value) : json_null();
}

/* `refusal` is why the loader does not take the model, or NULL. A config that cannot be read is such a reason too,
 * but a lack of memory is none, and gives NULL. */
static json_t *row_json(const char *folder, const gesso_error *refusal) {
    gesso_error no_tokenizer;
    if (!refusal && catalog_check_tokenizer(folder, &no_tokenizer) != GESSO_OK) refusal = &no_tokenizer;
    json_t *file = NULL;
    if ((refusal && refusal->kind == GESSO_NO_MEMORY) || read_config(folder, &file) != GESSO_OK) return NULL;
    const json_t *quantization = json_member(file, "quantization");
    if (!quantization) quantization = json_member(file, "quantization_config");
    json_t *row =
        json_pack("{so ss? so so so sb sb so}", "path", text_json(folder), "model_type",
                  json_text_or_null(file, "model_type"), "size_bytes", bytes_json(catalog_weight_bytes(folder)),
                  "quant_bits", integer_or_null(quantization, "bits"), "quant_group_size",
                  integer_or_null(quantization, "group_size"), "vision", json_member(file, "vision_config") != NULL,
                  "supported", !refusal, "unsupported_reason", refusal ? text_json(refusal->message) : json_null());
    json_decref(file);
    return row;
}

gesso_status catalog_describe(const char *folder, json_t **out, gesso_error *err) {
    model *m = NULL;
    gesso_error refusal;
    describe(GESSO_MODEL_OPTIONS(.path = NULL), folder, &m, &refusal);
    *out = row_json(folder, m ? NULL : &refusal);
    model_free(m);
    return *out ? GESSO_OK : error_no_memory(err);
}

static json_t *assessment_json(const catalog_setting *setting, const model *m) {
    gesso_model_options options = setting->options;
    options.context = size_min(FIT_TYPICAL_CONTEXT, m->context);
    fit_report fit;
    const gesso_status status = fit_model(m, &options, setting->cpu_bandwidth, &fit, NULL);
    if (status != GESSO_OK) return status == GESSO_NO_MEMORY ? NULL : json_null();
    return json_pack("{sb so so so so}", "fits", fit.asked.fits, "max_safe_context", bytes_json(fit.max_safe_context),
                     "predicted_decode_tps", positive_or_null(fit.asked.decode_tps), "total_bytes",
                     bytes_json(fit.asked.total_bytes), "device", text_json(fit.device));
}

static json_t *listed_row(const catalog_setting *setting, const char *repo, const char *folder, const char *served) {
    model *m = NULL;
    gesso_error refusal;
    char resolved[PATH_MAX];
    describe(setting->options, folder, &m, &refusal);
    json_t *row = json_pack("{so sb so}", "repo_id", text_json(repo), "serving",
                            served && model_realpath(folder, resolved) && strcmp(resolved, served) == 0, "assessment",
                            m ? assessment_json(setting, m) : json_null());
    if (json_object_update_new(row, row_json(folder, m ? NULL : &refusal)) != 0) json_keep_if_ok(GESSO_NO_MEMORY, &row);
    model_free(m);
    return row;
}

gesso_status catalog_list(const catalog_setting *setting, const char *served_folder, json_t **out, gesso_error *err) {
    char cache[PATH_MAX], folder[PATH_MAX];
    *out = NULL;
    TRY(hub_find_cache(cache, err));
    name_list repos = {0};
    json_t *rows = json_array();
    gesso_status status = hub_cache_repos(cache, &repos, err);
    for (size_t i = 0; status == GESSO_OK && i < repos.count; i++) {
        status = catalog_snapshot(cache, repos.names[i], HUB_WEIGHTS, folder, err);
        if (status == GESSO_OK && *folder) json_push(&rows, listed_row(setting, repos.names[i], folder, served_folder));
    }
    name_list_free(&repos);
    gguf_models files = {0};
    if (status == GESSO_OK) status = gguf_models_list(cache, &files, err);
    for (size_t i = 0; status == GESSO_OK && i < files.names.count; i++)
        json_push(&rows, listed_row(setting, files.names.names[i], files.paths.names[i], served_folder));
    gguf_models_free(&files);
    TRY(json_give(rows, out, err));
    return json_keep_if_ok(status, out);
}

/* ---- Fit ---- */

/* The latest run that was recorded of this model, or NULL. No store is made just to be asked. */
static gesso_status latest_run(const char *folder, json_t **run, gesso_error *err) {
    char resolved[PATH_MAX];
    store *s = NULL;
    if (!model_realpath(folder, resolved) || !store_exists()) return GESSO_OK;
    gesso_status status = store_open(NULL, &s, NULL);
    if (status == GESSO_OK)
        status = store_query_row(s,
                                 SQL("SELECT decode_tps, ts FROM runs WHERE model_path = ? AND decode_tps IS NOT NULL"
                                     " ORDER BY id DESC LIMIT 1",
                                     store_text(resolved)),
                                 run, NULL);
    store_close(s);
    return if_readable(status, err);
}

static json_t *fit_json(const char *family, const fit_report *fit, const json_t *run) {
    const fit_point *at = &fit->asked;
    json_t *machine =
        json_pack("{so so so so}", "chip", text_json(fit->facts.chip), "ram_bytes", bytes_json(fit->facts.memory_bytes),
                  "bandwidth_gbs", positive_or_null(fit->facts.bandwidth / 1e9), "link_gbs",
                  positive_or_null(fit->link_rate / 1e9));
    json_t *report =
        json_pack("{sb so so so so so so so so}", "fits", at->fits, "weights_bytes", bytes_json(at->weight_bytes),
                  "kv_bytes", bytes_json(at->kv_bytes), "transient_bytes", bytes_json(at->transient_bytes),
                  "total_bytes", bytes_json(at->total_bytes), "usable_bytes", bytes_json(fit->usable_bytes),
                  "host_bytes", bytes_json(fit->host_bytes), "max_safe_context", bytes_json(fit->max_safe_context),
                  "predicted_decode_tps", positive_or_null(at->decode_tps));
    return json_pack("{ss so so so so so so so sO? sO? so}", "model_type", family, "device", text_json(fit->device),
                     "gpu_passed_over", *fit->passed_over ? text_json(fit->passed_over) : json_null(), "split",
                     *fit->split ? text_json(fit->split) : json_null(), "machine", machine, "context_tokens",
                     bytes_json(at->context), "typical_context_tokens", bytes_json(fit->typical.context),
                     "typical_decode_tps", positive_or_null(fit->typical.decode_tps), "measured_decode_tps",
                     json_member(run, "decode_tps"), "measured_at", json_member(run, "ts"), "report", report);
}

static gesso_status fit_path(const catalog_setting *setting, const char *path, json_t **out, gesso_error *err) {
    model *m = NULL;
    fit_report fit;
    TRY(describe(setting->options, path, &m, err));
    const gesso_status status = fit_model(m, &setting->options, setting->cpu_bandwidth, &fit, err);
    const char *family = m->family; /* a literal */
    model_free(m);
    TRY(status);
    json_t *run = NULL;
    TRY(latest_run(path, &run, err));
    *out = fit_json(family, &fit, run);
    json_decref(run);
    return *out ? GESSO_OK : error_no_memory(err);
}

typedef struct {
    const catalog_setting *setting;
    json_t **out;
} fit_request;

static gesso_status fit_headers(void *context, const char *path, gesso_error *err) {
    const fit_request *request = context;
    return fit_path(request->setting, path, request->out, err);
}

gesso_status catalog_fit(const catalog_setting *setting, const char *name, json_t **out, gesso_error *err) {
    *out = NULL;
    if (setting->options.synthetic) return fit_path(setting, name, out, err);
    local_model found;
    const gesso_status status = catalog_find(name, HUB_WEIGHTS, &found, err);
    if (status == GESSO_OK) return fit_path(setting, found.folder, out, err);
    char repo[PATH_MAX];
    hub_split_tag(name, repo);
    if (status == GESSO_NO_MEMORY || !catalog_is_hub_id(repo)) return status;
    hub_settings hub;
    TRY(hub_settings_from_environment(&hub, err));
    return hub_with_headers(&hub, name, fit_headers, &(fit_request){setting, out}, err);
}

gesso_status catalog_describe_adapter(const char *id, const char *folder, json_t **out, gesso_error *err) {
    adapter_summary s;
    *out = NULL;
    const gesso_status status = adapter_summarize(folder, &s, NULL);
    if (status != GESSO_OK) return if_readable(status, err);
    return json_give(json_pack("{so so sI sf so}", "id", text_json(id), "path", text_json(folder), "rank",
                               (json_int_t)s.rank, "scale", (double)s.scale, "base_model",
                               *s.base_model ? text_json(s.base_model) : json_null()),
                     out, err);
}
