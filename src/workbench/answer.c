#include "workbench/answer.h"

#include "runtime/engine/bulk.h"

static gesso_status render(const gesso_model *model, json_t *messages, const json_t *variables, gesso_prompt **out,
                           gesso_error *err) {
    json_t *chat = variables ? json_deep_copy(variables) : json_object();
    const bool whole =
        json_object_update_new(chat, json_pack("{sO sb}", "messages", messages, "enable_thinking", false)) == 0;
    const gesso_status status =
        whole ? gesso_prompt_new(model, &GESSO_PROMPT_OPTIONS(.chat_value = chat), out, err) : error_no_memory(err);
    json_decref(chat);
    return status;
}

static gesso_status gather(gesso_request *request, gesso_progress progress, buffer *reply, gesso_error *err) {
    for (;;) {
        TRY(progress_report(progress, 0, 1, err));
        const gesso_event *event = gesso_request_next(request, PROGRESS_INTERVAL_MS);
        if (event && event->kind == GESSO_EVENT_TEXT) buffer_append(reply, event->text, event->text_length);
        if (!event || event->kind != GESSO_EVENT_END) continue;
        const gesso_end *end = event->end;
        if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
        if (end->finish != GESSO_FINISH_STOP) buffer_truncate(reply, 0);
        return reply->failed ? error_no_memory(err) : GESSO_OK;
    }
}

gesso_status chat_answer(gesso_model *model, json_t *messages, const json_t *variables, gesso_request_options options,
                         gesso_progress progress, buffer *reply, gesso_error *err) {
    gesso_prompt *p = NULL;
    gesso_request *request = NULL;
    gesso_status status = render(model, messages, variables, &p, err);
    options.prepared = p;
    if (status == GESSO_OK) status = gesso_submit(model, &options, &request, err);
    gesso_prompt_free(p);
    if (status == GESSO_OK) status = gather(request, progress, reply, err);
    gesso_request_free(request);
    return status;
}
