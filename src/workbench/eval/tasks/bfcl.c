/* BFCL, the Berkeley Function Calling Leaderboard's "simple" set: one function is offered, and one call is expected. */

#include "base/size.h"
#include "workbench/eval/replies.h"
#include "workbench/eval/scorer_text.h"
#include "workbench/eval/task.h"

/* ---- Rows ---- */

/* The set's schemas name Python's types. */
static bool rename_types(json_t *schema) {
    static const char *const names[][2] = {
        {"dict", "object"}, {"float", "number"}, {"tuple", "array"}, {"any", "string"}};
    bool ok = true;
    json_t *type = json_member(schema, "type"), *member = NULL;
    for (size_t i = 0; i < COUNT(names); i++)
        if (json_is_text(type, names[i][0])) ok = json_string_set(type, names[i][1]) == 0;
    const char *name = NULL;
    json_object_foreach (json_member(schema, "properties"), name, member) ok &= rename_types(member);
    return ok && (!json_member(schema, "items") || rename_types(json_member(schema, "items")));
}

static gesso_status check_answer(json_t *row, void *by_id, gesso_error *err) {
    TRY(row_needs(row, "id", JSON_STRING, err));
    json_t *call = json_array_get(json_member(row, "ground_truth"), 0), *accepted = NULL;
    json_t *arguments = json_object_iter_value(json_object_iter(call));
    bool sound = json_object_size(call) == 1 && json_is_object(arguments);
    const char *name = NULL;
    json_object_foreach (arguments, name, accepted) sound &= json_is_array(accepted);
    if (!sound) return error_set(err, GESSO_INVALID, "\"ground_truth\" must be [{NAME: {ARGUMENT: [values]}}]");
    return json_object_set(by_id, json_text_or_null(row, "id"), call) == 0 ? GESSO_OK : error_no_memory(err);
}

static json_t *first_turn(const json_t *row) { return json_array_get(json_member(row, "question"), 0); }

/* Adds the row's `expected` call. */
static gesso_status check_question(json_t *row, void *by_id, gesso_error *err) {
    TRY(row_needs(row, "id", JSON_STRING, err));
    const json_t *messages = first_turn(row), *functions = json_member(row, "function");
    if (!json_array_size(messages)) return error_set(err, GESSO_INVALID, "\"question\" must be [[{role, content}]]");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        TRY(row_needs(json_array_get(messages, i), "role", JSON_STRING, err));
        TRY(row_needs(json_array_get(messages, i), "content", JSON_STRING, err));
    }
    if (!json_array_size(functions)) return error_set(err, GESSO_INVALID, "\"function\" must list a function");
    for (size_t i = 0; i < json_array_size(functions); i++) {
        TRY(row_needs(json_array_get(functions, i), "name", JSON_STRING, err));
        if (!rename_types(json_member(json_array_get(functions, i), "parameters"))) return error_no_memory(err);
    }
    const char *id = json_text_or_null(row, "id");
    json_t *call = json_object_get(by_id, id);
    if (!call) return error_set(err, GESSO_INVALID, "the file in possible_answer has no row with the id \"%.80s\"", id);
    return json_object_set(row, "expected", call) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status load(task_data *data, gesso_error *err) {
    json_t *by_id = json_object(), *answers = NULL;
    gesso_status status = task_read(data, data->task->files[1].name, check_answer, by_id, &answers, err);
    if (status == GESSO_OK)
        status = task_read(data, data->task->files[0].name, check_question, by_id, &data->rows, err);
    json_decref(answers);
    json_decref(by_id);
    return status;
}

/* ---- Asking ---- */

/* For a template that knows no tools, the last message describes them. */
static json_t *ask_in_words(const json_t *row) {
    json_t *messages = json_deep_copy(first_turn(row)), *last = json_array_get(messages, json_array_size(messages) - 1);
    const slice question = slice_of_json(json_member(last, "content"));
    buffer text = {0};
    buffer_append_string(&text, "You can call these functions:\n");
    append_json(&text, json_incref(json_member(row, "function")));
    buffer_append_string(&text,
                         "\nTo call one, reply with <tool_call>{\"name\": ..., \"arguments\": {...}}</tool_call>\n\n");
    buffer_append(&text, question.text, question.length);
    const bool ok = !text.failed && json_object_set_new(last, "content", json_stringn(text.data, text.length)) == 0;
    json_t *chat = ok ? json_pack("{sO}", "messages", messages) : NULL;
    buffer_free(&text);
    json_decref(messages);
    return chat;
}

static json_t *ask(const task_run *run, const json_t *row) {
    if (!run->takes_tools) return ask_in_words(row);
    const json_t *functions = json_member(row, "function");
    json_t *tools = json_array();
    for (size_t i = 0; i < json_array_size(functions); i++)
        json_push(&tools, json_pack("{ss sO}", "type", "function", "function", json_array_get(functions, i)));
    return json_pack("{sO so}", "messages", first_turn(row), "tools", tools);
}

/* ---- Judging ---- */

static bool members_match(searcher *s, json_t *given, json_t *accepted);

static bool value_matches(searcher *s, json_t *given, json_t *wanted) {
    if (json_is_string(given) && json_is_string(wanted))
        return equal_in_any_case(s, slice_trimmed(slice_of_json(given)), slice_trimmed(slice_of_json(wanted)));
    if (json_is_string(given)) { /* it may spell the value out */
        const slice text = slice_trimmed(slice_of_json(given));
        if (json_is_boolean(wanted))
            return equal_in_any_case(s, text, slice_of(json_is_true(wanted) ? "true" : "false"));
        json_t *parsed = NULL;
        json_parse_if_valid(text.text, text.length, &parsed, &s->error);
        const bool same = parsed && !json_is_string(parsed) && value_matches(s, parsed, wanted);
        json_decref(parsed);
        return same;
    }
    if (json_is_number(wanted)) return json_is_number(given) && json_number_value(given) == json_number_value(wanted);
    if (json_is_object(wanted)) return members_match(s, given, wanted);
    if (!json_is_array(wanted)) return json_equal(given, wanted);
    bool same = json_is_array(given) && json_array_size(given) == json_array_size(wanted);
    for (size_t i = 0; same && i < json_array_size(wanted); i++)
        same = value_matches(s, json_array_get(given, i), json_array_get(wanted, i));
    return same;
}

/* `given` is NULL if it was left out, which an accepted "" allows. */
static bool is_accepted(searcher *s, json_t *given, json_t *values) {
    if (!json_is_array(values)) return given && value_matches(s, given, values);
    for (size_t i = 0; i < json_array_size(values); i++) {
        json_t *value = json_array_get(values, i);
        if (given ? value_matches(s, given, value) : json_is_string(value) && !json_string_length(value)) return true;
    }
    return false;
}

static bool members_match(searcher *s, json_t *given, json_t *accepted) {
    bool same = json_is_object(given);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (given, name, value) same = same && json_object_get(accepted, name);
    json_object_foreach (accepted, name, value) same = same && is_accepted(s, json_object_get(given, name), value);
    return same;
}

typedef struct {
    json_t *calls;
    bool failed;
} call_list;

static void keep_call(void *context, reply_part part, const char *text, size_t length, const char *name) {
    call_list *list = context;
    if (part == REPLY_CALL) list->failed |= !append_tool_call(list->calls, name, text, length);
}

/* The reply's first call, which the caller owns; NULL if it has none. A model that was asked in words has no notation
 * of its own, so its call is still in the text. */
static gesso_status first_call(const json_t *reply, json_t **out, gesso_error *err) {
    if ((*out = json_incref(json_array_get(json_member(reply, "tool_calls"), 0)))) return GESSO_OK;
    const slice text = slice_of_json(json_member(reply, "reply"));
    call_list list = {.calls = json_array()};
    reply_parser *parser =
        reply_parser_new((reply_format){.calls = CALLS_JSON}, "", 0, NULL, (reply_sink){&list, keep_call});
    const bool ok = parser && reply_parser_feed(parser, text.text, text.length) && reply_parser_finish(parser);
    reply_parser_free(parser);
    if (ok && !list.failed) *out = json_incref(json_array_get(list.calls, 0));
    json_decref(list.calls);
    return ok && !list.failed ? GESSO_OK : error_no_memory(err);
}

enum { NO_CALL, WRONG_NAME, WRONG_ARGS, FAULTS };
static const char *const faults[FAULTS] = {"no_call", "wrong_name", "wrong_args"};

static gesso_status judge(const json_t *row, const json_t *reply, json_t **verdict, gesso_error *err) {
    json_t *call = NULL, *expected = json_member(row, "expected");
    TRY(first_call(reply, &call, err));
    const slice name = slice_of_json(json_member(call, "name"));
    json_t *accepted = json_get_sized(expected, name.text, name.length);
    searcher s = {0};
    const char *fault = !call                                                          ? faults[NO_CALL]
                        : !accepted                                                    ? faults[WRONG_NAME]
                        : !members_match(&s, json_member(call, "arguments"), accepted) ? faults[WRONG_ARGS]
                                                                                       : NULL;
    json_decref(call);
    TRY(searcher_status(&s, err));
    return json_give(json_pack("{sb sO* ss? sO}", "correct", !fault, "id", json_member(row, "id"), "fault", fault,
                               "expected", expected),
                     verdict, err);
}

static json_t *summarize(const json_t *verdicts) {
    json_int_t counts[FAULTS] = {0};
    for (size_t i = 0; i < json_array_size(verdicts); i++) {
        const json_t *fault = json_member(json_array_get(verdicts, i), "fault");
        for (size_t kind = 0; kind < FAULTS; kind++) counts[kind] += json_is_text(fault, faults[kind]);
    }
    return json_pack("{sI sI sI}", faults[NO_CALL], counts[NO_CALL], faults[WRONG_NAME], counts[WRONG_NAME],
                     faults[WRONG_ARGS], counts[WRONG_ARGS]);
}

#define PUBLISHED(name)                                                                                                \
    { name, "/datasets/gorilla-llm/Berkeley-Function-Calling-Leaderboard/resolve/main/" name }

const task task_bfcl = {
    .name = "bfcl",
    .files = {PUBLISHED("BFCL_v3_simple.json"), PUBLISHED("possible_answer/BFCL_v3_simple.json")},
    .default_n = 200,
    .max_tokens = 512,
    .load = load,
    .ask = ask,
    .judge = judge,
    .summarize = summarize,
};
