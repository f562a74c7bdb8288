/* Progress on standard error: a bar with the time left, which is drawn only in a terminal. */
#pragma once

#include "workbench/hub/download.h"
#include "workbench/hub/upload.h"

/* Starts as {.what = ..., .unit = ...}. Its clock starts when it is first shown. */
typedef struct {
    const char *what; /* before the bar, or NULL */
    const char *unit; /* such as "rows"; NULL for bytes */
    bool on_screen;
    double start_ms, drawn_ms;
} progress_bar;

/* Cheap enough to call for every item. */
void progress_show(progress_bar *bar, double done, double total);
/* Call it before printing anything else, and at the end. */
/* progress_show as a gesso_progress's report, whose context is the bar. */
bool progress_follow(void *bar, size_t done, size_t total);
void progress_erase(progress_bar *bar);

/* Outside a terminal it prints one line, when the download starts. */
gesso_status download_with_progress(const hub_settings *hub, const hub_request *request, hub_snapshot *out,
                                    gesso_error *err);
/* Names each large file as it is sent. */
gesso_status upload_with_progress(const hub_settings *hub, const hub_upload_request *request, hub_uploaded *out,
                                  gesso_error *err);
