/* The steps that read JSON, Python's literals and Gemma's notation. */
#include <ctype.h>

#include "base/size.h"
#include "text/reply/search.h"

static search_step after_value, before_item, after_key;

static const char key_delimiters[] = ":=,{}()<\"'\n";

static bool in_object(const search *s, const path *p) { return s->nodes[p->group].kind == NODE_OBJECT; }

static bool at_call_edge(const search *s, cursor c) {
    return c.at == c.end || at_text(c, s->markers.call_close) || at_text(c, s->markers.call_open);
}

/* ---- Strings ---- */

/* Models often quote a number or a boolean, and tools often take that, so it does not stand in the way of a repair. */
static void add_string(search *s, path p, cursor text, bool escapes) {
    cursor rest = text, json = {0};
    const unsigned quoted_type = take_scalar(&rest, &json);
    p.breaks_schema |= !(p.types & (SHAPE_STRING | (rest.at == rest.end ? quoted_type : 0)));
    search_add(s, &p, (node){NODE_STRING, escapes, .text = text});
    search_fork(s, p, after_value);
}

/* Either half of Gemma's delimiter. Where a string lacks a whole one, this is likelier to be that than text. */
static const char delimiter_head[] = "<|\"", delimiter_tail[] = "\"|>";

/* The string may have been meant to close before any comma or bracket in it. It does not run into the next call. */
static void close_string_early(search *s, path p, const quoting *q, const char *limit) {
    if (!(p.types & SHAPE_STRING) || !search_repair(s, &p, 1)) return;
    const char *start = p.c.at;
    limit = find_text((cursor){start, limit}, s->markers.call_open);
    bool odd_double = false, odd_single = false;
    size_t open_braces = 0;
    for (cursor c = p.c; c.at < limit && (!s->horizon || c.at < s->horizon); c.at++) {
        odd_double ^= *c.at == '"';
        odd_single ^= *c.at == '\'';
        if (q->escapes && take_text(&c, "\\")) continue;
        p.doubtful |= !q->escapes && (at_text(c, delimiter_head) || at_text(c, delimiter_tail));
        const bool is_paired = *c.at == '}' && open_braces;
        open_braces += (*c.at == '{') - is_paired;
        if (!at_one_of(c, ",]})") && !at_text(c, s->markers.call_close)) continue;
        cursor text = {start, c.at};
        const cursor tail = {trimmed(text).end, c.at};
        if (q->escapes && memchr(tail.at, '\n', cursor_length(tail))) text.end = tail.at; /* it is indentation */
        path closed = p;
        closed.c = c;
        closed.doubtful |= is_paired; /* the brace may be the text's own, as at the end of code */
        /* A lone quote there may be text, or may stand for Gemma's delimiter. */
        closed.doubtful |=
            !q->escapes && ((odd_double && ends_with(text, "\"")) || (odd_single && ends_with(text, "'")));
        add_string(s, closed, text, q->escapes);
    }
}

/* As in "say "hi" now". A quote that a mark follows is taken to be a real one. */
static void span_inner_quotes(search *s, path p, const quoting *q, const char *start) {
    if (!(p.types & SHAPE_STRING) || !search_repair(s, &p, 2)) return;
    for (cursor after = p.c; skip_blanks(&after), !at_one_of(after, ",:]})\"'") && !at_call_edge(s, after);) {
        for (int quotes = 0; quotes < 2; quotes++) {
            p.c.at = find_closing(p.c, q);
            if (take_text(&p.c, q->close)) continue;
            search_spend(s, (size_t)(p.c.at - start));
            search_runs_out(s, p, (cursor){start, p.c.at}, true);
            return;
        }
        if (s->horizon && p.c.at > s->horizon) {
            search_runs_out(s, p, (cursor){start, p.c.at - 1}, true);
            return;
        }
        add_string(s, p, (cursor){start, p.c.at - 1}, true);
        after = p.c;
    }
}

static void quoted_string(search *s, path p, const quoting *q) {
    take_text(&p.c, q->open);
    path doubled = p;
    if (at_text(p.c, q->open) && search_repair(s, &doubled, 1)) quoted_string(s, doubled, q);
    p.wary = false;
    const cursor text = {p.c.at, find_closing(p.c, q)};
    search_spend(s, cursor_length(text));
    close_string_early(s, p, q, text.end);
    p.c.at = text.end;
    if (!take_text(&p.c, q->close) || (s->horizon && text.end >= s->horizon)) {
        search_runs_out(s, p, text, q->escapes);
        return;
    }
    if (q->escapes) span_inner_quotes(s, p, q, text.at);
    add_string(s, p, text, q->escapes);
}

/* Whether the text puts a space after a colon or a comma, as templates do in all but Gemma's notation. */
static bool is_spaced(const search *s) {
    const cursor text = s->source->text;
    if (s->source->notation == CALLS_GEMMA) return false;
    /* Python's keywords have no quotes, so there the first quote and colon may be a string's. */
    if (s->lone_value || find_text(text, "(") < find_text(text, "{")) return true;
    return !at_text((cursor){find_text(text, "\":"), text.end}, "\":\"");
}

/* The cursor is before any white space, which may be the string's own. */
static void string_without_opening(search *s, path p, const quoting *q) {
    if (!search_repair(s, &p, 1)) return;
    cursor first = p.c;
    skip_blanks(&first);
    if (q->escapes && memchr(p.c.at, '\n', (size_t)(first.at - p.c.at)))
        p.c = first;
    else if (p.c.at > s->source->text.at && strchr(":,", p.c.at[-1]) && is_spaced(s))
        take_text(&p.c, " ");
    const cursor text = {p.c.at, find_closing(p.c, q)};
    search_spend(s, cursor_length(text));
    p.doubtful |= quoting_at(first) && quoting_at(first) != q;
    p.c.at = text.end;
    if (find_text(text, s->markers.call_open) < text.end) return;
    if (!take_text(&p.c, q->close)) {
        search_runs_out(s, p, text, q->escapes);
        return;
    }
    p.doubtful |=
        !q->escapes && (find_text(text, delimiter_head) < text.end || find_text(text, delimiter_tail) < text.end);
    add_string(s, p, text, q->escapes);
}

/* Whether a word and a colon come next. The cursor moves as far as it took to tell. */
static bool take_key_ahead(cursor *c, cursor *key) {
    skip_blanks(c);
    *key = take_until(c, ":=,{}()<\"'\n ");
    return key->at < key->end && at_one_of(*c, ":=");
}

/* With no quotes at all, a string runs up to the next item or its group's end. That is two missing marks, but they are
 * not counted as repairs, since a model that drops quotes drops them everywhere. */
static void bare_string(search *s, path p) {
    const bool may_be_number = p.types & SHAPE_NUMBER && at_one_of(p.c, "-0123456789");
    if (p.wary || p.breaks_schema || may_be_number || at_one_of(p.c, ",:[{(") || quoting_at(p.c)) return;
    if (!search_charge(s, &p, 2)) return;
    p.repairs += !p.repairs;
    const char *start = p.c.at;
    for (size_t depth = 0; !at_call_edge(s, p.c) && !(at_one_of(p.c, "]})") && !depth); p.c.at++) {
        cursor ahead = {p.c.at + 1, p.c.end}, key = {0};
        const bool at_comma = *p.c.at == ',', is_keyed = p.group && in_object(s, &p);
        const bool before_key = is_keyed && (at_comma || is_blank(*p.c.at)) && take_key_ahead(&ahead, &key);
        search_spend(s, 2 * (size_t)(ahead.at - p.c.at) + 8);
        if (search_pauses(s, p, ahead.at) || !s->work_left) return;
        if (at_comma && !depth && (before_key || !is_keyed || at_one_of(ahead, "\"'}"))) break;
        if (*p.c.at == '"' || (before_key && search_standing(s, p.group, key) == KEY_DECLARED)) return;
        depth += at_one_of(p.c, "[{(") - at_one_of(p.c, "]})");
    }
    const cursor text = trimmed((cursor){start, p.c.at});
    if (text.at < text.end && p.c.at < p.c.end) add_string(s, p, text, false);
}

/* ---- Groups ---- */

static void after_opener(search *s, path p) {
    search_skip_doubled(s, p, in_object(s, &p) ? "{" : "[", after_opener);
    before_item(s, p);
}

static void open_group(search *s, path p, node_kind kind, char closer) {
    search_open(s, &p, kind, closer);
    search_fork(s, p, after_opener);
}

static void close_group(search *s, path p) {
    const bool is_envelope = p.group == p.envelope;
    if (is_envelope && (!p.name.at || (p.has_foreign_key && !p.has_arguments))) return;
    search_close(s, &p);
    search_fork(s, p, after_value);
}

/* Forks the ways in which the group may close here, and returns whether it really does. */
static bool close_here(search *s, path p) {
    path missing = p, other = p;
    const bool at_edge = at_call_edge(s, p.c);
    const bool closes = take_text(&p.c, (const char[]){s->nodes[p.group].closer, '\0'});
    if (closes) close_group(s, p);
    /* A closing marker is a real mark, and so shows where a guessed string ends. */
    missing.wary &= !at_edge || p.c.at == p.c.end;
    if (!closes && (at_edge || at_one_of(p.c, ",]})")) && search_repair(s, &missing, 1)) {
        missing.wary = !at_edge;
        close_group(s, missing);
    }
    if (!closes && at_one_of(p.c, "]})") && search_repair(s, &other, 2)) {
        other.c.at++;
        close_group(s, other);
    }
    return closes;
}

/* ---- Keys ---- */

/* Of the object around a JSON call. A foreign key with no arguments beside it may be an argument, and would be lost. */
static bool expect_in_envelope(path *p, cursor key) {
    if (is_text(key, "arguments") || is_text(key, "parameters")) {
        if (p->has_arguments) return false;
        search_expect_arguments(p);
    } else if (is_text(key, "name")) {
        p->types = SHAPE_STRING;
        return !p->name.at;
    } else if (!is_text(key, "type") && !is_text(key, "id")) {
        p->breaks_schema = p->has_foreign_key = true;
    }
    return true;
}

static void add_key(search *s, path p, cursor key, bool escapes, search_step *next) {
    search_add_key(s, &p, key, escapes);
    if (p.group != p.envelope || expect_in_envelope(&p, key)) search_fork(s, p, next);
}

static void after_colon(search *s, path p) {
    search_skip_doubled(s, p, ":", after_colon);
    search_skip_doubled(s, p, "=", after_colon);
    braces_value(s, p);
}

static void after_key(search *s, path p) {
    static const quoting *const quotes[] = {&double_quotes, &single_quotes, &gemma_quotes};
    for (size_t i = 0; i < COUNT(quotes); i++) search_skip_doubled(s, p, quotes[i]->close, after_key);
    cursor c = p.c;
    if (take_after_blanks(&c, ":") || take_text(&c, "=")) {
        p.c = c;
        p.wary = false;
        search_fork(s, p, after_colon);
    } else if (!search_pauses(s, p, c.at) && search_repair(s, &p, 1)) {
        search_fork(s, p, braces_value);
    }
}

static void quoted_key(search *s, path p, const quoting *q) {
    take_text(&p.c, q->open);
    path doubled = p, unclosed = p;
    if (at_text(p.c, q->open) && search_repair(s, &doubled, 1)) quoted_key(s, doubled, q);
    const cursor key = {p.c.at, find_closing(p.c, q)};
    search_spend(s, cursor_length(key));
    if (search_pauses(s, p, key.end)) return;
    unclosed.c.at = find_text(key, ":");
    if (unclosed.c.at < key.end && search_repair(s, &unclosed, 1))
        add_key(s, unclosed, (cursor){key.at, unclosed.c.at}, q->escapes, after_key);
    p.c.at = key.end;
    if (take_text(&p.c, q->close))
        add_key(s, p, key, q->escapes, after_key);
    else
        s->ended_in_string |= !p.repairs;
}

static void bare_key(search *s, path p) {
    const cursor key = trimmed(take_until(&p.c, key_delimiters));
    search_spend(s, cursor_length(key));
    if (search_pauses(s, p, p.c.at) || key.at == key.end) return;
    if (at_one_of(p.c, ":=")) {
        add_key(s, p, key, false, after_key);
        return;
    }
    if (!search_repair(s, &p, 1)) return;
    path unopened = p;
    if (take_text(&unopened.c, "\"") || take_text(&unopened.c, "'") || take_text(&unopened.c, gemma_quotes.close))
        add_key(s, unopened, key, true, after_key);
    /* With no colon, the value may start anywhere in the word. */
    for (p.c.at = key.at + 1; p.c.at <= key.end && p.c.at - key.at <= KEY_BYTES_MAX; p.c.at++)
        if (!is_blank(p.c.at[-1])) add_key(s, p, (cursor){key.at, p.c.at}, false, braces_value);
}

/* ---- Items ---- */

/* After an opener or a comma. A comma may follow the last item. */
static void before_item(search *s, path p) {
    path here = p, surplus = p;
    if (take_after_blanks(&surplus.c, ",") && search_repair(s, &surplus, 1)) {
        surplus.wary = false;
        search_fork(s, surplus, before_item);
    }
    skip_blanks(&here.c);
    if (search_pauses(s, p, here.c.at)) return;
    const bool closes = close_here(s, here);
    if (!in_object(s, &p)) {
        search_expect(s, &p, shape_item(s->nodes[p.group].schema, s->kept));
        search_fork(s, p, braces_value);
    } else if (at_one_of(here.c, "\"'") || at_text(here.c, gemma_quotes.open)) {
        quoted_key(s, here, quoting_at(here.c));
    } else if (!closes) {
        bare_key(s, here);
    }
}

/* Returns false if what was read cannot be a call's name. */
static bool note_in_envelope(const search *s, path *p) {
    const node *value = &s->nodes[p->last];
    if (p->has_arguments && !p->arguments_last) p->arguments_last = p->last;
    if (p->name.at || !is_text(s->nodes[p->key].text, "name")) return true;
    if (value->kind != NODE_STRING) return false;
    if (cursor_length(value->text) > KEY_BYTES_MAX) return false;
    search_name(s, p, value->text);
    return true;
}

static void after_value(search *s, path p) {
    static const char *const closers[] = {"}", "]", ")", "\"", "'", "<|\"|>"};
    if (p.group && p.group == p.envelope && !note_in_envelope(s, &p)) return;
    for (size_t i = 0; i < COUNT(closers); i++) search_skip_doubled(s, p, closers[i], after_value);
    if (!p.group) {
        if (!p.wrapper_end || take_after_blanks(&p.c, p.wrapper_end) || search_pauses(s, p, p.c.at)) call_closing(s, p);
        return;
    }
    path here = p;
    skip_blanks(&here.c);
    if (search_pauses(s, p, here.c.at) || close_here(s, here)) return;
    if (at_one_of(p.c, ".0123456789") && isdigit((unsigned char)p.c.at[-1])) {
        /* Two numbers that lack their comma, as in 0.50.5, where nothing tells its place. */
        while (at_one_of(p.c, ".0123456789eE+-")) p.c.at++;
        p.doubtful = true;
        if (search_repair(s, &p, 1)) search_fork(s, p, after_value);
        return;
    }
    if (!take_text(&here.c, ",")) {
        if (at_one_of(here.c, "]})") || at_call_edge(s, here.c)) return;
        const unsigned cost = take_text(&here.c, ";") ? 2 : 1;
        if (!search_repair(s, &here, cost)) return;
    }
    search_fork(s, here, before_item);
}

/* Where the schema leaves a choice, a missing bracket would make a list of any value. */
static void assume_opener(search *s, path p, unsigned type, const char *brackets) {
    if (!(p.types & type) || !search_repair(s, &p, 1)) return;
    cursor first = p.c;
    p.doubtful |= (p.types & ~SHAPE_NULL) != type || take_after_blanks(&first, (const char[]){brackets[0], '\0'});
    search_open(s, &p, type == SHAPE_OBJECT ? NODE_OBJECT : NODE_ARRAY, brackets[1]);
    search_fork(s, p, before_item);
}

static void assume_marks(search *s, path p) {
    assume_opener(s, p, SHAPE_OBJECT, "{}");
    assume_opener(s, p, SHAPE_ARRAY, "[]");
    if (!(p.types & SHAPE_STRING)) return;
    string_without_opening(s, p, s->source->notation == CALLS_GEMMA ? &gemma_quotes : &double_quotes);
    if (s->lone_value) string_without_opening(s, p, &single_quotes);
    skip_blanks(&p.c);
    bare_string(s, p);
}

void braces_value(search *s, path p) {
    cursor first = p.c, json = {0};
    skip_blanks(&first);
    if (search_pauses(s, p, first.at)) return;
    if (s->cost_max) assume_marks(s, p);
    p.c = first;
    const quoting *q = quoting_at(p.c);
    if (q) {
        quoted_string(s, p, q);
        return;
    }
    p.wary = false;
    if (take_text(&p.c, "{")) {
        open_group(s, p, NODE_OBJECT, '}');
    } else if (take_text(&p.c, "[") || take_text(&p.c, "(")) {
        open_group(s, p, NODE_ARRAY, *first.at == '[' ? ']' : ')');
    } else {
        const unsigned type = take_scalar(&p.c, &json);
        if (search_pauses(s, p, p.c.at) || !type) return;
        p.breaks_schema |= !(p.types & type);
        search_add(s, &p, (node){NODE_JSON, .text = json});
        search_fork(s, p, after_value);
    }
}

/* ---- Calls ---- */

void braces_json_call(search *s, path p) {
    if (take_text(&p.c, "```json") || take_text(&p.c, "```") || take_text(&p.c, "[")) {
        p.wrapper_end = p.c.at[-1] == '[' ? "]" : "```";
        skip_blanks(&p.c);
        if (!search_repair(s, &p, 1) || search_pauses(s, p, p.c.at)) return;
        p.wary = false;
    }
    if (!take_text(&p.c, "{") && !(at_text(p.c, "\"") && search_repair(s, &p, 1))) return;
    p.types = SHAPE_OBJECT;
    search_open(s, &p, NODE_OBJECT, '}');
    p.envelope = p.group;
    search_fork(s, p, after_opener);
}

static void named_arguments(search *s, path p) {
    search_expect_arguments(&p);
    cursor inner = p.c;
    if (!take_after_blanks(&inner, "(")) {
        if (at_text(inner, "{")) search_fork(s, p, braces_value);
        if (!take_text(&inner, "[") || !search_repair(s, &p, 2)) return;
        p.c = inner;
        open_group(s, p, NODE_OBJECT, ']');
        return;
    }
    p.c = inner;
    p.wrapper_end = take_after_blanks(&inner, "{") ? ")" : NULL;
    if (search_pauses(s, p, inner.at)) return;
    if (p.wrapper_end)
        search_fork(s, p, braces_value);
    else
        open_group(s, p, NODE_OBJECT, ')');
}

/* With no brace after it, only the offered names tell where a name ends. */
static void name_without_brace(search *s, path p) {
    if (!search_repair(s, &p, 1)) return;
    for (size_t i = 0; i < json_array_size(s->source->tools); i++) {
        const char *name = json_text(tool_function(json_array_get(s->source->tools, i)), "name");
        path named = p;
        if (!take_text(&named.c, name)) continue;
        search_name(s, &named, (cursor){p.c.at, named.c.at});
        search_expect_arguments(&named);
        search_open(s, &named, NODE_OBJECT, '}');
        search_fork(s, named, before_item);
    }
}

static void at_name(search *s, path p) {
    cursor name = trimmed(take_until(&p.c, "{([<\n"));
    if (search_pauses(s, p, p.c.at)) return;
    path braceless = p;
    braceless.c.at = name.at;
    name_without_brace(s, braceless);
    const bool is_method = ends_with(name, ".call");
    if (s->source->notation == CALLS_LLAMA && !is_method) return;
    if (s->source->notation == CALLS_LLAMA) name.end -= strlen(".call");
    while (at_one_of(name, "\"'")) name.at++;
    while (name.at < name.end && strchr("\"'", name.end[-1])) name.end--;
    if (name.at == name.end) return;
    search_name(s, &p, name);
    named_arguments(s, p);
}

void braces_python_call(search *s, path p) { at_name(s, p); }

void braces_named_call(search *s, path p) {
    if (s->source->notation == CALLS_LLAMA || take_text(&p.c, "call:")) {
        at_name(s, p);
    } else if (search_repair(s, &p, 1)) {
        at_name(s, p);
        if (take_text(&p.c, "call")) at_name(s, p);
    }
}
