/* The edits that synthesis makes to an article's text. All but edit_set_lead only insert. Lack of memory fails the
 * buffer. */
#pragma once

#include "workbench/wiki/article.h"

typedef struct {
    const char *chat; /* its UUID */
    int64_t epoch_ms;
    const char *title;
} citation;

/* Adds a paragraph to the end of a section, which is made if need be, with the marker of the citation. */
void edit_add_statement(buffer *text, const char *section, const char *paragraph, const citation *source);
void edit_set_lead(buffer *text, const char *title, const char *paragraph);
void edit_add_see_also(buffer *text, const char *entries);
