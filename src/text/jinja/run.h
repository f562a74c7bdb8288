/* One parse or one rendering: its memory, its limits, and its way out on an error.
 * All that a run allocates is in its arena, so a failure can jump straight to jinja_protect and leak nothing. */
#pragma once

#include <setjmp.h>
#include <time.h>

#include "base/error.h"

/* The depth is Python's own limit, and fits a stack of 1 MiB. */
enum { JINJA_MAX_STEPS = 200000000, JINJA_MAX_DEPTH = 1000, JINJA_MAX_BYTES = 512 << 20 };

typedef struct {
    struct jinja_chunk *chunks;
    char *next; /* the free part of the chunk that small requests come from */
    size_t left;
    size_t bytes;
} jinja_arena;

typedef struct {
    const char *name;
    int line;
    time_t now;
    jinja_arena arena;
    size_t steps, most_steps;
    int depth;
    gesso_error *err;
    gesso_status status;
    jmp_buf escape;
} jinja_run;

/* Calls `work`, and returns how it ended. The caller frees the run's arena. */
gesso_status jinja_protect(jinja_run *r, void (*work)(jinja_run *r, void *context), void *context);
_Noreturn void jinja_fail(jinja_run *r, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Zeroed, and never NULL. */
void *jinja_allocate(jinja_run *r, size_t count, size_t element_bytes) __attribute__((returns_nonnull));
/* The array, moved if need be so that it has room for one more than `count` elements. */
void *jinja_grow(jinja_run *r, void *items, size_t count, size_t *capacity, size_t element_bytes)
    __attribute__((returns_nonnull));
void jinja_arena_free(jinja_arena *arena);

static inline void jinja_spend(jinja_run *r, size_t steps) {
    if ((r->steps += steps) > r->most_steps) jinja_fail(r, "the template takes more than %zu steps", r->most_steps);
}

/* Brackets every recursion. */
static inline void jinja_enter(jinja_run *r) {
    jinja_spend(r, 1);
    if (++r->depth > JINJA_MAX_DEPTH) jinja_fail(r, "nesting or recursion is deeper than %d levels", JINJA_MAX_DEPTH);
}

static inline void jinja_leave(jinja_run *r) { r->depth--; }
