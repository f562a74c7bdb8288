/* Files inside JSON: base64, bare or as data:<type>;base64,<data>. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

/* Points into the URL. */
typedef struct {
    const char *type, *base64;
    size_t type_length, base64_length;
} data_url;

/* False if the text is not such a URL. Parameters after the type, such as a charset, are left out. */
bool data_url_parse(const char *text, size_t length, data_url *out);
/* Appends the bytes. It takes either alphabet, with or without padding and line breaks. */
gesso_status base64_append_decoded(buffer *out, const char *text, size_t length, gesso_error *err);
void base64_append(buffer *out, const void *bytes, size_t length);
void data_url_append(buffer *out, const char *type, const void *bytes, size_t length);
