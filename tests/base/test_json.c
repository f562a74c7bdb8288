#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "support/check.h"

static bool starved;

static void *scarce_malloc(size_t bytes) { return starved ? NULL : malloc(bytes); }

static void a_sized_key_of_any_length_is_found(void **state) {
    (void)state;
    char letters[600];
    memset(letters, 'k', sizeof letters);
    json_t *object = json_object();
    for (size_t length = 0; length < sizeof letters; length += 2)
        assert_int_equal(json_set_sized(object, letters, length, json_integer((json_int_t)length)), 0);
    for (size_t length = 0; length < sizeof letters; length++) {
        const json_t *found = json_get_sized(object, letters, length);
        CHECK(length % 2 ? !found : found && json_integer_value(found) == (json_int_t)length, "length %zu", length);
    }
    assert_null(json_get_sized(object, "kk\0k", 4));
    assert_null(json_get_sized(NULL, letters, sizeof letters));
    json_decref(object);
}

static void lack_of_memory_is_not_taken_for_plain_text(void **state) {
    (void)state;
    json_t *value = NULL;
    assert_int_equal(json_parse_if_valid("[1", 2, &value, NULL), GESSO_OK);
    assert_null(value);
    starved = true;
    assert_int_equal(json_parse_if_valid("[1]", 3, &value, NULL), GESSO_NO_MEMORY);
    starved = false;
    assert_int_equal(json_parse_if_valid("[1]", 3, &value, NULL), GESSO_OK);
    assert_int_equal(json_array_size(value), 1);
    json_decref(value);
}

int main(void) {
    json_set_alloc_funcs(scarce_malloc, free);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sized_key_of_any_length_is_found),
        cmocka_unit_test(lack_of_memory_is_not_taken_for_plain_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
