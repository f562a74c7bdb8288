/* What a family uses to describe its model. The first fault is kept and later calls do nothing, so a description
 * reads as a list of facts; after a fault the functions here return NULL. */
#pragma once

#include "runtime/model/model.h"

enum { HEAD_DIM_MAX = 512 };

typedef struct {
    model *m;
    checkpoint *source;
    size_t image_tokens; /* as in gesso_model_options */
    bool never_quantize; /* in a synthetic checkpoint */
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

/* For a text model that may be one part of a larger one: sets the root, and returns its section of the config. */
config builder_find_text(builder *b);

/* Sets the number of layers, and gives each its neutral values. */
void build_layers(builder *b, size_t count);
/* A vector of zeros, for the caller to fill. */
vector *build_zeros(builder *b, size_t length);
vector *build_vector(builder *b, const char *name, size_t length);
/* <module>.weight, as a vector. */
vector *build_norm(builder *b, const char *module, size_t length);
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

/* <module>.{gate,up,down}_proj */
void build_mlp(builder *b, const char *module, size_t width, activation gate, bool biased, mlp *out);
/* The experts under <module>, fused or not. */
void build_experts(builder *b, const char *module, size_t count, size_t width, activation gate, mlp *out);
/* Refuses heads that no backend takes. */
void check_attention_shape(builder *b, const attention_shape *a);
/* self_attn.{q,k,v,o}_proj, for the layer's attention_shape. */
void build_attention(builder *b, layer *l, bool qkv_biased, bool out_biased);
/* <root>embed_tokens, <root>norm, and unless `tied` the head. */
void build_vocabulary(builder *b, bool tied);

/* Reads an activation's name. */
activation config_activation(config c, const char *key, const char *fallback);
/* Reads how many of `count` experts a token takes. */
size_t config_experts_per_row(config c, const char *key, size_t fallback, size_t count);
/* Whether entry `index` of "layer_types" is the one type that the family has beside "full_attention". */
bool config_layer_is(config c, size_t index, const char *other_type, bool fallback);
