/* MMLU, 5-shot: the answer is whichever of the four letters has the highest logprob. */
#include <math.h>
#include <stdlib.h>

#include "api/chat/chat_model.h"
#include "base/size.h"
#include "runtime/decode/score.h"
#include "runtime/engine/bulk.h"
#include "runtime/sample/shuffle.h"
#include "workbench/eval/scorer_text.h"
#include "workbench/eval/task.h"

enum {
    CHOICES = 4,
    SHOTS = 5,
    WINDOW = 8, /* questions queued at once: enough to fill a batch once the examples are in the prefix cache */
};

static const char letters[CHOICES + 1] = "ABCD";

static const json_t *subject_of(const json_t *row) { return json_member(row, "subject"); }
static size_t answer_of(const json_t *row) { return (size_t)json_figure(row, "answer"); }

static gesso_status check_row(json_t *row, void *context, gesso_error *err) {
    (void)context;
    TRY(row_needs(row, "question", JSON_STRING, err));
    TRY(row_needs(row, "subject", JSON_STRING, err));
    const json_t *choices = json_member(row, "choices"), *answer = json_member(row, "answer");
    for (size_t i = 0; i < CHOICES; i++)
        if (json_array_size(choices) != CHOICES || !json_is_string(json_array_get(choices, i)))
            return error_set(err, GESSO_INVALID, "\"choices\" must be a list of %d strings", CHOICES);
    const double index = json_is_number(answer) ? json_number_value(answer) : -1;
    if (index >= 0 && index < CHOICES && index == floor(index)) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "\"answer\" must be 0, 1, 2 or 3");
}

static gesso_status load(task_data *data, gesso_error *err) {
    gesso_status status = task_read(data, "mmlu_test.jsonl", check_row, NULL, &data->rows, err);
    if (status == GESSO_OK) status = task_read(data, "mmlu_dev.jsonl", check_row, NULL, &data->examples, err);
    if (status != GESSO_NOT_FOUND) return status;
    return error_set(err, status,
                     "%s lacks mmlu_test.jsonl or mmlu_dev.jsonl. MMLU is published as Parquet, so write them there "
                     "with: python -c \"import datasets; [datasets.load_dataset('cais/mmlu', 'all', split=s)"
                     ".to_json(f'mmlu_{s}.jsonl') for s in ('test', 'dev')]\"",
                     data->folder);
}

/* ---- Choosing rows ---- */

static int compare_subjects(const json_t *rows, size_t a, size_t b) {
    return strcmp(json_string_value(subject_of(json_array_get(rows, a))),
                  json_string_value(subject_of(json_array_get(rows, b))));
}

static int by_subject_then_place(const void *left, const void *right, void *rows) {
    const size_t a = *(const size_t *)left, b = *(const size_t *)right;
    const int order = compare_subjects(rows, a, b);
    return order ? order : (a > b) - (a < b);
}

/* Samples an equal share of each subject. The picked indices rise, so the rows can be compacted in place. */
static gesso_status choose_rows(task_run *run, size_t n, gesso_error *err) {
    json_t *rows = run->data->rows;
    const size_t total = json_array_size(rows);
    const uint32_t seed = (uint32_t)run->options->request.seed;
    size_t *chosen = run->chosen, *picked = calloc(total, sizeof *picked), subjects = 1, kept = 0;
    if (!picked) return error_no_memory(err);
    for (size_t i = 0; i < total; i++) chosen[i] = i;
    qsort_r(chosen, total, sizeof *chosen, by_subject_then_place, rows);
    for (size_t i = 1; i < total; i++) subjects += compare_subjects(rows, chosen[i - 1], chosen[i]) != 0;

    for (size_t start = 0, end = 0; start < total; start = end) {
        while (end < total && compare_subjects(rows, chosen[start], chosen[end]) == 0) end++;
        const size_t share = pick(end - start, size_max(n / subjects, 1), seed, picked);
        for (size_t i = 0; i < share; i++) chosen[kept++] = chosen[start + picked[i]];
    }
    run->count = pick(kept, n, seed, picked);
    for (size_t i = 0; i < run->count; i++) chosen[i] = chosen[picked[i]];
    free(picked);
    return GESSO_OK;
}

/* ---- Prompts ---- */

static void append_question(buffer *out, const json_t *row) {
    const slice question = slice_trimmed(slice_of_json(json_member(row, "question")));
    buffer_append(out, question.text, question.length);
    for (size_t i = 0; i < CHOICES; i++) {
        const slice choice = slice_of_json(json_array_get(json_member(row, "choices"), i));
        buffer_printf(out, "\n%c. ", letters[i]);
        buffer_append(out, choice.text, choice.length);
    }
    buffer_append_string(out, "\nAnswer:");
}

static void append_prompt(buffer *out, const json_t *examples, const json_t *row) {
    buffer_append_string(out, "The following are multiple choice questions (with answers) about ");
    for (const char *c = json_string_value(subject_of(row)); *c; c++) buffer_append(out, *c == '_' ? " " : c, 1);
    buffer_append_string(out, ".\n\n");
    for (size_t i = 0, shots = 0; i < json_array_size(examples) && shots < SHOTS; i++) {
        const json_t *example = json_array_get(examples, i);
        if (!json_equal(subject_of(example), subject_of(row))) continue;
        append_question(out, example);
        buffer_printf(out, " %c\n\n", letters[answer_of(example)]);
        shots++;
    }
    append_question(out, row);
}

/* ---- Scoring ---- */

typedef struct {
    prompt prompt;
    float logprobs[CHOICES];
} open_question;

typedef struct {
    task_run *run;
    int32_t letter_ids[CHOICES];
    open_question open[WINDOW];
} mmlu_job;

static const json_t *row_of(const task_run *run, size_t item) {
    return json_array_get(run->data->rows, run->chosen[item]);
}

static gesso_status start_item(void *context, size_t item, const decoder_model *m, const listener *to, decoder **out,
                               gesso_error *err) {
    mmlu_job *job = context;
    open_question *q = &job->open[item % WINDOW];
    prompt *p = &q->prompt;
    prompt_free(p);
    append_prompt(&p->text, job->run->data->examples, row_of(job->run, item));
    if (p->text.failed) return error_no_memory(err);
    TRY(prompt_from_text(job->run->options->model, p->text.data, p->text.length, p, err));
    /* The prompt stays in the prefix cache, because the questions of a subject differ only after its examples. */
    const score_request request = {.tokens = p->tokens.ids,
                                   .count = p->tokens.count,
                                   .first_row = p->tokens.count - 1,
                                   .logprobs = {.id_count = CHOICES, .ids = job->letter_ids, .of_ids = q->logprobs},
                                   .keep = true};
    const gesso_status status = score_new(m, &request, to, out, err);
    if (status != GESSO_OK) error_prefix(err, "row %zu", job->run->chosen[item] + 1);
    return status;
}

static gesso_status take_item(void *context, size_t item, const gesso_end *end, gesso_error *err) {
    (void)end;
    const mmlu_job *job = context;
    const open_question *q = &job->open[item % WINDOW];
    const json_t *row = row_of(job->run, item);
    const float *l = q->logprobs;
    size_t best = 0;
    for (size_t i = 1; i < CHOICES; i++)
        if (l[i] > l[best]) best = i;
    json_t *exchange = json_pack("{ss% ss# s[ffff]}", "prompt", q->prompt.text.data, q->prompt.text.length, "reply",
                                 &letters[best], 1, "logprobs", l[0], l[1], l[2], l[3]);
    json_t *verdict = json_pack("{sb sO ss#}", "correct", best == answer_of(row), "subject", subject_of(row),
                                "expected", &letters[answer_of(row)], 1);
    const gesso_status status = task_finish_item(job->run, item, exchange, verdict, err);
    json_decref(exchange);
    return status;
}

static gesso_status find_letters(const tokenizer *t, int32_t ids[CHOICES], gesso_error *err) {
    token_list tokens = {0};
    gesso_status status = GESSO_OK;
    for (size_t i = 0; i < CHOICES && status == GESSO_OK; i++) {
        status = tokenizer_encode(t, (const char[]){' ', letters[i]}, 2, false, &tokens, err);
        ids[i] = tokens.count ? tokens.ids[tokens.count - 1] : NO_TOKEN;
    }
    free(tokens.ids);
    return status;
}

static gesso_status score(task_run *run, size_t n, gesso_error *err) {
    const gesso_model *model = run->options->model;
    mmlu_job job = {.run = run};
    TRY(choose_rows(run, n, err));
    TRY(find_letters(model->tokenizer, job.letter_ids, err));
    const gesso_status status =
        bulk_run(model->engine, &(bulk_job){run->count, WINDOW, &job, start_item, take_item, run->options->watch}, err);
    for (size_t i = 0; i < WINDOW; i++) prompt_free(&job.open[i].prompt);
    return status;
}

const task task_mmlu = {.name = "mmlu", .default_n = 1000, .load = load, .score = score};
