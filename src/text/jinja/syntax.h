/* A template's tokens, the tree that they are parsed into, and running that. */
#pragma once

#include "text/jinja/operators.h"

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

/* Beside each kind: the members of `node` that it uses. */
typedef enum {
    NODE_LITERAL,         /* literal */
    NODE_NAME,            /* name */
    NODE_LIST,            /* items */
    NODE_TUPLE,           /* items */
    NODE_DICT,            /* items: a key, its value, and so on */
    NODE_ATTRIBUTE,       /* left.name */
    NODE_INDEX,           /* left[right] */
    NODE_SLICE,           /* left[items]: start, stop and step */
    NODE_CALL,            /* left(items) */
    NODE_FILTER,          /* left | name(items), and function; without a left, it filters a block's text */
    NODE_TEST,            /* left is name(items), and function */
    NODE_NOT,             /* left */
    NODE_AND,             /* left, right */
    NODE_OR,              /* left, right */
    NODE_BINARY,          /* left operation right */
    NODE_COMPARISON,      /* left, items: each with its operation and its operand in `right` */
    NODE_CONDITIONAL,     /* left if condition else right */
    NODE_KEYWORD,         /* name=right, among arguments or parameters */
    NODE_SPREAD,          /* *left, among arguments */
    NODE_SPREAD_KEYWORDS, /* **left, likewise */

    NODE_PRINT,   /* right; plain text is a literal */
    NODE_IF,      /* condition, body, otherwise */
    NODE_FOR,     /* left in right if condition, recursive, body, otherwise */
    NODE_SET,     /* left = right */
    NODE_CAPTURE, /* an expression: the text of body, through the filters in right */
    NODE_MACRO,   /* an expression: name(items), body */
    NODE_WITH,    /* items: NODE_SET each; body */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

typedef struct node {
    node_kind kind;
    int line;
    jinja_operator operation;
    bool recursive;
    string name;
    value literal;
    const struct builtin *function; /* NULL if unknown, which is an error only if it is reached */
    struct node *left, *right, *condition;
    struct node *items, *body, *otherwise; /* lists, through `next` */
    struct node *next;
} node;

/* The template's statements. */
const node *jinja_parse_tokens(jinja_run *r, const token *tokens);

/* The `loop` variable. */
typedef struct loop {
    const node *statement;
    struct scope *outer;
    value sequence; /* a list or a range */
    size_t index, count, depth;
    value last_seen; /* by loop.changed */
} loop;

string jinja_execute(jinja_run *r, const node *body, const dict *variables);
value jinja_loop_attribute(const loop *l, string name);
