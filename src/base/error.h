/* Errors as values: a kind for programs and one line for a person. Nothing here allocates. */
#pragma once

#include "gesso/gesso.h"

void error_record(gesso_error *err, gesso_status kind, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Records the error and evaluates to its kind. A macro, so that analysers see that the result is not GESSO_OK. */
#define error_set(err, kind, ...) (error_record(err, kind, __VA_ARGS__), (kind))
#define error_no_memory(err) error_set(err, GESSO_NO_MEMORY, "out of memory")

/* Puts "<context>: " before the message. */
void error_prefix(gesso_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Records "cannot <action> <path>: <the reason in errno>". Never returns GESSO_OK. */
gesso_status error_from_errno(gesso_error *err, const char *action, const char *path);

/* Returns a failure to the caller. For functions that hold nothing to clean up. */
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        const gesso_status try_status = (call);                                                                        \
        if (try_status != GESSO_OK) return try_status;                                                                 \
    } while (0)
