/* What Gemma 4 12B has in place of a vision encoder. Each patch becomes one token, and sees no other:
 *
 *     x = patch_norm(pixels / 255) dense^T + bias
 *     features = RMSNorm(position_norm(dense_norm(x) + positions[column, 0] + positions[line, 1])) projection^T
 *
 * The two GEMMs run on the tower's device. The three LayerNorms run on the host, in a few milliseconds an image. */
#pragma once

#include "runtime/model/model.h"

typedef struct {
    const vector *weight, *bias;
} layer_norm_weights;

typedef struct {
    layer_norm_weights patch_norm, dense_norm, position_norm;
    const matrix *dense; /* NULL if the tower is an encoder */
    tensor stored_positions;
    float *positions; /* [most_tokens, 2, hidden], while the tower is loaded */
} patch_embedder;

size_t patch_embedder_workspace_bytes(const vision_tower *t, const backend *be);
gesso_status patch_embedder_load(vision_tower *t, gesso_error *err);
/* As vision_encode. */
gesso_status patch_embedder_encode(const vision_tower *t, const image *picture, const void **features,
                                   gesso_error *err);
