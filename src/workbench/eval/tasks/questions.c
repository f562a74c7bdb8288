/* The user's own questions. Each row is a conversation whose last turn is the answer that is expected. */
#include <math.h>

#include "base/size.h"
#include "workbench/data/example.h"
#include "workbench/eval/scorer_text.h"
#include "workbench/eval/task.h"

/* ---- Rows ---- */

/* An answer that is a JSON list of strings accepts any of them. NULL if memory runs out. */
static json_t *accepted_answers(const buffer *answer) {
    json_t *list = NULL;
    if (json_parse_if_valid(answer->data, answer->length, &list, NULL) != GESSO_OK) return NULL;
    bool strings = json_array_size(list) > 0;
    for (size_t i = 0; i < json_array_size(list); i++) strings &= json_string_length(json_array_get(list, i)) > 0;
    if (strings) return list;
    json_decref(list);
    return json_pack("[s%]", answer->data, answer->length);
}

static gesso_status add_question(const example *e, json_t *rows, gesso_error *err) {
    json_t *messages = e->side[0];
    size_t last = json_array_size(messages);
    while (last && !message_is_from(json_array_get(messages, last - 1), "assistant")) last--;
    buffer answer = {0};
    message_append_text(&answer, json_array_get(messages, last - 1));
    const bool complete = last >= 2 && !is_blank(slice_of_buffer(&answer));
    json_t *answers = complete && !answer.failed ? accepted_answers(&answer) : NULL;
    buffer_free(&answer);
    if (!complete) return error_set(err, GESSO_INVALID, "the row needs a question, and an answer in text");
    json_t *row = json_pack("{sO sO* so}", "messages", messages, "tools", e->tools, "answers", answers);
    while (json_array_size(messages) >= last) json_array_remove(messages, last - 1);
    return json_array_append_new(rows, row) == 0 ? GESSO_OK : error_no_memory(err);
}

gesso_status task_load_questions(data_file *file, const char *path, task_data *out, gesso_error *err) {
    *out = (task_data){.task = &task_questions, .rows = json_array(), .result.task = task_questions.name};
    gesso_status status = file->count ? GESSO_OK : error_set(err, GESSO_INVALID, "%s holds no rows", file->name);
    for (size_t i = 0; status == GESSO_OK && i < file->count; i++) {
        example e;
        status = example_read(file, i, &e, err);
        if (status == GESSO_OK) status = data_file_blame(file, i, add_question(&e, out->rows, err), err);
        example_free(&e);
    }
    TRY(status);
    return measurement_add_file(&out->result, path, path, err);
}

static json_t *ask(const task_run *run, const json_t *row) {
    (void)run;
    return json_pack("{sO sO*}", "messages", json_member(row, "messages"), "tools", json_member(row, "tools"));
}

/* ---- Verdicts ---- */

/* Without the space, quotes, stars and full stop around it. */
static slice bare(slice text) {
    for (size_t before = 0; before != text.length;) {
        before = text.length;
        text = stripped(stripped(stripped(slice_trimmed(text), '"', '"'), '*', '*'), ' ', '.');
    }
    return text;
}

/* For an answer such as "yes" or "B", a pattern of all the choices of its kind; else NULL. Such a word occurs in many
 * wrong replies too, so the first of the choices in the reply decides. */
static const char *choices_around(searcher *s, slice answer) {
    static const char *const kinds[][2] = {{"\\A(?i:yes|no)\\z", "\\b(?i:yes|no)\\b"},
                                           {"\\A(?i:true|false)\\z", "\\b(?i:true|false)\\b"},
                                           {"\\A[A-H]\\z", "\\b(?!A [a-z])[A-H]\\b"}};
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (search(s, answer, kinds[i][0], NULL).count) return kinds[i][1];
    return NULL;
}

static bool gives(searcher *s, slice reply, slice whole_answer) {
    const slice answer = bare(whole_answer).length ? bare(whole_answer) : slice_trimmed(whole_answer);
    const double number = answer_number(s, answer);
    if (!isnan(number)) return fabs(final_number(s, reply) - number) <= 1e-9 * fabs(number);
    const char *choices = choices_around(s, answer);
    if (choices) {
        const matches found = search(s, reply, choices, NULL);
        return found.count && equal_in_any_case(s, found.first, answer);
    }
    /* Whole words, in the scripts that put spaces between them. */
#define LETTER "[\\p{Latin}\\p{Greek}\\p{Cyrillic}0-9]"
    return search_literal(s, reply, "(?i)(?:(?<!" LETTER ")|(?!" LETTER "))", answer,
                          "(?:(?<!" LETTER ")|(?!" LETTER "))")
        .count;
}

static gesso_status judge(const json_t *row, const json_t *reply, json_t **verdict, gesso_error *err) {
    const slice text = slice_of_json(json_member(reply, "reply"));
    json_t *answers = json_member(row, "answers");
    searcher s = {0};
    bool correct = false, exact = false;
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const slice answer = slice_of_json(json_array_get(answers, i));
        exact |= bare(text).length && equal_in_any_case(&s, bare(text), bare(answer));
        correct |= exact || gives(&s, text, answer);
    }
    TRY(searcher_status(&s, err));
    return json_give(json_pack("{sb sb sO}", "correct", correct, "exact", exact, "expected", answers), verdict, err);
}

static json_t *summarize(const json_t *verdicts) {
    return json_pack("{sf}", "exact_pct", percent_true(verdicts, "exact"));
}

const task task_questions = {
    .name = "questions",
    .default_n = SIZE_MAX,
    .max_tokens = 512,
    .ask = ask,
    .judge = judge,
    .summarize = summarize,
};
