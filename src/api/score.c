/* gesso_score: the logprob of each token of given sequences. */
#include "runtime/decode/score.h"

#include <math.h>
#include <stdlib.h>

#include "api/chat/chat_model.h"
#include "api/options.h"
#include "base/account.h"
#include "base/size.h"
#include "runtime/engine/bulk.h"

typedef struct {
    gesso_score_options options;
    float *logprobs;
    gesso_logprob *top;
    size_t next, offset; /* the next sequence, and the index of its first token in the result */
} score_job;

static gesso_status make_decoder(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                                 gesso_error *err) {
    (void)index;
    score_job *job = context;
    const gesso_score_options *o = &job->options;
    for (; o->lengths[job->next] == 1; job->next++) job->offset++; /* a lone token has nothing to score */
    const int32_t *ids = o->sequences[job->next];
    const size_t length = o->lengths[job->next++], second = job->offset + 1;
    job->offset += length;
    const logprob_query wanted = {.id_count = 1,
                                  .ids = ids + 1,
                                  .of_ids = job->logprobs + second,
                                  .top_count = o->top_logprobs,
                                  .top = job->top + second * o->top_logprobs};
    const score_request request = {.tokens = ids,
                                   .count = length - 1,
                                   .logprobs = wanted,
                                   .causal = o->decoding == GESSO_DECODING_CAUSAL,
                                   .keep = o->use_prefix_cache};
    TRY(score_new(m, &request, to, out, err));
    (*out)->options.adapter = o->adapter;
    return GESSO_OK;
}

gesso_status gesso_score(gesso_model *model, const gesso_score_options *options, gesso_scores **out, gesso_error *err) {
    *out = NULL;
    score_job job = {0};
    const gesso_score_options *o = &job.options;
    TRY(options_adopt(&job.options, sizeof job.options, options, "scoring options", err));
    if (!o->sequence_count || !o->sequences || !o->lengths)
        return error_set(err, GESSO_INVALID, "there is no sequence to score");
    if (o->top_logprobs > GESSO_TOP_LOGPROBS_MAX)
        return error_set(err, GESSO_INVALID, "top_logprobs may be at most %d", GESSO_TOP_LOGPROBS_MAX);
    const size_t window = o->max_parallel ? o->max_parallel : bulk_window(model->engine);
    bulk_job work = {.window = window, .context = &job, .make = make_decoder, .progress = o->progress};
    size_t tokens = 0, bytes = 0;
    for (size_t i = 0; i < o->sequence_count; i++) {
        if (!o->sequences[i] || !o->lengths[i]) return error_set(err, GESSO_INVALID, "sequences[%zu] is empty", i);
        if (!size_add(tokens, o->lengths[i], &tokens)) return error_no_memory(err);
        work.count += o->lengths[i] > 1;
    }

    gesso_scores *result = NULL;
    if (!size_mul(tokens, sizeof *job.logprobs + o->top_logprobs * sizeof *job.top, &bytes) ||
        !size_add(bytes, sizeof *result, &bytes) || !account_charge(bytes) || !(result = malloc(bytes)))
        return error_no_memory(err);
    job.logprobs = (float *)(result + 1);
    job.top = (gesso_logprob *)(job.logprobs + tokens);
    *result = (gesso_scores){tokens, job.logprobs, job.top, o->top_logprobs};
    for (size_t i = 0; i < tokens; i++) job.logprobs[i] = NAN;
    for (size_t i = 0; i < tokens * o->top_logprobs; i++) job.top[i] = (gesso_logprob){-1, -INFINITY};
    const gesso_status status = bulk_run(model->engine, &work, err);
    if (status == GESSO_OK)
        *out = result;
    else
        free(result);
    return status;
}
