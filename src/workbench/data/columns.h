/* What a data file's columns are for, and the names that they go by. The keys of a JSON row are columns too. */
#pragma once

#include "base/json.h"

typedef enum {
    COLUMN_TEXT,
    COLUMN_MESSAGES,
    COLUMN_SYSTEM,
    COLUMN_PROMPT,
    COLUMN_INPUT, /* follows the prompt, as in Alpaca */
    COLUMN_COMPLETION,
    COLUMN_CHOSEN,
    COLUMN_REJECTED,
    COLUMN_TOOLS,
    COLUMN_ROLES,
} column_role;

/* The columns that the user has named. NULL leaves a role to its usual names. */
typedef struct {
    const char *of[COLUMN_ROLES];
} column_names;

/* Such as "prompt": the role's first usual name, which its flag and its option are called after. */
const char *column_role_name(column_role role);
/* Whether some role takes this name. Here and below, case does not matter. */
bool column_is_known(const column_names *given, const char *name);
/* Whether the user named it. */
bool column_is_given(const column_names *given, const char *name);
/* The row's key for a role, or NULL if it has none. Fails if it lacks one that the user named, or has two that fit. */
gesso_status column_find(const column_names *given, const json_t *row, column_role role, const char **key,
                         gesso_error *err);

typedef struct {
    char text[400];
} column_list;

/* An object's keys, quoted and separated by commas. A long list is cut short. */
column_list columns_of(const json_t *object);
