/* The routes of jobs. A stream reads its events from the store, so it can follow another server's job too. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/redact.h"
#include "apps/server/workbench/workbench.h"
#include "base/clock.h"
#include "base/size.h"
#include "workbench/jobs/dataset/template.h"
#include "workbench/jobs/records.h"

enum { DEFAULT_LIMIT = 50, LIMIT_MAX = 500, POLL_MS = 100, HEARTBEAT_MS = 10000 };

void route_submit(exchange *x) {
    char kind[32];
    route_job_kind(x, kind);
    json_t *reply = NULL;
    gesso_error err;
    const gesso_status status = jobs_submit(x->server->jobs, job_kind_named(kind), x->body, &reply, &err);
    answer_outcome(x, status, &err, MHD_HTTP_BAD_REQUEST, reply);
}

void route_dataset_templates(exchange *x) { answer_ok(x, json_pack("{so}", "templates", dataset_templates_json())); }

/* Brings a record up to date with what the store could not take. */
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
    buffer out; /* ready to send, from `sent` on */
    size_t sent;
} job_stream;

/* Takes the reference. */
static void send_event(job_stream *s, json_t *event) {
    s->ended |= has_type(event, "done") || has_type(event, "failed");
    buffer_append_string(&s->out, "data: ");
    append_json(&s->out, redact_errors(event));
    buffer_append_string(&s->out, "\n\n");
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
        s->last_number = json_integer_value(json_member(row, "number"));
        send_event(s, json_incref(json_member(row, "event_json")));
    }
    if (failed && !json_array_size(rows))
        send_event(s, json_pack("{ss sI so}", "type", "failed", "ts", (json_int_t)clock_epoch_ms(), "error",
                                text_json(why.message)));
    if (s->ended) buffer_append_string(&s->out, "event: end\ndata: {}\n\n");
    json_decref(rows);
}

/* Waits until there is something to send, if only a comment that keeps the connection from seeming idle. */
static void refill(job_stream *s) {
    const size_t idle_ms = s->server->options.idle_timeout_s * 1000;
    const double deadline_ms = clock_ms() + (double)(idle_ms ? size_min(HEARTBEAT_MS, idle_ms / 3) : HEARTBEAT_MS);
    buffer_truncate(&s->out, s->sent = 0);
    for (take_events(s); !s->out.length && !s->out.failed && !s->broken; take_events(s)) {
        if (clock_ms() >= deadline_ms) {
            records_sweep(s->records, NULL); /* its server may have died */
            buffer_append_string(&s->out, ": waiting\n\n");
        } else if (poll(&(struct pollfd){.fd = s->socket, .events = POLLRDHUP}, 1, POLL_MS) > 0 || s->server->aborted) {
            s->broken = true;
            return;
        }
    }
}

static ssize_t read_stream(void *context, uint64_t position, char *to, size_t room) {
    (void)position;
    job_stream *s = context;
    if (s->sent == s->out.length && !s->ended) refill(s);
    if (s->broken || s->out.failed) return MHD_CONTENT_READER_END_WITH_ERROR;
    const size_t length = size_min(room, s->out.length - s->sent);
    if (!length) return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(to, s->out.data + s->sent, length);
    s->sent += length;
    return (ssize_t)length;
}

static void free_stream(void *context) {
    job_stream *s = context;
    if (s) buffer_free(&s->out);
    free(s);
}

void route_job_stream(exchange *x) {
    store *records = NULL;
    json_decref(find_job(x, &records));
    if (x->refusal.status) return;
    job_stream *s = malloc(sizeof *s);
    if (s) {
        *s = (job_stream){.server = x->server,
                          .records = records,
                          .socket =
                              MHD_get_connection_info(x->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd};
        memcpy(s->id, x->id, JOB_ID_LENGTH);
        buffer_append_string(&s->out, "retry: 1500\n\n");
    }
    answer_events(x, read_stream, free_stream, s);
}
