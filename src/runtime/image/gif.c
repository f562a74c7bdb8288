/* GIF, through giflib: the first frame, a line at a time. */
#include <gif_lib.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/image/formats.h"

enum { EXTENSION = '!', FRAME = ',', SCREEN_BYTES = 13, FRAME_HEADER_BYTES = 10 };

static size_t palette_bytes(uint8_t flags) { return flags & 0x80 ? (size_t)CHANNELS << ((flags & 7) + 1) : 0; }

/* Some encoders leave the trailer out, so a file may also end after a frame. */
static gesso_status walk_blocks(byte_run file, gesso_error *err) {
    size_t at = file.length < SCREEN_BYTES ? SIZE_MAX : SCREEN_BYTES + palette_bytes(file.data[10]);
    bool after_frame = false;
    while (at < file.length && (file.data[at] == EXTENSION || file.data[at] == FRAME)) {
        after_frame = file.data[at] == FRAME;
        if (after_frame && !run_holds(file, at, FRAME_HEADER_BYTES)) return error_cut(err, "GIF");
        at += after_frame ? FRAME_HEADER_BYTES + palette_bytes(file.data[at + FRAME_HEADER_BYTES - 1]) + 1 : 2;
        while (at < file.length && file.data[at]) at += 1 + (size_t)file.data[at];
        at++;
    }
    return at < file.length || (at == file.length && after_frame) ? GESSO_OK : error_cut(err, "GIF");
}

static int take_bytes(GifFileType *gif, GifByteType *to, int wanted) {
    byte_run *rest = gif->UserData;
    const size_t count = size_min((size_t)wanted, rest->length);
    memcpy(to, rest->data, count);
    *rest = (byte_run){rest->data + count, rest->length - count};
    return (int)count;
}

static gesso_status failure(int code, gesso_error *err) {
    const char *reason = GifErrorString(code);
    return error_damaged(err, "GIF", reason ? reason : "it has no frame");
}

static bool read_extension(GifFileType *gif, int *transparent) {
    int kind;
    GifByteType *block;
    GraphicsControlBlock control;
    if (!DGifGetExtension(gif, &kind, &block)) return false;
    if (kind == GRAPHICS_EXT_FUNC_CODE && block && DGifExtensionToGCB(block[0], block + 1, &control))
        *transparent = control.TransparentColor;
    while (block)
        if (!DGifGetExtensionNext(gif, &block)) return false;
    return true;
}

static bool find_first_frame(GifFileType *gif, int *transparent) {
    GifRecordType record;
    while (DGifGetRecordType(gif, &record)) {
        if (record != EXTENSION_RECORD_TYPE) return record == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif);
        if (!read_extension(gif, transparent)) break;
    }
    return false;
}

static bool draw_line(GifFileType *gif, int transparent, GifPixelType *line, uint8_t *to) {
    const ColorMapObject *palette = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
    if (!DGifGetLine(gif, line, gif->Image.Width)) return false;
    for (int x = 0; x < gif->Image.Width; x++, to += CHANNELS) {
        if (line[x] == transparent) continue;
        const GifColorType c = palette && line[x] < palette->ColorCount ? palette->Colors[line[x]] : (GifColorType){0};
        to[0] = c.Red, to[1] = c.Green, to[2] = c.Blue;
    }
    return true;
}

static bool draw_frame(GifFileType *gif, int transparent, GifPixelType *line, bitmap *out) {
    static const struct {
        int first, step;
    } passes[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}}; /* a plain frame's, then an interlaced one's */
    const GifImageDesc *frame = &gif->Image;
    uint8_t *corner = out->rgb + ((size_t)frame->Top * out->width + (size_t)frame->Left) * CHANNELS;
    for (size_t pass = frame->Interlace; pass < (frame->Interlace ? COUNT(passes) : 1); pass++)
        for (int y = passes[pass].first; y < frame->Height; y += passes[pass].step)
            if (!draw_line(gif, transparent, line, corner + (size_t)y * out->width * CHANNELS)) return false;
    return true;
}

static gesso_status decompress(GifFileType *gif, bitmap *out, gesso_error *err) {
    int transparent = NO_TRANSPARENT_COLOR;
    if (!find_first_frame(gif, &transparent)) return failure(gif->Error, err);
    const GifImageDesc *frame = &gif->Image;
    if (!frame->Width || !frame->Height) return error_damaged(err, "GIF", "its first frame is empty");
    TRY(bitmap_allocate(out, size_max((size_t)gif->SWidth, (size_t)frame->Left + (size_t)frame->Width),
                        size_max((size_t)gif->SHeight, (size_t)frame->Top + (size_t)frame->Height), CHANNELS, err));
    memset(out->rgb, 255, out->width * out->height * CHANNELS);
    GifPixelType *line = malloc((size_t)frame->Width);
    if (!line) return error_no_memory(err);
    const bool drawn = draw_frame(gif, transparent, line, out);
    free(line);
    return drawn ? GESSO_OK : failure(gif->Error, err);
}

gesso_status read_gif(byte_run file, bitmap *out, byte_run *exif, gesso_error *err) {
    (void)exif;
    TRY(walk_blocks(file, err));
    int code = 0;
    GifFileType *gif = DGifOpen(&file, take_bytes, &code);
    if (!gif) return failure(code, err);
    const gesso_status status = decompress(gif, out, err);
    DGifCloseFile(gif, &code);
    return status;
}
