/* The tokenizer in a GGUF file, as the files that it was converted from would give it. `path` may be any file of a
 * split model. */
#pragma once

#include "text/tokenizer/tokenizer_json.h"

/* As tokenizer_json_read. A file without a vocabulary is GESSO_NOT_FOUND. */
gesso_status tokenizer_gguf_read(const char *path, json_t **tree, vocabulary *words, merge_list *merges,
                                 gesso_error *err);
/* Fails as that would for the kind of tokenizer, without reading its vocabulary. */
gesso_status tokenizer_gguf_check(const char *path, gesso_error *err);
/* What tokenizer_config.json would hold: the named tokens and the chat templates. */
gesso_status tokenizer_gguf_config(const char *path, json_t **out, gesso_error *err);
