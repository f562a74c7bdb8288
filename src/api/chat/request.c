#include "api/chat/request.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "api/chat/constraint.h"
#include "api/chat/infill.h"
#include "api/chat/transcript.h"
#include "base/settings/table.h"

struct gesso_request {
    engine *engine;
    engine_ticket ticket;
    event_queue *events;
    transcript *transcript;
    constraint constraint;
    /* The caller and the engine each own it. The last to release it frees it, so freeing never waits for a pass. */
    atomic_int owners;
};

static void destroy(gesso_request *request) {
    transcript_free(request->transcript);
    matcher_free(request->constraint.matcher);
    event_queue_free(request->events);
    free(request);
}

static void release(void *context) {
    gesso_request *request = context;
    if (atomic_fetch_sub(&request->owners, 1) == 1) destroy(request);
}

static gesso_status check_options(const gesso_model *model, const gesso_request_options *o, gesso_error *err) {
    const size_t vocabulary = engine_info(model->engine)->vocabulary;
    TRY(settings_check(&sampling_settings, o, vocabulary, err));
    TRY(settings_check(&diffusion_settings, o, vocabulary, err));
    return o->stop_string_count ? gesso_model_supports(model, GESSO_FEATURE_TEXT, err) : GESSO_OK;
}

/* Configs often list only the token that ends a document, or leave the one that ends a turn to the tokenizer's config.
 * A model that ran on through these would go on to write its user's part, or its tools' results. */
static gesso_status append_turn_ends(const gesso_model *model, token_list *out, gesso_error *err) {
    static const char *const spellings[] = {"<turn|>",    "<|tool_response>", "<end_of_turn>", "<|eot_id|>",
                                            "<|eom_id|>", "<|im_end|>",       "<|role_end|>",  "<|return|>",
                                            "<|call|>",   "<|end|>"};
    const size_t count =
        COUNT(spellings) - (model->format.thoughts == THOUGHTS_HARMONY); /* there the last ends any message */
    const tokenizer *t = model->tokenizer;
    for (size_t i = 0; t && i <= count; i++) {
        const bool is_eos = i == count;
        const int32_t id = is_eos ? tokenizer_eos(t) : tokenizer_find(t, spellings[i]);
        if ((is_eos || tokenizer_is_special(t, id)) && (size_t)id < engine_info(model->engine)->vocabulary)
            TRY(tokens_append(out, &id, 1, err));
    }
    return GESSO_OK;
}

/* The tokens that end a reply or a line. XTC would otherwise drop them just when they are due. */
static gesso_status list_endings(const gesso_model *model, token_list *out, gesso_error *err) {
    if (model->tokenizer) TRY(tokenizer_encode(model->tokenizer, "\n", 1, false, out, err));
    const int32_t newline = out->count ? out->ids[out->count - 1] : NO_TOKEN;
    out->count = 0;
    if ((size_t)newline < engine_info(model->engine)->vocabulary) TRY(tokens_append(out, &newline, 1, err));
    size_t end_count = 0;
    const int32_t *ends = engine_end_ids(model->engine, &end_count);
    TRY(tokens_append(out, ends, end_count, err));
    return append_turn_ends(model, out, err);
}

static gesso_status enqueue(const gesso_model *model, const prompt *p, gesso_request_options options,
                            const listener *to, engine_ticket *ticket, gesso_error *err) {
    if (!(options.xtc_probability > 0) || options.xtc_exempt)
        return engine_submit(model->engine, &options, p->images, p->image_count, to, ticket, err);
    token_list endings = {0};
    gesso_status status = list_endings(model, &endings, err);
    options.xtc_exempt = endings.ids;
    options.xtc_exempt_count = endings.count;
    if (status == GESSO_OK) status = engine_submit(model->engine, &options, p->images, p->image_count, to, ticket, err);
    free(endings.ids);
    return status;
}

/* A model that is shown tools but may not call them must say something else. */
static gesso_status suppress_calls(const gesso_model *model, reply_format format, gesso_request_options *options,
                                   token_list *ids, gesso_error *err) {
    const int32_t opening = tokenizer_find(model->tokenizer, reply_format_markers(format).call_open);
    /* In Harmony every message opens as a call does. */
    if ((size_t)opening >= engine_info(model->engine)->vocabulary || format.calls == CALLS_HARMONY) return GESSO_OK;
    TRY(tokens_append(ids, options->suppress_tokens, options->suppress_token_count, err));
    TRY(tokens_append(ids, &opening, 1, err));
    options->suppress_tokens = ids->ids;
    options->suppress_token_count = ids->count;
    return GESSO_OK;
}

static gesso_status start(const gesso_request *first, gesso_model *model, const prompt *p,
                          gesso_request_options options, gesso_request *request, gesso_error *err) {
    if (!(request->events = event_queue_new())) return error_no_memory(err);
    const constraint *must = &request->constraint;
    TRY(first ? constraint_copy(&first->constraint, &request->constraint, err)
              : constraint_for(model, p, &options, &request->constraint, err));
    if (must->governs_text) options.stop_string_count = options.hidden_id_count = 0; /* they would break the text */
    TRY(transcript_new(model->tokenizer, must->format, p, &options, request->events, &request->transcript, err));
    if (must->matcher) transcript_expect_exact(request->transcript);

    token_list stops = {0}, suppressed = {0};
    gesso_status status = tokens_append(&stops, options.stop_ids, options.stop_id_count, err);
    if (status == GESSO_OK && p->tools && prompt_forbids_calls(p))
        status = suppress_calls(model, must->format, &options, &suppressed, err);
    if (status == GESSO_OK && !options.ignore_eos) status = append_turn_ends(model, &stops, err);
    if (status == GESSO_OK && !options.ignore_eos && p->is_infill) status = infill_append_ends(model, &stops, err);
    options.stop_ids = stops.ids;
    options.stop_id_count = stops.count;
    options.prompt_ids = p->tokens.ids;
    options.prompt_id_count = p->tokens.count;
    if (!options.resume_point) options.resume_point = p->preamble_tokens;
    if (!p->is_chat) options.empty_retries = 0; /* a raw text may rightly be complete already */
    listener to = transcript_listener(request->transcript, release, request);
    to.matcher = must->matcher;
    if (status == GESSO_OK) status = enqueue(model, p, options, &to, &request->ticket, err);
    free(stops.ids);
    free(suppressed.ids);
    return status;
}

gesso_status request_submit(gesso_model *model, const prompt *p, const gesso_request_options *options,
                            const gesso_request *first, gesso_request **out, gesso_error *err) {
    *out = NULL;
    TRY(check_options(model, options, err));
    gesso_request *request = calloc(1, sizeof *request);
    if (!request) return error_no_memory(err);
    request->engine = model->engine;
    atomic_init(&request->owners, 2);
    const gesso_status status = start(first, model, p, *options, request, err);
    if (status == GESSO_OK)
        *out = request;
    else
        destroy(request);
    return status;
}

const gesso_event *gesso_request_next(gesso_request *request, int timeout_ms) {
    return event_next(request->events, timeout_ms);
}

int gesso_request_descriptor(gesso_request *request) { return event_descriptor(request->events); }

void gesso_request_cancel(gesso_request *request) { engine_cancel(request->engine, request->ticket); }

void gesso_request_free(gesso_request *request) {
    if (!request) return;
    gesso_request_cancel(request);
    release(request);
}

const char *gesso_finish_name(gesso_finish finish) {
    static const char *const names[] = {"stop", "length", "tool_calls", "cancelled"};
    return (size_t)finish < COUNT(names) ? names[finish] : "error";
}
