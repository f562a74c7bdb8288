/* gesso_embed, by Qwen3-Embedding's convention: the last hidden state at an end token, scaled to unit length. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/chat/chat_model.h"
#include "api/options.h"
#include "base/account.h"
#include "base/size.h"
#include "runtime/decode/embed.h"
#include "runtime/engine/bulk.h"

typedef struct {
    const gesso_model *model;
    const gesso_embed_options *options;
    /* The current input alone. Each input repeats the instruction, so all of them could be far larger than the request.
     */
    buffer text;
    token_list tokens;
    size_t total_tokens;
    size_t hidden, window;
    float *states; /* [window, hidden] */
    float *vectors;
    size_t dimensions;
} embedding_job;

/* ---- Tokens ---- */

/* The token whose hidden state is pooled. In Qwen3 it is not the token that ends a chat's turn. */
static int32_t end_token(const gesso_model *model) {
    const int32_t id = tokenizer_find(model->tokenizer, "<|endoftext|>");
    if (id != NO_TOKEN) return id;
    size_t count = 0;
    const int32_t *ends = engine_end_ids(model->engine, &count);
    return count ? ends[0] : tokenizer_eos(model->tokenizer);
}

static gesso_status tokenize_input(embedding_job *job, size_t index, gesso_error *err) {
    const gesso_embed_options *o = job->options;
    const int32_t end = end_token(job->model);
    const size_t context = engine_info(job->model->engine)->context;
    buffer *text = &job->text;
    token_list *tokens = &job->tokens;
    buffer_truncate(text, tokens->count = 0);
    if (o->instruction && *o->instruction) buffer_printf(text, "Instruct: %s\nQuery:", o->instruction);
    buffer_append(text, o->texts[index], o->text_lengths ? o->text_lengths[index] : strlen(o->texts[index]));
    if (text->failed) return error_no_memory(err);
    const size_t fewest = tokenizer_fewest_tokens(job->model->tokenizer, text->length);
    if (fewest > context)
        return error_set(err, GESSO_INVALID,
                         "it has %zu tokens or more, but the context holds %zu; split it or raise the context", fewest,
                         context);
    TRY(tokenizer_encode_sequence(job->model->tokenizer, buffer_text(text), text->length, tokens, err));
    if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, tokens->count + 1)) return error_no_memory(err);
    /* Qwen3-Embedding's tokenizer appends it itself. */
    if (!tokens->count || tokens->ids[tokens->count - 1] != end) tokens->ids[tokens->count++] = end;
    if (tokens->count <= context) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "it has %zu tokens, but the context holds %zu; split it or raise the context",
                     tokens->count, context);
}

static gesso_status take_input(embedding_job *job, size_t index, gesso_error *err) {
    const gesso_status status = tokenize_input(job, index, err);
    if (status != GESSO_OK) error_prefix(err, "input %zu of %zu", index + 1, job->options->text_count);
    return status;
}

/* Tokenizes every input once, so that a bad one is refused before the model has worked on the others. */
static gesso_status check_inputs(embedding_job *job, gesso_error *err) {
    if (end_token(job->model) == NO_TOKEN)
        return error_set(err, GESSO_UNSUPPORTED, "this model names no end token to embed at");
    for (size_t i = 0; i < job->options->text_count; i++) {
        if (!account_goes_on()) return error_no_memory(err);
        TRY(take_input(job, i, err));
        job->total_tokens += job->tokens.count;
    }
    return GESSO_OK;
}

/* ---- Vectors ---- */

static gesso_status make_decoder(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                                 gesso_error *err) {
    embedding_job *job = context;
    TRY(take_input(job, index, err));
    TRY(embed_new(m, job->tokens.ids, job->tokens.count, job->states + index % job->window * job->hidden, to, out,
                  err));
    (*out)->options.adapter = job->options->adapter;
    return GESSO_OK;
}

static gesso_status take_state(void *context, size_t index, const gesso_end *end, gesso_error *err) {
    (void)end;
    const embedding_job *job = context;
    const float *state = job->states + index % job->window * job->hidden;
    double squares = 0;
    for (size_t i = 0; i < job->dimensions; i++) squares += (double)state[i] * state[i];
    if (!isfinite(squares))
        return error_set(err, GESSO_FAULT, "the model's hidden state is not finite; its weights may be damaged");
    const double length = fmax(sqrt(squares), 1e-12);
    for (size_t i = 0; i < job->dimensions; i++) job->vectors[index * job->dimensions + i] = (float)(state[i] / length);
    return GESSO_OK;
}

static gesso_status check_options(const gesso_model *model, const gesso_embed_options *o, gesso_error *err) {
    const gesso_model_info *info = engine_info(model->engine);
    if (info->kind == GESSO_MODEL_DIFFUSION)
        return error_set(err, GESSO_UNSUPPORTED, "a diffusion model gives no embeddings; use an autoregressive one");
    if (!o->text_count || !o->texts) return error_set(err, GESSO_INVALID, "there is no text to embed");
    for (size_t i = 0; i < o->text_count; i++)
        if (!o->texts[i]) return error_set(err, GESSO_INVALID, "texts[%zu] is NULL", i);
    if (o->dimensions > info->hidden_size)
        return error_set(err, GESSO_INVALID, "dimensions may be at most %zu for this model, not %zu", info->hidden_size,
                         o->dimensions);
    return gesso_model_supports(model, GESSO_FEATURE_TEXT, err);
}

gesso_status gesso_embed(gesso_model *model, const gesso_embed_options *options, gesso_embeddings **out,
                         gesso_error *err) {
    *out = NULL;
    gesso_embed_options whole = {0}, *o = &whole;
    TRY(options_adopt(o, sizeof *o, options, "embedding options", err));
    TRY(check_options(model, o, err));
    embedding_job job = {.model = model,
                         .options = o,
                         .hidden = engine_info(model->engine)->hidden_size,
                         .window = size_min(bulk_window(model->engine), o->text_count)};
    job.dimensions = o->dimensions ? o->dimensions : job.hidden;
    job.states = calloc(size_max(job.window, 1), job.hidden * sizeof *job.states);
    gesso_embeddings *result = NULL;
    size_t bytes = 0;
    if (size_mul(o->text_count, job.dimensions * sizeof(float), &bytes) && size_add(bytes, sizeof *result, &bytes) &&
        account_charge(bytes + job.window * job.hidden * sizeof(float)))
        result = malloc(bytes);

    gesso_status status = job.states && result ? GESSO_OK : error_no_memory(err);
    if (status == GESSO_OK) status = check_inputs(&job, err);
    if (status == GESSO_OK) {
        job.vectors = (float *)(result + 1);
        *result = (gesso_embeddings){o->text_count, job.dimensions, job.vectors, job.total_tokens};
        status = bulk_run(model->engine,
                          &(bulk_job){o->text_count, job.window, &job, make_decoder, take_state, o->progress}, err);
    }
    if (status == GESSO_OK)
        *out = result;
    else
        free(result);
    free(job.tokens.ids);
    buffer_free(&job.text);
    free(job.states);
    return status;
}
