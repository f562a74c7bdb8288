/* Reads one JSON object: a reply's rules, `walks` and `texts`. Prints which of the texts the grammar accepts, and what
 * the reply parser makes of that many random replies. It exits with 1 if a mask is ever empty, or differs from trying
 * each token in turn. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/chat/schema.h"
#include "base/utf8.h"
#include "text/grammar/matcher.h"
#include "text/grammar/replies.h"
#include "text/grammar/token_trie.h"

/* clang-format off */
static const char *const pieces[] = {
    "", /* the stop */
    "<|channel>", "<channel|>", "<think>", "</think>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<tool_call>",
    "</tool_call>", "\n</parameter>\n", "</parameter>", "</function>", "<function name=", "</param>", "<![CDATA[", "]]>",
    "<|python_tag|>", "\",", "\":", "\": \"", "\"}", "\"]", "{\"", "},", "a\"", "\\\"", "\\u", "\\ud83c", "\\udfa8", "\\u00e9",
    "a", "ab", "the", " the", "null", "None", "true", "00", "123", "-1", ".5", "e9", "\n  ", "\n\n", "  ", "é", "中文", "🎨",
    "\xe4\xb8", "\xad\xe6", "a plain token that is longer than the ready sets",
};
/* clang-format on */

enum { STOP = 256, VOCABULARY = STOP + COUNT(pieces), TOKENS_MAX = 1500, AUDITED_TOKENS = 60 };

static void require(bool condition, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "%s\n", complaint);
    exit(1);
}

static token_trie *make_token_trie(void) {
    static char bytes[STOP];
    token_text *texts = calloc(VOCABULARY, sizeof *texts);
    require(texts, "out of memory");
    for (size_t id = 0; id < VOCABULARY; id++) {
        if (id < STOP) bytes[id] = (char)id;
        texts[id] =
            id < STOP ? (token_text){bytes + id, 1} : (token_text){pieces[id - STOP], strlen(pieces[id - STOP])};
    }
    token_trie *l = NULL;
    require(token_trie_new(texts, VOCABULARY, &l, NULL) == GESSO_OK, "out of memory");
    return l;
}

static void take_part(void *reply, reply_part part, const char *text, size_t length, const char *name) {
    const char *const kinds[] = {[REPLY_TEXT] = "text", [REPLY_THOUGHT] = "thought", [REPLY_CALL] = name};
    json_array_append_new(reply, json_pack("[s s%]", kinds[part], text, length));
}

/* Half of the picks lean towards what closes a string or a group, or no reply would end. */
static int32_t pick(const token_trie *l, const uint32_t *mask, uint64_t *seed) {
    int32_t ids[VOCABULARY], closers[VOCABULARY];
    size_t count = 0, closer_count = 0;
    for (int32_t id = 0; id < VOCABULARY; id++) {
        if (!token_set_has(mask, (uint32_t)id)) continue;
        ids[count++] = id;
        if (id == STOP || (id && strchr("\"\\<>]})\n,:=", l->texts[id].bytes[0]))) closers[closer_count++] = id;
    }
    require(count, "a mask is empty");
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return *seed >> 63 && closer_count ? closers[(*seed >> 32) % closer_count] : ids[(*seed >> 32) % count];
}

/* Null if the reply does not end. */
static json_t *walk(matcher *m, const token_trie *l, const reply_rules *rules, uint64_t seed) {
    buffer text = {0};
    int32_t id = 0;
    for (size_t step = 0; step < TOKENS_MAX && id != STOP; step++) {
        const uint32_t *mask = NULL;
        require(matcher_mask(m, &mask, NULL) == GESSO_OK, "a dead end");
        for (int32_t other = 0; step < AUDITED_TOKENS && other < VOCABULARY; other++) {
            require(matcher_try(m, other) == token_set_has(mask, (uint32_t)other), "a mask is wrong");
            matcher_commit(m, NULL, 0);
        }
        const int32_t forced = matcher_forced(m);
        id = forced >= 0 && seed & 4 ? forced : pick(l, mask, &seed);
        require(matcher_commit(m, &id, 1), "an allowed token is refused");
        buffer_append(&text, l->texts[id].bytes, l->texts[id].length);
    }
    json_t *parts = id == STOP ? json_array() : json_null();
    if (id == STOP) {
        require(utf8_is_valid(buffer_text(&text), text.length), "a reply is not UTF-8");
        const char *prompt = rules->thought == THOUGHT_OPEN ? reply_format_markers(rules->format).thought_open : "";
        reply_parser *p = reply_parser_new(rules->format, prompt, strlen(prompt), (json_t *)rules->tools_as_read,
                                           (reply_sink){parts, take_part});
        reply_parser_expect_exact(p);
        if (rules->schema || rules->regex) reply_parser_expect_plain_answer(p);
        require(reply_parser_feed(p, buffer_text(&text), text.length) && reply_parser_finish(p), "out of memory");
        reply_parser_free(p);
    }
    buffer_free(&text);
    return parts;
}

static bool accepts(matcher *m, const json_t *text) {
    for (size_t i = 0; i < json_string_length(text); i++)
        if (!matcher_try(m, (unsigned char)json_string_value(text)[i])) return false;
    return matcher_try(m, STOP);
}

static matcher *start(const reply_rules *rules, const token_trie *l, gesso_error *err) {
    static const int32_t stop = STOP;
    grammar *g = NULL;
    matcher *m = NULL;
    if (reply_grammar(rules, &g, err) == GESSO_OK && matcher_new(g, l, &m, err) == GESSO_OK)
        matcher_set_stops(m, &stop, 1);
    return m;
}

static json_t *serve(const json_t *request, const token_trie *l) {
#define NUMBER(name) (int)json_integer_value(json_member(request, name))
    json_t *tools = json_member(request, "tools"), *as_read = NULL;
    require(!tools || tools_simplify(tools, &as_read, NULL) == GESSO_OK, "bad tools");
    const reply_rules rules = {.format = {(thought_notation)NUMBER("thoughts"), (call_notation)NUMBER("calls")},
                               .thought = (thought_rule)NUMBER("thought"),
                               .schema = json_member(request, "schema"),
                               .regex = json_text_or_null(request, "regex"),
                               .tools = tools,
                               .tools_as_read = as_read,
                               .must_call = NUMBER("must_call")};
    gesso_error err = {0};
    matcher *m = start(&rules, l, &err);
    json_t *result = json_pack("{so s[] s[]}", "error", text_json(err.message), "accepted", "replies");
    for (size_t i = 0; m && i < json_array_size(json_member(request, "texts")); i++) {
        json_array_append_new(json_member(result, "accepted"),
                              json_boolean(accepts(m, json_array_get(json_member(request, "texts"), i))));
        matcher_commit(m, NULL, 0);
    }
    for (int i = 0; m && i < NUMBER("walks"); i++) {
        json_array_append_new(json_member(result, "replies"), walk(m, l, &rules, (uint64_t)i * 2654435761U));
        matcher_free(m);
        m = start(&rules, l, &err);
    }
    matcher_free(m);
    json_decref(as_read);
    return result;
}

int main(void) {
    buffer input = {0};
    for (int byte; (byte = getchar()) != EOF;) buffer_append_byte(&input, (char)byte);
    json_t *request = NULL;
    json_parse(buffer_text(&input), input.length, "standard input", &request, NULL);
    buffer_free(&input);
    require(request, "standard input is not JSON");
    token_trie *l = make_token_trie();
    json_t *result = serve(request, l);
    json_dumpf(result, stdout, JSON_COMPACT);
    json_decref(result);
    json_decref(request);
    token_trie_free(l);
    return 0;
}
