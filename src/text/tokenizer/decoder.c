#include "text/tokenizer/decoder.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

typedef struct {
    pattern replaced; /* a literal, if any */
    const char *replacement;
    size_t replacement_length;
    const char *word_prefix; /* of a WordPiece token that continues a word; or NULL */
    size_t word_prefix_length;
    bool joins_punctuation;
    bool byte_level, byte_fallback, drops_first_space;
    bool fused; /* the steps so far have joined the tokens into one text */
} decoder;

static gesso_status check_token_by_token(const decoder *d, gesso_error *err) {
    return d->fused ? error_set(err, GESSO_UNSUPPORTED, "it is not supported after the tokens are joined") : GESSO_OK;
}

static gesso_status set_replacement(decoder *d, const json_t *from, const json_t *to, gesso_error *err) {
    TRY(check_token_by_token(d, err));
    if (d->replaced.literal || d->byte_fallback || !json_string_length(from))
        return error_set(err, GESSO_UNSUPPORTED, "only one replacement is supported, of a string, as the first step");
    d->replaced = (pattern){.literal = json_string_value(from), .literal_length = json_string_length(from)};
    d->replacement = json_is_string(to) ? json_string_value(to) : " ";
    d->replacement_length = json_is_string(to) ? json_string_length(to) : 1;
    return GESSO_OK;
}

static gesso_status read_replace(void *d, const json_t *step, gesso_error *err) {
    return set_replacement(d, json_member(json_member(step, "pattern"), "String"), json_member(step, "content"), err);
}

static gesso_status read_metaspace(void *stage, const json_t *step, gesso_error *err) {
    decoder *d = stage;
    d->drops_first_space = metaspace_prepends(step);
    return set_replacement(d, json_member(step, "replacement"), NULL, err);
}

static gesso_status read_byte_level(void *stage, const json_t *step, gesso_error *err) {
    (void)step;
    decoder *d = stage;
    TRY(check_token_by_token(d, err));
    d->byte_level = d->fused = true;
    return GESSO_OK;
}

static gesso_status read_byte_fallback(void *stage, const json_t *step, gesso_error *err) {
    (void)step;
    decoder *d = stage;
    d->byte_fallback = true;
    return check_token_by_token(d, err);
}

static gesso_status read_wordpiece(void *stage, const json_t *step, gesso_error *err) {
    decoder *d = stage;
    TRY(check_token_by_token(d, err));
    d->drops_first_space = true;
    d->joins_punctuation = member_flag(step, "cleanup", true);
    return member_text(step, "prefix", &d->word_prefix, &d->word_prefix_length, err);
}

static gesso_status read_fuse(void *stage, const json_t *step, gesso_error *err) {
    (void)step, (void)err;
    ((decoder *)stage)->fused = true;
    return GESSO_OK;
}

static gesso_status read_strip(void *stage, const json_t *step, gesso_error *err) {
    decoder *d = stage;
    const json_int_t start = json_number(step, "start");
    if (!d->fused || !member_is(step, "content", " ") || start < 0 || start > 1 || json_number(step, "stop"))
        return error_set(err, GESSO_UNSUPPORTED,
                         "only the stripping of one space from the start of the text is supported");
    d->drops_first_space |= start == 1;
    return GESSO_OK;
}

/* The byte that a spelling such as <0x0A> stands for, or -1. */
static int fallback_byte(const buffer *spelling) {
    const char *text = spelling->data;
    const bool is_byte = spelling->length == 6 && !memcmp(text, "<0x", 3) && isxdigit((unsigned char)text[3]) &&
                         isxdigit((unsigned char)text[4]) && text[5] == '>';
    return is_byte ? (int)strtol(text + 3, NULL, 16) : -1;
}

/* A spelling with a character outside the byte-level alphabet, as added tokens have, is plain text and stays so. */
static void unspell_bytes(buffer *spelling) {
    int32_t code;
    for (size_t at = 0; at < spelling->length;) {
        at += utf8_decode(spelling->data + at, spelling->length - at, &code);
        if (byte_of_character(code) < 0) return;
    }
    size_t bytes = 0;
    for (size_t at = 0; at < spelling->length;) {
        at += utf8_decode(spelling->data + at, spelling->length - at, &code);
        spelling->data[bytes++] = (char)byte_of_character(code);
    }
    buffer_truncate(spelling, bytes);
}

static bool has_prefix(const char *spelling, size_t length, const char *prefix, size_t prefix_length) {
    return length >= prefix_length && memcmp(spelling, prefix, prefix_length) == 0;
}

/* A token that opens a word gets a space before it. */
static void append_wordpiece(const decoder *d, const char *spelling, size_t length, buffer *out) {
    static const char *const clinging[] = {".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"};
    const bool continues = has_prefix(spelling, length, d->word_prefix, d->word_prefix_length);
    bool spaced = !continues;
    for (size_t i = 0; d->joins_punctuation && i < COUNT(clinging); i++)
        spaced &= !has_prefix(spelling, length, clinging[i], strlen(clinging[i]));
    if (spaced) buffer_append_byte(out, ' ');
    const size_t skipped = continues ? d->word_prefix_length : 0;
    buffer_append(out, spelling + skipped, length - skipped);
}

static gesso_status decode_token(const decoder *d, const char *spelling, size_t length, buffer *out, gesso_error *err) {
    buffer_truncate(out, 0);
    if (d->replaced.literal) {
        pattern_search search = {.pattern = &d->replaced, .text = spelling, .length = length};
        TRY(pattern_replace(&search, d->replacement, d->replacement_length, out, err));
    } else if (d->word_prefix) {
        append_wordpiece(d, spelling, length, out);
    } else {
        buffer_append(out, spelling, length);
    }
    const int byte = d->byte_fallback ? fallback_byte(out) : -1;
    if (byte >= 0) {
        buffer_truncate(out, 0);
        buffer_append_byte(out, (char)byte);
    } else if (d->byte_level) {
        unspell_bytes(out);
    }
    return out->failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status decode_spellings(const json_t *tree, const string_table *spellings, string_table *bytes,
                              bool *drops_first_space, gesso_error *err) {
    static const step_reader readers[] = {
        {"ByteFallback", read_byte_fallback}, {"ByteLevel", read_byte_level}, {"Fuse", read_fuse},
        {"Metaspace", read_metaspace},        {"Replace", read_replace},      {"Strip", read_strip},
        {"WordPiece", read_wordpiece},
    };
    decoder d = {0};
    if (!json_member(tree, "decoder"))
        return error_set(err, GESSO_UNSUPPORTED, "a tokenizer without a decoder is not supported");
    TRY(read_stage(tree, &(stage_format){"decoder", "decoders", readers, COUNT(readers)}, &d, err));
    *drops_first_space = d.drops_first_space;

    gesso_status status = GESSO_OK;
    buffer token = {0};
    for (int32_t id = 0; (size_t)id < spellings->count && status == GESSO_OK; id++) {
        size_t length;
        const char *spelling = string_table_get(spellings, id, &length);
        status = decode_token(&d, spelling, length, &token, err);
        if (status == GESSO_OK && !string_table_set(bytes, id, token.data, token.length)) status = error_no_memory(err);
    }
    buffer_free(&token);
    return status;
}
