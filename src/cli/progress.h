/* The progress of downloads and uploads, on standard error. */
#pragma once

#include "hub/download.h"
#include "hub/upload.h"

/* A bar in a terminal, and elsewhere a line when it starts. */
gesso_status download_with_progress(const hub_settings *hub, const hub_request *request, hub_snapshot *out,
                                    gesso_error *err);
/* Names each large file as it is sent. */
gesso_status upload_with_progress(const hub_settings *hub, const hub_upload_request *request, hub_uploaded *out,
                                  gesso_error *err);
