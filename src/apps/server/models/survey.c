#include "apps/server/models/survey.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/optional.h"
#include "base/size.h"
#include "workbench/catalog/gguf_files.h"
#include "workbench/hub/settings.h"

static model_status *add_status(model_survey *survey, const char *name, const char *folder) {
    if (!ARRAY_RESERVE(survey->models, survey->capacity, survey->count + 1)) return NULL;
    model_status *status = &survey->models[survey->count++];
    *status = (model_status){0};
    snprintf(status->name, sizeof status->name, "%s", name);
    snprintf(status->folder, sizeof status->folder, "%s", folder);
    return status;
}

static gesso_status add_slot(model_survey *survey, const model_slot *s, gesso_error *err) {
    model_status *status = add_status(survey, s->shown_name, s->folder);
    if (!status || !slot_list_adapters(s, &status->adapters)) return error_no_memory(err);
    status->profile = s->profile;
    status->infills = s->infills;
    status->stats = slot_stats(s);
    status->loads = s->loads;
    for (size_t i = 0; i < COUNTERS; i++) status->counts[i] = s->counts[i];
    if (!(status->loaded = s->state == SLOT_OPEN)) return GESSO_OK;
    gesso_model_info *info = &status->info;
    *info = *gesso_model_describe(s->served.model);
    snprintf(status->device, sizeof status->device, "%s", info->device);
    status->gpu_bytes = size_min(catalog_gpu_bytes(s->served.model), status_bytes(status)); /* a pass may have ended */
    status->is_split = info->split != NULL;
    info->family = info->device = info->kernels = info->gpu_passed_over = info->split = NULL;
    status->expires_in_ms = s->keep_ms - (s->holders ? 0 : clock_ms() - s->used_ms);
    return GESSO_OK;
}

gesso_status survey_served(model_manager *m, model_survey *out, gesso_error *err) {
    gesso_status status = GESSO_OK;
    account *client = manager_lock(m);
    *out = (model_survey){.waiting = m->loaded.waiting};
    FOR_EACH_SLOT (s, &m->loaded)
        if (status == GESSO_OK && slot_is_served(s)) status = add_slot(out, s, err);
    manager_unlock(m, client);
    return status;
}

static bool has_model(const model_survey *survey, const char *name) {
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->models[i].name, name) == 0) return true;
    return false;
}

/* Leaves out a model that gesso cannot serve. */
static gesso_status add_download(model_survey *survey, const model_opener *opener, const char *repo, const char *folder,
                                 gesso_error *err) {
    if (has_model(survey, repo)) return GESSO_OK;
    gesso_model_options options;
    TRY(opener->options(opener->context, folder, &options, err));
    model_profile profile;
    const gesso_status outcome = catalog_profile(&options, &profile, NULL);
    if (outcome != GESSO_OK) return if_readable(outcome, err);
    model_status *status = add_status(survey, repo, folder);
    if (!status) return error_no_memory(err);
    status->profile = profile;
    return GESSO_OK;
}

gesso_status survey_offered(model_manager *m, bool sees_downloads, model_survey *out, gesso_error *err) {
    char cache[PATH_MAX], folder[PATH_MAX];
    TRY(survey_served(m, out, err));
    if (!m->loaded.on_demand || !sees_downloads || hub_find_cache(cache, NULL) != GESSO_OK) return GESSO_OK;
    name_list repos = {0};
    gesso_status status = hub_cache_repos(cache, &repos, err);
    for (size_t i = 0; status == GESSO_OK && i < repos.count; i++) {
        status = catalog_snapshot(cache, repos.names[i], HUB_MODEL, folder, err);
        if (status == GESSO_OK && *folder) status = add_download(out, &m->loaded.opener, repos.names[i], folder, err);
    }
    name_list_free(&repos);
    gguf_models files = {0};
    if (status == GESSO_OK) status = gguf_models_list(cache, &files, err);
    for (size_t i = 0; status == GESSO_OK && i < files.names.count; i++)
        status = add_download(out, &m->loaded.opener, files.names.names[i], files.paths.names[i], err);
    gguf_models_free(&files);
    return status;
}

gesso_status survey_named(model_manager *m, const char *name, bool sees_downloads, model_survey *out,
                          gesso_error *err) {
    *out = (model_survey){0};
    model_hold found;
    account *client = manager_lock(m);
    gesso_status status = manager_find(m, name, sees_downloads, &found, err);
    if (status == GESSO_OK)
        status = found.slot ? add_slot(out, found.slot, err)
                            : error_set(err, GESSO_NOT_FOUND, "there is no model \"%.100s\"", name);
    manager_unlock(m, client);
    return status;
}

static gesso_status copy_adapters(const model_slot *s, adapter_survey *out, gesso_error *err) {
    snprintf(out->given_name, sizeof out->given_name, "%s", s->name);
    snprintf(out->folder, sizeof out->folder, "%s", s->folder);
    gesso_adapter_info **mounted = NULL;
    size_t count = s->adapter_count;
    if (s->state == SLOT_OPEN) TRY(gesso_adapter_list(s->served.model, &mounted, &count, err));
    out->adapters = calloc(count + 1, sizeof *out->adapters);
    for (; out->adapters && out->count < count; out->count++) {
        adapter_status *to = &out->adapters[out->count];
        to->info = *(mounted ? mounted : s->adapters)[out->count];
        snprintf(to->id, sizeof to->id, "%s", to->info.id);
        snprintf(to->path, sizeof to->path, "%s", to->info.path);
        to->info.id = to->id;
        to->info.path = to->path;
    }
    gesso_free((void *)mounted);
    return out->adapters ? GESSO_OK : error_no_memory(err);
}

gesso_status survey_adapters(model_manager *m, const model_wish *wish, adapter_survey *out, gesso_error *err) {
    *out = (adapter_survey){0};
    model_hold chosen;
    account *client = manager_lock(m);
    gesso_status status = manager_choose(m, wish, &chosen, err);
    if (status == GESSO_OK && chosen.slot) status = copy_adapters(chosen.slot, out, err);
    manager_unlock(m, client);
    return status;
}

void survey_free(model_survey *survey) {
    for (size_t i = 0; i < survey->count; i++) name_list_free(&survey->models[i].adapters);
    free(survey->models);
    *survey = (model_survey){0};
}
