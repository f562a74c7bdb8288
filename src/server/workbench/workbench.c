#include "server/workbench/workbench.h"

#include <string.h>

#include "server/routes.h"

void answer_outcome(exchange *x, gesso_status status, const gesso_error *err, unsigned if_missing, json_t *members) {
    const unsigned code = status == GESSO_BUSY        ? MHD_HTTP_CONFLICT
                          : status == GESSO_NOT_FOUND ? if_missing
                                                      : MHD_HTTP_BAD_REQUEST;
    if (status != GESSO_OK) refuse(&x->refusal, code, "%s", err->message);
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
