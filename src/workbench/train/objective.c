#include "workbench/train/objective.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

enum { PACKED_ROWS = 1024 }; /* more would take memory and gain no speed */
enum { KEY_NOISE, KEY_DROPOUT };

/* An autoregressive sequence's last token is only a target. */
static size_t example_rows(const model *m, const example_list *data, size_t number) {
    const sequence *s = data->sequences + number * data->sides;
    if (m->kind == GESSO_MODEL_DIFFUSION) return noise_most_rows(m, s);
    return s[0].length - 1 + (data->sides == 2 ? s[1].length - 1 : 0);
}

size_t objective_tokens(const model *m, const example_list *data) {
    size_t sum = 0;
    for (size_t i = 0; i < data->count; i++) sum += example_rows(m, data, i);
    return sum;
}

size_t objective_rows(const model *m, const train_options *o, const example_list *data) {
    size_t longest = 0;
    for (size_t i = 0; i < data->count; i++) longest = size_max(longest, example_rows(m, data, i));
    return size_max(longest, size_min(o->batch_size * longest, PACKED_ROWS));
}

gesso_status objective_init(objective *o, gesso_error *err) {
    o->spans = calloc(o->rows, sizeof *o->spans);
    o->conditioned = calloc(o->rows, sizeof *o->conditioned);
    o->sides = calloc(o->rows, sizeof *o->sides);
    o->tokens = calloc(o->rows, 2 * sizeof *o->tokens);
    o->logprobs = calloc(o->rows, 3 * sizeof *o->logprobs);
    if (!o->spans || !o->conditioned || !o->sides || !o->tokens || !o->logprobs) return error_no_memory(err);
    o->targets = o->tokens + o->rows;
    o->reference = o->logprobs + o->rows;
    o->slopes = o->reference + o->rows;
    return GESSO_OK;
}

void objective_free(objective *o) {
    free(o->spans);
    free(o->conditioned);
    free(o->sides);
    free(o->tokens);
    free(o->logprobs);
}

/* ---- Packing ---- */

/* Returns where its tokens go. */
static int32_t *add_span(objective *o, span s, bool conditioned) {
    span_list *work = &o->pass.work;
    s.first_row = work->rows;
    o->conditioned[work->count] = conditioned;
    o->spans[work->count++] = s;
    work->rows += s.rows;
    return o->tokens + s.first_row;
}

/* Returns where its targets go. */
static int32_t *add_side(objective *o, size_t count, size_t response, const bool *learned) {
    const size_t first = o->outputs;
    o->sides[o->side_count++] =
        (scored){o->logprobs + first, o->reference + first, o->slopes + first, count, response, learned};
    o->outputs += count;
    return o->targets + first;
}

static const sequence *sequences_of(const minibatch *b, size_t index) {
    return b->data->sequences + b->chosen[index] * b->data->sides;
}

static noisy_block block_of(const objective *o, const minibatch *b, size_t index) {
    return noise_choose(o->m, sequences_of(b, index), threefry(b->key, (uint32_t)index, KEY_NOISE));
}

static void add_example(objective *o, const minibatch *b, size_t index) {
    for (size_t side = 0; side < b->data->sides; side++) {
        const sequence *s = sequences_of(b, index) + side;
        const int32_t *ids = b->data->tokens.ids + s->first;
        if (o->m->kind == GESSO_MODEL_DIFFUSION) {
            const noisy_block at = block_of(o, b, index);
            memcpy(add_span(o, (span){.rows = at.start}, false), ids, at.start * sizeof *ids);
            const span canvas = {.mask = MASK_BIDIRECTIONAL,
                                 .role = ROLE_DENOISE,
                                 .rows = at.width,
                                 .position = at.start,
                                 .outputs = at.width};
            noise_fill(o->m, &at, ids, s->length, o->pad, add_span(o, canvas, at.conditioned),
                       add_side(o, at.width, at.width, NULL));
            continue;
        }
        const bool with_prompt = o->options->method == METHOD_ORPO && o->options->sft_scope == SCOPE_FULL && !side;
        const size_t rows = s->length - 1, response = s->length - s->prompt, outputs = with_prompt ? rows : response;
        memcpy(add_span(o, (span){.rows = rows, .outputs = outputs}, false), ids, rows * sizeof *ids);
        const bool *learned = b->data->learned + s->first + s->length - outputs;
        memcpy(add_side(o, outputs, response, learned), ids + s->length - outputs, outputs * sizeof *ids);
    }
}

/* Returns the next example that is left. */
static size_t pack(objective *o, const minibatch *b, size_t next) {
    o->pass = (training_pass){
        .work.spans = o->spans, .tokens = o->tokens, .targets = o->targets, .conditioned = o->conditioned};
    o->outputs = o->side_count = 0;
    for (; next < b->count && o->pass.work.rows + example_rows(o->m, b->data, b->chosen[next]) <= o->rows; next++)
        add_example(o, b, next);
    return next;
}

/* ---- Running ---- */

/* SFT is a mean over tokens, and the others over pairs. */
static size_t count_losses(const objective *o, const minibatch *b) {
    if (o->options->method != METHOD_SFT) return b->count;
    size_t count = 0;
    for (size_t i = 0; i < b->count; i++)
        count += o->m->kind == GESSO_MODEL_DIFFUSION ? block_of(o, b, i).width : sequences_of(b, i)->supervised;
    return count;
}

gesso_status objective_run(objective *o, const minibatch *b, tally *out, gesso_error *err) {
    const double share = 1 / (double)count_losses(o, b);
    *out = (tally){0};
    TRY(network_begin_step(o->net, err));
    for (size_t next = 0; next < b->count && !(b->stop && b->stop(b->context));) {
        next = pack(o, b, next);
        if (o->options->method == METHOD_DPO) TRY(network_forward(o->net, &o->pass, o->reference, err));
        o->pass.with = (adaptation){o->adapter, b->learn ? o->options->lora_dropout : 0,
                                    threefry(b->key, (uint32_t)next, KEY_DROPOUT).first};
        o->pass.for_gradient = b->learn;
        TRY(network_forward(o->net, &o->pass, o->logprobs, err));
        for (size_t i = 0; i < o->side_count; i += b->data->sides) loss_add(o->options, o->sides + i, share, out);
        if (b->learn) TRY(network_backward(o->net, &o->pass, o->slopes, err));
        out->tokens += o->pass.work.rows;
    }
    return b->learn ? network_end_step(o->net, err) : GESSO_OK;
}
