/* A checkpoint's chat template, with the variables that transformers gives it. Once loaded it is only read, so any
 * number of threads may render at once. */
#pragma once

#include <time.h>

#include "base/buffer.h"
#include "base/json.h"

typedef struct chat_template chat_template;

/* Loads `file` if it is given, and else the template in the checkpoint's `folder`: chat_template.jinja,
 * chat_template.json, or the one in tokenizer_config.json. The folder also supplies the special tokens; it may be NULL
 * if there is a file. A folder without a template is GESSO_NOT_FOUND. */
gesso_status chat_template_load(const char *folder, const char *file, chat_template **out, gesso_error *err);
void chat_template_free(chat_template *template); /* accepts NULL */

/* Appends the prompt for `variables`, an object with `messages` and whatever else the template reads. Unless they are
 * given, special tokens such as `bos_token` are the checkpoint's, `tools` and `documents` are none, and
 * `add_generation_prompt` is false. */
gesso_status chat_template_render(const chat_template *template, const json_t *variables, buffer *out,
                                  gesso_error *err);
/* The same, with the time that strftime_now reports. */
gesso_status chat_template_render_at(const chat_template *template, const json_t *variables, time_t now, buffer *out,
                                     gesso_error *err);
