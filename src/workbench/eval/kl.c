#include "workbench/eval/kl.h"

#include <stdlib.h>
#include <string.h>

#include "api/chat/chat_model.h"
#include "base/size.h"
#include "base/thread_pool.h"
#include "runtime/decode/score.h"
#include "runtime/engine/bulk.h"

enum { REFERENCE, CANDIDATE, SIDES };
enum { SLICE_BYTES = 128 << 20 };

/* With a and b the two sides' logits less their maxima, KL = E_p[a - b] - (log sum e^a - log sum e^b). */
double kl_divergence(const float *reference, const float *candidate, size_t vocabulary) {
    float top_a = -INFINITY, top_b = -INFINITY;
    for (size_t v = 0; v < vocabulary; v++) {
        if (reference[v] > top_a) top_a = reference[v];
        if (candidate[v] > top_b) top_b = candidate[v];
    }
    double sum_a = 0, sum_b = 0, gap = 0;
    for (size_t v = 0; v < vocabulary; v++) {
        const float a = reference[v] - top_a, b = candidate[v] - top_b, share = expf(a);
        sum_a += share;
        sum_b += expf(b);
        if (share > 0) gap += share * ((double)a - b);
    }
    return fmax(gap / sum_a - log(sum_a / sum_b), 0); /* rounding may take it just below */
}

/* ---- Slices ----
 * Positions are numbered through all the prompts. A slice is a range of them, and holds a piece of each prompt that it
 * meets. */

typedef struct {
    const passages *prompts;
    size_t vocabulary;
    size_t start, end, first_prompt; /* of the slice */
    size_t side;
    float *logits[SIDES]; /* [end - start, vocabulary] */
    double *divergences;  /* [positions] */
} kl_job;

static gesso_status start_piece(void *context, size_t piece, const decoder_model *m, const listener *to, decoder **out,
                                gesso_error *err) {
    const kl_job *job = context;
    const size_t index = job->first_prompt + piece, origin = passage_start(job->prompts, index);
    const size_t first = size_max(origin, job->start), end = size_min(job->prompts->ends[index], job->end);
    const score_request request = {.tokens = passage_tokens(job->prompts, index),
                                   .count = end - origin,
                                   .first_row = first - origin,
                                   .logits = job->logits[job->side] + (first - job->start) * job->vocabulary,
                                   .keep = end < job->prompts->ends[index]};
    return score_new(m, &request, to, out, err);
}

static void reduce_row(void *context, size_t row, size_t worker) {
    (void)worker;
    const kl_job *job = context;
    const size_t at = row * job->vocabulary;
    job->divergences[job->start + row] =
        kl_divergence(job->logits[REFERENCE] + at, job->logits[CANDIDATE] + at, job->vocabulary);
}

static gesso_status run_slices(const kl_options *o, kl_job *job, size_t slice_rows, thread_pool *team,
                               gesso_error *err) {
    const passages *prompts = o->prompts;
    const size_t positions = prompts->ends[prompts->count - 1];
    engine *const engines[SIDES] = {o->reference->engine, o->candidate->engine};
    for (; job->start < positions; job->start = job->end) {
        job->end = size_min(job->start + slice_rows, positions);
        while (prompts->ends[job->first_prompt] <= job->start) job->first_prompt++;
        size_t pieces = 1;
        while (prompts->ends[job->first_prompt + pieces - 1] < job->end) pieces++;

        const bulk_job work = {.count = pieces, .window = pieces, .context = job, .make = start_piece};
        for (job->side = 0; job->side < SIDES; job->side++) TRY(bulk_run(engines[job->side], &work, err));
        parallel_for(team, job->end - job->start, reduce_row, job);
        TRY(progress_report(o->watch, job->end, positions, err));
    }
    return GESSO_OK;
}

/* ---- The whole ---- */

static gesso_status check_vocabularies(const gesso_model *reference, const gesso_model *candidate, gesso_error *err) {
    const size_t size = engine_info(reference->engine)->vocabulary, other = engine_info(candidate->engine)->vocabulary;
    if (size != other)
        return error_set(err, GESSO_INVALID, "the models must share a vocabulary, but they have %zu and %zu tokens",
                         size, other);
    for (size_t id = 0; reference->tokenizer && candidate->tokenizer && id < size; id++) {
        size_t a = 0, b = 0;
        const char *left = tokenizer_bytes(reference->tokenizer, (int32_t)id, &a);
        const char *right = tokenizer_bytes(candidate->tokenizer, (int32_t)id, &b);
        /* A fine-tune may name tokens that its base leaves as padding. */
        if (a && b && (a != b || memcmp(left, right, a) != 0))
            return error_set(err, GESSO_INVALID, "the models must share a vocabulary, but they differ in token %zu",
                             id);
    }
    return GESSO_OK;
}

static int rising(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static gesso_status summarize(const passages *prompts, double *divergences, measurement *out, gesso_error *err) {
    moments means = {0};
    for (size_t i = 0; i < prompts->count; i++) {
        const size_t length = passage_length(prompts, i);
        double sum = 0;
        for (size_t at = passage_start(prompts, i); at < prompts->ends[i]; at++) sum += divergences[at];
        if (!isfinite(sum))
            return error_set(err, GESSO_INVALID, "the candidate rules out a token that the reference allows");
        moments_add(&means, sum / (double)length);
        TRY(measurement_add_item(out, passage_tokens(prompts, i), length * sizeof(int32_t), sum / (double)length, err));
    }
    const size_t n = prompts->ends[prompts->count - 1];
    qsort(divergences, n, sizeof *divergences, rising);
    return measurement_report(out,
                              json_pack("{sf sf sf sf sI sI}", "kl_mean", means.mean, "standard_error",
                                        standard_error(means), "kl_median", divergences[n / 2], "kl_p95",
                                        divergences[n * 95 / 100], "prompts", (json_int_t)prompts->count, "positions",
                                        (json_int_t)n),
                              err);
}

gesso_status kl_measure(const kl_options *o, measurement *out, gesso_error *err) {
    out->task = "kl";
    TRY(check_vocabularies(o->reference, o->candidate, err));
    kl_job job = {.prompts = o->prompts, .vocabulary = engine_info(o->reference->engine)->vocabulary};
    const size_t positions = o->prompts->ends[o->prompts->count - 1], row_bytes = job.vocabulary * sizeof(float);
    const size_t slice_rows = size_min(div_up(o->slice_bytes ? o->slice_bytes : SLICE_BYTES, row_bytes), positions);

    thread_pool *team = NULL;
    TRY(thread_pool_new(o->threads, &team, err));
    job.logits[REFERENCE] = calloc(slice_rows, row_bytes);
    job.logits[CANDIDATE] = calloc(slice_rows, row_bytes);
    job.divergences = calloc(positions, sizeof *job.divergences);
    gesso_status status = job.logits[REFERENCE] && job.logits[CANDIDATE] && job.divergences
                              ? run_slices(o, &job, slice_rows, team, err)
                              : error_no_memory(err);
    if (status == GESSO_OK) status = summarize(o->prompts, job.divergences, out, err);
    free(job.logits[REFERENCE]);
    free(job.logits[CANDIDATE]);
    free(job.divergences);
    thread_pool_free(team);
    return status;
}
