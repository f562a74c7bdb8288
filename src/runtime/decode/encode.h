/* The decoder that takes one sequence through an encoder. All of its rows attend to each other, so it is never split
 * over passes. */
#pragma once

#include "runtime/decode/decoder.h"

typedef struct {
    const int32_t *tokens;
    size_t count;
    size_t segment, second_segment; /* as a span's */
    const uint32_t *output_rows;    /* [outputs], rising */
    size_t outputs;
    float *results; /* [outputs, the width of the program's output]; it must last until the listener's `end` */
} encoder_input;

gesso_status encode_new(const decoder_model *m, const encoder_input *input, const listener *to, decoder **out,
                        gesso_error *err);
