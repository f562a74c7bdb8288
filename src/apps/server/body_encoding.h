/* Request bodies that are not plain JSON. TypeSafe's SDK compresses them, and sends images as the parts of a form. */
#pragma once

#include "apps/server/fields.h"

/* Undoes a Content-Encoding, which may be NULL. It stops once the body is longer than `most`. */
void body_decompress(refusal *r, const char *encoding, size_t most, buffer *body);
/* Parses JSON; or a form, if that is the Content-Type: its part "request", with each asset's part as its data_base64.
 * NULL if it is refused. */
json_t *parse_body_or_form(refusal *r, const char *content_type, buffer *body);
