/* The store keeps SQLite's rollback journal. A write-ahead log would let reads overlap a write, but it does not work
 * on a network home folder, and would make the store three files that must be copied together. */
#include "workbench/store/store.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <nettle/sha2.h>
#include <pthread.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/account.h"
#include "base/home.h"
#include "base/utf8.h"
#include "workbench/store/migrations.h"
#include "workbench/store/sqlite_memory.h"

enum {
    APPLICATION_ID = 0x6773736F, /* "gsso" */
    LOCK_WAIT_MS = 30000,
    /* Each request has a handle, and a turn that awaits approval keeps its own. With SQLite's 2 MB, a few turns would
     * fill a small bound on request memory. The system caches the file anyway. */
    PAGE_CACHE_KIB = 128,
    /* A transaction that spills pages shuts readers out until it ends. Only one handle at a time can be writing. */
    SPILL_KIB = 2000,
};

struct store {
    sqlite3 *db;
    pthread_mutex_t lock; /* recursive, since a transaction holds it across its statements */
    char path[PATH_MAX];
};

static void lock_store(store *s) {
    pthread_mutex_lock(&s->lock);
    account_begin_locked();
    sqlite_memory_begin(PAGE_CACHE_KIB << 10);
}

static void unlock_store(store *s) {
    sqlite_memory_end();
    account_end_locked();
    pthread_mutex_unlock(&s->lock);
}

static gesso_status check(const store *s, int code, gesso_error *err) {
    if (code == SQLITE_OK || code == SQLITE_ROW || code == SQLITE_DONE) return GESSO_OK;
    if (code == SQLITE_NOMEM) return error_no_memory(err);
    if (code == SQLITE_BUSY)
        return error_set(err, GESSO_BUSY, "%s is locked by another program; close it and try again", s->path);
    if (code == SQLITE_NOTADB || code == SQLITE_CORRUPT)
        return error_set(err, GESSO_FAULT, "%s is damaged, or is no store; move it away to start a new one", s->path);
    const gesso_status kind = code == SQLITE_CONSTRAINT || code == SQLITE_TOOBIG ? GESSO_INVALID : GESSO_FAULT;
    return error_set(err, kind, "%s: %s", s->path, sqlite3_errmsg(s->db));
}

static gesso_status run_script(store *s, const char *sql, gesso_error *err) {
    return check(s, sqlite3_exec(s->db, sql, NULL, NULL, NULL), err);
}

/* ---- Parameters ---- */

store_value store_integer(int64_t value) { return (store_value){.kind = STORE_INTEGER, .integer = value}; }

store_value store_real(double value) {
    return (store_value){.kind = isnan(value) ? STORE_NULL : STORE_REAL, .real = value};
}

store_value store_text(const char *text) { return store_text_n(text, text ? strlen(text) : 0); }

store_value store_text_n(const char *text, size_t length) {
    return (store_value){.kind = text ? STORE_TEXT : STORE_NULL, .data = text, .length = length};
}

store_value store_json(const json_t *value) {
    return (store_value){.kind = value ? STORE_JSON : STORE_NULL, .data = value};
}

store_value store_test(const text_test *test) { return (store_value){.kind = STORE_TEST, .data = test}; }

static const char test_type[] = "text_test";

static void passes(sqlite3_context *call, int count, sqlite3_value **arguments) {
    (void)count;
    const text_test *test = sqlite3_value_pointer(arguments[0], test_type);
    const char *text = sqlite3_value_blob(arguments[1]); /* as text, it would be copied to add a NUL */
    sqlite3_result_int(call,
                       test && text && test->holds(test->context, text, (size_t)sqlite3_value_bytes(arguments[1])));
}

static int bind_value(sqlite3_stmt *prepared, int index, const store_value *value) {
    switch (value->kind) {
    case STORE_INTEGER: return sqlite3_bind_int64(prepared, index, value->integer);
    case STORE_REAL: return sqlite3_bind_double(prepared, index, value->real);
    case STORE_TEXT: {
        buffer text = {0};
        utf8_append_repaired(&text, value->data, value->length);
        if (buffer_reserve(&text, 0))
            return sqlite3_bind_text64(prepared, index, text.data, text.length, free, SQLITE_UTF8);
        buffer_free(&text);
        return SQLITE_NOMEM;
    }
    case STORE_JSON: {
        char *text = json_to_text(value->data, JSON_COMPACT | JSON_ENCODE_ANY);
        return text ? sqlite3_bind_text(prepared, index, text, -1, free) : SQLITE_NOMEM;
    }
    case STORE_TEST: return sqlite3_bind_pointer(prepared, index, (void *)value->data, test_type, NULL);
    default: return sqlite3_bind_null(prepared, index);
    }
}

/* ---- Rows ---- */

static bool is_json_column(const char *name) {
    const char *suffix = strrchr(name, '_');
    return suffix && strcmp(suffix, "_json") == 0;
}

/* Other programs may write to the store too, so text that is not what its column promises is given as a string. */
static json_t *text_column(sqlite3_stmt *prepared, int column, const char *name) {
    const char *text = (const char *)sqlite3_column_text(prepared, column);
    const size_t length = (size_t)sqlite3_column_bytes(prepared, column);
    json_t *value = NULL;
    if (is_json_column(name) && json_parse_if_valid(text, length, &value, NULL) != GESSO_OK) return NULL;
    return value ? value : json_repaired(text, length);
}

static json_t *column_value(sqlite3_stmt *prepared, int column, const char *name) {
    switch (sqlite3_column_type(prepared, column)) {
    case SQLITE_NULL: return json_null();
    case SQLITE_INTEGER: return json_integer(sqlite3_column_int64(prepared, column));
    case SQLITE_FLOAT: {
        const double real = sqlite3_column_double(prepared, column);
        return isfinite(real) ? json_real(real) : json_null();
    }
    default: return text_column(prepared, column, name);
    }
}

static bool append_row(sqlite3_stmt *prepared, json_t *rows) {
    json_t *row = json_object();
    bool ok = json_array_append_new(rows, row) == 0;
    for (int column = 0; ok && column < sqlite3_column_count(prepared); column++) {
        const char *name = sqlite3_column_name(prepared, column);
        ok = name && json_object_set_new(row, name, column_value(prepared, column, name)) == 0;
    }
    return ok;
}

/* ---- Statements ---- */

static gesso_status bind_values(store *s, sqlite3_stmt *prepared, statement what, gesso_error *err) {
    if ((size_t)sqlite3_bind_parameter_count(prepared) != what.value_count)
        return error_set(err, GESSO_INVALID, "%zu values do not fit \"%s\"", what.value_count, what.sql);
    for (size_t i = 0; i < what.value_count; i++) TRY(check(s, bind_value(prepared, (int)i + 1, &what.values[i]), err));
    return GESSO_OK;
}

static gesso_status step_through(store *s, sqlite3_stmt *prepared, json_t *rows, gesso_error *err) {
    int code = SQLITE_OK;
    while ((code = sqlite3_step(prepared)) == SQLITE_ROW)
        if (rows && !append_row(prepared, rows)) return error_no_memory(err);
    return check(s, code, err);
}

static gesso_status run(store *s, statement what, json_t *rows, store_change *change, gesso_error *err) {
    lock_store(s);
    sqlite3_stmt *prepared = NULL;
    gesso_status status = check(s, sqlite3_prepare_v2(s->db, what.sql, -1, &prepared, NULL), err);
    const size_t balance = account_balance();
    if (status == GESSO_OK) status = bind_values(s, prepared, what, err);
    const size_t bound_bytes = account_balance() - balance;
    if (status == GESSO_OK) status = step_through(s, prepared, rows, err);
    sqlite3_finalize(prepared);
    account_credit(bound_bytes); /* SQLite has freed the values */
    if (change) *change = (store_change){sqlite3_changes(s->db), sqlite3_last_insert_rowid(s->db)};
    unlock_store(s);
    return status;
}

gesso_status store_execute(store *s, statement what, store_change *change, gesso_error *err) {
    return run(s, what, NULL, change, err);
}

gesso_status store_query(store *s, statement what, json_t **rows, gesso_error *err) {
    TRY(json_give(json_array(), rows, err));
    return json_keep_if_ok(run(s, what, *rows, NULL, err), rows);
}

gesso_status store_query_row(store *s, statement what, json_t **row, gesso_error *err) {
    json_t *rows = NULL;
    const gesso_status status = store_query(s, what, &rows, err);
    *row = json_incref(json_array_get(rows, 0));
    json_decref(rows);
    return status;
}

gesso_status store_has_row(store *s, statement what, bool *found, gesso_error *err) {
    json_t *row = NULL;
    const gesso_status status = store_query_row(s, what, &row, err);
    *found = row != NULL;
    json_decref(row);
    return status;
}

/* Outside the account, which may have been denied. */
static void roll_back(store *s) {
    account *own = account_enter(NULL);
    run_script(s, "ROLLBACK", NULL);
    account_enter(own);
}

gesso_status store_transaction(store *s, store_work *work, void *context, gesso_error *err) {
    lock_store(s);
    /* IMMEDIATE takes the write lock now. SQLite does not wait for it in a transaction that has already read. */
    gesso_status status = run_script(s, "BEGIN IMMEDIATE", err);
    if (status == GESSO_OK) {
        status = work(s, context, err);
        if (status == GESSO_OK) status = run_script(s, "COMMIT", err);
        if (status != GESSO_OK) roll_back(s);
    }
    unlock_store(s);
    return status;
}

/* ---- Opening ---- */

/* The version of a store that this build can use; 0 for an empty file. */
static gesso_status read_version(store *s, size_t *version, gesso_error *err) {
    json_t *row = NULL;
    TRY(store_query_row(s,
                        SQL_PLAIN("SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) AS objects"
                                  " FROM pragma_user_version, pragma_application_id"),
                        &row, err));
    *version = (size_t)json_number(row, "user_version");
    const bool ours = json_number(row, "application_id") == APPLICATION_ID;
    const bool empty = !*version && !json_number(row, "objects");
    json_decref(row);
    if (!ours && !empty)
        return error_set(err, GESSO_FAULT, "%s is another program's database; move it away, or set GESSO_HOME",
                         s->path);
    if (*version <= store_version) return GESSO_OK;
    return error_set(err, GESSO_FAULT,
                     "%s was written by a newer gesso (schema %zu; this one knows %zu); upgrade, or set GESSO_HOME to "
                     "another folder",
                     s->path, *version, store_version);
}

static gesso_status migrate(store *s, void *context, gesso_error *err) {
    (void)context;
    size_t version = 0;
    TRY(read_version(s, &version, err)); /* again, since another process may have got the lock first */
    for (; version < store_version; version++) TRY(run_script(s, store_migrations[version], err));
    char stamp[96];
    snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %zu", APPLICATION_ID, version);
    return run_script(s, stamp, err);
}

static gesso_status blame_store(gesso_error *err) {
    if (err) err->kind = GESSO_FAULT;
    return GESSO_FAULT;
}

/* SQLite gives a journal its database's permissions. The file is not opened here, since closing any descriptor of it
 * would drop the locks that this process's other connections have. If this fails, so does SQLite, with the reason. */
static void make_private(const char *path) {
    struct stat info;
    if (mknod(path, S_IFREG | S_IRUSR | S_IWUSR, 0) != 0 && stat(path, &info) == 0 && S_ISREG(info.st_mode) &&
        info.st_mode & (S_IRWXG | S_IRWXO))
        chmod(path, info.st_mode & S_IRWXU);
}

static gesso_status connect_to(store *s, const char *path, gesso_error *err) {
    if (!path)
        TRY(home_path(s->path, "gesso.db", err));
    else if (snprintf(s->path, sizeof s->path, "%s", path) >= (int)sizeof s->path)
        return error_set(err, GESSO_INVALID, "the store's path is too long");
    if (home_make_parents(s->path, err) != GESSO_OK) return blame_store(err);
    make_private(s->path);
    sqlite_memory_start();
    TRY(check(s, sqlite3_open_v2(s->path, &s->db, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, NULL), err));
    sqlite3_busy_timeout(s->db, LOCK_WAIT_MS);
    TRY(check(s, sqlite3_create_function(s->db, "passes", 2, SQLITE_UTF8 | SQLITE_DIRECTONLY, NULL, passes, NULL, NULL),
              err));
    make_private(s->path); /* again, for a file system on which only SQLite could make it */
    TRY(run_script(s, "PRAGMA secure_delete = ON", err)); /* what is deleted is overwritten, in a migration too */
    char limits[80];
    snprintf(limits, sizeof limits, "PRAGMA cache_size = -%d; PRAGMA cache_spill = -%d", PAGE_CACHE_KIB, SPILL_KIB);
    TRY(run_script(s, limits, err));
    size_t version = 0;
    TRY(read_version(s, &version, err));
    if (version < store_version) TRY(store_transaction(s, migrate, NULL, err));
    /* Only now, so that a step which rebuilds a table does not cascade. */
    return run_script(s, "PRAGMA foreign_keys = ON", err);
}

gesso_status store_open(const char *path, store **out, gesso_error *err) {
    *out = NULL;
    store *s = account_charge(PAGE_CACHE_KIB << 10) ? calloc(1, sizeof *s) : NULL;
    if (!s) return error_no_memory(err);
    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&s->lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    const gesso_status status = connect_to(s, path, err);
    if (status == GESSO_OK)
        *out = s;
    else
        store_close(s);
    return status;
}

bool store_exists(void) {
    char path[PATH_MAX];
    return home_path(path, "gesso.db", NULL) == GESSO_OK && path_exists(path);
}

void store_close(store *s) {
    if (!s) return;
    sqlite3_close(s->db);
    account_credit(PAGE_CACHE_KIB << 10);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

/* A claim is a lock on one byte of an empty file beside the store, so the kernel ends it if its process dies. */
gesso_status store_claim(store *s, const char *name, int *claim, gesso_error *err) {
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s-locks", s->path);
    uint64_t digest = 0;
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, strlen(name), (const uint8_t *)name);
    sha256_digest(&context, sizeof digest, (uint8_t *)&digest);
    const struct flock byte = {.l_type = F_WRLCK, .l_start = (off_t)(digest >> 2), .l_len = 1};
    *claim = open(path, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (*claim >= 0 && fcntl(*claim, F_OFD_SETLK, &byte) == 0) return GESSO_OK;
    const bool taken = *claim >= 0 && (errno == EAGAIN || errno == EACCES);
    error_from_errno(err, "lock", path);
    if (*claim >= 0) close(*claim);
    *claim = -1;
    return taken ? error_set(err, GESSO_CONFLICT, "%.80s is in use", name) : blame_store(err);
}
