/* The routes of jobs. A stream reads its events from the store, so it can follow another server's job too. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/redact.h"
#include "apps/server/workbench/workbench.h"
#include "base/clock.h"
#include "workbench/jobs/dataset/template.h"
#include "workbench/jobs/records.h"

enum { DEFAULT_LIMIT = 50, LIMIT_MAX = 500, POLL_MS = 100 };

void route_submit(exchange *x) {
    char kind[32];
    route_job_kind(x, kind);
    json_t *reply = NULL;
    gesso_error err;
    const gesso_status status = jobs_submit(x->server->jobs, job_kind_named(kind), x->body, &reply, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, reply);
}

void route_dataset_templates(exchange *x) { answer_ok(x, json_pack("{so}", "templates", dataset_templates_json())); }

/* Marks a job as failed if the runner knows of a failure that it could not write to the store. */
static void amend(exchange *x, json_t *job) {
    gesso_error why;
    if (!jobs_unrecorded_failure(x->server->jobs, json_text(job, "id"), &why)) return;
    put(&x->refusal, job, "status", json_string("failed"));
    put(&x->refusal, job, "error", text_json(why.message));
    put(&x->refusal, job, "output_path", json_null());
}

void route_jobs(exchange *x) {
    const char *given = exchange_query(x, "limit");
    char *end = NULL;
    const long limit = given ? strtol(given, &end, 10) : DEFAULT_LIMIT;
    if (limit < 1 || limit > LIMIT_MAX || (given && *end)) {
        refuse_field(&x->refusal, "limit", "must be a whole number from 1 to %d", LIMIT_MAX);
        return;
    }
    store *records = NULL;
    json_t *jobs = NULL;
    gesso_error err;
    gesso_status status = jobs_store(x->server->jobs, &records, &err);
    if (status == GESSO_OK) status = records_list(records, exchange_query(x, "kind"), (size_t)limit, &jobs, &err);
    for (size_t i = 0; i < json_array_size(jobs); i++) amend(x, json_array_get(jobs, i));
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, json_pack("{so}", "jobs", redact_errors(jobs)));
}

/* NULL if the request is refused. */
static json_t *find_job(exchange *x, store **records) {
    json_t *job = NULL;
    gesso_error err;
    gesso_status status = jobs_store(x->server->jobs, records, &err);
    if (status == GESSO_OK) status = records_get(*records, x->id, &job, &err);
    if (status != GESSO_OK) answer_outcome(x, status, &err, MHD_HTTP_NOT_FOUND, NULL);
    if (job) amend(x, job);
    return redact_errors(job);
}

void route_job(exchange *x) {
    store *records = NULL;
    answer_ok(x, json_pack("{so}", "job", find_job(x, &records)));
}

void route_cancel_job(exchange *x) {
    gesso_error err;
    answer_outcome(x, jobs_cancel(x->server->jobs, x->id, &err), &err, MHD_HTTP_NOT_FOUND, json_object());
}

void route_resume_job(exchange *x) {
    json_t *reply = NULL;
    gesso_error err;
    const gesso_status status = jobs_resume(x->server->jobs, x->id, &reply, &err);
    answer_outcome(x, status, &err, MHD_HTTP_NOT_FOUND, reply);
}

/* ---- Streams ---- */

typedef struct {
    server *server;
    store *records;
    char id[JOB_ID_LENGTH + 1];
    int socket;
    int64_t last_number;
    bool ended, broken;
    buffer out;
} job_stream;

/* Takes the reference. */
static void send_event(job_stream *s, json_t *event) {
    s->ended |= has_type(event, "done") || has_type(event, "failed");
    append_event(&s->out, NULL, redact_errors(event));
}

/* A job's last event is stored together with its end, if the disk has room. */
static void take_events(job_stream *s) {
    json_t *rows = NULL;
    const json_t *row;
    size_t index;
    gesso_error why;
    const bool failed = jobs_unrecorded_failure(s->server->jobs, s->id, &why);
    s->broken = records_events(s->records, s->id, s->last_number, &rows, NULL) != GESSO_OK;
    json_array_foreach (rows, index, row) {
        s->last_number = json_number(row, "number");
        send_event(s, json_incref(json_member(row, "event_json")));
    }
    if (failed && !json_array_size(rows))
        send_event(s, json_pack("{ss sI so}", "type", "failed", "ts", (json_int_t)clock_epoch_ms(), "error",
                                text_json(why.message)));
    if (s->ended) buffer_append_string(&s->out, "event: end\ndata: {}\n\n");
    json_decref(rows);
}

/* Waits until there is something to send, if only a comment that keeps the connection from seeming idle. */
static bool refill(void *context) {
    job_stream *s = context;
    if (s->ended) return true;
    const double deadline_ms = clock_ms() + heartbeat_ms(s->server);
    for (take_events(s); !s->out.length && !s->out.failed && !s->broken; take_events(s)) {
        if (clock_ms() >= deadline_ms) {
            records_sweep(s->records, NULL); /* the job's server may have died */
            buffer_append_string(&s->out, ": waiting\n\n");
        } else if (poll(&(struct pollfd){.fd = s->socket, .events = POLLRDHUP}, 1, POLL_MS) > 0 || s->server->aborted) {
            return false;
        }
    }
    return !s->broken;
}

static void free_stream(void *context) {
    job_stream *s = context;
    buffer_free(&s->out);
    free(s);
}

void route_job_stream(exchange *x) {
    store *records = NULL;
    json_decref(find_job(x, &records));
    job_stream *s = x->refusal.status ? NULL : malloc(sizeof *s);
    if (!s) {
        refuse_no_memory(&x->refusal);
        return;
    }
    *s = (job_stream){.server = x->server, .records = records, .socket = x->socket};
    memcpy(s->id, x->id, JOB_ID_LENGTH);
    buffer_append_string(&s->out, "retry: 1500\n\n");
    answer_events(x, (event_stream){refill, free_stream, s, .out = &s->out});
}
