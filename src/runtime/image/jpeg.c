/* JPEG, through libjpeg-turbo: baseline or progressive; grey, colour or CMYK. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "base/account.h"
#include "runtime/image/formats.h"

enum { MARKER = 0xFF, START_OF_IMAGE = 0xD8, START_OF_SCAN = 0xDA, APP1 = JPEG_APP0 + 1, INKS = 4 };
/* Each scan of a progressive file is a pass over all of its pixels. Encoders write about ten. */
enum { SCANS_MAX = 100 };

/* Stuffed zeros, restarts and padding have no length after them. */
static bool has_length(uint8_t code) {
    return code > 1 && code != MARKER && (code < JPEG_RST0 || code > START_OF_IMAGE);
}

static gesso_status walk_markers(byte_run file, byte_run *exif, gesso_error *err) {
    for (size_t at = 2, scans = 0; at < file.length;) {
        const uint8_t *marker = memchr(file.data + at, MARKER, file.length - at - 1);
        if (!marker) break;
        if (marker[1] == JPEG_EOI) return GESSO_OK;
        at = (size_t)(marker - file.data) + 1;
        if (!has_length(marker[1])) continue;
        const size_t length = run_holds(file, ++at, 2) ? read_integer(file.data + at, 2, true) : SIZE_MAX;
        if (!run_holds(file, at, length)) break;
        if (marker[1] == APP1 && !exif->data && length > 6 && memcmp(file.data + at + 2, "Exif", 4) == 0)
            *exif = (byte_run){file.data + at + 2, length - 2};
        if (marker[1] == START_OF_SCAN && ++scans > SCANS_MAX)
            return error_set(err, GESSO_UNSUPPORTED, "the JPEG file has more than %d scans", SCANS_MAX);
        at += length;
    }
    return error_cut(err, "JPEG");
}

typedef struct {
    struct jpeg_decompress_struct state;
    struct jpeg_error_mgr errors;
    jmp_buf escape;
} jpeg_reader;

static void on_error(j_common_ptr state) { longjmp(((jpeg_reader *)state)->escape, 1); }

/* libjpeg warns of lost pixels, and fills them in with grey. Its other warnings are of harmless oddities. */
static void on_message(j_common_ptr state, int level) {
    const int code = state->err->msg_code;
    if (level < 0 &&
        (code == JWRN_HIT_MARKER || code == JWRN_JPEG_EOF || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC))
        on_error(state);
}

/* Adobe's files, which are nearly all, store each ink inverted. */
static void inks_to_rgb(bitmap *b, bool inverted) {
    const unsigned flip = inverted ? 0 : 255;
    const uint8_t *from = b->rgb;
    for (uint8_t *to = b->rgb, *end = to + b->width * b->height * CHANNELS; to < end; from += INKS) {
        const unsigned light = from[INKS - 1] ^ flip;
        for (size_t c = 0; c < CHANNELS; c++) *to++ = (uint8_t)(((from[c] ^ flip) * light + 127) / 255);
    }
}

static gesso_status decompress(jpeg_reader *reader, byte_run file, bitmap *out, gesso_error *err) {
    struct jpeg_decompress_struct *state = &reader->state;
    if (setjmp(reader->escape)) {
        char reason[JMSG_LENGTH_MAX];
        reader->errors.format_message((j_common_ptr)state, reason);
        return reader->errors.msg_code == JERR_OUT_OF_MEMORY ? error_no_memory(err)
                                                             : error_damaged(err, "JPEG", reason);
    }
    jpeg_create_decompress(state);
    jpeg_mem_src(state, file.data, file.length);
    jpeg_read_header(state, TRUE);
    const size_t channels = state->num_components == INKS ? INKS : CHANNELS;
    state->out_color_space = channels == INKS ? JCS_CMYK : JCS_RGB;
    TRY(bitmap_allocate(out, state->image_width, state->image_height, channels, err));
    /* A progressive file's coefficients are all kept until its last scan. */
    for (int i = 0; i < state->num_components && jpeg_has_multiple_scans(state); i++) {
        const jpeg_component_info *c = &state->comp_info[i];
        if (!account_charge((size_t)c->width_in_blocks * c->height_in_blocks * sizeof(JBLOCK)))
            return error_no_memory(err);
    }
    jpeg_start_decompress(state);
    while (state->output_scanline < state->output_height)
        jpeg_read_scanlines(state, &(JSAMPROW){out->rgb + state->output_scanline * out->width * channels}, 1);
    if (channels == INKS) inks_to_rgb(out, state->saw_Adobe_marker);
    return GESSO_OK;
}

gesso_status read_jpeg(byte_run file, bitmap *out, byte_run *exif, gesso_error *err) {
    TRY(walk_markers(file, exif, err));
    jpeg_reader reader = {0};
    reader.state.err = jpeg_std_error(&reader.errors);
    reader.errors.error_exit = on_error;
    reader.errors.emit_message = on_message;
    const gesso_status status = decompress(&reader, file, out, err);
    jpeg_destroy_decompress(&reader.state);
    return status;
}
