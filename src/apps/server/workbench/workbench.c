#include "apps/server/workbench/workbench.h"

#include "base/data_url.h"

#include <string.h>

#include "apps/server/routes.h"

void refuse_outcome(exchange *x, const gesso_error *err, unsigned if_missing) {
    if (err->kind == GESSO_FAULT || err->kind == GESSO_DEVICE) {
        refuse_error(&x->refusal, err);
        return;
    }
    const unsigned code = err->kind == GESSO_BUSY || err->kind == GESSO_CONFLICT ? MHD_HTTP_CONFLICT
                          : err->kind == GESSO_NOT_FOUND                         ? if_missing
                                                                                 : MHD_HTTP_BAD_REQUEST;
    refuse(&x->refusal, code, "%s", err->message);
}

void answer_outcome(exchange *x, gesso_status status, const gesso_error *err, unsigned if_missing, json_t *members) {
    if (status != GESSO_OK) refuse_outcome(x, err, if_missing);
    answer_ok(x, members);
}

const char *required_word(exchange *x, const char *name) {
    const char *word = field_word(&x->refusal, x->body, name);
    if (!word || !*word) refuse_field(&x->refusal, name, "is required");
    return x->refusal.status ? NULL : word;
}

void route_job_kind(const exchange *x, char kind[32]) {
    const char *name = x->route->path + strlen("/api/");
    snprintf(kind, 32, "%.*s", (int)strcspn(name, "/"), name);
}

const char *required_upload(exchange *x, buffer *file) {
    const json_t *base64 = required(&x->refusal, "base64", field_string(&x->refusal, x->body, "base64"));
    const char *name = required_word(x, "name");
    gesso_error err;
    if (!x->refusal.status &&
        base64_append_decoded(file, json_string_value(base64), json_string_length(base64), &err) != GESSO_OK)
        refuse_error(&x->refusal, &err);
    return x->refusal.status ? NULL : name;
}
