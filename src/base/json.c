#include "base/json.h"

#include <ctype.h>
#include <malloc.h>
#include <pthread.h>
#include <string.h>

#include "base/account.h"
#include "base/file.h"
#include "base/utf8.h"

enum { PARSE_FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL };

static bool fits_64_bits(const char *digits, size_t length) {
    static const char largest[] = "9223372036854775807";
    return length < sizeof largest - 1 || (length == sizeof largest - 1 && memcmp(digits, largest, length) <= 0);
}

/* Copies the text, with ".0" after each integer that jansson cannot hold. */
static void widen_big_integers(const char *text, size_t length, buffer *out) {
    for (size_t start = 0, end; start < length; start = end) {
        bool integer = isdigit((unsigned char)text[start]);
        end = start + 1;
        if (text[start] == '"') {
            while (end < length && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
            end = end < length ? end + 1 : length;
        } else if (integer) {
            for (; end < length && text[end] && strchr("0123456789.eE+-", text[end]); end++)
                integer = integer && isdigit((unsigned char)text[end]);
        }
        buffer_append(out, text + start, end - start);
        if (integer && !fits_64_bits(text + start, end - start)) buffer_append_string(out, ".0");
    }
}

/* jansson's reader drops the characters that it has no memory for, and may then run past the end of a string. So its
 * allocator is watched, and once that has failed in a parse it goes on failing. Its memory is charged to the thread's
 * account too. The program's own use sees no change. */
static json_malloc_t plain_malloc;
static json_free_t plain_free;
static _Thread_local enum { NOT_PARSING, PARSING, STARVED } parse_state;

/* With malloc's own header, which is a third of a small value. */
static size_t footprint(void *memory) { return malloc_usable_size(memory) + sizeof(size_t); }

static void *charged_malloc(size_t bytes) {
    void *memory = account_charge(bytes) ? plain_malloc(bytes) : NULL;
    if (!memory || !account_current() || account_charge(footprint(memory) - bytes)) return memory;
    plain_free(memory);
    return NULL;
}

static void *watched_malloc(size_t bytes) {
    void *memory = parse_state == STARVED ? NULL : charged_malloc(bytes);
    if (!memory && parse_state == PARSING) parse_state = STARVED;
    return memory;
}

static void watched_free(void *memory) {
    if (memory && account_current()) account_credit(footprint(memory));
    plain_free(memory);
}

static void watch_allocations(void) {
    json_get_alloc_funcs(&plain_malloc, &plain_free);
    json_set_alloc_funcs(watched_malloc, watched_free);
}

void json_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_allocations);
    json_object_seed(0);
}

gesso_status json_parse(const char *text, size_t length, const char *name, json_t **out, gesso_error *err) {
    return json_parse_at(text, length, name, 1, out, err);
}

gesso_status json_parse_at(const char *text, size_t length, const char *name, size_t first_line, json_t **out,
                           gesso_error *err) {
    json_error_t problem;
    json_prepare();
    parse_state = PARSING;
    *out = json_loadb(length ? text : "", length, PARSE_FLAGS, &problem);
    if (!*out && json_error_code(&problem) == json_error_numeric_overflow) {
        buffer widened = {0};
        widen_big_integers(text, length, &widened);
        if (widened.failed) parse_state = STARVED;
        if (!widened.failed) *out = json_loadb(widened.data, widened.length, PARSE_FLAGS, &problem);
        buffer_free(&widened);
    }
    const bool starved = parse_state == STARVED;
    parse_state = NOT_PARSING;
    if (starved) return json_keep_if_ok(error_no_memory(err), out);
    if (*out) return GESSO_OK;
    const size_t line = first_line + (problem.line > 1 ? (size_t)problem.line - 1 : 0);
    return error_set(err, GESSO_INVALID, "%s:%zu: not valid JSON: %s", name, line, problem.text);
}

gesso_status json_parse_if_valid(const char *text, size_t length, json_t **out, gesso_error *err) {
    return json_parse(text, length, "", out, NULL) == GESSO_NO_MEMORY ? error_no_memory(err) : GESSO_OK;
}

gesso_status json_read_object(const char *path, json_t **out, gesso_error *err) {
    *out = NULL;
    buffer text = {0};
    gesso_status status = file_read_text(path, &text, err);
    if (status == GESSO_OK) status = json_parse(text.data, text.length, path, out, err);
    buffer_free(&text);
    if (status != GESSO_OK || json_is_object(*out)) return status;
    return json_keep_if_ok(error_set(err, GESSO_INVALID, "%s must hold a JSON object", path), out);
}

gesso_status json_read_optional(const char *folder, const char *name, json_t **out, gesso_error *err) {
    char path[PATH_MAX];
    *out = NULL;
    TRY(path_join(path, folder, name, err));
    return path_exists(path) ? json_read_object(path, out, err) : GESSO_OK;
}

json_t *json_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static json_t *search_members(json_t *object, const char *key, size_t length) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (object, name, value)
        if (strlen(name) == length && memcmp(name, key, length) == 0) return value;
    return NULL;
}

/* It allocates nothing, since its callers could not tell a failure from a missing key. */
json_t *json_get_sized(const json_t *object, const char *key, size_t length) {
    char terminated[256] = "";
    if (length >= sizeof terminated) return search_members((json_t *)object, key, length);
    if (length) memcpy(terminated, key, length);
    return strlen(terminated) == length ? json_object_get(object, terminated) : NULL;
}

int json_set_sized(json_t *object, const char *key, size_t length, json_t *value) {
    char *terminated = length && memchr(key, 0, length) ? NULL : strndup(length ? key : "", length);
    const int result = json_object_set_new(object, terminated, value);
    free(terminated);
    return result;
}

bool json_is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

const char *json_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

json_t *json_repaired(const char *bytes, size_t length) {
    buffer repaired = {0};
    utf8_append_repaired(&repaired, bytes, length);
    json_t *string = repaired.failed ? NULL : json_stringn_nocheck(buffer_text(&repaired), repaired.length);
    buffer_free(&repaired);
    return string;
}

json_t *text_json(const char *text) { return json_repaired(text, strlen(text)); }

void json_push(json_t **array, json_t *value) {
    if (json_array_append_new(*array, value) != 0) json_keep_if_ok(GESSO_NO_MEMORY, array);
}

gesso_status json_give(json_t *value, json_t **out, gesso_error *err) {
    return (*out = value) ? GESSO_OK : error_no_memory(err);
}

gesso_status json_keep_if_ok(gesso_status status, json_t **value) {
    if (status == GESSO_OK) return GESSO_OK;
    json_decref(*value);
    *value = NULL;
    return status;
}

static int append_piece(const char *piece, size_t length, void *out) {
    buffer_append(out, piece, length);
    return 0;
}

void append_json(buffer *out, json_t *value) {
    out->failed |= !value || json_dump_callback(value, append_piece, out, JSON_COMPACT | JSON_ENCODE_ANY) != 0;
    json_decref(value);
}

char *json_to_text(const json_t *value, size_t flags) {
    buffer text = {0};
    if (json_dump_callback(value, append_piece, &text, flags) != 0 || text.failed) buffer_free(&text);
    return text.data;
}

json_t *float_json(float value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.7g", value);
    return json_real(strtod(digits, NULL));
}
