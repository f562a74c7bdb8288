/* Keeps the host's folders, and so its users' names, out of what clients are told. */
#pragma once

#include <limits.h>

#include "base/json.h"

/* Shortens each absolute path in a message to its last name, in place. The disk is not consulted, or a client could
 * learn what exists from how its own words came back. */
void redact_paths(char *message);
/* The same for every member named "error" or "unsupported_reason", at any depth. Gives `value` back. */
json_t *redact_errors(json_t *value);

/* A model's own name, in a Hub id, a folder's path, or the path of a snapshot in the cache. Moves *name to its start,
 * and gives its length. */
size_t model_bare_name(const char **name);
/* What clients are told that a model is called: `name`, or if that is an absolute path, its bare name. */
void redact_model_name(const char *name, char shown[PATH_MAX]);
