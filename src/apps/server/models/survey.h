/* A copy of what the manager knows of its models, for the routes that list and count. Taking one never loads a model,
 * and never waits for one. Any thread may call these. */
#pragma once

#include "apps/server/models/manager.h"

typedef struct {
    char name[PATH_MAX], folder[PATH_MAX];
    model_profile profile;
    name_list adapters;
    bool loaded, infills;
    char device[128]; /* empty unless it is loaded */
    bool is_split;
    gesso_model_info info; /* without its strings; all zeros unless it is loaded */
    gesso_stats stats;
    size_t gpu_bytes; /* of status_bytes */
    size_t loads, counts[COUNTERS];
    double expires_in_ms; /* of a loaded model; or INFINITY */
} model_status;

typedef struct {
    model_status *models;
    size_t count, capacity;
    size_t waiting; /* the requests that wait for a model to load */
} model_survey;

/* Free the survey whether or not these succeed. */

/* The operator's models, and those that have loaded on demand, first to last. */
gesso_status survey_served(model_manager *m, model_survey *out, gesso_error *err);
/* Those, and then the downloaded ones that the client may ask for. `sees_downloads` is as in model_wish. */
gesso_status survey_offered(model_manager *m, bool sees_downloads, model_survey *out, gesso_error *err);
/* The one model that has this name, or an adapter of this name. GESSO_NOT_FOUND if none does. */
gesso_status survey_named(model_manager *m, const char *name, bool sees_downloads, model_survey *out, gesso_error *err);
void survey_free(model_survey *survey);

typedef struct {
    gesso_adapter_info info; /* its strings are these */
    char id[PATH_MAX], path[PATH_MAX];
} adapter_status;

/* The adapters that one model has mounted, or will mount when it loads. */
typedef struct {
    char given_name[PATH_MAX], folder[PATH_MAX]; /* the model's; empty if there is none */
    adapter_status *adapters;                    /* the caller frees it */
    size_t count;
} adapter_survey;

gesso_status survey_adapters(model_manager *m, const model_wish *wish, adapter_survey *out, gesso_error *err);

/* What the model holds now, on all its devices and in host memory. */
static inline size_t status_bytes(const model_status *s) {
    return s->info.weight_bytes + s->info.host_expert_bytes + s->info.scratch_bytes + s->stats.kv_cache_bytes;
}
