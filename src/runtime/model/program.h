/* A program is a model's computation as a list of coarse steps, with the weights that they use. A family writes it
 * (steps.h). Serving runs the plan that is made from it (plan.h), and training differentiates the steps themselves. */
#pragma once

#include "runtime/backend/encoder.h"

typedef struct program_step program_step;
typedef struct exec_plan exec_plan;

/* The result of a step: [its rows, its width]. Steps never change their inputs. */
typedef const program_step *step_value;

typedef enum {
    STEP_EMBED,          /* embed.table[token] * embed.scale, or for a row of an image its features */
    STEP_SOFT_EMBEDDING, /* what the last denoising step predicted for the canvas rows of the embedding in[0] */
    STEP_STATES,         /* a draft head's input: its target's hidden states */
    STEP_PATCHES,        /* an image's pixel values, with a row for each patch */
    STEP_POSITIONS,      /* the learned position embeddings of the patches in[0] */
    STEP_LINEAR,         /* in[0] w^T, with w's bias and gated activation */
    STEP_RMS_NORM,       /* RMSNorm(in[0]) * norm */
    STEP_ADD,   /* in[0] + in[1], and with `normalize` the RMSNorm of that. in[1] may cover only the canvas rows; the
                   other rows pass through */
    STEP_SCALE, /* in[0] * scalar[the row's role] */
    STEP_SIGMOID_GATE, /* in[0] * sigmoid(in[1]), which is one column wide */
    STEP_GLU,          /* glu.gate(in[0]) * as many columns of in[1], from glu.first_column on */
    STEP_CLIP,         /* in[0], held within [clip.low, clip.high] */
    STEP_CONCAT,       /* the inputs side by side */
    STEP_LAYER_INPUTS, /* (RMSNorm(in[0]) * norm + in[1]) / sqrt(2), in runs of layer_inputs.width: one per layer */
    STEP_ATTENTION,    /* of the queries, keys and values in[0], through the KV cache */
    STEP_GDN,          /* Gated DeltaNet of in[0], with the rates in[1], through the recurrent state */
    STEP_SHORT_CONV,   /* the gated short convolution of in[0], through the recurrent state */
    STEP_MOE,          /* the weighted sum of the experts of in[0] that the router picks for in[1] */
    STEP_POOL,         /* a row for each square of patches of in[0] */

    /* An encoder's. The operations of the same names, in runtime/backend/encoder.h, have their formulas. */
    STEP_ADD_EMBEDDINGS, /* in[0], with learned embeddings of positions and segments */
    STEP_LAYER_NORM,
    STEP_ACTIVATE,
    STEP_ENCODER_ATTENTION,
    STEP_INPUT,      /* what the caller writes before a pass: activations, or the start of the residual stream */
    STEP_MERGE_ROWS, /* each run of rows of in[0] as one row, which is as many times as wide */
    STEP_POOL_ROWS,  /* a row for each output of a span */
    STEP_DENSE,
    STEP_KINDS,
} step_kind;

typedef enum {
    VALUE_ACTIVATIONS, /* in the backend's own type */
    VALUE_RESIDUAL,    /* float32, as the residual stream is */
    VALUE_FLOATS,      /* float32, of an encoder's outputs */
} value_type;

/* Which rows of a pass a step works on. */
typedef enum { ROWS_ALL, ROWS_CANVAS, ROWS_POOLED, ROWS_OUTPUTS, ROW_SETS } row_set;

enum { STEP_INPUTS = 3, LAYERS_MAX = 1024 };
#define NO_LAYER SIZE_MAX

struct program_step {
    step_kind kind;
    step_value in[STEP_INPUTS]; /* NULL after the last */
    value_type type;
    row_set rows;
    size_t width;
    size_t number;  /* its place in the program */
    size_t layer;   /* or NO_LAYER */
    size_t readers; /* how many inputs of later steps it is */

    /* Parameters by kind. The planner fills in their buffer pointers. */
    union {
        const matrix *w;
        const vector *norm;
        bool normalize;
        float scalar[ROLES];
        struct {
            activation gate;
            size_t first_column;
        } glu;
        struct {
            attention_shape attention;
            step_value kv_owner; /* the earlier step whose KV cache it borrows, if it does */
        };
        gdn_shape gdn;
        short_conv_shape short_conv;
        embed_op embed;
        patches_op patches;
        clip_op clip;
        layer_input_op layer_inputs;
        moe_op moe;
        pool_op pool;
        add_embeddings_op embeddings;
        layer_norm_op layer_norm;
        activate_op activate;
        encoder_attention_op encoder_attention;
        pool_rows_op pool_rows;
        dense_op dense;
    };
};

static inline bool step_has_pages(const program_step *s) { return s->kind == STEP_ATTENTION && !s->kv_owner; }

/* Starts as {0}. */
typedef struct {
    program_step **steps; /* the last one's value is the program's output */
    size_t step_count, step_capacity;
    size_t layer_count;
    float epsilon; /* of every RMSNorm and LayerNorm */
    exec_plan *plan;

    matrix **matrices;
    vector **vectors;
    size_t matrix_count, matrix_capacity, vector_count, vector_capacity;

    void *vector_memory, *workspace; /* on the device, while it is loaded */
} program;

static inline step_value program_output(const program *p) { return p->steps[p->step_count - 1]; }
/* A layer's step of this kind, or NULL. */
program_step *program_find(const program *p, size_t layer, step_kind kind);
/* The backend's limits for one span of up to `rows` rows, as far as the steps and the weights decide them. */
backend_limits program_limits(const program *p, size_t rows);
/* Raises limits so that they cover this program too. */
void program_raise_limits(const program *p, backend_limits *limits);

size_t program_vector_bytes(const program *p);
/* Copies the vectors to new memory on a device, which the caller releases, and points them there. */
gesso_status program_load_vectors(const program *p, backend *be, void **memory, gesso_error *err);
void program_point_vectors(const program *p, const void *memory);

static inline backend *matrix_backend(const matrix *m, backend *first) { return m->device ? m->device : first; }

size_t program_weight_bytes(const program *p, const backend *be, const backend_limits *limits);
/* The backend must have reserved its scratch memory. */
gesso_status program_load_weights(program *p, backend *be, gesso_error *err);
/* Releases the weights and the workspace, whether or not all of them were loaded. */
void program_unload(program *p, backend *be);
void program_free(program *p);
