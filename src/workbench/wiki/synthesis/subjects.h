/* The route stage: matches the subjects that chunks of chats mention to the wiki's articles. */
#pragma once

#include "workbench/wiki/synthesis/state.h"

/* An article, or a subject that may earn one. The JSON objects are sets. */
typedef struct {
    page *page; /* NULL if there is no article yet */
    buffer title, stem;
    json_t *keys, *chunks;
    json_t
        *pending; /* the rows of the chunks to fold in, oldest first; none while a subject has not earned an article */
} subject;

/* Starts as {0}. Subjects begin with the wiki's articles, in its order; the rest follow by their first mention. */
typedef struct {
    subject *items;
    size_t count, capacity;
    json_t *owners; /* keys to indices */
} subject_list;

gesso_status subjects_find(const synthesis_state *state, wiki *w, subject_list *out, gesso_error *err);
void subjects_free(subject_list *r);
