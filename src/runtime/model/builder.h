/* How a family finds its weights in a checkpoint, for the steps of steps.h. The first fault is kept and later calls do
 * nothing, so a family checks no results. After a fault the functions here return NULL. */
#pragma once

#include "runtime/model/model.h"

enum { HEAD_DIM_MAX = 512 };

typedef struct {
    model *m;
    program *program; /* the one being written: the model's text program, or its vision tower's */
    size_t layer;     /* of the next steps, or NO_LAYER */
    checkpoint *source;
    const model *target; /* if `m` is a draft head: the model that it drafts for */
    size_t image_tokens; /* as in gesso_model_options */
    bool never_quantize; /* in a synthetic checkpoint */
    bool norms_less_one; /* the checkpoint stores each RMSNorm's weights minus 1 */
    config top;          /* all of config.json */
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

/* A vector of zeros, for the caller to fill. */
vector *build_zeros(builder *b, size_t length);
vector *build_vector(builder *b, const char *name, size_t length);
/* An RMSNorm's <module>.weight. */
vector *build_norm(builder *b, const char *module, size_t length);
/* A module's small matrix, dequantized: [rows, cols]. */
vector *build_floats(builder *b, const char *module, size_t rows, size_t cols);
float build_scalar(builder *b, const char *name);

typedef struct {
    const char *module;
    size_t rows; /* 0 leaves the part out */
} matrix_part;

/* The modules' matrices one below the other, with their biases if `biased`. */
matrix *build_stack(builder *b, const matrix_part *parts, size_t count, size_t cols, bool biased);
matrix *build_matrix(builder *b, const char *module, size_t rows, size_t cols, matrix_use use);
/* The first `rows` rows of each table in a tensor of [tables, any rows, cols], one below the other, for lookup. */
matrix *build_tables(builder *b, const char *name, shape stored, size_t rows);

/* Gives a MoE its `count` experts of this width, from under <module>, however the checkpoint has stacked them. */
void build_experts(builder *b, const char *module, size_t count, size_t width, activation gate, moe_op *moe);

/* Reads an activation's name. */
activation config_activation(config c, const char *key, const char *fallback);
/* Reads how many of `count` experts a token takes. */
size_t config_experts_per_row(config c, const char *key, size_t fallback, size_t count);
/* Whether entry `index` of "layer_types" is the one type that the family has beside "full_attention". */
bool config_layer_is(config c, size_t index, const char *other_type, bool fallback);
