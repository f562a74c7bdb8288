/* An image, preprocessed for a vision tower. It never changes once it is made, and is reference-counted, so that the
 * replies to one prompt share it across threads. */
#pragma once

#include "runtime/image/bitmap.h"

enum { DIGEST_BYTES = 32 };

/* A tower cuts an image into square patches, and pools squares of those into tokens. */
typedef struct {
    size_t patch; /* pixels on a side */
    size_t pool;  /* patches on a side */
    size_t most_tokens;
    size_t least_tokens; /* above 0, as for Qwen: an image that is between the two keeps its size */
} image_budget;

/* How images enter a prompt: `begin_id`, then `soft_id` for each of the image's tokens, then `end_id`. */
typedef struct {
    image_budget budget;
    int32_t begin_id, soft_id, end_id;
} image_format;

typedef struct {
    bitmap pixels;                /* both sides are whole tokens */
    size_t tokens, across;        /* in all, and in one of its lines */
    uint8_t digest[DIGEST_BYTES]; /* of the file and the pixels' shape */
} image;

/* An image in a sequence: its features take the place of the tokens from `position` on. */
typedef struct {
    const image *image;
    size_t position;
} placed_image;

static inline size_t image_end(const placed_image *p) { return p->position + p->image->tokens; }

/* Under M-RoPE an image takes as many positions as its longer side has tokens, which is this many fewer than it has. */
static inline size_t image_rope_shift(const image *i) {
    const size_t down = i->tokens / i->across;
    return i->tokens - (down > i->across ? down : i->across);
}

/* Decodes a file's bytes, and scales it to whole tokens within the budget: without `least_tokens`, to the most that
 * keep its shape. The caller owns one reference to *out. */
gesso_status image_new(const void *bytes, size_t length, image_budget budget, const image **out, gesso_error *err);
const image *image_retain(const image *shared);
void image_release(const image *shared); /* accepts NULL */
