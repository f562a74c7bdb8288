/* The command line's side of the settings tables. A flag's text becomes JSON, which is checked as a request's field is.
 *
 * Parsing checks every value before any work starts, and stores none. A verb then lays the flags that were given over
 * a struct of defaults, which lets those defaults come from a model that is not open yet when the line is parsed. */
#pragma once

#include <stdio.h>

#include "base/settings/table.h"

typedef struct given_flag given_flag;

/* A parsed command line. Its operands are argv's strings. */
typedef struct {
    const char **operands; /* the arguments that are not flags; NULL follows the last */
    size_t operand_count;
    bool help;
    given_flag *given;
    size_t given_count;
    setting_memory lists;
} arguments;

/* `tables` ends with NULL. Call arguments_free whether or not this succeeds. */
gesso_status arguments_parse(int argc, char **argv, const setting_table *const *tables, arguments *out,
                             gesso_error *err);
void arguments_free(arguments *args);

/* Stores the table's flags that were given in `values`, and leaves the other members alone. Strings and lists belong to
 * `args`. */
void flags_apply(const arguments *args, const setting_table *table, void *values);
/* The same, over the table's defaults. */
void flags_read(const arguments *args, const setting_table *table, void *values);
bool flag_was_given(const arguments *args, const char *name);
typedef enum { BY_FLAG_NAME, BY_FIELD_NAME } flag_keys;
/* Sets a member of the object for each of the table's flags that was given. False if memory runs out. */
bool flags_to_json(const arguments *args, const setting_table *table, flag_keys keys, json_t *object);
void flags_print_help(const setting_table *table, FILE *stream);
