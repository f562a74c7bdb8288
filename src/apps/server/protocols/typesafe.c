/* POST /v1/systemone, and the dialect of TypeSafe's API. */
#include "apps/server/protocols/typesafe.h"

#include "apps/server/client_watch.h"
#include "apps/server/routes.h"
#include "base/clock.h"
#include "base/size.h"
#include "base/text.h"

static const char USAGE_ERROR[] = "api_usage_error";

void typesafe_add_headers(const exchange *x, unsigned status, struct MHD_Response *response) {
    char timing[128];
    const double total_ms = clock_ms() - x->started_ms;
    snprintf(timing, sizeof timing, "model;dur=%.1f, server;dur=%.1f, total;dur=%.1f", x->model_ms,
             total_ms - x->model_ms, total_ms);
    MHD_add_response_header(response, "x-typesafe-request-id", x->record.id);
    MHD_add_response_header(response, "server-timing", timing);
    if (status == HTTP_OVERLOADED || status == MHD_HTTP_SERVICE_UNAVAILABLE)
        MHD_add_response_header(response, "retry-after", status == HTTP_OVERLOADED ? "1" : "2");
}

static void answer_detail(exchange *x, unsigned status, json_t *detail) {
    answer_json(x, status, json_pack("{so}", "detail", detail));
}

static void answer_typed(exchange *x, unsigned status, const char *type, json_t *message) {
    answer_detail(x, status, json_pack("{ss so}", "error_type", type, "message", message));
}

void typesafe_answer_refusal(exchange *x) {
    const refusal *r = &x->refusal;
    const bool keyless = !exchange_header(x, "Authorization") && !exchange_header(x, "x-api-key");
    if (r->status == MHD_HTTP_CONTENT_TOO_LARGE) {
        answer_typed(x, r->status, USAGE_ERROR,
                     json_sprintf("request body is larger than %zu bytes", x->server->options.max_body_bytes));
        return;
    }
    json_t *message = text_json(r->cause.message);
    if (r->status == MHD_HTTP_UNAUTHORIZED)
        answer_typed(x, keyless ? MHD_HTTP_FORBIDDEN : r->status, "authentication_error", message);
    else if (r->not_json)
        answer_detail(x, MHD_HTTP_UNPROCESSABLE_CONTENT,
                      json_pack("[{ss s[s] so s{}}]", "type", "json_invalid", "loc", "body", "msg", message, "input"));
    else if (r->status == MHD_HTTP_TOO_MANY_REQUESTS || r->status == HTTP_OVERLOADED)
        answer_typed(x, HTTP_OVERLOADED, "overloaded_error", message);
    else if (r->status >= MHD_HTTP_INTERNAL_SERVER_ERROR)
        answer_typed(x, MHD_HTTP_SERVICE_UNAVAILABLE, "api_error", message);
    else
        answer_detail(x, r->status, message);
}

json_t *typesafe_models(const server *s, const model_survey *survey) {
    char date[16];
    struct tm utc;
    strftime(date, sizeof date, "%Y-%m-%d", gmtime_r(&s->started_at, &utc));
    json_t *models = json_array();
    for (const model_status *m = survey->models; m < survey->models + survey->count; m++)
        if (model_does(&m->profile, TASK_DECIDE))
            json_push(&models, json_pack("{so ss ss}", "name", text_json(m->name), "description", "A served model.",
                                         "release_date", date));
    for (const char *const *alias = gesso_decide_aliases(); json_array_size(models) && *alias; alias++)
        json_push(&models, json_pack("{ss ss ss}", "name", *alias, "description",
                                     "Another name for the first served model.", "release_date", date));
    return models;
}

/* Ollama's client sends an image as bare base64, whose first letters tell its type. */
static void reword_bare_images(refusal *r, json_t *images) {
    static const struct {
        const char *start, *type;
    } kinds[] = {{"iVBORw0KGg", "image/png"}, {"/9j/", "image/jpeg"}, {"UklGR", "image/webp"}};
    for (size_t i = 0; i < json_array_size(images); i++)
        for (size_t k = 0; k < COUNT(kinds); k++) {
            json_t *image = json_array_get(images, i);
            if (!json_is_string(image) || !text_starts_with(json_string_value(image), kinds[k].start)) continue;
            if (json_array_set_new(images, i, json_pack("{ss sO}", "content_type", kinds[k].type, "base64", image)) !=
                0)
                refuse_no_memory(r);
        }
}

void route_decide(exchange *x) {
    const served_model *served = x->served ? x->served : &(const served_model){0};
    if (x->hold.by_name && json_is_string(json_member(x->body, "model")))
        put(&x->refusal, x->body, "model", text_json(served->name)); /* the library knows only this spelling */
    reword_bare_images(&x->refusal, json_member(x->body, "images"));
    if (x->refusal.status) return;
    client_watch client = client_watch_of(x);
    const gesso_decide_options options =
        GESSO_DECIDE_OPTIONS(.request_value = x->body, .model_name = served->name, .require_model = true,
                             .progress = {client_is_waiting, &client});
    gesso_decision *d = NULL;
    gesso_error err;
    gesso_decide_detailed(served->model, &options, &d, &err);
    buffer reply = {0};
    if (!d) {
        client_refuse(&client, &x->refusal, &err);
    } else if (d->fault == GESSO_DECISION_FAULT_FIELDS) {
        buffer_printf(&reply, "{\"detail\":%s}", d->json);
        answer_text(x, MHD_HTTP_UNPROCESSABLE_CONTENT, "application/json", &reply);
    } else if (d->fault) {
        const char *message = d->fault == GESSO_DECISION_FAULT_TYPE ? "Invalid request." : err.message;
        answer_typed(x, MHD_HTTP_BAD_REQUEST, USAGE_ERROR, text_json(message));
    } else if (!served->model) {
        refuse(&x->refusal, MHD_HTTP_SERVICE_UNAVAILABLE, "no model is loaded");
    } else {
        x->model_ms = d->model_ms;
        exchange_count_tokens(x, d->input_tokens, 0, d->output_tokens);
        buffer_append(&reply, d->json, d->json_length);
        answer_text(x, MHD_HTTP_OK, "application/json", &reply);
    }
    gesso_free(d);
}
