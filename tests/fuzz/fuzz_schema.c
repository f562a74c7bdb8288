/* A JSON Schema. If it is accepted, a random walk through its grammar meets no dead end, and ends in JSON. */
#include "fuzz/fuzz.h"
#include "runtime/sample/shuffle.h"
#include "text/grammar/matcher.h"
#include "text/grammar/replies.h"
#include "text/grammar/token_trie.h"

enum { STOP = 256, STEPS = 100 };

static token_trie *bytes_as_tokens(void) {
    static char bytes[STOP];
    token_text *texts = calloc(STOP + 1, sizeof *texts);
    token_trie *l = NULL;
    REQUIRE(texts);
    for (size_t id = 0; id < STOP; id++) {
        bytes[id] = (char)id;
        texts[id] = (token_text){bytes + id, 1};
    }
    REQUIRE(token_trie_new(texts, STOP + 1, &l, NULL) == GESSO_OK);
    return l;
}

/* Often one that closes something, or few walks would end. */
static int32_t choose(const uint32_t *mask, uint32_t *random) {
    static const int32_t closers[] = {STOP, '"', '}', ']'};
    for (size_t i = 0; i < COUNT(closers); i++)
        if (token_set_has(mask, (uint32_t)closers[i]) && mulberry32(random) % 2) return closers[i];
    uint32_t id = mulberry32(random) % (STOP + 1);
    while (!token_set_has(mask, id)) id = (id + 1) % (STOP + 1);
    return (int32_t)id;
}

static void walk(matcher *m, uint32_t random) {
    static const int32_t stop = STOP;
    matcher_set_stops(m, &stop, 1);
    char text[STEPS];
    for (size_t length = 0; length < STEPS; length++) {
        const uint32_t *mask = NULL;
        gesso_error err;
        REQUIRE(matcher_mask(m, &mask, &err) == GESSO_OK);
        const int32_t id = choose(mask, &random);
        REQUIRE(matcher_commit(m, &id, 1));
        text[length] = (char)id;
        if (id != STOP) continue;
        json_error_t why;
        json_t *value = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &why);
        REQUIRE(value || json_error_code(&why) == json_error_null_byte_in_key); /* which only jansson minds */
        json_decref(value);
        return;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static token_trie *l;
    if (!l) l = bytes_as_tokens();
    json_t *schema = NULL;
    grammar *g = NULL;
    matcher *m = NULL;
    gesso_error err;
    if (went_well(json_parse((const char *)data, size, "schema", &schema, &err), &err) &&
        went_well(reply_grammar(&(reply_rules){.schema = schema}, &g, &err), &err) &&
        went_well(matcher_new(g, l, &m, &err), &err))
        walk(m, (uint32_t)size);
    matcher_free(m);
    json_decref(schema);
    return 0;
}
