/* What the fuzz targets of checkpoints share. */
#pragma once

#include "fuzz/fuzz.h"
#include "runtime/model/model.h"
#include "runtime/model/vision.h"

static inline void read_matrices(const program *p) {
    for (size_t i = 0; i < p->matrix_count; i++) {
        const weight_stack *stack = &p->matrices[i]->source;
        float *values = calloc(3 * stack->cols, sizeof *values);
        uint8_t *codes = calloc(stack->cols, 1);
        for (size_t row = 0; row < stack->rows; row++) {
            weight_stack_read_floats(stack, row, values);
            if (stack->format != WEIGHT_FLOAT)
                weight_stack_read_codes(stack, row, codes, values + stack->cols, values + 2 * stack->cols);
        }
        free(codes);
        free(values);
    }
}

/* If the model is accepted, every matrix of it and of its tower can be read, in both of its forms. */
static inline void read_model(const char *path) {
    gesso_error err;
    model *m = NULL;
    if (!went_well(model_describe(&GESSO_MODEL_OPTIONS(.path = path, .image_tokens = 1), &m, &err), &err)) return;
    read_matrices(&m->text);
    if (m->vision) read_matrices(&m->vision->program);
    model_free(m);
}
