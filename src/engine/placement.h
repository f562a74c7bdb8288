/* Chooses the device for a model, and divides its memory among weights, scratch and cache. */
#pragma once

#include "model/cache.h"
#include "model/model.h"

typedef struct {
    backend *be; /* the caller closes it */
    backend_limits limits;
    size_t context, chunk_rows, max_requests;
    size_t max_packed; /* packed decoders that may run beside those */
    size_t usable_bytes, weight_bytes;
    size_t signal_bytes; /* of one request: its signal, and as much again for the head's states */
    cache pages;         /* empty; its budget holds at least one sequence of the whole context */
} placement;

gesso_status place_model(const model *m, const gesso_model_options *options, placement *out, gesso_error *err);
