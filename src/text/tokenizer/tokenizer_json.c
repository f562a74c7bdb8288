#include "text/tokenizer/tokenizer_json.h"

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_parse.h>

#include "base/file.h"
#include "base/size.h"

enum { DEEPEST = 32 }; /* yajl has no limit of its own, and the tree is read and freed by recursion */

typedef struct {
    enum { IN_TREE, IN_VOCABULARY, IN_SCORES, IN_SCORE_PAIR, IN_MERGES, IN_MERGE_PAIR } place;
    json_t *root, *open[DEEPEST];
    size_t depth;
    buffer key;
    vocabulary *words;
    merge_list *merges;
    uint32_t pair[2];  /* the lengths of the merge being read */
    size_t pair_count; /* of the values read in the current pair, of either kind */
    gesso_error problem;
    void *blocks[16]; /* all that yajl holds */
    jmp_buf escape;
} reader;

/* yajl's callbacks return 0 to stop. */
static int stop(reader *r, const char *why) {
    error_record(&r->problem, GESSO_INVALID, "%s", why);
    return 0;
}

static int stop_unless(reader *r, bool allocated) {
    if (!allocated) error_record(&r->problem, GESSO_NO_MEMORY, "out of memory");
    return allocated;
}

static int stop_at_misfit(reader *r) {
    if (r->place == IN_SCORES || r->place == IN_SCORE_PAIR)
        return stop(r, "a vocab that is a list must hold under 4194304 pairs of a token and its score");
    return stop(r, r->place == IN_VOCABULARY ? "a token's id must be a whole number below 4194304"
                                             : "a merge must be a pair of tokens");
}

static int add_to_tree(reader *r, json_t *value) {
    if (r->place != IN_TREE) {
        json_decref(value);
        return stop_at_misfit(r);
    }
    if (!r->depth) return stop_unless(r, (r->root = value) != NULL);
    json_t *parent = r->open[r->depth - 1];
    return stop_unless(r, !(json_is_array(parent) ? json_array_append_new(parent, value)
                                                  : json_object_set_new_nocheck(parent, buffer_text(&r->key), value)));
}

static int add_merge(reader *r, uint32_t left, uint32_t right) {
    merge_list *merges = r->merges;
    if (!stop_unless(r, !merges->text.failed && ARRAY_RESERVE(merges->lengths, merges->capacity, merges->count + 1)))
        return 0;
    merges->lengths[merges->count++] = (struct merge_lengths){left, right};
    return 1;
}

static int on_null(void *context) { return add_to_tree(context, json_null()); }

static int on_boolean(void *context, int value) { return add_to_tree(context, json_boolean(value)); }

/* The tokenizers library reads a number as its digits divided by a power of ten, which rounds twice. The last bit
 * decides between cuts that tie, so this does the same. */
static double read_score(const char *text, size_t length) {
    uint64_t digits = 0;
    int exponent = 0;
    size_t at = text[0] == '-';
    for (bool fraction = false; at < length && (text[at] | 0x20) != 'e'; at++) {
        const bool fits = digits < UINT64_MAX / 10;
        if (text[at] == '.') {
            fraction = true;
            continue;
        }
        if (fits) digits = digits * 10 + (uint64_t)(text[at] - '0');
        exponent += !fits - fraction;
    }
    char written[8] = "";
    if (at < length) memcpy(written, text + at + 1, size_min(length - at - 1, sizeof written - 1));
    const double power = exponent + (double)strtol(written, NULL, 10);
    const double size = power < 0 ? (double)digits / pow(10, -power) : (double)digits * pow(10, power);
    return text[0] == '-' ? -size : size;
}

static int add_score(reader *r, double score) {
    vocabulary *v = r->words;
    if (r->pair_count++ != 1) return stop_at_misfit(r);
    if (!stop_unless(r, ARRAY_RESERVE(v->scores, v->score_capacity, v->spellings.count))) return 0;
    v->scores[v->spellings.count - 1] = score;
    return 1;
}

/* Beside scores, the only numbers that matter are ids and counts. Any other is kept as -1, which no reader accepts. */
static int on_number(void *context, const char *digits, size_t length) {
    reader *r = context;
    if (r->place == IN_SCORE_PAIR) return add_score(r, read_score(digits, length));
    int32_t number = 0;
    for (size_t i = 0; i < length && number >= 0; i++) {
        number = number * 10 + (digits[i] - '0');
        if (digits[i] < '0' || digits[i] > '9' || number >= MOST_TOKENS) number = -1;
    }
    if (r->place != IN_VOCABULARY || number < 0) return add_to_tree(r, json_integer(number));
    return stop_unless(r, string_table_set(&r->words->spellings, number, r->key.data, r->key.length));
}

static int on_string(void *context, const unsigned char *bytes, size_t length) {
    reader *r = context;
    const char *text = (const char *)bytes;
    string_table *spellings = &r->words->spellings;
    if (r->place == IN_SCORE_PAIR && !r->pair_count++ && spellings->count < MOST_TOKENS)
        return stop_unless(r, string_table_set(spellings, (int32_t)spellings->count, text, length));
    if (r->place == IN_MERGE_PAIR && r->pair_count < 2) {
        buffer_append(&r->merges->text, text, length);
        r->pair[r->pair_count++] = (uint32_t)length;
        return 1;
    }
    /* Older files write a merge as one string, with a space in the middle. */
    const char *space = r->place == IN_MERGES ? memchr(text, ' ', length) : NULL;
    if (space) {
        const size_t left = (size_t)(space - text), right = length - left - 1;
        buffer_append(&r->merges->text, text, left);
        buffer_append(&r->merges->text, space + 1, right);
        return add_merge(r, (uint32_t)left, (uint32_t)right);
    }
    if (!utf8_is_valid(text, length)) return stop(r, "a string is not valid UTF-8");
    return add_to_tree(r, json_stringn_nocheck(text, length));
}

static int on_key(void *context, const unsigned char *bytes, size_t length) {
    reader *r = context;
    buffer_truncate(&r->key, 0);
    buffer_append(&r->key, bytes, length);
    return stop_unless(r, !r->key.failed);
}

static int open_container(reader *r, json_t *container, const char *streamed_key, int streamed_place) {
    const bool in_model = r->depth == 2 && r->open[1] == json_object_get(r->root, "model");
    if (!add_to_tree(r, container)) return 0;
    if (r->depth == DEEPEST) return stop(r, "values are nested too deeply");
    r->open[r->depth++] = container;
    if (!in_model || strcmp(buffer_text(&r->key), streamed_key) != 0) return 1;
    r->place = streamed_place;
    return r->place == IN_MERGES || !r->words->spellings.count ? 1 : stop(r, "the model has two vocabs");
}

static int on_object(void *context) { return open_container(context, json_object(), "vocab", IN_VOCABULARY); }

static int on_array(void *context) {
    reader *r = context;
    if (r->place != IN_MERGES && r->place != IN_SCORES)
        return strcmp(buffer_text(&r->key), "vocab") == 0 ? open_container(r, json_array(), "vocab", IN_SCORES)
                                                          : open_container(r, json_array(), "merges", IN_MERGES);
    r->place = r->place == IN_MERGES ? IN_MERGE_PAIR : IN_SCORE_PAIR;
    r->pair_count = 0;
    return 1;
}

static int on_end(void *context) {
    reader *r = context;
    if (r->place == IN_MERGE_PAIR) {
        r->place = IN_MERGES;
        return r->pair_count == 2 ? add_merge(r, r->pair[0], r->pair[1]) : stop_at_misfit(r);
    }
    if (r->place == IN_SCORE_PAIR) {
        r->place = IN_SCORES;
        return r->pair_count == 2 ? 1 : stop_at_misfit(r);
    }
    r->place = IN_TREE;
    r->depth--;
    return 1;
}

/* yajl never checks an allocation, so one that fails must not return to it. */
static void *resize_block(void *context, void *block, size_t bytes) {
    reader *r = context;
    size_t slot = 0;
    while (slot < COUNT(r->blocks) && r->blocks[slot] != block) slot++;
    void *resized = slot < COUNT(r->blocks) ? realloc(block, bytes) : NULL;
    if (!resized) longjmp(r->escape, 1);
    return r->blocks[slot] = resized;
}

static void *new_block(void *context, size_t bytes) { return resize_block(context, NULL, bytes); }

/* They are freed together, at the end. */
static void keep_block(void *context, void *block) { (void)context, (void)block; }

static gesso_status parse(reader *r, const char *path, const unsigned char *text, size_t length, gesso_error *err) {
    static const yajl_callbacks callbacks = {
        .yajl_null = on_null,
        .yajl_boolean = on_boolean,
        .yajl_number = on_number,
        .yajl_string = on_string,
        .yajl_start_map = on_object,
        .yajl_map_key = on_key,
        .yajl_end_map = on_end,
        .yajl_start_array = on_array,
        .yajl_end_array = on_end,
    };
    if (length > UINT32_MAX) return error_set(err, GESSO_UNSUPPORTED, "%s is over 4 GB", path);
    if (setjmp(r->escape)) return error_no_memory(err);
    yajl_handle parser = yajl_alloc(&callbacks, &(yajl_alloc_funcs){new_block, resize_block, keep_block, r}, r);
    /* yajl's check is slow and lets surrogates through. The tree's strings are checked above; an ill-formed spelling
     * is harmless, since no text matches it and the detokenizer repairs it. */
    yajl_config(parser, yajl_dont_validate_strings, 1);
    yajl_status outcome = yajl_parse(parser, text, length);
    const size_t reached = outcome == yajl_status_ok ? length : yajl_get_bytes_consumed(parser);
    if (outcome == yajl_status_ok) outcome = yajl_complete_parse(parser);
    if (outcome == yajl_status_error) {
        unsigned char *reason = yajl_get_error(parser, 0, text, length);
        const char *words = reason ? (const char *)reason : "";
        error_record(&r->problem, GESSO_INVALID, "not valid JSON: %.*s", (int)strcspn(words, "\n"), words);
    }
    if (outcome == yajl_status_ok) return GESSO_OK;

    size_t line = 1;
    for (size_t i = 0; i < reached && i < length; i++) line += text[i] == '\n';
    return error_set(err, r->problem.kind, "%s:%zu: %s", path, line, r->problem.message);
}

gesso_status tokenizer_json_read(const char *path, json_t **tree, vocabulary *words, merge_list *merges,
                                 gesso_error *err) {
    reader r = {.words = words, .merges = merges};
    buffer converted = {0};
    mapping file;
    gesso_status status = file_map(path, &file, err);
    if (status == GESSO_OK && file.bytes && file.data[0] < 0x80) {
        status = parse(&r, path, file.data, file.bytes, err);
        if (status == GESSO_OK) status = mapping_check(&file, path, err);
    } else if (status == GESSO_OK) { /* an editor has left a byte-order mark */
        status = file_read_text(path, &converted, err);
        if (status == GESSO_OK) status = parse(&r, path, (const unsigned char *)converted.data, converted.length, err);
    }
    for (size_t i = 0; i < COUNT(r.blocks); i++) free(r.blocks[i]);
    file_unmap(&file);
    buffer_free(&converted);
    buffer_free(&r.key);
    *tree = r.root;
    return status;
}

void merge_list_free(merge_list *merges) {
    buffer_free(&merges->text);
    free(merges->lengths);
    *merges = (merge_list){0};
}

/* ---- Reading the tree ---- */

bool member_is(const json_t *object, const char *key, const char *text) {
    const char *value = json_text_or_null(object, key);
    return value && !strcmp(value, text);
}

bool member_flag(const json_t *object, const char *key, bool absent) {
    const json_t *value = json_member(object, key);
    return value ? json_is_true(value) : absent;
}

gesso_status member_text(const json_t *object, const char *key, const char **text, size_t *length, gesso_error *err) {
    const json_t *value = json_member(object, key);
    *text = json_string_value(value);
    *length = json_string_length(value);
    return *text ? GESSO_OK : error_set(err, GESSO_INVALID, "\"%s\" must be a string", key);
}

bool read_token_id(const json_t *value, int32_t *id) {
    *id = json_is_integer(value) ? (int32_t)json_integer_value(value) : NO_TOKEN;
    return *id >= 0;
}

static gesso_status read_step(const json_t *step, const stage_format *format, void *stage, gesso_error *err) {
    if (member_is(step, "type", "Sequence")) {
        const json_t *steps = json_member(step, format->sequence_key);
        if (!json_is_array(steps))
            return error_set(err, GESSO_INVALID, "a %s Sequence needs \"%s\"", format->name, format->sequence_key);
        for (size_t i = 0; i < json_array_size(steps); i++)
            TRY(read_step(json_array_get(steps, i), format, stage, err));
        return GESSO_OK;
    }
    const char *type = json_text_or_null(step, "type");
    if (!type) return error_set(err, GESSO_INVALID, "a %s has no type", format->name);
    for (const step_reader *known = format->readers; known < format->readers + format->reader_count; known++) {
        if (strcmp(known->type, type) != 0) continue;
        const gesso_status status = known->read ? known->read(stage, step, err) : GESSO_OK;
        if (status != GESSO_OK) error_prefix(err, "%s %s", format->name, type);
        return status;
    }
    return error_set(err, GESSO_UNSUPPORTED, "the %s %.80s is not supported", format->name, type);
}

gesso_status read_stage(const json_t *tree, const stage_format *format, void *stage, gesso_error *err) {
    const json_t *step = json_member(tree, format->name);
    return step ? read_step(step, format, stage, err) : GESSO_OK;
}
