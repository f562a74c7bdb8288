/* Which layers quantize their cache, and how. */
#pragma once

#include "runtime/model/model.h"

/* Sets that in each layer of a described model, from the options and any kv_config.json. */
gesso_status kv_quantization_apply(model *m, const gesso_model_options *options, gesso_error *err);
