/* A download's progress on standard error: a bar in a terminal, and elsewhere a line when it starts. */
#pragma once

#include "hub/download.h"

gesso_status download_with_progress(const hub_settings *hub, const hub_request *request, hub_snapshot *out,
                                    gesso_error *err);
