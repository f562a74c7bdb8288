/* Which chunks speak of which article. */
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
    subject *subjects;
    size_t count, capacity;
    json_t *owners; /* keys to indices */
} routes;

gesso_status routes_find(const synthesis_state *state, wiki *w, routes *out, gesso_error *err);
void routes_free(routes *r);
