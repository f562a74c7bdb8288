/* The Markdown within one line, as far as the wiki must know it. */
#pragma once

#include "base/json.h"

/* Part of a longer text: no NUL follows it. */
typedef struct {
    const char *text;
    size_t length;
} slice;

/* For "%.*s". */
#define SLICE_PRINTED(s) (int)(s).length, (s).text

slice slice_of(const char *text);
slice slice_from(slice s, size_t offset);
slice slice_trimmed(slice s);
/* Takes the part before the first `separator` off the front of *rest, with the separator. */
slice slice_next(slice *rest, char separator);
bool slice_equal(slice a, slice b);
bool slice_starts_with(slice s, const char *start);
/* Without regard to ASCII case. */
bool slice_is(slice s, const char *text);
json_t *slice_json(slice s);

typedef enum {
    MARKUP_PLAIN,     /* one character of prose */
    MARKUP_WIKI_LINK, /* [[target#anchor|label]] */
    MARKUP_WEB_LINK,  /* [label](address), or an image */
    MARKUP_FOOTNOTE,  /* [^label] */
    MARKUP_OPAQUE,    /* code, an address, a tag or an escape, none of which may be split */
} markup_kind;

typedef struct {
    markup_kind kind;
    slice whole, target, label;
} markup;

/* Takes the next piece off the front of *line. False at its end. */
bool markup_next(slice *line, markup *out);
