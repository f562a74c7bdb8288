/* gesso: an inference runtime for diffusion and autoregressive language models.
 *
 * Open a model, submit requests, and read each request's events until GESSO_EVENT_END. Requests of one model run
 * together, on a thread that the model owns. Every function may be called from any thread; one request's events are
 * read by one thread at a time.
 *
 * How this interface grows without breaking programs:
 *   - A struct that the caller fills in starts with its `size`, and gains members only at its end.
 *   - A struct that the library fills in is reached through a pointer, or comes with its size, and gains members only
 *     at its end.
 *   - Enumerations gain values. Skip events of a kind that you do not know. */
#ifndef GESSO_GESSO_H
#define GESSO_GESSO_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GESSO_API __attribute__((visibility("default")))

struct json_t; /* jansson's. A program that uses it may pass a tree wherever a member is called `..._value` */

/* The version of this header, and that of the library which the program runs with. */
#define GESSO_VERSION "0.1.0"
GESSO_API const char *gesso_version(void);

/* ---- Errors ---- */

typedef enum {
    GESSO_OK,
    GESSO_INVALID,     /* a bad argument, request or file */
    GESSO_UNSUPPORTED, /* well formed, but beyond what gesso does */
    GESSO_NO_MEMORY,
    GESSO_IO,
    GESSO_DEVICE,
    GESSO_NOT_FOUND,
    GESSO_BUSY,     /* too many requests are waiting; try again later */
    GESSO_CONFLICT, /* the name is taken */
    GESSO_FAULT,    /* the call was sound, but gesso's own state is not: damaged weights, or an unusable store */
    GESSO_TOO_LONG, /* a prompt has more tokens than its `max_tokens` allows */
} gesso_status;

/* The caller's, so it never grows. Every `err` parameter may be NULL. */
typedef struct {
    gesso_status kind;
    char message[512]; /* one line, for a person */
} gesso_error;

/* Follows a call that waits. `report` is called on the caller's thread, several times a second. If it returns false the
 * work stops, and the call fails with GESSO_BUSY. It may be NULL. This struct will never grow. */
typedef struct {
    bool (*report)(void *context, size_t done, size_t total);
    void *context;
} gesso_progress;

/* ---- Models ---- */

typedef struct gesso_model gesso_model;

typedef enum { GESSO_MODEL_AUTOREGRESSIVE, GESSO_MODEL_DIFFUSION, GESSO_MODEL_ENCODER } gesso_model_kind;

typedef enum {
    GESSO_PRECISION_FAST,
    GESSO_PRECISION_EXACT, /* float32 activations and cache, on the CPU, for comparison with references */
} gesso_precision;

/* What a GPU's dense GEMMs multiply in. The CPU chooses by `precision` alone. */
typedef enum {
    GESSO_ACTIVATIONS_BF16,
    GESSO_ACTIVATIONS_INT8, /* faster for canvases and prompts, a little less accurate, and holds a second copy of those
                               weights */
} gesso_activations;

/* Which image addresses in a chat are followed, beside data: URLs. */
typedef enum {
    GESSO_FETCH_NONE,
    GESSO_FETCH_PUBLIC, /* http and https, but not to this machine or a private network */
    GESSO_FETCH_ANY,    /* http and https */
} gesso_fetching;

/* Zero means the default. Strings are borrowed for the call. */
typedef struct {
    size_t size;
    const char *path;          /* a checkpoint's folder; with `synthetic`, a config.json */
    const char *device;        /* "auto" (GPUs first), "cpu", "cuda", "cuda:N", or a list such as "cuda:0,cuda:1" */
    const char *kernels;       /* "auto", or one set: "portable", "avx2", "avx512", "neon", "sm80", "sm90" */
    const char *chat_template; /* a file to use in place of the checkpoint's template */
    gesso_precision precision;
    size_t threads;            /* default: the cores that this process may use */
    size_t context;            /* the most tokens of a prompt and its reply; default: what the model was trained for */
    size_t prefill_step_size;  /* the most prompt tokens in one pass */
    size_t memory_budget;      /* bytes for weights, scratch and cache together; default: what the device has free */
    size_t max_requests;       /* that run at once; more wait their turn */
    bool synthetic;            /* random weights of the config's shapes and quantization, and no tokenizer */
    size_t experts_touched;    /* with `synthetic`: skew the routers to about this many experts a layer */
    size_t prefix_cache_bytes; /* of finished requests' cache, kept for prompts that start alike; default: none */
    size_t max_waiting;  /* requests beyond max_requests, after which gesso_submit is GESSO_BUSY; default: any number */
    size_t image_tokens; /* the most that one image is scaled to; default: the checkpoint's */
    gesso_fetching fetch_images;
    const char *const
        *adapters; /* folders of LoRA adapters: mounted under their names, and stacked for every request */
    size_t adapter_count;
    size_t kv_bits, kv_group_size; /* quantize every layer's cache to 4 or 8 bits, by default in groups of 64 */
    const char *kv_config;     /* or as this file says, layer by layer; "auto": the checkpoint's own, if it has one */
    size_t quantized_kv_start; /* the positions before this stay unquantized */
    size_t spare_host_bytes;   /* on the CPU, the cache leaves this much free memory to the program, if it can */
    bool deterministic; /* a reply does not depend on what else runs, nor on the prefix cache. The CPU always is */
    bool peaked;        /* with `synthetic`: give each row's probability to few tokens, as a trained head does */
    gesso_activations activations;
    const char *draft_model; /* the folder of a smaller model with the same tokenizer, or of a draft head */
    /* "cls", "mean", "max" or "last": embed so, whether or not the model was trained for it. An autoregressive model
     * has only "last". Default: as the checkpoint's files say. */
    const char *pooling;
} gesso_model_options;

#define GESSO_MODEL_OPTIONS(...) ((gesso_model_options){.size = sizeof(gesso_model_options), __VA_ARGS__})

/* Which calls a model takes. This struct will never grow. */
typedef struct {
    bool generates; /* gesso_submit */
    bool embeds;    /* gesso_embed */
    bool reranks;   /* gesso_rerank */
    bool decides;   /* gesso_decide */
} gesso_abilities;

typedef struct {
    const char *family;  /* the config's model_type */
    const char *device;  /* such as "cpu" or "cuda:0 (NVIDIA H100 80GB HBM3)" */
    const char *kernels; /* the set in use */
    size_t vocabulary;
    size_t context;
    size_t canvas_length;        /* 0 for an autoregressive model */
    size_t weight_bytes;         /* as held on the device */
    size_t hidden_size;          /* the length of an embedding */
    size_t image_tokens;         /* the most that one image takes; 0 if the model takes no images */
    const char *gpu_passed_over; /* why the machine's first GPU was not chosen; NULL if it was, or was not an option */
    gesso_model_kind kind;
    gesso_precision precision;

    size_t max_requests;       /* that run at once */
    size_t queue_capacity;     /* the requests that may run or wait; SIZE_MAX without `max_waiting` */
    size_t memory_budget;      /* as it was asked for, or 0 */
    size_t usable_bytes;       /* what weights, scratch and the KV cache may take together */
    size_t scratch_bytes;      /* the workspace of a forward pass */
    size_t prefix_cache_bytes; /* the most that the prefix cache may hold */

    size_t full_attention_layers, sliding_window_layers; /* the layers that have a KV cache of their own */
    size_t kv4_layers, kv8_layers;                       /* those of them whose KV cache is quantized */
    bool has_kv_config;                                  /* a `kv_config` file chose those */
    bool recurrent;                                      /* some layers keep a state in place of a KV cache */

    gesso_abilities abilities;

    const char *split;        /* what went where, and the speed to expect; NULL if `device` holds the model as it is */
    size_t host_expert_bytes; /* of the experts that stay in host memory; `weight_bytes` leaves them out */
} gesso_model_info;

/* The engine's counts, as of the end of its last forward pass. */
typedef struct {
    size_t size;
    size_t running, waiting;       /* requests */
    size_t passes, batched_tokens; /* forward passes so far, and the tokens of all of them */
    size_t preemptions;            /* how often a request gave its batch slot to another client's */
    size_t kv_cache_bytes;         /* taken from the device */
    size_t kv_cache_pages;         /* in use, by requests or by the prefix cache */
    size_t prefix_entries, prefix_bytes, prefix_pages;
    size_t prefix_hits, prefix_misses; /* requests that began with some of their prompt cached, and with none */
    bool weights_changed;     /* mapped weights have changed on disk, so requests fail until the model is reopened */
    gesso_error device_error; /* GESSO_DEVICE once the device is lost, which only a new process can mend */
    size_t drafted_tokens, accepted_tokens; /* by speculative decoding, in the requests that have ended */
    /* With experts in host memory: how often a pass found one on the GPU, streamed it there, or ran it on the CPU. */
    size_t experts_resident, experts_streamed, experts_on_cpu;
} gesso_stats;

typedef enum {
    GESSO_FEATURE_TEXT,     /* it has a tokenizer */
    GESSO_FEATURE_CHAT,     /* it has a chat template */
    GESSO_FEATURE_THINKING, /* its chat replies may hold thoughts */
    GESSO_FEATURE_INFILL,   /* it has tokens for fill-in-the-middle */
} gesso_feature;

/* On success the caller owns *out; on failure *out is NULL and err says why. */
GESSO_API gesso_status gesso_model_open(const gesso_model_options *options, gesso_model **out, gesso_error *err);
/* Fails as gesso_model_open would if this process had no other model open, but loads no weights. */
GESSO_API gesso_status gesso_model_check(const gesso_model_options *options, gesso_error *err);
/* Free the model's requests and close its clients first. Accepts NULL. */
GESSO_API void gesso_model_close(gesso_model *model);
/* Valid until the model is closed. */
GESSO_API const gesso_model_info *gesso_model_describe(const gesso_model *model);
/* GESSO_OK if the model has the feature. Otherwise err says why it does not. */
GESSO_API gesso_status gesso_model_supports(const gesso_model *model, gesso_feature feature, gesso_error *err);
/* Never waits for a forward pass. `size` is sizeof(gesso_stats). */
GESSO_API void gesso_model_stats(const gesso_model *model, gesso_stats *stats, size_t size);
/* The most memory in use so far: on a GPU, all that this process holds there; on the CPU, its resident set. */
GESSO_API size_t gesso_model_peak_bytes(const gesso_model *model);
/* Leaves `bytes` of the model's memory budget unused until the next call, so that other work may have them. They come
 * out of the KV cache, whose prefixes are evicted as needed. It keeps room for one sequence of the whole context, so
 * no request fails for the loan. Returns the bytes lent, which are fewer if that or running requests hold the rest. */
GESSO_API size_t gesso_model_lend(gesso_model *m, size_t bytes);

/* ---- Adapters ---- */

typedef struct {
    const char *id, *path;
    size_t rank; /* the largest of any module */
    float scale;
    size_t bytes;    /* of its tensors, as stored */
    size_t modules;  /* that it changes */
    bool is_default; /* it is one of the model options' */
} gesso_adapter_info;

/* Reads a LoRA adapter in mlx-lm's or PEFT's layout, while requests go on. Mounting an id again from the same folder
 * gives new requests the weights that are there now, and from another is GESSO_CONFLICT. Adapters count against the
 * memory budget, and equal ones share their memory. */
GESSO_API gesso_status gesso_adapter_mount(gesso_model *m, const char *id, const char *path, gesso_error *err);
/* New requests lose the adapter at once. Returns when those that use it have ended. */
GESSO_API gesso_status gesso_adapter_unmount(gesso_model *m, const char *id, gesso_error *err);
/* The mounted adapters, oldest first. The caller releases *out, and with it all that it points to, with gesso_free. */
GESSO_API gesso_status gesso_adapter_list(gesso_model *m, gesso_adapter_info ***out, size_t *count, gesso_error *err);

/* ---- Text ----
 * These need a tokenizer, which a synthetic model lacks. The caller releases each result with gesso_free. */

/* The ids of `length` bytes of UTF-8. A special token written out in the text becomes its id. `add_special` adds what
 * the tokenizer puts around a text, such as a BOS. */
GESSO_API gesso_status gesso_tokenize(const gesso_model *model, const char *text, size_t length, bool add_special,
                                      int32_t **ids, size_t *count, gesso_error *err);
/* The text of the ids, special tokens included, followed by a NUL. Bytes that form no character become U+FFFD.
 * `length` may be NULL. */
GESSO_API gesso_status gesso_detokenize(const gesso_model *model, const int32_t *ids, size_t count, char **text,
                                        size_t *length, gesso_error *err);
/* The prompt that a request with this `chat` gets, followed by a NUL. `length` may be NULL. */
GESSO_API gesso_status gesso_render_chat(const gesso_model *model, const char *chat, char **text, size_t *length,
                                         gesso_error *err);
/* The bytes that a token adds to a text, which may be part of a character. No NUL follows them, and they last as long
 * as the model. For an id that the tokenizer lacks, the result is NULL and *length is 0. */
GESSO_API const char *gesso_token_bytes(const gesso_model *model, int32_t id, size_t *length);
/* Whether the token is a control token, such as a BOS or the end of a turn. */
GESSO_API bool gesso_token_is_special(const gesso_model *model, int32_t id);
/* Accepts NULL. */
GESSO_API void gesso_free(void *memory);

/* ---- Prepared prompts ----
 * A prompt that is rendered and tokenized once, with its images decoded. It can be measured, and then start any number
 * of requests to the model that prepared it. It never changes, so threads may share it. */

typedef struct gesso_prompt gesso_prompt;

typedef enum {
    GESSO_SPECIAL_ADD,   /* as GESSO_SPECIAL_PARSE, and the text gets the model's BOS unless it starts with it */
    GESSO_SPECIAL_PARSE, /* a special token that the text spells out becomes its id */
    GESSO_SPECIAL_NONE,  /* all of the text is ordinary text */
} gesso_special_tokens;

/* This is used in arrays, so it will never grow. */
typedef struct {
    const char *name, *text;
} gesso_file;

/* Zero means the default. Everything pointed to is borrowed for the call. A length is in bytes, and with a length of 0
 * a text ends at its NUL. */
typedef struct {
    size_t size;

    /* Exactly one of `chat`, `chat_value`, `text` and `ids`. */
    const char *chat;                /* as a request's */
    const struct json_t *chat_value; /* the prompt keeps a reference, so the tree must not change while it lives */
    const char *text;
    size_t text_length;
    gesso_special_tokens special_tokens; /* in `text` */
    const int32_t *ids;
    size_t id_count;

    /* With a suffix the prompt is for fill-in-the-middle: the reply goes between `text` and `suffix`, and also ends at
     * the tokens that close a middle. Special tokens that these texts spell out stay text. */
    const char *suffix, *middle; /* `middle` is how the reply starts */
    size_t suffix_length, middle_length;
    const gesso_file *files; /* other files of the project, as context */
    size_t file_count;

    size_t max_tokens; /* a longer prompt is GESSO_TOO_LONG; a far longer text is refused without being tokenized */
} gesso_prompt_options;

#define GESSO_PROMPT_OPTIONS(...) ((gesso_prompt_options){.size = sizeof(gesso_prompt_options), __VA_ARGS__})

/* On success the caller owns *out; on failure *out is NULL. */
GESSO_API gesso_status gesso_prompt_new(const gesso_model *model, const gesso_prompt_options *options,
                                        gesso_prompt **out, gesso_error *err);
/* The number of its tokens, those of its images included; 0 for NULL. */
GESSO_API size_t gesso_prompt_length(const gesso_prompt *prepared);
/* Valid until the prompt is freed. */
GESSO_API const int32_t *gesso_prompt_ids(const gesso_prompt *prepared);
/* Requests that were submitted with it go on. Accepts NULL. */
GESSO_API void gesso_prompt_free(gesso_prompt *prepared);

/* ---- Clients ----
 * A model shares its batch slots evenly between clients, however many requests each has. A call that names no client is
 * a client of its own. */

typedef struct gesso_client gesso_client;

/* Reserves room in the queue for the client's first request, or is GESSO_BUSY. A server can so refuse a request before
 * it has spent work on the prompt. */
GESSO_API gesso_status gesso_client_open(gesso_model *model, gesso_client **out, gesso_error *err);
/* The client's requests go on, and still count as one client's. Accepts a NULL client. */
GESSO_API void gesso_client_close(gesso_model *model, gesso_client *client);

/* ---- Requests ---- */

typedef struct gesso_request gesso_request;

enum { GESSO_TOP_LOGPROBS_MAX = 20, GESSO_DRAFT_TOKENS_MAX = 64, GESSO_CURVE_POINTS_MAX = 64 };

/* As a penalty's context size: all of the reply, and none of the prompt. */
#define GESSO_WHOLE_REPLY SIZE_MAX

/* These three are used in arrays, so they will never grow. */
typedef struct {
    int32_t id;
    float logprob; /* the natural logarithm of the token's probability */
} gesso_logprob;

typedef struct {
    int32_t id;
    float bias; /* added to the token's logit */
} gesso_logit_bias;

typedef struct {
    float x_pct, y_pct; /* a token with a probability of x_pct percent is drawn with the weight y_pct */
} gesso_curve_point;

typedef enum {
    GESSO_HLG_PIECEWISE,
    GESSO_HLG_OETF,
    GESSO_HLG_EOTF,
    GESSO_HLG_PIPELINE,
    GESSO_HLG_SHAPER
} gesso_hlg_mode;
typedef enum { GESSO_PIVOT_TOP, GESSO_PIVOT_ENTROPY, GESSO_PIVOT_MEDIAN } gesso_hlg_pivot;

typedef enum { GESSO_SAMPLER_CONFIDENCE_THRESHOLD, GESSO_SAMPLER_ENTROPY_BOUND } gesso_diffusion_sampler;

/* How a diffusion model writes. An autoregressive model always decodes causally. */
typedef enum { GESSO_DECODING_DIFFUSION, GESSO_DECODING_CAUSAL } gesso_decoding;

/* Where speculative decoding gets its drafts. See docs/speculation.md. */
typedef enum {
    GESSO_DRAFT_AUTO,
    GESSO_DRAFT_NONE,
    GESSO_DRAFT_MODEL,
    GESSO_DRAFT_NGRAM,
    GESSO_DRAFT_CANVAS,
    GESSO_DRAFT_ASSISTANT,
    GESSO_DRAFT_MTP,
} gesso_draft_kind;

/* Start from gesso_request_defaults. Everything pointed to is copied by gesso_submit. */
typedef struct {
    size_t size;

    /* The prompt: exactly one of these three, or `prepared` below. */
    const char *chat;   /* JSON for the chat template: an object with `messages`, `tools` and any other variables */
    const char *prompt; /* text, with no template; it gets the model's BOS unless it starts with it */
    const int32_t *prompt_ids;
    size_t prompt_id_count;

    size_t max_tokens;       /* 0: until a stop, or the end of the context */
    const int32_t *stop_ids; /* beside the model's own end tokens */
    size_t stop_id_count;
    bool ignore_eos; /* run on through the model's own end tokens */
    const char *const *stop_strings;
    size_t stop_string_count;
    const int32_t *hidden_ids; /* reported among the tokens, but left out of the text */
    size_t hidden_id_count;

    uint64_t seed;
    float temperature;
    float top_p;  /* autoregressive only; 0 and 1 are off */
    size_t top_k; /* autoregressive only; 0 is off */

    /* Diffusion only. */
    gesso_diffusion_sampler diffusion_sampler;
    float diffusion_threshold; /* the probability at which confidence-threshold reveals a position */
    float entropy_bound;
    size_t max_denoising_steps;
    float t_min, t_max;         /* the logits' divisor falls from t_max towards t_min over a block's steps */
    size_t stability_threshold; /* a block ends early once unchanged for this many steps, ... */
    float confidence_threshold; /* ... with a mean entropy under this; 0 never ends it early */
    size_t min_canvas_length, max_canvas_length;
    bool full_canvas;     /* every block takes the model's full width */
    size_t empty_retries; /* fresh tries of a chat reply whose first block begins with a stop id */
    bool drafts;          /* send GESSO_EVENT_DRAFT after each step */

    size_t thinking_budget; /* a chat reply's thought is closed after this many tokens; 0: never */
    /* With a prefix cache: later prompts are likely to share this many of the prompt's first tokens, and then differ.
     * 0: for a chat, its system text and tools. */
    size_t resume_point;

    /* docs/sampling.md has the formulas of what follows. */
    bool logprobs;       /* GESSO_EVENT_TOKENS carries them, ... */
    size_t top_logprobs; /* ... and this many of the best tokens for each place; above 0, it implies `logprobs` */
    const gesso_logit_bias *logit_bias;
    size_t logit_bias_count;

    /* Autoregressive only. A penalty of 0 is off. A context size counts back through the reply and the prompt; 0 is
     * all of both. */
    float repetition_penalty, presence_penalty, frequency_penalty;
    size_t repetition_context_size, presence_context_size, frequency_context_size;
    float min_p; /* 0 is off */
    size_t min_tokens_to_keep;
    float xtc_probability, xtc_threshold;
    const int32_t *xtc_exempt; /* NULL: the end tokens and the newline */
    size_t xtc_exempt_count;
    bool hlg; /* an HLG tone curve takes the place of the filters */
    gesso_hlg_mode hlg_mode;
    gesso_hlg_pivot hlg_pivot;
    float hlg_gain, hlg_lw, hlg_max_brightness; /* 0: the mode's default */
    float hlg_width, hlg_shoulder, hlg_toe, hlg_pivot_offset;
    float hlg_window, hlg_x_m, hlg_y_m, hlg_x_floor, hlg_y_floor, hlg_p, hlg_s_m, hlg_shoulder_a;
    float hlg_target_gap, hlg_ref_gap;
    const gesso_curve_point *curve; /* takes the place of the temperature, the filters and hlg */
    size_t curve_point_count;

    /* A JSON Schema that the reply's text fits, unless it is cut by GESSO_FINISH_LENGTH. A chat's `tool_choice` and
     * strict tools bind its calls likewise. See docs/structured-output.md. */
    const char *json_schema;
    size_t max_repairs;  /* diffusion only: how often a block that does not fit may be denoised again */
    const char *adapter; /* a mounted adapter's id, "a+b" for a stack, or "none"; NULL: the model options' `adapters` */

    const int32_t *suppress_tokens; /* never generated; the checkpoint's own list lasts as long as the model */
    size_t suppress_token_count;

    bool call_pieces;  /* send GESSO_EVENT_CALL_PIECE while a long call is written */
    const char *regex; /* in place of `json_schema`: a pattern that all of the reply's text matches */

    const gesso_prompt *prepared; /* in place of `chat`, `prompt` and `prompt_ids` */
    gesso_client *client;         /* an open client of this model, or NULL */

    gesso_decoding decoding; /* with GESSO_DECODING_CAUSAL, all that is "autoregressive only" applies */
    gesso_draft_kind draft_kind;
    size_t num_draft_tokens;       /* in each round; 0: as many as are worth verifying */
    size_t ngram_min, ngram_max;   /* how many of the last tokens prompt lookup must match, and compares */
    const int32_t *prediction_ids; /* a text that much of the reply is expected to repeat */
    size_t prediction_id_count;

    /* Masked diffusion only: a revealed token gives way to another that has more than this probability; 1 is off. */
    float editing_threshold;
    float reserved;
} gesso_request_options;

/* Fills in the model's defaults, with a freshly drawn seed. `size` is sizeof(gesso_request_options). */
GESSO_API void gesso_request_defaults(const gesso_model *model, gesso_request_options *options, size_t size);

typedef enum {
    GESSO_EVENT_TEXT,      /* text */
    GESSO_EVENT_THOUGHT,   /* text; chat requests only */
    GESSO_EVENT_TOOL_CALL, /* name, and the arguments as a JSON object in text; chat requests only */
    GESSO_EVENT_TOKENS,    /* tokens, without the stop id, ahead of their text; for diffusion also block */
    GESSO_EVENT_DRAFT,     /* tokens and settled: the canvas as it stands; a slow reader gets only the latest */
    GESSO_EVENT_END,       /* end; always the last event */
    /* name, and more of the arguments in text. The pieces are the start of the GESSO_EVENT_TOOL_CALL that follows. If
     * text or the end follows instead, the call was never finished. */
    GESSO_EVENT_CALL_PIECE,
} gesso_event_kind;

typedef enum {
    GESSO_FINISH_STOP,
    GESSO_FINISH_LENGTH,
    GESSO_FINISH_TOOL_CALLS,
    GESSO_FINISH_CANCELLED,
    GESSO_FINISH_ERROR,
} gesso_finish;

/* "stop", "length", "tool_calls", "cancelled" or "error". */
GESSO_API const char *gesso_finish_name(gesso_finish finish);

/* How one block was denoised. */
typedef struct {
    size_t canvas_length;
    size_t steps;
    const float *step_ms;  /* [steps], wall time; the first includes the commit of the block before */
    float experts_touched; /* distinct experts that a layer used in the last step's pass, on average */
    size_t repairs;        /* how often it was denoised again, to fit a grammar; `steps` counts those steps too */
} gesso_block;

typedef struct {
    gesso_finish finish;
    int32_t stop_id; /* the id that ended the reply, or -1 */
    size_t prompt_tokens, cached_tokens, generated_tokens;
    double prefill_ms, decode_ms;
    gesso_error error;       /* with GESSO_FINISH_ERROR */
    const char *stop_string; /* the one that ended the reply, or NULL */
    size_t thought_tokens;   /* among the generated ones */
    float stop_logprob;      /* of stop_id, if an autoregressive request asked for logprobs */
    size_t drafted_tokens, accepted_tokens, draft_rounds; /* of speculative decoding */
} gesso_end;

typedef struct {
    gesso_event_kind kind;
    const char *text; /* whole UTF-8 characters, followed by a NUL */
    size_t text_length;
    const char *name;
    const int32_t *tokens;
    size_t token_count;
    const bool *settled; /* [token_count] */
    const gesso_block *block;
    const gesso_end *end;

    /* Of GESSO_EVENT_TOKENS, if the request asked for logprobs; else NULL. */
    const float *logprobs;             /* [token_count] */
    const bool *in_text;               /* [token_count]: the token is of the text, not of a thought, call or marker */
    const gesso_logprob *top_logprobs; /* [token_count, top_logprob_count], best first; the id -1 pads */
    size_t top_logprob_count;

    /* Of GESSO_EVENT_TOKENS: this many of the first tokens spell the empty thought of a model that was told not to
     * think. They count towards neither max_tokens nor generated_tokens. */
    size_t uncounted_tokens;
} gesso_event;

/* Checks the request and queues it. On success the caller owns *out. */
GESSO_API gesso_status gesso_submit(gesso_model *model, const gesso_request_options *options, gesso_request **out,
                                    gesso_error *err);
/* Queues `count` replies to one prompt, as one client. Reply i has the seed `seed + i`. They share one compiled grammar
 * and, with a prefix cache, one prefill. On success the caller owns each of out[count]; on failure all are NULL. */
GESSO_API gesso_status gesso_submit_many(gesso_model *model, const gesso_request_options *options, size_t count,
                                         gesso_request **out, gesso_error *err);
/* The next event, valid until the next call on this request. NULL if none came within timeout_ms (negative: no
 * limit), and after GESSO_EVENT_END. */
GESSO_API const gesso_event *gesso_request_next(gesso_request *request, int timeout_ms);
/* For an event loop: a descriptor that polls readable while gesso_request_next has an event to give. The request owns
 * it; do not read or close it. -1 if the process has no descriptor to spare. */
GESSO_API int gesso_request_descriptor(gesso_request *request);
/* Ends the request before its next pass. GESSO_EVENT_END still follows. */
GESSO_API void gesso_request_cancel(gesso_request *request);
/* Cancels the request if it is still running. Accepts NULL. */
GESSO_API void gesso_request_free(gesso_request *request);

/* ---- Scoring ---- */

/* Zero means the default. Everything pointed to is borrowed for the call. */
typedef struct {
    size_t size;
    const int32_t *const *sequences; /* [sequence_count], of token ids */
    const size_t *lengths;           /* [sequence_count], each 1 or more */
    size_t sequence_count;
    size_t top_logprobs;     /* also give this many of the best tokens at each position */
    const char *adapter;     /* as a request's */
    size_t max_parallel;     /* the most sequences that are queued at once; default: enough to fill the batches */
    bool use_prefix_cache;   /* leave the sequences in the prefix cache, for requests that continue them */
    gesso_progress progress; /* counts the sequences that have more than one token */
    size_t decoding;         /* a gesso_decoding. A diffusion model scores only with GESSO_DECODING_CAUSAL */
} gesso_score_options;

#define GESSO_SCORE_OPTIONS(...) ((gesso_score_options){.size = sizeof(gesso_score_options), __VA_ARGS__})

/* The tokens of all the sequences, one sequence after another. Nothing predicts a sequence's first token, so its
 * logprob is NaN and its best tokens are all padding. */
typedef struct {
    size_t token_count;
    const float *logprobs;             /* [token_count]: of each token, given those before it */
    const gesso_logprob *top_logprobs; /* [token_count, top_logprob_count], best first; the id -1 pads */
    size_t top_logprob_count;
} gesso_scores;

/* Waits for an autoregressive model's prompt logprobs. The sequences share passes with each other and with the model's
 * requests. The caller releases *out, arrays and all, with gesso_free. */
GESSO_API gesso_status gesso_score(gesso_model *model, const gesso_score_options *options, gesso_scores **out,
                                   gesso_error *err);

/* ---- Embeddings ---- */

/* Zero means the default. Everything pointed to is borrowed for the call. */
typedef struct {
    size_t size;
    const char *const *texts; /* UTF-8 */
    size_t text_count;
    const size_t *text_lengths; /* in bytes; default: each text ends at a NUL */
    const char *instruction;    /* what a query is for; documents take none */
    size_t dimensions;          /* keep this many values of each vector, before it is scaled; default: all */
    const char *adapter;        /* as a request's */
    gesso_progress progress;    /* counts texts */
    bool truncate;              /* cut a text that is past the context, which is otherwise refused */
    const char *prompt_name; /* one of the checkpoint's prompts, such as "query"; default: its default prompt, if any */
} gesso_embed_options;

#define GESSO_EMBED_OPTIONS(...) ((gesso_embed_options){.size = sizeof(gesso_embed_options), __VA_ARGS__})

typedef struct {
    size_t count, dimensions;
    const float *vectors; /* [count, dimensions], each of length 1 unless the checkpoint says not to scale them */
    size_t tokens;        /* of all the inputs, with their special tokens */
} gesso_embeddings;

/* Waits for one vector for each text. The texts share passes with each other and with the model's requests. The caller
 * releases *out, vectors and all, with gesso_free. */
GESSO_API gesso_status gesso_embed(gesso_model *model, const gesso_embed_options *options, gesso_embeddings **out,
                                   gesso_error *err);

/* ---- Reranking ---- */

/* Zero means the default. Everything pointed to is borrowed for the call. */
typedef struct {
    size_t size;
    const char *query;   /* UTF-8 */
    size_t query_length; /* in bytes; default: it ends at a NUL */
    const char *const *documents;
    size_t document_count;
    const size_t *document_lengths; /* in bytes; default: each document ends at a NUL */
    size_t top_n;                   /* keep this many of the best; default: all */
    bool truncate;                  /* cut a pair that is past the context, which is otherwise refused */
    gesso_progress progress;        /* counts documents */
} gesso_rerank_options;

#define GESSO_RERANK_OPTIONS(...) ((gesso_rerank_options){.size = sizeof(gesso_rerank_options), __VA_ARGS__})

/* This is used in arrays, so it will never grow. */
typedef struct {
    size_t index; /* among the documents */
    float score;
} gesso_ranked;

typedef struct {
    size_t count;
    const gesso_ranked *results; /* [count], best first, and the lower index first among equals */
    size_t tokens;               /* of all the pairs, with their special tokens */
} gesso_ranking;

/* Waits for a cross-encoder's score of each document, paired with the query. The caller releases *out, results and
 * all, with gesso_free. */
GESSO_API gesso_status gesso_rerank(gesso_model *model, const gesso_rerank_options *options, gesso_ranking **out,
                                    gesso_error *err);

/* ---- Decisions ---- */

/* Zero means the default. Strings are borrowed for the call. */
typedef struct {
    size_t size;
    const char *request;                /* JSON: a body of /v1/systemone, which may leave out `model` */
    const char *model_name;             /* what the reply calls the model; default: its family */
    const struct json_t *request_value; /* in place of `request` */
    bool require_model;                 /* as the route does, refuse a body that leaves out `model` */
    gesso_progress progress;
} gesso_decide_options;

#define GESSO_DECIDE_OPTIONS(...) ((gesso_decide_options){.size = sizeof(gesso_decide_options), __VA_ARGS__})

/* Waits for the answers to typed questions about a state. Calls from several threads share passes. *reply is that
 * route's JSON, followed by a NUL; the caller releases it with gesso_free. With a `model` of NULL the request is only
 * checked, as far as that needs no model, and *reply is NULL. */
GESSO_API gesso_status gesso_decide(gesso_model *model, const gesso_decide_options *options, char **reply,
                                    gesso_error *err);

/* The faults that /v1/systemone reports in shapes of their own. */
typedef enum {
    GESSO_DECISION_FAULT_NONE,
    GESSO_DECISION_FAULT_FIELDS, /* the body has the wrong shape */
    GESSO_DECISION_FAULT_TYPE,   /* a question's type is unknown */
    GESSO_DECISION_FAULT_MODEL,  /* `model` is neither `model_name` nor an alias */
} gesso_decision_fault;

typedef struct {
    gesso_decision_fault fault;
    const char *json; /* the reply; with GESSO_DECISION_FAULT_FIELDS, an array of the bad fields. A NUL follows it */
    size_t json_length;
    size_t input_tokens, output_tokens;
    double model_ms; /* the time spent waiting for the engine */
} gesso_decision;

/* As gesso_decide, with what a server of that route needs beside the reply. *out is NULL after a failure, unless that
 * is one of the faults above. The caller releases it with gesso_free. */
GESSO_API gesso_status gesso_decide_detailed(gesso_model *model, const gesso_decide_options *options,
                                             gesso_decision **out, gesso_error *err);
/* The other names by which a body may ask for any model. NULL follows the last. */
GESSO_API const char *const *gesso_decide_aliases(void);

#ifdef __cplusplus
}
#endif
#endif
