/* One file, saved in many ways. */
#include <string.h>

#include "base/data_file.h"
#include "support/check.h"
#include "support/scratch.h"

static gesso_error err;

typedef struct {
    const char *bytes;
    size_t length;
} saved;

#define SAVED(literal) ((saved){literal, sizeof(literal) - 1})

static gesso_status refuse_b(json_t *row, void *context, gesso_error *why) {
    (void)context;
    return json_object_get(row, "b") ? error_set(why, GESSO_INVALID, "no b") : GESSO_OK;
}

static void test_every_form_gives_the_same_lines(void **state) {
    const saved forms[] = {
        SAVED("a\n\n\xC3\xA9\xF0\x9F\x98\x80\n"),
        SAVED("a\n\n\xC3\xA9\xF0\x9F\x98\x80"),
        SAVED("a\r\n\r\n\xC3\xA9\xF0\x9F\x98\x80\r\n"),
        SAVED("a\r\r\xC3\xA9\xF0\x9F\x98\x80\r"),
        SAVED("\xEF\xBB\xBF\x61\n\n\xEF\xBB\xBF\xC3\xA9\xF0\x9F\x98\x80\n"),
        SAVED("\xFF\xFE\x61\0\r\0\n\0\r\0\n\0\xE9\0\x3D\xD8\x00\xDE"),
        SAVED("\xFE\xFF\0a\0\n\0\n\0\xE9\xD8\x3D\xDE\x00\0\n"),
        SAVED("a\0\n\0\n\0\xE9\0\x3D\xD8\x00\xDE"),
    };
    static const char *const want[] = {"a", "", "é😀"};
    for (size_t i = 0; i < COUNT(forms); i++) {
        char path[PATH_MAX];
        data_file *file = NULL;
        data_line line;
        data_place places[COUNT(want)];
        CHECK_OK(data_file_open(scratch_file(path, state, "a.txt", forms[i].bytes, forms[i].length), &file, &err));
        for (size_t n = 0; n < COUNT(want); n++) {
            places[n] = data_file_tell(file);
            CHECK_OK(data_file_line(file, &line, &err));
            CHECK(line.text && strcmp(line.text, want[n]) == 0, "form %zu, line %zu", i, n + 1);
        }
        CHECK_OK(data_file_line(file, &line, &err));
        assert_null(line.text);
        for (size_t n = COUNT(want); n--;) {
            CHECK_OK(data_file_seek(file, places[n], &err));
            CHECK_OK(data_file_line(file, &line, &err));
            assert_string_equal(line.text, want[n]);
        }
        data_file_close(file);
    }
}

static void test_lines_cross_the_reads(void **state) {
    buffer text = {0};
    for (int i = 0; i < 9000; i++) buffer_printf(&text, "{\"a\":%d}\r\n%s", i, i % 7 ? "" : " \t\r\n");
    char path[PATH_MAX];
    json_t *rows = NULL;
    CHECK_OK(jsonl_read(scratch_file(path, state, "A.JSONL", text.data, text.length), NULL, NULL, &rows, &err));
    assert_true(path_is_jsonl(path));
    assert_int_equal(json_array_size(rows), 9000);
    for (size_t i = 0; i < 9000; i++)
        assert_int_equal(json_integer_value(json_object_get(json_array_get(rows, i), "a")), i);
    json_decref(rows);
    buffer_free(&text);
}

static void test_a_bad_line_is_named(void **state) {
    const struct {
        saved file;
        const char *words;
    } cases[] = {
        {SAVED("{}\r\n\r\n{\"a\":\r\n"), "a.jsonl:3: not valid JSON"},
        {SAVED("{}\n[1]\n"), "a.jsonl:2: each line must hold one JSON object"},
        {SAVED("\n\n\n{\"b\":1}"), "a.jsonl:4: no b"},
        {SAVED("{}\n{\"a\":\"caf\xE9\"}\n"), "a.jsonl:2: not UTF-8"},
        {SAVED("\xFF\xFE{\0}\0\n\0\x3D\xD8\n\0"), "a.jsonl:2: not UTF-8"},
        {SAVED("\xFF\xFE{\0}\0\n\0{"), "a.jsonl:2: not UTF-8"},
        {SAVED("\xFF\xFE\0\0{\0\0\0}\0\0\0"), "a.jsonl:1: not UTF-8"},
    };
    char path[PATH_MAX];
    json_t *rows = NULL;
    for (size_t i = 0; i < COUNT(cases); i++) {
        scratch_file(path, state, "a.jsonl", cases[i].file.bytes, cases[i].file.length);
        CHECK_FAILS(jsonl_read(path, refuse_b, NULL, &rows, &err), GESSO_INVALID, cases[i].words);
    }
    CHECK_FAILS(jsonl_read(*state, NULL, NULL, &rows, &err), GESSO_INVALID, "is a folder");
    CHECK_FAILS(jsonl_read("missing.jsonl", NULL, NULL, &rows, &err), GESSO_NOT_FOUND, "missing.jsonl");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_form_gives_the_same_lines),
        cmocka_unit_test(test_lines_cross_the_reads),
        cmocka_unit_test(test_a_bad_line_is_named),
    };
    return cmocka_run_group_tests(tests, scratch_make, scratch_remove);
}
