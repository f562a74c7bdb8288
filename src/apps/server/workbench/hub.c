/* The routes that deal with the Hub: searching, downloading, publishing, and the token. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/workbench/workbench.h"
#include "base/folder.h"
#include "base/home.h"
#include "workbench/hub/client.h"
#include "workbench/hub/upload.h"
#include "workbench/jobs/records.h"

/* Read for each request, so that a token counts as soon as it is saved. */
static gesso_status read_settings(exchange *x, hub_settings *out, gesso_error *err) {
    TRY(hub_settings_from_environment(out, err));
    out->cancelled = &x->server->aborted;
    return GESSO_OK;
}

void route_search(exchange *x) {
    const char *words = exchange_query(x, "q");
    if (!words || !words[strspn(words, " ")]) {
        refuse_field(&x->refusal, "q", "is required");
        return;
    }
    hub_settings hub;
    json_t *results = NULL;
    gesso_error err;
    if (read_settings(x, &hub, &err) == GESSO_OK && hub_search(&hub, words, &results, &err) == GESSO_OK)
        answer_ok(x, json_pack("{sb so}", "offline", false, "results", results));
    else
        answer_ok(x,
                  redact_errors(json_pack("{sb so s[]}", "offline", true, "error", text_json(err.message), "results")));
}

void route_download(exchange *x) {
    const char *revision = field_word(&x->refusal, x->body, "revision"), *repo = required_word(x, "repo");
    if (!repo) return;
    gesso_error err;
    const gesso_status status = hub_downloads_start(x->server->downloads, repo, revision, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, json_pack("{ss sb}", "repo", repo, "started", true));
}

void route_downloads(exchange *x) {
    answer_json(x, MHD_HTTP_OK,
                json_pack("{so}", "downloads", redact_errors(hub_downloads_json(x->server->downloads))));
}

void route_has_token(exchange *x) {
    hub_settings hub;
    gesso_error err;
    const gesso_status status = read_settings(x, &hub, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST,
                   json_pack("{sb}", "hasToken", status == GESSO_OK && *hub.token));
}

void route_save_token(exchange *x) {
    const char *token = required_word(x, "token");
    gesso_error err;
    if (token) answer_outcome(x, hub_save_token(token, &err), &err, MHD_HTTP_BAD_REQUEST, json_object());
}

/* ---- Publishing ---- */

/* The part of a path below a root, which may have links in it; or NULL. */
static const char *part_below(const char *path, const char *root) {
    char resolved[PATH_MAX];
    return realpath(root, resolved) && path_is_below(path, resolved) ? path + strlen(resolved) + 1 : NULL;
}

/* Jobs stage their work in folders that start with a dot. */
static bool is_in_home(const char *folder, const char *leaf) {
    char root[PATH_MAX];
    const char *part = home_path(root, leaf, NULL) == GESSO_OK ? part_below(folder, root) : NULL;
    return part && *part != '.';
}

/* A client must not be able to publish just any folder of this machine. */
static gesso_status may_publish(store *records, const char *cache, const char *folder, bool *may, gesso_error *err) {
    const char *part = part_below(folder, cache);
    *may = (part && fnmatch("*--*/snapshots/*", part, FNM_PATHNAME | FNM_PERIOD) == 0) ||
           is_in_home(folder, "adapters") || is_in_home(folder, "datasets");
    return *may ? GESSO_OK : records_have_output(records, folder, may, err);
}

static gesso_status find_job_output(store *records, const char *id, const char *kind, char folder[PATH_MAX],
                                    gesso_error *err) {
    json_t *job = NULL;
    TRY(records_get(records, id, &job, err));
    const char *output = json_text_or_null(job, "output_path");
    const bool usable =
        output && string_is(json_member(job, "status"), "done") && string_is(json_member(job, "kind"), kind);
    if (usable) snprintf(folder, PATH_MAX, "%s", output);
    json_decref(job);
    return usable ? GESSO_OK : error_set(err, GESSO_INVALID, "%s is not a %s job that is done", id, kind);
}

static gesso_status find_source(exchange *x, const char *cache, const char *kind, char folder[PATH_MAX],
                                gesso_error *err) {
    const char *path = field_word(&x->refusal, x->body, "source_path"),
               *id = field_word(&x->refusal, x->body, "job_id");
    if (x->refusal.status) return error_set(err, GESSO_INVALID, "%s", x->refusal.cause.message);
    store *records = NULL;
    TRY(jobs_store(x->server->jobs, &records, err));
    if (!path || !*path)
        return id ? find_job_output(records, id, kind, folder, err)
                  : error_set(err, GESSO_INVALID, "job_id or source_path is required");
    bool may = false;
    if (realpath(path, folder) && path_is_folder(folder)) TRY(may_publish(records, cache, folder, &may, err));
    if (may) return GESSO_OK;
    refuse(&x->refusal, MHD_HTTP_FORBIDDEN,
           "source_path must be a job's output, a snapshot in the cache, or a folder in gesso's adapters or datasets");
    return error_set(err, GESSO_INVALID, "%s", x->refusal.cause.message);
}

void route_push(exchange *x) {
    char kind[32], folder[PATH_MAX];
    route_job_kind(x, kind);
    hub_upload_request request = {.folder = folder, .is_dataset = strcmp(kind, job_dataset.name) == 0};
    request.is_private = field_flag(&x->refusal, x->body, "private", false);
    if (!(request.repo = required_word(x, "repo_id"))) return;
    hub_settings hub;
    hub_uploaded result = {0};
    gesso_error err;
    gesso_status status = read_settings(x, &hub, &err);
    if (status == GESSO_OK) status = find_source(x, hub.cache, kind, folder, &err);
    if (status == GESSO_OK) status = hub_upload(&hub, &request, &result, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, json_pack("{so}", "url", text_json(result.url)));
}
