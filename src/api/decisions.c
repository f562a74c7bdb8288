/* The public function on decisions. */
#include <string.h>

#include "api/decide/decision.h"
#include "api/options.h"

gesso_status gesso_decide(gesso_model *model, const gesso_decide_options *options, char **reply, gesso_error *err) {
    *reply = NULL;
    gesso_decide_options o = {0};
    TRY(options_adopt(&o, sizeof o, options, "decision options", err));
    json_t *body = NULL;
    TRY(json_parse(o.request, o.request ? strlen(o.request) : 0, "request", &body, err));
    const char *name = o.model_name ? o.model_name : engine_info(model->engine)->family;
    buffer text = {0};
    const gesso_status status = decide(model, name, body, (watcher){0}, &text, err);
    if (status != GESSO_OK) buffer_free(&text);
    *reply = text.data;
    json_decref(body);
    return status;
}
