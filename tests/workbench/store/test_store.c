/* The store: where it lives, its migrations, its statements, and several writers at once. */
#include <math.h>
#include <pthread.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/home.h"
#include "support/check.h"
#include "support/scratch.h"
#include "workbench/store/migrations.h"
#include "workbench/store/store.h"

static gesso_error err;

static store *open_store(const char *path) {
    store *s = NULL;
    CHECK_OK(store_open(path, &s, &err));
    return s;
}

static void run_directly(const char *path, const char *sql) {
    sqlite3 *db = NULL;
    CHECK(sqlite3_open(path, &db) == SQLITE_OK && sqlite3_exec(db, sql, NULL, NULL, NULL) == SQLITE_OK, "%s",
          sqlite3_errmsg(db));
    sqlite3_close(db);
}

static json_int_t count_runs(store *s) {
    json_t *row = NULL;
    CHECK_OK(store_query_row(s, SQL_PLAIN("SELECT count(*) AS n FROM runs"), &row, &err));
    const json_int_t count = json_integer_value(json_object_get(row, "n"));
    json_decref(row);
    return count;
}

static void test_home(void **state) {
    (void)state;
    static const struct {
        const char *gesso, *xdg, *want;
    } cases[] = {
        {"/a", "/b", "/a/x"},
        {"~/a", "/b", "/user/a/x"},
        {"", "/b", "/b/gesso/x"},
        {"", "", "/user/.local/share/gesso/x"},
        {"", "relative", "/user/.local/share/gesso/x"},
    };
    char path[PATH_MAX];
    setenv("HOME", "/user", 1);
    for (size_t i = 0; i < COUNT(cases); i++) {
        setenv("GESSO_HOME", cases[i].gesso, 1);
        setenv("XDG_DATA_HOME", cases[i].xdg, 1);
        CHECK_OK(home_path(path, "x", &err));
        assert_string_equal(path, cases[i].want);
    }
    unsetenv("HOME");
    CHECK_FAILS(home_path(path, "x", &err), GESSO_INVALID, "set GESSO_HOME");
}

/* ---- Migrations ---- */

static void write_old_store(const char *path, size_t version) {
    buffer sql = {0};
    buffer_printf(&sql, "BEGIN; PRAGMA application_id = 1735619439; PRAGMA user_version = %zu;", version);
    for (size_t step = 1; step <= version; step++) {
        char name[64];
        snprintf(name, sizeof name, "tests/workbench/store/version-%zu.sql", step);
        CHECK_OK(file_read(name, &sql, &err));
    }
    buffer_append_string(&sql, "COMMIT;");
    run_directly(path, sql.data);
    buffer_free(&sql);
}

static json_t *schema_of(store *s) {
    json_t *rows = NULL;
    CHECK_OK(store_query(s,
                         SQL_PLAIN("SELECT m.type, m.name, c.name AS column, c.type AS holds, c.\"notnull\", c.pk,"
                                   " c.dflt_value FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c"
                                   " ORDER BY m.name, c.cid"),
                         &rows, &err));
    return rows;
}

/* Each table of the store at `old_path` must have lost no row, in the columns that it had there. The search
 * index held only copies. */
static void check_rows_kept(store *s, const char *old_path) {
    json_t *queries = NULL, *query = NULL, *lost = NULL;
    CHECK_OK(store_execute(s, SQL("ATTACH ? AS old", store_text(old_path)), NULL, &err));
    CHECK_OK(store_query(s,
                         SQL_PLAIN("SELECT printf('SELECT * FROM old.%s EXCEPT SELECT %s FROM main.%s', m.name,"
                                   " group_concat(printf('\"%w\"', c.name)), m.name) AS sql"
                                   " FROM old.sqlite_master m, pragma_table_info(m.name, 'old') c"
                                   " WHERE m.type = 'table' AND m.name NOT LIKE 'message_index%' GROUP BY m.name"),
                         &queries, &err));
    assert_true(json_array_size(queries) >= 3);
    size_t i = 0;
    json_array_foreach (queries, i, query) {
        const char *sql = json_string_value(json_object_get(query, "sql"));
        CHECK_OK(store_query_row(s, (statement){.sql = sql}, &lost, &err));
        CHECK(!lost, "%s gave a row", sql);
    }
    json_decref(queries);
}

static void test_every_older_store_opens_whole(void **state) {
    char path[PATH_MAX], old_path[PATH_MAX];
    store *fresh = open_store(scratch_file(path, state, "fresh.db", NULL, 0));
    json_t *want = schema_of(fresh);
    store_close(fresh);
    for (size_t version = 1; version <= store_version; version++) {
        write_old_store(scratch_file(path, state, "migrated.db", "", 0), version);
        write_old_store(scratch_file(old_path, state, "old.db", "", 0), version);
        store *s = open_store(path);
        json_t *got = schema_of(s);
        CHECK(json_equal(got, want), "version %zu does not migrate to a new store's schema", version);
        json_decref(got);
        check_rows_kept(s, old_path);
        store_close(s);
    }
    json_decref(want);
}

static void check_refused_untouched(const char *path, gesso_status kind, const char *words) {
    buffer before = {0}, after = {0};
    store *s = NULL;
    CHECK_OK(file_read(path, &before, &err));
    CHECK_FAILS(store_open(path, &s, &err), kind, words);
    CHECK_OK(file_read(path, &after, &err));
    assert_int_equal(before.length, after.length);
    assert_memory_equal(before.data, after.data, before.length);
    buffer_free(&before);
    buffer_free(&after);
}

static void test_other_files_are_refused_untouched(void **state) {
    char path[PATH_MAX];
    store_close(open_store(scratch_file(path, state, "newer.db", NULL, 0)));
    run_directly(path, "PRAGMA user_version = 1000");
    check_refused_untouched(path, GESSO_FAULT, "newer gesso (schema 1000");

    run_directly(scratch_file(path, state, "foreign.db", NULL, 0), "CREATE TABLE recipes (name)");
    check_refused_untouched(path, GESSO_FAULT, "another program's");

    static const char text[] = "These are someone's notes, and no database.";
    check_refused_untouched(scratch_file(path, state, "notes.db", text, sizeof text), GESSO_FAULT, "damaged");

    /* A step that fails half way: its last table is already there. */
    run_directly(scratch_file(path, state, "clash.db", NULL, 0),
                 "PRAGMA application_id = 1735619439; CREATE TABLE runs (x)");
    check_refused_untouched(path, GESSO_FAULT, "already exists");
}

/* ---- Statements ---- */

static void test_values_come_back_as_they_went_in(void **state) {
    char path[PATH_MAX];
    store *s = open_store(scratch_file(path, state, "new/folder/gesso.db", NULL, 0));
    json_t *object = json_pack("{s[ib]}", "a", 1, 1), *row = NULL;
    static const char text[] = "'); DROP TABLE runs; --\0é";
    CHECK_OK(store_query_row(
        s,
        SQL("SELECT ? AS i, ? AS r, ? AS nan, ? AS t, ? AS empty, ? AS bad, ? AS none, ? AS o_json",
            store_integer(INT64_MIN), store_real(0.1), store_real(NAN), store_text_n(text, sizeof text - 1),
            store_text(""), store_text("a\xFF"), store_text(NULL), store_json(object)),
        &row, &err));
    json_t *want = json_pack("{sIsfsnss%sssssnso}", "i", (json_int_t)INT64_MIN, "r", 0.1, "nan", "t", text,
                             sizeof text - 1, "empty", "", "bad", "a\uFFFD", "none", "o_json", object);
    assert_true(json_equal(row, want));
    json_decref(row);
    json_decref(want);
    CHECK_FAILS(store_execute(s, SQL("SELECT ?, ?", store_integer(1)), NULL, &err), GESSO_INVALID, "do not fit");
    CHECK_FAILS(store_execute(s, SQL_PLAIN("INSERT INTO quality_items VALUES (1, 'a', 0)"), NULL, &err), GESSO_INVALID,
                "FOREIGN KEY");
    store_close(s);
}

/* Numbers a row by the rows before it, so two writers at once would clash. */
static gesso_status add_run(store *s, void *fail, gesso_error *why) {
    json_t *row = NULL;
    store_change change;
    TRY(store_query_row(s, SQL_PLAIN("SELECT count(*) + 1 AS id FROM runs"), &row, why));
    const json_int_t id = json_integer_value(json_object_get(row, "id"));
    json_decref(row);
    TRY(store_execute(s, SQL("INSERT INTO runs (id, ts, model_path) VALUES (?, 0, '')", store_integer(id)), &change,
                      why));
    return fail || change.rows != 1 || change.last_id != id ? error_set(why, GESSO_INVALID, "undo") : GESSO_OK;
}

static void test_a_failed_transaction_leaves_nothing(void **state) {
    char path[PATH_MAX];
    store *s = open_store(scratch_file(path, state, "gesso.db", NULL, 0));
    CHECK_FAILS(store_transaction(s, add_run, s, &err), GESSO_INVALID, "undo");
    assert_int_equal(count_runs(s), 0);
    CHECK_OK(store_transaction(s, add_run, NULL, &err));
    assert_int_equal(count_runs(s), 1);
    store_close(s);
}

enum { PROCESSES = 3, WRITES = 5 };

static void *write_runs(void *s) {
    for (int i = 0; i < WRITES; i++) store_transaction(s, add_run, NULL, NULL);
    return NULL;
}

static void test_threads_and_processes_make_and_share_one_store(void **state) {
    char path[PATH_MAX];
    scratch_file(path, state, "gesso.db", NULL, 0);
    for (int i = 0; i < PROCESSES; i++) {
        if (fork()) continue;
        store *s = NULL;
        pthread_t other;
        if (store_open(path, &s, NULL) != GESSO_OK || pthread_create(&other, NULL, write_runs, s)) _exit(1);
        write_runs(s);
        _exit(pthread_join(other, NULL));
    }
    for (int status = 0; wait(&status) > 0;) assert_int_equal(status, 0);
    store *s = open_store(path);
    assert_int_equal(count_runs(s), PROCESSES * 2 * WRITES);
    store_close(s);
}

static gesso_status write_and_check_journal(store *s, void *journal, gesso_error *e) {
    TRY(store_execute(s, SQL_PLAIN("CREATE TABLE notes (text)"), NULL, e));
    struct stat info;
    CHECK(stat(journal, &info) == 0 && (info.st_mode & 0777) == 0600, "the journal is missing, or open to others");
    return GESSO_OK;
}

static void test_the_journal_is_private(void **state) {
    char path[PATH_MAX], journal[PATH_MAX];
    const mode_t mask = umask(0);
    store *s = open_store(scratch_file(path, state, "private.db", NULL, 0));
    CHECK_OK(store_transaction(s, write_and_check_journal,
                               (void *)scratch_file(journal, state, "private.db-journal", NULL, 0), &err));
    store_close(s);
    umask(mask);
}

/* The write is of a megabyte, which is more than a handle's page cache. */
static gesso_status write_and_read_beside(store *s, void *reader, gesso_error *error) {
    TRY(store_execute(s, SQL_PLAIN("CREATE TABLE filler AS SELECT zeroblob(1000000)"), NULL, error));
    assert_int_equal(count_runs(reader), 0);
    return GESSO_OK;
}

static void test_a_transaction_does_not_shut_readers_out(void **state) {
    char path[PATH_MAX];
    store *s = open_store(scratch_file(path, state, "shared.db", NULL, 0)), *reader = open_store(path);
    CHECK_OK(store_transaction(s, write_and_read_beside, reader, &err));
    store_close(reader);
    store_close(s);
}

#define IN_SCRATCH(test) cmocka_unit_test_setup_teardown(test, scratch_make, scratch_remove)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_home),
        IN_SCRATCH(test_every_older_store_opens_whole),
        IN_SCRATCH(test_other_files_are_refused_untouched),
        IN_SCRATCH(test_the_journal_is_private),
        IN_SCRATCH(test_values_come_back_as_they_went_in),
        IN_SCRATCH(test_a_failed_transaction_leaves_nothing),
        IN_SCRATCH(test_a_transaction_does_not_shut_readers_out),
        IN_SCRATCH(test_threads_and_processes_make_and_share_one_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
