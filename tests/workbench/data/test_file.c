/* One file, saved in many ways. */
#include <string.h>

#include "support/check.h"
#include "support/scratch.h"
#include "workbench/data/example.h"

static gesso_error err;

typedef struct {
    const char *name, *bytes;
    size_t length;
    const char *want;
} saved;

#define SAVED(name, literal, want) ((saved){name, literal, sizeof(literal) - 1, want})

/* Each row's sides, in the form that check_rows describes. */
static gesso_status read_all(saved file, const data_options *options, buffer *out) {
    buffer bytes = {0};
    buffer_append(&bytes, file.bytes, file.length);
    data_file *f = NULL;
    gesso_status status = data_file_from_bytes(file.name, &bytes, options, DATA_LINES, &f, &err);
    for (size_t i = 0; f && status == GESSO_OK && i < f->count; i++) {
        example e;
        status = example_read(f, i, &e, &err);
        for (size_t side = 0; status == GESSO_OK && side < e.sides; side++) {
            buffer_printf(out, "<%s", json_is_string(e.side[side]) ? json_string_value(e.side[side]) : "");
            for (size_t turn = 0; turn < json_array_size(e.side[side]); turn++) {
                const json_t *message = json_array_get(e.side[side], turn);
                buffer_printf(out, "%s%c:%s", turn == e.prompt ? "|" : " ", *json_text(message, "role"),
                              json_text(message, "content"));
            }
            buffer_append_byte(out, '>');
        }
        example_free(&e);
    }
    data_file_close(f);
    return status;
}

/* A text is "<text>". A conversation is "< u:Q|a:A>", where the bar ends the part that is only context. */
static void check_rows(const saved *cases, size_t count, const data_options *options) {
    for (size_t i = 0; i < count; i++) {
        buffer got = {0};
        CHECK(read_all(cases[i], options, &got) == GESSO_OK, "case %zu: %s", i, err.message);
        CHECK(strcmp(buffer_text(&got), cases[i].want) == 0, "case %zu: got %s", i, buffer_text(&got));
        buffer_free(&got);
    }
}

static void test_encodings_and_line_ends(void **state) {
    (void)state;
    static const char want[] = "<a><><é😀>";
    const saved cases[] = {
        SAVED("a", "a\n\né😀\n", want),
        SAVED("a", "a\n \t\né😀", want),
        SAVED("a", "a\r\n\r\né😀\r\n\r\n \r\n", want),
        SAVED("a", "a\r\ré😀\r", want),
        SAVED("a", "\xEF\xBB\xBF\x61\n\n\xEF\xBB\xBFé😀\n", want),
        SAVED("a", "\xFF\xFE\x61\0\r\0\n\0\r\0\n\0\xE9\0\x3D\xD8\x00\xDE", want),
        SAVED("a", "\xFE\xFF\0a\0\n\0\n\0\xE9\xD8\x3D\xDE\x00\0\n", want),
        SAVED("a", "\xFF\xFE\0\0a\0\0\0\n\0\0\0\n\0\0\0\xE9\0\0\0\0\xF6\1\0", want),
    };
    check_rows(cases, COUNT(cases), NULL);
}

static void test_formats(void **state) {
    (void)state;
    static const char want[] = "<a, \"b\"><c]\n\nd>";
    const saved cases[] = {
        SAVED("a.JSONL", "{\"text\":\"a, \\\"b\\\"\"}\n \n{\"Text\":\"c]\\n\\nd\"}", want),
        SAVED("a.jsonl", "[{\"text\":\"a, \\\"b\\\"\"},\n{\"text\":\"c]\\n\\nd\"}]\n", want),
        SAVED("a.json", "{\n \"text\": \"a, \\\"b\\\"\"\n}\n{\n \"text\": \"c]\\n\\nd\"\n}\n", want),
        SAVED("piped", " [\"a, \\\"b\\\"\", \"c]\\n\\nd\"]", want),
        SAVED("a.csv", "text\r\n\"a, \"\"b\"\"\"\r\n\r\n\"c]\r\n\r\nd\"", want),
        SAVED("a.csv", "sep=;\nMy texts;;\n;;\nid; TEXT ;\n1; \"a, \"\"b\"\"\" ;\n;;\n2;\"c]\n\nd\";\n;;\n", want),
        SAVED("a.csv", ",text\n0,\"a, \"\"b\"\"\"\n1,\"c]\n\nd\"\n", want),
        SAVED("a.txt", "id\ttext\n1\t\"a, \"\"b\"\"\"\n\t\"c]\n\nd\"\n", want),
        SAVED("a.tsv", "id\ttext\n1\t\"Hi\", she said\n2\t5\" wide\n", "<\"Hi\", she said><5\" wide>"),
        SAVED("a.csv", "text\nOne, two\n\"\"\nThree\n", "<One, two><><Three>"),
        SAVED("a.txt", "[1] A note\n{braces}\ntext, and more\n", "<[1] A note><{braces}><text, and more>"),
        SAVED("a.csv", "", ""),
    };
    check_rows(cases, COUNT(cases), NULL);
}

static void test_shapes(void **state) {
    (void)state;
    static const char pair[] = "< u:Q|a:A>< u:Q|a:B>";
#define ASKED "{\"role\":\"user\",\"content\":\"Q\"}"
#define SAID(text) "{\"role\":\"assistant\",\"content\":\"" text "\"}"
    const saved cases[] = {
        SAVED("a", "{\"instruction\":\"Q\",\"input\":\"I\",\"output\":\"A\",\"text\":\"T\"}", "< u:Q\n\nI|a:A>"),
        SAVED("a", "{\"instruction\":\"Q\",\"input\":null,\"response\":4.1}", "< u:Q|a:4.1>"),
        SAVED("a", "{\"input\":\"Q\",\"output\":42,\"system\":\"S\"}", "< s:S u:Q|a:42>"),
        SAVED("a", "{\"prompt\":\"Q\",\"question\":\"?\",\"context\":\"C\",\"completion\":\"A\"}", "< u:Q|a:A>"),
        SAVED("a", "System,Question,Answer\nS,Q,A\n,Q,A\n", "< s:S u:Q|a:A>< u:Q|a:A>"),
        SAVED("a", "{\"conversations\":[{\"from\":\"human\",\"value\":\"Q\"},{\"from\":\"gpt\",\"value\":\"A\"}]}",
              "<|u:Q a:A>"),
        SAVED("a.csv", "messages\n\"[{\"\"role\"\":\"\"User\"\",\"\"content\"\":\"\"Q\"\"}]\"", "<|u:Q>"),
        SAVED("a", "{\"prompt\":\"Q\",\"chosen\":\"A\",\"rejected\":\"B\"}", pair),
        SAVED("a", "{\"chosen\":[" ASKED "," SAID("A") "],\"rejected\":[" ASKED "," SAID("B") "]}", pair),
        SAVED("a", "{\"messages\":[" ASKED "],\"chosen\":" SAID("A") ",\"rejected\":" SAID("B") "}", pair),
        SAVED("a",
              "{\"chosen\":\"\\n\\nHuman: Q\\n\\nAssistant: A\",\"rejected\":\"\\n\\nHuman: Q\\n\\nAssistant: B\"}",
              pair),
        SAVED("a.csv", "prompt,chosen,rejected\nQ,\"[{\"\"role\"\":\"\"assistant\"\",\"\"content\"\":\"\"A\"\"}]\",B\n",
              pair),
        SAVED("a.csv", "prompt,completion\nQ,\"[{\"\"from\"\":1}]\"\n", "< u:Q|a:[{\"from\":1}]>"),
        SAVED("a.json", "[[{\"from\":\"human\",\"value\":\"Q\"},{\"from\":\"bard\",\"value\":\"A\"}]]", "<|u:Q a:A>"),
        SAVED("a", "{\"chosen\":\"Q A\",\"rejected\":\"Q B\"}", "<Q A><Q B>"),
    };
    check_rows(cases, COUNT(cases), NULL);

    data_options text = {.columns.of[COLUMN_TEXT] = "text"};
    check_rows(&SAVED("a.csv", "Saved,today\nid,text\n1,a\n", "<a>"), 1, &text);
    check_rows(&SAVED("a.csv", "Saved,today\n\nid,text\n1,a\n", "<a>"), 1, NULL);

    data_options named = {0};
    named.columns.of[COLUMN_PROMPT] = "frage";
    named.columns.of[COLUMN_COMPLETION] = "Prompt";
    check_rows(&SAVED("a.csv", "Titel\nFrage;prompt;answer\nQ;A;B\n", "< u:Q|a:A>"), 1, &named);
}

static void test_the_cause_is_named(void **state) {
    (void)state;
    const saved cases[] = {
        SAVED("a.jsonl", "\"a\"\r\n\r\n{\"a\":\r\n", "a.jsonl:3: not valid JSON"),
        SAVED("a.json", "[\n\"a\",\n\"b\"\n\"c\"]", "a.json:4: not valid JSON"),
        SAVED("piped", "[\n{\"text\": \"a\"},\n{\"te", "piped:3: not valid JSON"),
        SAVED("a.json", "[\"a\", 5]", "a.json:1: row 2: "),
        SAVED("a", "a\ncaf\xE9\n", "a:2: not UTF-8 text"),
        SAVED("a", "a\0\n\0", "UTF-16 without a byte-order mark"),
        SAVED("a", "\xFF\xFE\x61\0\x3D\xD8\n\0", "broken UTF-16"),
        SAVED("a", "PAR1\x15\0PAR1", "a is Parquet; convert it with: python"),
        SAVED("a", "PK\3\4", "save it as CSV"),
        SAVED("a.csv", "review\nGood\n", "a.csv:2: no known shape has the columns \"review\"; name them with --text"),
        SAVED("a.csv", "question,answer,response\nQ,A,B\n", "both \"answer\" and \"response\" could be the completion"),
        SAVED("a.csv", "says,kind\nOpen?,question\nHi,text\n", "a.csv:2: no known shape has the columns \"says\""),
        SAVED("a", "{\"conversations\":[{\"from\":\"function_call\",\"value\":\"f()\"}]}",
              "must be the JSON of a name"),
        SAVED("a.csv", "text,text\na,b\n", "a.csv:1: two columns are called \"text\""),
        SAVED("a.csv", "prompt,completion\nQ,A\nQ,Yes, free\n", "a.csv:3: more fields than the header has"),
        SAVED("a.csv", "prompt,completion\nQ,\"A\n\nQ,A\n", "a.csv:2: a quote is never closed"),
        SAVED("a.csv", "prompt,completion\nQ,\"A\" or B\nQ,\"C\"\n", "a.csv:2: a stray quote"),
        SAVED("a.csv", "prompt,completion\nQ,One\nand two\n", "a.csv:3: fewer fields than the header has"),
        SAVED("a", "{\"prompt\":null,\"completion\":\"A\"}", "\"prompt\" (null), \"completion\""),
        SAVED("a.json", "{\"prompt\":{\"0\":\"Q\",\"1\":\"R\"},\"completion\":{\"0\":\"A\",\"1\":\"B\"}}",
              "\"prompt\" holds a whole column"),
        SAVED("a.json", "{\"question\":[\"Q\",\"R\"],\"answer\":[\"A\",\"B\"]}", "\"question\" holds a whole column"),
        SAVED("a.csv", "prompt,chosen,rejected\nQ,\"[{'content': 'A', 'role': 'assistant'}]\",B\n",
              "a.csv:2: \"chosen\" holds messages as Python prints them"),
        SAVED("a.jsonl", "{\"chosen\":\"A\"}", "\"chosen\" needs \"rejected\""),
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        buffer got = {0};
        CHECK(read_all(cases[i], NULL, &got) != GESSO_OK && strstr(err.message, cases[i].want), "case %zu: %s", i,
              err.message);
        buffer_free(&got);
    }
}

static void test_files_of_objects(void **state) {
    char path[PATH_MAX];
    json_t *rows = NULL;
    scratch_file(path, state, "a.jsonl", "{}\n[1]\n", 7);
    CHECK_FAILS(data_read_objects(path, NULL, NULL, &rows, &err), GESSO_INVALID, "a.jsonl:2: each row must be");
    CHECK_FAILS(data_read_objects(*state, NULL, NULL, &rows, &err), GESSO_INVALID, "is a folder");
    CHECK_FAILS(data_read_objects("missing.jsonl", NULL, NULL, &rows, &err), GESSO_NOT_FOUND, "missing.jsonl");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_encodings_and_line_ends),
        cmocka_unit_test(test_formats),
        cmocka_unit_test(test_shapes),
        cmocka_unit_test(test_the_cause_is_named),
        cmocka_unit_test(test_files_of_objects),
    };
    return cmocka_run_group_tests(tests, scratch_make, scratch_remove);
}
