/* gesso rerank: documents in the order of their relevance to a query, as /v1/rerank gives them. */
#include <string.h>

#include "apps/cli/command.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "apps/cli/text_list.h"
#include "apps/server/protocols/rerank.h"

typedef struct {
    const char *const *documents;
    size_t document_count;
    const char *input;
    size_t top_n;
    bool truncate, json;
} rerank_options;

#define OPTION(member) offsetof(rerank_options, member)
static const setting rows[] = {
    {"document", SETTING_TEXTS, OPTION(documents), "TEXT", "a text to rank (repeatable)"},
    {"input", SETTING_TEXT, OPTION(input), "FILE", "a data file with a text in each row or line"},
    {"top-n", SETTING_INT, OPTION(top_n), "N", "print only this many of the best"},
    {"truncate", SETTING_BOOL, OPTION(truncate), NULL, "cut a pair that is too long, and do not refuse it"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print the reply of /v1/rerank"},
};
static const setting_table rerank_flags =
    SETTING_TABLE("Documents (without --document or --input, standard input)", rows);

static gesso_status check(const arguments *args, gesso_error *err) {
    if (flag_was_given(args, "document") && flag_was_given(args, "input"))
        return error_set(err, GESSO_INVALID, "give --document or --input, not both");
    return GESSO_OK;
}

/* The score, the index and the text, with tabs between them. */
static void append_line(buffer *out, gesso_ranked one, const gesso_rerank_options *asked) {
    const char *text = asked->documents[one.index];
    const size_t length = asked->document_lengths ? asked->document_lengths[one.index] : strlen(text);
    buffer_printf(out, "%.4f\t%zu\t", one.score, one.index);
    for (size_t i = 0; i < length; i++) buffer_append_byte(out, (unsigned char)text[i] < ' ' ? ' ' : text[i]);
    buffer_append_byte(out, '\n');
}

static gesso_status print_ranking(const gesso_ranking *ranking, const char *model, const gesso_rerank_options *asked,
                                  bool json, gesso_error *err) {
    buffer out = {0};
    for (size_t i = 0; !json && i < ranking->count; i++) append_line(&out, ranking->results[i], asked);
    if (json) {
        append_json(&out, rerank_json(ranking, model, NULL));
        buffer_append_byte(&out, '\n');
    }
    if (!out.failed) print_text(out.data, out.length);
    const gesso_status status = out.failed ? error_no_memory(err) : GESSO_OK;
    buffer_free(&out);
    return status;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    rerank_options o = {.input = "-"};
    flags_apply(args, &rerank_flags, &o);
    text_list list = {0};
    gesso_model *model = NULL;
    gesso_ranking *ranking = NULL;

    gesso_status status = o.documents ? GESSO_OK : text_list_read(o.input, data_options_from(args), &list, err);
    if (status == GESSO_OK) status = model_open_named(args->operands[0], args, &model, err);
    progress_bar bar = {.unit = "documents"};
    const gesso_rerank_options asked =
        GESSO_RERANK_OPTIONS(.query = args->operands[1], .documents = o.documents ? o.documents : list.starts,
                             .document_count = o.documents ? o.document_count : list.count,
                             .document_lengths = list.lengths, .top_n = o.top_n, .truncate = o.truncate,
                             .progress = {progress_follow, &bar});
    if (status == GESSO_OK) status = gesso_rerank(model, &asked, &ranking, err);
    progress_erase(&bar);
    if (status == GESSO_OK) status = print_ranking(ranking, args->operands[0], &asked, o.json, err);
    gesso_free(ranking);
    gesso_model_close(model);
    text_list_free(&list);
    return status;
}

const command command_rerank = {
    .name = "rerank",
    .operands = "MODEL QUERY",
    .summary = "order texts by their relevance to a query",
    .least_operands = 2,
    .most_operands = 2,
    .tables = {&rerank_flags, &data_settings, &model_settings},
    .check = check,
    .run = run,
};
