/* Looking through a reply, as the scorers do. All text here is valid UTF-8. */
#pragma once

#include <string.h>

#include "base/json.h"

/* Borrowed text. A NULL `data` stands for none. */
typedef struct {
    const char *data;
    size_t length;
} excerpt;

static inline excerpt excerpt_of(const char *text) { return (excerpt){text, strlen(text)}; }
static inline excerpt excerpt_of_buffer(const buffer *text) { return (excerpt){buffer_text(text), text->length}; }
/* Empty for what is no string. */
static inline excerpt excerpt_of_json(const json_t *text) {
    return json_is_string(text) ? (excerpt){json_string_value(text), json_string_length(text)} : excerpt_of("");
}
static inline bool excerpts_equal(excerpt a, excerpt b) {
    return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

/* Without the white space at its ends. */
excerpt trimmed(excerpt text);
/* Without a run of `left` at its start, and one of `right` at its end. */
excerpt stripped(excerpt text, char left, char right);
static inline bool is_blank(excerpt text) { return !trimmed(text).length; }
/* Each removes the affix if it is there, and says whether it was. */
bool take_prefix(excerpt *text, const char *prefix);
bool take_suffix(excerpt *text, const char *suffix);
/* Gives what comes before the separator, and leaves what follows it. After the last piece, `rest` is none. */
excerpt take_piece(excerpt *rest, const char *separator);

/* Starts as {0}. The first failure sticks in `error`, and later searches find nothing, so a scorer looks once, at the
 * end. Expressions are PCRE2's, with Unicode classes, and with ^ and $ at each line. */
typedef struct {
    gesso_error error;
} searcher;

/* Decides whether a match counts. */
typedef bool match_filter(excerpt match);

typedef struct {
    size_t count;
    excerpt first, last;
} matches;

/* The matches that do not overlap. `filter` may be NULL. */
matches search(searcher *s, excerpt text, const char *expression, match_filter *filter);
/* The same for the expression `before`, then `literal` as plain text, then `after`. */
matches search_literal(searcher *s, excerpt text, const char *before, excerpt literal, const char *after);
bool equal_in_any_case(searcher *s, excerpt a, excerpt b);
gesso_status searcher_status(const searcher *s, gesso_error *err);
