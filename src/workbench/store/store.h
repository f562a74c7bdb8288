/* gesso's one SQLite database. A handle may be shared by threads, and the file by processes: a call waits its
 * turn. Values reach SQL only as bound parameters. */
#pragma once

#include "base/json.h"

typedef struct store store;

/* Opens the file, or gesso.db in the user's data folder if `path` is NULL. A missing store is made, and an older one is
 * migrated. A newer or a damaged one is GESSO_FAULT, and is left as it is. Only its owner may read the file. */
gesso_status store_open(const char *path, store **out, gesso_error *err);
void store_close(store *s); /* accepts NULL */
/* Whether the user's data folder has a store. Code that only reads asks first, so as not to make an empty one. */
bool store_exists(void);

/* Locks a name, such as a chat's id, against all other users of this store, in any process. GESSO_CONFLICT if one has
 * it. On success *claim is a descriptor, and closing it ends the claim; else it is -1. */
gesso_status store_claim(store *s, const char *name, int *claim, gesso_error *err);

/* ---- Statements ---- */

/* A parameter. What it points to is borrowed for the call. */
typedef struct {
    enum { STORE_NULL, STORE_INTEGER, STORE_REAL, STORE_TEXT, STORE_JSON, STORE_TEST } kind;
    int64_t integer;
    double real;
    const void *data;
    size_t length;
} store_value;

/* A NaN or a NULL pointer binds SQL's NULL. Text that is not UTF-8 is repaired. */
store_value store_integer(int64_t value);
store_value store_real(double value);
store_value store_text(const char *text);
store_value store_text_n(const char *text, size_t length);
store_value store_json(const json_t *value);

/* A condition that is written in C. With one bound, `passes(?, column)` is whether it holds for the column's text. */
typedef struct {
    bool (*holds)(const void *context, const char *text, size_t length);
    const void *context;
} text_test;

store_value store_test(const text_test *test);

/* One statement, and a value for each of its parameters. */
typedef struct {
    const char *sql;
    const store_value *values;
    size_t value_count;
} statement;

/* SQL("DELETE FROM runs WHERE id = ?", store_integer(id)). The text must be a literal, so no user's text gets in. */
#define SQL(text, ...)                                                                                                 \
    ((statement){"" text, (const store_value[]){__VA_ARGS__},                                                          \
                 sizeof((const store_value[]){__VA_ARGS__}) / sizeof(store_value)})
#define SQL_PLAIN(text) ((statement){"" text, NULL, 0})

typedef struct {
    int64_t rows;    /* inserted, updated or deleted */
    int64_t last_id; /* the rowid of the last one inserted */
} store_change;

/* `change` may be NULL. A broken constraint is GESSO_INVALID, and a store that stays locked is GESSO_BUSY. */
gesso_status store_execute(store *s, statement what, store_change *change, gesso_error *err);
/* The rows, as an array of objects by column name, which the caller owns. A column whose name ends in "_json" is
 * parsed. */
gesso_status store_query(store *s, statement what, json_t **rows, gesso_error *err);
/* The first row, or NULL if there is none. */
gesso_status store_query_row(store *s, statement what, json_t **row, gesso_error *err);
gesso_status store_has_row(store *s, statement what, bool *found, gesso_error *err);

/* Runs `work` with the store to itself, and keeps what it wrote only if it succeeds. Transactions do not nest. */
typedef gesso_status store_work(store *s, void *context, gesso_error *err);
gesso_status store_transaction(store *s, store_work *work, void *context, gesso_error *err);
