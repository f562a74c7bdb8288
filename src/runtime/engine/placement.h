/* Chooses the device for a model, and divides its memory among weights, scratch and the KV cache. */
#pragma once

#include "runtime/model/kv_cache.h"
#include "runtime/model/model.h"

enum { LEAST_USEFUL_CONTEXT = 2048 };

typedef struct {
    backend *be; /* the caller closes it */
    backend_limits limits;
    size_t context, chunk_rows, max_requests;
    size_t max_packed; /* packed decoders that may run beside those */
    size_t usable_bytes, weight_bytes;
    size_t scratch_bytes;        /* with every request's soft embedding */
    size_t soft_embedding_bytes; /* of one request: its soft embedding, and as much again for the head's states */
    kv_cache pages;              /* the empty KV cache; its budget holds a sequence of the whole context */
} placement;

gesso_status place_model(const model *m, const gesso_model_options *options, placement *out, gesso_error *err);
/* As place_model, on devices that hold nothing else. */
gesso_status place_model_alone(const model *m, const gesso_model_options *options, placement *out, gesso_error *err);
/* Fails as that would. */
gesso_status placement_check(const model *m, const gesso_model_options *options, gesso_error *err);

/* ---- Its parts, from which runtime/engine/fit.h predicts what it would do ---- */

gesso_status placement_check_options(const gesso_model_options *o, gesso_error *err);
/* The shortest context that a device must hold to be chosen. */
size_t placement_least_context(const model *m, const gesso_model_options *o);
/* The limits and sizes for sequences of up to `context` tokens. The KV cache has no budget yet. */
placement placement_measure(const model *m, const gesso_model_options *o, backend *be, size_t context);
/* Whether the backend's kernels take the model. */
gesso_status placement_check_kernels(const model *m, const placement *p, gesso_error *err);
/* The most bytes of KV cache that one sequence holds. */
size_t placement_sequence_bytes(const placement *p, size_t context);
