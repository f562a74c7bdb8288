/* A model as a description: what each layer is, and which weights it uses. A family fills it in from a checkpoint
 * (families/), a backend takes the weights (model_load), and forward.c runs it. */
#pragma once

#include "runtime/backend/backend.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/model/pools.h"

enum { END_IDS_MAX = 32 };

typedef struct vision_tower vision_tower;

typedef struct {
    const vector *norm; /* of the input */
    const matrix *gate_up, *down;
    const vector *out_norm; /* or NULL */
} mlp;

/* A product whose inputs and outputs are held within bounds. */
typedef struct {
    const matrix *w;
    float input_min, input_max, output_min, output_max;
} clipped_product;

enum { CLIPPED_Q, CLIPPED_K, CLIPPED_V, CLIPPED_OUT, CLIPPED_GATE, CLIPPED_UP, CLIPPED_DOWN, CLIPPED_PRODUCTS };

typedef struct {
    const vector *input_norm;
    const matrix *qkv, *out;
    attention_shape attention;
    size_t cache_owner; /* the number of the layer whose cache it borrows, if it does */
    /* If there are rates, the layer is recurrent: it has no attention, and qkv ends with z. */
    const matrix *gdn_rates;
    gdn_shape gdn;
    const vector *attention_out_norm; /* or NULL */

    mlp dense;                /* beside experts, it may have only its norm */
    const matrix *dense_gate; /* [1, hidden]: the dense MLP's output is times its sigmoid; or NULL */
    mlp experts;              /* if there is a router. Without norms of their own, both read what the dense MLP does */
    const matrix *router;
    const vector *router_norm, *expert_scale;
    size_t experts_per_row;
    bool softmax_of_all;                 /* as in moe_op */
    const vector *feed_forward_out_norm; /* of the two together; or NULL */

    /* A third sublayer, in a model with layer_inputs: out_norm(up(layer_input(gate(residual)))). */
    const matrix *input_gate, *input_up;
    const vector *input_out_norm;

    /* In some vision towers these stand for all the matrices above, since each has bounds of its own. */
    clipped_product clipped[CLIPPED_PRODUCTS];
    activation clipped_gate;

    float scalar[2]; /* on the layer's output, by span_role */
} layer;

static inline bool layer_has_pages(const layer *l) { return !l->gdn_rates && !l->attention.borrows_cache; }

/* Each token's own input to each layer, from a second table and from its embedding. */
typedef struct {
    size_t width;                     /* for one layer; 0 if the model has none */
    const matrix *table, *projection; /* both give [layers, width] */
    const vector *norm;
    activation gate;
    int32_t image_token; /* what the rows of images look up */
} layer_inputs;

typedef struct {
    const char *family;
    size_t hidden, vocabulary, context;
    float epsilon;

    const matrix *embeddings, *head; /* a model that only embeds has no head */
    float embedding_scale, logit_cap;
    layer *layers;
    size_t layer_count;
    const vector *final_norm;
    layer_inputs inputs;

    gesso_model_kind kind;
    size_t canvas_length; /* 0 unless the model denoises */
    mlp self_conditioning;

    bool cache_by_file; /* a kv_config.json chose the layers' cache_bits */

    vision_tower *vision; /* or NULL, with the reason beside it */
    gesso_error no_vision;

    gesso_request_options defaults;
    int32_t *suppressed_ids; /* the defaults' */
    int32_t end_ids[END_IDS_MAX];
    size_t end_id_count;

    /* Every weight, for loading and freeing. */
    checkpoint source;
    matrix **matrices;
    vector **vectors;
    size_t matrix_count, matrix_capacity, vector_count, vector_capacity;

    /* From model_load on. */
    backend *be;
    backend_limits limits;
    void *vector_memory, *workspace;
} model;

/* Reads the configs and finds every tensor, but touches no device. Of `options` it reads path, synthetic,
 * experts_touched, image_tokens and the cache's quantization. */
gesso_status model_describe(const gesso_model_options *options, model **out, gesso_error *err);
/* Fails as model_describe would for what a config.json says, with no need for the tensors. */
gesso_status model_check_config(const json_t *settings, gesso_error *err);
bool model_type_is_known(const char *model_type);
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

/* The parts of the above that a vision tower's own description needs too. */
size_t model_weight_bytes(const model *m, const backend *be, const backend_limits *limits);
gesso_status model_load_weights(model *m, backend *be, gesso_error *err);
void model_unload_weights(model *m);
void model_free_description(model *m);
