/* The filters on lists and dicts. */
#include <stdlib.h>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

/* Follows an `attribute` argument, such as "function.name" or 0. Without one, the item itself. */
static value follow(jinja_run *r, value item, value path) {
    if (is_absent(path)) return item;
    if (path.kind != VALUE_STRING) return jinja_index(r, item, path);
    for (size_t start = 0, end; start <= path.string.length; start = end + 1) {
        if ((end = jinja_find(r, path.string, string_of("."), start)) == NOT_FOUND) end = path.string.length;
        const string part = string_part(path.string, start, end);
        const bool number = part.length && part.data[0] >= '0' && part.data[0] <= '9';
        item = jinja_index(r, item,
                           number ? integer_value(strtol(jinja_terminated(r, part), NULL, 10)) : string_value(part));
    }
    return item;
}

/* What the items are sorted or compared by. */
static list keys_of(jinja_run *r, list items, value path, bool case_sensitive) {
    list keys = {0};
    for (size_t i = 0; i < items.count; i++) {
        value key = follow(r, items.items[i], path);
        if (!case_sensitive && key.kind == VALUE_STRING) key.string = jinja_change_case(r, key.string, CASE_LOWER);
        jinja_push(r, &keys, key);
    }
    return keys;
}

static list sorted(jinja_run *r, list items, value path, bool case_sensitive, bool falling) {
    const size_t *order = jinja_sort_order(r, keys_of(r, items, path, case_sensitive), falling);
    list result = {0};
    for (size_t i = 0; i < items.count; i++) jinja_push(r, &result, items.items[order[i]]);
    return result;
}

static value filter_length(jinja_run *r, value self, const arguments *args) {
    (void)args;
    return integer_value((int64_t)jinja_length(r, self));
}

static value filter_list(jinja_run *r, value self, const arguments *args) {
    (void)args;
    return list_value(VALUE_LIST, jinja_items(r, self));
}

static value filter_end(jinja_run *r, value self, const arguments *args) {
    return jinja_index(r, filter_list(r, self, args), integer_value(args->function->variant));
}

static value filter_reverse(jinja_run *r, value self, const arguments *args) {
    if (self.kind != VALUE_STRING) self = filter_list(r, self, args);
    value reversed = jinja_slice(r, self, none_value(), none_value(), integer_value(-1));
    if (reversed.kind == VALUE_LIST) reversed.kind = VALUE_GENERATOR;
    return reversed;
}

static value filter_items(jinja_run *r, value self, const arguments *args) {
    if (self.kind == VALUE_UNDEFINED) return list_value(VALUE_GENERATOR, (list){0});
    if (self.kind != VALUE_DICT) jinja_fail_type(r, args->function->name, "a mapping", self);
    return list_value(VALUE_GENERATOR, jinja_dict_pairs(r, self.dict));
}

static value filter_dictsort(jinja_run *r, value self, const arguments *args) {
    jinja_need_defined(r, self);
    const value by = integer_value(string_is(jinja_str(r, argument(args, 1, "by")), "value"));
    return list_value(VALUE_LIST, sorted(r, filter_items(r, self, args).list, by,
                                         flag_argument(args, 0, "case_sensitive"), flag_argument(args, 2, "reverse")));
}

static value filter_sort(jinja_run *r, value self, const arguments *args) {
    return list_value(VALUE_LIST, sorted(r, jinja_items(r, self), argument(args, 2, "attribute"),
                                         flag_argument(args, 1, "case_sensitive"), flag_argument(args, 0, "reverse")));
}

static value filter_extreme(jinja_run *r, value self, const arguments *args) {
    const list items = sorted(r, jinja_items(r, self), argument(args, 1, "attribute"),
                              flag_argument(args, 0, "case_sensitive"), args->function->variant);
    return items.count ? items.items[0] : undefined_value();
}

static value filter_unique(jinja_run *r, value self, const arguments *args) {
    const list items = jinja_items(r, self);
    const list keys = keys_of(r, items, argument(args, 1, "attribute"), flag_argument(args, 0, "case_sensitive"));
    dict seen = {0};
    list kept = {0};
    for (size_t i = 0; i < keys.count; i++) {
        jinja_dict_set(r, &seen, keys.items[i], none_value());
        if (seen.count > kept.count) jinja_push(r, &kept, items.items[i]);
    }
    return list_value(VALUE_GENERATOR, kept);
}

static value filter_join(jinja_run *r, value self, const arguments *args) {
    const list items = jinja_items(r, self);
    const string separator = jinja_str(r, argument(args, 0, "d"));
    string out = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i) jinja_append(r, &out, separator);
        jinja_append(r, &out, jinja_str(r, follow(r, items.items[i], argument(args, 1, "attribute"))));
    }
    return string_value(out);
}

static value filter_sum(jinja_run *r, value self, const arguments *args) {
    const list items = jinja_items(r, self);
    value sum = argument_or(args, 1, "start", integer_value(0));
    for (size_t i = 0; i < items.count; i++)
        sum = jinja_operate(r, OPERATOR_ADD, sum, follow(r, items.items[i], argument(args, 0, "attribute")));
    return sum;
}

static value filter_batch(jinja_run *r, value self, const arguments *args) {
    const list items = jinja_items(r, self);
    const int64_t size = integer_argument(r, args, 0, "linecount", 0);
    const value filler = argument(args, 1, "fill_with");
    if (size < 1) jinja_fail(r, "batch needs a size of at least 1");
    list batches = {0};
    for (size_t i = 0; i < items.count;) {
        list batch = {0};
        for (; batch.count < (size_t)size && (i < items.count || !is_absent(filler)); i++)
            jinja_push(r, &batch, i < items.count ? items.items[i] : filler);
        jinja_push(r, &batches, list_value(VALUE_LIST, batch));
    }
    return list_value(VALUE_GENERATOR, batches);
}

/* Calls the filter or test that argument `index` names, with the arguments after it. */
static value call_named(jinja_run *r, const builtin *(*find)(string), value item, arguments args, size_t index) {
    const string name = jinja_need_string(r, args.function->name, args.items[index]);
    const builtin *function = find(name);
    if (!function) jinja_fail(r, "%s cannot apply the unknown '%.*s'", args.function->name, STRING_SHOWN(name));
    args.items += index + 1;
    args.count -= index + 1;
    jinja_enter(r);
    const value result = jinja_call(r, function, item, args);
    jinja_leave(r);
    return result;
}

/* `map` and `select` take any false value, none included, as an empty list. */
static list items_if_any(jinja_run *r, value v) { return jinja_truth(v) ? jinja_items(r, v) : (list){0}; }

static value filter_map(jinja_run *r, value self, const arguments *args) {
    const list items = items_if_any(r, self);
    const value path = argument(args, KEYWORD_ONLY, "attribute"), fallback = argument(args, KEYWORD_ONLY, "default");
    if (!args->count && is_absent(path)) jinja_fail(r, "map needs a filter or an attribute");
    list mapped = {0};
    for (size_t i = 0; i < items.count; i++) {
        const value item = items.items[i];
        const value v = args->count ? call_named(r, jinja_find_filter, item, *args, 0) : follow(r, item, path);
        jinja_push(r, &mapped, v.kind == VALUE_UNDEFINED && !is_absent(fallback) ? fallback : v);
    }
    return list_value(VALUE_GENERATOR, mapped);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static value filter_select(jinja_run *r, value self, const arguments *args) {
    const list items = items_if_any(r, self);
    const bool rejects = args->function->variant & REJECTS;
    const size_t test = args->function->variant & BY_ATTRIBUTE ? 1 : 0;
    if (args->count < test) jinja_fail(r, "%s needs an attribute", args->function->name);
    list kept = {0};
    for (size_t i = 0; i < items.count; i++) {
        value v = test ? follow(r, items.items[i], args->items[0]) : items.items[i];
        if (args->count > test) v = call_named(r, jinja_find_test, v, *args, test);
        if (jinja_truth(v) != rejects) jinja_push(r, &kept, items.items[i]);
    }
    return list_value(VALUE_GENERATOR, kept);
}

const builtin *jinja_find_sequence_filter(string name) {
    static const builtin filters[] = {
        {"batch", filter_batch, 0},
        {"count", filter_length, 0},
        {"dictsort", filter_dictsort, 0},
        {"first", filter_end, 0},
        {"items", filter_items, 0},
        {"join", filter_join, 0},
        {"last", filter_end, -1},
        {"length", filter_length, 0},
        {"list", filter_list, 0},
        {"map", filter_map, 0},
        {"max", filter_extreme, true},
        {"min", filter_extreme, false},
        {"reject", filter_select, REJECTS},
        {"rejectattr", filter_select, REJECTS | BY_ATTRIBUTE},
        {"reverse", filter_reverse, 0},
        {"select", filter_select, 0},
        {"selectattr", filter_select, BY_ATTRIBUTE},
        {"sort", filter_sort, 0},
        {"sum", filter_sum, 0},
        {"unique", filter_unique, 0},
        {0},
    };
    return jinja_find_builtin(filters, name);
}
