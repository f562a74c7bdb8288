/* An article's footnotes: the markers in its prose, and the lines that define them. */
#pragma once

#include "workbench/wiki/article.h"

typedef struct {
    slice label;
    size_t number; /* 0 if the label is none */
    size_t line;
    bool is_definition;
    slice chat, date; /* of a definition that is a citation; else empty */
} footnote;

/* Starts as {0}; free `items`. They are in the order of the text. */
typedef struct {
    footnote *items;
    size_t count, capacity;
} footnote_list;

/* False if memory runs out. */
bool footnotes_read(const article *a, footnote_list *out);
/* The first definition with that label, or NULL. */
const footnote *footnote_definition(const footnote_list *notes, slice label);
