/* Names that come from a user or from the Hub and end up in paths. Each is checked here before anything is made. */
#pragma once

#include "base/error.h"

enum { COMMIT_DIGITS = 40, SHA256_DIGITS = 64 };

/* [owner/]name, each of at most 96 letters, digits, dots, dashes and underscores, without "--" or "..". */
gesso_status hub_check_repo(const char *repo, gesso_error *err);
/* A branch, a tag or a commit. */
gesso_status hub_check_revision(const char *revision, gesso_error *err);
/* Whether the text is exactly that many lower-case hexadecimal digits. */
bool hub_is_hex(const char *text, size_t digits);
