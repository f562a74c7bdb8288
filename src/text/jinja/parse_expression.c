/* Expressions, by recursive descent, with Jinja2's precedence. From the loosest: conditionals, or, and, not,
 * comparisons, + and -, ~, products, powers, filters and tests, signs, then attributes, indexes and calls. */
#include "text/jinja/builtins.h"
#include "text/jinja/parser.h"

/* Up to and including `closing`. A dict's items alternate with colons. */
static node *parse_items(parser *p, node_kind kind, const char *closing) {
    node *n = new_node(p, kind, NULL), **tail = &n->items;
    while (!token_is(p->next, closing)) {
        append_node(&tail, jinja_parse_expression(p));
        if (kind == NODE_DICT) {
            expect_word(p, ":");
            append_node(&tail, jinja_parse_expression(p));
        }
        if (!accept_word(p, ",")) break;
    }
    expect_word(p, closing);
    return n;
}

static node *parse_literal(parser *p) {
    node *n = literal_node(p, p->next->literal);
    for (p->next++; n->literal.kind == VALUE_STRING && p->next->literal.kind == VALUE_STRING; p->next++)
        jinja_append(p->r, &n->literal.string, p->next->literal.string);
    if (n->literal.kind == VALUE_STRING) n->literal.string.room = NULL; /* shared between renderings */
    return n;
}

static node *parse_primary(parser *p) {
    if (p->next->kind == TOKEN_LITERAL) return parse_literal(p);
    if (accept_word(p, "true") || accept_word(p, "True")) return literal_node(p, boolean_value(true));
    if (accept_word(p, "false") || accept_word(p, "False")) return literal_node(p, boolean_value(false));
    if (accept_word(p, "none") || accept_word(p, "None")) return literal_node(p, none_value());
    if (accept_word(p, "[")) return parse_items(p, NODE_LIST, "]");
    if (accept_word(p, "{")) return parse_items(p, NODE_DICT, "}");
    if (accept_word(p, "(")) {
        node *n = token_is(p->next, ")") ? new_node(p, NODE_TUPLE, NULL) : jinja_parse_tuple(p, true);
        expect_word(p, ")");
        return n;
    }
    if (p->next->kind != TOKEN_NAME) fail_expecting(p, "an expression");
    node *n = new_node(p, NODE_NAME, NULL);
    n->name = expect_name(p);
    return n;
}

/* From just after the opening bracket. */
static node *parse_arguments(parser *p) {
    node *first = NULL, **tail = &first;
    for (bool keywords = false; !token_is(p->next, ")");) {
        if (p->next->kind == TOKEN_NAME && token_is(p->next + 1, "=")) {
            node *keyword = append_node(&tail, new_node(p, NODE_KEYWORD, NULL));
            keyword->name = expect_name(p);
            p->next++;
            keyword->right = jinja_parse_expression(p);
            keywords = true;
        } else if (accept_word(p, "**")) {
            append_node(&tail, new_node(p, NODE_SPREAD_KEYWORDS, jinja_parse_expression(p)));
            keywords = true;
        } else if (accept_word(p, "*")) {
            append_node(&tail, new_node(p, NODE_SPREAD, jinja_parse_expression(p)));
            keywords = true;
        } else {
            if (keywords) fail_expecting(p, "another keyword argument");
            append_node(&tail, jinja_parse_expression(p));
        }
        if (!accept_word(p, ",")) break;
    }
    expect_word(p, ")");
    return first;
}

static node *parse_bound(parser *p) {
    const bool omitted = token_is(p->next, ":") || token_is(p->next, "]");
    return omitted ? literal_node(p, none_value()) : jinja_parse_expression(p);
}

static node *parse_subscript(parser *p, node *subject) {
    node *n = new_node(p, NODE_INDEX, subject);
    if (token_is(p->next, "]")) fail_expecting(p, "an index");
    node *first = parse_bound(p);
    if (accept_word(p, ":")) {
        node **tail = &n->items;
        n->kind = NODE_SLICE;
        append_node(&tail, first);
        append_node(&tail, parse_bound(p));
        accept_word(p, ":");
        append_node(&tail, parse_bound(p));
    } else {
        n->right = first;
    }
    expect_word(p, "]");
    return n;
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (accept_word(p, ".")) {
            n = new_node(p, p->next->literal.kind == VALUE_INTEGER ? NODE_INDEX : NODE_ATTRIBUTE, n);
            if (n->kind == NODE_INDEX)
                n->right = parse_literal(p);
            else
                n->name = expect_name(p);
        } else if (accept_word(p, "[")) {
            n = parse_subscript(p, n);
        } else if (accept_word(p, "(")) {
            n = new_node(p, NODE_CALL, n);
            n->line = n->left->line; /* the arguments often start on the next */
            n->items = parse_arguments(p);
        } else {
            return n;
        }
    }
}

node *jinja_parse_filters(parser *p, node *input) {
    do {
        input = new_node(p, NODE_FILTER, input);
        input->name = expect_name(p);
        input->function = jinja_find_filter(input->name);
        if (accept_word(p, "(")) input->items = parse_arguments(p);
    } while (accept_word(p, "|"));
    return input;
}

/* A test may take one argument without brackets: `n is divisibleby 3`. */
static bool starts_bare_argument(const token *t) {
    if (t->kind != TOKEN_NAME) return t->kind == TOKEN_LITERAL || token_is(t, "[") || token_is(t, "{");
    return !token_is(t, "and") && !token_is(t, "or") && !token_is(t, "if") && !token_is(t, "else");
}

static node *parse_test(parser *p, node *input) {
    const bool negated = accept_word(p, "not");
    node *n = new_node(p, NODE_TEST, input);
    n->name = expect_name(p);
    n->function = jinja_find_test(n->name);
    if (accept_word(p, "("))
        n->items = parse_arguments(p);
    else if (starts_bare_argument(p->next))
        n->items = parse_postfix(p, parse_primary(p));
    return negated ? new_node(p, NODE_NOT, n) : n;
}

static node *parse_signed(parser *p) {
    const bool minus = accept_word(p, "-");
    if (!minus && !accept_word(p, "+")) return parse_postfix(p, parse_primary(p));
    node *n = new_node(p, NODE_BINARY, NULL);
    n->operation = minus ? OPERATOR_NEGATE : OPERATOR_KEEP_SIGN;
    n->left = literal_node(p, integer_value(minus ? -1 : 1));
    jinja_enter(p->r);
    n->right = parse_signed(p);
    jinja_leave(p->r);
    return n;
}

static node *parse_filtered(parser *p) {
    for (node *n = parse_signed(p);;) {
        if (accept_word(p, "|"))
            n = jinja_parse_filters(p, n);
        else if (accept_word(p, "is"))
            n = parse_test(p, n);
        else
            return n;
    }
}

/* Moves past an operator of at least the given precedence, if one comes next. */
static bool accept_operator(parser *p, int precedence, jinja_operator *found) {
    if (precedence == PRECEDENCE_COMPARISON && token_is(p->next, "not") && token_is(p->next + 1, "in")) {
        p->next += 2;
        *found = OPERATOR_NOT_IN;
        return true;
    }
    for (*found = 0; *found < OPERATOR_NOT_IN; ++*found)
        if (jinja_operators[*found].precedence >= precedence && accept_word(p, jinja_operators[*found].symbol))
            return true;
    return false;
}

/* All of them group to the left in Jinja2, even **. */
static node *parse_arithmetic(parser *p, int precedence) {
    node *n = parse_filtered(p);
    for (jinja_operator operation; accept_operator(p, precedence, &operation);) {
        n = new_node(p, NODE_BINARY, n);
        n->operation = operation;
        n->right = parse_arithmetic(p, jinja_operators[operation].precedence + 1);
    }
    return n;
}

static node *parse_comparison(parser *p) {
    node *first = parse_arithmetic(p, PRECEDENCE_SUM), *links = NULL, **tail = &links;
    for (jinja_operator operation; accept_operator(p, PRECEDENCE_COMPARISON, &operation);) {
        node *link = append_node(&tail, new_node(p, NODE_BINARY, NULL));
        link->operation = operation;
        link->right = parse_arithmetic(p, PRECEDENCE_SUM);
    }
    if (!links) return first;
    node *n = new_node(p, NODE_COMPARISON, first);
    n->items = links;
    return n;
}

static node *parse_not(parser *p) {
    jinja_enter(p->r);
    node *n = accept_word(p, "not") ? new_node(p, NODE_NOT, parse_not(p)) : parse_comparison(p);
    jinja_leave(p->r);
    return n;
}

static node *parse_logic(parser *p, node_kind kind) {
    node *n = kind == NODE_OR ? parse_logic(p, NODE_AND) : parse_not(p);
    while (accept_word(p, kind == NODE_OR ? "or" : "and")) {
        n = new_node(p, kind, n);
        n->right = kind == NODE_OR ? parse_logic(p, NODE_AND) : parse_not(p);
    }
    return n;
}

node *jinja_parse_expression(parser *p) {
    jinja_enter(p->r);
    node *n = parse_logic(p, NODE_OR);
    while (accept_word(p, "if")) {
        n = new_node(p, NODE_CONDITIONAL, n);
        n->condition = parse_logic(p, NODE_OR);
        n->right = accept_word(p, "else") ? jinja_parse_expression(p) : literal_node(p, undefined_value());
    }
    jinja_leave(p->r);
    return n;
}

node *jinja_parse_tuple(parser *p, bool conditionals) {
    node *first = conditionals ? jinja_parse_expression(p) : parse_logic(p, NODE_OR);
    if (!token_is(p->next, ",")) return first;
    node *n = new_node(p, NODE_TUPLE, NULL), **tail = &n->items;
    append_node(&tail, first);
    while (accept_word(p, ",") && p->next->kind != TOKEN_CLOSE && !token_is(p->next, ")"))
        append_node(&tail, conditionals ? jinja_parse_expression(p) : parse_logic(p, NODE_OR));
    return n;
}
