/* Cuts a template into tokens, and settles all white-space control on the way. Comments and raw blocks end here. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_PRINT,     /* {{ */
    TOKEN_STATEMENT, /* {% */
    TOKEN_CLOSE,     /* the }} or %} that matches */
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
} token_kind;

typedef struct {
    token_kind kind;
    int line;
    string text;
    value literal;
} token;

/* Ends with two TOKEN_END, so a parser may look one ahead anywhere. Keeps nothing of `source`. */
const token *jinja_lex(jinja_run *r, string source);
