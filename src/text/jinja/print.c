#include "text/jinja/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <utf8proc.h>

#include "base/python_json.h"

/* For numbers, which are short. */
static __attribute__((format(printf, 3, 4))) void append_printf(jinja_run *r, string *out, const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    jinja_append_text(r, out, text);
}

/* The fewest digits that read back as the same number. */
static void write_float(jinja_run *r, string *out, double x) {
    if (!isfinite(x)) {
        jinja_append_text(r, out, isnan(x) ? "nan" : x < 0 ? "-inf" : "inf");
        return;
    }
    const python_float shortest = python_float_of(x);
    jinja_spend(r, 16 * strlen(shortest.text)); /* each digit took a try */
    jinja_append_text(r, out, shortest.text);
}

static bool is_printable(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static bool write_short_escape(jinja_run *r, string *out, int32_t code, const char *codes, const char *letters) {
    const char *place = code > 0 && code < 0x80 ? strchr(codes, code) : NULL;
    if (place) jinja_append(r, out, string_at((const char[]){'\\', letters[place - codes]}, 2));
    return place != NULL;
}

static void write_python_string(jinja_run *r, string *out, string s) {
    const bool apostrophes =
        jinja_find(r, s, string_of("'"), 0) == NOT_FOUND || jinja_find(r, s, string_of("\""), 0) != NOT_FOUND;
    jinja_append_text(r, out, apostrophes ? "'" : "\"");
    for (size_t at = 0; at < s.length;) {
        const int32_t code = jinja_next_character(s, &at);
        if (write_short_escape(r, out, code, apostrophes ? "\n\r\t\\'" : "\n\r\t\\", "nrt\\'")) continue;
        if (is_printable(code))
            jinja_append_character(r, out, code);
        else
            append_printf(r, out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", (unsigned)code);
    }
    jinja_append_text(r, out, apostrophes ? "'" : "\"");
}

static void write_repr(jinja_run *r, string *out, value v) {
    jinja_enter(r);
    switch (v.kind) {
    case VALUE_UNDEFINED: jinja_append_text(r, out, "Undefined"); break;
    case VALUE_NONE: jinja_append_text(r, out, "None"); break;
    case VALUE_BOOLEAN: jinja_append_text(r, out, v.integer ? "True" : "False"); break;
    case VALUE_INTEGER: append_printf(r, out, "%" PRId64, v.integer); break;
    case VALUE_FLOAT: write_float(r, out, v.real); break;
    case VALUE_STRING:
        if (v.safe) jinja_append(r, out, string_of("Markup("));
        write_python_string(r, out, v.string);
        if (v.safe) jinja_append(r, out, string_of(")"));
        break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_GENERATOR:
    case VALUE_RANGE:
        jinja_append_text(r, out, v.kind == VALUE_TUPLE ? "(" : "[");
        for (size_t i = 0; i < jinja_length(r, v); i++) {
            jinja_append_text(r, out, i ? ", " : "");
            write_repr(r, out, jinja_item_at(v, i));
        }
        jinja_append_text(r, out, v.kind != VALUE_TUPLE ? "]" : v.list.count == 1 ? ",)" : ")");
        break;
    case VALUE_DICT:
    case VALUE_NAMESPACE:
        jinja_append_text(r, out, v.kind == VALUE_DICT ? "{" : "<Namespace {");
        for (size_t i = 0; i < v.dict->count; i++) {
            jinja_append_text(r, out, i ? ", " : "");
            write_repr(r, out, v.dict->entries[i].key);
            jinja_append_text(r, out, ": ");
            write_repr(r, out, v.dict->entries[i].value);
        }
        jinja_append_text(r, out, v.kind == VALUE_DICT ? "}" : "}>");
        break;
    default: append_printf(r, out, "<%s>", jinja_type_name(v));
    }
    jinja_leave(r);
}

static string jinja_repr(jinja_run *r, value v) {
    string out = {0};
    write_repr(r, &out, v);
    return out;
}

string jinja_str(jinja_run *r, value v) {
    return v.kind == VALUE_STRING ? v.string : v.kind == VALUE_UNDEFINED ? string_of("") : jinja_repr(r, v);
}

static void write_json_string(jinja_run *r, string *out, string s, bool ascii) {
    jinja_append_text(r, out, "\"");
    for (size_t at = 0; at < s.length;) {
        const int32_t code = jinja_next_character(s, &at);
        if (write_short_escape(r, out, code, "\"\\\n\r\t\b\f", "\"\\nrtbf")) continue;
        if (code >= ' ' && (code < 0x7F || !ascii))
            jinja_append_character(r, out, code);
        else if (code < 0x10000)
            append_printf(r, out, "\\u%04x", (unsigned)code);
        else
            append_printf(r, out, "\\u%04x\\u%04x", 0xD7C0U + (unsigned)(code >> 10), 0xDC00U + (code & 0x3FF));
    }
    jinja_append_text(r, out, "\"");
}

static void write_json_break(jinja_run *r, string *out, const json_style *style, int level) {
    if (!style->indented) return;
    jinja_append_text(r, out, "\n");
    jinja_append_repeated(r, out, style->indent, level);
}

static void write_json(jinja_run *r, string *out, value v, const json_style *style, int level);

static void write_json_members(jinja_run *r, string *out, value v, const json_style *style, int level) {
    const bool object = v.kind == VALUE_DICT;
    const size_t count = jinja_length(r, v);
    const size_t *order = object && style->sorted ? jinja_sort_order(r, jinja_items(r, v), false) : NULL;
    jinja_append_text(r, out, object ? "{" : "[");
    for (size_t i = 0; i < count; i++) {
        if (i) jinja_append(r, out, style->item_separator);
        write_json_break(r, out, style, level + 1);
        const dict_entry *entry = object ? &v.dict->entries[order ? order[i] : i] : NULL;
        if (entry) {
            const string key =
                entry->key.kind == VALUE_STRING ? entry->key.string : jinja_to_json(r, entry->key, style);
            write_json_string(r, out, key, style->ascii);
            jinja_append(r, out, style->key_separator);
        }
        write_json(r, out, entry ? entry->value : jinja_item_at(v, i), style, level + 1);
    }
    if (count) write_json_break(r, out, style, level);
    jinja_append_text(r, out, object ? "}" : "]");
}

static void write_json(jinja_run *r, string *out, value v, const json_style *style, int level) {
    jinja_enter(r);
    if (v.kind == VALUE_NONE)
        jinja_append_text(r, out, "null");
    else if (v.kind == VALUE_BOOLEAN)
        jinja_append_text(r, out, v.integer ? "true" : "false");
    else if (v.kind == VALUE_FLOAT && !isfinite(v.real))
        jinja_append_text(r, out, isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity");
    else if (is_number(v))
        write_repr(r, out, v);
    else if (v.kind == VALUE_STRING)
        write_json_string(r, out, v.string, style->ascii);
    else if (holds_list(v) || v.kind == VALUE_DICT)
        write_json_members(r, out, v, style, level);
    else
        jinja_fail_type(r, "tojson", "a JSON value", v);
    jinja_leave(r);
}

string jinja_to_json(jinja_run *r, value v, const json_style *style) {
    string out = {0};
    write_json(r, &out, v, style, 0);
    return out;
}

typedef struct {
    bool left, zeros, sign;
    int width, precision; /* -1 if not given */
    char conversion;
} percent_field;

static int read_count(jinja_run *r, const char **cursor) {
    enum { LARGEST = 100 };
    int count = 0;
    for (; **cursor >= '0' && **cursor <= '9'; ++*cursor)
        if ((count = count * 10 + (**cursor - '0')) > LARGEST) jinja_fail(r, "a format is wider than %d", LARGEST);
    return count;
}

static percent_field read_field(jinja_run *r, const char **cursor) {
    percent_field field = {.precision = -1};
    for (; **cursor && strchr("-0+", **cursor); ++*cursor) {
        field.left |= **cursor == '-';
        field.zeros |= **cursor == '0';
        field.sign |= **cursor == '+';
    }
    field.width = read_count(r, cursor);
    if (**cursor == '.') {
        ++*cursor;
        field.precision = read_count(r, cursor);
    }
    field.conversion = **cursor;
    if (!field.conversion || !strchr("srdixfeg", field.conversion))
        jinja_fail(r, "a format's conversion must be one of s, r, d, i, x, f, e and g");
    ++*cursor;
    return field;
}

static void write_field(jinja_run *r, string *out, percent_field field, value v) {
    string sign = {0}, body = {0};
    const bool textual = field.conversion == 's' || field.conversion == 'r';
    if (textual) {
        body = field.conversion == 's' ? jinja_str(r, v) : jinja_repr(r, v);
        if (field.precision >= 0) body = string_part(body, 0, jinja_character_offset(r, body, (size_t)field.precision));
    } else {
        if (!is_number(v)) jinja_fail_type(r, "the format", "a number", v);
        const double magnitude = fabs(number_of(v));
        const int precision = field.precision < 0 ? 6 : field.precision;
        sign = string_of(number_of(v) < 0 ? "-" : field.sign ? "+" : "");
        if (strchr("feg", field.conversion)) {
            const char c = field.conversion;
            append_printf(r, &body, c == 'f' ? "%.*f" : c == 'e' ? "%.*e" : "%.*g", precision, magnitude);
        } else if (is_integral(v)) {
            const uint64_t digits = v.integer < 0 ? -(uint64_t)v.integer : (uint64_t)v.integer;
            append_printf(r, &body, field.conversion == 'x' ? "%" PRIx64 : "%" PRIu64, digits);
        } else {
            append_printf(r, &body, "%.0f", trunc(magnitude));
        }
    }
    const int64_t padding = field.width - (int64_t)(sign.length + jinja_character_count(r, body));
    const bool zeros = field.zeros && !field.left && !textual;
    jinja_append_repeated(r, out, string_of(" "), field.left || zeros ? 0 : padding);
    jinja_append(r, out, sign);
    jinja_append_repeated(r, out, string_of("0"), zeros ? padding : 0);
    jinja_append(r, out, body);
    jinja_append_repeated(r, out, string_of(" "), field.left ? padding : 0);
}

string jinja_percent_format(jinja_run *r, string format, value values) {
    const list given = values.kind == VALUE_TUPLE ? values.list : (list){.items = &values, .count = 1};
    size_t used = 0;
    string out = {0};
    for (const char *cursor = jinja_terminated(r, format), *end = cursor + format.length; cursor < end;) {
        if (cursor[0] != '%' || cursor[1] == '%') {
            jinja_append(r, &out, string_at(cursor, 1));
            cursor += cursor[0] == '%' ? 2 : 1;
            continue;
        }
        const char *close = *++cursor == '(' && values.kind == VALUE_DICT ? strchr(cursor, ')') : NULL;
        const value *item = used < given.count ? &given.items[used++] : NULL;
        if (close) {
            item = jinja_dict_find(r, values.dict, string_value(string_at(cursor + 1, (size_t)(close - cursor) - 1)));
            cursor = close + 1;
        }
        if (!item) jinja_fail(r, "the format has a field that no value fills");
        write_field(r, &out, read_field(r, &cursor), *item);
    }
    if (used < given.count && values.kind != VALUE_DICT) jinja_fail(r, "the format has fewer fields than values");
    return out;
}
