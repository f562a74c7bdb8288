/* Reading a request's JSON, and refusing it. The first refusal sticks, so a reader goes through its fields without a
 * test after each, and looks once at the end. A field that is null counts as absent. */
#pragma once

#include "base/settings/table.h"

/* Starts as {0}. */
typedef struct {
    unsigned status;          /* of HTTP; 0 while nothing is refused */
    const char *field, *code; /* literals, or NULL */
    gesso_error cause;        /* for the client, so with no absolute path */
    const char *reason;       /* for the log, if the code and the status say too little; a literal */
    gesso_error original;     /* for the log */
    bool not_json;            /* the body could not be parsed */
} refusal;

void refuse(refusal *r, unsigned status, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* A 400 whose message is the field's name, followed by the rest. */
void refuse_field(refusal *r, const char *field, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* Puts back the paths in the message, for one that quotes nothing but the request. */
void refusal_keep_paths(refusal *r);
/* The one place where the kind of an error becomes a status. */
void refuse_error(refusal *r, const gesso_error *err);
void refuse_no_memory(refusal *r);

/* Parses a body, which must be an object. It may rewrite the text. NULL if it is refused. */
json_t *parse_body(refusal *r, buffer *text);
json_t *parse_any_body(refusal *r, buffer *text); /* of any type */

/* As setting_read, but a failure refuses the request. */
void field_setting(refusal *r, const json_t *object, const setting *row, void *values, setting_memory *lists);
/* Each gives NULL, or the fallback, for a field that is absent or refused. */
json_t *field_object(refusal *r, const json_t *object, const char *name);
json_t *field_array(refusal *r, const json_t *object, const char *name);
json_t *field_string(refusal *r, const json_t *object, const char *name);
const char *field_word(refusal *r, const json_t *object, const char *name); /* a string with no NUL */
bool field_flag(refusal *r, const json_t *object, const char *name, bool fallback);
size_t field_count(refusal *r, const json_t *object, const char *name, size_t least, size_t fallback);
/* The index of the field's word in `words`, such as "low|high"; -1 if it is absent or refused. */
int field_choice(refusal *r, const json_t *object, const char *name, const char *words);
/* Gives `value` back, and refuses the request if it is NULL. */
json_t *required(refusal *r, const char *name, json_t *value);

bool string_is(const json_t *value, const char *text);
static inline bool has_type(const json_t *object, const char *type) {
    return string_is(json_member(object, "type"), type);
}

/* Building JSON. These two take the reference to `value`; if it or its place is NULL, memory has run out. */
void put(refusal *r, json_t *object, const char *key, json_t *value);
void push(refusal *r, json_t *array, json_t *value);
static inline json_t *buffer_json(const buffer *text) { return json_stringn(buffer_text(text), text->length); }
static inline json_t *count_json(size_t count) { return json_integer((json_int_t)count); }
