#include "workbench/eval/replies.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/engine/bulk.h"

/* Starts as {0}, which is vacant. */
typedef struct {
    gesso_request *request;
    size_t index;
    prompt prompt;
    buffer text, thought;
    json_t *calls;
} seat;

typedef struct {
    gesso_model *model;
    const reply_series *work;
    size_t *failed;
    size_t seat_count;
    seat *seats;
    struct pollfd *watched; /* [seat_count] */
    json_t **replies;       /* [count]: those that have ended and wait for their turn */
    size_t started, ended, taken;
} round_of_replies;

bool append_tool_call(json_t *calls, const char *name, const char *arguments, size_t length) {
    json_t *parsed = NULL;
    if (json_parse(arguments, length, name, &parsed, NULL) != GESSO_OK) parsed = json_stringn(arguments, length);
    return json_array_append_new(calls, json_pack("{ss so}", "name", name, "arguments", parsed)) == 0;
}

static void vacate(seat *s) {
    gesso_request_free(s->request);
    prompt_free(&s->prompt);
    buffer_free(&s->text);
    buffer_free(&s->thought);
    json_decref(s->calls);
    *s = (seat){0};
}

static gesso_status blame(const round_of_replies *r, size_t index, gesso_status status) {
    if (status != GESSO_OK) *r->failed = index;
    return status;
}

static gesso_status start_next(round_of_replies *r, seat *s, gesso_error *err) {
    gesso_request_options options = r->work->request;
    options.seed += s->index = r->started++;
    if (!(s->calls = json_array())) return error_no_memory(err);
    TRY(blame(r, s->index, r->work->ask(r->work->context, s->index, &s->prompt, err)));
    options.prepared = &s->prompt;
    TRY(blame(r, s->index, gesso_submit(r->model, &options, &s->request, err)));
    return gesso_request_descriptor(s->request) < 0 ? error_set(err, GESSO_IO, "there is no file descriptor to spare")
                                                    : GESSO_OK;
}

static gesso_status end_reply(round_of_replies *r, seat *s, const gesso_end *end, gesso_error *err) {
    if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
    if (end->finish == GESSO_FINISH_CANCELLED) return error_set(err, GESSO_BUSY, "the model was closed");
    if (s->text.failed || s->thought.failed) return error_no_memory(err);
    json_t *reply = r->replies[s->index] = json_pack(
        "{ss% ss% ss% sO ss sI}", "prompt", buffer_text(&s->prompt.text), s->prompt.text.length, "reasoning",
        buffer_text(&s->thought), s->thought.length, "reply", buffer_text(&s->text), s->text.length, "tool_calls",
        s->calls, "finish_reason", gesso_finish_name(end->finish), "tokens", (json_int_t)end->generated_tokens);
    r->ended++;
    vacate(s);
    return reply ? GESSO_OK : error_no_memory(err);
}

static gesso_status read_events(round_of_replies *r, seat *s, gesso_error *err) {
    const size_t index = s->index;
    for (const gesso_event *event; (event = gesso_request_next(s->request, 0));) {
        if (event->kind == GESSO_EVENT_END) return blame(r, index, end_reply(r, s, event->end, err));
        if (event->kind == GESSO_EVENT_TEXT) buffer_append(&s->text, event->text, event->text_length);
        if (event->kind == GESSO_EVENT_THOUGHT) buffer_append(&s->thought, event->text, event->text_length);
        if (event->kind == GESSO_EVENT_TOOL_CALL &&
            !append_tool_call(s->calls, event->name, event->text, event->text_length))
            return error_no_memory(err);
    }
    return GESSO_OK;
}

static gesso_status advance(round_of_replies *r, gesso_error *err) {
    for (size_t i = 0; i < r->seat_count; i++) {
        seat *s = &r->seats[i];
        if (!s->request && r->started < r->work->count) TRY(start_next(r, s, err));
        r->watched[i] = (struct pollfd){.fd = s->request ? gesso_request_descriptor(s->request) : -1, .events = POLLIN};
    }
    if (poll(r->watched, r->seat_count, PROGRESS_INTERVAL_MS) < 0 && errno != EINTR) return error_no_memory(err);
    for (size_t i = 0; i < r->seat_count; i++)
        if (r->watched[i].revents) TRY(read_events(r, &r->seats[i], err));

    for (; r->taken < r->started && r->replies[r->taken]; r->taken++) {
        TRY(blame(r, r->taken, r->work->take(r->work->context, r->taken, r->replies[r->taken], err)));
        json_decref(r->replies[r->taken]);
    }
    return progress_report(r->work->watch, r->ended, r->work->count, err);
}

gesso_status replies_run(gesso_model *model, const reply_series *work, size_t *failed, gesso_error *err) {
    if (!work->count) return GESSO_OK;
    const size_t seats = size_min(gesso_model_describe(model)->max_requests, work->count);
    round_of_replies r = {.model = model,
                          .work = work,
                          .failed = failed,
                          .seat_count = seats,
                          .seats = calloc(seats, sizeof *r.seats),
                          .watched = calloc(seats, sizeof *r.watched),
                          .replies = (json_t **)calloc(work->count, sizeof *r.replies)};
    gesso_status status = r.seats && r.watched && r.replies ? GESSO_OK : error_no_memory(err);
    while (status == GESSO_OK && r.taken < work->count) status = advance(&r, err);

    for (size_t i = 0; r.seats && i < seats; i++) vacate(&r.seats[i]);
    for (size_t i = r.taken; i < r.started; i++) json_decref(r.replies[i]);
    free(r.seats);
    free(r.watched);
    free((void *)r.replies);
    return status;
}
