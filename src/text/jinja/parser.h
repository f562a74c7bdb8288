/* What the parser of statements and the parser of expressions share. */
#pragma once

#include "text/jinja/syntax.h"

typedef struct {
    jinja_run *r;
    const token *next;
    bool in_loop;
} parser;

/* `word` is a name or a symbol. */
static inline bool token_is(const token *t, const char *word) {
    return (t->kind == TOKEN_NAME || t->kind == TOKEN_SYMBOL) && string_is(t->text, word);
}

static inline bool accept_word(parser *p, const char *word) {
    const bool present = token_is(p->next, word);
    p->next += present;
    return present;
}

static inline _Noreturn void fail_expecting(parser *p, const char *wanted) {
    p->r->line = p->next->line;
    if (p->next->kind == TOKEN_END) jinja_fail(p->r, "expected %s, found the end of the template", wanted);
    jinja_fail(p->r, "expected %s, found '%.*s'", wanted, STRING_SHOWN(p->next->text));
}

static inline void expect_word(parser *p, const char *word) {
    if (!accept_word(p, word)) fail_expecting(p, word);
}

static inline string expect_name(parser *p) {
    if (p->next->kind != TOKEN_NAME) fail_expecting(p, "a name");
    return p->next++->text;
}

static inline node *new_node(parser *p, node_kind kind, node *left) {
    node *n = jinja_allocate(p->r, 1, sizeof *n);
    *n = (node){.kind = kind, .line = p->r->line = p->next->line, .left = left};
    return n;
}

static inline node *literal_node(parser *p, value literal) {
    node *n = new_node(p, NODE_LITERAL, NULL);
    n->literal = literal;
    return n;
}

/* Adds to a list whose end is at *tail. */
static inline node *append_node(node ***tail, node *n) {
    **tail = n;
    *tail = &n->next;
    return n;
}

node *jinja_parse_expression(parser *p);
/* An expression, or a tuple without brackets. After `if` and `for ... in`, a following `if` is not a conditional. */
node *jinja_parse_tuple(parser *p, bool conditionals);
/* A chain of filters on `input`, from just after its first bar. */
node *jinja_parse_filters(parser *p, node *input);
