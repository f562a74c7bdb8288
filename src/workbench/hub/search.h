/* Searching the Hub for models in safetensors. */
#pragma once

#include "base/json.h"
#include "workbench/hub/settings.h"

/* *out is [{id, downloads, likes, size_estimate}], the most downloaded first. It takes ten seconds at most. */
gesso_status hub_search(const hub_settings *settings, const char *words, json_t **out, gesso_error *err);
