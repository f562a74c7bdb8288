#include "apps/server/protocols/sampling_fields.h"

enum { SUPPRESSED_IDS_MAX = 1 << 16 };

/* A row for a field that sets a member of another name. */
#define ALIAS(name, member, ...)                                                                                       \
    &(const setting) { .field = (name), .offset = offsetof(gesso_request_options, member), .type = __VA_ARGS__ }

/* llama.cpp's names. Its window is all of the context at -1, and off at 0. */
static void read_repeat_penalty(refusal *r, const json_t *body, gesso_request_options *o) {
    field_setting(r, body, ALIAS("repeat_penalty", repetition_penalty, SETTING_FLOAT), o, NULL);
    field_setting(r, body, ALIAS("repeat_last_n", repetition_context_size, SETTING_LIMIT), o, NULL);
    if (json_member(body, "repeat_last_n") && json_figure(body, "repeat_last_n") == 0) o->repetition_penalty = 0;
}

/* In completions `logprobs` is the number of alternatives; elsewhere it is a switch. Either is taken everywhere. */
static void read_logprobs(refusal *r, const json_t *body, gesso_request_options *o) {
    const json_t *given = json_member(body, "logprobs");
    if (!given) return;
    o->logprobs = json_is_number(given) || field_flag(r, body, "logprobs", false);
    if (!o->logprobs) o->top_logprobs = 0;
    if (json_is_number(given))
        field_setting(r, body, ALIAS("logprobs", top_logprobs, SETTING_INT, .most = GESSO_TOP_LOGPROBS_MAX), o, NULL);
}

/* A mode may also be a member of `hlg`. The last that is true is chosen, and a false one undoes the server's choice. */
static void read_hlg_switches(refusal *r, const json_t *body, gesso_request_options *o) {
    static const char *const modes[] = {"hlg.piecewise", "hlg.oetf", "hlg.eotf", "hlg.pipeline", "hlg.shaper"};
    const json_t *hlg = field_object(r, body, "hlg");
    if (json_is_false(json_member(hlg, modes[o->hlg_mode] + sizeof "hlg"))) o->hlg_mode = GESSO_HLG_PIECEWISE;
    for (size_t i = 0; i < COUNT(modes); i++) {
        bool chosen = false;
        field_setting(r, body, &(const setting){.field = modes[i], .type = SETTING_BOOL}, &chosen, NULL);
        if (chosen) o->hlg_mode = (gesso_hlg_mode)i;
    }
}

static void check_curve(refusal *r, const json_t *body) {
    const json_t *curve = field_object(r, body, "curve"), *space = json_member(curve, "space");
    if (space && !string_is(space, "logprob")) refuse_field(r, "curve.space", "must be \"logprob\"");
    if (curve) required(r, "curve.points", json_member(curve, "points"));
}

static void read_table(refusal *r, const json_t *body, const setting_table *table, gesso_request_options *o,
                       setting_memory *lists) {
    FOR_EACH_SETTING (row, table)
        if (!row->custom_field) field_setting(r, body, row, o, lists);
}

/* The tables come last, so a field's own name wins over another spelling. */
void sampling_fields_read(refusal *r, const json_t *body, gesso_request_options *o, setting_memory *lists) {
    read_repeat_penalty(r, body, o);
    read_logprobs(r, body, o);
    read_hlg_switches(r, body, o);
    check_curve(r, body);
    if (json_array_size(json_member(body, "suppress_tokens")) > SUPPRESSED_IDS_MAX)
        refuse_field(r, "suppress_tokens", "may list at most %d", SUPPRESSED_IDS_MAX);
    read_table(r, body, &sampling_settings, o, lists);
    read_table(r, body, &diffusion_settings, o, lists);
    o->logprobs |= o->top_logprobs > 0;
}
