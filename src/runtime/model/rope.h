/* The frequencies of rotary position embeddings (RoPE). */
#pragma once

#include "runtime/model/builder.h"

/* What holds where `parameters` is silent. */
typedef struct {
    const char *type;
    float theta, rotated_share;
    bool partial; /* the family rotates only the first part of each head, as if that were all of it */
} rope_defaults;

/* The config's "rope_scaling" object, or else "rope_parameters", which is the name that transformers now writes. */
static inline config config_rope(config c) {
    return config_section(c, config_has(c, "rope_scaling") ? "rope_scaling" : "rope_parameters");
}

/* Sets the frequencies of a shape that is complete but for them. YaRN and LongRoPE also scale the attention scores
 * up, and YaRN lengthens the model's context. */
void build_rope(builder *b, config parameters, rope_defaults defaults, attention_shape *a);
