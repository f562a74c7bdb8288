/* The frequencies of rotary position embeddings. */
#pragma once

#include "model/builder.h"

/* What holds where `parameters` is silent. */
typedef struct {
    const char *type;
    float theta, rotated_share;
} rope_defaults;

/* [head_dim / 2], from a "rope_parameters" or "rope_scaling" object. */
const vector *build_rope(builder *b, config parameters, rope_defaults defaults, size_t head_dim);
