/* Reads the values in tool calls and writes them as compact JSON. One reader takes JSON, Python's literals and Gemma's
 * notation, since models mix them. Numbers keep their digits. */
#pragma once

#include <string.h>

#include "base/buffer.h"

typedef struct {
    const char *at, *end;
    bool inside_string; /* reading failed because the text ended within one */
    int depth;
} cursor;

static inline bool is_blank(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

static inline void skip_blanks(cursor *c) {
    while (c->at < c->end && is_blank(*c->at)) c->at++;
}

/* Moves past `text` if it comes next. */
static inline bool take_text(cursor *c, const char *text) {
    const size_t length = strlen(text);
    if ((size_t)(c->end - c->at) < length || memcmp(c->at, text, length) != 0) return false;
    c->at += length;
    return true;
}

static inline bool take_after_blanks(cursor *c, const char *text) {
    skip_blanks(c);
    return take_text(c, text);
}

/* Appends the text before the next `ending`, and moves past that. */
bool take_string_until(cursor *c, const char *ending, buffer *out);
/* Appends a quoted string's characters, or bare words that end at one of `delimiters` or at a newline. */
bool take_name(cursor *c, const char *delimiters, buffer *out);

bool literal_read(cursor *c, buffer *json);
/* KEY `separator` VALUE, ... through `closing`, as a JSON object. */
bool literal_read_members(cursor *c, const char *separator, const char *closing, buffer *json);
void literal_write_string(const char *text, size_t length, buffer *json);
