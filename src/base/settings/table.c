#include "base/settings/table.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const void *items;
    size_t count;
} list;

/* ---- Types ---- */

static bool read_text(const json_t *value, const char **out) {
    return (*out = json_string_value(value)) && strlen(*out) == json_string_length(value);
}

static bool read_name(const json_t *value, void *out) { return read_text(value, out) && json_string_length(value); }

static bool read_id(const json_t *value, void *out) {
    *(int32_t *)out = (int32_t)json_integer_value(value);
    return json_is_integer(value) && (uint64_t)json_integer_value(value) <= INT32_MAX;
}

static bool read_float(const json_t *value, float *out) {
    if (!json_is_number(value) || fabs(json_number_value(value)) > FLT_MAX) return false;
    *out = (float)json_number_value(value);
    return true;
}

/* A pair of an id and a bias. As in llama.cpp, a bias of false bans the token. */
static bool read_bias(const json_t *pair, void *out) {
    gesso_logit_bias *entry = out;
    const json_t *bias = json_array_get(pair, 1);
    entry->bias = -100;
    return json_array_size(pair) == 2 && read_id(json_array_get(pair, 0), &entry->id) &&
           (json_is_false(bias) || read_float(bias, &entry->bias));
}

/* A request names the two coordinates, and a flag gives them as a pair. */
static bool read_point(const json_t *value, void *out) {
    gesso_curve_point *point = out;
    const bool pair = json_array_size(value) == 2;
    return read_float(pair ? json_array_get(value, 0) : json_member(value, "x_pct"), &point->x_pct) &&
           read_float(pair ? json_array_get(value, 1) : json_member(value, "y_pct"), &point->y_pct);
}

static const struct {
    size_t bytes;         /* of the member, or of one item of a list */
    const char *expected; /* NULL: it depends on the row */
    bool (*read_item)(const json_t *value, void *out);
} types[] = {
    [SETTING_BOOL] = {.bytes = sizeof(bool), "true or false"},
    [SETTING_INT] = {.bytes = sizeof(size_t)},
    [SETTING_LIMIT] = {.bytes = sizeof(size_t)},
    [SETTING_BYTES] = {.bytes = sizeof(size_t), "a size such as 512M or 24GB"},
    [SETTING_SEED] = {.bytes = sizeof(uint64_t), "a whole number from 0 to 9223372036854775807"},
    [SETTING_FLOAT] = {.bytes = sizeof(float)},
    [SETTING_ENUM] = {.bytes = sizeof(int)},
    [SETTING_WORD] = {.bytes = sizeof(char *)},
    [SETTING_TEXT] = {.bytes = sizeof(char *), "a string with no NUL"},
    [SETTING_NAMES] = {.bytes = sizeof(json_t *), "a list of names"},
    [SETTING_TEXTS] = {sizeof(char *), "some text", read_name},
    [SETTING_IDS] = {sizeof(int32_t), "a list of token ids", read_id},
    [SETTING_BIASES] = {sizeof(gesso_logit_bias), "pairs of a token id and a bias", read_bias},
    [SETTING_POINTS] = {sizeof(gesso_curve_point), "pairs of an x_pct and a y_pct", read_point},
};

static bool is_whole(const setting *row) { return row->type == SETTING_INT || row->type == SETTING_LIMIT; }
static bool has_words(const setting *row) { return row->type == SETTING_ENUM || row->type == SETTING_WORD; }
static bool is_list(const setting *row) { return types[row->type].read_item; }
size_t setting_bytes(const setting *row) { return is_list(row) ? sizeof(list) : types[row->type].bytes; }

int choice_index(const char *words, const char *text) {
    for (int index = 0; *words; index++) {
        const size_t length = strcspn(words, "|"), stem = length - (words[length - 1] == 'N');
        if (memchr(words, ',', length) && strchr(text, ',')) return index; /* its reader checks a list */
        if (strncmp(words, text, stem) == 0) {
            const size_t digits = strspn(text + stem, "0123456789");
            if (!text[stem + digits] && (digits > 0) == (stem < length)) return index;
        }
        words += length + (words[length] == '|');
    }
    return -1;
}

/* The word at `index` and those after it, or NULL if there are fewer. */
static const char *words_from(const char *words, unsigned index) {
    for (; index && (words = strchr(words, '|')); index--) words++;
    return words;
}

/* The bounds are rounded as a float is, so that 0.01f is within a range that starts at 0.01. NaN is in no range. */
static bool in_range(const setting *row, double number) {
    return number >= (float)row->least && number <= (row->most ? (float)row->most : FLT_MAX);
}

/* ---- Describing ---- */

#define PRINT(out, ...) snprintf((out).text, sizeof(out).text, __VA_ARGS__)

setting_text setting_expected(const setting *row) {
    setting_text out;
    const char *fixed = has_words(row) ? row->value : types[row->type].expected;
    if (fixed)
        PRINT(out, row->most ? "%s, %.0f at most" : "%s", fixed, row->most);
    else if (is_whole(row))
        PRINT(out, "a whole number from %.0f to %.0f", row->least, row->most ? row->most : INT32_MAX);
    else if (row->least == ANY_SIGN)
        PRINT(out, "a finite number");
    else if (row->least == ABOVE_ZERO)
        PRINT(out, row->most ? "a number above 0, up to %g" : "a number above 0", row->most);
    else
        PRINT(out, isnormal(row->most) ? "a number from %g to %g" : "a number, %g or more", row->least, row->most);
    return out;
}

setting_text setting_help(const setting *row) {
    setting_text out;
    const char *word = row->type == SETTING_ENUM ? words_from(row->value, (unsigned)row->initial) : NULL;
    if (!isnormal(row->initial))
        PRINT(out, "%s", row->help);
    else if (word)
        PRINT(out, "%s; default: %.*s", row->help, (int)strcspn(word, "|"), word);
    else
        PRINT(out, "%s; default: %g", row->help, row->initial);
    return out;
}

/* The one kind of decoding that a row applies to, or NULL. */
static const char *decoding_of(const setting_table *table, const setting *row) {
    if (row->autoregressive) return "causal";
    return table == &diffusion_settings && strcmp(row->name, "decoding") != 0 ? "diffusion" : NULL;
}

void settings_form(const setting_table *table, json_t **form) {
    FOR_EACH_SETTING (row, table) {
        if (!row->label) continue;
        json_t *entry =
            json_pack("{ss ss ss ss* sb sf so* ss*}", "name", row->field, "label", row->label, "help", row->help,
                      "choices", has_words(row) ? row->value : NULL, "whole", row->type != SETTING_FLOAT, "min",
                      row->least, "max", row->most ? json_real(row->most) : NULL, "decoding", decoding_of(table, row));
        if (json_array_append_new(*form, entry) == 0) continue;
        json_decref(*form);
        *form = NULL;
    }
}

/* ---- Structs ---- */

/* A whole number is clamped: -1 to 0, and the likes of a max_tokens of 1e12 to what the engine can count. */
static void store_number(const setting *row, double number, void *member) {
    if (is_whole(row)) *(size_t *)member = isinf(number) ? SIZE_MAX : (size_t)fmin(fmax(number, 0), INT32_MAX);
    if (row->type == SETTING_SEED) *(uint64_t *)member = (uint64_t)number;
    if (row->type == SETTING_FLOAT) *(float *)member = (float)number;
    if (row->type == SETTING_ENUM) *(int *)member = (int)number;
}

void settings_defaults(const setting_table *table, void *values) {
    FOR_EACH_SETTING (row, table)
        if (row->initial) store_number(row, row->initial, (char *)values + row->offset);
}

/* A verb's own flags have no field. */
static const char *name_of(const setting *row) { return row->field ? row->field : row->name; }

static gesso_status refuse(const setting *row, gesso_error *err) {
    return error_set(err, GESSO_INVALID, "%s must be %s", name_of(row), setting_expected(row).text);
}

static gesso_status refuse_number(const setting *row, double number, gesso_error *err) {
    return error_set(err, GESSO_INVALID, "%s must be %s, not %g", name_of(row), setting_expected(row).text, number);
}

static gesso_status refuse_text(const setting *row, const char *text, gesso_error *err) {
    return error_set(err, GESSO_INVALID, "%s must be %s, not \"%.80s\"", name_of(row), setting_expected(row).text,
                     text);
}

static gesso_status check_list(const setting *row, const void *member, size_t vocabulary, gesso_error *err) {
    list given;
    memcpy(&given, member, sizeof given);
    if (given.count && !given.items)
        return error_set(err, GESSO_INVALID, "%s is NULL, but its count is not 0", row->field);
    if (!in_range(row, (double)given.count)) return refuse(row, err);
    for (size_t i = 0; i < given.count && (row->type == SETTING_IDS || row->type == SETTING_BIASES); i++) {
        const int32_t id = row->type == SETTING_IDS ? ((const int32_t *)given.items)[i]
                                                    : ((const gesso_logit_bias *)given.items)[i].id;
        if ((size_t)id >= vocabulary)
            return error_set(err, GESSO_INVALID, "%s has the id %d, which is outside the vocabulary of %zu", row->field,
                             id, vocabulary);
    }
    return GESSO_OK;
}

static gesso_status check_scalar(const setting *row, const void *member, gesso_error *err) {
    if (is_whole(row) || row->type == SETTING_FLOAT) {
        const double number = is_whole(row) ? (double)*(const size_t *)member : *(const float *)member;
        if (!in_range(row, number) && (number != 0 || row->initial)) return refuse_number(row, number, err);
    } else if (row->type == SETTING_ENUM) {
        if (!words_from(row->value, *(const unsigned *)member)) return refuse_number(row, *(const int *)member, err);
    } else if (row->type == SETTING_WORD) {
        const char *text = *(const char *const *)member;
        if (text && choice_index(row->value, text) < 0) return refuse_text(row, text, err);
    }
    return GESSO_OK;
}

gesso_status settings_check(const setting_table *table, const void *values, size_t vocabulary, gesso_error *err) {
    FOR_EACH_SETTING (row, table) {
        const void *member = (const char *)values + row->offset;
        TRY(is_list(row) ? check_list(row, member, vocabulary, err) : check_scalar(row, member, err));
    }
    return GESSO_OK;
}

/* ---- JSON ---- */

void *setting_memory_keep(setting_memory *memory, void *block) {
    if (ARRAY_RESERVE(memory->blocks, memory->capacity, memory->count + 1))
        return memory->blocks[memory->count++] = block;
    free(block);
    return NULL;
}

void setting_memory_free(setting_memory *memory) {
    while (memory->count) free(memory->blocks[--memory->count]);
    free((void *)memory->blocks);
}

/* OpenAI writes biases as an object whose keys are the ids. */
static bool read_bias_object(const json_t *object, gesso_logit_bias *entry) {
    const char *key;
    const json_t *bias;
    json_object_foreach ((json_t *)object, key, bias) {
        const long long id = strtoll(key, NULL, 10);
        if (choice_index("N", key) < 0 || id > INT32_MAX || !read_float(bias, &entry->bias)) return false;
        entry++->id = (int32_t)id;
    }
    return true;
}

static gesso_status store_list(const setting *row, const json_t *value, void *member, setting_memory *memory,
                               gesso_error *err) {
    const bool by_id = row->type == SETTING_BIASES && json_is_object(value);
    const size_t count = by_id ? json_object_size(value) : json_array_size(value), bytes = types[row->type].bytes;
    if (!(by_id || json_is_array(value)) || !in_range(row, (double)count)) return refuse(row, err);
    /* An empty list is not NULL, since NULL asks for the default. */
    void *items = setting_memory_keep(memory, calloc(count + 1, bytes));
    if (!items) return error_no_memory(err);
    if (by_id && !read_bias_object(value, items)) return refuse(row, err);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!types[row->type].read_item(json_array_get(value, i), (char *)items + i * bytes)) return refuse(row, err);
    memcpy(member, &(list){items, count}, sizeof(list));
    return GESSO_OK;
}

static bool is_valid(const setting *row, const json_t *value) {
    const double number = json_number_value(value);
    const char *text = NULL;
    float real = 0;
    switch (row->type) {
    case SETTING_BOOL: return json_is_boolean(value);
    case SETTING_BYTES:
    case SETTING_SEED: return json_is_integer(value) && number >= 0;
    case SETTING_FLOAT: return read_float(value, &real) && in_range(row, real);
    case SETTING_ENUM:
    case SETTING_WORD:
    case SETTING_TEXT: return read_text(value, &text) && (!has_words(row) || choice_index(row->value, text) >= 0);
    case SETTING_NAMES:
        for (size_t i = 0; i < json_array_size(value); i++)
            if (!read_name(json_array_get(value, i), (void *)&text)) return false;
        return json_array_size(value);
    default:
        if (row->type == SETTING_LIMIT && number == -1) return true;
        return json_is_number(value) && number == floor(number) && in_range(row, number);
    }
}

static void store_scalar(const setting *row, const json_t *value, void *member) {
    switch (row->type) {
    case SETTING_BOOL: *(bool *)member = json_is_true(value); break;
    case SETTING_BYTES:
    case SETTING_SEED: *(uint64_t *)member = (uint64_t)json_integer_value(value); break;
    case SETTING_ENUM: *(int *)member = choice_index(row->value, json_string_value(value)); break;
    case SETTING_WORD:
    case SETTING_TEXT: *(const char **)member = json_string_value(value); break;
    case SETTING_NAMES: *(const json_t **)member = value; break;
    default: store_number(row, json_number_value(value), member);
    }
}

gesso_status setting_store(const setting *row, const json_t *value, void *member, setting_memory *memory,
                           gesso_error *err) {
    if (is_list(row)) return store_list(row, value, member, memory, err);
    if (!is_valid(row, value)) {
        if (json_is_number(value)) return refuse_number(row, json_number_value(value), err);
        /* Only a choice among words is quoted back. Other text may be a prompt or a secret. */
        return json_is_string(value) && has_words(row) ? refuse_text(row, json_string_value(value), err)
                                                       : refuse(row, err);
    }
    store_scalar(row, value, member);
    return GESSO_OK;
}

gesso_status setting_read(const setting *row, const json_t *object, void *values, setting_memory *memory,
                          gesso_error *err) {
    const char *dot = strchr(row->field, '.');
    setting_text outer;
    if (dot) PRINT(outer, "%.*s", (int)(dot - row->field), row->field);
    const json_t *value = dot ? json_member(json_member(object, outer.text), dot + 1) : json_member(object, row->field);
    return value ? setting_store(row, value, (char *)values + row->offset, memory, err) : GESSO_OK;
}
