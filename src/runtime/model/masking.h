/* What sets a masked diffusion model apart from DiffusionGemma. All zeros for any other model. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    bool masked; /* its noise is one mask token, and it has no self-conditioning */
    int32_t mask_id;
    /* With a block, as in LLaDA2, even the prompt is block-causal, in blocks of this many positions from the sequence's
     * start. Without one, as in Nemotron, the context is causal, and its last row gives a block's first token. */
    size_t block;
    float threshold; /* the default diffusion_threshold */
} masking;
