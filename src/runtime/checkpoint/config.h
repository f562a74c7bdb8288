/* Typed reading of a config's fields. The first fault is kept and later reads give harmless values, so that a reader
 * states its fields one after the other and checks once. */
#pragma once

#include "base/json.h"

/* No count or width in a config may exceed this, so the product of any two, times a few, fits in size_t. */
enum { CONFIG_SIZE_MAX = 1 << 24 };

/* Holds the first of many errors. Starts as {0}, which is GESSO_OK. */
typedef gesso_error first_error;

#define fail_once(fault, kind_, ...) ((fault)->kind == GESSO_OK ? error_record(fault, kind_, __VA_ARGS__) : (void)0)

typedef struct {
    const json_t *object; /* NULL has no fields */
    const char *file;     /* for messages */
    first_error *fault;
} config;

/* A field that is absent or null takes the fallback. */
bool config_has(config c, const char *key);
config config_section(config c, const char *key);
/* From 1 to CONFIG_SIZE_MAX. With a fallback of 0 the field is required. */
size_t config_size(config c, const char *key, size_t fallback);
/* From 0 to CONFIG_SIZE_MAX. */
size_t config_count(config c, const char *key, size_t fallback);
/* Finite, and not negative. */
float config_real(config c, const char *key, float fallback);
bool config_flag(config c, const char *key, bool fallback);
const char *config_text(config c, const char *key, const char *fallback);
