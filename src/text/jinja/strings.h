/* Python's strings, over UTF-8: immutable, counted, and cheap to slice and to extend. */
#pragma once

#include <string.h>

#include "text/jinja/run.h"

/* {0} is the empty string. Not NUL-terminated. */
typedef struct {
    const char *data;
    size_t length;
    /* Free space after the longest string that shares this memory. That one may grow in place, which keeps
     * `ns.text = ns.text + more` linear in time and in memory. */
    struct string_room *room;
} string;

static inline string string_at(const char *data, size_t length) { return (string){.data = data, .length = length}; }
static inline string string_of(const char *text) { return string_at(text, strlen(text)); }
/* Bytes [from, to). */
static inline string string_part(string s, size_t from, size_t to) {
    return from < to ? string_at(s.data + from, to - from) : string_at("", 0);
}
static inline bool string_equal(string a, string b) {
    return a.length == b.length && (!a.length || memcmp(a.data, b.data, a.length) == 0);
}
static inline bool string_is(string s, const char *text) { return string_equal(s, string_of(text)); }

/* For "%.*s" in a message. */
#define STRING_SHOWN(s) (int)((s).length < 500 ? (s).length : 500), ((s).data ? (s).data : "")

void jinja_append(jinja_run *r, string *s, string more);
void jinja_append_text(jinja_run *r, string *s, const char *text);
void jinja_append_character(jinja_run *r, string *s, int32_t code);
void jinja_append_repeated(jinja_run *r, string *s, string more, int64_t times);
const char *jinja_terminated(jinja_run *r, string s);

/* The character at byte *at, which moves past it; and the one before byte *at, which moves onto it. */
int32_t jinja_next_character(string s, size_t *at);
int32_t jinja_previous_character(string s, size_t *at);
size_t jinja_character_count(jinja_run *r, string s);
/* The byte at which character `index` starts, or the length. */
size_t jinja_character_offset(jinja_run *r, string s, size_t index);
bool jinja_is_space(int32_t code);

#define NOT_FOUND SIZE_MAX
/* The first match at or after byte `from`; the last match. */
size_t jinja_find(jinja_run *r, string s, string needle, size_t from);
size_t jinja_find_last(jinja_run *r, string s, string needle);

enum { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 };
/* Without the characters of `set`, or without white space if that is NULL, on the given sides. */
string jinja_strip(jinja_run *r, string s, const string *set, int sides);

typedef enum {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
    CASE_TITLE,       /* str.title: a word starts after anything that is no letter */
    CASE_TITLE_WORDS, /* the filter: a word starts after a space, a hyphen or an opening bracket */
} letter_case;
string jinja_change_case(jinja_run *r, string s, letter_case to);
