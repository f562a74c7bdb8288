#include "runtime/sample/sampler.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/sample/random.h"

enum { REPETITION_WINDOW = 20, XTC_EXEMPT_MAX = 1024 };

typedef struct {
    float amount;
    size_t window; /* in tokens; 0 if the penalty is off */
    bool reply_only;
} penalty;

struct sampler {
    sampling fixed; /* all that no step changes */
    uint64_t seed;
    float xtc_probability;
    penalty repetition, presence, frequency;
    size_t widest_window, vocabulary;

    /* The biased tokens come first, and stay. Those of the penalties' windows follow, for one step. */
    logit_edit *edits;
    size_t edit_count, bias_count;
    uint32_t *places; /* [vocabulary]: one more than the index of a token's edit, or 0 */
    int32_t *xtc_exempt;
    tone_curve tone;
};

void sampler_defaults(gesso_request_options *o) {
    o->repetition_context_size = REPETITION_WINDOW;
    o->presence_context_size = o->frequency_context_size = GESSO_WHOLE_REPLY;
    o->min_tokens_to_keep = 1;
    o->xtc_threshold = 0.1f;
    tone_defaults(o);
}

/* ---- Making one ---- */

static gesso_status check_numbers(const gesso_request_options *o, gesso_error *err) {
#define NUMBER(name, least, most, words)                                                                               \
    { #name, o->name, least, most, words }
    const struct {
        const char *name;
        float value, least, most;
        const char *expected;
    } numbers[] = {
        NUMBER(temperature, 0, INFINITY, "0 or more"),
        NUMBER(top_p, 0, 1, "from 0 to 1"),
        NUMBER(min_p, 0, 1, "from 0 to 1"),
        NUMBER(xtc_probability, 0, 1, "from 0 to 1"),
        NUMBER(xtc_threshold, 0, 0.5f, "from 0 to 0.5"),
        NUMBER(repetition_penalty, 0, INFINITY, "0 or more"),
        NUMBER(presence_penalty, -INFINITY, INFINITY, "finite"),
        NUMBER(frequency_penalty, -INFINITY, INFINITY, "finite"),
    };
#undef NUMBER
    for (size_t i = 0; i < COUNT(numbers); i++)
        if (!(isfinite(numbers[i].value) && numbers[i].value >= numbers[i].least &&
              numbers[i].value <= numbers[i].most))
            return error_set(err, GESSO_INVALID, "%s must be %s, not %g", numbers[i].name, numbers[i].expected,
                             numbers[i].value);
    if (o->top_logprobs > GESSO_TOP_LOGPROBS_MAX)
        return error_set(err, GESSO_INVALID, "top_logprobs must be from 0 to %d, not %zu", GESSO_TOP_LOGPROBS_MAX,
                         o->top_logprobs);
    return GESSO_OK;
}

static gesso_status check_id(const char *name, int32_t id, size_t vocabulary, gesso_error *err) {
    if (id >= 0 && (size_t)id < vocabulary) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "%s has the id %d, which is outside the vocabulary of %zu", name, id,
                     vocabulary);
}

static penalty penalty_of(float amount, bool on, size_t context_size) {
    return (penalty){amount, !on ? 0 : context_size ? context_size : SIZE_MAX, context_size == GESSO_WHOLE_REPLY};
}

static logit_edit *edit_of(sampler *s, int32_t id) {
    if (!s->places[id]) {
        s->edits[s->edit_count++] = (logit_edit){.id = id, .repetition = 1};
        s->places[id] = (uint32_t)s->edit_count;
    }
    return &s->edits[s->places[id] - 1];
}

static gesso_status take_processors(sampler *s, const gesso_request_options *o, size_t vocabulary, gesso_error *err) {
    const float r = o->repetition_penalty;
    s->repetition = penalty_of(r, r != 0 && r != 1, o->repetition_context_size);
    s->presence = penalty_of(o->presence_penalty, o->presence_penalty != 0, o->presence_context_size);
    s->frequency = penalty_of(o->frequency_penalty, o->frequency_penalty != 0, o->frequency_context_size);
    s->widest_window = size_max(s->repetition.window, size_max(s->presence.window, s->frequency.window));
    if (!s->widest_window && !o->logit_bias_count && !o->suppress_token_count) return GESSO_OK;
    if (o->logit_bias_count && !o->logit_bias)
        return error_set(err, GESSO_INVALID, "logit_bias is NULL, but its count is not 0");
    if (o->suppress_token_count && !o->suppress_tokens)
        return error_set(err, GESSO_INVALID, "suppress_tokens is NULL, but its count is not 0");

    const size_t most_edits = size_min(s->widest_window, vocabulary) + size_min(o->logit_bias_count, vocabulary) +
                              size_min(o->suppress_token_count, vocabulary);
    s->edits = calloc(most_edits + 1, sizeof *s->edits);
    s->vocabulary = vocabulary;
    s->places = calloc(vocabulary + 1, sizeof *s->places);
    if (!s->edits || !s->places) return error_no_memory(err);
    for (size_t i = 0; i < o->logit_bias_count; i++) {
        const gesso_logit_bias given = o->logit_bias[i];
        TRY(check_id("logit_bias", given.id, vocabulary, err));
        if (!isfinite(edit_of(s, given.id)->bias += given.bias))
            return error_set(err, GESSO_INVALID, "logit_bias must be finite, and is not for the id %d", given.id);
    }
    for (size_t i = 0; i < o->suppress_token_count; i++) {
        TRY(check_id("suppress_tokens", o->suppress_tokens[i], vocabulary, err));
        edit_of(s, o->suppress_tokens[i])->bias = -EDITED_LOGIT_MAX;
    }
    s->bias_count = s->edit_count;
    return GESSO_OK;
}

static gesso_status take_xtc_exempt(sampler *s, const gesso_request_options *o, size_t vocabulary, gesso_error *err) {
    const size_t count = o->xtc_exempt_count;
    if (!count) return GESSO_OK;
    if (!o->xtc_exempt) return error_set(err, GESSO_INVALID, "xtc_exempt is NULL, but its count is not 0");
    if (count > XTC_EXEMPT_MAX)
        return error_set(err, GESSO_INVALID, "xtc_exempt may list at most %d ids", XTC_EXEMPT_MAX);
    for (size_t i = 0; i < count; i++) TRY(check_id("xtc_exempt", o->xtc_exempt[i], vocabulary, err));
    if (!(s->xtc_exempt = calloc(count, sizeof *s->xtc_exempt))) return error_no_memory(err);
    memcpy(s->xtc_exempt, o->xtc_exempt, count * sizeof *s->xtc_exempt);
    return GESSO_OK;
}

static sampling filter_chain(const sampler *s, const gesso_request_options *o, size_t vocabulary) {
    return (sampling){.divisor = 1,
                      .temperature = o->temperature,
                      .top_p = o->top_p < 1 ? o->top_p : 0,
                      .min_p = o->min_p,
                      .min_kept = (uint32_t)size_min(o->min_tokens_to_keep, vocabulary),
                      .xtc_threshold = o->xtc_threshold,
                      .xtc_exempt = s->xtc_exempt,
                      .xtc_exempt_count = (uint32_t)o->xtc_exempt_count,
                      .top_k = o->top_k < vocabulary ? (uint32_t)o->top_k : 0};
}

static gesso_status set_up(sampler *s, const gesso_request_options *o, size_t vocabulary, gesso_error *err) {
    TRY(check_numbers(o, err));
    TRY(take_processors(s, o, vocabulary, err));
    TRY(take_xtc_exempt(s, o, vocabulary, err));
    const bool drawn = o->curve || o->curve_point_count;
    if (o->hlg) TRY(tone_from_hlg(o, &s->tone, err));
    if (drawn) TRY(tone_from_points(o->curve, o->curve_point_count, &s->tone, err));

    s->seed = o->seed;
    const bool greedy = o->temperature < TEMPERATURE_MIN;
    if (drawn || (o->hlg && !greedy)) {
        s->fixed = (sampling){.divisor = 1, .temperature = 1, .tone = &s->tone};
    } else if (greedy) {
        s->fixed = (sampling){.divisor = 1};
    } else {
        s->fixed = filter_chain(s, o, vocabulary);
        s->xtc_probability = o->xtc_probability;
    }
    return GESSO_OK;
}

gesso_status sampler_new(const gesso_request_options *options, size_t vocabulary, sampler **out, gesso_error *err) {
    if (!(*out = calloc(1, sizeof **out))) return error_no_memory(err);
    const gesso_status status = set_up(*out, options, vocabulary, err);
    if (status == GESSO_OK) return status;
    sampler_free(*out);
    *out = NULL;
    return status;
}

size_t sampler_bytes(const sampler *s) {
    return sizeof *s + s->edit_count * sizeof *s->edits + s->vocabulary * sizeof *s->places;
}

void sampler_free(sampler *s) {
    if (!s) return;
    free(s->edits);
    free(s->places);
    free(s->xtc_exempt);
    free(s);
}

/* ---- A step ---- */

static void forget_penalties(sampler *s) {
    while (s->edit_count > s->bias_count) s->places[s->edits[--s->edit_count].id] = 0;
    for (logit_edit *edit = s->edits; edit < s->edits + s->bias_count; edit++)
        *edit = (logit_edit){.id = edit->id, .bias = edit->bias, .repetition = 1};
}

static size_t reach(penalty p, size_t count, size_t reply_count) {
    return size_min(p.reply_only ? reply_count : count, p.window);
}

/* `end` is just past the history's last token. Presence goes first, so that it may set what frequency adds to. */
static void penalize(sampler *s, const int32_t *end, size_t count, size_t reply_count) {
    for (const int32_t *id = end - reach(s->repetition, count, reply_count); id < end; id++)
        edit_of(s, *id)->repetition = s->repetition.amount;
    for (const int32_t *id = end - reach(s->presence, count, reply_count); id < end; id++)
        edit_of(s, *id)->penalty = s->presence.amount;
    for (const int32_t *id = end - reach(s->frequency, count, reply_count); id < end; id++)
        edit_of(s, *id)->penalty += s->frequency.amount;
}

sampling sampler_step(sampler *s, const int32_t *history, size_t count, size_t step) {
    if (s->widest_window) {
        forget_penalties(s);
        penalize(s, history + count, count, size_min(step, count));
    }
    sampling how = s->fixed;
    how.edits = s->edits;
    how.edit_count = (uint32_t)s->edit_count;
    how.key = random_step_key(s->seed, step);
    if (s->xtc_probability > 0) {
        random_key coin = how.key;
        how.key = random_next(&coin);
        how.xtc = random_uniform(random_word_at(coin, 0, 1)) <= s->xtc_probability;
    }
    return how;
}

sampling sampler_bias(const sampler *s) {
    return (sampling){.edits = s->edits, .edit_count = (uint32_t)s->bias_count, .divisor = 1};
}
