/* The Markdown within one line, as far as the wiki must know it. */
#pragma once

#include "text/slice.h"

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
/* How many times `c` stands at the start. */
size_t run_of(slice s, char c);
