/* Predicts a model's memory and speed without loading it. The sizes are the backend's own, which loading also uses. */
#pragma once

#include "runtime/model/model.h"

enum { FIT_TYPICAL_CONTEXT = 8192 };

/* One sequence of `context` tokens. */
typedef struct {
    size_t context;
    size_t weight_bytes;    /* as the device holds them */
    size_t kv_bytes;        /* of the tokens that the layers can see */
    size_t transient_bytes; /* scratch for a pass, the rest of the pages, and the program itself */
    size_t total_bytes;
    bool fits;
    double decode_tps; /* 0 if the device's speed is unknown */
} fit_point;

typedef struct {
    char device[DEVICE_NAME_MAX];
    char passed_over[sizeof(gesso_error)]; /* as a backend's */
    char split[512];                       /* what would go where; or why no split fits; or empty */
    size_t host_bytes;                     /* of a split, beside the GPUs' bytes */
    double link_rate;                      /* measured only if experts would be on the host */
    device_facts facts;
    size_t usable_bytes, max_safe_context;
    fit_point asked;   /* at the options' context, or without one at max_safe_context */
    fit_point typical; /* at FIT_TYPICAL_CONTEXT, or max_safe_context if that is less */
} fit_report;

/* Reports on the device that the options would choose. A model that fits none is no error: the report is then of the
 * last that was tried. `cpu_bandwidth` is in bytes a second, or 0. */
gesso_status fit_model(const model *m, const gesso_model_options *options, double cpu_bandwidth, fit_report *out,
                       gesso_error *err);
