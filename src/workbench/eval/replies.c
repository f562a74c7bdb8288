#include "workbench/eval/replies.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "base/size.h"
#include "runtime/engine/bulk.h"

/* One request in progress. A free slot is {0}. */
typedef struct {
    gesso_request *request;
    size_t index;
    prompt prompt;
    buffer text, thought;
    json_t *calls;
} slot;

typedef struct {
    gesso_model *model;
    const reply_series *work;
    size_t *failed;
    size_t slot_count;
    slot *slots;
    struct pollfd *watched; /* [slot_count] */
    json_t **replies;       /* [count]: finished replies, held until all earlier ones have been taken */
    size_t started, ended, taken;
} reply_batch;

bool append_tool_call(json_t *calls, const char *name, const char *arguments, size_t length) {
    json_t *parsed = NULL;
    if (json_parse_if_valid(arguments, length, &parsed, NULL) != GESSO_OK) return false;
    if (!parsed) parsed = json_stringn(arguments, length);
    return json_array_append_new(calls, json_pack("{ss so}", "name", name, "arguments", parsed)) == 0;
}

static void slot_clear(slot *s) {
    gesso_request_free(s->request);
    prompt_free(&s->prompt);
    buffer_free(&s->text);
    buffer_free(&s->thought);
    json_decref(s->calls);
    *s = (slot){0};
}

static gesso_status blame(const reply_batch *r, size_t index, gesso_status status) {
    if (status != GESSO_OK) *r->failed = index;
    return status;
}

static gesso_status start_next(reply_batch *r, slot *s, gesso_error *err) {
    gesso_request_options options = r->work->request;
    options.seed += s->index = r->started++;
    if (!(s->calls = json_array())) return error_no_memory(err);
    TRY(blame(r, s->index, r->work->ask(r->work->context, s->index, &s->prompt, err)));
    options.prepared = &s->prompt;
    TRY(blame(r, s->index, gesso_submit(r->model, &options, &s->request, err)));
    return gesso_request_descriptor(s->request) < 0 ? error_set(err, GESSO_IO, "there is no file descriptor to spare")
                                                    : GESSO_OK;
}

static gesso_status end_reply(reply_batch *r, slot *s, const gesso_end *end, gesso_error *err) {
    if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
    if (end->finish == GESSO_FINISH_CANCELLED) return error_set(err, GESSO_BUSY, "the model was closed");
    if (s->text.failed || s->thought.failed) return error_no_memory(err);
    json_t *reply = r->replies[s->index] = json_pack(
        "{ss% ss% ss% sO ss sI}", "prompt", buffer_text(&s->prompt.text), s->prompt.text.length, "reasoning",
        buffer_text(&s->thought), s->thought.length, "reply", buffer_text(&s->text), s->text.length, "tool_calls",
        s->calls, "finish_reason", gesso_finish_name(end->finish), "tokens", (json_int_t)end->generated_tokens);
    r->ended++;
    slot_clear(s);
    return reply ? GESSO_OK : error_no_memory(err);
}

static gesso_status read_events(reply_batch *r, slot *s, gesso_error *err) {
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

static gesso_status advance(reply_batch *r, gesso_error *err) {
    for (size_t i = 0; i < r->slot_count; i++) {
        slot *s = &r->slots[i];
        if (!s->request && r->started < r->work->count) TRY(start_next(r, s, err));
        r->watched[i] = (struct pollfd){.fd = s->request ? gesso_request_descriptor(s->request) : -1, .events = POLLIN};
    }
    if (poll(r->watched, r->slot_count, PROGRESS_INTERVAL_MS) < 0 && errno != EINTR) return error_no_memory(err);
    for (size_t i = 0; i < r->slot_count; i++)
        if (r->watched[i].revents) TRY(read_events(r, &r->slots[i], err));

    for (; r->taken < r->started && r->replies[r->taken]; r->taken++) {
        TRY(blame(r, r->taken, r->work->take(r->work->context, r->taken, r->replies[r->taken], err)));
        json_decref(r->replies[r->taken]);
    }
    return progress_report(r->work->watch, r->ended, r->work->count, err);
}

gesso_status replies_run(gesso_model *model, const reply_series *work, size_t *failed, gesso_error *err) {
    if (!work->count) return GESSO_OK;
    const size_t slots = size_min(gesso_model_describe(model)->max_requests, work->count);
    reply_batch r = {.model = model,
                     .work = work,
                     .failed = failed,
                     .slot_count = slots,
                     .slots = calloc(slots, sizeof *r.slots),
                     .watched = calloc(slots, sizeof *r.watched),
                     .replies = (json_t **)calloc(work->count, sizeof *r.replies)};
    gesso_status status = r.slots && r.watched && r.replies ? GESSO_OK : error_no_memory(err);
    while (status == GESSO_OK && r.taken < work->count) status = advance(&r, err);

    for (size_t i = 0; r.slots && i < slots; i++) slot_clear(&r.slots[i]);
    for (size_t i = r.taken; i < r.started; i++) json_decref(r.replies[i]);
    free(r.slots);
    free(r.watched);
    free((void *)r.replies);
    return status;
}
