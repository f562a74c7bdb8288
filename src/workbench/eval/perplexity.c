#include "workbench/eval/perplexity.h"

#include <stdlib.h>

#include "api/chat/chat_model.h"

static gesso_status score_rows(gesso_model *model, const passages *rows, perplexity_settings settings,
                               gesso_progress progress, gesso_scores **out, gesso_error *err) {
    const int32_t **sequences = (const int32_t **)calloc(rows->count, sizeof *sequences);
    size_t *lengths = calloc(rows->count, sizeof *lengths);
    for (size_t i = 0; sequences && lengths && i < rows->count; i++) {
        sequences[i] = passage_tokens(rows, i);
        lengths[i] = passage_length(rows, i);
    }
    const gesso_score_options options =
        GESSO_SCORE_OPTIONS(.sequences = sequences, .lengths = lengths, .sequence_count = rows->count,
                            .max_parallel = settings.batch_size, .decoding = settings.decoding, .progress = progress);
    const gesso_status status = sequences && lengths ? gesso_score(model, &options, out, err) : error_no_memory(err);
    free((void *)sequences);
    free(lengths);
    return status;
}

static gesso_status report(const passages *rows, const float *logprobs, measurement *out, gesso_error *err) {
    moments losses = {0};
    for (size_t row = 0; row < rows->count; row++) {
        const size_t length = passage_length(rows, row);
        double sum = 0;
        for (size_t i = passage_start(rows, row) + 1; i < rows->ends[row]; i++) { /* nothing predicts the first token */
            moments_add(&losses, -logprobs[i]);
            sum -= logprobs[i];
        }
        TRY(measurement_add_item(out, passage_tokens(rows, row), length * sizeof(int32_t), sum / (double)(length - 1),
                                 err));
    }
    const double perplexity = exp(losses.mean), error = perplexity * standard_error(losses);
    if (!isfinite(error))
        return error_set(err, GESSO_INVALID, "the mean loss is %g nats; the model's weights may be damaged",
                         losses.mean);
    return measurement_report(out,
                              json_pack("{sf sf sf sI sI}", "perplexity", perplexity, "standard_error", error,
                                        "mean_loss", losses.mean, "tokens", (json_int_t)losses.count, "rows",
                                        (json_int_t)rows->count),
                              err);
}

gesso_status perplexity_measure(gesso_model *model, data_file *text, perplexity_settings settings,
                                gesso_progress progress, measurement *out, gesso_error *err) {
    out->task = "perplexity";
    passages rows = {0};
    gesso_scores *scores = NULL;
    gesso_status status = corpus_rows(text, model->tokenizer, settings.sequence_length, settings.num_samples,
                                      (uint32_t)settings.seed, &rows, err);
    if (status == GESSO_OK) status = score_rows(model, &rows, settings, progress, &scores, err);
    if (status == GESSO_OK) status = report(&rows, scores->logprobs, out, err);
    gesso_free(scores);
    passages_free(&rows);
    return status;
}
