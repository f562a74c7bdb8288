/* Fetches enough of a model to size it without downloading it: its configs, and sparse safetensors files that have only
 * their headers. The real loader can describe it, so no second reader of headers is needed. */
#pragma once

#include "workbench/hub/settings.h"

/* Fills an empty folder, from the revision "main". */
gesso_status hub_fetch_headers(const hub_settings *settings, const char *repo, const char *folder, gesso_error *err);
