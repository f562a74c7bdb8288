#include "workbench/eval/perplexity.h"

#include <stdlib.h>

#include "base/size.h"
#include "runtime/decode/score.h"
#include "workbench/eval/moments.h"

typedef struct {
    const passages *rows;
    size_t targets, window; /* a row's first token is no target */
    float *logprobs;        /* [window, targets] */
    moments losses;
    measurement *result;
} perplexity_job;

static float *logprobs_of(const perplexity_job *job, size_t row) {
    return job->logprobs + row % job->window * job->targets;
}

static gesso_status start_row(void *context, size_t row, const decoder_model *m, const listener *to, decoder **out,
                              gesso_error *err) {
    const perplexity_job *job = context;
    const int32_t *tokens = passage_tokens(job->rows, row);
    const score_request request = {.tokens = tokens,
                                   .count = job->targets,
                                   .logprobs = {.id_count = 1, .ids = tokens + 1, .of_ids = logprobs_of(job, row)}};
    return score_new(m, &request, to, out, err);
}

static gesso_status take_row(void *context, size_t row, const gesso_end *end, gesso_error *err) {
    (void)end;
    perplexity_job *job = context;
    const float *logprobs = logprobs_of(job, row);
    double sum = 0;
    for (size_t i = 0; i < job->targets; i++) {
        moments_add(&job->losses, -logprobs[i]);
        sum -= logprobs[i];
    }
    return measurement_add_item(job->result, passage_tokens(job->rows, row), (job->targets + 1) * sizeof(int32_t),
                                sum / (double)job->targets, err);
}

gesso_status perplexity_measure(engine *e, const passages *rows, size_t window, watcher watch, measurement *out,
                                gesso_error *err) {
    out->task = "perplexity";
    perplexity_job job = {
        .rows = rows, .targets = passage_length(rows, 0) - 1, .window = size_min(window, rows->count), .result = out};
    if (!(job.logprobs = calloc(job.window * job.targets, sizeof *job.logprobs))) return error_no_memory(err);
    const gesso_status status =
        series_run(e, &(series){rows->count, job.window, &job, start_row, take_row, watch}, err);
    free(job.logprobs);
    TRY(status);

    const double perplexity = exp(job.losses.mean), error = perplexity * standard_error(job.losses);
    if (!isfinite(error))
        return error_set(err, GESSO_INVALID, "the mean loss is %g nats; the model's weights may be damaged",
                         job.losses.mean);
    return measurement_report(out,
                              json_pack("{sf sf sf sI sI}", "perplexity", perplexity, "standard_error", error,
                                        "mean_loss", job.losses.mean, "tokens", (json_int_t)job.losses.count, "rows",
                                        (json_int_t)rows->count),
                              err);
}
