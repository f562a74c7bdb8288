/* Statements. Several are spelled with simpler ones: a macro is a `set`, and a filter block prints a capture. */
#include "base/size.h"
#include "text/jinja/parser.h"

static node *parse_statements(parser *p);

static void expect_close(parser *p) {
    if (p->next->kind != TOKEN_CLOSE) fail_expecting(p, "the end of the tag");
    p->next++;
}

/* From the end of the opening tag to just inside the tag that ends the body. */
static node *parse_body(parser *p, bool in_loop) {
    const bool was_in_loop = p->in_loop;
    expect_close(p);
    p->in_loop = in_loop;
    node *body = parse_statements(p);
    p->in_loop = was_in_loop;
    if (p->next->kind == TOKEN_STATEMENT) p->next++;
    return body;
}

static void expect_ending(parser *p, const node *opened, const char *word) {
    if (accept_word(p, word)) return;
    if (p->next->kind != TOKEN_END) fail_expecting(p, word);
    p->r->line = opened->line;
    jinja_fail(p->r, "'%s' is not closed with '%s'", word + strlen("end"), word);
}

static node *parse_targets(parser *p);

static node *parse_target(parser *p) {
    if (accept_word(p, "(")) {
        jinja_enter(p->r);
        node *inner = parse_targets(p);
        jinja_leave(p->r);
        expect_word(p, ")");
        return inner;
    }
    node *n = new_node(p, NODE_NAME, NULL);
    n->name = expect_name(p);
    if (accept_word(p, ".")) {
        n = new_node(p, NODE_ATTRIBUTE, n);
        n->name = expect_name(p);
    }
    return n;
}

static node *parse_targets(parser *p) {
    node *first = parse_target(p);
    if (!token_is(p->next, ",")) return first;
    node *n = new_node(p, NODE_TUPLE, NULL), **tail = &n->items;
    append_node(&tail, first);
    while (accept_word(p, ",")) append_node(&tail, parse_target(p));
    return n;
}

static node *parse_if(parser *p) {
    node *first = new_node(p, NODE_IF, NULL), *n = first;
    for (;; n = n->otherwise = new_node(p, NODE_IF, NULL)) {
        n->condition = jinja_parse_tuple(p, false);
        n->body = parse_body(p, p->in_loop);
        if (!accept_word(p, "elif")) break;
    }
    if (accept_word(p, "else")) n->otherwise = parse_body(p, p->in_loop);
    expect_ending(p, first, "endif");
    return first;
}

static node *parse_for(parser *p) {
    node *n = new_node(p, NODE_FOR, NULL);
    n->left = parse_targets(p);
    expect_word(p, "in");
    n->right = jinja_parse_tuple(p, false);
    if (accept_word(p, "if")) n->condition = jinja_parse_expression(p);
    n->recursive = accept_word(p, "recursive");
    n->body = parse_body(p, true);
    if (accept_word(p, "else")) n->otherwise = parse_body(p, p->in_loop);
    expect_ending(p, n, "endfor");
    return n;
}

static node *parse_capture(parser *p, bool filtered, const char *ending) {
    node *n = new_node(p, NODE_CAPTURE, NULL);
    if (filtered) n->right = jinja_parse_filters(p, NULL);
    n->body = parse_body(p, false);
    expect_ending(p, n, ending);
    return n;
}

static node *parse_set(parser *p) {
    node *n = new_node(p, NODE_SET, NULL);
    n->left = parse_targets(p);
    n->right = accept_word(p, "=") ? jinja_parse_tuple(p, true) : parse_capture(p, accept_word(p, "|"), "endset");
    return n;
}

/* From just after the opening bracket. */
static node *parse_parameters(parser *p) {
    node *first = NULL, **tail = &first;
    while (!token_is(p->next, ")")) {
        node *parameter = append_node(&tail, new_node(p, NODE_KEYWORD, NULL));
        parameter->name = expect_name(p);
        if (accept_word(p, "=")) parameter->right = jinja_parse_expression(p);
        if (!accept_word(p, ",")) break;
    }
    expect_word(p, ")");
    return first;
}

static node *parse_macro(parser *p) {
    node *n = new_node(p, NODE_SET, new_node(p, NODE_NAME, NULL)), *macro = new_node(p, NODE_MACRO, NULL);
    n->left->name = macro->name = expect_name(p);
    n->right = macro;
    expect_word(p, "(");
    macro->items = parse_parameters(p);
    macro->body = parse_body(p, false);
    expect_ending(p, n, "endmacro");
    return n;
}

static node *print_node(parser *p, node *expression) {
    node *n = new_node(p, NODE_PRINT, NULL);
    n->right = expression;
    return n;
}

/* The body becomes a macro that the call gets as its keyword argument `caller`. */
static node *parse_call(parser *p) {
    node *caller = new_node(p, NODE_MACRO, NULL), *keyword = new_node(p, NODE_KEYWORD, NULL);
    if (accept_word(p, "(")) caller->items = parse_parameters(p);
    node *call = jinja_parse_expression(p), **tail = &call->items;
    if (call->kind != NODE_CALL) fail_expecting(p, "a call");
    caller->name = keyword->name = string_of("caller");
    keyword->right = caller;
    while (*tail) tail = &(*tail)->next;
    *tail = keyword;
    caller->body = parse_body(p, false);
    expect_ending(p, caller, "endcall");
    return print_node(p, call);
}

static node *parse_with(parser *p) {
    node *n = new_node(p, NODE_WITH, NULL), **tail = &n->items;
    for (bool more = p->next->kind != TOKEN_CLOSE; more; more = accept_word(p, ",")) {
        node *set = append_node(&tail, new_node(p, NODE_SET, parse_target(p)));
        expect_word(p, "=");
        set->right = jinja_parse_expression(p);
    }
    n->body = parse_body(p, p->in_loop);
    expect_ending(p, n, "endwith");
    return n;
}

static node *parse_filter_block(parser *p) { return print_node(p, parse_capture(p, true, "endfilter")); }

/* transformers' mark around the assistant's text, for training masks. */
static node *parse_generation(parser *p) { return print_node(p, parse_capture(p, false, "endgeneration")); }

static node *parse_jump(parser *p) {
    const token *word = p->next - 1;
    node *n = new_node(p, token_is(word, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    if (!p->in_loop) jinja_fail(p->r, "'%.*s' is outside a loop", STRING_SHOWN(word->text));
    return n;
}

static const struct {
    const char *word;
    node *(*parse)(parser *p); /* from just after the word, up to the end of the statement's last tag */
} statements[] = {
    {"if", parse_if},      {"for", parse_for},
    {"set", parse_set},    {"macro", parse_macro},
    {"call", parse_call},  {"filter", parse_filter_block},
    {"with", parse_with},  {"generation", parse_generation},
    {"break", parse_jump}, {"continue", parse_jump},
};

static node *parse_tag(parser *p) {
    if (p->next++->kind == TOKEN_PRINT) return print_node(p, jinja_parse_tuple(p, true));
    for (size_t i = 0; i < COUNT(statements); i++)
        if (accept_word(p, statements[i].word)) return statements[i].parse(p);
    fail_expecting(p, "a statement such as if, for, set or macro");
}

static bool ends_body(const token *t) {
    if (t->kind != TOKEN_STATEMENT) return t->kind == TOKEN_END;
    const string word = t[1].text;
    return token_is(t + 1, "else") || token_is(t + 1, "elif") || (word.length > 3 && !memcmp(word.data, "end", 3));
}

static node *parse_statements(parser *p) {
    node *first = NULL, **tail = &first;
    jinja_enter(p->r);
    while (!ends_body(p->next)) {
        if (p->next->kind == TOKEN_TEXT) {
            append_node(&tail, print_node(p, literal_node(p, string_value(p->next->text))));
            p->next++;
        } else {
            append_node(&tail, parse_tag(p));
            expect_close(p);
        }
    }
    jinja_leave(p->r);
    return first;
}

const node *jinja_parse_tokens(jinja_run *r, const token *tokens) {
    parser p = {.r = r, .next = tokens};
    const node *body = parse_statements(&p);
    r->line = p.next->line;
    if (p.next->kind != TOKEN_END) jinja_fail(r, "'%.*s' belongs to no open block", STRING_SHOWN(p.next[1].text));
    return body;
}
