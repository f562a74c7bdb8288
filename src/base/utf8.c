#include "base/utf8.h"

#include <string.h>

static utf8proc_ssize_t iterate(const char *text, size_t length, int32_t *code) {
    return utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, code);
}

/* Whether further bytes could make these a character. utf8proc does not tell a text that is cut short from one that is
 * wrong, so this tries the lowest and the highest continuation byte, one of which fits every unfinished character. */
static bool could_continue(const char *text, size_t length) {
    char low[] = "\x80\x80\x80\x80", high[] = "\xBF\xBF\xBF\xBF";
    int32_t code;
    return iterate(memcpy(low, text, length), 4, &code) > 0 || iterate(memcpy(high, text, length), 4, &code) > 0;
}

size_t utf8_decode(const char *text, size_t length, int32_t *code) {
    const utf8proc_ssize_t width = (*code = (unsigned char)*text) < 0x80 ? 1 : iterate(text, length, code);
    if (width > 0) return (size_t)width;
    size_t subpart = 0;
    while (subpart < length && could_continue(text, subpart + 1)) subpart++;
    *code = subpart == length ? UTF8_INCOMPLETE : UTF8_ILL_FORMED;
    return subpart ? subpart : 1;
}

size_t utf8_decode_last(const char *text, size_t length, int32_t *code) {
    size_t start = length - 1;
    while (start && utf8_is_continuation(text[start])) start--;
    return utf8_decode(text + start, length - start, code);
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

size_t utf8_count(const char *text, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) count += !utf8_is_continuation(text[i]);
    return count;
}

size_t utf8_offset(const char *text, size_t length, size_t characters) {
    size_t at = 0;
    while (at < length && (utf8_is_continuation(text[at]) || characters--)) at++;
    return at;
}

size_t utf8_leading(const char *text, size_t length, bool (*test)(int32_t code)) {
    size_t at = 0, width = 0;
    for (int32_t code; at < length && (width = utf8_decode(text + at, length - at, &code)) && test(code);) at += width;
    return at;
}

size_t utf8_trailing(const char *text, size_t length, bool (*test)(int32_t code)) {
    size_t end = length, width = 0;
    for (int32_t code; end && (width = utf8_decode_last(text, end, &code)) && test(code);) end -= width;
    return length - end;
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
