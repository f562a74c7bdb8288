/* Finds the titles and aliases of articles in prose: whole words, in any case, the longest first. */
#pragma once

#include "workbench/wiki/wiki.h"

/* Starts as {0}. */
typedef struct {
    json_t *by_first_word; /* to arrays of [name, article's index], the word being folded */
    buffer word;           /* scratch */
} name_finder;

/* The wiki's articles are parsed. False if memory runs out. */
bool finder_make(const wiki *w, name_finder *out);
void finder_free(name_finder *f);

/* The length of the name that `text` starts with, which follows `before`; or 0. */
size_t finder_match(name_finder *f, slice before, slice text, size_t *article_index);
