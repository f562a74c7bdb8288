/* Masks at a vocabulary of a real model's size: every byte, and every word of two or three letters or digits. */
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "support/check.h"
#include "text/grammar/matcher.h"
#include "text/grammar/replies.h"
#include "text/grammar/token_trie.h"

static const char letters[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

enum { LETTERS = sizeof letters - 1, PAIRS = LETTERS * LETTERS, VOCABULARY = 256 + PAIRS + PAIRS * LETTERS };

static char spellings[VOCABULARY][4];

static token_trie *make_token_trie(void) {
    token_text *texts = calloc(VOCABULARY, sizeof *texts);
    CHECK(texts, "out of memory");
    for (size_t id = 0; id < VOCABULARY; id++) {
        texts[id] = (token_text){spellings[id], id < 256 ? 1 : id < 256 + PAIRS ? 2 : 3};
        for (size_t i = 0, rest = id - 256; i < texts[id].length; i++, rest /= LETTERS)
            spellings[id][i] = (char)(id < 256 ? (int)id : letters[rest % LETTERS]);
    }
    token_trie *l = NULL;
    gesso_error err;
    CHECK_OK(token_trie_new(texts, VOCABULARY, &l, &err));
    return l;
}

/* A matcher inside a string that must lack one of the first `count` letters. */
static matcher *inside_string(const token_trie *l, size_t count) {
    json_t *alternatives = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(alternatives,
                              json_pack("{ss so}", "type", "string", "pattern", json_sprintf("^[^%c]*$", letters[i])));
    json_t *schema = json_pack("{so}", "anyOf", alternatives);
    grammar *g = NULL;
    matcher *m = NULL;
    gesso_error err;
    CHECK_OK(reply_grammar(&(reply_rules){.schema = schema}, &g, &err));
    json_decref(schema);
    CHECK_OK(matcher_new(g, l, &m, &err));
    assert_true(matcher_commit(m, &(int32_t){'"'}, 1));
    return m;
}

static bool allows(const uint32_t *mask, size_t id) { return mask[id / 32] >> id % 32 & 1; }

static void test_a_mask_is_exact(void **state) {
    (void)state;
    token_trie *l = make_token_trie();
    matcher *m = inside_string(l, 2);
    const uint32_t *mask = NULL;
    gesso_error err;
    CHECK_OK(matcher_mask(m, &mask, &err));
    for (size_t id = 256; id < VOCABULARY; id++)
        CHECK(allows(mask, id) == !(strchr(spellings[id], '0') && strchr(spellings[id], '1')), "%s", spellings[id]);
    matcher_free(m);
    token_trie_free(l);
}

static bool is_wanted(void *context) {
    (void)context;
    return true;
}

/* Each set of up to three letters leads to a state of its own: 39,773 of them, with 1 kB of transitions each. */
static void test_one_mask_takes_bounded_memory(void **state) {
    (void)state;
    token_trie *l = make_token_trie();
    matcher *m = inside_string(l, LETTERS);
    ledger *memory = ledger_new((size_t)1 << 30);
    account *client = account_open(memory, (account_terms){.is_wanted = is_wanted});
    const uint32_t *mask = NULL;
    gesso_error err;
    account_enter(client);
    CHECK_OK(matcher_mask(m, &mask, &err));
    account_enter(NULL);
    const size_t peak = ledger_statistics(memory).peak;
    CHECK(peak < 16 << 20, "it took %zu bytes", peak);
    for (const char *letter = letters; *letter; letter++) assert_true(allows(mask, (size_t)*letter));
    assert_true(allows(mask, '"') && !allows(mask, '\n'));
    matcher_free(m);
    account_close(client);
    ledger_free(memory);
    token_trie_free(l);
}

static void test_dictated_text_is_forced_until_a_token_could_run_past_it(void **state) {
    (void)state;
    token_trie *l = make_token_trie();
    grammar *g = NULL;
    matcher *m = NULL;
    gesso_error err;
    CHECK_OK(reply_grammar(&(reply_rules){.regex = "abcde[xy]z-012345"}, &g, &err));
    CHECK_OK(matcher_new(g, l, &m, &err));
    static const struct {
        const char *token;
        bool forced;
    } steps[] = {{"abc", true}, {"dex", false}, {"z", true}, {"-", true}, {"012", true}, {"345", true}};
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        const int32_t id = token_trie_longest(l, steps[i].token, strlen(steps[i].token));
        const uint32_t *mask = NULL;
        int32_t forced = 0;
        size_t allowed = 0;
        CHECK_OK(matcher_forcing_mask(m, &mask, &forced, &err));
        for (size_t other = 0; other < VOCABULARY; other++) allowed += allows(mask, other);
        CHECK(forced == (steps[i].forced ? id : -1) && allows(mask, (size_t)id), "%s", steps[i].token);
        assert_int_equal(allowed, steps[i].forced ? 1 : 4); /* d, de, dex and dey */
        assert_true(matcher_commit(m, &id, 1));
    }
    matcher_free(m);
    token_trie_free(l);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_a_mask_is_exact),
                                       cmocka_unit_test(test_dictated_text_is_forced_until_a_token_could_run_past_it),
                                       cmocka_unit_test(test_one_mask_takes_bounded_memory)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
