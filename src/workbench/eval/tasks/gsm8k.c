/* GSM8K, 3-shot: the model writes a reply whose final number must be right. */
#include "workbench/eval/scorer_text.h"

#include <math.h>

#include "workbench/eval/task.h"

enum { SHOTS = 3 };

#define NUMBER "-?[0-9][0-9,]*(?:\\.[0-9]+)?"
#define AFTER_MARK "(?s)####.*?\\K" NUMBER
#define IN_A_BOX "\\\\boxed\\{[^}]*?\\K" NUMBER

static const char next_question[] = "\nQ:";

/* Parses a number without strtod, which follows the program's locale. NaN if there is none. */
static double value_of(slice number) {
    if (!number.text) return NAN;
    const double sign = take_prefix(&number, "-") ? -1 : 1;
    double digits = 0, divisor = 1;
    bool fraction = false;
    for (const char *c = number.text; c < number.text + number.length; c++) {
        fraction |= *c == '.';
        if (*c == '.' || *c == ',') continue;
        digits = digits * 10 + (*c - '0');
        if (fraction) divisor *= 10;
    }
    return sign * digits / divisor;
}

double answer_number(searcher *s, slice answer) {
    const slice alone =
        search(s, answer, "\\A-?(?:0|[1-9][0-9]{0,14}|[1-9][0-9]{0,2}(?:,[0-9]{3})+)(?:\\.[0-9]+)?\\z", NULL).first;
    return value_of(alone.text ? alone : search(s, answer, "####\\s*\\K" NUMBER "(?=\\s*\\z)", NULL).first);
}

double final_number(searcher *s, slice reply) {
    slice number = search(s, reply, AFTER_MARK, NULL).first;
    if (!number.text) number = search(s, reply, IN_A_BOX, NULL).last;
    return value_of(number.text ? number : search(s, reply, NUMBER, NULL).last);
}

static double expected_of(searcher *s, const json_t *row) {
    return value_of(search(s, slice_of_json(json_member(row, "answer")), AFTER_MARK, NULL).last);
}

static gesso_status check_row(json_t *row, void *context, gesso_error *err) {
    (void)context;
    TRY(row_needs(row, "question", JSON_STRING, err));
    TRY(row_needs(row, "answer", JSON_STRING, err));
    searcher s = {0};
    const double expected = expected_of(&s, row);
    TRY(searcher_status(&s, err));
    return isfinite(expected) ? GESSO_OK : error_set(err, GESSO_INVALID, "\"answer\" must end in \"#### NUMBER\"");
}

static gesso_status load(task_data *data, gesso_error *err) {
    TRY(task_read(data, data->task->files[0].name, check_row, NULL, &data->rows, err));
    const gesso_status status = task_read(data, data->task->files[1].name, check_row, NULL, &data->examples, err);
    return status == GESSO_NOT_FOUND ? GESSO_OK : status;
}

static void append_question(buffer *out, const json_t *row) {
    const slice question = slice_of_json(json_member(row, "question"));
    buffer_append_string(out, "Q: ");
    buffer_append(out, question.text, question.length);
    buffer_append_string(out, "\nA:");
}

/* A worked answer has notes for a calculator, such as <<2*3=6>>. */
static void append_without_notes(buffer *out, slice answer) {
    while (answer.text) {
        const slice whole = answer, prose = take_piece(&answer, "<<");
        if (answer.text) take_piece(&answer, ">>");
        buffer_append(out, whole.text, answer.text ? prose.length : whole.length);
    }
}

static json_t *ask(const task_run *run, const json_t *row) {
    buffer text = {0};
    for (size_t i = 0; i < SHOTS && i < json_array_size(run->data->examples); i++) {
        const json_t *example = json_array_get(run->data->examples, i);
        append_question(&text, example);
        buffer_append_byte(&text, ' ');
        append_without_notes(&text, slice_of_json(json_member(example, "answer")));
        buffer_append_string(&text, "\n\n");
    }
    append_question(&text, row);
    return chat_of_question(&text);
}

static gesso_status judge(const json_t *row, const json_t *reply, json_t **verdict, gesso_error *err) {
    slice whole = slice_of_json(json_member(reply, "reply"));
    const slice text = take_piece(&whole, next_question);
    searcher s = {0};
    const double predicted = final_number(&s, text), expected = expected_of(&s, row);
    TRY(searcher_status(&s, err));
    return json_give(json_pack("{sb sf so?}", "correct", fabs(predicted - expected) < 1e-3, "expected", expected,
                               "predicted", json_real(predicted)),
                     verdict, err);
}

/* The files come from GitHub, because the Hub's copy is Parquet. */
#define PUBLISHED "/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/"

const task task_gsm8k = {
    .name = "gsm8k",
    .files = {{"gsm8k.jsonl", PUBLISHED "test.jsonl", true}, {"gsm8k_train.jsonl", PUBLISHED "train.jsonl", true}},
    .default_n = 1000,
    .max_tokens = 512,
    .stop = next_question,
    .load = load,
    .ask = ask,
    .judge = judge,
};
