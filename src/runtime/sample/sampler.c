#include "runtime/sample/sampler.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/sample/random.h"

typedef struct {
    float amount;
    size_t window; /* in tokens; 0 if the penalty is off */
    bool reply_only;
} penalty;

struct sampler {
    sampling fixed; /* the part that is the same at every step */
    uint64_t seed;
    float xtc_probability;
    penalty repetition, presence, frequency;
    size_t widest_window, vocabulary;

    /* The edits of biased tokens come first, and persist. Those of penalized tokens follow, rebuilt at each step. */
    logit_edit *edits;
    size_t edit_count, bias_count;
    uint32_t *edit_index; /* [vocabulary]: 1 + the index of a token's edit, or 0 if it has none */
    int32_t *xtc_exempt;
    tone_curve tone;
};

/* ---- Making one ---- */

static penalty penalty_of(float amount, bool on, size_t context_size) {
    return (penalty){amount, !on ? 0 : context_size ? context_size : SIZE_MAX, context_size == GESSO_WHOLE_REPLY};
}

static logit_edit *edit_of(sampler *s, int32_t id) {
    if (!s->edit_index[id]) {
        s->edits[s->edit_count++] = (logit_edit){.id = id, .repetition = 1};
        s->edit_index[id] = (uint32_t)s->edit_count;
    }
    return &s->edits[s->edit_index[id] - 1];
}

static gesso_status take_processors(sampler *s, const gesso_request_options *o, size_t vocabulary, gesso_error *err) {
    const float r = o->repetition_penalty;
    s->repetition = penalty_of(r, r != 0 && r != 1, o->repetition_context_size);
    s->presence = penalty_of(o->presence_penalty, o->presence_penalty != 0, o->presence_context_size);
    s->frequency = penalty_of(o->frequency_penalty, o->frequency_penalty != 0, o->frequency_context_size);
    s->widest_window = size_max(s->repetition.window, size_max(s->presence.window, s->frequency.window));
    if (!s->widest_window && !o->logit_bias_count && !o->suppress_token_count) return GESSO_OK;

    const size_t most_edits = size_min(s->widest_window, vocabulary) + size_min(o->logit_bias_count, vocabulary) +
                              size_min(o->suppress_token_count, vocabulary);
    s->edits = calloc(most_edits + 1, sizeof *s->edits);
    s->vocabulary = vocabulary;
    s->edit_index = calloc(vocabulary + 1, sizeof *s->edit_index);
    if (!s->edits || !s->edit_index) return error_no_memory(err);
    for (size_t i = 0; i < o->logit_bias_count; i++) {
        const gesso_logit_bias given = o->logit_bias[i];
        if (!isfinite(edit_of(s, given.id)->bias += given.bias))
            return error_set(err, GESSO_INVALID, "logit_bias must be finite, and is not for the id %d", given.id);
    }
    for (size_t i = 0; i < o->suppress_token_count; i++) edit_of(s, o->suppress_tokens[i])->bias = -EDITED_LOGIT_MAX;
    s->bias_count = s->edit_count;
    return GESSO_OK;
}

static gesso_status take_xtc_exempt(sampler *s, const gesso_request_options *o, gesso_error *err) {
    const size_t count = o->xtc_exempt_count;
    if (!count) return GESSO_OK;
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
    TRY(take_processors(s, o, vocabulary, err));
    TRY(take_xtc_exempt(s, o, err));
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
    return sizeof *s + s->edit_count * sizeof *s->edits + s->vocabulary * sizeof *s->edit_index;
}

void sampler_free(sampler *s) {
    if (!s) return;
    free(s->edits);
    free(s->edit_index);
    free(s->xtc_exempt);
    free(s);
}

/* ---- A step ---- */

static void forget_penalties(sampler *s) {
    while (s->edit_count > s->bias_count) s->edit_index[s->edits[--s->edit_count].id] = 0;
    for (logit_edit *edit = s->edits; edit < s->edits + s->bias_count; edit++)
        *edit = (logit_edit){.id = edit->id, .bias = edit->bias, .repetition = 1};
}

static size_t window_tokens(penalty p, size_t count, size_t reply_count) {
    return size_min(p.reply_only ? reply_count : count, p.window);
}

/* `end` is just past the history's last token. The presence penalty is assigned before the frequency one is added. */
static void penalize(sampler *s, const int32_t *end, size_t count, size_t reply_count) {
    for (const int32_t *id = end - window_tokens(s->repetition, count, reply_count); id < end; id++)
        edit_of(s, *id)->repetition = s->repetition.amount;
    for (const int32_t *id = end - window_tokens(s->presence, count, reply_count); id < end; id++)
        edit_of(s, *id)->penalty = s->presence.amount;
    for (const int32_t *id = end - window_tokens(s->frequency, count, reply_count); id < end; id++)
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
