#include "workbench/jobs/records.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/folder.h"
#include "base/text.h"

/* json_quote keeps the config a string. */
#define SELECT_JOBS                                                                                                    \
    "SELECT id, kind, status, json_quote(config_json) AS config_json, progress, message, output_path, error,"          \
    " started_at, ended_at, staging_path FROM jobs"
#define UNFINISHED "status IN ('queued', 'running')"

static bool has_checkpoint(const job_kind *kind, const char *staging) {
    return kind && kind->checkpoint && staging && path_exists_in(staging, kind->checkpoint);
}

/* ---- Queueing ---- */

/* Moves the failed job's staging folder to the job that resumes it. That happens now, so that the new job keeps the
 * checkpoint even if it never starts. */
static gesso_status take_over(store *s, const job_plan *plan, gesso_error *err) {
    json_t *row = NULL;
    TRY(store_query_row(s,
                        SQL("SELECT staging_path, (SELECT id FROM jobs WHERE id != ?2 AND json_valid(config_json) AND"
                            " json_extract(config_json, '$.resumes') = ?1) AS heir FROM jobs WHERE id = ?1",
                            store_text(plan->resumes), store_text(plan->id)),
                        &row, err));
    const char *old = json_text(row, "staging_path");
    int hold = -1;
    gesso_status status = GESSO_OK;
    if (json_member(row, "heir"))
        status = error_set(err, GESSO_BUSY, "%s has resumed this job already", json_text(row, "heir"));
    else if (!folder_try_lock(old, &hold))
        status = error_set(err, GESSO_BUSY, "another run is writing to %s", old);
    else if (path_exists(old) && rename(old, plan->staging) != 0)
        status = error_from_errno(err, "move", old);
    folder_unlock(&hold);
    json_decref(row);
    return status;
}

typedef struct {
    const job_kind *kind;
    const job_plan *plan;
    int *pin;
} addition;

static gesso_status add(store *s, void *context, gesso_error *err) {
    const addition *a = context;
    const job_plan *plan = a->plan;
    json_t *rival = NULL;
    TRY(store_query_row(s, SQL("SELECT id FROM jobs WHERE output_path = ? AND " UNFINISHED, store_text(plan->output)),
                        &rival, err));
    if (rival)
        error_record(err, GESSO_BUSY, "%s is already making %s", json_text_or_null(rival, "id"), plan->destination);
    json_decref(rival);
    if (rival) return GESSO_BUSY;
    if (*plan->destination == '~')
        return error_set(err, GESSO_INVALID, "%s starts with ~, which only a shell expands", plan->destination);
    if (path_exists(plan->destination)) return error_set(err, GESSO_BUSY, "%s exists already", plan->destination);

    TRY(store_execute(
        s,
        SQL("INSERT INTO jobs (id, kind, status, config_json, progress, output_path, staging_path, started_at)"
            " VALUES (?, ?, 'queued', ?, 0, ?, ?, datetime('now'))",
            store_text(plan->id), store_text(a->kind->name), store_json(plan->config), store_text(plan->output),
            store_text(plan->staging)),
        NULL, err));
    TRY(make_parent_folders(plan->staging, err));
    if (plan->resumes) TRY(take_over(s, plan, err));
    if (!path_exists(plan->staging) && mkdir(plan->staging, 0777) != 0)
        return error_from_errno(err, "make the folder", plan->staging);
    *a->pin = folder_pin(plan->staging);
    return GESSO_OK;
}

gesso_status records_add(store *s, const job_kind *kind, const job_plan *plan, int *pin, gesso_error *err) {
    TRY(records_sweep(s, err));
    return store_transaction(s, add, &(addition){kind, plan, pin}, err);
}

/* ---- Events ---- */

typedef struct {
    const char *id;
    json_t *event;
} report;

/* Releases the event. */
static gesso_status insert_event(store *s, const char *id, json_t *event, gesso_error *err) {
    if (!event) return error_no_memory(err);
    const gesso_status status = store_execute(
        s, SQL("INSERT INTO job_events (job, event_json) VALUES (?, ?)", store_text(id), store_json(event)), NULL, err);
    json_decref(event);
    return status;
}

static gesso_status apply_event(store *s, void *context, gesso_error *err) {
    const report *r = context;
    TRY(insert_event(s, r->id, json_incref(r->event), err));
    const char *type = json_text(r->event, "type"), *message = json_text_or_null(r->event, "message");
    if (strcmp(type, "started") == 0)
        return store_execute(s, SQL("UPDATE jobs SET status = 'running' WHERE id = ?", store_text(r->id)), NULL, err);
    if (strcmp(type, "stage") != 0 && strcmp(type, "metric") != 0) return GESSO_OK;
    return store_execute(
        s,
        SQL("UPDATE jobs SET progress = max(progress, min(?, 1.0)), message = coalesce(?, message) WHERE id = ?",
            store_real(json_figure(r->event, "progress")),
            store_text(message ? message : json_text_or_null(r->event, "stage")), store_text(r->id)),
        NULL, err);
}

gesso_status records_add_event(store *s, const char *id, json_t *event, gesso_error *err) {
    const gesso_status status = store_transaction(s, apply_event, &(report){id, event}, err);
    json_decref(event);
    return status;
}

/* ---- Ending ---- */

/* The rename is inside the transaction, so that no sweep finds the job unfinished and its folder gone. */
static gesso_status publish(store *s, void *context, gesso_error *err) {
    const job_plan *plan = context;
    TRY(store_execute(s,
                      SQL("UPDATE jobs SET status = 'done', progress = 1, ended_at = datetime('now') WHERE id = ?",
                          store_text(plan->id)),
                      NULL, err));
    TRY(insert_event(s, plan->id,
                     json_pack("{ss sI so}", "type", "done", "ts", (json_int_t)clock_epoch_ms(), "output_dir",
                               text_json(plan->output)),
                     err));
    TRY(make_parent_folders(plan->destination, err));
    /* This replaces an empty folder at most. */
    return rename(plan->staging, plan->destination) == 0 ? GESSO_OK : error_from_errno(err, "make", plan->destination);
}

gesso_status records_publish(store *s, const job_plan *plan, gesso_error *err) {
    return store_transaction(s, publish, (void *)plan, err);
}

typedef struct {
    const job_kind *kind;
    const char *id, *staging, *status, *reason;
} failure;

static gesso_status mark_failed(store *s, void *context, gesso_error *err) {
    const failure *f = context;
    store_change change;
    TRY(store_execute(s,
                      SQL("UPDATE jobs SET status = ?, error = ?, output_path = NULL, ended_at = datetime('now')"
                          " WHERE id = ? AND " UNFINISHED,
                          store_text(f->status), store_text(f->reason), store_text(f->id)),
                      &change, err));
    if (!change.rows) return GESSO_OK;
    rmdir(f->staging);
    return insert_event(
        s, f->id,
        json_pack("{ss sI so}", "type", "failed", "ts", (json_int_t)clock_epoch_ms(), "error", text_json(f->reason)),
        err);
}

/* Unless they hold a checkpoint, the files go first, since a full disk may be why the job failed. The pinned folder
 * itself stays until the job is marked, or a sweep in between would take it for a zombie. */
static gesso_status fail(store *s, failure f, gesso_error *err) {
    name_list entries = {0};
    char path[PATH_MAX];
    if (!has_checkpoint(f.kind, f.staging)) folder_list(f.staging, &entries, NULL);
    for (size_t i = 0; i < entries.count; i++)
        if (path_join(path, f.staging, entries.names[i], NULL) == GESSO_OK) folder_remove(path, NULL);
    name_list_free(&entries);
    return store_transaction(s, mark_failed, &f, err);
}

gesso_status records_fail(store *s, const job_kind *kind, const job_plan *plan, const char *reason, gesso_error *err) {
    return fail(s, (failure){kind, plan->id, plan->staging, "failed", reason}, err);
}

static gesso_status sweep_one(store *s, const json_t *row, gesso_error *err) {
    const char *id = json_text_or_null(row, "id"), *staging = json_text_or_null(row, "staging_path");
    const job_kind *kind = job_kind_named(json_text_or_null(row, "kind"));
    int hold = -1;
    /* Other programs may write to the store, so only a folder that bears the job's id is ever removed. */
    if (!id || !*id || !staging || !text_ends_with(staging, id) || !folder_try_lock(staging, &hold)) return GESSO_OK;
    const gesso_status status =
        fail(s, (failure){kind, id, staging, "zombie", "the server that ran this job has died"}, err);
    folder_unlock(&hold);
    return status;
}

gesso_status records_sweep(store *s, gesso_error *err) {
    json_t *rows = NULL;
    gesso_status status =
        store_query(s, SQL_PLAIN("SELECT id, kind, staging_path FROM jobs WHERE " UNFINISHED), &rows, err);
    for (size_t i = 0; status == GESSO_OK && i < json_array_size(rows); i++)
        status = sweep_one(s, json_array_get(rows, i), err);
    json_decref(rows);
    return status;
}

/* ---- Reading ---- */

/* Users are told of the staging folder only while it holds a failed job's checkpoint. */
static gesso_status show_checkpoint(json_t *job, gesso_error *err) {
    const bool kept = json_member(job, "error") &&
                      has_checkpoint(job_kind_named(json_text(job, "kind")), json_text_or_null(job, "staging_path"));
    if (json_object_set(job, "checkpoint_path", kept ? json_member(job, "staging_path") : json_null()) != 0)
        return error_no_memory(err);
    json_object_del(job, "staging_path");
    return GESSO_OK;
}

static gesso_status find(store *s, const char *id, json_t **out, gesso_error *err) {
    TRY(store_query_row(s, SQL(SELECT_JOBS " WHERE id = ?", store_text(id)), out, err));
    return *out ? GESSO_OK : error_set(err, GESSO_NOT_FOUND, "job not found");
}

gesso_status records_get(store *s, const char *id, json_t **out, gesso_error *err) {
    TRY(find(s, id, out, err));
    return json_keep_if_ok(show_checkpoint(*out, err), out);
}

gesso_status records_list(store *s, const char *kind, size_t limit, json_t **out, gesso_error *err) {
    TRY(store_query(s,
                    SQL(SELECT_JOBS " WHERE kind = coalesce(?, kind) ORDER BY number DESC LIMIT ?", store_text(kind),
                        store_integer((int64_t)limit)),
                    out, err));
    for (size_t i = 0; i < json_array_size(*out); i++)
        TRY(json_keep_if_ok(show_checkpoint(json_array_get(*out, i), err), out));
    return GESSO_OK;
}

static gesso_status make_request(const json_t *job, const job_kind *kind, json_t **out, gesso_error *err) {
    if (!kind || !kind->ask_again)
        return error_set(err, GESSO_INVALID, "a %s job cannot be resumed; submit it again", json_text(job, "kind"));
    if (!json_member(job, "error")) return error_set(err, GESSO_BUSY, "the job is %s", json_text(job, "status"));
    const json_t *config = json_member(job, "config_json");
    TRY(json_parse(json_string_value(config), json_string_length(config), "the job's config", out, err));
    json_object_del(*out, "resumes");
    return kind->ask_again(*out, json_text(job, "staging_path")) ? GESSO_OK : error_no_memory(err);
}

gesso_status records_resumption(store *s, const char *id, const job_kind **kind, json_t **request, gesso_error *err) {
    json_t *job = *request = NULL;
    TRY(records_sweep(s, err));
    TRY(find(s, id, &job, err));
    *kind = job_kind_named(json_text(job, "kind"));
    const gesso_status status = make_request(job, *kind, request, err);
    json_decref(job);
    return json_keep_if_ok(status, request);
}

gesso_status records_events(store *s, const char *id, int64_t after, json_t **out, gesso_error *err) {
    return store_query(
        s,
        SQL("SELECT number, event_json FROM job_events WHERE job = ? AND number > ? ORDER BY number LIMIT 256",
            store_text(id), store_integer(after)),
        out, err);
}

gesso_status records_have_output(store *s, const char *folder, bool *found, gesso_error *err) {
    json_t *rows = NULL;
    *found = false;
    TRY(store_query(s, SQL_PLAIN("SELECT output_path FROM jobs WHERE status = 'done'"), &rows, err));
    for (size_t i = 0; !*found && i < json_array_size(rows); i++) {
        char resolved[PATH_MAX];
        const char *output = json_text_or_null(json_array_get(rows, i), "output_path");
        *found = output && realpath(output, resolved) && strcmp(resolved, folder) == 0;
    }
    json_decref(rows);
    return GESSO_OK;
}
