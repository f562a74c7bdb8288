/* What every kind of decoder shares: the request, the growing sequence, and the rules that end a reply. */
#include "runtime/decode/decoder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/size.h"

static gesso_status check_ids(const int32_t *ids, size_t count, size_t vocabulary, const char *what, gesso_error *err) {
    if (count && !ids) return error_set(err, GESSO_INVALID, "the %ss are NULL, but their count is %zu", what, count);
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || (size_t)ids[i] >= vocabulary)
            return error_set(err, GESSO_INVALID, "the %s %d is outside the vocabulary of %zu", what, ids[i],
                             vocabulary);
    return GESSO_OK;
}

static gesso_status check_request(const decoder_model *m, const gesso_request_options *o, gesso_error *err) {
    if (!o->prompt_id_count) return error_set(err, GESSO_INVALID, "the prompt is empty");
    if (o->prompt_id_count >= m->context)
        return error_set(
            err, GESSO_INVALID,
            "the prompt has %zu tokens, which leaves no room for a reply in the context of %zu; shorten it "
            "or raise the context",
            o->prompt_id_count, m->context);
    if (o->prediction_id_count > m->context)
        return error_set(err, GESSO_INVALID, "the prediction has %zu tokens, more than the context of %zu",
                         o->prediction_id_count, m->context);
    TRY(check_ids(o->prediction_ids, o->prediction_id_count, m->vocabulary, "prediction id", err));
    return check_ids(o->prompt_ids, o->prompt_id_count, m->vocabulary, "prompt id", err);
}

static bool copy_request(decoder *d, const decoder_model *m, const gesso_request_options *o) {
    const size_t end_ids = o->ignore_eos ? 0 : m->end_id_count, room = m->context - o->prompt_id_count;
    d->stop_ids = calloc(end_ids + o->stop_id_count + 1, sizeof *d->stop_ids);
    if (!d->stop_ids || !ARRAY_RESERVE(d->tokens, d->capacity, o->prompt_id_count + 1024)) return false;
    for (size_t i = 0; i < end_ids; i++) d->stop_ids[d->stop_id_count++] = m->end_ids[i];
    for (size_t i = 0; i < o->stop_id_count; i++) d->stop_ids[d->stop_id_count++] = o->stop_ids[i];
    if (d->to.matcher) matcher_set_stops(d->to.matcher, d->stop_ids, d->stop_id_count);
    memcpy(d->tokens, o->prompt_ids, o->prompt_id_count * sizeof *d->tokens);
    d->count = o->prompt_id_count;
    d->limit = d->count + (o->max_tokens ? size_min(o->max_tokens, room) : room);
    d->context = m->context;
    d->masks = m->masks;
    d->vocabulary = m->vocabulary;
    d->end = (gesso_end){.stop_id = -1, .prompt_tokens = d->count};
    d->options = (decoder_options){o->adapter, o->resume_point, o->logprobs || o->top_logprobs, o->top_logprobs};
    return true;
}

gesso_status decoder_new(const decoder_model *m, const gesso_request_options *options, const listener *to,
                         decoder **out, gesso_error *err) {
    decoder *d = *out = NULL;
    TRY(decoder_need_head(m, err));
    TRY(check_request(m, options, err));
    const bool denoises = m->kind == GESSO_MODEL_DIFFUSION && options->decoding == GESSO_DECODING_DIFFUSION;
    if (!denoises) TRY(decoder_need_causal(m, err));
    TRY((denoises ? diffusion_new : autoregressive_new)(m, options, &d, err));
    d->to = *to;
    gesso_status status = sampler_new(options, m->vocabulary, &d->sampler, err);
    if (status == GESSO_OK && !copy_request(d, m, options)) status = error_no_memory(err);
    if (status == GESSO_OK)
        *out = d;
    else
        decoder_free(d);
    return status;
}

gesso_status decoder_init(decoder *d, const decoder_ops *ops, const decoder_model *m, const int32_t *tokens,
                          size_t count, const listener *to, gesso_error *err) {
    d->ops = ops;
    d->to = *to;
    if (!count) return error_set(err, GESSO_INVALID, "the input is empty");
    if (count > m->context)
        return error_set(err, GESSO_INVALID,
                         "the input has %zu tokens, but the context holds %zu; shorten it or raise the context", count,
                         m->context);
    TRY(check_ids(tokens, count, m->vocabulary, "token id", err));
    if (!ARRAY_RESERVE(d->tokens, d->capacity, count)) return error_no_memory(err);
    memcpy(d->tokens, tokens, count * sizeof *tokens);
    d->count = d->limit = d->context = count;
    d->masks = m->masks;
    d->vocabulary = m->vocabulary;
    d->end = (gesso_end){.stop_id = -1, .prompt_tokens = count};
    return GESSO_OK;
}

gesso_status decoder_add_images(decoder *d, const placed_image *images, size_t count, gesso_error *err) {
    if (count && !(d->images = calloc(count, sizeof *images))) return error_no_memory(err);
    for (size_t i = 0; i < count; i++) {
        const placed_image *p = &images[i];
        d->images[d->image_count++] = (placed_image){image_retain(p->image), p->position};
        if (!key_add(&d->key, p->position, image_end(p), p->image->digest)) return error_no_memory(err);
    }
    return GESSO_OK;
}

void decoder_free(decoder *d) {
    if (!d) return;
    for (size_t i = 0; i < d->image_count; i++) image_release(d->images[i].image);
    free(d->images);
    free(d->key.parts);
    free(d->tokens);
    free(d->stop_ids);
    sampler_free(d->sampler);
    d->ops->free(d);
}

size_t decoder_host_bytes(const decoder *d) {
    enum { STRUCT_BYTES = 4096 };
    return STRUCT_BYTES + d->kind_bytes + d->capacity * sizeof *d->tokens +
           (d->sampler ? sampler_bytes(d->sampler) : 0) + (d->to.matcher ? matcher_bytes(d->to.matcher) : 0);
}

void decoder_finish(decoder *d, gesso_finish finish) {
    if (!d->finished) d->end.finish = finish;
    d->finished = true;
}

void decoder_fail(decoder *d, const gesso_error *why) {
    if (!d->finished) d->end.error = *why;
    decoder_finish(d, GESSO_FINISH_ERROR);
}

void decoder_report_end(decoder *d, double now_ms) {
    d->end.generated_tokens = d->count - d->end.prompt_tokens - d->uncounted;
    if (d->prefilled_ms > 0) {
        d->end.prefill_ms = d->prefilled_ms - d->started_ms;
        d->end.decode_ms = now_ms - d->prefilled_ms;
    }
    if (d->to.matcher) matcher_end(d->to.matcher);
    d->to.end(d->to.context, &d->end);
}

gesso_status decoder_need_head(const decoder_model *m, gesso_error *err) {
    if (!m->headless) return GESSO_OK;
    if (m->kind == GESSO_MODEL_ENCODER)
        return error_set(err, GESSO_UNSUPPORTED, "this model is an encoder, which writes no text; use a chat model");
    return error_set(err, GESSO_UNSUPPORTED, "this checkpoint has no lm_head, so it can only give embeddings");
}

gesso_status decoder_need_causal(const decoder_model *m, gesso_error *err) {
    if (!m->masks.block) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED,
                     "this model only fills in blocks, so it can neither decode causally nor score a text");
}

span decoder_catch_up(const decoder *d, size_t most_rows) {
    const size_t rows = decoder_cacheable(d, size_min(d->count - d->cached, most_rows));
    return (span){.mask = d->masks.block ? MASK_BLOCK_CAUSAL : MASK_CAUSAL,
                  .mask_block = d->masks.block,
                  .tokens = d->tokens + d->cached,
                  .continues = d->cached + rows < d->count,
                  .rows = rows,
                  .position = d->cached};
}

void decoder_advance(decoder *d, size_t rows, const pass_report *report) {
    d->cached += rows;
    if (d->prefilled_ms == 0 && !decoder_in_prompt(d)) d->prefilled_ms = report->end_ms;
}

bool decoder_check_choices(decoder *d, const row_choice *choices, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (isfinite(choices[i].entropy)) continue;
        decoder_fail(d, &(gesso_error){GESSO_FAULT, "the model's logits are not finite; its weights may be damaged"});
        return false;
    }
    return true;
}

bool decoder_mask(decoder *d, sampling *how) {
    gesso_error err;
    if (!d->to.matcher || matcher_mask(d->to.matcher, &how->allowed, &err) == GESSO_OK) return true;
    decoder_fail(d, &err);
    return false;
}

bool decoder_is_stop(const decoder *d, int32_t id) {
    for (size_t i = 0; i < d->stop_id_count; i++)
        if (d->stop_ids[i] == id) return true;
    return false;
}

static size_t uncounted_among(const decoder *d, const int32_t *ids, size_t count) {
    return d->to.uncounted ? d->to.uncounted(d->to.context, ids, count) : 0;
}

size_t decoder_tokens_left(const decoder *d, const int32_t *ids, size_t count) {
    return size_min(d->limit + uncounted_among(d, ids, count), d->context) - d->count;
}

void decoder_emit(decoder *d, const int32_t *ids, size_t count, const gesso_block *block) {
    const size_t allowed = size_min(count, decoder_tokens_left(d, ids, count));
    size_t kept = 0;
    while (kept < allowed && !decoder_is_stop(d, ids[kept])) kept++;
    const int32_t stop_id = kept < allowed ? ids[kept] : -1;
    if (!ARRAY_RESERVE(d->tokens, d->capacity, d->count + kept)) {
        decoder_fail(d, &(gesso_error){GESSO_NO_MEMORY, "out of memory"});
        return;
    }
    const size_t uncounted = uncounted_among(d, ids, kept);
    const bool goes_on = (!kept && !block) || d->to.tokens(d->to.context, ids, &kept, block);
    memcpy(d->tokens + d->count, ids, kept * sizeof *ids);
    d->count += kept;
    d->uncounted += size_min(uncounted, kept);
    d->limit = size_min(d->limit + size_min(uncounted, kept), d->context);
    if (d->to.matcher && !matcher_commit(d->to.matcher, ids, kept)) {
        decoder_fail(d, &(gesso_error){GESSO_INVALID, "the reply has left its grammar"});
        return;
    }
    const int32_t *forced = NULL;
    const size_t forced_count = goes_on && d->to.interject ? d->to.interject(d->to.context, &forced) : 0;
    if (forced_count) {
        decoder_emit(d, forced, forced_count, NULL);
        return;
    }
    if (goes_on) d->end.stop_id = stop_id;
    if (!goes_on || stop_id >= 0 || (d->to.matcher && matcher_is_over(d->to.matcher)))
        decoder_finish(d, GESSO_FINISH_STOP);
    if (d->count == d->limit) decoder_finish(d, GESSO_FINISH_LENGTH);
}
