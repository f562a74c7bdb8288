/* A template's values, which behave as Python's do. They are passed by copy; what they point to lives until the run
 * ends and, but for namespaces and loops, never changes. */
#pragma once

#include <jansson.h>

#include "text/jinja/strings.h"

typedef enum {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_GENERATOR, /* what `map` and `select` give: held as a list, but true even when empty, and no sequence */
    VALUE_RANGE,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
} value_kind;

typedef struct value value;
typedef struct dict dict;

typedef struct {
    value *items;
    size_t count, capacity;
} list;

struct value {
    value_kind kind;
    bool safe; /* of a string: see safe_value */
    union {
        int64_t integer; /* a boolean's too */
        double real;
        string string; /* of an undefined value: the name that was not found */
        list list;
        struct {
            int64_t start, step;
            size_t count;
        } range;
        dict *dict; /* a namespace's too */
        struct loop *loop;
        struct {
            const struct node *definition;
            struct scope *scope;
        } macro;
        struct {
            const struct builtin *function;
            const value *self; /* of a method */
        } builtin;
    };
};

typedef struct {
    value key, value;
} dict_entry;

/* In the order of insertion. Searched from the front: a template's dicts are small. */
struct dict {
    dict_entry *entries;
    size_t count, capacity;
};

static inline value undefined_named(string name) { return (value){.kind = VALUE_UNDEFINED, .string = name}; }
static inline value undefined_value(void) { return undefined_named(string_at("", 0)); }
static inline value none_value(void) { return (value){.kind = VALUE_NONE}; }
static inline value boolean_value(bool truth) { return (value){.kind = VALUE_BOOLEAN, .integer = truth}; }
static inline value integer_value(int64_t n) { return (value){.kind = VALUE_INTEGER, .integer = n}; }
static inline value float_value(double x) { return (value){.kind = VALUE_FLOAT, .real = x}; }
static inline value string_value(string s) { return (value){.kind = VALUE_STRING, .string = s}; }
static inline value text_value(const char *text) { return string_value(string_of(text)); }
static inline value list_value(value_kind kind, list items) { return (value){.kind = kind, .list = items}; }

static inline bool is_absent(value v) { return v.kind == VALUE_UNDEFINED || v.kind == VALUE_NONE; }
static inline bool is_integral(value v) { return v.kind == VALUE_INTEGER || v.kind == VALUE_BOOLEAN; }
static inline bool is_number(value v) { return is_integral(v) || v.kind == VALUE_FLOAT; }
static inline bool holds_list(value v) { return v.kind >= VALUE_LIST && v.kind <= VALUE_GENERATOR; }
static inline double number_of(value v) { return v.kind == VALUE_FLOAT ? v.real : (double)v.integer; }

void jinja_push(jinja_run *r, list *items, value item);
void jinja_extend(jinja_run *r, list *items, list more);
value jinja_pair(jinja_run *r, value first, value second);
value jinja_new_dict(jinja_run *r, value_kind kind);
/* NULL if the key is absent. */
value *jinja_dict_find(jinja_run *r, const dict *d, value key);
void jinja_dict_set(jinja_run *r, dict *d, value key, value item);
/* The (key, value) tuples. */
list jinja_dict_pairs(jinja_run *r, const dict *d);
/* Borrows the strings. */
value jinja_from_json(jinja_run *r, const json_t *json);

const char *jinja_type_name(value v);
/* Fails with "<what> needs <wanted>, not <the type>", or with the name that is undefined. */
_Noreturn void jinja_fail_type(jinja_run *r, const char *what, const char *wanted, value got);
void jinja_need_defined(jinja_run *r, value v);
int64_t jinja_need_integer(jinja_run *r, const char *what, value v);
string jinja_need_string(jinja_run *r, const char *what, value v);

bool jinja_truth(value v);
bool jinja_equal(jinja_run *r, value a, value b);
/* Negative, zero or positive. Fails for values that have no order. */
int jinja_compare(jinja_run *r, value a, value b);
/* The places of the keys in rising or falling order; equal keys stay in their order. */
size_t *jinja_sort_order(jinja_run *r, list keys, bool falling);

size_t jinja_length(jinja_run *r, value v);
/* What a loop over the value visits: a string's characters, a dict's keys, nothing for an undefined value. */
list jinja_items(jinja_run *r, value v);
/* Of a list of any kind or a range, within its length. */
value jinja_item_at(value sequence, size_t index);

/* Safe strings, which Python's markupsafe calls Markup. Nothing is escaped when it is printed, but whatever is joined
 * to a safe string is, and published templates' prompts depend on that. */
static inline value safe_value(string s) { return (value){.kind = VALUE_STRING, .safe = true, .string = s}; }

/* A safe string, with HTML's special characters escaped unless the value is safe already. */
value jinja_escape(jinja_run *r, value v);
/* The same for each string in what follows a safe format's `%`. */
value jinja_escape_within(jinja_run *r, value v);

/* ---- Values as text, byte for byte as Python writes them ---- */

/* str(v). An undefined value prints as nothing. */
string jinja_str(jinja_run *r, value v);

/* The arguments of json.dumps. */
typedef struct {
    bool ascii, sorted, indented;
    string indent, item_separator, key_separator;
} json_style;

string jinja_to_json(jinja_run *r, value v, const json_style *style);

/* format % values */
string jinja_percent_format(jinja_run *r, string format, value values);
