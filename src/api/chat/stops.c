#include "api/chat/stops.h"

#include <string.h>

#include "base/size.h"
#include "base/utf8.h"

gesso_status stop_filter_add(stop_filter *f, const char *string, gesso_error *err) {
    if (!string || !*string) return error_set(err, GESSO_INVALID, "a stop string must not be empty");
    /* So that a match, or the start of one, never begins inside a character. */
    if (!utf8_is_valid(string, strlen(string))) return error_set(err, GESSO_INVALID, "a stop string must be UTF-8");
    buffer_append(&f->strings, string, strlen(string) + 1);
    return f->strings.failed ? error_no_memory(err) : GESSO_OK;
}

void stop_filter_free(stop_filter *f) {
    buffer_free(&f->strings);
    buffer_free(&f->held);
}

/* The length of the longest end of `text` that `stop` starts with. */
static size_t overlap(const buffer *text, const char *stop, size_t stop_length) {
    size_t length = size_min(text->length, stop_length);
    while (length && memcmp(text->data + text->length - length, stop, length) != 0) length--;
    return length;
}

void stop_filter_push(stop_filter *f, const char *text, size_t length, buffer *out) {
    if (f->matched || !length) return;
    buffer_append(&f->held, text, length);
    if ((out->failed |= f->held.failed)) return;
    size_t undecided = 0, match_start = 0, match_end = SIZE_MAX;
    for (size_t at = 0, stop_length; at < f->strings.length; at += stop_length + 1) {
        const char *stop = f->strings.data + at;
        stop_length = strlen(stop);
        undecided = size_max(undecided, overlap(&f->held, stop, stop_length));
        const char *found = memmem(f->held.data, f->held.length, stop, stop_length);
        if (!found) continue;
        const size_t start = (size_t)(found - f->held.data), end = start + stop_length;
        if (end > match_end || (end == match_end && start >= match_start)) continue;
        match_start = start;
        match_end = end;
        f->matched = stop;
    }
    const size_t safe = f->matched ? match_start : f->held.length - undecided;
    buffer_append(out, f->held.data, safe);
    memmove(f->held.data, f->held.data + safe, f->held.length - safe);
    buffer_truncate(&f->held, f->matched ? 0 : undecided);
}

void stop_filter_flush(stop_filter *f, buffer *out) {
    buffer_append(out, f->held.data, f->held.length);
    buffer_truncate(&f->held, 0);
}
