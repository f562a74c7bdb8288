#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/size.h"

bool array_reserve(void *items, size_t *capacity, size_t needed, size_t element_bytes) {
    if (needed <= *capacity) return true;
    const size_t grown = size_max(size_max(needed, 16), *capacity + *capacity / 2);
    size_t bytes = 0;
    if (!size_mul(grown, element_bytes, &bytes) || !account_charge(bytes - *capacity * element_bytes)) return false;
    void *memory = NULL;
    memcpy(&memory, items, sizeof memory);
    if (!(memory = realloc(memory, bytes))) return false;
    memcpy(items, &memory, sizeof memory);
    *capacity = grown;
    return true;
}

void *array_new(size_t count, size_t element_bytes) {
    size_t bytes = 0;
    return size_mul(count, element_bytes, &bytes) && account_charge(bytes) ? calloc(count, element_bytes) : NULL;
}

void array_free(void *items, size_t capacity, size_t element_bytes) {
    if (items) account_credit(capacity * element_bytes);
    free(items);
}

bool buffer_reserve(buffer *b, size_t extra) {
    size_t needed = 0;
    b->failed = b->failed || !size_add(b->length + 1, extra, &needed) || !ARRAY_RESERVE(b->data, b->capacity, needed);
    if (!b->failed) b->data[b->length] = '\0';
    return !b->failed;
}

void buffer_append(buffer *b, const void *bytes, size_t length) {
    if (!buffer_reserve(b, length) || !length) return;
    memcpy(b->data + b->length, bytes, length);
    b->length += length;
    b->data[b->length] = '\0';
}

void buffer_append_string(buffer *b, const char *text) { buffer_append(b, text, strlen(text)); }

void buffer_append_byte(buffer *b, char byte) { buffer_append(b, &byte, 1); }

void buffer_printf(buffer *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (length < 0) b->failed = true;
    if (!buffer_reserve(b, (size_t)length)) return;
    va_start(arguments, format);
    b->length += (size_t)vsnprintf(b->data + b->length, (size_t)length + 1, format, arguments);
    va_end(arguments);
}

void buffer_truncate(buffer *b, size_t length) {
    if (length >= b->length) return;
    b->length = length;
    b->data[length] = '\0';
}

const char *buffer_text(const buffer *b) { return b->data ? b->data : ""; }

void buffer_free(buffer *b) {
    ARRAY_FREE(b->data, b->capacity);
    *b = (buffer){0};
}
