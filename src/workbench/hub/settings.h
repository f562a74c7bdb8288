/* Where the Hub and its cache are, from the same variables that huggingface_hub reads. */
#pragma once

#include <stdatomic.h>

#include "base/file.h"

typedef struct {
    char cache[PATH_MAX];
    char endpoint[1024];         /* with no slash at its end */
    char token[1024];            /* empty for none */
    char certificates[PATH_MAX]; /* a bundle of trusted certificates; empty for the system's */
    long stall_s;                /* a connection that is silent for this long counts as dropped */
    bool offline;
    const atomic_bool *cancelled; /* the caller's, or NULL; once it is set, calls fail within about a second */
} hub_settings;

/* The token is the one that hub_save_token saved, else huggingface_hub's. */
gesso_status hub_settings_from_environment(hub_settings *out, gesso_error *err);
/* The cache alone, for work that a bad token or endpoint should not stop. */
gesso_status hub_find_cache(char out[PATH_MAX], gesso_error *err);
/* Keeps a token in gesso's data folder, in a file that only its owner may read. */
gesso_status hub_save_token(const char *token, gesso_error *err);

static inline bool hub_is_cancelled(const hub_settings *settings) {
    return settings->cancelled && *settings->cancelled;
}
