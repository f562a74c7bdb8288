/* Lets a job ask the served model. The slot is held for one reply at a time, so a long job does not keep the server
 * from switching models. Runs on the job's thread. */
#include "base/clock.h"
#include "chat/request.h"
#include "sample/random.h"
#include "server/workbench/workbench.h"

enum { CANCEL_POLL_MS = 50, DEFAULT_MAX_TOKENS = 2048 };

static gesso_status render(const served_model *served, json_t *messages, prompt *out, gesso_error *err) {
    json_t *chat = served->template_arguments ? json_deep_copy(served->template_arguments) : json_object();
    const bool whole =
        json_object_update_new(chat, json_pack("{sO sb}", "messages", messages, "enable_thinking", false)) == 0;
    const gesso_status status = whole ? prompt_from_chat(served->model, chat, out, err) : error_no_memory(err);
    json_decref(chat);
    return status;
}

/* A reply that was cut short is no example to learn from, and so is given as empty. */
static gesso_status gather(gesso_request *request, const atomic_bool *cancelled, buffer *reply, gesso_error *err) {
    while (!*cancelled) {
        const gesso_event *event = request_next(request, CANCEL_POLL_MS);
        if (event && event->kind == GESSO_EVENT_TEXT) buffer_append(reply, event->text, event->text_length);
        if (!event || event->kind != GESSO_EVENT_END) continue;
        const gesso_end *end = event->end;
        if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
        if (end->finish != GESSO_FINISH_STOP) buffer_truncate(reply, 0);
        return reply->failed ? error_no_memory(err) : GESSO_OK;
    }
    return error_set(err, GESSO_IO, "cancelled");
}

static gesso_status ask_served(const served_model *served, json_t *messages, const atomic_bool *cancelled,
                               buffer *reply, gesso_error *err) {
    if (!served->model) return error_set(err, GESSO_INVALID, "this job asks the served model, and none is loaded");
    gesso_request_options options = served->defaults;
    if (!served->fixed_seed) options.seed = random_fresh_seed();
    if (!options.max_tokens) options.max_tokens = DEFAULT_MAX_TOKENS;
    prompt p = {0};
    gesso_request *request = NULL;
    gesso_status status = render(served, messages, &p, err);
    if (status == GESSO_OK) status = request_submit(served->model, &p, &options, &request, err);
    prompt_free(&p);
    if (status == GESSO_OK) status = gather(request, cancelled, reply, err);
    request_free(request);
    return status;
}

static gesso_status ask(void *context, json_t *messages, const atomic_bool *cancelled, buffer *reply,
                        gesso_error *err) {
    server *s = context;
    for (; !*cancelled && slot_hold(&s->slot); clock_sleep_ms(CANCEL_POLL_MS)) {
        const gesso_status status = ask_served(&s->served, messages, cancelled, reply, err);
        slot_release(&s->slot);
        if (status != GESSO_BUSY) return status; /* a full queue is waited out */
    }
    return error_set(err, GESSO_IO, "cancelled");
}

job_model served_job_model(server *s) { return (job_model){ask, s}; }
