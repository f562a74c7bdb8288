/* The templates that have the served model write the exchanges. It is asked for one thing at a time, which even a small
 * model can give without a format to be parsed. */
#include <string.h>

#include "base/utf8.h"
#include "workbench/jobs/dataset/template.h"

/* Of one instruction or passage. */
typedef struct {
    size_t line;
    slice passage;      /* the system turn of its rows; empty for none */
    buffer request;     /* for another user turn; those that have come are added to it */
    size_t wanted;      /* rows */
    double first, last; /* the job's progress before and after */
} source;

/* Takes the messages. *out is trimmed, and NULL if the reply is empty. */
static gesso_status ask(const dataset *d, json_t *messages, json_t **out, gesso_error *err) {
    const job_model *model = &d->run->model;
    buffer reply = {0};
    const gesso_status status =
        messages ? model->ask(model->context, messages, d->run->cancelled, &reply, err) : error_no_memory(err);
    const slice text = slice_trim(slice_of_buffer(&reply));
    *out = status == GESSO_OK && text.length ? slice_json(text) : NULL;
    buffer_free(&reply);
    json_decref(messages);
    return status;
}

static json_t *exchange_json(const source *s, json_t *question, json_t *answer) {
    return messages_json(s->passage.length ? slice_json(s->passage) : NULL, json_incref(question), json_incref(answer));
}

/* `seen` is the set of the source's questions so far. */
static gesso_status add_row(dataset *d, source *s, json_t *seen, gesso_error *err) {
    if (s->request.failed || !seen) return error_no_memory(err);
    json_t *question = NULL, *answer = NULL;
    gesso_status status = ask(d, messages_json(NULL, json_string(s->request.data), NULL), &question, err);
    const char *text = json_string_value(question);
    if (text && !json_object_get(seen, text)) {
        buffer_printf(&s->request, "%s\n- %s", json_object_size(seen) ? "" : "\n\nIt must differ from these:", text);
        json_object_set_new(seen, text, json_true());
        status = ask(d, exchange_json(s, question, NULL), &answer, err);
    }
    if (answer)
        status = dataset_add_messages(d, exchange_json(s, question, answer), err);
    else if (status == GESSO_OK)
        dataset_skip(d, s->line, "the model repeated itself, wrote nothing, or ran out of tokens");
    json_decref(question);
    json_decref(answer);
    return status;
}

/* Frees the source's request. */
static gesso_status add_rows(dataset *d, source *s, gesso_error *err) {
    json_t *seen = json_object();
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < s->wanted; i++) {
        char message[64];
        snprintf(message, sizeof message, "%zu rows so far", d->rows);
        job_stage(d->run, "generate", s->first + (s->last - s->first) * (double)i / (double)s->wanted, message);
        status = add_row(d, s, seen, err);
    }
    json_decref(seen);
    buffer_free(&s->request);
    return status;
}

static source source_at(slice whole, slice part, size_t line, size_t wanted) {
    const double first = (double)(part.text - whole.text) / (double)whole.length;
    return (source){
        .line = line, .wanted = wanted, .first = first, .last = first + (double)part.length / (double)whole.length};
}

gesso_status dataset_by_self_instruction(dataset *d, gesso_error *err) {
    reader text = dataset_reader(d, "instructions");
    const slice whole = {text.rest, strlen(text.rest)};
    for (slice line; read_line(&text, &line);) {
        line = slice_trim(line);
        if (!line.length) continue;
        source s = source_at(whole, line, text.line, (size_t)json_number(d->inputs, "variants"));
        buffer_printf(
            &s.request,
            "Here is an instruction that someone gave an assistant:\n\n%.*s\n\nWrite one new instruction of the "
            "same kind, on another subject. Reply with that instruction alone, and do not carry it out.",
            (int)line.length, line.text);
        TRY(add_rows(d, &s, err));
    }
    return GESSO_OK;
}

static bool has_characters(slice s, size_t least) {
    return !least || utf8_offset(s.text, s.length, least - 1) < s.length;
}

/* Whole paragraphs, until there are enough characters. It also takes a rest that is too short to stand alone. */
static bool read_passage(reader *text, const char *end, size_t least, slice *passage) {
    if (!read_paragraph(text, passage)) return false;
    const size_t first_line = text->line;
    for (slice next; !(has_characters(*passage, least) &&
                       has_characters(slice_trim((slice){text->rest, (size_t)(end - text->rest)}), least)) &&
                     read_paragraph(text, &next);)
        passage->length = (size_t)(next.text + next.length - passage->text);
    text->line = first_line;
    return true;
}

gesso_status dataset_from_documents(dataset *d, gesso_error *err) {
    reader text = dataset_reader(d, "documents");
    const slice whole = {text.rest, strlen(text.rest)};
    const size_t least = (size_t)json_number(d->inputs, "min_chunk_chars");
    for (slice passage; read_passage(&text, whole.text + whole.length, least, &passage);) {
        if (!has_characters(passage, least))
            return error_set(err, GESSO_INVALID, "documents has fewer than min_chunk_chars (%zu) characters", least);
        source s = source_at(whole, passage, text.line, (size_t)json_number(d->inputs, "questions_per_chunk"));
        s.passage = passage;
        buffer_printf(&s.request,
                      "Here is a passage:\n\n%.*s\n\nWrite one question that this passage answers. Reply with that "
                      "question alone, and do not answer it.",
                      (int)passage.length, passage.text);
        TRY(add_rows(d, &s, err));
    }
    return GESSO_OK;
}
