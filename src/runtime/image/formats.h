/* What bitmap_decode and the readers of each format call of each other. */
#pragma once

#include "runtime/image/bitmap.h"

typedef struct {
    const uint8_t *data;
    size_t length;
} byte_run;

/* Each reader first walks over its file's structure to see that it is whole, since the libraries find a cut only when
 * they reach it. It sets *exif if it passes such a block. After a failure the caller frees the bitmap. */
typedef gesso_status format_reader(byte_run file, bitmap *out, byte_run *exif, gesso_error *err);
format_reader read_jpeg, read_png, read_webp, read_gif;

/* Checks the size, and takes room for `channels` bytes a pixel. */
gesso_status bitmap_allocate(bitmap *b, size_t width, size_t height, size_t channels, gesso_error *err);
/* Turns a bitmap that holds RGBA into RGB, on white. */
void bitmap_flatten(bitmap *b);
/* Turns the bitmap as an EXIF block says. A block that cannot be read leaves it as it is. */
gesso_status bitmap_orient(bitmap *b, byte_run exif, gesso_error *err);

#define error_cut(err, format) error_set(err, GESSO_INVALID, "the " format " file is cut short")
#define error_damaged(err, format, reason) error_set(err, GESSO_INVALID, "the " format " file is damaged: %s", reason)

static inline bool run_holds(byte_run run, size_t offset, size_t count) {
    return offset <= run.length && count <= run.length - offset;
}

static inline size_t read_integer(const uint8_t *bytes, size_t count, bool big_endian) {
    size_t value = 0;
    for (size_t i = 0; i < count; i++) value = value << 8 | bytes[big_endian ? i : count - 1 - i];
    return value;
}
