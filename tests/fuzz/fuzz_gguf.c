/* A GGUF file. Every matrix of a model that is accepted can be read, in both of its forms. */
#include "fuzz/fuzz.h"
#include "runtime/model/model.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

static void read_matrix(const weight_stack *stack) {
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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *path = scratch_write("model.gguf", data, size);
    gesso_error err;
    model *m = NULL;
    if (went_well(model_describe(&GESSO_MODEL_OPTIONS(.path = path), &m, &err), &err))
        for (size_t i = 0; i < m->text.matrix_count; i++) read_matrix(&m->text.matrices[i]->source);
    model_free(m);

    tokenizer *words = NULL;
    if (went_well(tokenizer_open(path, &words, &err), &err)) REQUIRE(tokenizer_size(words) <= size);
    tokenizer_close(words);

    chat_template *template = NULL;
    went_well(chat_template_load(path, NULL, &template, &err), &err);
    chat_template_free(template);
    return 0;
}
