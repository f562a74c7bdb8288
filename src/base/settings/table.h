/* Settings as tables. A row gives a setting's names, type, range, default, help and place in its struct. Flags, JSON
 * fields, validation, the help, shell completion and the page's forms all read the same rows. */
#pragma once

#include <float.h>

#include "base/json.h"
#include "base/size.h"

typedef enum {
    SETTING_BOOL,  /* bool; its flag takes no value */
    SETTING_INT,   /* size_t */
    SETTING_LIMIT, /* size_t, where 0 means no limit and may be written as -1 */
    SETTING_BYTES, /* size_t; its flag takes 512M or 1.5GB */
    SETTING_SEED,  /* uint64_t, below 2^63 so that JSON can carry it */
    SETTING_FLOAT, /* float */
    SETTING_ENUM,  /* an enum: the index of a word in `value`, such as "fast|exact" */
    SETTING_WORD,  /* const char *: one of the words in `value`, where a final N stands for a number */
    SETTING_TEXT,  /* const char * */
    /* The flags of the rest may be repeated. */
    SETTING_NAMES, /* const json_t *: an array of strings; the flag takes a,b */
    /* These are lists: a pointer, which a size_t count follows in the struct. */
    SETTING_TEXTS,  /* of const char * */
    SETTING_IDS,    /* of int32_t; the flag takes 1,2,3 */
    SETTING_BIASES, /* of gesso_logit_bias; the flag takes 13=-100,7=2 */
    SETTING_POINTS, /* of gesso_curve_point; the flag takes 1:0.2,100:60, or a JSON file */
} setting_type;

#define POOLING_NAMES "cls|mean|max|last"

/* Two values of `least`. */
#define ABOVE_ZERO FLT_TRUE_MIN
#define ANY_SIGN (-FLT_MAX)

typedef struct {
    const char *name; /* of the flag, without its two dashes */
    setting_type type;
    size_t offset;
    const char *value; /* how the help writes the value; NULL for a bool */
    const char *help;

    /* A row names only those of the rest that it needs. */
    const char *field;   /* the name in JSON and in the library's errors; "a.b" is the member b of the object a */
    double initial;      /* the default of a number or an enum; INFINITY is SIZE_MAX */
    double least, most;  /* the range of a number, or the most items of a list; a `most` of 0 is the type's limit */
    const char *label;   /* in the page's form, which leaves out the rows that have none */
    bool autoregressive; /* the form hides it for a diffusion model */
    bool custom_field;   /* the server does not read `field`: each protocol has its own spelling, or none */
    bool resumable;      /* a resumed training run may change it */
} setting;

typedef struct {
    const char *title;
    const setting *rows;
    size_t count;
} setting_table;

#define SETTING_TABLE(title, rows)                                                                                     \
    { title, rows, COUNT(rows) }
#define FOR_EACH_SETTING(row, table)                                                                                   \
    for (const setting *(row) = (table)->rows; (row) < (table)->rows + (table)->count; (row)++)
/* Stands in a row's place for the offset, and calls the field what the member is called. */
#define SETTING_FIELD(type, member) .field = #member, .offset = offsetof(type, member)

/* The tables of the public structs. */
extern const setting_table sampling_settings, diffusion_settings; /* over gesso_request_options */
extern const setting_table model_settings;                        /* over gesso_model_options */
extern const setting_table loading_settings;                      /* those of them that apply without an engine */

/* Stores the defaults that are not 0. */
void settings_defaults(const setting_table *table, void *values);
/* Checks the ranges in a struct that a program filled in, and that its token ids are within the vocabulary. Where the
 * default is 0, a 0 means "not set" and passes. */
gesso_status settings_check(const setting_table *table, const void *values, size_t vocabulary, gesso_error *err);
/* Appends the labelled rows to a JSON array, as the page's forms take them. *form is NULL if memory runs out. */
void settings_form(const setting_table *table, json_t **form);

/* Owns the lists that a struct of settings points to. Starts as {0}. */
typedef struct {
    void **blocks;
    size_t count, capacity;
} setting_memory;

/* Takes over a block from malloc, and returns it. NULL if the block is, or if memory runs out. */
void *setting_memory_keep(setting_memory *memory, void *block);
void setting_memory_free(setting_memory *memory);

/* Checks a value against its row, and stores it at `member`. Strings are borrowed from the JSON. Only a list needs
 * `memory`. A failure leaves the member as it was. */
gesso_status setting_store(const setting *row, const json_t *value, void *member, setting_memory *memory,
                           gesso_error *err);
/* The same from the row's field in a JSON object to its member in `values`. An absent field changes nothing. */
gesso_status setting_read(const setting *row, const json_t *object, void *values, setting_memory *memory,
                          gesso_error *err);
/* The size of the row's member, with the count if it is a list. */
size_t setting_bytes(const setting *row);

typedef struct {
    char text[256];
} setting_text;

/* What the row accepts, such as "a number from 0 to 1". */
setting_text setting_expected(const setting *row);
/* The row's help, and its default. */
setting_text setting_help(const setting *row);
/* The index of `text` among words such as "low|high", or -1. */
int choice_index(const char *words, const char *text);
