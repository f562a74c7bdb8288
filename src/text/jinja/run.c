#include "text/jinja/run.h"

#include <locale.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/size.h"

enum { CHUNK_BYTES = 32 << 10 };

struct jinja_chunk {
    struct jinja_chunk *previous;
    alignas(double) char memory[];
};

static void call_with_escape(jinja_run *r, void (*work)(jinja_run *r, void *context), void *context) {
    if (!setjmp(r->escape)) work(r, context);
}

gesso_status jinja_protect(jinja_run *r, void (*work)(jinja_run *r, void *context), void *context) {
    /* A prompt's decimal points and month names must not follow the host program's locale. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return error_no_memory(r->err);
    const locale_t before = uselocale(plain);
    call_with_escape(r, work, context);
    uselocale(before);
    freelocale(plain);
    return r->status;
}

void jinja_fail(jinja_run *r, const char *format, ...) {
    char cause[sizeof r->err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    r->status = error_set(r->err, GESSO_INVALID, "%s:%d: %s", r->name, r->line, cause);
    longjmp(r->escape, 1);
}

static char *new_chunk(jinja_run *r, size_t bytes) {
    struct jinja_chunk *chunk = account_charge(bytes) ? calloc(1, sizeof *chunk + bytes) : NULL;
    if (!chunk) {
        r->status = error_no_memory(r->err);
        longjmp(r->escape, 1);
    }
    chunk->previous = r->arena.chunks;
    r->arena.chunks = chunk;
    r->arena.bytes += bytes;
    return chunk->memory;
}

void *jinja_allocate(jinja_run *r, size_t count, size_t element_bytes) {
    jinja_arena *arena = &r->arena;
    size_t bytes = 0;
    if (!size_mul(count, element_bytes, &bytes) || bytes > JINJA_MAX_BYTES || arena->bytes + bytes > JINJA_MAX_BYTES)
        jinja_fail(r, "the template needs more than %d MiB of memory", JINJA_MAX_BYTES >> 20);
    bytes = round_up(size_max(bytes, 1), alignof(double));
    if (bytes > CHUNK_BYTES / 4) return new_chunk(r, bytes);
    if (bytes > arena->left) {
        arena->next = new_chunk(r, CHUNK_BYTES);
        arena->left = CHUNK_BYTES;
    }
    arena->next += bytes;
    arena->left -= bytes;
    return arena->next - bytes;
}

void *jinja_grow(jinja_run *r, void *items, size_t count, size_t *capacity, size_t element_bytes) {
    if (items && count < *capacity) return items;
    *capacity = size_max(2 * count, 4);
    void *grown = jinja_allocate(r, *capacity, element_bytes);
    return items ? memcpy(grown, items, count * element_bytes) : grown;
}

void jinja_arena_free(jinja_arena *arena) {
    for (struct jinja_chunk *chunk = arena->chunks, *previous; chunk; chunk = previous) {
        previous = chunk->previous;
        free(chunk);
    }
    account_credit(arena->bytes);
    *arena = (jinja_arena){0};
}
