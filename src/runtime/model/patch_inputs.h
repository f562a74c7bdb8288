/* What the host prepares for Qwen's vision tower: each patch's values, its learned position, and its RoPE angles. The
 * patches of one token are consecutive rows, so the tower merges them without moving any. */
#pragma once

#include "runtime/model/model.h"

typedef struct {
    size_t frames;      /* an image is repeated this often, as a still video */
    bool channels_last; /* a patch is [frames, side, side, channels], as in MLX; else [channels, frames, side, side] */
    size_t table_side;
    const vector
        *positions; /* [table_side, table_side, hidden], which is stretched over the image; NULL for other towers */
    const vector
        *frequencies; /* [head_dim / 4]. The first half of a head's pairs turns by the line, the second by the column */
    const vector *rotations; /* every layer's encoder_attention_op reads it, and each image writes it again */
} patch_inputs;

/* Uploads them for the tower's plan. */
gesso_status patch_inputs_write(const vision_tower *t, const image *picture, gesso_error *err);
