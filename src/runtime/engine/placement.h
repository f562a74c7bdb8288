/* Chooses the devices for a model, and divides their memory among weights, scratch and the KV cache. */
#pragma once

#include "runtime/engine/devices.h"
#include "runtime/model/pipeline.h"

enum { LEAST_USEFUL_CONTEXT = 2048 };

/* A default context leaves this much free beside its one sequence, for adapters that are mounted later and for jobs:
 * an eighth of the two together. */
static inline size_t headroom_beside(size_t sequence_bytes) { return sequence_bytes / 7; }

/* What the options' draft model and adapters will take out of the KV cache's budget. */
typedef struct {
    size_t draft, draft_padding; /* on the first device; the second is as split_padding_bytes */
    size_t adapters[LAYERS_MAX]; /* by layer */
} beside_bytes;

static inline size_t stage_sum(const pipeline_stage *s, const size_t by_layer[LAYERS_MAX]) {
    size_t bytes = 0;
    for (size_t layer = s->first_layer; layer < s->end_layer; layer++) bytes += by_layer[layer];
    return bytes;
}

static inline size_t beside_stage(const beside_bytes *b, const pipeline_stage *s) {
    return stage_sum(s, b->adapters) + (s->first_layer ? 0 : b->draft);
}

typedef struct {
    backend *be; /* the first stage's */
    backend_limits limits;
    size_t context, chunk_rows, max_requests;
    size_t max_packed; /* packed decoders that may run beside those */
    size_t usable_bytes, weight_bytes;
    size_t scratch_bytes;              /* with every request's soft embedding */
    size_t soft_embedding_bytes;       /* of one request: its soft embedding, and as much again for the head's states */
    size_t draft_bytes, adapter_bytes; /* of the first device's KV budget, for those that the options name */
    kv_cache pages; /* the empty KV cache; its budget holds a sequence of the whole context beside those */

    /* The sizes above are of all stages together, but the KV cache counts those of the first. */
    bool is_split; /* split.h made it */
    pipeline_stage stages[DEVICES_MAX];
    size_t stage_count;
    size_t stage_weight_bytes[DEVICES_MAX];
    size_t stage_bytes[DEVICES_MAX]; /* of a split: with scratch, one sequence, and what is beside it */
    size_t cpu_bytes;                /* of a split: the weights and scratch of its stages on the CPU */
    size_t host_expert_bytes;
} placement;

/* The caller closes the placement, even on failure. */
gesso_status place_model(const model *m, const gesso_model_options *options, placement *out, gesso_error *err);
/* As place_model, as if this process had no other model loaded. */
gesso_status place_model_alone(const model *m, const gesso_model_options *options, placement *out, gesso_error *err);
/* Fails as that would. */
gesso_status placement_check(const model *m, const gesso_model_options *options, gesso_error *err);
/* As place_model, but on one device, and as the model is. */
gesso_status place_model_whole(const model *m, const gesso_model_options *options, placement *out, gesso_error *err);

gesso_status placement_load(model *m, const placement *p, gesso_error *err);
/* Frees the KV cache's idle pages, and closes the backends. The model must have been unloaded. */
void placement_close(placement *p);

/* ---- Its parts, from which runtime/engine/fit.h predicts what it would do ---- */

gesso_status placement_check_options(const gesso_model_options *o, gesso_error *err);
/* The shortest context that a device must hold to be chosen. */
size_t placement_least_context(const model *m, const gesso_model_options *o);
/* The limits and sizes for sequences of up to `context` tokens. The KV cache has no budget yet. */
placement placement_measure(const model *m, const gesso_model_options *o, backend *be, size_t context);
/* Whether the backend's kernels take the model. */
gesso_status placement_check_kernels(const model *m, const placement *p, gesso_error *err);
gesso_status placement_measure_beside(const model *m, const gesso_model_options *o, backend *be, beside_bytes *out,
                                      gesso_error *err);
/* The most bytes of KV cache that one sequence holds. */
size_t placement_sequence_bytes(const placement *p, size_t context);
/* What one stage's KV budget has beyond a sequence of the whole context. */
size_t placement_spare_bytes(const placement *p, size_t stage);
