#include "runtime/model/program.h"

#include <stdlib.h>

#include "base/size.h"
#include "runtime/model/plan.h"

enum { VECTOR_ALIGNMENT = 64 }; /* in floats */

program_step *program_find(const program *p, size_t layer, step_kind kind) {
    for (size_t i = 0; layer != NO_LAYER && i < p->step_count; i++)
        if (p->steps[i]->layer == layer && p->steps[i]->kind == kind) return p->steps[i];
    return NULL;
}

static void raise_to(size_t *limit, size_t size) { *limit = size_max(*limit, size); }

void program_raise_limits(const program *p, backend_limits *limits) {
    for (size_t i = 0; i < p->matrix_count; i++) {
        if (!(p->matrices[i]->uses & USE_LINEAR)) continue;
        raise_to(&limits->widest_input, p->matrices[i]->cols);
        raise_to(&limits->widest_output, p->matrices[i]->rows);
    }
    for (size_t i = 0; i < p->step_count; i++) {
        const program_step *s = p->steps[i];
        limits->recurrent |= s->kind == STEP_GDN || s->kind == STEP_SHORT_CONV;
        if (s->kind == STEP_ATTENTION) {
            raise_to(&limits->heads, s->attention.heads);
            raise_to(&limits->head_dim, s->attention.head_dim);
            raise_to(&limits->window, s->attention.window);
        } else if (s->kind == STEP_ENCODER_ATTENTION) {
            raise_to(&limits->encoder_head_dim, s->encoder_attention.head_dim);
        } else if (s->kind == STEP_GDN) {
            raise_to(&limits->gdn_channels, gdn_channels(&s->gdn));
            raise_to(&limits->gdn_heads, s->gdn.value_heads);
            raise_to(&limits->gdn_matrix, s->gdn.key_dim * s->gdn.value_dim);
        } else if (s->kind == STEP_MOE) {
            raise_to(&limits->experts, s->moe.router->rows);
            raise_to(&limits->experts_per_row, s->moe.per_row);
            raise_to(&limits->expert_width, s->moe.down->cols);
        }
    }
}

backend_limits program_limits(const program *p, size_t rows) {
    backend_limits limits = {.rows = rows, .spans = 1, .context = rows};
    program_raise_limits(p, &limits);
    return limits;
}

size_t program_vector_bytes(const program *p) {
    size_t floats = 0;
    for (size_t i = 0; i < p->vector_count; i++) floats += round_up(p->vectors[i]->length, VECTOR_ALIGNMENT);
    return floats * sizeof(float);
}

size_t program_weight_bytes(const program *p, const backend *be, const backend_limits *limits) {
    size_t bytes = program_vector_bytes(p);
    for (size_t i = 0; i < p->matrix_count; i++) bytes += be->ops->matrix_bytes(be, limits, p->matrices[i]);
    return bytes;
}

void program_point_vectors(const program *p, const void *memory) {
    const float *next = memory;
    for (size_t i = 0; i < p->vector_count; next += round_up(p->vectors[i++]->length, VECTOR_ALIGNMENT))
        p->vectors[i]->data = next;
}

gesso_status program_load_vectors(const program *p, backend *be, void **memory, gesso_error *err) {
    if (!(*memory = be->ops->allocate(be, program_vector_bytes(p))))
        return error_set(err, GESSO_NO_MEMORY, "%s has no room for the weights", be->name);
    program_point_vectors(p, *memory);
    for (size_t i = 0; i < p->vector_count; i++) {
        const vector *v = p->vectors[i];
        TRY(be->ops->upload(be, (void *)v->data, v->host, v->length * sizeof(float), err));
    }
    return GESSO_OK;
}

gesso_status program_load_weights(program *p, backend *be, gesso_error *err) {
    TRY(program_load_vectors(p, be, &p->vector_memory, err));
    for (size_t i = 0; i < p->matrix_count; i++) {
        backend *own = matrix_backend(p->matrices[i], be);
        TRY(own->ops->load_matrix(own, p->matrices[i], err));
    }
    return GESSO_OK;
}

void program_unload(program *p, backend *be) {
    for (size_t i = 0; i < p->matrix_count; i++) {
        backend *own = matrix_backend(p->matrices[i], be);
        own->ops->free_matrix(own, p->matrices[i]);
        p->matrices[i]->device = NULL;
    }
    be->ops->release(be, p->vector_memory);
    be->ops->release(be, p->workspace);
    p->vector_memory = p->workspace = NULL;
}

void program_free(program *p) {
    for (size_t i = 0; i < p->matrix_count; i++) {
        free(p->matrices[i]->source.parts);
        free(p->matrices[i]);
    }
    for (size_t i = 0; i < p->vector_count; i++) free(p->vectors[i]);
    for (size_t i = 0; i < p->step_count; i++) free(p->steps[i]);
    free((void *)p->matrices);
    free((void *)p->vectors);
    free((void *)p->steps);
    exec_plan_free(p->plan);
}
