/* The filters, tests, methods and functions that a template can call. Each file has a table of its own. */
#pragma once

#include "text/jinja/value.h"

typedef struct {
    const struct builtin *function;
    const value *items; /* the positional ones */
    size_t count;
    dict keywords;
} arguments;

typedef struct builtin {
    const char *name;
    /* `self` is a filter's or a test's input, or a method's object. */
    value (*call)(jinja_run *r, value self, const arguments *args);
    int variant; /* tells apart the rows that share one function */
} builtin;

/* NULL if there is none of that name. */
const builtin *jinja_find_filter(string name);
const builtin *jinja_find_test(string name);
const builtin *jinja_find_function(string name);
const builtin *jinja_find_method(value self, string name);
const builtin *jinja_find_string_method(string name);
const builtin *jinja_find_sequence_filter(string name);
/* In a table that ends with a row of zeros. */
const builtin *jinja_find_builtin(const builtin *table, string name);

value jinja_call_on_safe(jinja_run *r, value self, arguments args);

static inline value jinja_call(jinja_run *r, const builtin *function, value self, arguments args) {
    args.function = function;
    return self.safe ? jinja_call_on_safe(r, self, args) : function->call(r, self, &args);
}

/* The argument at that position or of that name, or NULL. */
const value *jinja_given(const arguments *args, size_t index, string name);

#define KEYWORD_ONLY SIZE_MAX

static inline value argument_or(const arguments *args, size_t index, const char *name, value fallback) {
    const value *given = jinja_given(args, index, string_of(name));
    return given ? *given : fallback;
}

static inline value argument(const arguments *args, size_t index, const char *name) {
    return argument_or(args, index, name, undefined_named(string_of(name)));
}

static inline bool flag_argument(const arguments *args, size_t index, const char *name) {
    return jinja_truth(argument(args, index, name));
}

static inline int64_t integer_argument(jinja_run *r, const arguments *args, size_t index, const char *name,
                                       int64_t fallback) {
    const value given = argument(args, index, name);
    return is_absent(given) ? fallback : jinja_need_integer(r, args->function->name, given);
}

static inline string string_argument(jinja_run *r, const arguments *args, size_t index, const char *name) {
    return jinja_need_string(r, args->function->name, argument(args, index, name));
}

/* The lines of str.splitlines. */
list jinja_lines(jinja_run *r, string s, bool keep_ends);
