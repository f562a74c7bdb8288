/* Lays out a plan's workspace, and runs its operations. */
#include "runtime/model/plan.h"

#include <stdlib.h>
#include <string.h>

#include "base/carver.h"

void exec_plan_free(exec_plan *p) {
    if (!p) return;
    free(p->ops);
    free(p->buffers);
    free(p->bindings);
    free(p);
}

/* ---- The workspace ---- */

static int by_first_op(const void *left, const void *right) {
    const plan_buffer *a = *(plan_buffer *const *)left, *b = *(plan_buffer *const *)right;
    return a->first_op != b->first_op ? (a->first_op > b->first_op) - (a->first_op < b->first_op) : (a > b) - (a < b);
}

/* The best slot is the narrowest that is wide enough, or else the one that has to grow least. */
static bool fits_better(const plan_buffer *slot, const plan_buffer *best, size_t width) {
    if (!best || best->slot_width < width) return !best || slot->slot_width > best->slot_width;
    return slot->slot_width >= width && slot->slot_width < best->slot_width;
}

bool exec_share_buffers(exec_plan *p) {
    plan_buffer **order = (plan_buffer **)calloc(p->buffer_count, sizeof *order);
    if (!order) return false;
    for (size_t i = 0; i < p->buffer_count; i++) order[i] = &p->buffers[i];
    qsort((void *)order, p->buffer_count, sizeof *order, by_first_op);
    /* The slots found so far collect at the front of `order`. */
    for (size_t i = 0, slots = 0; i < p->buffer_count; i++) {
        plan_buffer *b = order[i];
        for (size_t h = 0; h < slots; h++)
            if (order[h]->type == b->type && order[h]->slot_last_op < b->first_op &&
                fits_better(order[h], b->slot, b->width))
                b->slot = order[h];
        if (!b->slot) order[slots++] = b->slot = b;
        b->slot->slot_width = size_max(b->slot->slot_width, b->width);
        b->slot->slot_last_op = b->last_op;
    }
    free((void *)order);
    return true;
}

size_t exec_element_bytes(const plan_buffer *b, const backend *be) {
    return b->type == ELEMENT_ACTIVATION ? be->activation_bytes : b->type == ELEMENT_FLOAT ? sizeof(float) : 1;
}

static char *carve_buffer(carver *c, const plan_buffer *b, const backend *be, size_t rows) {
    return carve(c, rows * b->slot_width * exec_element_bytes(b, be));
}

size_t exec_workspace_bytes(const exec_plan *p, const backend *be, size_t rows) {
    carver c = {.alignment = BACKEND_ALIGNMENT};
    for (size_t i = 0; i < p->buffer_count; i++) carve_buffer(&c, &p->buffers[i], be, rows);
    return c.bytes;
}

void exec_bind(exec_plan *p, const backend *be, size_t rows, void *workspace) {
    carver c = {.memory = workspace, .alignment = BACKEND_ALIGNMENT};
    for (size_t i = 0; i < p->buffer_count; i++) p->buffers[i].data = carve_buffer(&c, &p->buffers[i], be, rows);
    for (const plan_binding *b = p->bindings; b < p->bindings + p->binding_count; b++) {
        const char *address = b->buffer->slot->data + b->column * exec_element_bytes(b->buffer, be);
        memcpy(b->pointer, (const void *)&address, sizeof address);
    }
}

/* ---- Running ---- */

static void run_op(backend *be, planned_op *op, size_t rows, patch_grid grid) {
    const encoder_ops *encoder = be->ops->encoder;
    switch (op->kind) {
    case OP_EMBED: be->ops->embed(be, &op->embed); break;
    case OP_PATCHES: op->patches.grid = grid, be->ops->patches(be, &op->patches); break;
    case OP_RESIDUAL: op->residual.rows = rows, be->ops->residual(be, &op->residual); break;
    case OP_LINEAR: op->linear.rows = rows, be->ops->linear(be, &op->linear); break;
    case OP_ATTENTION: op->attention.grid_across = grid.across, be->ops->attention(be, &op->attention); break;
    case OP_GDN: be->ops->gdn(be, &op->gdn); break;
    case OP_SHORT_CONV: be->ops->short_conv(be, &op->short_conv); break;
    case OP_MOE:
        op->moe.rows = op->moe.shared_gate_up.rows = op->moe.shared_down.rows = rows;
        be->ops->moe(be, &op->moe);
        break;
    case OP_LAYER_INPUT: op->layer_input.rows = rows, be->ops->layer_input(be, &op->layer_input); break;
    case OP_CLIP: op->clip.rows = rows, be->ops->clip(be, &op->clip); break;
    case OP_POOL: op->pool.grid = grid, be->ops->pool(be, &op->pool); break;
    case OP_ADD_EMBEDDINGS: encoder->add_embeddings(be, &op->embeddings); break;
    case OP_LAYER_NORM: op->layer_norm.rows = rows, encoder->layer_norm(be, &op->layer_norm); break;
    case OP_ACTIVATE: op->activate.rows = rows, encoder->activate(be, &op->activate); break;
    case OP_ENCODER_ATTENTION: encoder->attention(be, &op->encoder_attention); break;
    case OP_POOL_ROWS: encoder->pool_rows(be, &op->pool_rows); break;
    case OP_DENSE: op->dense.rows = rows, encoder->dense(be, &op->dense); break;
    }
}

void exec_run(const exec_plan *p, backend *be, const exec_pass *pass) { exec_run_range(p, 0, p->op_count, be, pass); }

void exec_run_for_outputs(const exec_plan *p, backend *be, const batch *work) {
    exec_run_range(p, 0, p->first_rowwise, be, &(exec_pass){.rows[ROWS_ALL] = work->rows});
    for (const plan_buffer *b = p->buffers; b < p->buffers + p->buffer_count; b++)
        if (b->width && b->first_op < p->first_rowwise && b->last_op >= p->first_rowwise)
            be->ops->keep_outputs(be, b->slot->data, b->width * exec_element_bytes(b, be));
    exec_run_range(p, p->first_rowwise, p->op_count, be, &(exec_pass){.rows[ROWS_ALL] = work->outputs});
}

void exec_run_range(const exec_plan *p, size_t first_op, size_t end_op, backend *be, const exec_pass *pass) {
    const size_t count = pass->cache_only ? p->last_cache_write + 1 : p->op_count;
    for (size_t i = first_op; i < size_min(count, end_op); i++) {
        planned_op op = p->ops[i];
        if (op.kind == OP_EMBED && !pass->rows[ROWS_CANVAS]) op.embed.self_conditioning_norm = NULL;
        if (op.kind == OP_ATTENTION && pass->cache_only && i + 1 == count) op.attention.out = NULL;
        if (pass->rows[op.rows]) run_op(be, &op, pass->rows[op.rows], pass->grid);
    }
}
