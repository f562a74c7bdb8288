/* How a family finds its weights in a checkpoint, for the steps of steps.h. The first fault is kept and later calls do
 * nothing, so a family checks no results. After a fault the functions here return NULL. */
#pragma once

#include "runtime/model/model.h"

enum { HEAD_DIM_MAX = 512, TAPS_MAX = 64 };

typedef struct {
    model *m;
    program *program; /* the one being written: the model's text program, or its vision tower's */
    size_t layer;     /* of the next steps, or NO_LAYER */
    checkpoint *source;
    const model *target;          /* if `m` is a draft head: the model that it drafts for */
    size_t image_tokens, context; /* as in gesso_model_options */
    bool never_quantize;          /* in a synthetic checkpoint */
    bool norms_less_one;          /* the checkpoint stores each RMSNorm's weights minus 1 */
    config top;                   /* all of config.json */
    first_error *fault;
    char root[TENSOR_NAME_MAX / 4];  /* the text model's tensors start with this */
    char scope[TENSOR_NAME_MAX / 2]; /* comes before every name below */
} builder;

static inline bool builder_ok(const builder *b) { return b->fault->kind == GESSO_OK; }

void builder_scope(builder *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool builder_has(const builder *b, const char *module);
/* For a module that may be stored, but that the model never runs. */
void builder_skip(builder *b, const char *module);
/* Zeroed memory for the caller to free, or NULL after a fault. */
void *builder_allocate(builder *b, size_t count, size_t bytes);

/* For a text model that may be one part of a larger one: sets the root, and returns its section of the config. */
config builder_find_text(builder *b);

/* Gives the model the vision tower that `describe` writes, from the config's "vision_config". A fault in it leaves the
 * model without vision, and with the reason, since the text model is still of use. */
void add_vision_tower(builder b, void (*describe)(builder *b, config c, vision_tower *t));

/* A vector of zeros, for the caller to fill. */
vector *build_zeros(builder *b, size_t length);
vector *build_vector(builder *b, const char *name, size_t length);
/* An RMSNorm's <module>.weight. */
vector *build_norm(builder *b, const char *module, size_t length);
/* A module's small matrix, dequantized: [rows, cols]. */
vector *build_floats(builder *b, const char *module, size_t rows, size_t cols);
float build_scalar(builder *b, const char *name);
/* A depthwise convolution's <module>.weight, as [taps, channels]. */
vector *build_convolution(builder *b, const char *module, size_t channels, size_t taps);

typedef struct {
    const char *module;
    size_t rows; /* 0 leaves the part out */
} matrix_part;

/* The modules' matrices one below the other, with their biases if `biased`. */
matrix *build_stack(builder *b, const matrix_part *parts, size_t count, size_t cols, bool biased);
matrix *build_matrix(builder *b, const char *module, size_t rows, size_t cols, matrix_use use);
/* A convolution whose stride is its size, as the matrix that takes a patch in the stored order, with its bias. */
matrix *build_patch_matrix(builder *b, const char *module, shape stored);
/* The first `rows` rows of each table in a tensor of [tables, any rows, cols], one below the other, for lookup. */
matrix *build_tables(builder *b, const char *name, shape stored, size_t rows);

/* Gives a MoE its `count` experts of this width, from under <module>, however the checkpoint has stacked them. */
void build_experts(builder *b, const char *module, size_t count, size_t width, activation gate, moe_op *moe);
/* The same for experts with biases, which are stored as in mlx-lm. */
void build_biased_experts(builder *b, const char *module, size_t count, size_t width, activation gate, moe_op *moe);

/* What holds where a config is silent. A size of 0 must be there. */
typedef struct {
    size_t hidden, vocabulary, context;
    float epsilon;
} text_defaults;

/* Reads the model's own sizes. */
void config_text_model(builder *b, config c, text_defaults d);
/* Reads the numbers and the size of the heads, and sets the usual scale. Where `d` too is silent, each head has its own
 * keys, and the heads together are as wide as the residual stream. */
attention_shape config_heads(const builder *b, config c, attention_shape d);
/* Reads "sliding_window". Null is none, as is a window that covers the whole context. */
size_t config_window(const builder *b, config c, size_t fallback);
/* Makes the model a masked diffusion model, whose config may replace `d`'s mask id. */
void config_masking(builder *b, config c, masking d, size_t canvas_length);
/* Reads an activation's name. */
activation config_activation(config c, const char *key, const char *fallback);
/* Reads how many of `count` experts a token takes. */
size_t config_experts_per_row(config c, const char *key, size_t fallback, size_t count);
/* Whether entry `index` of "layer_types" is the one type that the family has beside "full_attention". */
bool config_layer_is(config c, size_t index, const char *other_type, bool fallback);
