/* Memory that grows: a run of bytes, and arrays of anything. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Starts as {0}. A failed allocation sets `failed` and makes later appends do nothing, so a writer checks once, at
 * the end. `data` is NULL or has a NUL after its `length` bytes. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool failed;
} buffer;

/* Makes room for `extra` more bytes and the NUL. */
bool buffer_reserve(buffer *b, size_t extra);
void buffer_append(buffer *b, const void *bytes, size_t length);
void buffer_append_string(buffer *b, const char *text);
void buffer_append_byte(buffer *b, char byte);
void buffer_printf(buffer *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buffer_truncate(buffer *b, size_t length);
/* The contents as a string; never NULL. */
const char *buffer_text(const buffer *b);
void buffer_free(buffer *b);

/* Grows the array whose pointer is at `items` to hold `needed` elements. On failure it is left as it was. */
bool array_reserve(void *items, size_t *capacity, size_t needed, size_t element_bytes);
#define ARRAY_RESERVE(items, capacity, needed)                                                                         \
    array_reserve(&(items), &(capacity), needed, sizeof(__typeof__(*(items))))

/* calloc, charged to the thread's account as the arrays above are. */
void *array_new(size_t count, size_t element_bytes);
/* free, for either kind. It credits the account, so that long work is not charged for what it no longer holds. */
void array_free(void *items, size_t capacity, size_t element_bytes);
#define ARRAY_FREE(items, capacity) array_free((void *)(items), capacity, sizeof(__typeof__(*(items))))
