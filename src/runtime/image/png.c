/* PNG, through libpng: every colour type and depth, interlaced or not. Samples are taken as stored, with no gamma. */
#include <png.h>
#include <string.h>

#include "runtime/image/formats.h"

enum { SIGNATURE_BYTES = 8, CHUNK_HEADER_BYTES = 8, CHUNK_FRAME_BYTES = 12 };

static gesso_status walk_chunks(byte_run file, byte_run *exif, gesso_error *err) {
    for (size_t at = SIGNATURE_BYTES, length; run_holds(file, at, CHUNK_FRAME_BYTES);
         at += CHUNK_FRAME_BYTES + length) {
        const uint8_t *type = file.data + at + 4;
        length = read_integer(file.data + at, 4, true);
        if (!run_holds(file, at + CHUNK_FRAME_BYTES, length)) break;
        if (memcmp(type, "IEND", 4) == 0) return GESSO_OK;
        if (memcmp(type, "eXIf", 4) == 0) *exif = (byte_run){file.data + at + CHUNK_HEADER_BYTES, length};
    }
    return error_cut(err, "PNG");
}

static void on_error(png_structp png, png_const_charp reason) {
    (void)error_damaged(png_get_error_ptr(png), "PNG", reason);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp reason) { (void)png, (void)reason; }

static void take_bytes(png_structp png, png_bytep to, size_t count) {
    byte_run *rest = png_get_io_ptr(png);
    if (count > rest->length) png_error(png, "a chunk runs past its end");
    memcpy(to, rest->data, count);
    *rest = (byte_run){rest->data + count, rest->length - count};
}

static gesso_status decompress(png_structp png, png_infop info, bitmap *out, gesso_error *err) {
    if (setjmp(png_jmpbuf(png))) return GESSO_INVALID;
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* bitmap_allocate checks gesso's limits instead */
    /* Text and colour profiles may inflate to any size, and change no pixel. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    const bool transparent =
        png_get_color_type(png, info) & PNG_COLOR_MASK_ALPHA || png_get_valid(png, info, PNG_INFO_tRNS);
    const size_t channels = CHANNELS + transparent;
    TRY(bitmap_allocate(out, png_get_image_width(png, info), png_get_image_height(png, info), channels, err));
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    if (png_get_rowbytes(png, info) != out->width * channels) png_error(png, "its transparency does not fit it");
    for (int pass = 0; pass < passes; pass++)
        for (size_t y = 0; y < out->height; y++) png_read_row(png, out->rgb + y * out->width * channels, NULL);
    if (transparent) bitmap_flatten(out);
    return GESSO_OK;
}

gesso_status read_png(byte_run file, bitmap *out, byte_run *exif, gesso_error *err) {
    TRY(walk_chunks(file, exif, err));
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &file, take_bytes);
    const gesso_status status = info ? decompress(png, info, out, err) : error_no_memory(err);
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}
