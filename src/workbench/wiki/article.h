/* The parts of an article. Any Markdown is one: a part that it lacks is an empty range. */
#pragma once

#include "workbench/wiki/markup.h"

typedef enum { LINE_BLANK, LINE_PROSE, LINE_HEADING, LINE_FENCED /* or front matter */ } line_kind;
typedef enum { PART_H1, PART_SECTION, PART_SEE_ALSO, PART_NOTES, PART_REFERENCES } heading_part;

typedef struct {
    slice whole; /* without its line end */
    line_kind kind;
    /* Of a heading. */
    slice title;
    size_t depth;
    heading_part part;
} article_line;

typedef struct {
    size_t first, end;
} line_range;

/* It points into its text, which is UTF-8 with "\n" for line ends. */
typedef struct {
    slice text;
    article_line *lines;
    size_t line_count;
    line_range h1, series, info, lead; /* where the lead is empty, it stands where one would go */
    bool open_fence;
} article;

/* False if memory runs out. Free it either way. */
bool article_parse(const buffer *text, article *out);
void article_free(article *a);

/* PART_SECTION, unless the title is one of the three that are reserved. */
heading_part part_named(slice title);
/* The line of the first such heading, or line_count. */
size_t article_find_part(const article *a, heading_part part);
size_t article_find_anchor(const article *a, slice anchor);
/* From a heading to the next of its depth or less. */
line_range article_section(const article *a, size_t heading);
/* Those lines, without the last one's end. */
slice article_text(const article *a, line_range range);

/* Reads a line of the info block. False if it is no "key: value". */
bool article_field_at(const article *a, size_t line, slice *key, slice *value);
/* Empty if the info block lacks it. */
slice article_field(const article *a, const char *key);

/* Goes through the markup outside fences. Starts as {.article = a}. */
typedef struct {
    const article *article;
    size_t next_line; /* one past the line of the last piece */
    slice rest;
} markup_walk;

/* The next link or footnote of that kind. False if there is none. */
bool article_next(markup_walk *walk, markup_kind kind, markup *out);

/* ---- Footnotes: the markers in the prose, and the lines that define them ---- */

typedef struct {
    slice label;
    size_t number; /* 0 if the label is none */
    size_t line;
    bool is_definition;
    slice chat, date; /* of a definition that is a citation; else empty */
} footnote;

/* Starts as {0}. The items are in the order of the text. */
typedef struct {
    footnote *items;
    size_t count, capacity;
} footnote_list;

/* False if memory runs out. */
bool footnotes_read(const article *a, footnote_list *out);
void footnotes_free(footnote_list *notes);
/* The first definition with that label, or NULL. */
const footnote *footnote_definition(const footnote_list *notes, slice label);
