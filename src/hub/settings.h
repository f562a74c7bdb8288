/* Where the Hub and its cache are, from the same variables that huggingface_hub reads. */
#pragma once

#include "base/file.h"

typedef struct {
    char cache[PATH_MAX];
    char endpoint[1024];         /* with no slash at its end */
    char token[1024];            /* empty for none */
    char certificates[PATH_MAX]; /* a bundle of trusted certificates; empty for the system's */
    long stall_s;                /* a connection that is silent for this long counts as dropped */
    bool offline;
} hub_settings;

gesso_status hub_settings_from_environment(hub_settings *out, gesso_error *err);
