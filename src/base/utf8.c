#include "base/utf8.h"

#include <string.h>

enum { REPLACEMENT_CHARACTER = 0xFFFD };

size_t utf8_decode(const char *text, size_t length, int32_t *code) {
    const unsigned char *bytes = (const unsigned char *)text, lead = bytes[0];
    *code = lead < 0x80 ? lead : UTF8_ILL_FORMED;
    if (lead < 0xC2 || lead > 0xF4) return 1;

    /* The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF (Unicode, table 3-7). */
    const size_t width = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    unsigned char low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int32_t value = lead & (0x7F >> width);
    for (size_t i = 1; i < width; i++, low = 0x80, high = 0xBF) {
        if (i == length) *code = UTF8_INCOMPLETE;
        if (i == length || bytes[i] < low || bytes[i] > high) return i;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code = value;
    return width;
}

size_t utf8_decode_last(const char *text, size_t length, int32_t *code) {
    size_t start = length - 1;
    while (start && utf8_is_continuation(text[start])) start--;
    return utf8_decode(text + start, length - start, code);
}

size_t utf8_encode(int32_t code, char out[4]) {
    static const unsigned char lead_marks[] = {0, 0x00, 0xC0, 0xE0, 0xF0};
    const size_t width = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = width - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(lead_marks[width] | code);
    return width;
}

void utf8_append(buffer *out, int32_t code) {
    char bytes[4];
    buffer_append(out, bytes, utf8_encode(code, bytes));
}

size_t utf8_valid_prefix(const char *text, size_t length) {
    size_t at = 0;
    while (at < length) {
        int32_t code = 0;
        const size_t width = (unsigned char)text[at] < 0x80 ? 1 : utf8_decode(text + at, length - at, &code);
        if (code < 0) break;
        at += width;
    }
    return at;
}

void utf8_append_repaired(buffer *out, const char *text, size_t length) {
    utf8_stream stream = {0};
    utf8_stream_push(&stream, text, length, out);
    utf8_stream_flush(&stream, out);
}

/* Finishes the held character, or finds that it is ill-formed. Returns how many of `bytes` that took. */
static size_t continue_held(utf8_stream *stream, const char *bytes, size_t length, buffer *out) {
    size_t taken = 0;
    while (stream->held_length && taken < length) {
        int32_t code;
        stream->held[stream->held_length++] = bytes[taken];
        utf8_decode(stream->held, stream->held_length, &code);
        if (code != UTF8_ILL_FORMED) taken++; /* a byte that does not fit starts what follows */
        if (code == UTF8_INCOMPLETE) continue;
        utf8_append(out, code < 0 ? REPLACEMENT_CHARACTER : code);
        stream->held_length = 0;
    }
    return taken;
}

void utf8_stream_push(utf8_stream *stream, const char *bytes, size_t length, buffer *out) {
    size_t at = continue_held(stream, bytes, length, out);
    while (at < length) {
        const size_t valid = utf8_valid_prefix(bytes + at, length - at);
        buffer_append(out, bytes + at, valid);
        at += valid;
        if (at == length) break;

        int32_t code;
        const size_t width = utf8_decode(bytes + at, length - at, &code);
        if (code == UTF8_INCOMPLETE) {
            memcpy(stream->held, bytes + at, width);
            stream->held_length = width;
        } else {
            utf8_append(out, REPLACEMENT_CHARACTER);
        }
        at += width;
    }
}

void utf8_stream_flush(utf8_stream *stream, buffer *out) {
    if (stream->held_length) utf8_append(out, REPLACEMENT_CHARACTER);
    stream->held_length = 0;
}
