#include "text/reply/literal.h"

#include <ctype.h>

#include "base/size.h"
#include "base/utf8.h"
#include "text/reply/shape.h"

const quoting gemma_quotes = {"<|\"|>", "<|\"|>", false};
const quoting double_quotes = {"\"", "\"", true};
const quoting single_quotes = {"'", "'", true};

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
        utf8_append(out, utf8proc_codepoint_valid((int32_t)code) ? (int32_t)code : REPLACEMENT_CHARACTER);
        return;
    }
    const char *known = c->at + 1 < c->end ? memchr(letters, c->at[1], sizeof letters - 1) : NULL;
    buffer_append_byte(out, known ? meanings[known - letters] : '\\');
    c->at += known ? 2 : 1;
}

void literal_unescape(cursor c, buffer *out) {
    while (c.at < c.end) {
        const cursor plain = take_until(&c, "\\");
        buffer_append(out, plain.at, cursor_length(plain));
        if (c.at < c.end) take_escape(&c, out);
    }
}

const quoting *quoting_at(cursor c) {
    static const quoting backticks = {"`", "`", false}, curly_quotes = {"“", "”", false};
    static const quoting misspelt_gemma = {"<|'|>", "<|'|>", false};
    static const quoting *const all[] = {&gemma_quotes, &double_quotes, &single_quotes,
                                         &backticks,    &curly_quotes,  &misspelt_gemma};
    for (size_t i = 0; i < COUNT(all); i++)
        if (at_text(c, all[i]->open)) return all[i];
    return NULL;
}

const char *find_closing(cursor c, const quoting *q) {
    if (!q->escapes) return find_text(c, q->close);
    while (c.at < c.end && *c.at != *q->close) c.at += *c.at == '\\' && c.at + 1 < c.end ? 2 : 1;
    return c.at;
}

static bool take_digits(cursor *c) {
    const char *start = c->at;
    while (c->at < c->end && isdigit((unsigned char)*c->at)) c->at++;
    return c->at > start;
}

unsigned take_scalar(cursor *c, cursor *json) {
    static const struct {
        const char *json, *python;
        unsigned type;
    } words[] = {{"true", "True", SHAPE_BOOLEAN}, {"false", "False", SHAPE_BOOLEAN}, {"null", "None", SHAPE_NULL}};
    for (size_t i = 0; i < COUNT(words); i++) {
        if (!take_text(c, words[i].json) && !take_text(c, words[i].python)) continue;
        *json = cursor_over(words[i].json);
        return words[i].type;
    }
    cursor number = *c;
    take_text(&number, "-");
    if (!take_text(&number, "0") && !take_digits(&number)) return 0;
    if (take_text(&number, ".") && !take_digits(&number)) return 0;
    cursor exponent = number;
    if (take_text(&exponent, "e") || take_text(&exponent, "E")) {
        if (!take_text(&exponent, "+")) take_text(&exponent, "-");
        if (take_digits(&exponent)) number = exponent;
    }
    *json = (cursor){c->at, number.at};
    *c = number;
    return SHAPE_NUMBER;
}
