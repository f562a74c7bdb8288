/* JSON through jansson. These wrappers survive a failed allocation and huge integers, which jansson's own calls do not.
 */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

/* Sets jansson up for the process. Call it before starting threads that use JSON; parsing does too. */
void json_prepare(void);

/* Parses any JSON value; errors read "<name>:<line>: ...". Strings may hold NUL, and an integer beyond 64 bits, which
 * many tokenizer configs have, becomes a real. */
gesso_status json_parse(const char *text, size_t length, const char *name, json_t **out, gesso_error *err);
/* The same for text that starts on a later line of its file. */
gesso_status json_parse_at(const char *text, size_t length, const char *name, size_t first_line, json_t **out,
                           gesso_error *err);
/* For text that need not be JSON, which gives GESSO_OK and NULL. It fails only for lack of memory. */
gesso_status json_parse_if_valid(const char *text, size_t length, json_t **out, gesso_error *err);
/* Reads a file that must hold an object. A missing file is GESSO_NOT_FOUND. */
gesso_status json_read_object(const char *path, json_t **out, gesso_error *err);
/* As json_read_object for <folder>/<name>, but a missing file gives GESSO_OK and NULL. */
gesso_status json_read_optional(const char *folder, const char *name, json_t **out, gesso_error *err);

/* A member, or NULL if it is absent or null, or if `object` is no object. */
json_t *json_member(const json_t *object, const char *key);
/* A member as a string, or "" if it is none; and as an integer, or 0. */
const char *json_text(const json_t *object, const char *key);
static inline json_int_t json_number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* A member as a string, or NULL if it is none; and as a real or an integer, or 0. */
static inline const char *json_text_or_null(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}
static inline double json_figure(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}
/* For keys that are not followed by a NUL, as jansson 2.14's json_object_getn and json_object_setn_new, which Ubuntu
 * 22.04 lacks. No key may hold a NUL. */
json_t *json_get_sized(const json_t *object, const char *key, size_t length);
int json_set_sized(json_t *object, const char *key, size_t length, json_t *value);
bool json_is_text(const json_t *value, const char *text);

/* A JSON string from bytes that may not be UTF-8, such as a header's or a path's. Ill-formed ones become U+FFFD. */
json_t *json_repaired(const char *bytes, size_t length);
json_t *text_json(const char *text);
/* A float as a person would type it: 0.7, and not 0.699999988. */
json_t *float_json(float value);
/* Appends the value as compact JSON, and releases it. NULL fails the buffer. */
void append_json(buffer *out, json_t *value);
/* The bytes of the value as compact JSON, or 0 for NULL. */
static inline size_t json_length(const json_t *json) {
    return json_dumpb(json, NULL, 0, JSON_COMPACT | JSON_ENCODE_ANY);
}
/* As json_dumps, which may leave a key out when memory runs short. The caller frees the result; NULL on failure. */
char *json_to_text(const json_t *value, size_t flags);

/* jansson's constructors give NULL when memory runs out, and take NULL as a failure. These three carry that on, so that
 * code which builds a value checks once, at the end. */

/* Appends to an array, and takes the reference. On failure it releases the array and leaves NULL in its place. */
void json_push(json_t **array, json_t *value);
/* Stores a result in *out, and reports a NULL as lack of memory. */
gesso_status json_give(json_t *value, json_t **out, gesso_error *err);
/* Returns `status`. If that is a failure, it first releases *value and leaves NULL in its place. */
gesso_status json_keep_if_ok(gesso_status status, json_t **value);
