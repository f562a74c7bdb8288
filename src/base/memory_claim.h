/* How work that shares a memory budget with another process asks for its part of it. */
#pragma once

#include <stddef.h>

/* {0} shares with no one, and gets all that it asks for. */
typedef struct {
    size_t (*grant)(void *context, size_t bytes);
    void *context;
} memory_source;

/* Returns the bytes that are granted, which may be fewer. They replace the earlier claim, so 0 gives that back. */
static inline size_t memory_claim(memory_source from, size_t bytes) {
    return from.grant ? from.grant(from.context, bytes) : bytes;
}
