/* The global functions, and the methods of everything but strings. As in Jinja2's immutable sandbox, no method changes
 * a list or a dict. */
#include "text/jinja/builtins.h"

#include "text/jinja/syntax.h"

const builtin *jinja_find_builtin(const builtin *table, string name) {
    for (; name.length && table->name; table++)
        if (table->name[0] == name.data[0] && string_is(name, table->name)) return table;
    return NULL;
}

const value *jinja_given(const arguments *args, size_t index, string name) {
    if (index < args->count) return &args->items[index];
    for (size_t i = 0; i < args->keywords.count; i++)
        if (string_equal(args->keywords.entries[i].key.string, name)) return &args->keywords.entries[i].value;
    return NULL;
}

static value function_range(jinja_run *r, value self, const arguments *args) {
    enum { LONGEST = 100000 }; /* as in the sandbox */
    (void)self;
    const int64_t start = args->count > 1 ? jinja_need_integer(r, "range", args->items[0]) : 0;
    const int64_t stop = jinja_need_integer(r, "range", argument(args, args->count > 1, "stop"));
    const int64_t step = integer_argument(r, args, 2, "step", 1);
    if (step == 0) jinja_fail(r, "a range's step must not be 0");
    uint64_t count = 0;
    if (step > 0 && start < stop) count = ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1;
    if (step < 0 && start > stop) count = ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1;
    if (count > LONGEST) jinja_fail(r, "a range is longer than %d", LONGEST);
    return (value){.kind = VALUE_RANGE, .range = {start, step, count}};
}

static value function_mapping(jinja_run *r, value self, const arguments *args) {
    (void)self;
    const value result = jinja_new_dict(r, (value_kind)args->function->variant), from = argument(args, 0, "");
    const list pairs = from.kind == VALUE_DICT ? jinja_dict_pairs(r, from.dict) : jinja_items(r, from);
    for (size_t i = 0; i < pairs.count; i++) {
        const list pair = jinja_items(r, pairs.items[i]);
        if (pair.count != 2) jinja_fail(r, "%s needs pairs of a key and a value", args->function->name);
        jinja_dict_set(r, result.dict, pair.items[0], pair.items[1]);
    }
    for (size_t i = 0; i < args->keywords.count; i++)
        jinja_dict_set(r, result.dict, args->keywords.entries[i].key, args->keywords.entries[i].value);
    return result;
}

static value function_raise(jinja_run *r, value self, const arguments *args) {
    (void)self;
    const string message = jinja_str(r, argument(args, 0, "message"));
    jinja_fail(r, "%.*s", STRING_SHOWN(message));
}

static value function_strftime_now(jinja_run *r, value self, const arguments *args) {
    enum { LONGEST = 1024 };
    (void)self;
    struct tm local;
    if (!localtime_r(&r->now, &local)) jinja_fail(r, "the clock is out of range");
    char *text = jinja_allocate(r, LONGEST, 1);
    const char *format = jinja_terminated(r, string_argument(r, args, 0, "format"));
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* no format can make strftime read more than `local` */
    return string_value(string_at(text, strftime(text, LONGEST, format, &local)));
#pragma GCC diagnostic pop
}

const builtin *jinja_find_function(string name) {
    static const builtin functions[] = {
        {"range", function_range, 0},
        {"dict", function_mapping, VALUE_DICT},
        {"namespace", function_mapping, VALUE_NAMESPACE},
        {"raise_exception", function_raise, 0},
        {"strftime_now", function_strftime_now, 0},
        {0},
    };
    return jinja_find_builtin(functions, name);
}

static value dict_get(jinja_run *r, value self, const arguments *args) {
    const value *found = jinja_dict_find(r, self.dict, argument(args, 0, "key"));
    return found ? *found : argument_or(args, 1, "default", none_value());
}

enum { VIEW_KEYS, VIEW_VALUES, VIEW_ITEMS };

static value dict_view(jinja_run *r, value self, const arguments *args) {
    if (args->function->variant == VIEW_ITEMS) return list_value(VALUE_LIST, jinja_dict_pairs(r, self.dict));
    const list view = jinja_items(r, self);
    if (args->function->variant == VIEW_VALUES)
        for (size_t i = 0; i < view.count; i++) view.items[i] = self.dict->entries[i].value;
    return list_value(VALUE_LIST, view);
}

/* Nothing can change the original, so it serves as its own copy. */
static value any_copy(jinja_run *r, value self, const arguments *args) {
    (void)r, (void)args;
    return self;
}

static value list_count(jinja_run *r, value self, const arguments *args) {
    int64_t count = 0;
    for (size_t i = 0; i < self.list.count; i++)
        count += jinja_equal(r, self.list.items[i], argument(args, 0, "value"));
    return integer_value(count);
}

static value list_index(jinja_run *r, value self, const arguments *args) {
    for (size_t i = 0; i < self.list.count; i++)
        if (jinja_equal(r, self.list.items[i], argument(args, 0, "value"))) return integer_value((int64_t)i);
    jinja_fail(r, "index: the value is not in the list");
}

static value loop_cycle(jinja_run *r, value self, const arguments *args) {
    if (!args->count) jinja_fail(r, "cycle needs at least one value");
    return args->items[self.loop->index % args->count];
}

static value loop_changed(jinja_run *r, value self, const arguments *args) {
    value seen = list_value(VALUE_TUPLE, (list){0});
    for (size_t i = 0; i < args->count; i++) jinja_push(r, &seen.list, args->items[i]);
    const bool changed = !jinja_equal(r, seen, self.loop->last_seen);
    self.loop->last_seen = seen;
    return boolean_value(changed);
}

const builtin *jinja_find_method(value self, string name) {
    static const builtin of_dicts[] = {
        {"get", dict_get, 0},
        {"keys", dict_view, VIEW_KEYS},
        {"values", dict_view, VIEW_VALUES},
        {"items", dict_view, VIEW_ITEMS},
        {"copy", any_copy, 0},
        {0},
    };
    static const builtin of_lists[] = {{"count", list_count, 0}, {"index", list_index, 0}, {"copy", any_copy, 0}, {0}};
    static const builtin of_loops[] = {{"cycle", loop_cycle, 0}, {"changed", loop_changed, 0}, {0}};
    if (self.kind == VALUE_STRING) return jinja_find_string_method(name);
    if (self.kind == VALUE_DICT) return jinja_find_builtin(of_dicts, name);
    if (self.kind == VALUE_LOOP) return jinja_find_builtin(of_loops, name);
    return holds_list(self) ? jinja_find_builtin(of_lists, name) : NULL;
}
