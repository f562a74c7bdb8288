#include "text/tokenizer/charsmap.h"

#include <string.h>

#include "base/data_url.h"
#include "base/utf8.h"

/* Word 0 is the trie's size in bytes, and its units follow. */
static uint32_t word_at(const charsmap *map, size_t index) {
    uint32_t word;
    memcpy(&word, map->bytes.data + index * sizeof word, sizeof word);
    return word;
}

static size_t replacements_at(const charsmap *map) { return (1 + map->unit_count) * sizeof(uint32_t); }

gesso_status charsmap_read(const char *base64, size_t length, charsmap *out, gesso_error *err) {
    TRY(base64_append_decoded(&out->bytes, base64, length, err));
    if (out->bytes.length >= sizeof(uint32_t)) out->unit_count = word_at(out, 0) / sizeof(uint32_t);
    const size_t start = replacements_at(out);
    if (!out->unit_count || start > out->bytes.length ||
        !utf8_is_valid(out->bytes.data + start, out->bytes.length - start))
        return error_set(err, GESSO_INVALID, "\"precompiled_charsmap\" is damaged");
    return GESSO_OK;
}

/* A unit has a label in its low byte, then a bit that says that a key ends here, and the offset of its children. The
 * first child of such a unit is a leaf, which has the top bit set and the replacement's place in the others. */
static const uint32_t IS_LEAF = 1U << 31, ENDS_KEY = 1U << 8, WIDE_OFFSET = 1U << 9;

static uint32_t unit_at(const charsmap *map, size_t index) {
    return index < map->unit_count ? word_at(map, 1 + index) : UINT32_MAX;
}

static size_t children_of(uint32_t unit) { return (size_t)(unit >> 10) << (unit & WIDE_OFFSET ? 8 : 0); }

/* The replacement for the shortest key that starts the text, or NULL. */
static const char *find_replacement(const charsmap *map, const char *text, size_t length) {
    size_t node = children_of(unit_at(map, 0));
    for (size_t i = 0; i < length && text[i]; i++) {
        const uint32_t unit = unit_at(map, node ^= (unsigned char)text[i]);
        if ((unit & (IS_LEAF | 0xFF)) != (unsigned char)text[i]) return NULL;
        node ^= children_of(unit);
        if (!(unit & ENDS_KEY)) continue;
        const size_t at = replacements_at(map) + (unit_at(map, node) & ~IS_LEAF);
        return at < map->bytes.length && !utf8_is_continuation(map->bytes.data[at]) ? map->bytes.data + at : NULL;
    }
    return NULL;
}

static size_t grapheme_length(const char *text, size_t length) {
    int32_t previous, code, state = 0;
    size_t end = utf8_decode(text, length, &previous);
    for (size_t bytes; end < length; end += bytes, previous = code) {
        bytes = utf8_decode(text + end, length - end, &code);
        if (utf8proc_grapheme_break_stateful(previous, code, &state)) break;
    }
    return end;
}

/* The tokenizers library looks a short grapheme up as a whole, and otherwise each of its characters. A key that only
 * starts the grapheme replaces all of it. SentencePiece does not do that, but models were tuned on this. */
void charsmap_apply(const charsmap *map, const char *text, size_t length, buffer *out) {
    enum { SHORT_GRAPHEME = 5 };
    for (size_t at = 0; at < length;) {
        const size_t end = at + grapheme_length(text + at, length - at);
        const char *whole = end - at <= SHORT_GRAPHEME ? find_replacement(map, text + at, end - at) : NULL;
        if (whole) {
            buffer_append_string(out, whole);
            at = end;
        }
        for (size_t bytes; at < end; at += bytes) {
            bytes = utf8_decode(text + at, end - at, &(int32_t){0});
            const char *replacement = find_replacement(map, text + at, bytes);
            buffer_append(out, replacement ? replacement : text + at, replacement ? strlen(replacement) : bytes);
        }
    }
}
