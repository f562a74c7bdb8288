/* UTF-8, through utf8proc: reading, writing, measuring and repairing it. Ill-formed bytes are replaced as Unicode
 * recommends, one U+FFFD for each maximal subpart, which is also what Python and Rust do. */
#pragma once

#include <stdint.h>
#include <utf8proc.h>

#include "base/buffer.h"

enum {
    UTF8_ILL_FORMED = -1,
    UTF8_INCOMPLETE = -2, /* the text ends inside a character */
    REPLACEMENT_CHARACTER = 0xFFFD,
};

/* Reads the character at the start of `text`, whose `length` is not 0, and returns the bytes it takes: at least 1.
 * *code is its code point, or one of the two negative values above. */
size_t utf8_decode(const char *text, size_t length, int32_t *code);
/* The same for the character at the end of well-formed text. */
size_t utf8_decode_last(const char *text, size_t length, int32_t *code);
/* Writes a code point and returns its length in bytes. */
static inline size_t utf8_encode(int32_t code, char out[4]) {
    *out = (char)code; /* the tokenizer writes a character for each byte of its input, and most are ASCII */
    return code < 0x80 ? 1 : (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)out);
}
void utf8_append(buffer *out, int32_t code);

/* The length of the longest prefix that is whole, well-formed characters. */
size_t utf8_valid_prefix(const char *text, size_t length);
static inline bool utf8_is_valid(const char *text, size_t length) { return utf8_valid_prefix(text, length) == length; }
static inline bool utf8_is_continuation(char byte) { return ((unsigned char)byte & 0xC0) == 0x80; }

/* The number of characters in well-formed text. */
size_t utf8_count(const char *text, size_t length);
/* The bytes that the first `characters` take, or all of `length` if there are fewer. */
size_t utf8_offset(const char *text, size_t length, size_t characters);
/* The bytes at the start, and at the end, of well-formed text whose characters all pass `test`. */
size_t utf8_leading(const char *text, size_t length, bool (*test)(int32_t code));
size_t utf8_trailing(const char *text, size_t length, bool (*test)(int32_t code));

/* Case folding that maps one character to one. It goes by way of upper case, so that both Greek sigmas fold alike. */
static inline int32_t utf8_fold(int32_t code) {
    if (code < 0x80) return code >= 'A' && code <= 'Z' ? code + ('a' - 'A') : code;
    return utf8proc_tolower(utf8proc_toupper(code));
}

/* Appends `text` with U+FFFD in place of what is ill-formed or cut short. */
void utf8_append_repaired(buffer *out, const char *text, size_t length);

/* Repairs text that arrives in pieces, holding back a character until it is whole. Starts as {0}. The result does not
 * depend on where the pieces were cut. */
typedef struct {
    char held[4];
    size_t held_length;
} utf8_stream;

void utf8_stream_push(utf8_stream *stream, const char *bytes, size_t length, buffer *out);
/* Ends the text: a character left unfinished becomes U+FFFD. The stream can then be used again. */
void utf8_stream_flush(utf8_stream *stream, buffer *out);
