#include "apps/cli/flags.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "base/file.h"

struct given_flag {
    const setting_table *table;
    const setting *row;
    union {
        bool on;
        const char *text;
        size_t count;
        uint64_t seed;
        float real;
        int choice;
        struct {
            void *items;
            size_t count;
        } list;
    } value;
    size_t list_capacity;
};

/* Reads the decimal digits at *text and moves past them. */
static bool read_digits(const char **text, uintmax_t most, uintmax_t *number) {
    if (!isdigit((unsigned char)**text)) return false;
    char *end = NULL;
    errno = 0;
    *number = strtoumax(*text, &end, 10);
    *text = end;
    return errno == 0 && *number <= most;
}

static bool read_real(const char *text, double most, float *real) {
    char *end = NULL;
    const double number = strtod(text, &end);
    if (end == text || *end || !(number >= 0 && number <= most)) return false;
    *real = (float)number;
    return true;
}

static bool append_item(given_flag *given, const void *item, size_t bytes) {
    if (!array_reserve(&given->value.list.items, &given->list_capacity, given->value.list.count + 1, bytes))
        return false;
    memcpy((char *)given->value.list.items + given->value.list.count++ * bytes, item, bytes);
    return true;
}

static bool parse_switch(given_flag *given, const char *text) {
    given->value.on = true;
    return !text;
}

static bool parse_text(given_flag *given, const char *text) {
    given->value.text = text;
    return true;
}

static bool parse_count(given_flag *given, const char *text) {
    uintmax_t number = 0;
    if (!read_digits(&text, INT32_MAX, &number) || *text) return false;
    given->value.count = (size_t)number;
    return true;
}

static bool parse_limit(given_flag *given, const char *text) {
    if (!parse_count(given, text + (*text == '-'))) return false;
    if (*text == '-') given->value.count = 0;
    return true;
}

/* K, M, G and T, alone or before "iB", are powers of 1024; before "B" they are powers of 1000. */
static bool parse_bytes(given_flag *given, const char *text) {
    static const char prefixes[] = "KMGT";
    if (!isdigit((unsigned char)*text)) return false;
    char *unit = NULL;
    double bytes = strtod(text, &unit);
    unit += strspn(unit, " ");
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) unit++;
    const bool decimal = !strcasecmp(unit, "B");
    if (*unit && !decimal && !(prefix && !strcasecmp(unit, "iB"))) return false;
    if (prefix) bytes *= pow(decimal ? 1000 : 1024, (double)(prefix - prefixes + 1));
    if (!(bytes < (double)SIZE_MAX)) return false;
    given->value.count = (size_t)bytes;
    return true;
}

static bool parse_seed(given_flag *given, const char *text) {
    uintmax_t number = 0;
    if (!read_digits(&text, INT64_MAX, &number) || *text) return false;
    given->value.seed = number;
    return true;
}

static bool parse_real(given_flag *given, const char *text) { return read_real(text, FLT_MAX, &given->value.real); }

static bool parse_signed(given_flag *given, const char *text) {
    const bool negative = *text == '-';
    if (!read_real(text + negative, FLT_MAX, &given->value.real)) return false;
    if (negative) given->value.real = -given->value.real;
    return true;
}

static bool parse_fraction(given_flag *given, const char *text) { return read_real(text, 1, &given->value.real); }

static bool parse_choice(given_flag *given, const char *text) {
    const char *word = given->row->value;
    for (given->value.choice = 0;; given->value.choice++) {
        const size_t length = strcspn(word, "|");
        if (length == strlen(text) && !memcmp(word, text, length)) return true;
        if (!word[length]) return false;
        word += length + 1;
    }
}

static bool parse_word(given_flag *given, const char *text) {
    for (const char *word = given->row->value;;) {
        const size_t length = strcspn(word, "|");
        const bool numbered = word[length - 1] == 'N';
        const size_t stem = length - numbered;
        if (!strncmp(word, text, stem) && (numbered ? parse_count(given, text + stem) : !text[stem]))
            return parse_text(given, text);
        if (!word[length]) return false;
        word += length + 1;
    }
}

/* Also takes a JSON array, as `gesso tokenize` prints it. */
static bool parse_ids(given_flag *given, const char *text) {
    text += strspn(text, "[ ");
    do {
        uintmax_t number = 0;
        if (!read_digits(&text, INT32_MAX, &number)) return false;
        if (!append_item(given, &(int32_t){(int32_t)number}, sizeof(int32_t))) return false;
        text += strspn(text, ",] \r\n");
    } while (*text);
    return true;
}

static bool parse_texts(given_flag *given, const char *text) { return *text && append_item(given, &text, sizeof text); }

/* Reads two numbers with = or : between them, and moves on to the next pair. A JSON object of numbers is such a list.
 */
static bool read_pair(const char **text, double pair[2]) {
    for (size_t i = 0; i < 2; i++) {
        char *end = NULL;
        *text += strspn(*text, "{\" ");
        pair[i] = strtod(*text, &end);
        if (end == *text || !(fabs(pair[i]) <= FLT_MAX)) return false;
        *text = end + strspn(end, "\"} ");
        if (!strspn(*text, i ? "," : "=:") && (!i || **text)) return false;
        *text += **text != '\0';
    }
    return true;
}

static bool parse_biases(given_flag *given, const char *text) {
    do {
        double pair[2];
        if (!read_pair(&text, pair) || pair[0] < 0 || pair[0] > INT32_MAX || pair[0] != floor(pair[0])) return false;
        if (!append_item(given, &(gesso_logit_bias){(int32_t)pair[0], (float)pair[1]}, sizeof(gesso_logit_bias)))
            return false;
    } while (*text);
    return true;
}

/* The file holds a request's `curve`: {"points": [{"x_pct": 1, "y_pct": 0.2}, ...]}. */
static bool read_points_file(given_flag *given, const char *path) {
    json_t *curve = NULL;
    json_read_object(path, &curve, NULL);
    const json_t *points = json_member(curve, "points");
    bool ok = json_array_size(points);
    for (size_t i = 0; ok && i < json_array_size(points); i++) {
        const json_t *x = json_member(json_array_get(points, i), "x_pct");
        const json_t *y = json_member(json_array_get(points, i), "y_pct");
        ok = json_is_number(x) && json_is_number(y) &&
             fmax(fabs(json_number_value(x)), fabs(json_number_value(y))) <= FLT_MAX &&
             append_item(given, &(gesso_curve_point){(float)json_number_value(x), (float)json_number_value(y)},
                         sizeof(gesso_curve_point));
    }
    json_decref(curve);
    return ok;
}

static bool parse_points(given_flag *given, const char *text) {
    if (path_exists(text)) return read_points_file(given, text);
    do {
        double pair[2];
        if (!read_pair(&text, pair)) return false;
        if (!append_item(given, &(gesso_curve_point){(float)pair[0], (float)pair[1]}, sizeof(gesso_curve_point)))
            return false;
    } while (*text);
    return true;
}

static const struct {
    bool (*parse)(given_flag *given, const char *text);
    size_t bytes;         /* of the value in the verb's struct */
    const char *expected; /* NULL: the row's own words */
} types[] = {
    [SETTING_BOOL] = {parse_switch, sizeof(bool), "no value"},
    [SETTING_TEXT] = {parse_text, sizeof(char *), NULL},
    [SETTING_INT] = {parse_count, sizeof(size_t), "a whole number from 0 to 2147483647"},
    [SETTING_LIMIT] = {parse_limit, sizeof(size_t), "a whole number up to 2147483647"},
    [SETTING_BYTES] = {parse_bytes, sizeof(size_t), "a size such as 512M or 24GB"},
    [SETTING_SEED] = {parse_seed, sizeof(uint64_t), "a whole number from 0 to 9223372036854775807"},
    [SETTING_FLOAT] = {parse_real, sizeof(float), "a number, 0 or more"},
    [SETTING_SIGNED] = {parse_signed, sizeof(float), "a number"},
    [SETTING_FRACTION] = {parse_fraction, sizeof(float), "a number from 0 to 1"},
    [SETTING_ENUM] = {parse_choice, sizeof(int), NULL},
    [SETTING_WORD] = {parse_word, sizeof(char *), NULL},
    [SETTING_IDS] = {parse_ids, sizeof(void *) + sizeof(size_t), "token ids such as 2,105,9"},
    [SETTING_TEXTS] = {parse_texts, sizeof(void *) + sizeof(size_t), "some text"},
    [SETTING_BIASES] = {parse_biases, sizeof(void *) + sizeof(size_t), "token ids and numbers, such as 13=-100,7=2"},
    [SETTING_POINTS] = {parse_points, sizeof(void *) + sizeof(size_t),
                        "pairs of percentages, such as 1:0.2,100:60, or a JSON file of points with x_pct and y_pct"},
};

/* The record of the flag with this name, new if this is its first mention; NULL if there is no such flag. */
static given_flag *find_flag(arguments *args, const setting_table *const *tables, const char *name, size_t length) {
    for (; *tables; tables++) {
        for (const setting *row = (*tables)->rows; row < (*tables)->rows + (*tables)->count; row++) {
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

            const setting *row = given->row;
            const char *text = word[length] ? word + length + 1 : NULL;
            const char *expected = types[row->type].expected ? types[row->type].expected : row->value;
            if (!text && row->type != SETTING_BOOL) {
                if (++i == argc) return error_set(err, GESSO_INVALID, "--%s needs %s", row->name, expected);
                text = argv[i];
            }
            if (!types[row->type].parse(given, text))
                return error_set(err, GESSO_INVALID, "--%s takes %s, not \"%.80s\"", row->name, expected, text);
        }
    }
    return GESSO_OK;
}

void arguments_free(arguments *args) {
    for (size_t i = 0; i < args->given_count; i++)
        if (args->given[i].list_capacity) free(args->given[i].value.list.items);
    free(args->given);
    free(args->operands);
    *args = (arguments){0};
}

void flags_apply(const arguments *args, const setting_table *table, void *values) {
    for (const given_flag *given = args->given; given < args->given + args->given_count; given++)
        if (given->table == table)
            memcpy((char *)values + given->row->offset, &given->value, types[given->row->type].bytes);
}

bool flag_was_given(const arguments *args, const char *name) {
    for (size_t i = 0; i < args->given_count; i++)
        if (!strcmp(args->given[i].row->name, name)) return true;
    return false;
}

static json_t *choice_json(const char *words, int index) {
    while (index--) words += strcspn(words, "|") + 1;
    return json_stringn(words, strcspn(words, "|"));
}

/* Of a list, its item number `i`. */
static json_t *value_json(const given_flag *given, size_t i) {
    const void *items = given->value.list.items;
    switch (given->row->type) {
    case SETTING_BOOL: return json_true();
    case SETTING_TEXT:
    case SETTING_WORD: return text_json(given->value.text);
    case SETTING_INT:
    case SETTING_LIMIT:
    case SETTING_BYTES: return json_integer((json_int_t)given->value.count);
    case SETTING_SEED: return json_integer((json_int_t)given->value.seed);
    case SETTING_FLOAT:
    case SETTING_SIGNED:
    case SETTING_FRACTION: return float_json(given->value.real);
    case SETTING_ENUM: return choice_json(given->row->value, given->value.choice);
    case SETTING_IDS: return json_integer(((const int32_t *)items)[i]);
    case SETTING_TEXTS: return text_json(((const char *const *)items)[i]);
    case SETTING_BIASES: {
        const gesso_logit_bias *bias = (const gesso_logit_bias *)items + i;
        return json_pack("[io]", bias->id, float_json(bias->bias));
    }
    case SETTING_POINTS: {
        const gesso_curve_point *point = (const gesso_curve_point *)items + i;
        return json_pack("[oo]", float_json(point->x_pct), float_json(point->y_pct));
    }
    }
    return NULL;
}

bool flags_as_given(const arguments *args, const setting_table *table, json_t *object) {
    for (const given_flag *given = args->given; given < args->given + args->given_count; given++) {
        if (given->table != table) continue;
        json_t *value = given->list_capacity ? json_array() : value_json(given, 0);
        if (json_object_set_new(object, given->row->name, value) != 0) return false;
        for (size_t i = 0; given->list_capacity && i < given->value.list.count; i++)
            if (json_array_append_new(value, value_json(given, i)) != 0) return false;
    }
    return true;
}

void flags_print_help(const setting_table *table, FILE *stream) {
    enum { HELP_COLUMN = 29 };
    fprintf(stream, "\n%s:\n", table->title);
    for (const setting *row = table->rows; row < table->rows + table->count; row++) {
        int column = fprintf(stream, "  --%s%s%s", row->name, row->value ? " " : "", row->value ? row->value : "");
        if (column + 2 > HELP_COLUMN) {
            fputc('\n', stream);
            column = 0;
        }
        fprintf(stream, "%*s%s\n", HELP_COLUMN - column, "", row->help);
    }
}
