/* The public functions on decisions. */
#include <string.h>

#include "api/decide/decision.h"
#include "api/options.h"

/* Appends the reply, or the bad fields, to `json`, and fills in the other members of `outcome`. */
static gesso_status decide(gesso_model *model, const gesso_decide_options *options, gesso_decision *outcome,
                           buffer *json, gesso_error *err) {
    gesso_decide_options o = {0};
    TRY(options_adopt(&o, sizeof o, options, "decision options", err));
    json_t *given = (json_t *)o.request_value, *body = o.require_model ? json_incref(given) : json_copy(given);
    if (!given) TRY(json_parse(o.request, o.request ? strlen(o.request) : 0, "request", &body, err));
    if (!body) return error_no_memory(err);
    if (!o.require_model && !json_member(body, "model"))
        json_object_set_new(body, "model", json_string(gesso_decide_aliases()[0]));
    const char *name = o.model_name || !model ? o.model_name : engine_info(model->engine)->family;

    decision d = {0};
    gesso_status status = decision_parse(&d, body, model, name, err);
    if (status == GESSO_OK && model) status = decision_run(&d, model, o.progress, err);
    if (status == GESSO_OK && model) decision_append_reply(&d, name, json);
    if (d.bad_fields) append_json(json, json_incref(d.bad_fields));
    *outcome = (gesso_decision){
        .fault = d.fault, .input_tokens = d.input_tokens, .output_tokens = d.output_tokens, .model_ms = d.model_ms};
    decision_free(&d);
    json_decref(body);
    return json->failed ? error_no_memory(err) : status;
}

gesso_status gesso_decide(gesso_model *model, const gesso_decide_options *options, char **reply, gesso_error *err) {
    buffer json = {0};
    const gesso_status status = decide(model, options, &(gesso_decision){0}, &json, err);
    if (status != GESSO_OK) buffer_free(&json);
    *reply = json.data;
    return status;
}

gesso_status gesso_decide_detailed(gesso_model *model, const gesso_decide_options *options, gesso_decision **out,
                                   gesso_error *err) {
    gesso_decision outcome = {0};
    buffer block = {0}; /* the struct and then its JSON, so that one gesso_free releases both */
    buffer_append(&block, &outcome, sizeof outcome);
    const gesso_status status = decide(model, options, &outcome, &block, err);
    if (block.failed || (status != GESSO_OK && !outcome.fault)) buffer_free(&block);
    if (!(*out = (gesso_decision *)block.data)) return status;
    outcome.json = block.data + sizeof outcome;
    outcome.json_length = block.length - sizeof outcome;
    **out = outcome;
    return status;
}
