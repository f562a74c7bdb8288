/* From spellings back to bytes. The file's decoder is run over each token once, when the tokenizer opens, which is
 * what lets a reply be decoded token by token. A decoder that looks across tokens is refused. */
#pragma once

#include "text/tokenizer/tokenizer_json.h"

/* Fills `bytes`, which starts empty. *drops_first_space says that a space which opens a whole text is not part of it.
 */
gesso_status decode_spellings(const json_t *tree, const string_table *spellings, string_table *bytes,
                              bool *drops_first_space, gesso_error *err);
