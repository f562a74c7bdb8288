/* Compiles JSON Schema's regular expressions to DFAs. PCRE2 can only test a whole text, and a token mask must know
 * whether a prefix can still become a match.
 *
 * Validators disagree on whether \d, \w and \s reach beyond ASCII, so an automaton takes only what all of them take. */
#pragma once

#include "base/buffer.h"
#include "text/grammar/dfa.h"

/* Accepts the texts in which the pattern is found. Lookaheads may follow an opening ^, and stand nowhere else. */
gesso_status regex_compile(const char *pattern, size_t *budget, dfa *out, gesso_error *err);
/* Appends the pattern that matches just this text. */
void regex_quote(buffer *out, const char *text, size_t length);
