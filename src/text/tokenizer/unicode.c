#include "text/tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/size.h"

static bool is_space(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Letters, marks, decimal and letter numbers, connectors, and the two joiners. */
static bool is_word(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           code == 0x200C || code == 0x200D;
}

size_t leading_space(const char *text, size_t length) { return utf8_leading(text, length, is_space); }

size_t trailing_space(const char *text, size_t length) { return utf8_trailing(text, length, is_space); }

bool starts_with_word(const char *text, size_t length) {
    int32_t code;
    return length && utf8_decode(text, length, &code) && is_word(code);
}

bool ends_with_word(const char *text, size_t length) {
    int32_t code;
    return length && utf8_decode_last(text, length, &code) && is_word(code);
}

/* ---- Normal forms ----
 * utf8proc_map would do all this in one call, but it orders marks by bubble sort, so a long run of them takes
 * quadratic time, and it is slow over ASCII, which no form changes. */

typedef struct {
    int32_t *codes;
    uint64_t *keys;
    size_t count, capacity, key_capacity;
} code_points;

static uint64_t combining_class(int32_t code) { return (uint64_t)utf8proc_get_property(code)->combining_class; }

static int compare_keys(const void *a, const void *b) {
    const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* Sorts each run of marks by class, keeping the order of equals. */
static bool order_marks(code_points *p) {
    enum { CODE_BITS = 21, CLASS_SHIFT = 56 };
    for (size_t start = 0, end; start < p->count; start = end + 1) {
        for (end = start; end < p->count && combining_class(p->codes[end]);) end++;
        const size_t marks = end - start;
        if (marks < 2) continue;
        if (!ARRAY_RESERVE(p->keys, p->key_capacity, marks)) return false;
        int32_t *codes = p->codes + start;
        for (size_t i = 0; i < marks; i++)
            p->keys[i] = combining_class(codes[i]) << CLASS_SHIFT | (uint64_t)i << CODE_BITS | (uint64_t)codes[i];
        qsort(p->keys, marks, sizeof *p->keys, compare_keys);
        for (size_t i = 0; i < marks; i++) codes[i] = (int32_t)(p->keys[i] & ((1U << CODE_BITS) - 1));
    }
    return true;
}

static bool decompose(code_points *p, const char *text, size_t length, bool compatible) {
    enum { LONGEST_DECOMPOSITION = 18 }; /* U+FDFA */
    const utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    p->count = 0;
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        if (!ARRAY_RESERVE(p->codes, p->capacity, p->count + LONGEST_DECOMPOSITION)) return false;
        const utf8proc_ssize_t added =
            utf8proc_decompose_char(code, p->codes + p->count, LONGEST_DECOMPOSITION, options, NULL);
        if (added < 0 || added > LONGEST_DECOMPOSITION) return false;
        p->count += (size_t)added;
    }
    return order_marks(p);
}

/* utf8proc takes U+11A7 for a Hangul final consonant and drops it. It joins nothing, so a stretch can start with it. */
static bool starts_a_stretch(const char *text) { return text[0] == '\xE1' && text[1] == '\x86' && text[2] == '\xA7'; }

void append_normal_form(buffer *out, const char *text, size_t length, bool composed, bool compatible) {
    code_points points = {0};
    for (size_t at = 0, end; at < length && !out->failed; at = end) {
        size_t start = at;
        while (start < length && (unsigned char)text[start] < 0x80) start++;
        for (end = start; end < length && (unsigned char)text[end] >= 0x80; end++)
            if (end > start && starts_a_stretch(text + end)) break;
        if (start > at && end > start) start--; /* marks join the letter before them */
        buffer_append(out, text + at, start - at);

        if (!decompose(&points, text + start, end - start, compatible)) out->failed = true;
        if (composed && points.count && !out->failed)
            points.count = (size_t)utf8proc_normalize_utf32(points.codes, (utf8proc_ssize_t)points.count,
                                                            UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (size_t i = 0; i < points.count; i++) utf8_append(out, points.codes[i]);
    }
    ARRAY_FREE(points.codes, points.capacity);
    ARRAY_FREE(points.keys, points.key_capacity);
}

void append_lowercase(buffer *out, const char *text, size_t length) {
    enum { CAPITAL_I_WITH_DOT = 0x130, COMBINING_DOT = 0x307 }; /* the one letter that lowers to two characters */
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        utf8_append(out, utf8proc_tolower(code));
        if (code == CAPITAL_I_WITH_DOT) utf8_append(out, COMBINING_DOT);
    }
}

/* ---- BERT's rules ---- */

/* The tokenizers library has Unicode 8's categories here, and three characters have changed theirs since. */
static bool is_nonspacing_mark(int32_t code) {
    return code == 0x1734 || (utf8proc_category(code) == UTF8PROC_CATEGORY_MN && code != 0x1885 && code != 0x1886);
}

void append_without_marks(buffer *out, const char *text, size_t length, bool all) {
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        const utf8proc_category_t category = utf8proc_category(code);
        const bool is_mark = category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME;
        if (all ? !is_mark : !is_nonspacing_mark(code)) utf8_append(out, code);
    }
}

void append_cleaned(buffer *out, const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        const bool is_control = utf8proc_category(code) >= UTF8PROC_CATEGORY_CC || code == REPLACEMENT_CHARACTER;
        if (!is_control || code == '\t' || code == '\n' || code == '\r') utf8_append(out, is_space(code) ? ' ' : code);
    }
}

/* The blocks that the tokenizers library counts, which leave out the start of extension E and all later extensions. */
static bool is_ideograph(int32_t code) {
    static const int32_t blocks[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
                                        {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
    for (size_t i = 0; i < COUNT(blocks) && code >= blocks[i][0]; i++)
        if (code <= blocks[i][1]) return true;
    return false;
}

void append_spaced_ideographs(buffer *out, const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        if (is_ideograph(code)) buffer_append_byte(out, ' ');
        utf8_append(out, code);
        if (is_ideograph(code)) buffer_append_byte(out, ' ');
    }
}

/* ---- The byte-level alphabet ---- */

enum { LOW_BYTES_AT = 0x100, MIDDLE_BYTES_AT = 0x121, SOFT_HYPHEN_AT = 0x143, SOFT_HYPHEN = 0xAD };

int32_t character_of_byte(unsigned char byte) {
    if (byte <= ' ') return LOW_BYTES_AT + byte;
    if (byte >= 0x7F && byte <= 0xA0) return MIDDLE_BYTES_AT + byte - 0x7F;
    return byte == SOFT_HYPHEN ? SOFT_HYPHEN_AT : byte;
}

int byte_of_character(int32_t code) {
    if (code < 0 || code > SOFT_HYPHEN_AT) return -1;
    if (code < LOW_BYTES_AT) return character_of_byte((unsigned char)code) == code ? code : -1;
    return code < MIDDLE_BYTES_AT  ? code - LOW_BYTES_AT
           : code < SOFT_HYPHEN_AT ? code - MIDDLE_BYTES_AT + 0x7F
                                   : SOFT_HYPHEN;
}
