/* gesso_embed: an encoder's pooled hidden states, or an autoregressive model's last one. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/framing.h"
#include "api/options.h"
#include "base/account.h"
#include "base/size.h"
#include "runtime/decode/embed.h"
#include "runtime/decode/encode.h"
#include "runtime/engine/bulk.h"

typedef struct {
    const gesso_model *model;
    const gesso_embed_options *options;
    const sentence_config *sentences;
    bool encodes;
    /* The current input alone. Each input repeats the prompt, so all of them could be far larger than the request. */
    buffer text;
    token_list words, tokens;      /* without the special tokens, and with them */
    size_t prompt_bytes, unpooled; /* at the start of every input; the second in tokens */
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

/* Qwen3-Embedding's convention: the BOS if there is one, the text, and one end token. */
static gesso_status tokenize_causal(embedding_job *job, gesso_error *err) {
    const int32_t end = end_token(job->model);
    const size_t context = engine_info(job->model->engine)->context;
    const size_t fewest = tokenizer_fewest_tokens(job->model->tokenizer, job->text.length);
    token_list *tokens = &job->tokens;
    if (fewest > context && !job->options->truncate)
        return error_set(err, GESSO_INVALID, "it has %zu tokens or more, but the context holds %zu; " TOO_LONG_ADVICE,
                         fewest, context);
    TRY(tokenizer_encode_sequence(job->model->tokenizer, buffer_text(&job->text), job->text.length, tokens, err));
    if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, tokens->count + 1)) return error_no_memory(err);
    /* Qwen3-Embedding's tokenizer appends it itself. */
    if (!tokens->count || tokens->ids[tokens->count - 1] != end) tokens->ids[tokens->count++] = end;
    if (tokens->count > context && !job->options->truncate)
        return error_set(err, GESSO_INVALID, "it has %zu tokens, but the context holds %zu; " TOO_LONG_ADVICE,
                         tokens->count, context);
    tokens->count = size_min(tokens->count, context);
    tokens->ids[tokens->count - 1] = end;
    return GESSO_OK;
}

static gesso_status tokenize_for_encoder(embedding_job *job, gesso_error *err) {
    job->words.count = 0;
    TRY(framing_tokenize(job->model, buffer_text(&job->text), job->text.length, &job->words, err));
    return framing_fit(job->model, job->words, NULL, job->options->truncate, &job->tokens, &(size_t){0}, err);
}

static size_t length_of(const gesso_embed_options *o, size_t index) {
    return o->text_lengths ? o->text_lengths[index] : strlen(o->texts[index]);
}

static gesso_status take_input(embedding_job *job, size_t index, gesso_error *err) {
    buffer_truncate(&job->text, job->prompt_bytes);
    buffer_append(&job->text, job->options->texts[index], length_of(job->options, index));
    job->tokens.count = 0;
    const gesso_status status = job->text.failed ? error_no_memory(err)
                                : job->encodes   ? tokenize_for_encoder(job, err)
                                                 : tokenize_causal(job, err);
    if (status != GESSO_OK) error_prefix(err, "input %zu of %zu", index + 1, job->options->text_count);
    return status;
}

/* Starts `text` with what comes before every input. E5's instructions end in a space, and Qwen3's do not. */
static gesso_status write_prompt(embedding_job *job, gesso_error *err) {
    const gesso_embed_options *o = job->options;
    const bool instructed = o->instruction && *o->instruction;
    if (instructed && o->prompt_name)
        return error_set(err, GESSO_INVALID, "give an instruction or a prompt's name, not both");
    const char *named = "";
    if (instructed)
        buffer_printf(&job->text, "Instruct: %s\nQuery:%s", o->instruction, job->encodes ? " " : "");
    else
        TRY(sentence_config_prompt(job->sentences, o->prompt_name, &named, err));
    buffer_append_string(&job->text, named);
    job->prompt_bytes = job->text.length;
    if (!job->encodes || !job->sentences->skips_prompt || !job->prompt_bytes) return GESSO_OK;
    TRY(tokenize_for_encoder(job, err));
    const size_t count = job->tokens.count;
    job->unpooled = count - (count && tokenizer_is_special(job->model->tokenizer, job->tokens.ids[count - 1]));
    return GESSO_OK;
}

/* Tokenizes the inputs that may be too long, so that one is refused before the model has worked on the others. */
static gesso_status check_inputs(embedding_job *job, gesso_error *err) {
    const gesso_embed_options *o = job->options;
    if (!job->encodes && end_token(job->model) == NO_TOKEN)
        return error_set(err, GESSO_UNSUPPORTED, "this model names no end token to embed at");
    TRY(write_prompt(job, err));
    for (size_t i = 0; !o->truncate && i < o->text_count; i++) {
        if (!account_goes_on()) return error_no_memory(err);
        if (job->prompt_bytes + length_of(o, i) > engine_info(job->model->engine)->context)
            TRY(take_input(job, i, err));
    }
    return GESSO_OK;
}

/* ---- Vectors ---- */

static gesso_status make_decoder(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                                 gesso_error *err) {
    embedding_job *job = context;
    TRY(take_input(job, index, err));
    const size_t count = job->tokens.count, first = job->sentences->pooling == POOLING_LAST ? count : job->unpooled;
    const encoder_input input = {.tokens = job->tokens.ids,
                                 .count = count,
                                 .output_rows = &(uint32_t){(uint32_t)size_min(first, count - 1)},
                                 .outputs = 1,
                                 .results = job->states + index % job->window * job->hidden};
    TRY(job->encodes ? encode_new(m, &input, to, out, err)
                     : embed_new(m, input.tokens, count, input.results, to, out, err));
    job->total_tokens += count;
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
    const double length = job->sentences->normalize ? fmax(sqrt(squares), 1e-12) : 1;
    for (size_t i = 0; i < job->dimensions; i++) job->vectors[index * job->dimensions + i] = (float)(state[i] / length);
    return GESSO_OK;
}

static gesso_status check_options(const gesso_model *model, const gesso_embed_options *o, gesso_error *err) {
    const gesso_model_info *info = engine_info(model->engine);
    if (!info->abilities.embeds) return chat_model_lacks(&engine_sentences(model->engine)->no_pooling, err);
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
                         .sentences = engine_sentences(model->engine),
                         .encodes = engine_info(model->engine)->kind == GESSO_MODEL_ENCODER,
                         .hidden = engine_info(model->engine)->hidden_size,
                         .window = size_min(bulk_window(model->engine), o->text_count)};
    job.dimensions = o->dimensions ? o->dimensions : job.sentences->dimensions;
    if (!job.dimensions || job.dimensions > job.hidden) job.dimensions = job.hidden;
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
        status = bulk_run(model->engine,
                          &(bulk_job){o->text_count, job.window, &job, make_decoder, take_state, o->progress}, err);
        *result = (gesso_embeddings){o->text_count, job.dimensions, job.vectors, job.total_tokens};
    }
    if (status == GESSO_OK)
        *out = result;
    else
        free(result);
    free(job.words.ids);
    free(job.tokens.ids);
    buffer_free(&job.text);
    free(job.states);
    return status;
}
