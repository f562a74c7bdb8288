/* Making a wiki. */
#pragma once

#include "base/json.h"

/* Makes what is missing, and commits it. `import` is a folder whose *.md become articles, or NULL; none replaces an
 * article. *reply is {result, status}, and the caller's. */
gesso_status wiki_set_up(const char *import, json_t **reply, gesso_error *err);
