#include "workbench/jobs/runner.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/folder.h"
#include "base/random.h"
#include "base/utf8.h"
#include "workbench/jobs/records.h"

enum { MOST_UNFINISHED = 64 };

typedef struct job {
    job_runner *runner;
    const job_kind *kind;
    job_plan plan;
    holding plan_memory; /* in the account of the request that submitted it */
    int staging_pin, input_pin;
    pthread_t thread;
    atomic_bool cancelled;

    /* Under the runner's lock. */
    struct job *next;
    const char *why_cancelled;
    bool committed; /* its outcome is settled, so it is too late to cancel */
    bool ended;
    gesso_error unrecorded; /* why it failed, while the store cannot be written, as on a full disk */
} job;

struct job_runner {
    char *const *child_command;
    job_model model;
    job_limits limits;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    store *store;
    job *first; /* in order of arrival; ended ones stay until their threads are joined */
    bool stopped, closing;
};

static void release_job(job *j) {
    folder_unlock(&j->staging_pin);
    folder_unlock(&j->input_pin);
    json_decref(j->plan.config);
    json_decref(j->plan.task);
    j->plan.config = j->plan.task = NULL;
    holding_close(&j->plan_memory);
}

/* ---- A job's thread ---- */

static bool has_turn(const job *j) {
    for (const job *earlier = j->runner->first; j->kind->in_child && earlier != j; earlier = earlier->next)
        if (earlier->kind->in_child && !earlier->ended) return false;
    return true;
}

/* A job continues even if an event cannot be stored. If the store is still broken at the end, publishing fails. */
static void record_event(void *context, json_t *event) {
    const job *j = context;
    account *own = account_enter(NULL); /* a job that was denied memory still records its last events */
    records_add_event(j->runner->store, j->plan.id, json_incref(event), NULL);
    account_enter(own);
    json_decref(event);
}

static bool is_wanted(void *context) { return !((const job *)context)->cancelled; }

static gesso_status run_here(void *context, gesso_error *err) {
    const job_run *run = context;
    job *j = run->context;
    /* The plan moves to this account, or the job might wait for memory that only its own end would free. */
    const size_t plan_bytes = j->plan_memory.bytes;
    holding_close(&j->plan_memory);
    return account_charge(plan_bytes) ? j->kind->run(j->plan.task, run, err) : error_no_memory(err);
}

static gesso_status work(job *j, gesso_error *err) {
    job_runner *r = j->runner;
    pthread_mutex_lock(&r->lock);
    while (!j->cancelled && !has_turn(j)) pthread_cond_wait(&r->changed, &r->lock);
    pthread_mutex_unlock(&r->lock);
    if (j->cancelled) return error_set(err, GESSO_IO, "cancelled");

    job_run run = {j->plan.staging, record_event, j, &j->cancelled, r->model, r->limits};
    job_emit(&run, json_pack("{ss sI}", "type", "started", "ts", (json_int_t)clock_epoch_ms()));
    if (j->kind->in_child) return job_run_in_child(r->child_command, j->kind, j->plan.task, &run, err);
    const account_terms terms = {.is_wanted = is_wanted, .context = j};
    return account_run(r->limits.requests, terms, "the job", run_here, &run, err);
}

static void *run_job(void *context) {
    job *j = context;
    job_runner *r = j->runner;
    gesso_error error;
    gesso_status status = work(j, &error);

    pthread_mutex_lock(&r->lock);
    j->committed = true;
    if (j->why_cancelled) status = error_set(&error, GESSO_IO, "%s", j->why_cancelled);
    pthread_mutex_unlock(&r->lock);
    folder_unlock(&j->input_pin); /* before anyone can see that the job has ended */
    if (status == GESSO_OK) status = records_publish(r->store, &j->plan, &error);
    const bool recorded =
        status == GESSO_OK || records_fail(r->store, j->kind, &j->plan, error.message, NULL) == GESSO_OK;
    if (recorded) release_job(j); /* or else it keeps its pin, so that no sweep takes it for a zombie */

    pthread_mutex_lock(&r->lock);
    if (!recorded) j->unrecorded = error;
    j->ended = true;
    pthread_cond_broadcast(&r->changed);
    pthread_mutex_unlock(&r->lock);
    return NULL;
}

/* ---- Under the lock ---- */

/* Frees the jobs that have ended and are recorded so, and counts those that have not ended. Gives the end of the list.
 */
static job **reap(job_runner *r, size_t *unfinished) {
    job **link = &r->first;
    *unfinished = 0;
    for (job *j; (j = *link);) {
        if (j->unrecorded.kind &&
            (records_fail(r->store, j->kind, &j->plan, j->unrecorded.message, NULL) == GESSO_OK || r->closing))
            j->unrecorded.kind = GESSO_OK;
        if (j->ended && !j->unrecorded.kind) {
            *link = j->next;
            pthread_join(j->thread, NULL);
            release_job(j);
            free(j);
        } else {
            link = &j->next;
            *unfinished += !j->ended;
        }
    }
    return link;
}

static gesso_status launch(job_runner *r, job *j, gesso_error *err) {
    size_t unfinished = 0;
    job **end = reap(r, &unfinished);
    if (r->stopped) return error_set(err, GESSO_BUSY, "the server is shutting down");
    if (unfinished == MOST_UNFINISHED)
        return error_set(err, GESSO_BUSY, "%d jobs are unfinished; wait for one to end", MOST_UNFINISHED);
    TRY(records_add(r->store, j->kind, &j->plan, &j->staging_pin, err));
    if (pthread_create(&j->thread, NULL, run_job, j) != 0) {
        records_fail(r->store, j->kind, &j->plan, "cannot start a thread", NULL);
        return error_set(err, GESSO_NO_MEMORY, "cannot start a thread");
    }
    *end = j;
    return GESSO_OK;
}

static job *find_unfinished(const job_runner *r, const char *id) {
    for (job *j = r->first; j; j = j->next)
        if (!j->ended && strcmp(j->plan.id, id) == 0) return j;
    return NULL;
}

static void cancel(job *j, const char *why) {
    if (!j->why_cancelled) j->why_cancelled = why;
    j->cancelled = true;
    pthread_cond_broadcast(&j->runner->changed);
}

/* ---- Callers ---- */

gesso_status jobs_store(job_runner *runner, store **out, gesso_error *err) {
    account *client = account_enter(NULL); /* the store outlives the request */
    pthread_mutex_lock(&runner->lock);
    const gesso_status status = runner->store ? GESSO_OK : store_open(NULL, &runner->store, err);
    *out = runner->store;
    reap(runner, &(size_t){0});
    pthread_mutex_unlock(&runner->lock);
    account_enter(client);
    return status;
}

bool jobs_unrecorded_failure(job_runner *runner, const char *id, gesso_error *why) {
    pthread_mutex_lock(&runner->lock);
    const job *j = runner->first;
    while (j && strcmp(j->plan.id, id) != 0) j = j->next;
    *why = j ? j->unrecorded : (gesso_error){0};
    pthread_mutex_unlock(&runner->lock);
    return why->kind != GESSO_OK;
}

job_runner *jobs_new(char *const *child_command, job_model model, job_limits limits) {
    job_runner *runner = calloc(1, sizeof *runner);
    if (!runner) return NULL;
    runner->child_command = child_command;
    runner->model = model;
    runner->limits = limits;
    pthread_mutex_init(&runner->lock, NULL);
    pthread_cond_init(&runner->changed, NULL);
    /* A store that does not open is reported to whoever asks about jobs, and does not stop the server. */
    store *s = NULL;
    if (store_exists() && jobs_store(runner, &s, NULL) == GESSO_OK) records_sweep(s, NULL);
    return runner;
}

void jobs_stop(job_runner *runner) {
    pthread_mutex_lock(&runner->lock);
    runner->stopped = true;
    for (job *j = runner->first; j; j = j->next) cancel(j, "the server was stopped");
    pthread_mutex_unlock(&runner->lock);
}

void jobs_free(job_runner *runner) {
    if (!runner) return;
    jobs_stop(runner);
    pthread_mutex_lock(&runner->lock);
    runner->closing = true;
    for (size_t unfinished = 0; reap(runner, &unfinished) != &runner->first;)
        pthread_cond_wait(&runner->changed, &runner->lock);
    pthread_mutex_unlock(&runner->lock);
    store_close(runner->store);
    pthread_cond_destroy(&runner->changed);
    pthread_mutex_destroy(&runner->lock);
    free(runner);
}

/* The store keeps paths as text, for servers that may have another working folder. */
static gesso_status make_storable(char path[PATH_MAX], gesso_error *err) {
    char here[PATH_MAX], given[PATH_MAX];
    if (*path != '/') {
        memcpy(given, path, PATH_MAX);
        if (!getcwd(here, sizeof here)) return error_from_errno(err, "find", "the working folder");
        TRY(path_join(path, here, given, err));
    }
    if (utf8_is_valid(path, strlen(path))) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "a job cannot write to %s, whose name is not UTF-8", path);
}

/* A plan may hold all that was pasted into it, and outlives its request. */
static bool count_plan(job *j) {
    const size_t bytes = json_length(j->plan.config) + json_length(j->plan.task);
    j->plan_memory = holding_open();
    return holding_grow(&j->plan_memory, bytes) && account_goes_on();
}

static gesso_status plan(job *j, json_t *request, json_t **reply, gesso_error *err) {
    snprintf(j->plan.id, sizeof j->plan.id, "job_%08" PRIx32 "%08" PRIx32, (uint32_t)random_fresh_seed(),
             (uint32_t)random_fresh_seed());
    TRY(j->kind->plan(request, &j->plan, err));
    if (j->plan.resumes && json_object_set_new(j->plan.config, "resumes", json_string(j->plan.resumes)) != 0)
        return error_no_memory(err);
    TRY(make_storable(j->plan.staging, err));
    TRY(make_storable(j->plan.output, err));
    *reply = json_pack("{ss so}", "job_id", j->plan.id, j->kind->output_member, text_json(j->plan.output));
    return *reply && j->plan.config && j->plan.task && count_plan(j) ? GESSO_OK : error_no_memory(err);
}

static gesso_status queue(job_runner *runner, job *j, gesso_error *err) {
    store *s = NULL;
    TRY(jobs_store(runner, &s, err));
    if (*j->plan.input) j->input_pin = folder_pin(j->plan.input);
    pthread_mutex_lock(&runner->lock);
    const gesso_status status = launch(runner, j, err);
    pthread_mutex_unlock(&runner->lock);
    return status;
}

static gesso_status submit(job_runner *runner, const job_kind *kind, json_t *request, const char *resumes, json_t **out,
                           gesso_error *err) {
    *out = NULL;
    job *j = malloc(sizeof *j);
    if (!j) return error_no_memory(err);
    *j = (job){.runner = runner, .kind = kind, .plan.resumes = resumes, .staging_pin = -1, .input_pin = -1};
    gesso_status status = plan(j, request, out, err);
    account *client = account_enter(NULL); /* no wait for memory may hold the runner's lock */
    if (status == GESSO_OK) status = queue(runner, j, err);
    account_enter(client);
    if (status == GESSO_OK) return GESSO_OK;
    release_job(j);
    free(j);
    return json_keep_if_ok(status, out);
}

gesso_status jobs_submit(job_runner *runner, const job_kind *kind, json_t *request, json_t **out, gesso_error *err) {
    return submit(runner, kind, request, NULL, out, err);
}

gesso_status jobs_resume(job_runner *runner, const char *id, json_t **out, gesso_error *err) {
    store *s = NULL;
    const job_kind *kind = NULL;
    json_t *request = *out = NULL;
    TRY(jobs_store(runner, &s, err));
    TRY(records_resumption(s, id, &kind, &request, err));
    const gesso_status status = submit(runner, kind, request, id, out, err);
    json_decref(request);
    return status;
}

gesso_status jobs_cancel(job_runner *runner, const char *id, gesso_error *err) {
    store *s = NULL;
    TRY(jobs_store(runner, &s, err));
    pthread_mutex_lock(&runner->lock);
    job *j = find_unfinished(runner, id);
    const bool in_time = j && !j->committed;
    if (in_time) cancel(j, "cancelled");
    while (find_unfinished(runner, id)) pthread_cond_wait(&runner->changed, &runner->lock);
    pthread_mutex_unlock(&runner->lock);
    if (in_time) return GESSO_OK;

    json_t *record = NULL;
    TRY(records_sweep(s, err));
    TRY(records_get(s, id, &record, err));
    const bool ended = json_member(record, "ended_at") || jobs_unrecorded_failure(runner, id, &(gesso_error){0});
    json_decref(record);
    return error_set(err, GESSO_BUSY, "%s", ended ? "the job has ended" : "another server is running this job");
}
