/* Parts of a text. */
#pragma once

#include <stddef.h>

typedef struct {
    size_t start, end; /* in bytes */
} text_range;

/* What Python's strip, and so a template's `trim`, leaves of valid UTF-8. */
text_range text_trimmed(const char *text, size_t length);
