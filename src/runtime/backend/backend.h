/* The table of coarse operations that the forward pass is written against, and that each device implements.
 *
 * Pointers are device addresses unless marked as host. "Activations" are dense rows in the backend's own type, float32
 * or bfloat16 (`activation_bytes`); the residual stream is always float32. One thread at a time uses a backend. */
#pragma once

#include "base/error.h"
#include "runtime/backend/batch.h"
#include "runtime/backend/query_gain.h"
#include "runtime/checkpoint/weight.h"

typedef struct backend backend;
typedef struct training_ops training_ops; /* runtime/backend/training.h */
typedef struct encoder_ops encoder_ops;   /* runtime/backend/encoder.h */

/* ---- Weights ---- */

typedef struct {
    size_t length;
    float *host;
    const float *data;
} vector;

typedef enum {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    /* gpt-oss's, which only experts take: with the gate g held under SWIGLU_LIMIT, and the other half u within it on
     * both sides, g * sigmoid(SWIGLU_SLOPE * g) * (u + 1). */
    ACTIVATION_CLAMPED_SWIGLU,
    /* Only the operations of encoder.h take the rest. */
    ACTIVATION_GELU,
    ACTIVATION_RELU,
    ACTIVATION_TANH,
} activation;

#define SWIGLU_LIMIT 7.0f
#define SWIGLU_SLOPE 1.702f

/* What a matrix will be asked to do, so that a backend can choose its layout. */
typedef enum {
    USE_LINEAR = 1,
    USE_EXPERTS = 2,
    USE_ROUTER = 4,
    USE_HEAD = 8,
    USE_LOOKUP = 16,         /* embed reads its rows */
    USE_SOFT_EMBEDDING = 32, /* head mixes its rows */
    USE_ADAPTER = 64,        /* half of a lora_delta */
} matrix_use;

typedef struct {
    weight_stack source; /* [count * rows, cols]; readable for as long as the matrix lives */
    size_t number;       /* among its model's */
    size_t count;        /* of experts, else 1 */
    size_t rows, cols;
    unsigned uses;
    activation gate;    /* if set, the matmul gives gate(first half of the rows) * (second half): rows / 2 wide */
    const vector *bias; /* [count, rows], added before the gate; or NULL */
    bool may_round;     /* an encoder's: a backend may round float weights, and their inputs, to 16-bit integers */
    backend *device;    /* of a split model: where it is, unless that is the first device */
    void *packed;       /* the backend's own */
} matrix;

static inline size_t matrix_width(const matrix *m) { return m->gate ? m->rows / 2 : m->rows; }

enum { LORA_RANK_MAX = 512, LORA_RANK_STEP = 8 }; /* of the LoRA deltas of runtime/backend/adapters.h */

/* ---- Operations ----
 * RMSNorm(x) is x / sqrt(mean(x^2) + epsilon). A norm with a vector w is RMSNorm(x) * w, and with a NULL vector is left
 * out. */

/* For every row of the batch: residual = table[token] * scale, or for the rows of images, residual = features. With
 * self_conditioning_norm, also for the canvas rows: self_conditioning = self_conditioning_norm(the span's
 * soft_embedding_in). */
typedef struct {
    const matrix *table;
    float scale, epsilon;
    float *residual; /* [rows, hidden] */
    const vector *self_conditioning_norm;
    void *self_conditioning; /* activations [canvas_rows, hidden] */
    const void *features;    /* activations [rows, hidden]; only the rows of images are read */
    int32_t image_token;     /* without features, the rows of images look this up */
    void *copy;              /* activations [rows, hidden], which get the residual too; or NULL */
} embed_op;

/* Gemma 4's input to one layer: x = gate(x) * (norm(projected) + looked_up) / sqrt(2). */
typedef struct {
    size_t rows, width;
    size_t stride; /* from row to row of `projected` and `looked_up`, which hold every layer's input */
    float epsilon;
    activation gate;
    const vector *norm;
    const void *projected; /* activations */
    const float *looked_up;
    void *x; /* activations [rows, width] */
} layer_input_op;

enum { RESIDUAL_READERS = 3 };

/* The fused residual add and RMSNorms between two sublayers, for the first `rows` rows:
 *     residual = (residual + sum_norm(branch_norm(branch) + experts_norm(sum of a row's expert outputs))) * scalar
 *     residual = RMSNorm(residual), if `normalize`
 *     readers[i].out = readers[i].norm(residual) */
typedef struct {
    size_t rows, hidden;
    float epsilon;
    float *residual;
    const void *branch;  /* activations [rows, hidden], or NULL to add nothing */
    const void *experts; /* activations [rows, experts_per_row, hidden], or NULL; only beside a branch */
    size_t experts_per_row;
    const void *branch_gate; /* activations [rows]: branch_norm(branch) is times their sigmoid; or NULL */
    const vector *branch_norm, *experts_norm, *sum_norm;
    float scalar[ROLES]; /* by the role of the row's span */
    bool normalize;
    struct {
        const vector *norm; /* NULL ends the list */
        void *out;          /* activations [rows, hidden] */
    } readers[RESIDUAL_READERS];
    void *copy; /* activations [rows, hidden], which get the residual with no norm; or NULL */
} residual_op;

/* y = x w^T, with w's bias and gate. */
typedef struct {
    const matrix *w;
    size_t rows;
    const void *x; /* activations [rows, cols] */
    void *y;       /* activations [rows, matrix_width] */
    /* Only the next operation reads y, as a residual's branch or attention's qkv, so a GPU may leave it as split-K
     * partial sums. The planner derives this. */
    bool read_once;
} linear_op;

/* The attention mask of an image's rows: what they see beside what any causal row does. */
typedef enum {
    IMAGE_MASK_CAUSAL, /* nothing */
    IMAGE_MASK_AHEAD,  /* the rest of its image */
    IMAGE_MASK_WHOLE,  /* all of its image, even what has left the window */
} image_mask;

typedef struct {
    size_t heads, kv_heads, head_dim; /* head_dim is a multiple of 8, up to 512 */
    size_t window;                    /* 0: none */
    float scale;                      /* of the scores */
    const vector *q_norm, *k_norm;    /* [head_dim] */
    bool normalize_values;            /* v = RMSNorm(v) */
    bool values_from_keys;            /* there is no v projection: v is k before its RMSNorm and RoPE */
    bool borrows_cache; /* there is no k or v: the layer reads those that an earlier one has written at page_offset */
    bool gated;         /* each head of q is followed by as many gates, and its output is times their sigmoid */
    /* RoPE rotates dimensions i and i + length by the angle position * frequencies[i], computed in float32. A length
     * under head_dim / 2 leaves the rest of the head as it is. */
    const vector *frequencies;
    query_gain gain;
    /* Interleaved M-RoPE, if these are above 0: pair i takes its position from axis i % 3 of span_rope_places, but the
     * first axis from pair 3 * mrope_pairs[axis - 1] on. Only where RoPE leaves a part of the head alone. */
    unsigned mrope_pairs[2];
    const vector *sinks; /* [heads], or NULL: one more score in each softmax, of a key whose value is zero */
    image_mask images;
    size_t cache_kind;
    size_t page_offset; /* bytes from the start of a page to this layer's part, which is page_bytes long */
    /* With 4 or 8 bits, each token's keys and values are cached as MLX affine groups along the head, with float16
     * scales and biases. A sequence's first `plain_pages` stay unquantized, and have the layer at an offset of their
     * own. */
    size_t cache_bits, cache_group;
    size_t plain_pages, plain_page_offset;
} attention_shape;

/* Of a row of attention_op's qkv. */
static inline size_t attention_query_width(const attention_shape *a) {
    return a->heads * a->head_dim * (a->gated ? 2 : 1);
}

static inline size_t attention_input_width(const attention_shape *a) {
    return attention_query_width(a) + a->kv_heads * a->head_dim * (a->borrows_cache ? 0 : a->values_from_keys ? 1 : 2);
}

static inline bool page_is_quantized(const attention_shape *a, size_t position) {
    return a->cache_bits && position / PAGE_TOKENS >= a->plain_pages;
}

static inline size_t offset_in_page(const attention_shape *a, size_t position) {
    return position / PAGE_TOKENS < a->plain_pages ? a->plain_page_offset : a->page_offset;
}

/* For every row of the batch: applies RMSNorm and RoPE to q and k, writes k and v to the KV cache, and attends. */
typedef struct {
    const attention_shape *shape;
    float epsilon;
    const void *qkv; /* activations [rows, attention_input_width] */
    void *out;       /* activations [rows, heads * head_dim]; NULL only writes the pages */
    /* Above 0, positions number the patches of a grid this wide, and there are head_dim / 4 frequencies. The first half
     * of a head gets RoPE by the patch's column, and the second half by its line. */
    size_t grid_across;
} attention_op;

/* A Gated DeltaNet (GDN) layer. In place of keys and values it has a float32 state of a fixed size: a matrix S of
 * [key_dim, value_dim] for each value head, in the backend's own order, and then the convolution's last inputs,
 * [taps - 1, channels]. */
typedef struct {
    size_t key_heads, value_heads; /* consecutive value heads share a key head */
    size_t key_dim, value_dim;     /* up to 512 */
    size_t taps;
    const vector *convolution;        /* [taps, channels], the oldest input's first */
    const vector *decay, *decay_bias; /* [value_heads] */
    const vector *out_norm;           /* [value_dim] */
    size_t state_offset;              /* floats from the start of a span's state to this layer's part */
} gdn_shape;

/* Of q, k and v together. */
static inline size_t gdn_channels(const gdn_shape *d) {
    return 2 * d->key_heads * d->key_dim + d->value_heads * d->value_dim;
}

static inline size_t gdn_state_floats(const gdn_shape *d) {
    return d->value_heads * d->key_dim * d->value_dim + (d->taps - 1) * gdn_channels(d);
}

/* For each row of each span in turn, and each value head, with L(x) = x / sqrt(sum(x^2) + 1e-6):
 *     q, k, v = silu(each channel's causal convolution);  q = L(q) / sqrt(key_dim);  k = L(k)
 *     S = S * exp(-decay * softplus(a + decay_bias))
 *     S = S + k^T (v - k S) * sigmoid(b)
 *     out = out_norm(q S) * silu(z) */
typedef struct {
    const gdn_shape *shape;
    float epsilon;
    const void *qkvz;  /* activations [rows, channels + value_heads * value_dim] */
    const void *rates; /* activations [rows, 2, value_heads]: b, then a */
    void *out;         /* activations [rows, value_heads * value_dim] */
} gdn_op;

/* LFM2's gated short convolution. Its float32 state is its last inputs, [taps - 1, width]. */
typedef struct {
    size_t width, taps;
    const vector *convolution; /* [taps, width], the oldest input's first */
    const vector *bias;        /* [width], or NULL */
    size_t state_offset;       /* floats from the start of a span's state to this layer's part */
} short_conv_shape;

/* For every row of the batch: out = c * (bias + each channel's causal convolution of b * x). */
typedef struct {
    const short_conv_shape *shape;
    const void *bcx; /* activations [rows, 3, width] */
    void *out;       /* activations [rows, width] */
} short_conv_op;

/* DeepSeek-V3's routing. Experts are ranked by sigmoid(score) + bias, and only those of the `kept_groups` best groups
 * can be chosen. A group is a run of experts, and is ranked by the sum of its best two. The weights are the chosen
 * experts' shares of their sigmoids. */
typedef struct {
    const vector *bias;         /* [experts]; NULL: routing is by softmax */
    size_t groups, kept_groups; /* up to ROUTING_GROUPS_MAX */
} sigmoid_routing;

enum { EXPERTS_MAX = 1024, ROUTING_GROUPS_MAX = 32 };

/* A MoE layer. Scores a row with the router, takes the top `per_row` experts (the lower number among equals), and
 * writes each one's down(gate_up(x)) times its weight, best first. The weights are the softmax of the chosen scores,
 * times expert_scale[expert]. Adds the number of experts that any row chose to the batch's experts_touched. */
typedef struct {
    const matrix *router, *gate_up, *down;
    const vector *expert_scale; /* [experts], or NULL */
    size_t rows, per_row;
    bool softmax_of_all; /* the weights are the chosen ones' shares of the softmax of every score */
    sigmoid_routing sigmoid;
    const void *router_x, *x; /* activations [rows, hidden] */
    void *y;                  /* activations [rows, per_row, hidden] */
    /* A dense MLP over as many rows, which a backend may run beside the experts; or NULL matrices. Only the next
     * residual reads what it writes. */
    linear_op shared_gate_up, shared_down;
} moe_op;

/* The vocabulary in clusters of equal size, of which only the `kept` best have logits: the lower number among equals.
 * The other tokens are masked. */
typedef struct {
    size_t count, kept;
    const uint32_t *tokens; /* [count, vocabulary / count]: each token once */
    const void *scores;     /* activations [count] */
} head_clusters;

/* Fills in every span's choices, logprobs, logits, soft_embedding_out and states_out. */
typedef struct {
    const matrix *w;     /* [vocabulary, hidden] */
    const matrix *table; /* the embeddings that soft_embedding_out mixes */
    float table_scale;
    float cap;                     /* logits = cap * tanh(x w^T / cap); 0: none */
    const void *x;                 /* activations [rows, hidden], for every row of the batch */
    bool compact;                  /* x has only the outputs' rows, as keep_outputs leaves them */
    const head_clusters *clusters; /* or NULL. Only for a batch of one row, with no cap or adapter; w has USE_LOOKUP */
} head_op;

/* An image's patches, which are rows line by line. */
typedef struct {
    size_t across, down;
} patch_grid;

/* Cuts an image into patches: values = 2 * pixel / 255 - 1, and residual = positions[column] + positions[half + line],
 * where half is half of the table's rows. */
typedef struct {
    patch_grid grid;
    size_t side;           /* of a patch, in pixels */
    const uint8_t *pixels; /* [down * side, across * side, CHANNELS] */
    const matrix *positions;
    void *values;    /* activations [patches, side, side, CHANNELS] */
    float *residual; /* [patches, hidden] */
} patches_op;

/* For each square of patches: out = RMSNorm((their mean * sqrt(hidden) - bias) * scale). */
typedef struct {
    patch_grid grid;
    size_t side, hidden; /* a square's side divides both of the grid's */
    float epsilon;
    const float *residual;      /* [patches, hidden] */
    const vector *bias, *scale; /* both, or neither */
    void *out;                  /* activations [squares, hidden] */
} pool_op;

/* With c = x held within [low, high]: y = c, or with a gate y = gate(y) * c. */
typedef struct {
    size_t rows, width;
    float low, high;
    activation gate;
    const void *x; /* activations [rows, width] */
    void *y;       /* activations [rows, y_stride], of which the first `width` are used */
    size_t y_stride;
} clip_op;

/* ---- The table ---- */

/* The most that any pass will ask for, so that scratch memory is taken once. */
typedef struct {
    size_t rows, spans, context;
    size_t canvas_length; /* 0 unless the model denoises */
    size_t hidden, vocabulary;
    size_t widest_input, widest_output; /* of the matrices of `linear`: cols, and rows */
    size_t heads, head_dim;
    size_t window; /* of the sliding layers */
    size_t experts, experts_per_row, expert_width;
    size_t gdn_channels, gdn_heads, gdn_matrix; /* value heads, and the floats of one's S */
    bool recurrent;                             /* some layer keeps a state that cannot be rewound */
    size_t encoder_head_dim;                    /* 0 unless the model is an encoder */
    bool for_sibling;                           /* the passes run on a sibling backend, which is never deterministic */

    /* How a GPU saves memory. The CPU ignores these. */
    bool lean;               /* it keeps no bfloat16 copies of quantized weights */
    size_t host_experts;     /* of each MoE layer, this many are in host memory at any time */
    size_t host_layer_bytes; /* the most that those of one layer take */
} backend_limits;

enum { DEVICE_NAME_MAX = 128, BACKEND_ALIGNMENT = 256 };

typedef struct {
    char chip[DEVICE_NAME_MAX];
    size_t memory_bytes;     /* all of it, free or not */
    size_t runtime_bytes;    /* what the program and the driver take there, whatever the model */
    double bandwidth, flops; /* the ceilings, in bytes and bfloat16 operations a second; 0 if unknown */
} device_facts;

/* How a pass uses an expert: in place on the GPU, or from host memory over the link, or there on the CPU. */
typedef enum { EXPERT_RESIDENT, EXPERT_STREAMED, EXPERT_ON_CPU, EXPERT_PATHS } expert_path;

/* Issues a pass's operations. */
typedef void backend_pass(backend *be, const batch *work, void *context);

typedef struct {
    void (*close)(backend *be);
    device_facts (*describe)(const backend *be);
    /* After a failure: GESSO_DEVICE if nothing can run on the device again in this process. NULL if that cannot be. */
    gesso_status (*check_alive)(backend *be, gesso_error *err);
    /* A fresh backend on the same device, with the same settings. Each may read the other's memory between runs.
     * One thread at a time uses the two, and the sibling closes first. */
    gesso_status (*open_sibling)(const backend *be, backend **out, gesso_error *err);

    /* Measures the bytes a second at which the device reads host memory, or gives 0 if that fails. NULL if the
     * backend takes no host_experts. */
    double (*link_rate)(backend *be);

    /* How much is free to take, and the most that the process has held. */
    size_t (*free_bytes)(backend *be);
    size_t (*peak_bytes)(backend *be);
    /* Zeroed, at a multiple of BACKEND_ALIGNMENT; NULL when there is no room. */
    void *(*allocate)(backend *be, size_t bytes);
    void (*release)(backend *be, void *memory); /* accepts NULL */
    gesso_status (*upload)(backend *be, void *to, const void *host, size_t bytes, gesso_error *err);
    gesso_status (*download)(backend *be, void *host, const void *from, size_t bytes, gesso_error *err);
    gesso_status (*copy)(backend *be, void *to, const void *from, size_t bytes, gesso_error *err);

    /* GESSO_UNSUPPORTED, with the reason, if the device's kernels cannot take this matrix or these limits. NULL takes
     * all. */
    gesso_status (*accepts)(const backend_limits *limits, const matrix *m, gesso_error *err);
    /* What reserve and load_matrix would take, and the size of one layer's keys and values in a page. */
    size_t (*scratch_bytes)(const backend *be, const backend_limits *limits);
    size_t (*matrix_bytes)(const backend *be, const backend_limits *limits, const matrix *m);
    size_t (*page_bytes)(const backend *be, const attention_shape *shape);

    /* Called once, before any matrix is loaded. */
    gesso_status (*reserve)(backend *be, const backend_limits *limits, gesso_error *err);
    gesso_status (*load_matrix)(backend *be, matrix *m, gesso_error *err);
    void (*free_matrix)(backend *be, matrix *m); /* accepts one that is not loaded */

    /* Runs the pass, or replays its CUDA graph, and returns once the spans' host results are in. The operations below
     * are called only from a pass. They cannot fail; a device's fault is reported here. */
    gesso_status (*run)(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err);
    /* As run, for a pass that has no results for the host, and runs on behind the caller. The spans' masks need not be
     * written yet. NULL if the backend runs nothing behind its caller. */
    gesso_status (*queue)(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err);
    /* As run, but before it waits it queues `next`, which has no outputs, and whose row i is the token that output i of
     * `work` picks. That runs on behind the caller. NULL if `queue` is. */
    gesso_status (*run_ahead)(backend *be, batch *work, backend_pass *pass, const batch *next, backend_pass *next_pass,
                              void *context, gesso_error *err);

    void (*embed)(backend *be, const embed_op *op);
    void (*residual)(backend *be, const residual_op *op);
    void (*linear)(backend *be, const linear_op *op);
    void (*attention)(backend *be, const attention_op *op);
    void (*moe)(backend *be, const moe_op *op);
    /* Moves the row of each of the batch's outputs to the place of its number. A row is a multiple of 16 bytes. */
    void (*keep_outputs)(backend *be, void *rows, size_t row_bytes);
    void (*head)(backend *be, const head_op *op);
    void (*patches)(backend *be, const patches_op *op);
    void (*pool)(backend *be, const pool_op *op);
    void (*layer_input)(backend *be, const layer_input_op *op);
    void (*gdn)(backend *be, const gdn_op *op);
    void (*short_conv)(backend *be, const short_conv_op *op);
    void (*clip)(backend *be, const clip_op *op);

    const encoder_ops *encoder;
    const training_ops *training;
} backend_ops;

/* The first member of each backend's own struct. */
struct backend {
    const backend_ops *ops;
    char name[DEVICE_NAME_MAX]; /* "cpu", or "cuda:0 (<the GPU>)" */
    const char *kernels;        /* the set in use */
    size_t activation_bytes;
    size_t prefill_rows;                   /* the prompt chunk that suits the device */
    bool shares_host_memory;               /* a GPU with no memory of its own, as in DGX Spark */
    char passed_over[sizeof(gesso_error)]; /* why the first GPU was not chosen instead; or empty */
    size_t expert_uses[EXPERT_PATHS];      /* with host_experts: in all passes so far, once a layer and expert */
};

typedef struct {
    const char *kernels; /* NULL: the best that the device can run */
    gesso_precision precision;
    size_t threads; /* 0: every core */
    int gpu;
    bool int8;          /* dense GEMMs of many rows take INT8 operands */
    bool deterministic; /* a row's results have the same bits whatever shares its pass */
} backend_options;

gesso_status cpu_backend_open(const backend_options *options, backend **out, gesso_error *err);
/* Whether there is an NVIDIA driver, or a GPU that lacks one. */
bool cuda_is_expected(void);
/* Loads the CUDA plug-in. GESSO_NOT_FOUND means that there is no plug-in, no driver or no GPU. */
gesso_status cuda_backend_open(const backend_options *options, backend **out, gesso_error *err);
