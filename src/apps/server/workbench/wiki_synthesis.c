/* /v1/memory/synthesize. The run has a thread of its own, and writes its events into a socket pair, whose other end the
 * connection's thread passes on. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "workbench/wiki/synthesis.h"

typedef struct {
    server *server;
    int client, reading, writing;
    synthesis *run; /* NULL if it could not be opened */
    gesso_error err;
    pthread_t thread;
    bool started;
    atomic_bool abandoned;
    buffer out;
} synthesis_stream;

/* ---- The run's thread ---- */

static void send_text(const synthesis_stream *s, const char *text, size_t length) {
    for (ssize_t sent; length && (sent = send(s->writing, text, length, MSG_NOSIGNAL)) > 0; length -= (size_t)sent)
        text += sent;
}

static void emit(void *context, json_t *event) {
    buffer frame = {0};
    append_event(&frame, NULL, json_incref(redact_errors(event)));
    if (!frame.failed) send_text(context, frame.data, frame.length);
    buffer_free(&frame);
}

static bool should_stop(void *context) {
    const synthesis_stream *s = context;
    return s->abandoned || s->server->phase == SERVER_DRAINING;
}

typedef struct {
    const char *prompt;
    size_t max_tokens;
} question;

static gesso_status put_question(void *context, const served_model *served, gesso_progress progress, buffer *reply,
                                 gesso_error *err) {
    const question *q = context;
    if (!served->model) return error_set(err, GESSO_INVALID, "synthesis asks the served model, and none is loaded");
    return synthesis_ask(served->model, served->template_arguments, q->prompt, q->max_tokens, progress, reply, err);
}

static gesso_status ask(void *context, const char *prompt, size_t max_tokens, buffer *reply, gesso_error *err) {
    const synthesis_stream *s = context;
    return ask_served(s->server, put_question, &(question){prompt, max_tokens}, &s->abandoned, reply, err);
}

static bool is_wanted(void *context) { return !should_stop(context); }

/* It closes the run before the last frame, after which a client may start another. */
static gesso_status run_and_close(void *context, gesso_error *err) {
    synthesis_stream *s = context;
    const gesso_status status = synthesis_run(s->run, err);
    synthesis_close(s->run);
    s->run = NULL;
    return status;
}

static void *work(void *context) {
    static const char done[] = "data: [DONE]\n\n";
    synthesis_stream *s = context;
    const account_terms terms = {.is_wanted = is_wanted, .context = s};
    const bool succeeded =
        s->run && account_run(s->server->memory, terms, "the synthesis", run_and_close, s, &s->err) == GESSO_OK;
    if (!succeeded) redact_paths(s->err.message);
    json_t *failure = succeeded ? NULL : json_pack("{ss so}", "type", "error", "message", text_json(s->err.message));
    if (succeeded) send_text(s, done, strlen(done));
    if (failure) emit(s, failure);
    json_decref(failure);
    shutdown(s->writing, SHUT_WR);
    return NULL;
}

/* ---- The connection's thread ---- */

/* A frame is sent in one piece, so a comment in a silence cannot fall inside one. */
static bool refill(void *context) {
    synthesis_stream *s = context;
    struct pollfd watched[] = {{.fd = s->reading, .events = POLLIN}, {.fd = s->client, .events = POLLRDHUP}};
    const int ready = poll(watched, COUNT(watched), heartbeat_ms(s->server));
    if (ready < 0 || watched[1].revents) return false;
    char chunk[4096] = ": working\n\n";
    const ssize_t length = ready ? read(s->reading, chunk, sizeof chunk) : (ssize_t)strlen(chunk);
    if (length > 0) buffer_append(&s->out, chunk, (size_t)length);
    return true;
}

static void free_stream(void *context) {
    synthesis_stream *s = context;
    s->abandoned = true;
    close(s->reading);
    if (s->started) pthread_join(s->thread, NULL);
    synthesis_close(s->run);
    close(s->writing);
    buffer_free(&s->out);
    free(s);
}

void route_synthesize(exchange *x) {
    const char *dry = exchange_query(x, "dry");
    const bool is_dry = dry && (!strcmp(dry, "1") || !strcmp(dry, "true"));
    if (dry && !is_dry && strcmp(dry, "0") != 0 && strcmp(dry, "false") != 0) {
        refuse_field(&x->refusal, "dry", "must be 1 or 0");
        return;
    }
    int ends[2];
    synthesis_stream *s = calloc(1, sizeof *s);
    if (!s || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        free(s);
        refuse_no_memory(&x->refusal);
        return;
    }
    *s = (synthesis_stream){x->server, x->socket, .reading = ends[0], .writing = ends[1]};
    const synthesis_options options = {.dry = is_dry,
                                       .limit = SYNTHESIS_DEFAULT_LIMIT,
                                       .ask = ask,
                                       .emit = emit,
                                       .should_stop = should_stop,
                                       .context = s};
    if (synthesis_open(&options, &s->run, &s->err) == GESSO_BUSY)
        refuse(&x->refusal, MHD_HTTP_CONFLICT, "%s", s->err.message);
    else
        s->started = pthread_create(&s->thread, NULL, work, s) == 0;
    if (s->started) {
        answer_events(x, (event_stream){refill, free_stream, s, .out = &s->out});
    } else {
        refuse_no_memory(&x->refusal); /* unless it is refused already */
        free_stream(s);
    }
}
