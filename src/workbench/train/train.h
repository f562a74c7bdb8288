/* A training run, from a model and a folder of data to a folder with an adapter and its metrics. */
#pragma once

#include "base/json.h"
#include "base/memory_claim.h"

typedef struct {
    gesso_model_options model; /* its path, device, threads, precision, kernels, memory budget and chat template */
    memory_source memory;
    const char *model_name; /* for the adapter's config */
    const char *data;
    const json_t *options; /* as train_options_read takes them */
    const char *folder;
    const char *final_folder; /* if `folder` is going to be renamed; else NULL */
    bool overwrite;           /* an adapter in the folder may be replaced */
    bool resume;              /* go on from the folder's checkpoint; with none, start */

    void *context;
    void (*on_note)(void *context, const char *line);
    void (*on_metric)(void *context, const json_t *metric);
    /* Optional. The first is told of each step that is done. If the second says so, the run saves what it has. */
    void (*on_step)(void *context, size_t done, size_t total);
    bool (*stop)(void *context);
} train_request;

typedef struct {
    size_t steps;          /* with none, no adapter is written */
    size_t planned;        /* more than those if it was stopped */
    double loss, val_loss; /* the last that were reported; NaN if none was */
} train_result;

/* All that can be checked at once: without the model's weights or tokenizer, and without reading large data. */
gesso_status train_check(const train_request *r, gesso_error *err);
gesso_status train_run(const train_request *r, train_result *out, gesso_error *err);
