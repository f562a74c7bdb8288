#include "runtime/decode/key.h"

#include <string.h>

#include "base/buffer.h"
#include "base/size.h"

bool key_add(sequence_key *key, size_t first, size_t end, const uint8_t digest[DIGEST_BYTES]) {
    if (!ARRAY_RESERVE(key->parts, key->capacity, key->count + 1)) return false;
    key_part *part = key->parts + key->count++;
    for (; part > key->parts && part[-1].first > first; part--) *part = part[-1];
    *part = (key_part){.first = first, .end = end};
    memcpy(part->digest, digest, DIGEST_BYTES);
    return true;
}

static size_t first_of(const sequence_key *key, size_t index) {
    return index < key->count ? key->parts[index].first : SIZE_MAX;
}

size_t key_agreement(const sequence_key *a, const sequence_key *b, size_t length) {
    size_t i = 0;
    while (i < a->count && i < b->count && a->parts[i].end <= length &&
           memcmp(&a->parts[i], &b->parts[i], sizeof(key_part)) == 0)
        i++;
    return size_min(length, size_min(first_of(a, i), first_of(b, i)));
}
