/* Jinja templates, as transformers sets Jinja2 up for chat: the immutable sandbox, trim_blocks and lstrip_blocks on,
 * no autoescape. A template comes with a download and its variables with a request, so neither is trusted: steps,
 * depth and memory are bounded. A parsed template is only read, and may render on many threads at once. */
#pragma once

#include <time.h>

#include "base/buffer.h"
#include "base/json.h"

typedef struct jinja_template jinja_template;

/* Errors, now and in rendering, read "<name>:<line>: ...". */
gesso_status jinja_parse(const char *source, size_t length, const char *name, jinja_template **out, gesso_error *err);
void jinja_free(jinja_template *template); /* accepts NULL */

/* Appends the output, or nothing on failure. `variables` is an object; `now` is what strftime_now reports. */
gesso_status jinja_render(const jinja_template *template, const json_t *variables, time_t now, buffer *out,
                          gesso_error *err);
