/* The outline of a model that is not downloaded: its configs, and safetensors files that have their headers and their
 * sizes but are otherwise holes. The real loader can describe it, so no second reader of headers is needed. */
#pragma once

#include "workbench/hub/settings.h"

/* Fills an empty folder. `revision` may be NULL for "main". */
gesso_status hub_fetch_outline(const hub_settings *settings, const char *repo, const char *revision, const char *folder,
                               gesso_error *err);
