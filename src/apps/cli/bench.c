/* gesso bench: times requests of random tokens, through the public API. docs/performance.md defines the figures. */
#include <math.h>
#include <stdlib.h>

#include "apps/cli/command.h"
#include "apps/cli/measuring.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "base/clock.h"
#include "workbench/eval/corpus.h"

typedef struct {
    const char *synthetic;
    size_t prompt_tokens, tokens, steps, batch, experts_touched, rounds, warmups;
    float temperature;
    bool peaked;
    record_options output;
} bench_options;

#define OPTION(member) offsetof(bench_options, member)
static const setting rows[] = {
    {"synthetic", SETTING_TEXT, OPTION(synthetic), "CONFIG.json",
     "random weights of this config's shapes, not a MODEL"},
    {"experts-touched", SETTING_INT, OPTION(experts_touched), "N", "skew synthetic routers to about this many experts"},
    {"peaked", SETTING_BOOL, OPTION(peaked), NULL, "give a synthetic head few likely tokens, as a trained one has"},
    {"prompt-tokens", SETTING_INT, OPTION(prompt_tokens), "N", "the prompt's length", .initial = 1024, .least = 1},
    {"tokens", SETTING_INT, OPTION(tokens), "N", "to decode (128), or the canvas length (the model's)"},
    {"steps", SETTING_INT, OPTION(steps), "N", "denoising steps a block", .initial = 16, .least = 2},
    {"temperature", SETTING_FLOAT, OPTION(temperature), "T", "default: 0"},
    {"batch", SETTING_INT, OPTION(batch), "N", "requests at once", .initial = 1, .least = 1},
    {"rounds", SETTING_INT, OPTION(rounds), "N", "that are timed", .initial = 3, .least = 1},
    {"warmups", SETTING_INT, OPTION(warmups), "N", "rounds before those", .initial = 1},
};
static const setting_table bench_flags = SETTING_TABLE("Flags", rows);

enum { PREFILL, DECODE, STEP, COMMIT, TOKENS, EXPERTS, FIGURES };
static const char *const figure_names[FIGURES] = {"prefill_tokens_per_s", "decode_tokens_per_s", "step_ms", "commit_ms",
                                                  "tokens_per_s",         "experts_touched"};

typedef struct {
    gesso_model *model;
    const gesso_model_info *info;
    bool diffusion;
    bench_options options;
    gesso_request_options request;
    int32_t *prompt;
    gesso_request **running;
    buffer samples[FIGURES]; /* of doubles */
} bench;

static void record(bench *b, int figure, double value) { buffer_append(&b->samples[figure], &value, sizeof value); }

static int by_value(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(buffer *samples) {
    double *values = (double *)samples->data;
    const size_t count = samples->length / sizeof *values;
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

typedef struct {
    double prefill_ms, tokens_per_s;
} request_timing;

/* The second block is the one that counts: it carries a commit, and in a batch all requests are under way. */
static void time_block(bench *b, const gesso_block *block, request_timing *timing) {
    double total_ms = 0;
    for (size_t i = 0; i < block->steps; i++) {
        total_ms += block->step_ms[i];
        if (i > 0) record(b, STEP, block->step_ms[i]);
    }
    record(b, COMMIT, block->step_ms[0] - block->step_ms[1]);
    record(b, EXPERTS, block->experts_touched);
    timing->tokens_per_s = (double)block->canvas_length * 1e3 / total_ms;
}

static gesso_status time_request(bench *b, gesso_request *request, request_timing *timing, gesso_error *err) {
    size_t blocks = 0;
    const gesso_event *event = NULL;
    while ((event = gesso_request_next(request, -1))->kind != GESSO_EVENT_END)
        if (event->kind == GESSO_EVENT_TOKENS && event->block && ++blocks == 2) time_block(b, event->block, timing);
    const gesso_end *end = event->end;
    if (end->finish == GESSO_FINISH_ERROR) return error_set(err, end->error.kind, "%s", end->error.message);
    timing->prefill_ms = end->prefill_ms;
    if (!b->diffusion) timing->tokens_per_s = (double)(end->generated_tokens - 1) * 1e3 / end->decode_ms;
    return GESSO_OK;
}

static gesso_status run_round(bench *b, size_t round, gesso_error *err) {
    const bench_options *o = &b->options;
    gesso_status status = GESSO_OK;
    for (size_t i = 0; i < o->batch && status == GESSO_OK; i++) {
        b->request.seed = round * o->batch + i;
        corpus_random(b->request.seed, b->info->vocabulary, o->prompt_tokens, b->prompt);
        status = gesso_submit(b->model, &b->request, &b->running[i], err);
    }
    request_timing all = {0};
    for (size_t i = 0; i < o->batch; i++) {
        request_timing one = {0};
        if (status == GESSO_OK) status = time_request(b, b->running[i], &one, err);
        all.prefill_ms = fmax(all.prefill_ms, one.prefill_ms);
        all.tokens_per_s += one.tokens_per_s;
        gesso_request_free(b->running[i]);
        b->running[i] = NULL;
    }
    record(b, PREFILL, (double)(o->batch * o->prompt_tokens) * 1e3 / all.prefill_ms);
    record(b, b->diffusion ? TOKENS : DECODE, all.tokens_per_s);
    return status;
}

static gesso_status prepare_requests(bench *b, gesso_error *err) {
    bench_options *o = &b->options;
    gesso_request_options *r = &b->request;
    if (!o->tokens) o->tokens = b->diffusion ? b->info->canvas_length : 128;
    if (b->diffusion && o->tokens > b->info->canvas_length)
        return error_set(err, GESSO_INVALID, "--tokens is the canvas length here, so at most %zu",
                         b->info->canvas_length);
    gesso_request_defaults(b->model, r, sizeof *r);
    r->draft_kind = GESSO_DRAFT_NONE; /* random weights repeat themselves, so drafts would flatter them */
    /* In a batch, a third block keeps the first requests running while the last ones finish their second. */
    r->max_tokens = b->diffusion ? o->tokens * (o->batch > 1 ? 3 : 2) : o->tokens + 1;
    if (o->prompt_tokens > b->info->context || o->tokens > b->info->context ||
        o->prompt_tokens + r->max_tokens > b->info->context)
        return error_set(err, GESSO_INVALID, "%zu prompt tokens and %zu new ones do not fit the context of %zu",
                         o->prompt_tokens, r->max_tokens, b->info->context);
    r->prompt_ids = b->prompt = calloc(o->prompt_tokens, sizeof *b->prompt);
    r->prompt_id_count = o->prompt_tokens;
    r->ignore_eos = true;
    r->temperature = o->temperature;
    r->diffusion_sampler = GESSO_SAMPLER_ENTROPY_BOUND;
    r->max_denoising_steps = o->steps;
    r->confidence_threshold = 0;
    r->min_canvas_length = r->max_canvas_length = o->tokens;
    b->running = calloc(o->batch, sizeof(gesso_request *));
    return b->prompt && b->running ? GESSO_OK : error_no_memory(err);
}

/* Where the passes found their experts, as percentages. */
static void add_expert_paths(const bench *b, json_t *report) {
    gesso_stats s;
    gesso_model_stats(b->model, &s, sizeof s);
    const double percent = (double)(s.experts_resident + s.experts_streamed + s.experts_on_cpu) / 100;
    json_object_update_new(report,
                           json_pack("{sI sf sf sf}", "host_expert_bytes", (json_int_t)b->info->host_expert_bytes,
                                     "experts_resident_pct", (double)s.experts_resident / percent,
                                     "experts_streamed_pct", (double)s.experts_streamed / percent, "experts_on_cpu_pct",
                                     (double)s.experts_on_cpu / percent));
}

static gesso_status print_report(bench *b, double load_s, gesso_error *err) {
    const bench_options *o = &b->options;
    json_t *report =
        json_pack("{ss ss sb sI sI sI sf sf sI}", "device", b->info->device, "kernels", b->info->kernels, "synthetic",
                  o->synthetic != NULL, "prompt_tokens", (json_int_t)o->prompt_tokens, "tokens", (json_int_t)o->tokens,
                  "batch", (json_int_t)o->batch, "temperature", (double)o->temperature, "load_s", load_s, "peak_bytes",
                  (json_int_t)gesso_model_peak_bytes(b->model));
    if (b->diffusion) json_object_set_new(report, "steps", json_integer((json_int_t)o->steps));
    for (int figure = 0; figure < FIGURES; figure++)
        if (b->samples[figure].length)
            json_object_set_new(report, figure_names[figure], json_real(median(&b->samples[figure])));
    if (b->info->host_expert_bytes) add_expert_paths(b, report);
    if (o->output.json || !report) return print_json(report, err);

    const char *name = NULL;
    const json_t *value = NULL;
    json_object_foreach (report, name, value) {
        if (json_is_string(value)) printf("%-22s%s\n", name, json_string_value(value));
        if (json_is_boolean(value)) printf("%-22s%s\n", name, json_is_true(value) ? "yes" : "no");
        if (json_is_number(value)) printf("%-22s%.*f\n", name, json_is_real(value) ? 2 : 0, json_number_value(value));
    }
    json_decref(report);
    return GESSO_OK;
}

/* A store that cannot be written costs only a note, since the figures have been printed. */
static void record_speed(bench *b, const char *folder) {
    const bench_options *o = &b->options;
    const speed_figures speed = {o->prompt_tokens, o->tokens, gesso_model_peak_bytes(b->model),
                                 median(&b->samples[PREFILL]), median(&b->samples[b->diffusion ? TOKENS : DECODE])};
    const run_origin origin = {.folder = folder, .commit = build_commit, .notes = o->output.notes};
    store *s = NULL;
    gesso_error err;
    if (store_open(NULL, &s, &err) != GESSO_OK || runs_add_speed(s, &origin, &speed, &err) != GESSO_OK)
        note("the run was not recorded: %s", err.message);
    store_close(s);
}

static bench_options options_from(const arguments *args) {
    bench_options options = {0};
    flags_read(args, &bench_flags, &options);
    flags_apply(args, &record_flags, &options.output);
    return options;
}

static gesso_status measure(bench *b, const arguments *args, gesso_error *err) {
    const bench_options *o = &b->options;
    char folder[PATH_MAX];
    if (!o->synthetic) TRY(model_find(args->operands[0], HUB_MODEL, folder, err));
    gesso_model_options open =
        GESSO_MODEL_OPTIONS(.path = o->synthetic ? o->synthetic : folder, .synthetic = o->synthetic != NULL,
                            .experts_touched = o->experts_touched, .peaked = o->peaked, .max_requests = o->batch);
    flags_apply(args, &model_settings, &open);
    const double start_ms = clock_ms();
    TRY(model_open(&open, &b->model, err));
    const double load_s = (clock_ms() - start_ms) / 1e3;
    b->info = gesso_model_describe(b->model);
    if (!b->info->abilities.generates)
        return error_set(err, GESSO_UNSUPPORTED, "this model writes no text, and bench measures only that");
    b->diffusion = b->info->kind == GESSO_MODEL_DIFFUSION;

    TRY(prepare_requests(b, err));
    for (size_t round = 0; round < o->warmups; round++) TRY(run_round(b, round, err));
    for (int figure = 0; figure < FIGURES; figure++) buffer_truncate(&b->samples[figure], 0);
    for (size_t round = 0; round < o->rounds; round++) TRY(run_round(b, o->warmups + round, err));
    TRY(print_report(b, load_s, err));
    /* The table holds one request's speeds, and a batch's would pass for those. */
    if (!o->synthetic && !o->output.no_record && o->batch == 1) record_speed(b, folder);
    return GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    bench b = {.options = options_from(args)};
    const gesso_status status = measure(&b, args, err);
    gesso_model_close(b.model);
    for (int figure = 0; figure < FIGURES; figure++) buffer_free(&b.samples[figure]);
    free(b.prompt);
    free((void *)b.running);
    return status;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const bench_options o = options_from(args);
    if ((o.synthetic != NULL) == (args->operand_count > 0))
        return error_set(err, GESSO_INVALID, "bench takes either a MODEL or --synthetic CONFIG.json");
    if (o.experts_touched && !o.synthetic) return error_set(err, GESSO_INVALID, "--experts-touched needs --synthetic");
    if (o.peaked && !o.synthetic) return error_set(err, GESSO_INVALID, "--peaked needs --synthetic");
    return GESSO_OK;
}

const command command_bench = {
    .name = "bench",
    .operands = "[MODEL]",
    .summary = "measure a model's speed and memory",
    .most_operands = 1,
    .tables = {&bench_flags, &record_flags, &model_settings},
    .check = check,
    .run = run,
};
