/* The methods of Python's str. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/size.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

static value method_case(jinja_run *r, value self, const arguments *args) {
    return string_value(jinja_change_case(r, self.string, (letter_case)args->function->variant));
}

static value method_strip(jinja_run *r, value self, const arguments *args) {
    const bool spaces = is_absent(argument(args, 0, "chars"));
    const string set = spaces ? string_of("") : string_argument(r, args, 0, "chars");
    return string_value(jinja_strip(r, self.string, spaces ? NULL : &set, args->function->variant));
}

static bool has_affix(jinja_run *r, string s, string affix, int side) {
    if (affix.length > s.length) return false;
    const size_t from = side == SIDE_LEFT ? 0 : s.length - affix.length;
    return jinja_equal(r, string_value(string_part(s, from, from + affix.length)), string_value(affix));
}

/* The part between the optional `start` and `end` that follow the first argument. */
static string searched_part(jinja_run *r, value self, const arguments *args) {
    if (args->count < 2) return self.string;
    return jinja_slice(r, self, args->items[1], argument_or(args, 2, "end", none_value()), none_value()).string;
}

static value method_has_affix(jinja_run *r, value self, const arguments *args) {
    const string s = searched_part(r, self, args);
    value given = argument(args, 0, "affix");
    const list affixes = given.kind == VALUE_TUPLE ? given.list : (list){.items = &given, .count = 1};
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(r, s, jinja_need_string(r, args->function->name, affixes.items[i]), args->function->variant))
            return boolean_value(true);
    return boolean_value(false);
}

static value method_remove_affix(jinja_run *r, value self, const arguments *args) {
    const string s = self.string, affix = string_argument(r, args, 0, "affix");
    if (!has_affix(r, s, affix, args->function->variant)) return self;
    const size_t from = args->function->variant == SIDE_LEFT ? affix.length : 0;
    return string_value(string_part(s, from, from + s.length - affix.length));
}

static size_t find_from(jinja_run *r, string s, string needle, int side) {
    return side == SIDE_LEFT ? jinja_find(r, s, needle, 0) : jinja_find_last(r, s, needle);
}

static size_t find_space_from(jinja_run *r, string s, int side) {
    for (size_t done = 0; done < s.length;) {
        size_t at = side == SIDE_LEFT ? done : s.length - done;
        jinja_spend(r, 1);
        if (side == SIDE_LEFT ? jinja_is_space(jinja_next_character(s, &at))
                              : jinja_is_space(jinja_previous_character(s, &at)))
            return side == SIDE_LEFT ? done : s.length - done;
        done = side == SIDE_LEFT ? at : s.length - at;
    }
    return NOT_FOUND;
}

static value method_split(jinja_run *r, value self, const arguments *args) {
    const int side = args->function->variant;
    const bool on_spaces = is_absent(argument(args, 0, "sep"));
    const string separator = on_spaces ? string_of("") : string_argument(r, args, 0, "sep");
    if (!on_spaces && !separator.length) jinja_fail(r, "split needs a separator that is not empty");
    const int64_t most = integer_argument(r, args, 1, "maxsplit", -1);
    list pieces = {0};
    for (string rest = self.string;;) {
        if (on_spaces && !(rest = jinja_strip(r, rest, NULL, side)).length) break;
        const size_t at = (int64_t)pieces.count == most ? NOT_FOUND
                          : on_spaces                   ? find_space_from(r, rest, side)
                                                        : find_from(r, rest, separator, side);
        if (at == NOT_FOUND) {
            jinja_push(r, &pieces, string_value(rest));
            break;
        }
        const string before = string_part(rest, 0, at), after = string_part(rest, at + separator.length, rest.length);
        jinja_push(r, &pieces, string_value(side == SIDE_LEFT ? before : after));
        rest = side == SIDE_LEFT ? after : before;
    }
    const value result = list_value(VALUE_LIST, pieces);
    return side == SIDE_LEFT ? result : jinja_slice(r, result, none_value(), none_value(), integer_value(-1));
}

static value method_partition(jinja_run *r, value self, const arguments *args) {
    string s = self.string, separator = string_argument(r, args, 0, "sep");
    size_t at = find_from(r, s, separator, args->function->variant);
    if (at == NOT_FOUND) {
        at = args->function->variant == SIDE_LEFT ? s.length : 0;
        separator = string_of("");
    }
    value parts = jinja_pair(r, string_value(string_part(s, 0, at)), string_value(separator));
    jinja_push(r, &parts.list, string_value(string_part(s, at + separator.length, s.length)));
    return parts;
}

list jinja_lines(jinja_run *r, string s, bool keep_ends) {
    list lines = {0};
    size_t start = 0;
    jinja_spend(r, s.length);
    for (size_t end = 0, next = 0; end < s.length; end = next) {
        const int32_t c = jinja_next_character(s, &next);
        if (!(c >= '\n' && c <= '\r') && !(c >= 0x1C && c <= 0x1E) && c != 0x85 && c != 0x2028 && c != 0x2029) continue;
        if (c == '\r' && next < s.length && s.data[next] == '\n') next++;
        jinja_push(r, &lines, string_value(string_part(s, start, keep_ends ? next : end)));
        start = next;
    }
    if (start < s.length) jinja_push(r, &lines, string_value(string_part(s, start, s.length)));
    return lines;
}

static value method_splitlines(jinja_run *r, value self, const arguments *args) {
    return list_value(VALUE_LIST, jinja_lines(r, self.string, flag_argument(args, 0, "keepends")));
}

/* Where to look for the match after the one at `at`. An empty needle matches between all characters. */
static size_t after_match(string s, string needle, size_t at) {
    if (needle.length || at == s.length) return at + size_max(needle.length, 1);
    jinja_next_character(s, &at);
    return at;
}

static value method_replace(jinja_run *r, value self, const arguments *args) {
    const string s = self.string, old = string_argument(r, args, 0, "old"), new = string_argument(r, args, 1, "new");
    const int64_t most = integer_argument(r, args, 2, "count", -1);
    string out = {0};
    size_t copied = 0, at = jinja_find(r, s, old, 0);
    for (int64_t done = 0; done != most && at != NOT_FOUND;
         done++, at = jinja_find(r, s, old, after_match(s, old, at))) {
        jinja_append(r, &out, string_part(s, copied, at));
        jinja_append(r, &out, new);
        copied = at + old.length;
    }
    jinja_append(r, &out, string_part(s, copied, s.length));
    return string_value(out);
}

static value method_count(jinja_run *r, value self, const arguments *args) {
    const string s = searched_part(r, self, args), needle = string_argument(r, args, 0, "sub");
    int64_t count = 0;
    for (size_t at = 0; (at = jinja_find(r, s, needle, at)) != NOT_FOUND; at = after_match(s, needle, at)) count++;
    jinja_spend(r, (size_t)count);
    return integer_value(count);
}

enum { MUST_FIND = 4 };

static value method_find(jinja_run *r, value self, const arguments *args) {
    const string s = searched_part(r, self, args);
    const size_t at = find_from(r, s, string_argument(r, args, 0, "sub"), args->function->variant & SIDE_BOTH);
    if (at == NOT_FOUND && args->function->variant & MUST_FIND) jinja_fail(r, "index: the text is not in the string");
    if (at == NOT_FOUND) return integer_value(-1);
    const value skipped =
        jinja_slice(r, self, none_value(), argument_or(args, 1, "start", integer_value(0)), none_value());
    return integer_value((int64_t)(jinja_length(r, skipped) + jinja_character_count(r, string_part(s, 0, at))));
}

static value method_join(jinja_run *r, value self, const arguments *args) {
    const list items = jinja_items(r, argument(args, 0, "iterable"));
    string out = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i) jinja_append(r, &out, self.string);
        jinja_append(r, &out, jinja_need_string(r, "join", items.items[i]));
    }
    return string_value(out);
}

/* The variant is the side that gets the padding. */
static value method_pad(jinja_run *r, value self, const arguments *args) {
    const int64_t width = integer_argument(r, args, 0, "width", 80), length = (int64_t)jinja_length(r, self);
    if (width <= length) return self;
    const string fill = jinja_str(r, argument_or(args, 1, "fillchar", text_value(" ")));
    const int64_t padding = width - length, side = args->function->variant;
    const int64_t left = side == SIDE_BOTH ? padding / 2 + (padding & width & 1) : side == SIDE_LEFT ? padding : 0;
    string out = {0};
    jinja_append_repeated(r, &out, fill, left);
    jinja_append(r, &out, self.string);
    jinja_append_repeated(r, &out, fill, padding - left);
    return string_value(out);
}

static value method_zfill(jinja_run *r, value self, const arguments *args) {
    const string s = self.string;
    const size_t sign = s.length && (s.data[0] == '-' || s.data[0] == '+');
    const int64_t width = integer_argument(r, args, 0, "width", 0), length = (int64_t)jinja_length(r, self);
    string out = string_part(s, 0, sign);
    jinja_append_repeated(r, &out, string_of("0"), width > length ? width - length : 0);
    jinja_append(r, &out, string_part(s, sign, s.length));
    return string_value(out);
}

/* Fields are {}, {0} and {name}. */
static value method_format(jinja_run *r, value self, const arguments *args) {
    string out = {0};
    size_t automatic = 0;
    for (const char *cursor = jinja_terminated(r, self.string), *end = cursor + self.string.length; cursor < end;) {
        const bool doubled = (*cursor == '{' || *cursor == '}') && cursor[1] == *cursor;
        if (*cursor != '{' || doubled) {
            jinja_append(r, &out, string_at(cursor, 1));
            cursor += 1 + doubled;
            continue;
        }
        const string name = string_at(cursor + 1, strcspn(cursor + 1, "}:!.["));
        if (name.data[name.length] != '}') jinja_fail(r, "format takes only the fields {}, {0} and {name}");
        const bool numbered = strspn(name.data, "0123456789") == name.length;
        const size_t index = !name.length ? automatic++ : numbered ? strtoul(name.data, NULL, 10) : KEYWORD_ONLY;
        const value *given = jinja_given(args, index, name);
        if (!given) jinja_fail(r, "format has no value for {%.*s}", STRING_SHOWN(name));
        jinja_append(r, &out, jinja_str(r, *given));
        cursor += name.length + 2;
    }
    return string_value(out);
}

enum { CLASS_LETTER = 1, CLASS_DIGIT = 2, CLASS_SPACE = 4 };

static value method_is_class(jinja_run *r, value self, const arguments *args) {
    jinja_spend(r, self.string.length);
    for (size_t at = 0; at < self.string.length;) {
        const int32_t code = jinja_next_character(self.string, &at);
        const utf8proc_category_t category = utf8proc_category(code);
        const int classes = (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO ? CLASS_LETTER : 0) |
                            (category == UTF8PROC_CATEGORY_ND ? CLASS_DIGIT : 0) |
                            (jinja_is_space(code) ? CLASS_SPACE : 0);
        if (!(classes & args->function->variant)) return boolean_value(false);
    }
    return boolean_value(self.string.length > 0);
}

/* It has letters, and none of the other case. */
static value method_is_case(jinja_run *r, value self, const arguments *args) {
    const string lower = jinja_change_case(r, self.string, CASE_LOWER);
    const string upper = jinja_change_case(r, self.string, CASE_UPPER);
    return boolean_value(!string_equal(lower, upper) &&
                         string_equal(self.string, args->function->variant == CASE_LOWER ? lower : upper));
}

const builtin *jinja_find_string_method(string name) {
    static const builtin methods[] = {
        {"capitalize", method_case, CASE_CAPITALIZED},
        {"center", method_pad, SIDE_BOTH},
        {"count", method_count, 0},
        {"endswith", method_has_affix, SIDE_RIGHT},
        {"find", method_find, SIDE_LEFT},
        {"format", method_format, 0},
        {"index", method_find, SIDE_LEFT | MUST_FIND},
        {"isalnum", method_is_class, CLASS_LETTER | CLASS_DIGIT},
        {"isalpha", method_is_class, CLASS_LETTER},
        {"isdigit", method_is_class, CLASS_DIGIT},
        {"islower", method_is_case, CASE_LOWER},
        {"isspace", method_is_class, CLASS_SPACE},
        {"isupper", method_is_case, CASE_UPPER},
        {"join", method_join, 0},
        {"ljust", method_pad, SIDE_RIGHT},
        {"lower", method_case, CASE_LOWER},
        {"lstrip", method_strip, SIDE_LEFT},
        {"partition", method_partition, SIDE_LEFT},
        {"removeprefix", method_remove_affix, SIDE_LEFT},
        {"removesuffix", method_remove_affix, SIDE_RIGHT},
        {"replace", method_replace, 0},
        {"rfind", method_find, SIDE_RIGHT},
        {"rindex", method_find, SIDE_RIGHT | MUST_FIND},
        {"rjust", method_pad, SIDE_LEFT},
        {"rpartition", method_partition, SIDE_RIGHT},
        {"rsplit", method_split, SIDE_RIGHT},
        {"rstrip", method_strip, SIDE_RIGHT},
        {"split", method_split, SIDE_LEFT},
        {"splitlines", method_splitlines, 0},
        {"startswith", method_has_affix, SIDE_LEFT},
        {"strip", method_strip, SIDE_BOTH},
        {"title", method_case, CASE_TITLE},
        {"upper", method_case, CASE_UPPER},
        {"zfill", method_zfill, 0},
        {0},
    };
    return jinja_find_builtin(methods, name);
}
