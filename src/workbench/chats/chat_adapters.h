/* A chat's adapter. Mounts end with their process, so a chat's settings keep each adapter's folder beside its id, as
 * `adapter_paths`: {id: folder}. */
#pragma once

#include "base/json.h"

/* Mounts what `adapter`, a request's, names and the model lacks. Then it writes the folders of all that the request
 * will use into the settings. *used is their ids, joined by "+", or NULL for none. The caller owns it. */
gesso_status chat_adapters_prepare(gesso_model *model, const char *adapter, json_t *settings, json_t **used,
                                   gesso_error *err);
