/* What calls and operators do with safe strings. */
#include "text/jinja/builtins.h"

#include "base/size.h"

value jinja_escape(jinja_run *r, value v) {
    static const char special[] = "&<>\"'", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    if (v.safe) return v;
    const string s = jinja_str(r, v);
    string out = {0};
    for (size_t i = 0; i < s.length; i++) {
        const char *found = memchr(special, s.data[i], sizeof special - 1);
        jinja_append(r, &out, found ? string_of(entities[found - special]) : string_part(s, i, i + 1));
    }
    return safe_value(out);
}

static value escape_text(jinja_run *r, value v) { return v.kind == VALUE_STRING ? jinja_escape(r, v) : v; }

static dict escape_entries(jinja_run *r, dict d) {
    const dict escaped = {jinja_allocate(r, d.count, sizeof *d.entries), d.count, d.count};
    for (size_t i = 0; i < d.count; i++)
        escaped.entries[i] = (dict_entry){d.entries[i].key, jinja_escape_within(r, d.entries[i].value)};
    return escaped;
}

value jinja_escape_within(jinja_run *r, value v) {
    if (v.kind != VALUE_DICT && !holds_list(v)) return escape_text(r, v);
    jinja_enter(r);
    value escaped = v.kind == VALUE_DICT ? jinja_new_dict(r, VALUE_DICT) : list_value(v.kind, (list){0});
    if (v.kind == VALUE_DICT) *escaped.dict = escape_entries(r, *v.dict);
    for (size_t i = 0; holds_list(v) && i < v.list.count; i++)
        jinja_push(r, &escaped.list, escape_text(r, v.list.items[i]));
    jinja_leave(r);
    return escaped;
}

/* Every method keeps a string safe, and escapes what it puts into it. Only some filters do. */
value jinja_call_on_safe(jinja_run *r, value self, arguments args) {
    static const char *const keeping[] = {"capitalize", "center", "format", "indent",   "lower",
                                          "reverse",    "string", "trim",   "truncate", "upper"};
    const builtin *function = args.function;
    bool keeps = jinja_find_string_method(string_of(function->name)) == function;
    for (size_t i = 0; i < COUNT(keeping); i++) keeps |= strcmp(function->name, keeping[i]) == 0;
    if (!keeps) return function->call(r, self, &args);
    const bool replaces = strcmp(function->name, "replace") == 0;
    if (replaces || !strcmp(function->name, "format") || !strcmp(function->name, "join")) {
        value *escaped = jinja_allocate(r, args.count, sizeof *escaped);
        for (size_t i = 0; i < args.count; i++)
            escaped[i] = replaces && !i ? args.items[i] : jinja_escape_within(r, args.items[i]);
        args.items = escaped;
        args.keywords = escape_entries(r, args.keywords);
    }
    value result = function->call(r, self, &args);
    result.safe = result.kind == VALUE_STRING;
    for (size_t i = 0; holds_list(result) && i < result.list.count; i++) result.list.items[i].safe = true;
    return result;
}
