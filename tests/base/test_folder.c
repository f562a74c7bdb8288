#include <string.h>
#include <unistd.h>

#include "base/folder.h"
#include "support/check.h"
#include "support/scratch.h"

static void write_file(void **state, const char *name, const char *text) {
    char path[PATH_MAX];
    gesso_error err;
    CHECK_OK(file_replace(scratch_file(path, state, name, NULL, 0), text, strlen(text), 0600, &err));
}

static gesso_status note_name(void *names, const folder_entry *entry, gesso_error *err) {
    (void)err;
    buffer_printf(names, "%s ", entry->relative);
    return GESSO_OK;
}

static void test_links_are_never_followed(void **state) {
    char root[PATH_MAX], path[PATH_MAX];
    gesso_error err;
    write_file(state, "outside/kept", "1234");
    write_file(state, "root/b/deep", "first");
    write_file(state, "root/b/deep", "12");
    write_file(state, "root/a", "1");
    CHECK_OK(link_replace(scratch_file(path, state, "root/c", NULL, 0), "../outside", &err));
    scratch_file(root, state, "root", NULL, 0);

    buffer names = {0};
    uint64_t bytes = 0;
    CHECK_OK(folder_walk(root, note_name, &names, &err));
    assert_string_equal(buffer_text(&names), "a b/deep b c ");
    buffer_free(&names);
    CHECK_OK(folder_add_bytes(root, &bytes, &err));
    assert_int_equal(bytes, 3);

    CHECK_OK(folder_remove(root, &err));
    CHECK_OK(folder_remove(root, &err));
    assert_false(path_exists(root));
    assert_true(path_exists(scratch_file(path, state, "outside/kept", NULL, 0)));
}

static void test_pins_keep_a_folder_from_being_seized(void **state) {
    int first = folder_pin(*state), second = folder_pin(*state), hold = -1, other = -1;
    folder_unlock(&first);
    assert_false(folder_try_lock(*state, &hold));
    folder_unlock(&second);
    assert_true(folder_try_lock(*state, &hold));
    assert_false(folder_try_lock(*state, &other));
    folder_unlock(&hold);
}

static void test_below(void **state) {
    (void)state;
    assert_true(path_is_below("/a/b", "/a"));
    assert_false(path_is_below("/ab/c", "/a"));
    assert_false(path_is_below("/a", "/a"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_links_are_never_followed, scratch_make, scratch_remove),
        cmocka_unit_test_setup_teardown(test_pins_keep_a_folder_from_being_seized, scratch_make, scratch_remove),
        cmocka_unit_test(test_below),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
