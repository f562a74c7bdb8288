/* Walks the tree and writes the output. */
#include "text/jinja/syntax.h"

#include "base/size.h"
#include "text/jinja/builtins.h"

/* A loop, a macro or a block has its own, so that a `set` inside does not outlive it. */
typedef struct scope {
    struct scope *outer;
    dict variables;
} scope;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(jinja_run *r, scope *s, const node *n);
static flow execute(jinja_run *r, scope *s, const node *statements, string *out);

static scope *new_scope(jinja_run *r, scope *outer) {
    scope *s = jinja_allocate(r, 1, sizeof *s);
    s->outer = outer;
    return s;
}

static void define(jinja_run *r, scope *s, string name, value v) {
    jinja_dict_set(r, &s->variables, string_value(name), v);
}

static value look_up(jinja_run *r, const scope *s, string name) {
    for (; s; s = s->outer) {
        const value *found = jinja_dict_find(r, &s->variables, string_value(name));
        if (found) return *found;
    }
    const builtin *function = jinja_find_function(name);
    return function ? (value){.kind = VALUE_BUILTIN, .builtin.function = function} : undefined_named(name);
}

static void assign(jinja_run *r, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        define(r, s, target->name, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        const value owner = evaluate(r, s, target->left);
        if (owner.kind != VALUE_NAMESPACE) jinja_fail_type(r, "setting an attribute", "a namespace", owner);
        jinja_dict_set(r, owner.dict, string_value(target->name), v);
    } else {
        const list items = jinja_items(r, v);
        size_t wanted = 0;
        for (const node *part = target->items; part; part = part->next) wanted++;
        if (items.count != wanted) jinja_fail(r, "cannot unpack %zu values into %zu names", items.count, wanted);
        const node *part = target->items;
        for (size_t i = 0; i < items.count && part; i++, part = part->next) assign(r, s, part, items.items[i]);
    }
}

/* ---- Loops ---- */

value jinja_loop_attribute(const loop *l, string name) {
    const int64_t index = (int64_t)l->index, count = (int64_t)l->count;
    if (string_is(name, "index0")) return integer_value(index);
    if (string_is(name, "index")) return integer_value(index + 1);
    if (string_is(name, "first")) return boolean_value(index == 0);
    if (string_is(name, "last")) return boolean_value(index == count - 1);
    if (string_is(name, "length")) return integer_value(count);
    if (string_is(name, "revindex")) return integer_value(count - index);
    if (string_is(name, "revindex0")) return integer_value(count - index - 1);
    if (string_is(name, "depth0")) return integer_value((int64_t)l->depth);
    if (string_is(name, "depth")) return integer_value((int64_t)l->depth + 1);
    if (string_is(name, "previtem") && index > 0) return jinja_item_at(l->sequence, l->index - 1);
    if (string_is(name, "nextitem") && index + 1 < count) return jinja_item_at(l->sequence, l->index + 1);
    return undefined_named(name);
}

static value loop_sequence(jinja_run *r, scope *inner, const node *n, value subject) {
    if (subject.kind == VALUE_RANGE && !n->condition) return subject;
    const list all = jinja_items(r, subject);
    if (!n->condition) return list_value(VALUE_LIST, all);
    list kept = {0};
    for (size_t i = 0; i < all.count; i++) {
        assign(r, inner, n->left, all.items[i]);
        if (jinja_truth(evaluate(r, inner, n->condition))) jinja_push(r, &kept, all.items[i]);
    }
    return list_value(VALUE_LIST, kept);
}

static flow run_loop(jinja_run *r, scope *outer, const node *n, value subject, size_t depth, string *out) {
    scope *inner = new_scope(r, outer);
    loop *l = jinja_allocate(r, 1, sizeof *l);
    *l = (loop){.statement = n, .outer = outer, .sequence = loop_sequence(r, inner, n, subject), .depth = depth};
    l->count = jinja_length(r, l->sequence);
    for (size_t i = 0; i < l->count; i++) {
        l->index = i;
        r->line = n->line;
        inner->variables.count = 0;
        assign(r, inner, n->left, jinja_item_at(l->sequence, i));
        define(r, inner, string_of("loop"), (value){.kind = VALUE_LOOP, .loop = l});
        if (execute(r, inner, n->body, out) == FLOW_BREAK) break;
    }
    return l->count || !n->otherwise ? FLOW_ON : execute(r, new_scope(r, outer), n->otherwise, out);
}

/* ---- Calls ---- */

static value call_macro(jinja_run *r, value macro, const arguments *args) {
    scope *s = new_scope(r, macro.macro.scope);
    size_t index = 0;
    for (const node *p = macro.macro.definition->items; p; p = p->next, index++) {
        const value *given = jinja_given(args, index, p->name);
        define(r, s, p->name, given ? *given : p->right ? evaluate(r, s, p->right) : undefined_named(p->name));
    }
    list varargs = {0};
    for (; index < args->count; index++) jinja_push(r, &varargs, args->items[index]);
    const value kwargs = jinja_new_dict(r, VALUE_DICT);
    for (size_t i = 0; i < args->keywords.count; i++) {
        const dict_entry *keyword = &args->keywords.entries[i];
        if (jinja_dict_find(r, &s->variables, keyword->key)) continue;
        dict *home = string_is(keyword->key.string, "caller") ? &s->variables : kwargs.dict;
        jinja_dict_set(r, home, keyword->key, keyword->value);
    }
    define(r, s, string_of("varargs"), list_value(VALUE_TUPLE, varargs));
    define(r, s, string_of("kwargs"), kwargs);
    string out = {0};
    execute(r, s, macro.macro.definition->body, &out);
    return string_value(out);
}

static value call(jinja_run *r, value callee, const arguments *args) {
    if (callee.kind == VALUE_MACRO) return call_macro(r, callee, args);
    if (callee.kind == VALUE_BUILTIN)
        return jinja_call(r, callee.builtin.function, callee.builtin.self ? *callee.builtin.self : none_value(), *args);
    if (callee.kind != VALUE_LOOP || !callee.loop->statement->recursive || args->count != 1)
        jinja_fail_type(r, "a call", "a function or a macro", callee);
    string out = {0};
    run_loop(r, callee.loop->outer, callee.loop->statement, args->items[0], callee.loop->depth + 1, &out);
    return string_value(out);
}

/* Evaluates the node's arguments and calls. A few of them need no allocation, which matters inside long loops. */
static value apply(jinja_run *r, scope *s, const node *n, value callee) {
    value few[3];
    dict_entry few_keywords[3];
    list positional = {few, 0, COUNT(few)};
    arguments args = {.keywords = {few_keywords, 0, COUNT(few_keywords)}};
    for (const node *item = n->items; item; item = item->next) {
        const bool spreads = item->kind == NODE_SPREAD || item->kind == NODE_SPREAD_KEYWORDS;
        const value v = evaluate(r, s, item->kind == NODE_KEYWORD ? item->right : spreads ? item->left : item);
        if (item->kind == NODE_KEYWORD) {
            jinja_dict_set(r, &args.keywords, string_value(item->name), v);
        } else if (item->kind == NODE_SPREAD_KEYWORDS) {
            if (v.kind != VALUE_DICT) jinja_fail_type(r, "**", "a dict", v);
            for (const dict_entry *e = v.dict->entries; e < v.dict->entries + v.dict->count; e++)
                jinja_dict_set(r, &args.keywords, string_value(jinja_need_string(r, "a keyword", e->key)), e->value);
        } else if (spreads) {
            jinja_extend(r, &positional, jinja_items(r, v));
        } else {
            jinja_push(r, &positional, v);
        }
    }
    args.items = positional.items;
    args.count = positional.count;
    r->line = n->line;
    return call(r, callee, &args);
}

static value apply_builtin(jinja_run *r, scope *s, const node *n, const builtin *function, value self) {
    r->line = n->line;
    if (!function)
        jinja_fail(r, "there is no %s '%.*s'", n->kind == NODE_TEST ? "test" : "filter", STRING_SHOWN(n->name));
    return apply(r, s, n, (value){.kind = VALUE_BUILTIN, .builtin = {function, &self}});
}

static value evaluate_call(jinja_run *r, scope *s, const node *n) {
    if (n->left->kind != NODE_ATTRIBUTE) return apply(r, s, n, evaluate(r, s, n->left));
    const string name = n->left->name;
    const value subject = evaluate(r, s, n->left->left);
    const builtin *method = jinja_find_method(subject, name);
    if (method) return apply_builtin(r, s, n, method, subject);
    const value callee = jinja_attribute(r, subject, name);
    if (callee.kind == VALUE_UNDEFINED)
        jinja_fail(r, "%s has no method '%.*s'", jinja_type_name(subject), STRING_SHOWN(name));
    return apply(r, s, n, callee);
}

static value filter_block(jinja_run *r, scope *s, const node *filter, value text) {
    if (!filter) return text;
    jinja_enter(r);
    const value result = apply_builtin(r, s, filter, filter->function, filter_block(r, s, filter->left, text));
    jinja_leave(r);
    return result;
}

/* ---- Expressions ---- */

static value evaluate_items(jinja_run *r, scope *s, const node *n) {
    if (n->kind == NODE_DICT) {
        const value result = jinja_new_dict(r, VALUE_DICT);
        for (const node *item = n->items; item; item = item->next->next) {
            const value key = evaluate(r, s, item);
            jinja_dict_set(r, result.dict, key, evaluate(r, s, item->next));
        }
        return result;
    }
    list items = {0};
    for (const node *item = n->items; item; item = item->next) jinja_push(r, &items, evaluate(r, s, item));
    return list_value(n->kind == NODE_TUPLE ? VALUE_TUPLE : VALUE_LIST, items);
}

static value evaluate_slice(jinja_run *r, scope *s, const node *n, value subject) {
    const value start = evaluate(r, s, n->items), stop = evaluate(r, s, n->items->next);
    return jinja_slice(r, subject, start, stop, evaluate(r, s, n->items->next->next));
}

static value evaluate_comparison(jinja_run *r, scope *s, const node *n, value left) {
    for (const node *link = n->items; link; link = link->next) {
        const value right = evaluate(r, s, link->right);
        if (!jinja_operate(r, link->operation, left, right).integer) return boolean_value(false);
        left = right;
    }
    return boolean_value(true);
}

static value evaluate_capture(jinja_run *r, scope *s, const node *n) {
    string text = {0};
    execute(r, new_scope(r, s), n->body, &text);
    return filter_block(r, s, n->right, string_value(text));
}

/* The kinds that start by evaluating their left side. */
static value evaluate_on(jinja_run *r, scope *s, const node *n, value left) {
    switch (n->kind) {
    case NODE_ATTRIBUTE: return jinja_attribute(r, left, n->name);
    case NODE_INDEX: return jinja_index(r, left, evaluate(r, s, n->right));
    case NODE_SLICE: return evaluate_slice(r, s, n, left);
    case NODE_NOT: return boolean_value(!jinja_truth(left));
    case NODE_AND: return jinja_truth(left) ? evaluate(r, s, n->right) : left;
    case NODE_OR: return jinja_truth(left) ? left : evaluate(r, s, n->right);
    case NODE_BINARY: return jinja_operate(r, n->operation, left, evaluate(r, s, n->right));
    case NODE_COMPARISON: return evaluate_comparison(r, s, n, left);
    default: return apply_builtin(r, s, n, n->function, left);
    }
}

static value evaluate(jinja_run *r, scope *s, const node *n) {
    value v;
    r->line = n->line;
    jinja_enter(r);
    switch (n->kind) {
    case NODE_LITERAL: v = n->literal; break;
    case NODE_NAME: v = look_up(r, s, n->name); break;
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT: v = evaluate_items(r, s, n); break;
    case NODE_CALL: v = evaluate_call(r, s, n); break;
    case NODE_CONDITIONAL: v = evaluate(r, s, jinja_truth(evaluate(r, s, n->condition)) ? n->left : n->right); break;
    case NODE_CAPTURE: v = evaluate_capture(r, s, n); break;
    case NODE_MACRO: v = (value){.kind = VALUE_MACRO, .macro = {n, s}}; break;
    default: v = evaluate_on(r, s, n, evaluate(r, s, n->left));
    }
    jinja_leave(r);
    return v;
}

/* ---- Statements ---- */

static flow execute_with(jinja_run *r, scope *s, const node *n, string *out) {
    scope *inner = new_scope(r, s);
    for (const node *set = n->items; set; set = set->next) assign(r, inner, set->left, evaluate(r, s, set->right));
    return execute(r, inner, n->body, out);
}

static flow execute(jinja_run *r, scope *s, const node *statements, string *out) {
    flow next = FLOW_ON;
    jinja_enter(r);
    for (const node *n = statements; n && next == FLOW_ON; n = n->next) {
        switch (n->kind) {
        case NODE_PRINT: jinja_append(r, out, jinja_str(r, evaluate(r, s, n->right))); break;
        case NODE_SET: assign(r, s, n->left, evaluate(r, s, n->right)); break;
        case NODE_IF:
            next = execute(r, s, jinja_truth(evaluate(r, s, n->condition)) ? n->body : n->otherwise, out);
            break;
        case NODE_FOR: next = run_loop(r, s, n, evaluate(r, s, n->right), 0, out); break;
        case NODE_WITH: next = execute_with(r, s, n, out); break;
        default: next = n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
        }
    }
    jinja_leave(r);
    return next;
}

string jinja_execute(jinja_run *r, const node *body, const dict *variables) {
    scope *top = new_scope(r, NULL);
    top->variables = *variables;
    string out = {0};
    execute(r, top, body, &out);
    return out;
}
