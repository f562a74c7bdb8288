/* gesso_rerank: a cross-encoder reads the query with each document, and scores the pair. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/framing.h"
#include "api/options.h"
#include "base/account.h"
#include "base/size.h"
#include "runtime/decode/encode.h"
#include "runtime/engine/bulk.h"

typedef struct {
    const gesso_model *model;
    const gesso_rerank_options *options;
    token_list query, document, pair; /* the last two of the current document alone */
    size_t second_segment, total_tokens;
    gesso_ranked *results; /* by document, until they are sorted */
} rerank_job;

static gesso_status take_document(rerank_job *job, size_t index, gesso_error *err) {
    const gesso_rerank_options *o = job->options;
    const size_t length = o->document_lengths ? o->document_lengths[index] : strlen(o->documents[index]);
    job->document.count = 0;
    gesso_status status = framing_tokenize(job->model, o->documents[index], length, &job->document, err);
    if (status == GESSO_OK)
        status =
            framing_fit(job->model, job->query, &job->document, o->truncate, &job->pair, &job->second_segment, err);
    if (status != GESSO_OK) error_prefix(err, "the query with document %zu of %zu", index + 1, o->document_count);
    return status;
}

static gesso_status make_decoder(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                                 gesso_error *err) {
    rerank_job *job = context;
    TRY(take_document(job, index, err));
    job->total_tokens += job->pair.count;
    job->results[index].index = index;
    const encoder_input input = {.tokens = job->pair.ids,
                                 .count = job->pair.count,
                                 .second_segment = job->second_segment,
                                 .output_rows = &(uint32_t){0},
                                 .outputs = 1,
                                 .results = &job->results[index].score};
    return encode_new(m, &input, to, out, err);
}

static int best_first(const void *left, const void *right) {
    const gesso_ranked *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : (a->index > b->index) - (a->index < b->index);
}

static gesso_status rank(rerank_job *job, gesso_error *err) {
    const gesso_rerank_options *o = job->options;
    engine *e = job->model->engine;
    const gesso_status status =
        framing_tokenize(job->model, o->query, o->query_length ? o->query_length : strlen(o->query), &job->query, err);
    if (status != GESSO_OK) error_prefix(err, "the query");
    TRY(status);
    /* A pair that is too long is refused before the model has worked on the others. */
    for (size_t i = 0; !o->truncate && i < o->document_count; i++)
        TRY(account_goes_on() ? take_document(job, i, err) : error_no_memory(err));
    TRY(bulk_run(e, &(bulk_job){o->document_count, bulk_window(e), job, make_decoder, NULL, o->progress}, err));

    for (size_t i = 0; i < o->document_count; i++)
        if (!isfinite(job->results[i].score))
            return error_set(err, GESSO_FAULT, "the model's score is not finite; its weights may be damaged");
    /* By the logits, since the sigmoid rounds all large ones to 1. */
    qsort(job->results, o->document_count, sizeof *job->results, best_first);
    for (size_t i = 0; !engine_sentences(e)->raw_scores && i < o->document_count; i++)
        job->results[i].score = 1 / (1 + expf(-job->results[i].score));
    return GESSO_OK;
}

static gesso_status check_options(const gesso_model *model, const gesso_rerank_options *o, gesso_error *err) {
    if (!engine_info(model->engine)->abilities.reranks)
        return error_set(err, GESSO_UNSUPPORTED,
                         "this model cannot rerank; use a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2");
    if (!o->query) return error_set(err, GESSO_INVALID, "there is no query");
    if (!o->document_count || !o->documents) return error_set(err, GESSO_INVALID, "there is no document to rank");
    for (size_t i = 0; i < o->document_count; i++)
        if (!o->documents[i]) return error_set(err, GESSO_INVALID, "documents[%zu] is NULL", i);
    return gesso_model_supports(model, GESSO_FEATURE_TEXT, err);
}

gesso_status gesso_rerank(gesso_model *model, const gesso_rerank_options *options, gesso_ranking **out,
                          gesso_error *err) {
    *out = NULL;
    gesso_rerank_options o = {0};
    TRY(options_adopt(&o, sizeof o, options, "reranking options", err));
    TRY(check_options(model, &o, err));
    const size_t bytes = sizeof **out + o.document_count * sizeof(gesso_ranked);
    gesso_ranking *ranking = account_charge(bytes) ? malloc(bytes) : NULL;
    if (!ranking) return error_no_memory(err);

    rerank_job job = {.model = model, .options = &o, .results = (gesso_ranked *)(ranking + 1)};
    const gesso_status status = rank(&job, err);
    *ranking = (gesso_ranking){size_min(o.top_n ? o.top_n : SIZE_MAX, o.document_count), job.results, job.total_tokens};
    if (status == GESSO_OK)
        *out = ranking;
    else
        free(ranking);
    free(job.query.ids);
    free(job.document.ids);
    free(job.pair.ids);
    return status;
}
