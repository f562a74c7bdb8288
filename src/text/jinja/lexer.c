/* Cuts a template into tokens, and settles all white-space control on the way. Comments and raw blocks end here. */
#include "text/jinja/syntax.h"

#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    jinja_run *r;
    const char *start, *cursor, *end; /* *end is a NUL */
    token *tokens;
    size_t count, capacity;
} lexer;

static string rest(const lexer *l) { return string_at(l->cursor, (size_t)(l->end - l->cursor)); }

static void advance_to(lexer *l, const char *place) {
    for (; l->cursor < place; l->cursor++) l->r->line += *l->cursor == '\n';
}

static void skip_space(lexer *l) { advance_to(l, l->end - jinja_strip(l->r, rest(l), NULL, SIDE_LEFT).length); }

static void add(lexer *l, token_kind kind, string text, value literal) {
    l->tokens = jinja_grow(l->r, l->tokens, l->count, &l->capacity, sizeof *l->tokens);
    l->tokens[l->count++] = (token){.kind = kind, .line = l->r->line, .text = text, .literal = literal};
}

static void take(lexer *l, token_kind kind, const char *end, value literal) {
    add(l, kind, string_at(l->cursor, (size_t)(end - l->cursor)), literal);
    advance_to(l, end);
}

/* The text up to `tag`, less what that tag strips; then moves past the tag's opening. */
static void take_text(lexer *l, const char *tag) {
    string text = string_at(l->cursor, (size_t)(tag - l->cursor));
    const bool tagged = tag < l->end, minus = tagged && tag[2] == '-', plus = tagged && tag[2] == '+';
    if (minus) {
        text = jinja_strip(l->r, text, NULL, SIDE_RIGHT);
    } else if (tagged && !plus && tag[1] != '{') {
        const char *line = tag;
        while (line > l->cursor && line[-1] != '\n') line--;
        const bool blank = !jinja_strip(l->r, string_at(line, (size_t)(tag - line)), NULL, SIDE_LEFT).length;
        if (blank && (line == l->start || line[-1] == '\n')) text.length = (size_t)(line - l->cursor);
    }
    if (text.length) add(l, TOKEN_TEXT, text, none_value());
    advance_to(l, tagged ? tag + 2 + (minus || plus) : tag);
}

/* Moves past `closing` and the space that it strips, if that is what comes next. */
static bool close_tag(lexer *l, const char *closing, bool trims_newline) {
    const char sign = *l->cursor;
    const char *at = l->cursor + (sign == '-' || sign == '+');
    if (!text_starts_with(at, closing)) return false;
    advance_to(l, at + 2);
    if (sign == '-') skip_space(l);
    if (sign != '-' && sign != '+' && trims_newline && *l->cursor == '\n') advance_to(l, l->cursor + 1);
    return true;
}

static int32_t read_digits(lexer *l, const char **at, int base, int fewest, int most) {
    static const char digits[] = "0123456789abcdef";
    int64_t code = 0;
    for (int i = 0; i < most; i++, ++*at) {
        const char *digit = memchr(digits, tolower((unsigned char)**at), (size_t)base);
        if (!digit && i < fewest) jinja_fail(l->r, "an escape in a string has too few digits");
        if (!digit) break;
        code = code * base + (digit - digits);
    }
    return code > INT32_MAX ? INT32_MAX : (int32_t)code;
}

/* `at` is just past the backslash. Returns the end of the escape. */
static const char *read_escape(lexer *l, const char *at, string *out) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    const char *letter = *at ? strchr(letters, *at) : NULL;
    const int hex_digits = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    if (letter || hex_digits || *at == '\n') {
        at++;
        if (letter) jinja_append_character(l->r, out, meanings[letter - letters]);
        if (hex_digits) jinja_append_character(l->r, out, read_digits(l, &at, 16, hex_digits, hex_digits));
    } else {
        jinja_append_character(l->r, out, *at >= '0' && *at <= '7' ? read_digits(l, &at, 8, 1, 3) : '\\');
    }
    return at;
}

static void take_string(lexer *l) {
    string text = {0};
    const char *at = l->cursor + 1;
    while (*at != *l->cursor) {
        if (at == l->end) jinja_fail(l->r, "a string is not closed");
        if (*at == '\\')
            at = read_escape(l, at + 1, &text);
        else
            jinja_append(l->r, &text, string_at(at++, 1));
    }
    text.room = NULL; /* renderings share the tree, so none may grow a literal in place */
    take(l, TOKEN_LITERAL, at + 1, string_value(text));
}

static const char *skip_digits(const char *at) { return at + strspn(at, "0123456789_"); }

static void take_number(lexer *l) {
    const char *end = skip_digits(l->cursor), *whole = end;
    const bool is_index = l->cursor[-1] == '.'; /* rows.0.1 */
    if (!is_index && end[0] == '.' && isdigit((unsigned char)end[1])) end = skip_digits(end + 1);
    if (!is_index && (*end == 'e' || *end == 'E')) {
        const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
        if (isdigit((unsigned char)*exponent)) end = skip_digits(exponent);
    }
    char *digits = jinja_allocate(l->r, (size_t)(end - l->cursor) + 1, 1), *next = digits;
    for (const char *at = l->cursor; at < end; at++)
        if (*at != '_') *next++ = *at;
    errno = 0;
    const value number = end == whole ? integer_value(strtoll(digits, NULL, 10)) : float_value(strtod(digits, NULL));
    if (errno && end == whole) jinja_fail(l->r, "the integer %s does not fit in 64 bits", digits);
    take(l, TOKEN_LITERAL, end, number);
}

static size_t name_length(string s) {
    size_t length = 0;
    for (size_t at = 0; at < s.length; length = at) {
        const int32_t code = jinja_next_character(s, &at);
        const utf8proc_category_t category = utf8proc_category(code);
        if (code != '_' && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_ND)) break;
    }
    return length;
}

static size_t symbol_length(lexer *l) {
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**", NULL};
    for (const char *const *pair = pairs; *pair; pair++)
        if (text_starts_with(l->cursor, *pair)) return 2;
    if (*l->cursor && strchr("+-*/%~<>=.,:|()[]{}", *l->cursor)) return 1;
    size_t length = 0;
    jinja_next_character(rest(l), &length);
    jinja_fail(l->r, "unexpected character '%.*s'", (int)length, l->cursor);
}

static void take_tag(lexer *l, token_kind opening) {
    const char *closing = opening == TOKEN_PRINT ? "}}" : "%}";
    const int first_line = l->r->line;
    add(l, opening, string_of(opening == TOKEN_PRINT ? "{{" : "{%"), none_value());
    for (int braces = 0;;) { /* the }} of nested dicts closes no tag */
        skip_space(l);
        const int line = l->r->line;
        const char c = *l->cursor;
        if (l->cursor == l->end) {
            l->r->line = first_line;
            jinja_fail(l->r, "a tag is not closed with %s", closing);
        }
        if (braces <= 0 && close_tag(l, closing, opening == TOKEN_STATEMENT)) {
            add(l, TOKEN_CLOSE, string_of(closing), none_value());
            l->tokens[l->count - 1].line = line;
            return;
        }
        braces += (c == '{') - (c == '}');
        if (c == '"' || c == '\'')
            take_string(l);
        else if (isdigit((unsigned char)c))
            take_number(l);
        else if (name_length(rest(l)))
            take(l, TOKEN_NAME, l->cursor + name_length(rest(l)), none_value());
        else
            take(l, TOKEN_SYMBOL, l->cursor + symbol_length(l), none_value());
    }
}

static void skip_comment(lexer *l) {
    const size_t length = jinja_find(l->r, rest(l), string_of("#}"), 0);
    if (length == NOT_FOUND) jinja_fail(l->r, "a comment is not closed with #}");
    const char *end = l->cursor + length;
    advance_to(l, length && (end[-1] == '-' || end[-1] == '+') ? end - 1 : end);
    close_tag(l, "#}", true);
}

/* If the tag whose inside starts at `at` holds only `word`: where its closing starts. Else NULL. */
static const char *lone_word(const char *at, const char *word) {
    at += strspn(at, " \t\n");
    if (!text_starts_with(at, word)) return NULL;
    at += strlen(word);
    at += strspn(at, " \t\n");
    return text_starts_with(at + (*at == '-' || *at == '+'), "%}") ? at : NULL;
}

static bool take_raw(lexer *l) {
    const char *closing = lone_word(l->cursor, "raw");
    if (!closing) return false;
    advance_to(l, closing);
    close_tag(l, "%}", false);
    for (const char *tag = l->cursor; tag < l->end; tag++) {
        if (!text_starts_with(tag, "{%") ||
            !(closing = lone_word(tag + 2 + (tag[2] == '-' || tag[2] == '+'), "endraw")))
            continue;
        take_text(l, tag);
        advance_to(l, closing);
        return close_tag(l, "%}", true);
    }
    jinja_fail(l->r, "'raw' is not closed with 'endraw'");
}

/* Jinja2 reads every kind of line ending as \n, and drops the last. */
static lexer lexer_over(jinja_run *r, string source) {
    char *copy = jinja_allocate(r, source.length + 1, 1), *end = copy;
    for (size_t i = 0; i < source.length; i++) {
        if (source.data[i] == '\n' && i && source.data[i - 1] == '\r') continue;
        *end++ = (char)(source.data[i] == '\r' ? '\n' : source.data[i]);
    }
    if (end > copy && end[-1] == '\n') *--end = '\0';
    return (lexer){.r = r, .start = copy, .cursor = copy, .end = end};
}

const token *jinja_lex(jinja_run *r, string source) {
    lexer l = lexer_over(r, source);
    while (l.cursor < l.end) {
        const char *tag = l.cursor;
        while (tag < l.end && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1]))) tag++;
        take_text(&l, tag);
        if (tag == l.end) break;
        if (tag[1] == '#')
            skip_comment(&l);
        else if (tag[1] == '{' || !take_raw(&l))
            take_tag(&l, tag[1] == '{' ? TOKEN_PRINT : TOKEN_STATEMENT);
    }
    add(&l, TOKEN_END, string_of(""), none_value());
    add(&l, TOKEN_END, string_of(""), none_value());
    return l.tokens;
}
