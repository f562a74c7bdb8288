/* Stop strings in a text that arrives in pieces. The first one to be completed ends the text, so the result does not
 * depend on the cuts; of two that end together, the longer does. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* Starts as {0}, which stops at nothing. */
typedef struct {
    buffer strings;      /* each followed by a NUL */
    buffer held;         /* the end of the text, which may be the start of a stop string */
    const char *matched; /* the string that ended the text, or NULL */
} stop_filter;

gesso_status stop_filter_add(stop_filter *f, const char *string, gesso_error *err);
void stop_filter_free(stop_filter *f);

/* Appends to `out` what is now known to come before any stop string. */
void stop_filter_push(stop_filter *f, const char *text, size_t length, buffer *out);
/* Appends what was held back. */
void stop_filter_flush(stop_filter *f, buffer *out);
