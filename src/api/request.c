/* The public functions on requests. */
#include "api/chat/request.h"

#include <string.h>

#include "api/options.h"

void gesso_request_defaults(const gesso_model *model, gesso_request_options *options, size_t size) {
    const gesso_request_options defaults = engine_request_defaults(model->engine);
    options_give(&defaults, sizeof defaults, options, size);
}

static gesso_status make_prompt(const gesso_model *model, const gesso_request_options *o, prompt *p, gesso_error *err) {
    if ((o->chat != NULL) + (o->prompt != NULL) + (o->prompt_ids != NULL) != 1)
        return error_set(err, GESSO_INVALID, "a request needs exactly one of chat, prompt and prompt_ids");
    if (o->prompt_ids) return prompt_from_ids(o->prompt_ids, o->prompt_id_count, p, err);
    if (o->prompt) return prompt_from_text(model, o->prompt, strlen(o->prompt), p, err);
    json_t *chat = NULL;
    TRY(json_parse(o->chat, strlen(o->chat), "chat", &chat, err));
    const gesso_status status = prompt_from_chat(model, chat, p, err);
    json_decref(chat);
    return status;
}

gesso_status gesso_submit(gesso_model *model, const gesso_request_options *options, gesso_request **out,
                          gesso_error *err) {
    *out = NULL;
    gesso_request_options whole = engine_request_defaults(model->engine);
    TRY(options_adopt(&whole, sizeof whole, options, "request options", err));
    prompt p = {0};
    gesso_status status = make_prompt(model, &whole, &p, err);
    if (status == GESSO_OK) status = request_submit(model, &p, &whole, out, err);
    prompt_free(&p);
    return status;
}

const gesso_event *gesso_request_next(gesso_request *request, int timeout_ms) {
    return request_next(request, timeout_ms);
}

int gesso_request_descriptor(gesso_request *request) { return request_descriptor(request); }

void gesso_request_cancel(gesso_request *request) { request_cancel(request); }

void gesso_request_free(gesso_request *request) { request_free(request); }
