/* Tells which request a JSON-RPC message answers, from pieces of it and without holding it. Its id may come last. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Starts as {0}. */
typedef struct {
    uint64_t id;
    bool has_id, is_response;

    int depth;
    bool in_string, escaped, in_id;
    char name[8]; /* the start of the last string */
    size_t name_length;
} message_outline;

void outline_feed(message_outline *o, const char *text, size_t length);

static inline bool outline_answers_another(const message_outline *o, uint64_t id) {
    return o->is_response && o->has_id && o->id != id;
}
