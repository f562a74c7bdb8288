#include "workbench/wiki/git_pack.h"

#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { ID_BYTES = 20, IDS_OFFSET = 8 + 256 * 4, DELTA_BY_OFFSET = 6, DELTA_BY_ID = 7, LONGEST_CHAIN = 4096 };

static uint64_t word_at(int file, uint64_t offset) {
    uint32_t word = 0;
    return pread(file, &word, sizeof word, (off_t)offset) == sizeof word ? be32toh(word) : 0;
}

/* The object's offset in the pack, or 0. After the sorted ids come their checksums, offsets, and offsets past 2 GB. */
static uint64_t find_object(int index, const uint8_t *id) {
    const uint64_t count = word_at(index, IDS_OFFSET - 4), offsets = IDS_OFFSET + count * (ID_BYTES + 4);
    for (uint64_t low = 0, high = count; low < high;) {
        const uint64_t middle = (low + high) / 2;
        uint8_t other[ID_BYTES];
        if (pread(index, other, ID_BYTES, (off_t)(IDS_OFFSET + middle * ID_BYTES)) != ID_BYTES) break;
        const int order = memcmp(id, other, ID_BYTES);
        if (order < 0) high = middle;
        if (order > 0) low = middle + 1;
        if (order) continue;
        const uint64_t offset = word_at(index, offsets + 4 * middle),
                       far = offsets + 4 * count + 8 * (offset & INT32_MAX);
        return offset >> 31 ? word_at(index, far) << 32 | word_at(index, far + 4) : offset;
    }
    return 0;
}

/* Adds an entry's unpacked bytes, and returns the offset of its base, or 0. */
static uint64_t add_entry(int index, int pack, uint64_t offset, size_t *total) {
    uint8_t header[8 + ID_BYTES] = {0};
    if (pread(pack, header, sizeof header, (off_t)offset) <= 0) return 0;
    const uint8_t *next = header;
    const int type = *next >> 4 & 7;
    size_t bytes = *next & 15;
    for (int shift = 4; *next++ & 128 && shift < 46; shift += 7) bytes |= (size_t)(*next & 127) << shift;
    *total += bytes;
    if (type != DELTA_BY_OFFSET) return type == DELTA_BY_ID ? find_object(index, next) : 0;
    uint64_t back = *next & 127;
    while (*next++ & 128 && back < offset && next < header + sizeof header) back = (back + 1) << 7 | (*next & 127);
    return back < offset ? offset - back : 0;
}

size_t pack_chain_bytes(const char *index_path, const git_oid *object) {
    char path[PATH_MAX + 1];
    snprintf(path, sizeof path, "%.*s.pack", (int)(strlen(index_path) - strlen(".idx")), index_path);
    const int index = open(index_path, O_RDONLY | O_CLOEXEC), pack = open(path, O_RDONLY | O_CLOEXEC);
    size_t total = 0;
    uint64_t offset = word_at(index, 4) == 2 ? find_object(index, object->id) : 0;
    for (int depth = 0; offset && depth < LONGEST_CHAIN; depth++) offset = add_entry(index, pack, offset, &total);
    if (index >= 0) close(index);
    if (pack >= 0) close(pack);
    return total;
}
