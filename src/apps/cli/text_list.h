/* The texts of a data file, in the form that gesso_embed and gesso_rerank take. */
#pragma once

#include "apps/cli/input.h"

/* Starts as {0}; release it with text_list_free, even after a failure. */
typedef struct {
    const char **starts; /* [count] */
    size_t *lengths;     /* [count] */
    size_t count, capacity;
    buffer bytes; /* one text after another */
} text_list;

/* A text from each row or line. A file that has none is refused. */
gesso_status text_list_read(const char *path, data_options options, text_list *list, gesso_error *err);
void text_list_free(text_list *list);
