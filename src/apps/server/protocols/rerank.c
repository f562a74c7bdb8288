/* POST /v1/rerank, in the shape that Cohere, Jina and llama.cpp share. */
#include "apps/server/protocols/rerank.h"

#include <string.h>

#include "apps/server/client_watch.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"

enum { DOCUMENTS_MAX = 2048 };

static json_t *quoted_document(const gesso_rerank_options *asked, size_t index) {
    const char *text = asked->documents[index];
    return json_pack("{ss%}", "text", text, asked->document_lengths ? asked->document_lengths[index] : strlen(text));
}

json_t *rerank_json(const gesso_ranking *ranking, const char *model_name, const gesso_rerank_options *asked) {
    json_t *results = json_array();
    for (const gesso_ranked *one = ranking->results; one < ranking->results + ranking->count; one++) {
        json_t *result =
            json_pack("{sI so}", "index", (json_int_t)one->index, "relevance_score", float_json(one->score));
        if (asked && json_object_set_new(result, "document", quoted_document(asked, one->index)) != 0) {
            json_decref(result);
            result = NULL;
        }
        json_push(&results, result);
    }
    const json_int_t tokens = (json_int_t)ranking->tokens;
    return json_pack("{ss so so s{sI sI}}", "object", "list", "model", text_json(model_name), "results", results,
                     "usage", "prompt_tokens", tokens, "total_tokens", tokens);
}

/* The texts point into the body. */
static void read_documents(refusal *r, const json_t *documents, const char **texts, size_t *lengths) {
    for (size_t i = 0; i < json_array_size(documents); i++) {
        const json_t *given = json_array_get(documents, i);
        const json_t *text = json_is_object(given) ? json_member(given, "text") : given;
        if (!json_is_string(text)) refuse_field(r, "documents", "must be strings, or objects with a \"text\"");
        texts[i] = json_string_value(text);
        lengths[i] = json_string_length(text);
    }
}

static void rerank(exchange *x, gesso_rerank_options options, bool quotes) {
    const served_model *served = x->served;
    client_watch client = client_watch_of(x);
    options.progress = (gesso_progress){client_is_waiting, &client};
    gesso_ranking *ranking = NULL;
    gesso_error err;
    if (gesso_rerank(served->model, &options, &ranking, &err) != GESSO_OK) {
        client_refuse(&client, &x->refusal, &err);
        return;
    }
    exchange_count_tokens(x, ranking->tokens, 0, 0);
    buffer reply = {0};
    append_json(&reply, rerank_json(ranking, served->name, quotes ? &options : NULL));
    gesso_free(ranking);
    answer_text(x, MHD_HTTP_OK, "application/json", &reply);
}

void route_rerank(exchange *x) {
    refusal *r = &x->refusal;
    const json_t *query = required(r, "query", field_string(r, x->body, "query"));
    const json_t *documents = required(r, "documents", field_array(r, x->body, "documents"));
    const size_t count = json_array_size(documents);
    if (!count || count > DOCUMENTS_MAX) refuse_field(r, "documents", "must list from 1 to %d texts", DOCUMENTS_MAX);
    const char *texts[DOCUMENTS_MAX];
    size_t lengths[DOCUMENTS_MAX];
    const gesso_rerank_options options =
        GESSO_RERANK_OPTIONS(.query = json_string_value(query), .query_length = json_string_length(query),
                             .documents = texts, .document_count = count, .document_lengths = lengths,
                             .top_n = field_count(r, x->body, "top_n", 1, 0),
                             .truncate = field_flag(r, x->body, "truncate", false));
    const bool quotes = field_flag(r, x->body, "return_documents", false);
    settings_refuse_unsupported(r, x->body);
    if (!r->status) read_documents(r, documents, texts, lengths);
    exchange_trim_body(x, (const char *const[]){"query", "documents", "model", NULL});
    account_settle();
    if (!r->status) rerank(x, options, quotes);
}
