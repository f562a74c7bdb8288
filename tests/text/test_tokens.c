/* The parts of the tokenizer's interface that the command does not reach. test_tokenizer.py compares the ids. */
#include <stdlib.h>
#include <string.h>

#include "support/check.h"
#include "text/tokenizer.h"

/* From the tiny models' tokenizer.json. */
enum { SIZE = 2048, EOS = 1, TURN_END = 106, NEWLINE = 107, TWO_SPACES = 138, FIRST_BYTE = 238 };

static int open_tiny(void **state) { return tokenizer_open("tests/models/tiny-gemma4", (tokenizer **)state, NULL); }

static int close_tiny(void **state) {
    tokenizer_close(*state);
    return 0;
}

static void check_bytes(const tokenizer *t, int32_t id, const char *want) {
    size_t length;
    const char *bytes = tokenizer_bytes(t, id, &length);
    CHECK(length == strlen(want) && !memcmp(bytes, want, length), "token %d is \"%.*s\"", id, (int)length, bytes);
}

static void tokens_describe_themselves(void **state) {
    const tokenizer *t = *state;
    assert_int_equal(tokenizer_size(t), SIZE);
    assert_int_equal(tokenizer_eos(t), EOS);
    assert_int_equal(tokenizer_find(t, "<turn|>"), TURN_END);
    assert_int_equal(tokenizer_find(t, "▁▁"), TWO_SPACES);
    assert_true(tokenizer_find(t, "<|im_end|>") == NO_TOKEN && tokenizer_find(t, "") == NO_TOKEN);
    assert_true(tokenizer_is_special(t, TURN_END));
    assert_false(tokenizer_is_special(t, NEWLINE) || tokenizer_is_special(t, -1) || tokenizer_is_special(t, SIZE));
    check_bytes(t, TURN_END, "<turn|>");
    check_bytes(t, TWO_SPACES, "  ");
    check_bytes(t, FIRST_BYTE + 0xF0, "\xF0");
    check_bytes(t, SIZE, "");
    check_bytes(t, -1, "");
}

static void a_character_is_held_until_it_is_whole(void **state) {
    detokenizer d = {.tokenizer = *state};
    buffer out = {0};
    for (const char *byte = "🎨"; *byte; byte++) {
        assert_int_equal(out.length, 0);
        detokenizer_push(&d, FIRST_BYTE + (unsigned char)*byte, &out);
        detokenizer_push(&d, SIZE, &out); /* from a padded vocabulary */
    }
    assert_string_equal(buffer_text(&out), "🎨");
    detokenizer_push(&d, FIRST_BYTE + 0xE4, &out);
    detokenizer_push(&d, NEWLINE, &out);
    detokenizer_push(&d, FIRST_BYTE + 0xE4, &out);
    detokenizer_flush(&d, &out);
    assert_string_equal(buffer_text(&out), "🎨\uFFFD\n\uFFFD");
    buffer_free(&out);
}

static void encoding_appends(void **state) {
    gesso_error err;
    token_list tokens = {0};
    CHECK_OK(tokenizer_encode(*state, NULL, 0, false, &tokens, &err));
    CHECK_OK(tokenizer_encode(*state, "<turn|>", 7, false, &tokens, &err));
    CHECK_OK(tokenizer_encode(*state, "\n and no more", 1, false, &tokens, &err));
    assert_int_equal(tokens.count, 2);
    assert_memory_equal(tokens.ids, ((int32_t[]){TURN_END, NEWLINE}), 2 * sizeof(int32_t));
    free(tokens.ids);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_describe_themselves),
        cmocka_unit_test(a_character_is_held_until_it_is_whole),
        cmocka_unit_test(encoding_appends),
    };
    return cmocka_run_group_tests(tests, open_tiny, close_tiny);
}
