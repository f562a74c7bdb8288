/* The edits that synthesis makes to an article's text. All but edit_set_lead only insert. Lack of memory fails the
 * buffer. */
#pragma once

#include "workbench/wiki/wiki.h"

typedef struct {
    const char *chat; /* its UUID */
    int64_t epoch_ms;
    const char *title;
} citation;

/* Adds a paragraph to the end of a section, which is made if need be, with the marker of the citation. */
void edit_add_statement(buffer *text, const char *section, const char *paragraph, const citation *source);
void edit_set_lead(buffer *text, const char *title, const char *paragraph);
void edit_add_see_also(buffer *text, const char *entries);

/* The last check of an edit, which trusts neither the model nor the code that made the edit. Each function gives the
 * reason for a refusal, or NULL. */
const char *edit_refusal(const article *before, const article *after);
/* Why no edit of this parsed page could pass, or be saved without changing the rest of its file. */
const char *edit_obstacle(const page *p);
/* The reason that either gives if memory ran out. It says nothing about the edit, which must not be given up for it. */
extern const char edit_no_memory[];
