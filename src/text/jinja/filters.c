/* The filters on strings and numbers. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

static value filter_default(jinja_run *r, value self, const arguments *args) {
    (void)r;
    const bool missing = self.kind == VALUE_UNDEFINED || (flag_argument(args, 1, "boolean") && !jinja_truth(self));
    return missing ? argument_or(args, 0, "default_value", text_value("")) : self;
}

static value filter_string(jinja_run *r, value self, const arguments *args) {
    return (args->function->variant ? safe_value : string_value)(jinja_str(r, self));
}

static value filter_case(jinja_run *r, value self, const arguments *args) {
    return string_value(jinja_change_case(r, jinja_str(r, self), (letter_case)args->function->variant));
}

static value call_method(jinja_run *r, const char *name, value self, const arguments *args) {
    return jinja_call(r, jinja_find_string_method(string_of(name)), string_value(jinja_str(r, self)), *args);
}

static value filter_trim(jinja_run *r, value self, const arguments *args) {
    return call_method(r, "strip", self, args);
}
static value filter_center(jinja_run *r, value self, const arguments *args) {
    return call_method(r, "center", self, args);
}

static value filter_replace(jinja_run *r, value self, const arguments *args) {
    const value texts[] = {string_value(jinja_str(r, argument(args, 0, "old"))),
                           string_value(jinja_str(r, argument(args, 1, "new"))), argument(args, 2, "count")};
    return call_method(r, "replace", self, &(arguments){.items = texts, .count = 3});
}

static value filter_format(jinja_run *r, value self, const arguments *args) {
    dict keywords = args->keywords;
    const list values = {(value *)args->items, .count = args->count};
    const value given =
        keywords.count ? (value){.kind = VALUE_DICT, .dict = &keywords} : list_value(VALUE_TUPLE, values);
    return string_value(jinja_percent_format(r, jinja_str(r, self), given));
}

static value filter_escape(jinja_run *r, value self, const arguments *args) {
    self.safe &= !args->function->variant;
    return jinja_escape(r, self);
}

/* An indentation is given as a string, or as a number of spaces. */
static string indentation(jinja_run *r, value width) {
    if (width.kind == VALUE_STRING) return width.string;
    string spaces = {0};
    jinja_append_repeated(r, &spaces, string_of(" "), jinja_need_integer(r, "indent", width));
    return spaces;
}

static value filter_indent(jinja_run *r, value self, const arguments *args) {
    const string indent = indentation(r, argument_or(args, 0, "width", integer_value(4)));
    const bool first = flag_argument(args, 1, "first"), blank = flag_argument(args, 2, "blank");
    string s = jinja_need_string(r, "indent", self), out = {0};
    jinja_append_text(r, &s, "\n"); /* so that a final newline is kept */
    const list lines = jinja_lines(r, s, false);
    for (size_t i = 0; i < lines.count; i++) {
        const string line = lines.items[i].string;
        if (i) jinja_append_text(r, &out, "\n");
        if (i ? blank || line.length : first) jinja_append(r, &out, indent);
        jinja_append(r, &out, line);
    }
    return string_value(out);
}

static value filter_truncate(jinja_run *r, value self, const arguments *args) {
    const string s = jinja_str(r, self), ending = jinja_str(r, argument_or(args, 2, "end", text_value("...")));
    const int64_t length = integer_argument(r, args, 0, "length", 255),
                  mark = (int64_t)jinja_character_count(r, ending);
    if (length < mark) jinja_fail(r, "truncate needs a length that holds its ending");
    if ((int64_t)jinja_character_count(r, s) - length <= integer_argument(r, args, 3, "leeway", 5)) return self;
    string kept = string_part(s, 0, jinja_character_offset(r, s, (size_t)(length - mark)));
    const size_t space = flag_argument(args, 1, "killwords") ? NOT_FOUND : jinja_find_last(r, kept, string_of(" "));
    if (space != NOT_FOUND) kept = string_part(kept, 0, space);
    jinja_append(r, &kept, ending);
    return string_value(kept);
}

/* transformers' own, which is json.dumps and so does not escape HTML. */
static value filter_tojson(jinja_run *r, value self, const arguments *args) {
    const value indent = argument(args, 1, "indent"), separators = argument(args, 2, "separators");
    json_style style = {
        .ascii = flag_argument(args, 0, "ensure_ascii"),
        .sorted = flag_argument(args, 3, "sort_keys"),
        .indented = !is_absent(indent),
        .item_separator = string_of(is_absent(indent) ? ", " : ","),
        .key_separator = string_of(": "),
    };
    if (style.indented) style.indent = indentation(r, indent);
    if (!is_absent(separators)) {
        style.item_separator = jinja_need_string(r, "tojson", jinja_index(r, separators, integer_value(0)));
        style.key_separator = jinja_need_string(r, "tojson", jinja_index(r, separators, integer_value(1)));
    }
    return string_value(jinja_to_json(r, self, &style));
}

/* A number as it is, the number that a string spells, or else none. */
static value read_number(jinja_run *r, value v, int base) {
    jinja_need_defined(r, v);
    if (v.kind != VALUE_STRING) return is_number(v) ? v : none_value();
    const string digits = jinja_strip(r, v.string, NULL, SIDE_BOTH);
    const char *text = jinja_terminated(r, digits);
    char *end = NULL;
    errno = 0;
    const int64_t whole = strtoll(text, &end, base);
    if (digits.length && end == text + digits.length && !errno) return integer_value(whole);
    const double real = strtod(text, &end);
    return digits.length && end == text + digits.length && !strpbrk(text, "xX") ? float_value(real) : none_value();
}

static value filter_int(jinja_run *r, value self, const arguments *args) {
    const int64_t base = integer_argument(r, args, 1, "base", 10);
    const value number = read_number(r, self, base >= 2 && base <= 36 ? (int)base : 10);
    if (is_integral(number)) return integer_value(number.integer);
    if (number.kind == VALUE_NONE || !isfinite(number.real)) return argument_or(args, 0, "default", integer_value(0));
    if (fabs(number.real) >= 0x1p63) jinja_fail(r, "the result of int does not fit in 64 bits");
    return integer_value((int64_t)number.real);
}

static value filter_float(jinja_run *r, value self, const arguments *args) {
    const value number = read_number(r, self, 10);
    return is_number(number) ? float_value(number_of(number)) : argument_or(args, 0, "default", float_value(0));
}

static value filter_abs(jinja_run *r, value self, const arguments *args) {
    (void)args;
    if (!is_number(self)) jinja_fail_type(r, "abs", "a number", self);
    return jinja_operate(r, OPERATOR_MULTIPLY, self, integer_value(signbit(number_of(self)) ? -1 : 1));
}

static value filter_round(jinja_run *r, value self, const arguments *args) {
    if (!is_number(self)) jinja_fail_type(r, "round", "a number", self);
    const int64_t places = integer_argument(r, args, 0, "precision", 0);
    if (places < 0 || places > 17) jinja_fail(r, "round takes 0 to 17 places");
    const string method = jinja_str(r, argument(args, 1, "method"));
    const double x = number_of(self), scale = pow(10, (double)places);
    if (string_is(method, "ceil")) return float_value(ceil(x * scale) / scale);
    if (string_is(method, "floor")) return float_value(floor(x * scale) / scale);
    if (is_integral(self)) return integer_value(self.integer);
    char text[340]; /* Python rounds the exact decimal value, as printf does */
    snprintf(text, sizeof text, "%.*f", (int)places, x);
    return float_value(strtod(text, NULL));
}

const builtin *jinja_find_filter(string name) {
    static const builtin filters[] = {
        {"abs", filter_abs, 0},
        {"capitalize", filter_case, CASE_CAPITALIZED},
        {"center", filter_center, 0},
        {"d", filter_default, 0},
        {"default", filter_default, 0},
        {"e", filter_escape, 0},
        {"escape", filter_escape, 0},
        {"float", filter_float, 0},
        {"forceescape", filter_escape, true},
        {"format", filter_format, 0},
        {"indent", filter_indent, 0},
        {"int", filter_int, 0},
        {"lower", filter_case, CASE_LOWER},
        {"replace", filter_replace, 0},
        {"round", filter_round, 0},
        {"safe", filter_string, true},
        {"string", filter_string, 0},
        {"title", filter_case, CASE_TITLE_WORDS},
        {"tojson", filter_tojson, 0},
        {"trim", filter_trim, 0},
        {"truncate", filter_truncate, 0},
        {"upper", filter_case, CASE_UPPER},
        {0},
    };
    const builtin *found = jinja_find_builtin(filters, name);
    return found ? found : jinja_find_sequence_filter(name);
}
