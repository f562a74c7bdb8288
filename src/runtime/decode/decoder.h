/* A decoder is the state machine of one request. `plan` names its next spans, and `absorb` takes their results and
 * tells the listener. It knows nothing of threads, devices or cache pages, so it can be tested on scripted results. */
#pragma once

#include "base/error.h"
#include "runtime/backend/batch.h"
#include "runtime/decode/draft_policy.h"
#include "runtime/decode/key.h"
#include "runtime/decode/listener.h"
#include "runtime/model/masking.h"
#include "runtime/sample/sampler.h"
#include "text/grammar/matcher.h"

enum { DECODER_SPANS_MAX = 2 };

typedef struct decoder decoder;

/* What a decoder needs to know of the model. */
typedef struct decoder_model {
    gesso_model_kind kind;
    size_t vocabulary, context, canvas_length;
    masking masks;
    const int32_t *end_ids;
    size_t end_id_count;
    bool headless;
    size_t hidden;
    bool recurrent;
    gesso_draft_kind default_draft_kind;
    /* Makes the sources that run weights of their own: a draft model's and a draft head's. */
    gesso_status (*new_draft_source)(const void *context, gesso_draft_kind kind, draft_source **out, gesso_error *err);
    const void *draft_context;
} decoder_model;

/* The rows that a plan may take. */
typedef struct {
    size_t rows;
    size_t chunk_rows; /* at most this many of them from the prompt */
    size_t forks;      /* spans with `fork` set, beside the others */
    size_t draft_rows;
    draft_load load;
    draft_account *accounts; /* the model's, [DRAFT_KINDS] */
    bool late_masks;         /* its first span may have write_masks */
} decoder_room;

typedef struct {
    double end_ms;
    float experts_touched; /* by a layer, on average */
} pass_report;

typedef struct {
    /* Fills in up to DECODER_SPANS_MAX spans and then any forks, but for their pages and images, and returns how
     * many: 0 if there is too little room. A plan that is never run leaves no trace beyond its pass. */
    size_t (*plan)(decoder *d, decoder_room room, span *spans);
    /* The last plan has been run. */
    void (*absorb)(decoder *d, const pass_report *report);
    void (*free)(decoder *d);
} decoder_ops;

/* The settings that any kind of decoder may have. The sampler and each kind keep their own. */
typedef struct {
    const char *adapter; /* borrowed until the engine has queued the decoder */
    size_t resume_point;
    bool logprobs;
    size_t top_logprobs;
} decoder_options;

/* The first member of each kind's own struct. */
struct decoder {
    const decoder_ops *ops;
    decoder_options options;
    listener to;
    sampler *sampler; /* NULL if it writes no reply */
    size_t vocabulary;
    masking masks;

    int32_t *tokens; /* the prompt, then the reply so far */
    size_t count, capacity;
    placed_image *images; /* in the prompt, in order */
    size_t image_count;
    sequence_key key;
    size_t limit;     /* the count at which the reply is cut */
    size_t context;   /* which the limit never passes */
    size_t uncounted; /* tokens of the reply that raised the limit */
    /* How many of the tokens are in the cache. The engine may lower it, and the next plans then catch up. */
    size_t cached;
    /* How many tokens before the last have rows whose results are still wanted, so that no kept prefix may stand in
     * for them. */
    size_t rows_owed;
    bool packed; /* it ends with its prompt and needs no soft embedding, so it runs beside the engine's max_requests */
    bool wants_to_draft; /* in its last plan, even if that had no room for drafts */
    bool tries_source;   /* its last plan has rows of a source that has not paid off, so their shape may not recur */
    bool transient;      /* its pages are not kept for later prompts */
    int32_t *stop_ids;
    size_t stop_id_count;
    size_t kind_bytes; /* of its kind's own arrays */

    float *soft_embedding; /* device [canvas_length, hidden], lent by the engine while the request runs */
    void *states;          /* likewise, for a span's states_out */
    void *pages;           /* its kv_sequence, which only a draft head reads */
    double started_ms, prefilled_ms;
    bool finished;
    gesso_end end;
};

/* Makes the kind of decoder that the model needs. The options have passed settings_check; this checks them against
 * the model, and copies what it needs. */
gesso_status decoder_new(const decoder_model *m, const gesso_request_options *options, const listener *to,
                         decoder **out, gesso_error *err);
void decoder_free(decoder *d); /* accepts NULL */
/* Gives a new decoder of any kind its prompt's images, and takes a reference to each. */
gesso_status decoder_add_images(decoder *d, const placed_image *images, size_t count, gesso_error *err);

/* About how much host memory it has touched, with its sampler and its matcher. */
size_t decoder_host_bytes(const decoder *d);

/* How many of a sequence's first `count` tokens can be cached: of a block-causal model's, only whole blocks. */
static inline size_t decoder_cacheable(const decoder *d, size_t count) {
    return d->masks.block ? count - count % d->masks.block : count;
}
/* Whether the next plan is a chunk of the prompt. */
static inline bool decoder_in_prompt(const decoder *d) {
    return d->cached < decoder_cacheable(d, d->end.prompt_tokens);
}
/* Marks the reply as over. The listener is told by decoder_report_end. */
void decoder_finish(decoder *d, gesso_finish finish);
void decoder_fail(decoder *d, const gesso_error *why);
void decoder_report_end(decoder *d, double now_ms);

/* ---- For the kinds of decoder ---- */

gesso_status autoregressive_new(const decoder_model *m, const gesso_request_options *options, decoder **out,
                                gesso_error *err);
gesso_status diffusion_new(const decoder_model *m, const gesso_request_options *options, decoder **out,
                           gesso_error *err);

/* For a kind that writes no reply: checks the tokens against the model, and copies them into the zeroed `d` as its
 * prompt. Of the listener only `end` is needed. Whatever the result, decoder_free releases `d`. */
gesso_status decoder_init(decoder *d, const decoder_ops *ops, const decoder_model *m, const int32_t *tokens,
                          size_t count, const listener *to, gesso_error *err);

/* Fails for a model that has no logits to give. */
gesso_status decoder_need_head(const decoder_model *m, gesso_error *err);
/* Fails for a model that does not predict the next token in any mode. */
gesso_status decoder_need_causal(const decoder_model *m, gesso_error *err);
/* A span of the context, over the next tokens that are not cached. */
span decoder_catch_up(const decoder *d, size_t most_rows);
/* `rows` more tokens are cached. */
void decoder_advance(decoder *d, size_t rows, const pass_report *report);
/* Fails the request and returns false if any row's logits were not finite. */
bool decoder_check_choices(decoder *d, const row_choice *choices, size_t count);
/* Masks what the reply's grammar, if it has one, forbids next. Fails the request and returns false if that fails. */
bool decoder_mask(decoder *d, sampling *how);
bool decoder_is_stop(const decoder *d, int32_t id);
/* How many more tokens the reply may take if it goes on with these. Without `ids`, the most that it could. */
size_t decoder_tokens_left(const decoder *d, const int32_t *ids, size_t count);
/* Adds tokens to the reply, up to a stop id or the limit, and tells the listener. */
void decoder_emit(decoder *d, const int32_t *ids, size_t count, const gesso_block *block);
