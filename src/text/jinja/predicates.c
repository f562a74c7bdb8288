/* Jinja's tests: what may follow `is`. */
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

#define KIND(name) (1 << VALUE_##name)

/* To Jinja2, a sequence is whatever has a length and can be indexed. */
enum { SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT) };

static value is_of_kind(jinja_run *r, value self, const arguments *args) {
    (void)r;
    return boolean_value(args->function->variant >> self.kind & 1);
}

static value is_constant(jinja_run *r, value self, const arguments *args) {
    (void)r;
    return boolean_value(self.kind == VALUE_BOOLEAN && self.integer == args->function->variant);
}

static value is_related(jinja_run *r, value self, const arguments *args) {
    return jinja_operate(r, (jinja_operator)args->function->variant, self, argument(args, 0, "other"));
}

static value is_same(jinja_run *r, value self, const arguments *args) {
    const value other = argument(args, 0, "other");
    if (self.kind != other.kind) return boolean_value(false);
    if (self.kind == VALUE_DICT) return boolean_value(self.dict == other.dict);
    return boolean_value((!holds_list(self) || self.list.items == other.list.items) && jinja_equal(r, self, other));
}

static value has_remainder(jinja_run *r, value self, value divisor, int remainder) {
    return boolean_value(jinja_equal(r, jinja_operate(r, OPERATOR_MODULO, self, divisor), integer_value(remainder)));
}

static value has_parity(jinja_run *r, value self, const arguments *args) {
    return has_remainder(r, self, integer_value(2), args->function->variant);
}

static value is_divisible(jinja_run *r, value self, const arguments *args) {
    return has_remainder(r, self, argument(args, 0, "num"), 0);
}

static value is_in_case(jinja_run *r, value self, const arguments *args) {
    const string method = string_of(args->function->variant == CASE_LOWER ? "islower" : "isupper");
    return jinja_call(r, jinja_find_string_method(method), string_value(jinja_str(r, self)), *args);
}

static value is_escaped(jinja_run *r, value self, const arguments *args) {
    (void)r, (void)args;
    return boolean_value(self.safe);
}

const builtin *jinja_find_test(string name) {
    static const builtin tests[] = {
        {"defined", is_of_kind, 2 * KIND(BUILTIN) - 1 - KIND(UNDEFINED)},
        {"undefined", is_of_kind, KIND(UNDEFINED)},
        {"none", is_of_kind, KIND(NONE)},
        {"boolean", is_of_kind, KIND(BOOLEAN)},
        {"integer", is_of_kind, KIND(INTEGER)},
        {"float", is_of_kind, KIND(FLOAT)},
        {"number", is_of_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT)},
        {"string", is_of_kind, KIND(STRING)},
        {"mapping", is_of_kind, KIND(DICT)},
        {"sequence", is_of_kind, SEQUENCES},
        {"iterable", is_of_kind, SEQUENCES | KIND(GENERATOR) | KIND(LOOP)},
        {"callable", is_of_kind, KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN)},
        {"true", is_constant, true},
        {"false", is_constant, false},
        {"escaped", is_escaped, 0},
        {"even", has_parity, 0},
        {"odd", has_parity, 1},
        {"divisibleby", is_divisible, 0},
        {"lower", is_in_case, CASE_LOWER},
        {"upper", is_in_case, CASE_UPPER},
        {"sameas", is_same, 0},
        {"in", is_related, OPERATOR_IN},
        {"==", is_related, OPERATOR_EQUAL},
        {"eq", is_related, OPERATOR_EQUAL},
        {"equalto", is_related, OPERATOR_EQUAL},
        {"!=", is_related, OPERATOR_NOT_EQUAL},
        {"ne", is_related, OPERATOR_NOT_EQUAL},
        {"<", is_related, OPERATOR_LESS},
        {"lt", is_related, OPERATOR_LESS},
        {"lessthan", is_related, OPERATOR_LESS},
        {"<=", is_related, OPERATOR_LESS_EQUAL},
        {"le", is_related, OPERATOR_LESS_EQUAL},
        {">", is_related, OPERATOR_GREATER},
        {"gt", is_related, OPERATOR_GREATER},
        {"greaterthan", is_related, OPERATOR_GREATER},
        {">=", is_related, OPERATOR_GREATER_EQUAL},
        {"ge", is_related, OPERATOR_GREATER_EQUAL},
        {0},
    };
    return jinja_find_builtin(tests, name);
}
