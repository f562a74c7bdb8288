/* The public functions that submit requests. api/chat/request.c has those that read and end them. */
#include "api/chat/request.h"

#include "api/options.h"

void gesso_request_defaults(const gesso_model *model, gesso_request_options *options, size_t size) {
    const gesso_request_options defaults = engine_request_defaults(model->engine);
    options_give(&defaults, sizeof defaults, options, size);
}

gesso_status gesso_client_open(gesso_model *model, gesso_client **out, gesso_error *err) {
    *out = NULL;
    return engine_join(model->engine, out, err);
}

void gesso_client_close(gesso_model *model, gesso_client *client) { engine_leave(model->engine, client); }

gesso_status gesso_submit_many(gesso_model *model, const gesso_request_options *options, size_t count,
                               gesso_request **out, gesso_error *err) {
    for (size_t i = 0; i < count; i++) out[i] = NULL;
    gesso_request_options o = engine_request_defaults(model->engine);
    TRY(options_adopt(&o, sizeof o, options, "request options", err));
    if ((o.chat != NULL) + (o.prompt != NULL) + (o.prompt_ids != NULL) + (o.prepared != NULL) != 1)
        return error_set(err, GESSO_INVALID, "a request needs exactly one of chat, prompt, prompt_ids and prepared");

    gesso_prompt *own_prompt = NULL;
    gesso_client *own_client = NULL;
    const gesso_prompt_options wanted =
        GESSO_PROMPT_OPTIONS(.chat = o.chat, .text = o.prompt, .ids = o.prompt_ids, .id_count = o.prompt_id_count);
    if (!o.prepared) TRY(gesso_prompt_new(model, &wanted, &own_prompt, err));
    gesso_status status = o.client ? GESSO_OK : gesso_client_open(model, &own_client, err);
    if (own_client) o.client = own_client;
    for (size_t i = 0; i < count && status == GESSO_OK; i++, o.seed++)
        status = request_submit(model, own_prompt ? own_prompt : o.prepared, &o, out[0], &out[i], err);
    for (size_t i = 0; i < count && status != GESSO_OK; i++) {
        gesso_request_free(out[i]);
        out[i] = NULL;
    }
    gesso_client_close(model, own_client);
    gesso_prompt_free(own_prompt);
    return status;
}

gesso_status gesso_submit(gesso_model *model, const gesso_request_options *options, gesso_request **out,
                          gesso_error *err) {
    return gesso_submit_many(model, options, 1, out, err);
}
