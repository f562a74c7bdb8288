/* Keeps the host's folders, and so its users' names, out of what clients are told. */
#pragma once

#include "base/json.h"

/* Shortens each absolute path in a message to its last name, in place. The disk is not consulted, or a client could
 * learn what exists from how its own words came back. */
void redact_paths(char *message);
/* The same for every member named "error" or "unsupported_reason", at any depth. Gives `value` back. */
json_t *redact_errors(json_t *value);
