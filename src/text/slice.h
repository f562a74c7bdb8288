/* Borrowed parts of a longer text, as C++'s string_view. */
#pragma once

#include <string.h>
#include <strings.h>

#include "base/json.h"

typedef struct {
    const char *text; /* no NUL follows it */
    size_t length;
} slice;

/* The two arguments of "%.*s". */
#define SLICE_PRINTED(s) (int)(s).length, (s).text

static inline slice slice_of(const char *text) { return (slice){text, strlen(text)}; }
static inline slice slice_of_buffer(const buffer *b) { return (slice){buffer_text(b), b->length}; }
/* Empty for a value that is no string. */
static inline slice slice_of_json(const json_t *value) {
    return json_is_string(value) ? (slice){json_string_value(value), json_string_length(value)} : slice_of("");
}
static inline json_t *slice_json(slice s) { return json_stringn(s.text, s.length); }

static inline bool slice_equal(slice a, slice b) { return a.length == b.length && !memcmp(a.text, b.text, a.length); }
/* Equality without regard to ASCII case. */
static inline bool slice_is(slice s, const char *text) {
    return s.length == strlen(text) && !strncasecmp(s.text, text, s.length);
}
static inline bool slice_starts_with(slice s, const char *start) {
    return s.length >= strlen(start) && !memcmp(s.text, start, strlen(start));
}

slice slice_from(slice s, size_t offset);
slice slice_trimmed(slice s);
/* Takes the part before the first `separator` off the front of *rest, with the separator. */
slice slice_next(slice *rest, char separator);
