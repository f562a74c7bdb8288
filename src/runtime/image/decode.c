/* Tells the formats apart by their first bytes, and holds what their readers share. */
#include <stdlib.h>

#include "base/account.h"
#include "base/size.h"
#include "runtime/image/formats.h"

static const struct {
    const char *signature; /* '?' stands for any byte */
    format_reader *read;
} formats[] = {
    {"\xFF\xD8\xFF", read_jpeg},
    {"\x89PNG\r\n\x1A\n", read_png},
    {"RIFF????WEBP", read_webp},
    {"GIF8?a", read_gif},
};

static bool starts_with(byte_run file, const char *signature) {
    for (size_t i = 0; signature[i]; i++)
        if (i == file.length || (signature[i] != '?' && file.data[i] != (uint8_t)signature[i])) return false;
    return true;
}

static gesso_status decode(byte_run file, bitmap *out, gesso_error *err) {
    if (!file.length) return error_set(err, GESSO_INVALID, "the image is empty");
    for (size_t i = 0; i < COUNT(formats); i++) {
        if (!starts_with(file, formats[i].signature)) continue;
        byte_run exif = {0};
        TRY(formats[i].read(file, out, &exif, err));
        return bitmap_orient(out, exif, err);
    }
    return error_set(err, GESSO_UNSUPPORTED, "the image is not JPEG, PNG, WebP or GIF; convert it to one of them");
}

gesso_status bitmap_decode(const void *bytes, size_t length, bitmap *out, gesso_error *err) {
    *out = (bitmap){0};
    const gesso_status status = decode((byte_run){bytes, length}, out, err);
    if (status == GESSO_OK) return GESSO_OK;
    free(out->rgb);
    *out = (bitmap){0};
    return status;
}

gesso_status bitmap_allocate(bitmap *b, size_t width, size_t height, size_t channels, gesso_error *err) {
    if (!width || !height) return error_set(err, GESSO_INVALID, "the image has no pixels");
    if (width > BITMAP_SIDE_MAX || height > BITMAP_SIDE_MAX || width * height > BITMAP_PIXELS_MAX)
        return error_set(err, GESSO_INVALID,
                         "the image is %zu x %zu; the limit is %d pixels, and %d on a side. Scale it down", width,
                         height, BITMAP_PIXELS_MAX, BITMAP_SIDE_MAX);
    if (!account_charge(width * height * channels)) return error_no_memory(err);
    *b = (bitmap){width, height, calloc(width * height, channels)};
    return b->rgb ? GESSO_OK : error_no_memory(err);
}

void bitmap_flatten(bitmap *b) {
    const uint8_t *from = b->rgb;
    for (uint8_t *to = b->rgb, *end = to + b->width * b->height * CHANNELS; to < end; from += CHANNELS + 1) {
        const unsigned alpha = from[CHANNELS];
        for (size_t c = 0; c < CHANNELS; c++) *to++ = (uint8_t)((from[c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}
