#include "apps/cli/flags.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"

struct given_flag {
    const setting_table *table;
    const setting *row;
    json_t *value;
    size_t member[2]; /* the bytes of the row's member */
};

/* ---- From text to JSON. Each function gives NULL or false for text of the wrong form. ---- */

/* These two read the number at *text, and move past it. */
static json_t *take_integer(const char **text, long long most) {
    if (!isdigit((unsigned char)(*text)[**text == '-'])) return NULL;
    errno = 0;
    const long long number = strtoll(*text, (char **)text, 10);
    return errno == 0 && number <= most ? json_integer(number) : NULL;
}

static json_t *take_real(const char **text) {
    const char *start = *text;
    const double number = strtod(start, (char **)text);
    return *text > start ? json_real(number) : NULL;
}

/* K, M, G and T, alone or before "iB", are powers of 1024; before "B" they are powers of 1000. */
static json_t *parse_bytes(const char *text) {
    static const char prefixes[] = "KMGT";
    if (!isdigit((unsigned char)*text)) return NULL;
    char *unit = NULL;
    double bytes = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) unit++;
    const bool decimal = !strcasecmp(unit, "B");
    if (*unit && !decimal && !(prefix && !strcasecmp(unit, "iB"))) return NULL;
    if (prefix) bytes *= pow(decimal ? 1000 : 1024, (double)(prefix - prefixes + 1));
    return bytes < 0x1p63 ? json_integer((json_int_t)bytes) : NULL;
}

static json_t *parse_scalar(setting_type type, const char *text) {
    json_t *number = NULL;
    switch (type) {
    case SETTING_BOOL: return text ? NULL : json_true();
    case SETTING_BYTES: return parse_bytes(text);
    case SETTING_INT:
    case SETTING_LIMIT: number = take_integer(&text, INT32_MAX); break;
    case SETTING_SEED: number = take_integer(&text, INT64_MAX); break;
    case SETTING_FLOAT: number = take_real(&text); break;
    default: return json_string_nocheck(text); /* a path need not be UTF-8 */
    }
    if (*text) json_decref(number);
    return *text ? NULL : number;
}

/* Reads two numbers with = or : between them. */
static json_t *take_pair(const char **text, bool first_is_id) {
    json_t *first = first_is_id ? take_integer(text, INT32_MAX) : take_real(text);
    *text += strspn(*text, "\" ");
    const bool joined = **text == '=' || **text == ':';
    *text += joined;
    *text += strspn(*text, "\" ");
    return json_pack("[oo]", first, joined ? take_real(text) : NULL);
}

/* The brackets and quotes of JSON count as separators, so a list may be pasted from `gesso tokenize` or a request. */
static bool append_items(setting_type type, const char *text, json_t *list) {
    static const char separators[] = ", \r\n[]{}\"";
    text += strspn(text, separators);
    do {
        const size_t length = strcspn(text, separators);
        json_t *item = type == SETTING_NAMES ? json_stringn(text, length)
                       : type == SETTING_IDS ? take_integer(&text, INT32_MAX)
                                             : take_pair(&text, type == SETTING_BIASES);
        if (type == SETTING_NAMES) text += length;
        if (json_array_append_new(list, item) != 0 || (*text && !strspn(text, separators))) return false;
        text += strspn(text, separators);
    } while (*text);
    return true;
}

/* The file holds a request's `curve`: {"points": [{"x_pct": 1, "y_pct": 0.2}, ...]}. */
static bool append_points_file(const char *path, json_t *list) {
    json_t *curve = NULL;
    json_read_object(path, &curve, NULL);
    const json_t *points = json_member(curve, "points"), *point;
    bool appended = json_array_size(points);
    for (size_t i = 0; appended && (point = json_array_get(points, i)); i++)
        appended = json_array_append_new(
                       list, json_pack("[OO]", json_member(point, "x_pct"), json_member(point, "y_pct"))) == 0;
    json_decref(curve);
    return appended;
}

/* A flag that is repeated adds to its list, or else replaces its value. */
static bool parse_value(given_flag *given, const char *text) {
    const setting_type type = given->row->type;
    if (type < SETTING_NAMES) {
        json_decref(given->value);
        return (given->value = parse_scalar(type, text));
    }
    if (!given->value && !(given->value = json_array())) return false;
    if (type == SETTING_TEXTS) return json_array_append_new(given->value, json_string_nocheck(text)) == 0;
    if (type == SETTING_POINTS && path_exists(text)) return append_points_file(text, given->value);
    return append_items(type, text, given->value);
}

/* ---- The command line ---- */

/* The record of the flag with this name, new if this is its first mention; NULL if there is no such flag. */
static given_flag *find_flag(arguments *args, const setting_table *const *tables, const char *name, size_t length) {
    for (; *tables; tables++) {
        FOR_EACH_SETTING (row, *tables) {
            if (strlen(row->name) != length || memcmp(row->name, name, length) != 0) continue;
            size_t i = 0;
            while (i < args->given_count && args->given[i].row != row) i++;
            if (i == args->given_count) args->given_count++;
            args->given[i].table = *tables;
            args->given[i].row = row;
            return &args->given[i];
        }
    }
    return NULL;
}

static gesso_status take_value(arguments *args, given_flag *given, const char *text, gesso_error *err) {
    const setting *row = given->row;
    errno = 0;
    if (parse_value(given, text) && setting_store(row, given->value, given->member, &args->lists, NULL) == GESSO_OK)
        return GESSO_OK;
    if (errno == ENOMEM) return error_no_memory(err); /* jansson gives NULL for that too */
    if (row->type == SETTING_BOOL) return error_set(err, GESSO_INVALID, "--%s takes no value", row->name);
    return error_set(err, GESSO_INVALID, "--%s takes %s, not \"%.80s\"", row->name, setting_expected(row).text, text);
}

/* "-", "-5 degrees" and "- a list item" are operands. */
static bool looks_like_flag(const char *word) {
    return word[0] == '-' && (word[1] == '-' || isalpha((unsigned char)word[1]));
}

gesso_status arguments_parse(int argc, char **argv, const setting_table *const *tables, arguments *out,
                             gesso_error *err) {
    *out = (arguments){.operands = calloc((size_t)argc + 1, sizeof *out->operands),
                       .given = calloc((size_t)argc + 1, sizeof *out->given)};
    if (!out->operands || !out->given) return error_no_memory(err);

    bool flags_ended = false;
    for (int i = 0; i < argc && !out->help; i++) {
        const char *word = argv[i];
        if (flags_ended || !looks_like_flag(word)) {
            out->operands[out->operand_count++] = word;
        } else if (!strcmp(word, "--")) {
            flags_ended = true;
        } else if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
            out->help = true;
        } else {
            const size_t length = strcspn(word, "=");
            given_flag *given = word[1] == '-' ? find_flag(out, tables, word + 2, length - 2) : NULL;
            if (!given) return error_set(err, GESSO_INVALID, "there is no flag %.*s", (int)length, word);
            const bool takes_next = !word[length] && given->row->type != SETTING_BOOL;
            if (takes_next && ++i == argc)
                return error_set(err, GESSO_INVALID, "%s needs %s", word, setting_expected(given->row).text);
            TRY(take_value(out, given, takes_next ? argv[i] : word[length] ? word + length + 1 : NULL, err));
        }
    }
    return GESSO_OK;
}

void arguments_free(arguments *args) {
    for (size_t i = 0; i < args->given_count; i++) json_decref(args->given[i].value);
    setting_memory_free(&args->lists);
    free(args->given);
    free(args->operands);
    *args = (arguments){0};
}

void flags_apply(const arguments *args, const setting_table *table, void *values) {
    for (const given_flag *given = args->given; given < args->given + args->given_count; given++)
        if (given->table == table)
            memcpy((char *)values + given->row->offset, given->member, setting_bytes(given->row));
}

void flags_read(const arguments *args, const setting_table *table, void *values) {
    settings_defaults(table, values);
    flags_apply(args, table, values);
}

bool flag_was_given(const arguments *args, const char *name) {
    for (size_t i = 0; i < args->given_count; i++)
        if (!strcmp(args->given[i].row->name, name)) return true;
    return false;
}

/* A copy that can be written out, with U+FFFD for the bytes of a path that are not UTF-8. */
static json_t *valid_json(const json_t *value) {
    if (json_is_string(value)) return text_json(json_string_value(value));
    json_t *copy = json_deep_copy(value);
    for (size_t i = 0; i < json_array_size(copy); i++)
        json_array_set_new(copy, i, valid_json(json_array_get(value, i)));
    return copy;
}

bool flags_to_json(const arguments *args, const setting_table *table, flag_keys keys, json_t *object) {
    for (const given_flag *given = args->given; given < args->given + args->given_count; given++) {
        const char *key = keys == BY_FIELD_NAME ? given->row->field : given->row->name;
        if (given->table == table && json_object_set_new(object, key, valid_json(given->value)) != 0) return false;
    }
    return true;
}

void flags_print_help(const setting_table *table, FILE *stream) {
    enum { HELP_COLUMN = 29 };
    fprintf(stream, "\n%s:\n", table->title);
    FOR_EACH_SETTING (row, table) {
        int column = fprintf(stream, "  --%s%s%s", row->name, row->value ? " " : "", row->value ? row->value : "");
        if (column + 2 > HELP_COLUMN) {
            fputc('\n', stream);
            column = 0;
        }
        fprintf(stream, "%*s%s\n", HELP_COLUMN - column, "", setting_help(row).text);
    }
}
