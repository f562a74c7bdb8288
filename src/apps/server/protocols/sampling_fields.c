#include "apps/server/protocols/sampling_fields.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

enum { EXEMPT_IDS_MAX = 1024, SUPPRESSED_IDS_MAX = 1 << 16 };

/* Never NULL for an empty list, which is not the same as none. */
static void *new_list(refusal *r, size_t count, size_t element_bytes) {
    void *list = calloc(count + 1, element_bytes);
    if (!list) refuse_no_memory(r);
    return list;
}

int32_t *field_token_ids(refusal *r, const json_t *body, const char *name, size_t most, size_t *count) {
    const json_t *given = field_array(r, body, name);
    if (json_array_size(given) > most) refuse_field(r, name, "may list at most %zu", most);
    int32_t *ids = given && !r->status ? new_list(r, json_array_size(given), sizeof *ids) : NULL;
    if (!ids) return NULL;
    for (*count = 0; *count < json_array_size(given); ++*count) {
        const json_t *id = json_array_get(given, *count);
        ids[*count] = (int32_t)json_integer_value(id);
        if (!json_is_integer(id) || ids[*count] != json_integer_value(id))
            refuse_field(r, name, "must be a list of token ids");
    }
    return ids;
}

static bool is_ordinary_number(const json_t *value) {
    return json_is_number(value) && fabs(json_number_value(value)) < 1e30;
}

/* An object by id, or llama.cpp's list of pairs, in which false bans a token. */
static void read_logit_bias(refusal *r, const json_t *body, gesso_request_options *o, sampling_lists *lists) {
    enum { BAN = -100 };
    json_t *given = json_member(body, "logit_bias"), *bias, *pair;
    if (!json_is_array(given)) given = field_object(r, body, "logit_bias");
    const size_t count = json_object_size(given) + json_array_size(given);
    if (!given || !(lists->logit_bias = new_list(r, count, sizeof *lists->logit_bias))) return;
    o->logit_bias = lists->logit_bias;
    o->logit_bias_count = 0;
    const char *key;
    json_object_foreach (given, key, bias) {
        char *end = NULL;
        const long long id = strtoll(key, &end, 10);
        if (!isdigit((unsigned char)*key) || *end || id > INT32_MAX || !is_ordinary_number(bias))
            refuse_field(r, "logit_bias", "must map token ids to numbers, which its member \"%.40s\" does not", key);
        else
            lists->logit_bias[o->logit_bias_count++] = (gesso_logit_bias){(int32_t)id, (float)json_number_value(bias)};
    }
    for (size_t i = 0; (pair = json_array_get(given, i)); i++) {
        const json_t *id = json_array_get(pair, 0);
        bias = json_array_get(pair, 1);
        if (json_array_size(pair) != 2 || !json_is_integer(id) || (uint64_t)json_integer_value(id) > INT32_MAX ||
            !(is_ordinary_number(bias) || json_is_false(bias)))
            refuse_field(r, "logit_bias", "must list pairs of a token id and a number, which logit_bias[%zu] is not",
                         i);
        else
            lists->logit_bias[o->logit_bias_count++] = (gesso_logit_bias){
                (int32_t)json_integer_value(id), json_is_false(bias) ? BAN : (float)json_number_value(bias)};
    }
}

/* llama.cpp's names. Its window is all of the context at -1, and off at 0. */
static void read_repeat_penalty(refusal *r, const json_t *body, gesso_request_options *o) {
    const json_t *window = json_member(body, "repeat_last_n");
    o->repetition_penalty = field_real(r, body, "repeat_penalty", o->repetition_penalty);
    if (!window) return;
    o->repetition_context_size = json_integer_value(window) == -1 ? 0 : field_count(r, body, "repeat_last_n", 0, 0);
    if (json_number_value(window) == 0) o->repetition_penalty = 0;
}

static void read_curve(refusal *r, const json_t *body, gesso_request_options *o, sampling_lists *lists) {
    const json_t *curve = field_object(r, body, "curve"), *space = json_member(curve, "space");
    if (!curve) return;
    const json_t *points = json_member(curve, "points");
    if (space && !string_is(space, "logprob")) refuse_field(r, "curve.space", "must be \"logprob\"");
    if (!json_is_array(points)) refuse_field(r, "curve.points", "must be a list");
    if (r->status || !(lists->curve = new_list(r, json_array_size(points), sizeof *lists->curve))) return;
    o->curve = lists->curve;
    o->curve_point_count = json_array_size(points);
    for (size_t i = 0; i < o->curve_point_count; i++) {
        const json_t *point = json_array_get(points, i), *x = json_member(point, "x_pct"),
                     *y = json_member(point, "y_pct");
        if (is_ordinary_number(x) && is_ordinary_number(y))
            lists->curve[i] = (gesso_curve_point){(float)json_number_value(x), (float)json_number_value(y)};
        else
            refuse_field(r, "curve.points", "must each have the numbers x_pct and y_pct");
    }
}

/* Without `mode`, the last of these members that is true chooses it. One that is false undoes the server's choice. */
static void read_hlg_mode(refusal *r, const json_t *hlg, gesso_request_options *o) {
    static const char *const modes[] = {"piecewise", "oetf", "eotf", "pipeline", "shaper"};
    if (json_is_false(json_member(hlg, modes[o->hlg_mode]))) o->hlg_mode = GESSO_HLG_PIECEWISE;
    for (size_t i = 0; i < COUNT(modes); i++)
        if (field_flag(r, hlg, modes[i], false)) o->hlg_mode = (gesso_hlg_mode)i;
    const int mode = field_choice(r, hlg, "mode", "piecewise|oetf|eotf|pipeline|shaper");
    if (mode >= 0) o->hlg_mode = (gesso_hlg_mode)mode;
}

/* For the members whose 0 the options take as "the mode's default". */
static float positive(refusal *r, const json_t *hlg, const char *name, float fallback) {
    const float value = field_real(r, hlg, name, fallback);
    if (json_member(hlg, name) && !(value > 0)) refuse_field(r, name, "must be above 0");
    return value;
}

static void read_hlg(refusal *outer, const json_t *body, gesso_request_options *o) {
    const json_t *hlg = field_object(outer, body, "hlg");
    refusal inner = {0}, *r = &inner;
    o->hlg = field_flag(r, hlg, "enabled", o->hlg);
    read_hlg_mode(r, hlg, o);
    const int pivot = field_choice(r, hlg, "pivot", "top|entropy|median");
    if (pivot >= 0) o->hlg_pivot = (gesso_hlg_pivot)pivot;
#define READ(reader, name) o->hlg_##name = reader(r, hlg, #name, o->hlg_##name)
    READ(positive, gain);
    READ(positive, lw);
    READ(positive, max_brightness);
    READ(field_real, width);
    READ(field_real, shoulder);
    READ(field_real, toe);
    READ(field_real, pivot_offset);
    READ(field_real, window);
    READ(field_real, x_m);
    READ(field_real, y_m);
    READ(field_real, x_floor);
    READ(field_real, y_floor);
    READ(field_real, p);
    READ(field_real, s_m);
    READ(field_real, shoulder_a);
    READ(field_real, target_gap);
    READ(field_real, ref_gap);
#undef READ
    if (!inner.status || outer->status) return;
    refuse(outer, inner.status, "hlg.%s", inner.cause.message);
    outer->field = "hlg";
}

/* Some clients write "off" as -1. */
static size_t count_or_off(refusal *r, const json_t *body, const char *name, size_t fallback) {
    return json_number_value(json_member(body, name)) == -1 ? 0 : field_count(r, body, name, 0, fallback);
}

/* In completions `logprobs` is the number of alternatives; elsewhere it is a switch. Either is taken everywhere. */
static void read_logprobs(refusal *r, const json_t *body, gesso_request_options *o) {
    const json_t *given = json_member(body, "logprobs");
    if (json_is_number(given)) {
        o->logprobs = true;
        o->top_logprobs = field_count(r, body, "logprobs", 0, 0);
        if (o->top_logprobs > GESSO_TOP_LOGPROBS_MAX)
            refuse_field(r, "logprobs", "may be at most %d", GESSO_TOP_LOGPROBS_MAX);
    } else if (given && !(o->logprobs = field_flag(r, body, "logprobs", false))) {
        o->top_logprobs = 0;
    }
    o->top_logprobs = count_or_off(r, body, "top_logprobs", o->top_logprobs);
    o->logprobs |= o->top_logprobs > 0;
}

void sampling_fields_read(refusal *r, const json_t *body, gesso_request_options *o, sampling_lists *lists) {
    read_repeat_penalty(r, body, o);
#define REAL(name) o->name = field_real(r, body, #name, o->name)
#define WHOLE(name, least) o->name = field_count(r, body, #name, least, o->name)
    REAL(temperature);
    REAL(top_p);
    REAL(min_p);
    WHOLE(min_tokens_to_keep, 1);
    REAL(xtc_probability);
    REAL(xtc_threshold);
    REAL(repetition_penalty);
    REAL(presence_penalty);
    REAL(frequency_penalty);
    WHOLE(repetition_context_size, 0);
    WHOLE(presence_context_size, 0);
    WHOLE(frequency_context_size, 0);
#undef REAL
#undef WHOLE
    o->top_k = count_or_off(r, body, "top_k", o->top_k);
    lists->xtc_exempt = field_token_ids(r, body, "xtc_exempt", EXEMPT_IDS_MAX, &o->xtc_exempt_count);
    if (lists->xtc_exempt) o->xtc_exempt = lists->xtc_exempt;
    lists->suppress_tokens = field_token_ids(r, body, "suppress_tokens", SUPPRESSED_IDS_MAX, &o->suppress_token_count);
    if (lists->suppress_tokens) o->suppress_tokens = lists->suppress_tokens;
    read_logit_bias(r, body, o, lists);
    read_logprobs(r, body, o);
    read_hlg(r, body, o);
    read_curve(r, body, o, lists);
}

void sampling_lists_free(sampling_lists *lists) {
    free(lists->logit_bias);
    free(lists->curve);
    free(lists->xtc_exempt);
    free(lists->suppress_tokens);
    free(lists->json_schema);
    free(lists->regex);
}
