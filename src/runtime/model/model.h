/* A model: its programs, its vocabulary and its defaults. A family (families/) describes it from a checkpoint,
 * model_load puts it on a backend, and forward.c runs it. */
#pragma once

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/model/kv_cache.h"
#include "runtime/model/masking.h"
#include "runtime/model/program.h"
#include "runtime/model/sentence_config.h"

enum { END_IDS_MAX = 32 };

typedef struct vision_tower vision_tower;
typedef struct draft_head draft_head;
typedef struct pipeline pipeline;

/* What an encoder's program gives for each output of a span. */
typedef enum {
    HEAD_NONE,     /* a pooled hidden state */
    HEAD_SCORE,    /* a cross-encoder's logit */
    HEAD_DECISION, /* what a decision model's reader takes: see api/decide */
} encoder_head;

typedef struct {
    const char *family;
    gesso_model_kind kind;
    size_t hidden, vocabulary, context;
    size_t canvas_length; /* of a diffusion model: the most tokens that it denoises at once */
    masking masks;

    program text;                    /* from tokens to the final hidden states */
    const matrix *embeddings, *head; /* a model that only embeds has no head */
    float embedding_scale, logit_cap;
    encoder_head encoder_head;
    sentence_config sentences;

    bool cache_by_file; /* a kv_config.json chose the layers' cache_bits */
    size_t plain_pages; /* a quantized KV cache leaves this many of a sequence's first pages unquantized */

    vision_tower *vision; /* or NULL, with the reason beside it */
    gesso_error no_vision;

    bool stores_mtp;        /* the checkpoint has an MTP head */
    draft_head *draft_head; /* or NULL */
    gesso_error no_mtp;     /* why that is no MTP head */

    gesso_request_options defaults;
    int32_t *suppressed_ids; /* the defaults' */
    int32_t end_ids[END_IDS_MAX];
    size_t end_id_count;

    checkpoint source;

    /* From model_load on. */
    backend *be;
    pipeline *pipeline; /* NULL unless its later layers are on other devices */
    backend_limits limits;
    float *results; /* on the host: an encoder's output of the last pass */
} model;

static inline bool model_self_conditions(const model *m) {
    return m->kind == GESSO_MODEL_DIFFUSION && !m->masks.masked;
}

/* Reads the configs and finds every tensor, but touches no device. Of `options` it reads path, synthetic,
 * experts_touched, image_tokens, pooling, the cache's quantization and, for an encoder or LongRoPE, context. */
gesso_status model_describe(const gesso_model_options *options, model **out, gesso_error *err);
/* The same for a model that will generate, with its draft head: options->draft_model if that is one, or without a
 * draft_model, the checkpoint's own. */
gesso_status model_describe_served(const gesso_model_options *options, model **out, gesso_error *err);
/* Fails as model_describe would for what a config.json says, with no need for the tensors. */
gesso_status model_check_config(const json_t *settings, gesso_error *err);
gesso_abilities model_abilities(const model *m);
bool model_type_is_known(const char *model_type);
bool model_type_is_draft_head(const char *model_type);
/* A part of model_describe: sets which layers quantize their KV cache, from the options and any kv_config.json. */
gesso_status kv_quantization_apply(model *m, const gesso_model_options *options, gesso_error *err);
/* The end of that: tells each layer of the plain pages, and one that borrows a KV cache of its quantization. */
void kv_quantization_share(model *m);
/* Before its backend is closed. Accepts NULL. */
void model_free(model *m);

/* The limits for passes of at most `rows` rows in `spans` spans, on sequences of at most `context` tokens. */
backend_limits model_limits(const model *m, size_t rows, size_t spans, size_t context);

typedef struct {
    size_t weights, scratch;
    size_t page[CACHE_POOLS]; /* as a cache's page_bytes */
} model_footprint;

/* The bytes that the model would take on a backend. */
model_footprint model_measure(const model *m, const backend *be, const backend_limits *limits);
/* Borrows the backend until model_free. */
gesso_status model_load(model *m, backend *be, const backend_limits *limits, gesso_error *err);
/* Takes it off its backend again, if it is on one. */
void model_unload(model *m);

/* ---- For pipeline.c. A KV cache page holds all of one device's layers of one kind. ---- */

/* Adds the layers [first, end) to the sizes of the pages. */
void layers_grow_pages(const program *p, size_t first, size_t end, const backend *be, size_t page[CACHE_POOLS]);
/* The same, and tells each layer its offset. */
void layers_place_in_pages(const program *p, size_t first, size_t end, const backend *be, size_t page[CACHE_POOLS]);
/* As model_load, where the layers from `end` on have their pages on other devices, and their matrices name those. */
gesso_status model_load_first_layers(model *m, size_t end, backend *be, const backend_limits *limits, gesso_error *err);
