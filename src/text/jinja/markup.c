#include "text/jinja/markup.h"

#include "base/size.h"
#include "text/jinja/print.h"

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

static dict escape_entries(jinja_run *r, const dict_entry *entries, size_t count, size_t first) {
    const dict escaped = {jinja_allocate(r, count, sizeof *entries), count, count};
    for (size_t i = 0; i < count; i++)
        escaped.entries[i] =
            (dict_entry){entries[i].key, i < first ? entries[i].value : jinja_escape_within(r, entries[i].value)};
    return escaped;
}

value jinja_escape_within(jinja_run *r, value v) {
    if (v.kind != VALUE_DICT && !holds_list(v)) return escape_text(r, v);
    jinja_enter(r);
    value escaped = v.kind == VALUE_DICT ? jinja_new_dict(r, VALUE_DICT) : list_value(v.kind, (list){0});
    if (v.kind == VALUE_DICT) *escaped.dict = escape_entries(r, v.dict->entries, v.dict->count, 0);
    for (size_t i = 0; holds_list(v) && i < v.list.count; i++)
        jinja_push(r, &escaped.list, escape_text(r, v.list.items[i]));
    jinja_leave(r);
    return escaped;
}

static bool is_among(const char *name, const char *const *names, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0) return true;
    return false;
}

/* Every method keeps a string safe, and escapes what it puts into it. Only some filters do. */
value jinja_call_on_safe(jinja_run *r, value self, arguments args) {
    static const char *const keeping[] = {"capitalize", "center", "format", "indent",   "lower",
                                          "reverse",    "string", "trim",   "truncate", "upper"};
    const builtin *function = args.function;
    const bool is_method = jinja_find_string_method(string_of(function->name)) == function;
    if (!is_method && !is_among(function->name, keeping, COUNT(keeping))) return function->call(r, self, &args);
    const bool replaces = strcmp(function->name, "replace") == 0;
    if (replaces || !strcmp(function->name, "format") || !strcmp(function->name, "join")) {
        args.items = escape_entries(r, args.items, args.count, replaces).entries;
        args.keywords = escape_entries(r, args.keywords.entries, args.keywords.count, 0);
    }
    value result = function->call(r, self, &args);
    result.safe = result.kind == VALUE_STRING;
    for (size_t i = 0; holds_list(result) && i < result.list.count; i++) result.list.items[i].safe = true;
    return result;
}
