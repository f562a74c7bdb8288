/* Cameras store pixels as the sensor saw them, and note in EXIF which way is up. */
#include <stdlib.h>
#include <string.h>

#include "runtime/image/formats.h"

enum { UPRIGHT = 1, ORIENTATIONS = 8, ORIENTATION_TAG = 0x0112, ENTRY_BYTES = 12, TYPE_LONG = 4 };

/* An EXIF block is a TIFF header, whose first directory has the tag. */
static size_t read_orientation(byte_run exif) {
    static const char preamble[] = "Exif\0"; /* JPEG has it, and some writers of the other formats copy that */
    if (run_holds(exif, 0, sizeof preamble) && memcmp(exif.data, preamble, sizeof preamble) == 0)
        exif = (byte_run){exif.data + sizeof preamble, exif.length - sizeof preamble};
    if (!run_holds(exif, 0, 8)) return UPRIGHT;
    const bool big_endian = exif.data[0] == 'M';
    const size_t directory = read_integer(exif.data + 4, 4, big_endian);
    const size_t entries = run_holds(exif, directory, 2) ? read_integer(exif.data + directory, 2, big_endian) : 0;
    for (size_t i = 0, at = directory + 2; i < entries && run_holds(exif, at, ENTRY_BYTES); i++, at += ENTRY_BYTES) {
        const uint8_t *entry = exif.data + at;
        if (read_integer(entry, 2, big_endian) == ORIENTATION_TAG)
            return read_integer(entry + 8, read_integer(entry + 2, 2, big_endian) == TYPE_LONG ? 4 : 2, big_endian);
    }
    return UPRIGHT;
}

gesso_status bitmap_orient(bitmap *b, byte_run exif, gesso_error *err) {
    const size_t orientation = read_orientation(exif);
    if (orientation <= UPRIGHT || orientation > ORIENTATIONS) return GESSO_OK;
    /* The stored axes are mirrored first, and then swapped. */
    static const struct {
        bool mirror_x, mirror_y, swap;
    } turns[ORIENTATIONS + 1] = {[2] = {1, 0, 0}, {1, 1, 0}, {0, 1, 0}, {0, 0, 1}, {0, 1, 1}, {1, 1, 1}, {1, 0, 1}};
    const bool swap = turns[orientation].swap;
    bitmap upright;
    TRY(bitmap_allocate(&upright, swap ? b->height : b->width, swap ? b->width : b->height, CHANNELS, err));
    for (size_t y = 0; y < b->height; y++)
        for (size_t x = 0; x < b->width; x++) {
            const size_t across = turns[orientation].mirror_x ? b->width - 1 - x : x;
            const size_t down = turns[orientation].mirror_y ? b->height - 1 - y : y;
            const size_t to = swap ? across * upright.width + down : down * upright.width + across;
            memcpy(upright.rgb + to * CHANNELS, b->rgb + (y * b->width + x) * CHANNELS, CHANNELS);
        }
    free(b->rgb);
    *b = upright;
    return GESSO_OK;
}
