/* A plan is a program as a backend runs it: a list of fused operations, over buffers in one workspace. planner.c
 * chooses the operations, and plan.c lays out the buffers and runs them. */
#pragma once

#include "runtime/model/program.h"

typedef enum {
    OP_EMBED,
    OP_PATCHES,
    OP_RESIDUAL,
    OP_LINEAR,
    OP_ATTENTION,
    OP_GDN,
    OP_SHORT_CONV,
    OP_MOE,
    OP_LAYER_INPUT,
    OP_CLIP,
    OP_POOL,
    OP_ADD_EMBEDDINGS,
    OP_LAYER_NORM,
    OP_ACTIVATE,
    OP_ENCODER_ATTENTION,
    OP_POOL_ROWS,
    OP_DENSE,
} op_kind;

typedef struct {
    op_kind kind;
    row_set rows;
    union {
        embed_op embed;
        patches_op patches;
        residual_op residual;
        linear_op linear;
        attention_op attention;
        gdn_op gdn;
        short_conv_op short_conv;
        moe_op moe;
        layer_input_op layer_input;
        clip_op clip;
        pool_op pool;
        add_embeddings_op embeddings;
        layer_norm_op layer_norm;
        activate_op activate;
        encoder_attention_op encoder_attention;
        pool_rows_op pool_rows;
        dense_op dense;
    };
} planned_op;

typedef enum { ELEMENT_ACTIVATION, ELEMENT_FLOAT, ELEMENT_BYTE } element_type;

/* Holds a value from the first operation that uses it to the last. */
typedef struct plan_buffer {
    element_type type;
    size_t width; /* elements for each row of a pass */
    size_t first_op, last_op;
    struct plan_buffer *slot; /* owns the memory: the first of the buffers that take turns in it; it may be this one */
    size_t slot_width, slot_last_op; /* of a slot: the largest width and last_op among those */
    char *data;                      /* of a slot, once the plan is bound */
} plan_buffer;

/* A pointer in an operation or in the plan, which exec_bind sets to a column of a buffer. */
typedef struct {
    void *pointer;
    const plan_buffer *buffer;
    size_t column;
} plan_binding;

struct exec_plan {
    planned_op *ops;
    plan_buffer *buffers;
    plan_binding *bindings;
    size_t op_count, buffer_count, binding_count;
    size_t last_cache_write; /* the last operation that writes the KV cache or a recurrent state */
    size_t first_rowwise;    /* from this operation on, a row's results depend on that row alone */

    /* On the device. The caller writes the input before a pass, and may read the output until the next one. */
    void *input;  /* activations [rows, hidden] with images' features in their rows, or an image's pixels */
    void *stream; /* float32 [rows, hidden], if the program's residual stream starts as an input */
    const void *output;
};

/* Gives the program its plan. Fails if the steps combine in a way that no backend operation computes. */
gesso_status exec_plan_make(program *from, gesso_error *err);
void exec_plan_free(exec_plan *p); /* accepts NULL */

/* Lets buffers whose lifetimes do not overlap share memory. False if the host has no memory for that. */
bool exec_share_buffers(exec_plan *p);
size_t exec_element_bytes(const plan_buffer *b, const backend *be);
/* The size of the workspace for passes of up to `rows` rows. */
size_t exec_workspace_bytes(const exec_plan *p, const backend *be, size_t rows);
/* Points the operations into a zeroed workspace of that size. */
void exec_bind(exec_plan *p, const backend *be, size_t rows, void *workspace);

typedef struct {
    size_t rows[ROW_SETS];
    patch_grid grid; /* of the image, in a vision tower */
    bool cache_only; /* nothing reads the output, so the pass ends once the KV cache is written */
} exec_pass;

/* Issues the operations. Call it from a backend_pass. */
void exec_run(const exec_plan *p, backend *be, const exec_pass *pass);
/* For a batch with no canvas or adapter. The rowwise operations, which are most of the last layer, skip the rows that
 * are not outputs, and so the plan's output has only those that are. */
void exec_run_for_outputs(const exec_plan *p, backend *be, const batch *work);
/* As exec_run, for those in [first_op, end_op). */
void exec_run_range(const exec_plan *p, size_t first_op, size_t end_op, backend *be, const exec_pass *pass);
