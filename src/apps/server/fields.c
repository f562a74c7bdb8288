#include "apps/server/fields.h"

#include <ctype.h>
#include <microhttpd.h>
#include <stdarg.h>
#include <string.h>

#include "apps/server/redact.h"
#include "base/account.h"
#include "base/file.h"

/* Templates, schemas and jansson itself all recurse over what a request nests. */
enum { NESTING_MAX = 128 };
enum { VALUES_MAX = 2000000 }; /* one takes three bytes to send, and up to a hundred times that to hold */
enum { VALUE_BYTES = 64, CONTAINER_BYTES = 160 }; /* about what jansson takes */

/* ---- Refusals ---- */

void refuse(refusal *r, unsigned status, const char *format, ...) {
    if (r->status) return;
    char message[sizeof r->cause.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    r->status = status;
    error_record(&r->original, GESSO_INVALID, "%s", message);
    r->cause = r->original;
    redact_paths(r->cause.message);
}

void refusal_keep_paths(refusal *r) { r->cause = r->original; }

void refuse_field(refusal *r, const char *field, const char *format, ...) {
    if (r->status) return;
    char rest[sizeof r->cause.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, sizeof rest, format, arguments);
    va_end(arguments);
    refuse(r, MHD_HTTP_BAD_REQUEST, "%s %s", field, rest);
    r->field = field;
}

static unsigned status_of(gesso_status kind) {
    switch (kind) {
    case GESSO_INVALID:
    case GESSO_TOO_LONG:
    case GESSO_UNSUPPORTED: return MHD_HTTP_BAD_REQUEST;
    case GESSO_NOT_FOUND: return MHD_HTTP_NOT_FOUND;
    case GESSO_CONFLICT: return MHD_HTTP_CONFLICT;
    case GESSO_BUSY: return MHD_HTTP_TOO_MANY_REQUESTS;
    case GESSO_NO_MEMORY: return MHD_HTTP_SERVICE_UNAVAILABLE;
    default: return MHD_HTTP_INTERNAL_SERVER_ERROR;
    }
}

void refuse_error(refusal *r, const gesso_error *err) {
    /* Coding agents look for this code, and then shorten their history. */
    if (!r->status && err->kind == GESSO_TOO_LONG) r->code = "context_length_exceeded";
    refuse(r, status_of(err->kind), "%s", err->message);
}

void refuse_no_memory(refusal *r) { refuse(r, status_of(GESSO_NO_MEMORY), "the server is out of memory"); }

/* ---- Bodies ---- */

/* Whether the text, which a NUL follows, starts with the escape of a surrogate whose second digit is in `digits`. */
static bool is_surrogate(const char *text, const char *digits) {
    return text[0] == '\\' && text[1] == 'u' && (text[2] == 'd' || text[2] == 'D') && text[3] &&
           strchr(digits, text[3]) && isxdigit((unsigned char)text[4]) && isxdigit((unsigned char)text[5]);
}

/* Returns the length of the escape at `text`. JavaScript clients that shorten a string may cut a surrogate pair, and
 * jansson would refuse the half that is left, so that becomes U+FFFD. */
static size_t mend_escape(char *text) {
    static const char replacement[] = {'f', 'f', 'f', 'd'};
    if (is_surrogate(text, "89abAB") && is_surrogate(text + 6, "cdefCDEF")) return 12;
    if (is_surrogate(text, "89abcdefABCDEF")) memcpy(text + 2, replacement, sizeof replacement);
    return 2;
}

/* Also sets memory aside for the tree, so that several large ones are built in turn, and do not all fail halfway. */
static gesso_status scan_body(buffer *text, const char *name, gesso_error *err) {
    bool in_string = false;
    size_t values = 0, containers = 0;
    for (size_t i = 0, depth = 0; i < text->length; i++) {
        const char c = text->data[i];
        if (c == '"') in_string = !in_string;
        if (in_string && c == '\\') i += mend_escape(text->data + i) - 1;
        if (in_string) continue;
        const bool opens = c == '[' || c == '{';
        if (opens && ++depth > NESTING_MAX)
            return error_set(err, GESSO_INVALID, "%s nests more than %d levels deep", name, NESTING_MAX);
        if ((opens || c == ',') && ++values > VALUES_MAX)
            return error_set(err, GESSO_INVALID, "%s has more than %d values", name, VALUES_MAX);
        if ((c == ']' || c == '}') && depth) depth--;
        containers += opens;
    }
    const size_t bytes = 3 * text->length + (values - containers) * VALUE_BYTES + containers * CONTAINER_BYTES;
    return account_expect(bytes) ? GESSO_OK : error_no_memory(err);
}

json_t *parse_any_body(refusal *r, buffer *text) {
    static const char name[] = "the request's body";
    gesso_error err;
    json_t *body = NULL;
    gesso_status status = text->failed ? error_no_memory(&err) : text_from_saved(text, name, &err);
    if (status == GESSO_OK) status = scan_body(text, name, &err);
    if (status == GESSO_OK) status = json_parse(text->data, text->length, name, &body, &err);
    if (status == GESSO_OK) return body;
    refuse_error(r, &err);
    r->not_json = status == GESSO_INVALID;
    return NULL;
}

json_t *parse_body(refusal *r, buffer *text) {
    json_t *body = parse_any_body(r, text);
    if (!body || json_is_object(body)) return body;
    refuse(r, MHD_HTTP_BAD_REQUEST, "the request's body must be a JSON object");
    json_decref(body);
    return NULL;
}

/* ---- Fields ---- */

static json_t *field_of_type(refusal *r, const json_t *object, const char *name, json_type type, const char *expected) {
    json_t *value = json_member(object, name);
    if (!value || json_typeof(value) == type) return value;
    refuse_field(r, name, "must be %s", expected);
    return NULL;
}

json_t *field_object(refusal *r, const json_t *object, const char *name) {
    return field_of_type(r, object, name, JSON_OBJECT, "an object");
}

json_t *field_array(refusal *r, const json_t *object, const char *name) {
    return field_of_type(r, object, name, JSON_ARRAY, "a list");
}

json_t *field_string(refusal *r, const json_t *object, const char *name) {
    return field_of_type(r, object, name, JSON_STRING, "a string");
}

void field_setting(refusal *r, const json_t *object, const setting *row, void *values, setting_memory *lists) {
    gesso_error err;
    if (setting_read(row, object, values, lists, &err) == GESSO_OK || r->status) return;
    refuse_error(r, &err);
    r->field = row->field;
}

const char *field_word(refusal *r, const json_t *object, const char *name) {
    const char *text = NULL;
    field_setting(r, object, &(const setting){.field = name, .type = SETTING_TEXT}, (void *)&text, NULL);
    return text;
}

bool field_flag(refusal *r, const json_t *object, const char *name, bool fallback) {
    field_setting(r, object, &(const setting){.field = name, .type = SETTING_BOOL}, &fallback, NULL);
    return fallback;
}

size_t field_count(refusal *r, const json_t *object, const char *name, size_t least, size_t fallback) {
    field_setting(r, object, &(const setting){.field = name, .type = SETTING_INT, .least = (double)least}, &fallback,
                  NULL);
    return fallback;
}

int field_choice(refusal *r, const json_t *object, const char *name, const char *words) {
    int index = -1;
    field_setting(r, object, &(const setting){.field = name, .type = SETTING_ENUM, .value = words}, &index, NULL);
    return index;
}

json_t *required(refusal *r, const char *name, json_t *value) {
    if (!value) refuse_field(r, name, "is required");
    return value;
}

bool string_is(const json_t *value, const char *text) {
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           !strcmp(json_string_value(value), text);
}

/* ---- Building ---- */

void put(refusal *r, json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) != 0) refuse_no_memory(r);
}

void push(refusal *r, json_t *array, json_t *value) {
    if (json_array_append_new(array, value) != 0) refuse_no_memory(r);
}
