/* The scalars in tool calls, and a cursor over a call's text. JSON, Python's literals and Gemma's notation are all
 * taken everywhere, since models mix them. */
#pragma once

#include <string.h>

#include "base/buffer.h"

typedef struct {
    const char *at, *end;
} cursor;

static inline size_t cursor_length(cursor c) { return (size_t)(c.end - c.at); }
static inline cursor cursor_over(const char *text) { return (cursor){text, text + strlen(text)}; }

static inline bool is_blank(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

static inline void skip_blanks(cursor *c) {
    while (c->at < c->end && is_blank(*c->at)) c->at++;
}

static inline cursor trimmed(cursor c) {
    skip_blanks(&c);
    while (c.end > c.at && is_blank(c.end[-1])) c.end--;
    return c;
}

/* A NULL text is never there. */
static inline bool at_text(cursor c, const char *text) {
    return text && cursor_length(c) >= strlen(text) && memcmp(c.at, text, strlen(text)) == 0;
}

static inline bool is_text(cursor c, const char *text) { return at_text(c, text) && cursor_length(c) == strlen(text); }

static inline bool ends_with(cursor c, const char *text) {
    return cursor_length(c) >= strlen(text) && memcmp(c.end - strlen(text), text, strlen(text)) == 0;
}

static inline bool at_one_of(cursor c, const char *bytes) { return c.at < c.end && *c.at && strchr(bytes, *c.at); }

/* Where `text` first occurs, or the cursor's end. */
static inline const char *find_text(cursor c, const char *text) {
    const char *found = text ? memmem(c.at, cursor_length(c), text, strlen(text)) : NULL;
    return found ? found : c.end;
}

/* Moves past `text` if it comes next. */
static inline bool take_text(cursor *c, const char *text) {
    if (!at_text(*c, text)) return false;
    c->at += strlen(text);
    return true;
}

static inline bool take_after_blanks(cursor *c, const char *text) {
    skip_blanks(c);
    return take_text(c, text);
}

/* Moves up to one of `delimiters`, and gives the bytes before it. */
static inline cursor take_until(cursor *c, const char *delimiters) {
    const char *start = c->at;
    while (c->at < c->end && !at_one_of(*c, delimiters)) c->at++;
    return (cursor){start, c->at};
}

typedef struct {
    const char *open, *close;
    bool escapes; /* a backslash starts one */
} quoting;

extern const quoting gemma_quotes, double_quotes, single_quotes;

/* The quotes that open here, or NULL. */
const quoting *quoting_at(cursor c);
/* Where a string that is open at the cursor closes, or the cursor's end. */
const char *find_closing(cursor c, const quoting *q);
/* Appends the characters that a text with escapes stands for. */
void literal_unescape(cursor c, buffer *out);

/* Takes a number, a boolean or null, and gives its JSON and its SHAPE_ type; or 0. Numbers keep their digits. */
unsigned take_scalar(cursor *c, cursor *json);
