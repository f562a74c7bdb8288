/* Pixels: from a file's bytes, and at another size. Nothing here is shared, so any thread may call it. */
#pragma once

#include "base/error.h"

enum {
    CHANNELS = 3,
    BITMAP_PIXELS_MAX = 1 << 26, /* 8192 x 8192 */
    BITMAP_SIDE_MAX = 65535,
};

/* Starts as {0}; free `rgb`. */
typedef struct {
    size_t width, height;
    uint8_t *rgb; /* [height, width, CHANNELS] */
} bitmap;

/* Reads JPEG, PNG, WebP or GIF, whichever the bytes are, as a viewer shows it: upright, on white where it is
 * transparent, and an animation's first frame. A file that is cut short or over the limits above is refused before any
 * memory is taken for its pixels. On failure *out holds nothing. */
gesso_status bitmap_decode(const void *bytes, size_t length, bitmap *out, gesso_error *err);

/* Bicubic, and antialiased when it shrinks. Gives the bytes that Pillow does. On failure the bitmap is still valid. */
gesso_status bitmap_resize(bitmap *b, size_t width, size_t height, gesso_error *err);
