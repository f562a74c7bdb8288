/* What adaptive drafting may lose and must gain, on scripted results. Time is that of the passes that are planned, by
 * the policy's own costs, in plain decode steps. */
#include <stdlib.h>

#include "runtime/decode/decoder.h"
#include "support/check.h"

enum { VOCABULARY = 1 << 20, PROMPT = 4, PREDICTED = 32, TOGETHER_MAX = 32, WRONG = 7 };

static const pass_costs CPU = {.row = 0.2f}, GPU = {.row = 0.005f, .experts = 0.05f, .chosen = 0.06f, .mixed = 0.2f};
static const float GUESS_COST = 0.12f; /* of the draft model */

typedef struct {
    pass_costs costs;
    gesso_draft_kind kind;
    bool right; /* the source's guesses are */
    draft_account accounts[DRAFT_KINDS];
    double time, plain_time;
    size_t tries; /* passes that were marked as such */
} script;

static script *running;

/* The model's text. Where guesses are to be right it repeats itself, and otherwise no token comes twice. */
static int32_t token_at(size_t position) { return (int32_t)(100 + (running->right ? position % 3 : position)); }

static int32_t guess_at(size_t position) { return running->right ? token_at(position) : WRONG; }

static draft_token guess(draft_source *source, const draft_query *q) {
    running->time += source->cost;
    return draft_with_probability(guess_at(q->d->count + q->drafts), 1);
}

static void free_source(draft_source *s) { free(s); }

static gesso_status new_draft_model(const void *context, gesso_draft_kind kind, draft_source **out, gesso_error *err) {
    (void)context, (void)kind;
    if (!(*out = malloc(sizeof **out))) return error_no_memory(err);
    **out = (draft_source){.next = guess, .free = free_source, .longest = 8, .cost = GUESS_COST};
    return GESSO_OK;
}

static bool on_tokens(void *context, const int32_t *ids, size_t *count, const gesso_block *block) {
    (void)context, (void)ids, (void)count, (void)block;
    return true;
}

/* Wrong n-grams come from a prediction that has each pair of the text's tokens, followed by WRONG. */
static decoder *start(const script *s, size_t tokens, size_t fixed_length) {
    static float soft_embedding[1];
    int32_t prompt[PROMPT], prediction[3 * PREDICTED];
    for (size_t i = 0; i < COUNT(prediction); i++) prediction[i] = i % 3 < 2 ? token_at(i / 3 + i % 3) : WRONG;
    for (size_t i = 0; i < PROMPT; i++) prompt[i] = token_at(i);
    const decoder_model m = {GESSO_MODEL_DIFFUSION, VOCABULARY, .context = 1 << 16, .canvas_length = 256,
                             .new_draft_source = new_draft_model};
    const gesso_request_options o = {.prompt_ids = prompt,
                                     .prompt_id_count = PROMPT,
                                     .max_tokens = tokens,
                                     .decoding = GESSO_DECODING_CAUSAL,
                                     .draft_kind = s->kind,
                                     .num_draft_tokens = fixed_length,
                                     .prediction_ids = prediction,
                                     .prediction_id_count = s->right ? 0 : COUNT(prediction),
                                     .ngram_min = 1,
                                     .ngram_max = 2};
    decoder *d = NULL;
    gesso_error err;
    CHECK_OK(decoder_new(&m, &o, &(listener){.tokens = on_tokens}, &d, &err));
    d->soft_embedding = soft_embedding;
    return d;
}

static void answer(const span *s) {
    for (size_t i = 0; i < s->outputs; i++) {
        const size_t position = s->position + s->rows - s->outputs + i;
        const int32_t token = s->role == ROLE_DENOISE ? guess_at(position) : token_at(position + 1);
        s->choices[i] = (row_choice){token, token, 1, 0};
    }
}

/* False once all have finished. */
static bool run_pass(script *s, decoder **all, size_t together) {
    decoder *live[TOGETHER_MAX];
    size_t count = 0, drafted_rows = 0;
    for (size_t i = 0; i < together; i++)
        if (!all[i]->finished) live[count++] = all[i];
    if (!count) return false;
    s->accounts[s->kind].planned = 0;
    for (size_t i = 0; i < count; i++) {
        span spans[DECODER_SPANS_MAX];
        const decoder_room room = {128, 128, .draft_rows = 127, {s->costs, count}, s->accounts};
        const size_t planned = live[i]->ops->plan(live[i], room, spans);
        for (size_t j = 0; j < planned; j++) answer(&spans[j]);
        if (planned > 1) drafted_rows += spans[1].rows;
        s->tries += live[i]->tries_source;
    }
    s->time += pass_time(&s->costs, count + drafted_rows);
    if (drafted_rows) s->time += s->costs.mixed * pass_time(&s->costs, count);
    for (size_t i = 0; i < count; i++) live[i]->ops->absorb(live[i], &(pass_report){0});
    return true;
}

/* Gives the time of these replies over their time without drafts. */
static double reply(script *s, size_t together, size_t tokens, size_t fixed_length) {
    running = s;
    decoder *all[TOGETHER_MAX];
    for (size_t i = 0; i < together; i++) all[i] = start(s, tokens, fixed_length);
    const double before = s->time, plain = (double)tokens * pass_time(&s->costs, together);
    while (run_pass(s, all, together)) continue;
    for (size_t i = 0; i < together; i++) decoder_free(all[i]);
    s->plain_time += plain;
    running = NULL;
    return (s->time - before) / plain;
}

static const gesso_draft_kind KINDS[] = {GESSO_DRAFT_NGRAM, GESSO_DRAFT_MODEL, GESSO_DRAFT_CANVAS};

/* The allowance is 1%, and the overdraft and the last try, at most 8 tokens, are under 0.2% of these 4,096 steps. */
static void test_a_useless_source_costs_its_allowance(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT(KINDS); kind++)
        for (size_t gpu = 0; gpu < 2; gpu++)
            for (size_t together = 1; together <= TOGETHER_MAX; together *= 2)
                for (size_t tokens = 8; tokens <= 512; tokens *= 8) {
                    script s = {gpu ? GPU : CPU, .kind = KINDS[kind]};
                    for (size_t done = 0; done < 4096; done += tokens) reply(&s, together, tokens, 0);
                    CHECK(s.time <= 1.012 * s.plain_time, "kind %d, GPU %zu, %zu at once, of %zu tokens: %g", s.kind,
                          gpu, together, tokens, s.time / s.plain_time);
                    CHECK(together > 1 || s.tries, "kind %d, GPU %zu: it was never tried", s.kind, gpu);
                }
}

/* Even the first: 3% is the goal. */
static void test_no_reply_pays_much_for_a_useless_source(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT(KINDS); kind++)
        for (size_t together = 1; together <= TOGETHER_MAX; together *= 2) {
            script s = {GPU, .kind = KINDS[kind]};
            for (size_t i = 0; i < 8; i++) {
                const double time = reply(&s, together, 160, 0);
                CHECK(time <= 1.03, "kind %d, %zu at once, reply %zu: %g", s.kind, together, i, time);
            }
        }
}

static void test_a_good_source_is_used_at_once(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT(KINDS); kind++) {
        script s = {GPU, KINDS[kind], .right = true};
        const double time = reply(&s, 1, 64, 0);
        CHECK(time < 0.5, "kind %d: %g", s.kind, time);
        s.tries = 0;
        reply(&s, 1, 64, 0);
        CHECK(!s.tries, "kind %d: a source that has paid off is not on trial", s.kind);
    }
}

/* A canvas's try costs under 4 tokens, which takes 400 to write off. A guess of the others costs under a half. */
static void test_a_source_that_becomes_good_is_found(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT(KINDS); kind++) {
        script s = {GPU, .kind = KINDS[kind]};
        for (size_t i = 0; i < 100; i++) reply(&s, 1, 16, 0);
        s.right = true;
        reply(&s, 1, s.kind == GESSO_DRAFT_CANVAS ? 400 : 50, 0);
        const double time = reply(&s, 1, 64, 0);
        CHECK(time < 0.5, "kind %d: %g", s.kind, time);
    }
}

static void test_right_ngrams_pay_off_debt(void **state) {
    (void)state;
    script s = {CPU, GESSO_DRAFT_NGRAM, .right = true, .accounts[GESSO_DRAFT_NGRAM].balance = -4};
    const double time = reply(&s, 1, 64, 0); /* the allowance alone would take 300 tokens */
    CHECK(time < 0.5, "%g", time);
}

static void test_a_fixed_length_is_not_held_against_others(void **state) {
    (void)state;
    script s = {GPU, .kind = GESSO_DRAFT_MODEL};
    CHECK(reply(&s, 1, 64, 4) > 1.5, "a fixed length drafts in every round");
    s.right = true;
    CHECK(reply(&s, 1, 64, 0) < 0.5, "the next request rested");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_useless_source_costs_its_allowance),
        cmocka_unit_test(test_no_reply_pays_much_for_a_useless_source),
        cmocka_unit_test(test_a_good_source_is_used_at_once),
        cmocka_unit_test(test_a_source_that_becomes_good_is_found),
        cmocka_unit_test(test_right_ngrams_pay_off_debt),
        cmocka_unit_test(test_a_fixed_length_is_not_held_against_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
