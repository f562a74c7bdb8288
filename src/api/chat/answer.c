#include "api/chat/answer.h"

#include "api/chat/request.h"

static gesso_status render(const gesso_model *model, json_t *messages, const json_t *variables, prompt *out,
                           gesso_error *err) {
    json_t *chat = variables ? json_deep_copy(variables) : json_object();
    const bool whole =
        json_object_update_new(chat, json_pack("{sO sb}", "messages", messages, "enable_thinking", false)) == 0;
    const gesso_status status = whole ? prompt_from_chat(model, chat, out, err) : error_no_memory(err);
    json_decref(chat);
    return status;
}

static gesso_status gather(gesso_request *request, watcher watch, buffer *reply, gesso_error *err) {
    for (;;) {
        TRY(watcher_report(watch, 0, 1, err));
        const gesso_event *event = request_next(request, WATCH_INTERVAL_MS);
        if (event && event->kind == GESSO_EVENT_TEXT) buffer_append(reply, event->text, event->text_length);
        if (!event || event->kind != GESSO_EVENT_END) continue;
        const gesso_end *end = event->end;
        if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
        if (end->finish != GESSO_FINISH_STOP) buffer_truncate(reply, 0);
        return reply->failed ? error_no_memory(err) : GESSO_OK;
    }
}

gesso_status chat_answer(gesso_model *model, json_t *messages, const json_t *variables,
                         const gesso_request_options *options, watcher watch, buffer *reply, gesso_error *err) {
    prompt p = {0};
    gesso_request *request = NULL;
    gesso_status status = render(model, messages, variables, &p, err);
    if (status == GESSO_OK) status = request_submit(model, &p, options, &request, err);
    prompt_free(&p);
    if (status == GESSO_OK) status = gather(request, watch, reply, err);
    request_free(request);
    return status;
}
