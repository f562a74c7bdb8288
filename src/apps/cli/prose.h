/* Markdown on a terminal, as it streams in: wrapped at words, with headings, lists, quotes, emphasis and code. A mark
 * that is not plainly Markdown, such as the stars of 2*x*z, is shown as it was written. */
#pragma once

#include "apps/cli/screen.h"

enum { PROSE_WORD_MAX = 128 };

/* Starts as {0}. */
typedef struct {
    text_style base_style; /* of all the text; the caller's to set */
    buffer pending;        /* text whose meaning depends on what follows */
    struct {
        int32_t code;
        text_style style;
    } word[PROSE_WORD_MAX];     /* not shown yet, since it may belong on the next line */
    size_t word_length, spaces; /* the spaces come before the word */

    bool in_line, verbatim; /* the kind of this line is known; it is code or a table's row */
    text_style line_style;
    size_t indent;    /* of the line's continuations */
    size_t fence;     /* the length of the open code fence, or 0 */
    int32_t previous; /* character of this line, or 0 */
} prose;

void prose_write(prose *p, screen *s, const char *text, size_t length);
/* Appends what has been written and is not shown yet. */
void prose_held(const prose *p, buffer *out);
/* Shows all that is held, and frees it. The prose can then be used again. */
void prose_end(prose *p, screen *s);
