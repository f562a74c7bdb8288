#include "text/reply/literal.h"

#include <ctype.h>

#include "base/size.h"
#include "base/utf8.h"

enum { MAX_DEPTH = 128, REPLACEMENT = 0xFFFD };

static const char gemma_quote[] = "<|\"|>";

void literal_write_string(const char *text, size_t length, buffer *json) {
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    buffer_append_byte(json, '"');
    for (size_t i = 0; i < length; i++) {
        const char *known = memchr(escaped, text[i], sizeof escaped - 1);
        if (known)
            buffer_printf(json, "\\%c", letters[known - escaped]);
        else if ((unsigned char)text[i] < ' ')
            buffer_printf(json, "\\u%04x", (unsigned)text[i]);
        else
            buffer_append_byte(json, text[i]);
    }
    buffer_append_byte(json, '"');
}

bool take_string_until(cursor *c, const char *ending, buffer *out) {
    const char *found = memmem(c->at, (size_t)(c->end - c->at), ending, strlen(ending));
    c->inside_string = !found;
    if (!found) return false;
    buffer_append(out, c->at, (size_t)(found - c->at));
    c->at = found + strlen(ending);
    return true;
}

/* Moves only if `prefix` and all the digits are there. */
static bool take_hex(cursor *c, const char *prefix, int digits, uint32_t *code) {
    cursor ahead = *c;
    if (!take_text(&ahead, prefix)) return false;
    for (*code = 0; digits--; ahead.at++) {
        const int digit = ahead.at < ahead.end ? (unsigned char)*ahead.at : 0;
        if (!isxdigit(digit)) return false;
        *code = *code << 4 | (uint32_t)(isdigit(digit) ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    *c = ahead;
    return true;
}

/* At a backslash. An escape that means nothing stays as written, as in Python. */
static void take_escape(cursor *c, buffer *out) {
    static const char letters[] = "\"'\\/bfnrt", meanings[] = "\"'\\/\b\f\n\r\t";
    uint32_t code = 0, low = 0;
    if (take_hex(c, "\\u", 4, &code) || take_hex(c, "\\x", 2, &code) || take_hex(c, "\\U", 8, &code)) {
        cursor ahead = *c;
        if (code >> 10 == 0xD800 >> 10 && take_hex(&ahead, "\\u", 4, &low) && low >> 10 == 0xDC00 >> 10) {
            code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
            *c = ahead;
        }
        utf8_append(out, code > 0x10FFFF || code >> 11 == 0xD800 >> 11 ? REPLACEMENT : (int32_t)code);
        return;
    }
    const char *known = c->at + 1 < c->end ? memchr(letters, c->at[1], sizeof letters - 1) : NULL;
    buffer_append_byte(out, known ? meanings[known - letters] : '\\');
    c->at += known ? 2 : 1;
}

static bool at_string(cursor c) { return take_text(&c, "\"") || take_text(&c, "'") || take_text(&c, gemma_quote); }

static bool take_string(cursor *c, buffer *out) {
    if (take_text(c, gemma_quote)) return take_string_until(c, gemma_quote, out);
    const char quote = *c->at++;
    while (c->at < c->end && *c->at != quote) {
        if (*c->at == '\\')
            take_escape(c, out);
        else
            buffer_append_byte(out, *c->at++);
    }
    c->inside_string = c->at == c->end;
    return take_text(c, (const char[]){quote, '\0'});
}

bool take_name(cursor *c, const char *delimiters, buffer *out) {
    skip_blanks(c);
    if (at_string(*c)) return take_string(c, out);
    const char *start = c->at, *end = start;
    while (c->at < c->end && *c->at != '\n' && !strchr(delimiters, *c->at))
        if (!is_blank(*c->at++)) end = c->at;
    buffer_append(out, start, (size_t)(end - start));
    return end > start;
}

/* A string, or where `delimiters` are given a key. */
static bool read_string(cursor *c, const char *delimiters, buffer *json) {
    buffer text = {0};
    const bool read = take_name(c, delimiters, &text);
    literal_write_string(text.data, text.length, json);
    json->failed |= text.failed;
    buffer_free(&text);
    return read;
}

static bool take_digits(cursor *c) {
    const char *start = c->at;
    while (c->at < c->end && isdigit((unsigned char)*c->at)) c->at++;
    return c->at > start;
}

static bool read_number(cursor *c, buffer *json) {
    const char *start = c->at;
    take_text(c, "-");
    if (!take_text(c, "0") && !take_digits(c)) return false;
    if (take_text(c, ".") && !take_digits(c)) return false;
    if (take_text(c, "e") || take_text(c, "E")) {
        if (!take_text(c, "+")) take_text(c, "-");
        if (!take_digits(c)) return false;
    }
    buffer_append(json, start, (size_t)(c->at - start));
    return true;
}

/* An array's items have no `separator`, and no keys. A comma may follow the last. */
static bool read_items(cursor *c, const char *separator, const char *closing, buffer *json) {
    if (++c->depth > MAX_DEPTH) return false;
    buffer_append_byte(json, separator ? '{' : '[');
    for (bool first = true, more = true; !take_after_blanks(c, closing); first = false) {
        if (!more) return false;
        if (!first) buffer_append_byte(json, ',');
        if (separator) {
            if (!read_string(c, ":=,{}()<", json) || !take_after_blanks(c, separator)) return false;
            buffer_append_byte(json, ':');
        }
        if (!literal_read(c, json)) return false;
        more = take_after_blanks(c, ",");
    }
    buffer_append_byte(json, separator ? '}' : ']');
    c->depth--;
    return true;
}

bool literal_read_members(cursor *c, const char *separator, const char *closing, buffer *json) {
    return read_items(c, separator, closing, json);
}

bool literal_read(cursor *c, buffer *json) {
    static const struct {
        const char *json, *python;
    } words[] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    if (take_after_blanks(c, "{")) return read_items(c, ":", "}", json);
    if (take_text(c, "[")) return read_items(c, NULL, "]", json);
    if (at_string(*c)) return read_string(c, "", json);
    for (size_t i = 0; i < COUNT(words); i++) {
        if (!take_text(c, words[i].json) && !take_text(c, words[i].python)) continue;
        buffer_append_string(json, words[i].json);
        return true;
    }
    return read_number(c, json);
}
