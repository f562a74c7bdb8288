#include "text/jinja/operators.h"

#include <math.h>

#include "text/jinja/builtins.h"
#include "text/jinja/syntax.h"

const operator_syntax jinja_operators[] = {
    [OPERATOR_ADD] = {"+", PRECEDENCE_SUM},
    [OPERATOR_SUBTRACT] = {"-", PRECEDENCE_SUM},
    [OPERATOR_JOIN] = {"~", PRECEDENCE_JOIN},
    [OPERATOR_MULTIPLY] = {"*", PRECEDENCE_PRODUCT},
    [OPERATOR_DIVIDE] = {"/", PRECEDENCE_PRODUCT},
    [OPERATOR_FLOOR_DIVIDE] = {"//", PRECEDENCE_PRODUCT},
    [OPERATOR_MODULO] = {"%", PRECEDENCE_PRODUCT},
    [OPERATOR_POWER] = {"**", PRECEDENCE_POWER},
    [OPERATOR_EQUAL] = {"==", PRECEDENCE_COMPARISON},
    [OPERATOR_NOT_EQUAL] = {"!=", PRECEDENCE_COMPARISON},
    [OPERATOR_LESS] = {"<", PRECEDENCE_COMPARISON},
    [OPERATOR_LESS_EQUAL] = {"<=", PRECEDENCE_COMPARISON},
    [OPERATOR_GREATER] = {">", PRECEDENCE_COMPARISON},
    [OPERATOR_GREATER_EQUAL] = {">=", PRECEDENCE_COMPARISON},
    [OPERATOR_IN] = {"in", PRECEDENCE_COMPARISON},
    [OPERATOR_NOT_IN] = {"not in", PRECEDENCE_COMPARISON},
    [OPERATOR_NEGATE] = {.symbol = "-"},
    [OPERATOR_KEEP_SIGN] = {.symbol = "+"},
};

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2) {
        if (exponent % 2 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

/* Python's quotient rounds down, so its remainder has the divisor's sign. */
static value integer_arithmetic(jinja_run *r, jinja_operator operation, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow = false;
    if (operation == OPERATOR_FLOOR_DIVIDE || operation == OPERATOR_MODULO) {
        if (b == 0) jinja_fail(r, "division by zero");
        if (!(overflow = a == INT64_MIN && b == -1)) {
            const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
            result = operation == OPERATOR_MODULO ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
        }
    } else {
        overflow = operation == OPERATOR_ADD        ? __builtin_add_overflow(a, b, &result)
                   : operation == OPERATOR_SUBTRACT ? __builtin_sub_overflow(a, b, &result)
                   : operation == OPERATOR_POWER    ? power_overflows(a, b, &result)
                                                    : __builtin_mul_overflow(a, b, &result);
    }
    if (overflow) jinja_fail(r, "the result of %s does not fit in 64 bits", jinja_operators[operation].symbol);
    return integer_value(result);
}

static value float_arithmetic(jinja_run *r, jinja_operator operation, double a, double b) {
    if (operation == OPERATOR_ADD) return float_value(a + b);
    if (operation == OPERATOR_SUBTRACT) return float_value(a - b);
    if (operation == OPERATOR_MULTIPLY) return float_value(a * b);
    if (operation == OPERATOR_POWER) return float_value(pow(a, b));
    if (b == 0) jinja_fail(r, "division by zero");
    if (operation == OPERATOR_DIVIDE) return float_value(a / b);
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return float_value(operation == OPERATOR_MODULO ? remainder : round((a - remainder) / b));
}

static value repeat(jinja_run *r, value sequence, int64_t times) {
    string text = {0};
    list items = {0};
    if (sequence.kind == VALUE_STRING) {
        jinja_append_repeated(r, &text, sequence.string, times);
        return sequence.safe ? safe_value(text) : string_value(text);
    }
    for (; sequence.list.count && times > 0; times--) jinja_extend(r, &items, sequence.list);
    return list_value(sequence.kind, items);
}

static value arithmetic(jinja_run *r, jinja_operator operation, value a, value b) {
    const bool whole =
        operation != OPERATOR_DIVIDE && !(operation == OPERATOR_POWER && is_integral(b) && b.integer < 0);
    if (is_integral(a) && is_integral(b) && whole) return integer_arithmetic(r, operation, a.integer, b.integer);
    if (is_number(a) && is_number(b)) return float_arithmetic(r, operation, number_of(a), number_of(b));
    if (operation == OPERATOR_ADD && a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        if (b.safe) a = jinja_escape(r, a);
        jinja_append(r, &a.string, a.safe ? jinja_escape(r, b).string : b.string);
        return a;
    }
    if (operation == OPERATOR_ADD && holds_list(a) && a.kind == b.kind) {
        list items = jinja_items(r, a);
        jinja_extend(r, &items, b.list);
        return list_value(a.kind, items);
    }
    if (operation == OPERATOR_MULTIPLY && is_integral(a) != is_integral(b)) {
        const value sequence = is_integral(a) ? b : a, times = is_integral(a) ? a : b;
        if (sequence.kind == VALUE_STRING || holds_list(sequence)) return repeat(r, sequence, times.integer);
    }
    if (operation == OPERATOR_MODULO && a.safe)
        return safe_value(jinja_percent_format(r, a.string, jinja_escape_within(r, b)));
    if (operation == OPERATOR_MODULO && a.kind == VALUE_STRING)
        return string_value(jinja_percent_format(r, a.string, b));
    jinja_need_defined(r, a);
    jinja_need_defined(r, b);
    jinja_fail(r, "cannot apply %s to %s and %s", jinja_operators[operation].symbol, jinja_type_name(a),
               jinja_type_name(b));
}

static bool contains(jinja_run *r, value container, value item) {
    if (container.kind == VALUE_STRING)
        return jinja_find(r, container.string, jinja_need_string(r, "a search in a string", item), 0) != NOT_FOUND;
    if (container.kind == VALUE_DICT) return jinja_dict_find(r, container.dict, item) != NULL;
    const list items = jinja_items(r, container);
    for (size_t i = 0; i < items.count; i++)
        if (jinja_equal(r, items.items[i], item)) return true;
    return false;
}

value jinja_operate(jinja_run *r, jinja_operator operation, value a, value b) {
    switch (operation) {
    case OPERATOR_JOIN:
        return arithmetic(r, OPERATOR_ADD, string_value(jinja_str(r, a)), string_value(jinja_str(r, b)));
    case OPERATOR_EQUAL: return boolean_value(jinja_equal(r, a, b));
    case OPERATOR_NOT_EQUAL: return boolean_value(!jinja_equal(r, a, b));
    case OPERATOR_LESS: return boolean_value(jinja_compare(r, a, b) < 0);
    case OPERATOR_LESS_EQUAL: return boolean_value(jinja_compare(r, a, b) <= 0);
    case OPERATOR_GREATER: return boolean_value(jinja_compare(r, a, b) > 0);
    case OPERATOR_GREATER_EQUAL: return boolean_value(jinja_compare(r, a, b) >= 0);
    case OPERATOR_IN: return boolean_value(contains(r, b, a));
    case OPERATOR_NOT_IN: return boolean_value(!contains(r, b, a));
    case OPERATOR_NEGATE:
    case OPERATOR_KEEP_SIGN:
        if (!is_number(b)) jinja_fail_type(r, "a sign", "a number", b);
        return arithmetic(r, OPERATOR_MULTIPLY, a, b);
    default: return arithmetic(r, operation, a, b);
    }
}

value jinja_attribute(jinja_run *r, value subject, string name) {
    jinja_need_defined(r, subject);
    const builtin *method = jinja_find_method(subject, name);
    if (method) {
        value *self = jinja_allocate(r, 1, sizeof *self);
        *self = subject;
        return (value){.kind = VALUE_BUILTIN, .builtin = {method, self}};
    }
    if (subject.kind == VALUE_LOOP) return jinja_loop_attribute(subject.loop, name);
    const bool keyed = subject.kind == VALUE_DICT || subject.kind == VALUE_NAMESPACE;
    const value *found = keyed ? jinja_dict_find(r, subject.dict, string_value(name)) : NULL;
    return found ? *found : undefined_named(name);
}

static bool is_indexable(value v) { return v.kind == VALUE_STRING || v.kind == VALUE_RANGE || holds_list(v); }

static value characters(jinja_run *r, value text, size_t first, size_t count) {
    const string s = text.string;
    const string tail = string_part(s, jinja_character_offset(r, s, first), s.length);
    text.string = string_part(tail, 0, jinja_character_offset(r, tail, count));
    return text;
}

value jinja_index(jinja_run *r, value subject, value key) {
    jinja_need_defined(r, subject);
    const value *found = subject.kind == VALUE_DICT ? jinja_dict_find(r, subject.dict, key) : NULL;
    if (found) return *found;
    if (key.kind == VALUE_STRING) return jinja_attribute(r, subject, key.string);
    if (!is_indexable(subject) || !is_integral(key)) return undefined_value();
    const int64_t length = (int64_t)jinja_length(r, subject), index = key.integer + (key.integer < 0 ? length : 0);
    if (index < 0 || index >= length) return undefined_value();
    if (subject.kind == VALUE_STRING) return characters(r, subject, (size_t)index, 1);
    return jinja_item_at(subject, (size_t)index);
}

static int64_t slice_bound(jinja_run *r, value bound, int64_t open, int64_t length, bool backwards) {
    if (bound.kind == VALUE_NONE) return open;
    int64_t index = jinja_need_integer(r, "a slice", bound);
    if (index < 0) index += length;
    return index < 0 ? -(int64_t)backwards : index >= length ? length - backwards : index;
}

value jinja_slice(jinja_run *r, value subject, value start, value stop, value step) {
    if (!is_indexable(subject)) jinja_fail_type(r, "a slice", "a string or a list", subject);
    const int64_t length = (int64_t)jinja_length(r, subject);
    int64_t stride = step.kind == VALUE_NONE ? 1 : jinja_need_integer(r, "a slice", step);
    if (stride == 0) jinja_fail(r, "a slice's step must not be 0");
    const bool backwards = stride < 0;
    if (stride > length || stride < -length) stride = backwards ? -length - 1 : length + 1; /* so that no sum wraps */
    const int64_t from = slice_bound(r, start, backwards ? length - 1 : 0, length, backwards);
    const int64_t to = slice_bound(r, stop, backwards ? -1 : length, length, backwards);

    const size_t count = to > from ? (size_t)(to - from) : 0;
    if (stride == 1 && subject.kind == VALUE_STRING) return characters(r, subject, (size_t)from, count);
    if (stride == 1 && holds_list(subject) && count)
        return list_value(subject.kind, (list){.items = subject.list.items + from, .count = count});

    const value items = list_value(VALUE_LIST, jinja_items(r, subject));
    value result = subject.kind == VALUE_STRING ? text_value("") : list_value(VALUE_LIST, (list){0});
    for (int64_t i = from; backwards ? i > to : i < to; i += stride) {
        if (subject.kind == VALUE_STRING)
            jinja_append(r, &result.string, jinja_item_at(items, (size_t)i).string);
        else
            jinja_push(r, &result.list, jinja_item_at(items, (size_t)i));
    }
    if (subject.kind == VALUE_TUPLE) result.kind = VALUE_TUPLE;
    result.safe = subject.safe;
    return result;
}
