/* Safe strings, which Python's markupsafe calls Markup. Nothing is escaped when it is printed, but whatever is joined
 * to a safe string is, and published templates' prompts depend on that. */
#pragma once

#include "text/jinja/builtins.h"

static inline value safe_value(string s) { return (value){.kind = VALUE_STRING, .safe = true, .string = s}; }

/* A safe string, with HTML's special characters escaped unless the value is safe already. */
value jinja_escape(jinja_run *r, value v);
/* The same for each string in what follows a safe format's `%`. */
value jinja_escape_within(jinja_run *r, value v);
