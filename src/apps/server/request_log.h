/* What is known of a request once it has ended, and its line in the log. Nothing here holds text that a client sent:
 * even a refusal's message may quote a prompt, so only the server's own failures are given in words. */
#pragma once

#include "base/buffer.h"

enum {
    REQUEST_ID_BYTES = sizeof "req_" + 32,
    HTTP_CLIENT_CLOSED = 499 /* nginx's, for a client that left before its answer */
};

typedef struct {
    char id[REQUEST_ID_BYTES];
    const char *method, *route; /* as in the table; "-" if none matched */
    unsigned status;
    const char *reason, *field, *detail; /* each may be NULL; `reason` is NULL if all went well */
    size_t prompt_tokens, cached_tokens, generated_tokens;
    double first_token_ms, total_ms; /* from the headers' arrival; the first is 0 if there was no token */
} request_record;

request_record request_record_new(void);
/* A word for an error's status, such as "not_found". */
const char *status_reason(unsigned status);
/* Appends the line, without a line break: key=value pairs, or a JSON object with the same keys. */
void request_record_write(const request_record *r, bool as_json, buffer *out);
