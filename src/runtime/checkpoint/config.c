#include "runtime/checkpoint/config.h"

#include <float.h>

/* The field if it is there and `valid`; else NULL. */
static const json_t *accept(config c, const char *key, const json_t *value, bool valid, const char *wanted) {
    if (value && !valid) fail_once(c.fault, GESSO_INVALID, "%s: \"%s\" must be %s", c.file, key, wanted);
    return valid ? value : NULL;
}

bool config_has(config c, const char *key) { return json_member(c.object, key) != NULL; }

config config_section(config c, const char *key) {
    const json_t *value = json_member(c.object, key);
    c.object = accept(c, key, value, json_is_object(value), "an object");
    return c;
}

static size_t whole_number(config c, const char *key, double least, size_t fallback, const char *wanted) {
    const json_t *value = json_member(c.object, key);
    const double number = json_number_value(value);
    const bool in_range = json_is_number(value) && number >= least && number <= CONFIG_SIZE_MAX;
    return accept(c, key, value, in_range && number == (double)(size_t)number, wanted) ? (size_t)number : fallback;
}

size_t config_size(config c, const char *key, size_t fallback) {
    if (!fallback && !config_has(c, key)) fail_once(c.fault, GESSO_INVALID, "%s lacks \"%s\"", c.file, key);
    return whole_number(c, key, 1, fallback ? fallback : 1, "a whole number from 1 to 16777216");
}

size_t config_count(config c, const char *key, size_t fallback) {
    return whole_number(c, key, 0, fallback, "a whole number from 0 to 16777216");
}

float config_real(config c, const char *key, float fallback) {
    const json_t *value = json_member(c.object, key);
    const double number = json_number_value(value);
    const bool valid = json_is_number(value) && number >= 0 && number <= FLT_MAX;
    return accept(c, key, value, valid, "a number, 0 or more") ? (float)number : fallback;
}

bool config_flag(config c, const char *key, bool fallback) {
    const json_t *value = json_member(c.object, key);
    return accept(c, key, value, json_is_boolean(value), "true or false") ? json_is_true(value) : fallback;
}

const char *config_text(config c, const char *key, const char *fallback) {
    const json_t *value = json_member(c.object, key);
    return accept(c, key, value, json_is_string(value), "a string") ? json_string_value(value) : fallback;
}
