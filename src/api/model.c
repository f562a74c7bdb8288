/* The public functions on models. */
#include "api/chat/chat_model.h"
#include "api/options.h"

const char *gesso_version(void) { return GESSO_VERSION; }

gesso_status gesso_model_open(const gesso_model_options *options, gesso_model **out, gesso_error *err) {
    *out = NULL;
    gesso_model_options whole = {0};
    TRY(options_adopt(&whole, sizeof whole, options, "model options", err));
    return chat_model_open(&whole, out, err);
}

void gesso_model_close(gesso_model *model) { chat_model_close(model); }

const gesso_model_info *gesso_model_describe(const gesso_model *model) { return engine_info(model->engine); }

size_t gesso_model_peak_bytes(const gesso_model *model) { return engine_peak_bytes(model->engine); }
