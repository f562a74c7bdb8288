/* A vision tower: a second, smaller model that turns an image into features, which stand in for tokens' embeddings.
 *
 * It is described with its model, but goes on the device only when an image comes, and may leave again. So text alone
 * never pays for it. Used by the engine's thread alone, but for `format`, which never changes. */
#pragma once

#include "runtime/model/patch_embedder.h"
#include "runtime/model/patch_inputs.h"

struct vision_tower {
    image_format format;
    program program;          /* from pixels to features. With a patch embedder it has only the weights */
    patch_embedder embedder;  /* which Gemma 4 12B has in place of a tower */
    patch_inputs inputs;      /* of Qwen's tower */
    const matrix *projection; /* to the text model's width */

    /* While it is loaded. It has a backend of its own, so that the text model's scratch need not fit its passes. */
    backend *be;
    void **pages; /* the KV cache, which holds one layer at a time; Qwen's tower has none */
};

/* All that vision_load takes of the device. */
size_t vision_bytes(const vision_tower *t, const backend *be);
/* Puts the tower on the device of the text model's backend. After a failure it is not loaded. */
gesso_status vision_load(vision_tower *t, const backend *beside, gesso_error *err);
void vision_unload(vision_tower *t);
void vision_free(vision_tower *t); /* accepts NULL */

/* Runs the loaded tower. *features is on the device until the next call: activations [the image's tokens, the text
 * model's hidden]. */
gesso_status vision_encode(const vision_tower *t, const image *picture, const void **features, gesso_error *err);
