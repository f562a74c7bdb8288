/* IFEval: prompts with instructions that a program can check. A reply is right if it strictly meets them all. */
#include "base/size.h"
#include "workbench/eval/task.h"
#include "workbench/eval/tasks/instructions.h"

static gesso_status check_row(json_t *row, void *context, gesso_error *err) {
    (void)context;
    TRY(row_needs(row, "prompt", JSON_STRING, err));
    const json_t *ids = json_member(row, "instruction_id_list"), *arguments = json_member(row, "kwargs");
    if (!json_array_size(ids) || json_array_size(ids) != json_array_size(arguments))
        return error_set(err, GESSO_INVALID, "\"instruction_id_list\" and \"kwargs\" must be lists of one length");
    for (size_t i = 0; i < json_array_size(ids); i++)
        TRY(instruction_check(slice_of_json(json_array_get(ids, i)).text, json_array_get(arguments, i), err));
    return GESSO_OK;
}

static gesso_status load(task_data *data, gesso_error *err) {
    return task_read(data, data->task->files->name, check_row, NULL, &data->rows, err);
}

static json_t *ask(const task_run *run, const json_t *row) {
    (void)run;
    return json_pack("{s[{ss sO}]}", "messages", "role", "user", "content", json_member(row, "prompt"));
}

/* ---- Judging ---- */

static slice without_first_line(slice text) {
    slice_next(&text, '\n');
    return text;
}

static slice without_last_line(slice text) {
    const char *end = memrchr(text.text, '\n', text.length);
    return (slice){text.text, end ? (size_t)(end - text.text) : 0};
}

/* The loose reading forgives an opening line, a closing line and Markdown's stars. */
static bool is_met_loosely(searcher *s, const char *id, const json_t *arguments, slice reply) {
    const slice forms[] = {reply, slice_trimmed(without_first_line(reply)), slice_trimmed(without_last_line(reply)),
                           slice_trimmed(without_last_line(without_first_line(reply)))};
    bool met = false;
    buffer plain = {0};
    for (const slice *form = forms; !met && form < forms + COUNT(forms); form++) {
        buffer_truncate(&plain, 0);
        for (size_t i = 0; i < form->length; i++)
            if (form->text[i] != '*') buffer_append_byte(&plain, form->text[i]);
        met = instruction_is_met(s, id, arguments, *form) ||
              instruction_is_met(s, id, arguments, slice_of_buffer(&plain));
    }
    if (plain.failed) error_record(&s->error, GESSO_NO_MEMORY, "out of memory");
    buffer_free(&plain);
    return met;
}

static gesso_status judge(const json_t *row, const json_t *reply, json_t **verdict, gesso_error *err) {
    const slice text = slice_of_json(json_member(reply, "reply"));
    const json_t *ids = json_member(row, "instruction_id_list");
    json_t *results = json_array();
    searcher s = {0};
    bool all_strict = true, all_loose = true;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const char *id = json_string_value(json_array_get(ids, i));
        const json_t *arguments = json_array_get(json_member(row, "kwargs"), i);
        const bool strict = instruction_is_met(&s, id, arguments, text);
        const bool loose = strict || is_met_loosely(&s, id, arguments, text);
        all_strict &= strict;
        all_loose &= loose;
        json_push(&results, json_pack("{ss sb sb}", "id", id, "strict", strict, "loose", loose));
    }
    TRY(json_keep_if_ok(searcher_status(&s, err), &results));
    return json_give(json_pack("{sb sb sO* so}", "correct", all_strict, "loose", all_loose, "key",
                               json_member(row, "key"), "instructions", results),
                     verdict, err);
}

/* ---- Figures ---- */

static json_t *rate_of(const json_t *results, const char *id) {
    json_t *own = json_array(), *result;
    size_t i;
    json_array_foreach (results, i, result)
        if (json_is_text(json_member(result, "id"), id)) json_push(&own, json_incref(result));
    json_t *rate = own ? json_pack("{sI sf sf}", "n", (json_int_t)json_array_size(own), "pct",
                                   percent_true(own, "strict"), "loose_pct", percent_true(own, "loose"))
                       : NULL;
    json_decref(own);
    return rate;
}

static json_t *summarize(const json_t *verdicts) {
    json_t *results = json_array(), *rates = json_object(), *item;
    size_t i;
    int failed = 0;
    json_array_foreach (verdicts, i, item) failed |= json_array_extend(results, json_member(item, "instructions"));
    json_array_foreach (results, i, item) {
        const char *id = json_text(item, "id");
        if (!json_object_get(rates, id)) failed |= json_object_set_new(rates, id, rate_of(results, id));
    }
    json_t *figures = json_pack("{sf sf sf sO}", "loose_pct", percent_true(verdicts, "loose"), "instruction_pct",
                                percent_true(results, "strict"), "instruction_loose_pct",
                                percent_true(results, "loose"), "by_instruction", failed ? NULL : rates);
    json_decref(results);
    json_decref(rates);
    return figures;
}

const task task_ifeval = {
    .name = "ifeval",
    .files = {{"ifeval.jsonl",
               "/datasets/google/IFEval/resolve/966cd89545d6b6acfd7638bc708b98261ca58e84/ifeval_input_data.jsonl"}},
    .default_n = SIZE_MAX,
    .max_tokens = 1280,
    .load = load,
    .ask = ask,
    .judge = judge,
    .summarize = summarize,
};
