/* Finished responses, held in memory so that `previous_response_id` can name one. Values are kept as text, so no JSON
 * is shared between threads. The least recently used go first. Any thread may call these. */
#pragma once

#include "base/json.h"

typedef struct response_store response_store;

typedef struct {
    size_t entries, bytes, max_bytes, ttl_ms;
} response_store_stats;

/* An entry lasts for `ttl_ms` after its last use. NULL if memory runs out. */
response_store *response_store_new(size_t max_bytes, size_t ttl_ms);
void response_store_free(response_store *s); /* accepts NULL */

/* False if the value is too large to keep. */
bool response_store_put(response_store *s, const char *id, const json_t *value);
/* False if there is no such entry. Otherwise the caller owns *out, which is NULL if memory ran out. */
bool response_store_get(response_store *s, const char *id, json_t **out);
bool response_store_delete(response_store *s, const char *id);
response_store_stats response_store_statistics(response_store *s);
