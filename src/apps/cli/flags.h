/* Flags as tables. A row says where its value goes in some struct, and the help is made from the same row.
 *
 * Parsing checks every value before any work starts, and stores none. A verb then lays the flags that were given over
 * a struct of defaults, which lets those defaults come from a model that is not open yet when the line is parsed. */
#pragma once

#include <stdio.h>

#include "base/json.h"
#include "base/size.h"

typedef enum {
    SETTING_BOOL,     /* bool; takes no value */
    SETTING_TEXT,     /* const char * */
    SETTING_INT,      /* size_t */
    SETTING_LIMIT,    /* size_t; a negative number is 0 too, which stands for no limit */
    SETTING_BYTES,    /* size_t, written as 512M or 1.5GB */
    SETTING_SEED,     /* uint64_t, below 2^63 so that JSON can carry it */
    SETTING_FLOAT,    /* float, 0 or more */
    SETTING_SIGNED,   /* float, of any sign */
    SETTING_FRACTION, /* float, from 0 to 1 */
    SETTING_ENUM,     /* an enum: the index of the word among those of `value`, such as "fast|exact" */
    SETTING_WORD,     /* const char *: one of the words of `value`, in which a final N stands for a number */
    SETTING_IDS,      /* const int32_t *, followed in the struct by a size_t count; repeatable, and takes 1,2,3 */
    SETTING_TEXTS,    /* const char *const *, followed in the struct by a size_t count; repeatable */
    SETTING_BIASES,   /* const gesso_logit_bias *, and a count likewise; repeatable, and takes 13=-100,7=2 */
    SETTING_POINTS, /* const gesso_curve_point *, and a count likewise; repeatable, and takes 1:0.2,100:60 or a file */
} setting_type;

typedef struct {
    const char *name; /* without the dashes */
    setting_type type;
    size_t offset;
    const char *value; /* how the help writes the value; NULL for a switch */
    const char *help;
} setting;

typedef struct {
    const char *title;
    const setting *rows;
    size_t count;
} setting_table;

#define SETTING_TABLE(title, rows)                                                                                     \
    { title, rows, COUNT(rows) }

typedef struct given_flag given_flag;

/* A parsed command line. Its strings are argv's. */
typedef struct {
    const char **operands; /* the arguments that are not flags; NULL follows the last */
    size_t operand_count;
    bool help;
    given_flag *given;
    size_t given_count;
} arguments;

/* `tables` ends with NULL. Call arguments_free whether or not this succeeds. */
gesso_status arguments_parse(int argc, char **argv, const setting_table *const *tables, arguments *out,
                             gesso_error *err);
void arguments_free(arguments *args);

/* Stores the table's flags that were given in `values`, and leaves the other members alone. Lists belong to `args`. */
void flags_apply(const arguments *args, const setting_table *table, void *values);
bool flag_was_given(const arguments *args, const char *name);
/* Sets a member of the object for each of the table's flags that was given. False if memory runs out. */
bool flags_as_given(const arguments *args, const setting_table *table, json_t *object);
void flags_print_help(const setting_table *table, FILE *stream);
