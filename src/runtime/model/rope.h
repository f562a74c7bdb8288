/* The frequencies of rotary position embeddings. */
#pragma once

#include "runtime/model/builder.h"

/* What holds where `parameters` is silent. */
typedef struct {
    const char *type;
    float theta, rotated_share;
    bool partial; /* the family turns only the first part of each head, as if that were all of it */
} rope_defaults;

/* Gives an otherwise whole shape its frequencies, from a "rope_parameters" or "rope_scaling" object. YaRN also sharpens
 * its scores, and lengthens the model's context. */
void build_rope(builder *b, config parameters, rope_defaults defaults, attention_shape *a);
