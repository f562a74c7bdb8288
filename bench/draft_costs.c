/* Times what speculative decoding costs, whatever it gains, through the public API.
 *
 *     draft_costs MODEL|CONFIG.json [draft=MODEL|CONFIG.json] [prompt=1024] [tokens=256] [rounds=3] [experts=0]
 *                 [temperature=8] CASE...
 *
 * A config.json stands for synthetic weights. A diffusion model decodes causally. The cases:
 *
 *     default=N  N requests at once, with the default source and with none
 *     verify=N   a pass that verifies N tokens: the pending one and N - 1 drafts
 *     canvas=N   a denoising step for N - 1 drafts, and the speed that follows for each accepted length
 *
 * The replies are random draws from a few hundred tokens. So n-grams match all the time, and are right only by luck.
 * A draft model or head shares the target's random numbers, so to make it wrong, give synthetic ones temperature=0.
 * The figures are of decode time, in runs that take turns with their baseline. They are medians, but for `default`'s
 * cost. That is a mean, since a model tries a useless source only in some requests, and it includes the first run,
 * which is also given alone: nothing has been learned or warmed up for that one, if `default` is the first case. */
#include <gesso/gesso.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/sample/random.h"

enum { ALPHABET = 256, FIRST_ID = 1000, REQUESTS_MAX = 64, ROUNDS_MAX = 32, PROMPT_MAX = 1 << 15 };

static gesso_model *model;
static size_t prompt_tokens, tokens, rounds;
static float temperature;
static gesso_error err;

static void must(gesso_status status) {
    if (status == GESSO_OK) return;
    fprintf(stderr, "draft_costs: %s\n", err.message);
    exit(EXIT_FAILURE);
}

typedef struct {
    gesso_draft_kind kind;
    size_t drafts, requests;
} workload;

/* Means over the requests. */
typedef struct {
    double ms, drafted, accepted, rounds;
} timing;

/* The requests share their prompt, so that they start to decode together. */
static timing run(workload w, size_t seed) {
    static int32_t prompt[PROMPT_MAX];
    static gesso_logit_bias bias[ALPHABET];
    random_integers(random_seed(0), ALPHABET, prompt_tokens, prompt);
    for (size_t i = 0; i < prompt_tokens; i++) prompt[i] += FIRST_ID;
    for (int32_t i = 0; i < ALPHABET; i++) bias[i] = (gesso_logit_bias){FIRST_ID + i, 100};
    gesso_request_options o;
    gesso_request_defaults(model, &o, sizeof o);
    o.prompt_ids = prompt, o.prompt_id_count = prompt_tokens;
    o.logit_bias = bias, o.logit_bias_count = ALPHABET;
    o.temperature = temperature, o.top_p = 0, o.top_k = 0;
    o.max_tokens = tokens + 1, o.ignore_eos = true;
    o.decoding = GESSO_DECODING_CAUSAL, o.draft_kind = w.kind, o.num_draft_tokens = w.drafts;

    gesso_request *running[REQUESTS_MAX];
    for (size_t i = 0; i < w.requests; i++) {
        o.seed = seed * REQUESTS_MAX + i;
        must(gesso_submit(model, &o, &running[i], &err));
    }
    timing mean = {0};
    for (size_t i = 0; i < w.requests; i++) {
        const gesso_event *event = NULL;
        while ((event = gesso_request_next(running[i], -1))->kind != GESSO_EVENT_END) continue;
        const gesso_end *end = event->end;
        if (end->finish == GESSO_FINISH_ERROR) must((err = end->error).kind);
        mean.ms += end->decode_ms / (double)w.requests;
        mean.drafted += (double)end->drafted_tokens / (double)w.requests;
        mean.accepted += (double)end->accepted_tokens / (double)w.requests;
        mean.rounds += (double)end->draft_rounds / (double)w.requests;
        gesso_request_free(running[i]);
    }
    return mean;
}

static int by_ms(const void *left, const void *right) {
    const timing *a = left, *b = right;
    return (a->ms > b->ms) - (a->ms < b->ms);
}

/* A GPU captures its CUDA graphs. */
static void warm_up(workload w) {
    if (strcmp(gesso_model_describe(model)->device, "cpu") != 0) run(w, ROUNDS_MAX);
}

static timing median(timing *runs) {
    qsort(runs, rounds, sizeof *runs, by_ms);
    return runs[rounds / 2];
}

static void take_turns(workload w, timing *plain, timing *drafting) {
    warm_up((workload){GESSO_DRAFT_NONE, 0, w.requests});
    for (size_t i = 0; i < rounds; i++) {
        plain[i] = run((workload){GESSO_DRAFT_NONE, 0, w.requests}, i);
        drafting[i] = run(w, i);
    }
}

/* Gives the workload's median run, and the time of a step without drafts. */
static timing compare(workload w, double *step_ms) {
    timing plain[ROUNDS_MAX], drafting[ROUNDS_MAX];
    warm_up(w);
    take_turns(w, plain, drafting);
    *step_ms = median(plain).ms / (double)tokens;
    return median(drafting);
}

static timing total(const timing *runs) {
    timing sum = {0};
    for (const timing *t = runs; t < runs + rounds; t++)
        sum = (timing){sum.ms + t->ms, sum.drafted + t->drafted, sum.accepted + t->accepted, sum.rounds + t->rounds};
    return sum;
}

static double percent_slower(timing t, timing baseline) { return 100 * (t.ms / baseline.ms - 1); }

static void time_default(size_t requests) {
    timing plain[ROUNDS_MAX] = {0}, drafting[ROUNDS_MAX] = {0};
    take_turns((workload){GESSO_DRAFT_AUTO, 0, size_min(requests, REQUESTS_MAX)}, plain, drafting);
    const timing with = total(drafting), without = total(plain), first = drafting[0];
    const double all_tokens = (double)(tokens * rounds);
    printf("default, %zu at once: %.3f ms a token, and %.3f with no source: %+.1f%%. %.1f of %.1f drafts accepted\n",
           requests, with.ms / all_tokens, without.ms / all_tokens, percent_slower(with, without), with.accepted,
           with.drafted);
    printf("  the first run: %+.1f%%. The median run: %+.1f%%\n", percent_slower(first, median(plain)),
           percent_slower(median(drafting), median(plain)));
}

/* Passes that had no drafts are taken to be plain steps. */
static double time_verifying(size_t rows) {
    double step_ms = 0;
    const timing t = compare((workload){GESSO_DRAFT_NGRAM, rows - 1, 1}, &step_ms);
    const double pass_ms = (t.ms - step_ms * ((double)tokens - t.accepted - t.rounds)) / t.rounds;
    printf("verifying %zu tokens (%.1f on average): %.3f ms, %.2f times a step of %.3f ms (%.1f tokens/s)\n", rows,
           1 + t.drafted / t.rounds, pass_ms, pass_ms / step_ms, step_ms, 1e3 / step_ms);
    return pass_ms;
}

/* A round is some denoising steps, each of which also gives one token, and a verification. */
static void time_canvas(size_t rows) {
    const double verify_ms = time_verifying(rows);
    double step_ms = 0;
    const timing t = compare((workload){GESSO_DRAFT_CANVAS, rows - 1, 1}, &step_ms);
    const double denoise_ms = (t.ms - verify_ms * t.rounds) / ((double)tokens - t.accepted - t.rounds);
    printf("a denoising step for %zu drafts: %.3f ms\n", rows - 1, denoise_ms);
    for (int steps = 1; steps <= 4; steps *= 2) {
        const double round_ms = steps * denoise_ms + verify_ms;
        printf("  derived, %d steps: a round of %.2f ms breaks even at %.1f accepted. Tokens/s at", steps, round_ms,
               round_ms / step_ms - steps - 1);
        for (size_t accepted = 0; accepted < rows; accepted = accepted ? 2 * accepted : 2)
            printf(" %zu: %.0f", accepted, 1e3 * (double)(accepted + (size_t)steps + 1) / round_ms);
        printf("\n");
    }
}

static const char *value_of(const char *argument, const char *name) {
    return text_starts_with(argument, name) && argument[strlen(name)] == '=' ? argument + strlen(name) + 1 : NULL;
}

static const char *setting(char **argv, const char *name, const char *fallback) {
    while (*argv && !value_of(*argv, name)) argv++;
    return *argv ? value_of(*argv, name) : fallback;
}

static size_t number(const char *text) { return strtoul(text, NULL, 10); }

int main(int argc, char **argv) {
    if (argc < 3) return fputs("the top of draft_costs.c lists the arguments\n", stderr), EXIT_FAILURE;
    prompt_tokens = size_min(number(setting(argv, "prompt", "1024")), PROMPT_MAX);
    tokens = number(setting(argv, "tokens", "256"));
    temperature = strtof(setting(argv, "temperature", "8"), NULL);
    rounds = size_min(size_max(number(setting(argv, "rounds", "3")), 1), ROUNDS_MAX);
    const gesso_model_options options =
        GESSO_MODEL_OPTIONS(.path = argv[1], .synthetic = text_ends_with(argv[1], ".json"),
                            .draft_model = setting(argv, "draft", NULL), .max_requests = REQUESTS_MAX,
                            .experts_touched = number(setting(argv, "experts", "0")), .prefix_cache_bytes = 1 << 30);
    must(gesso_model_open(&options, &model, &err));
    printf("%s, %s%s\n", gesso_model_describe(model)->device, options.synthetic ? "synthetic weights of " : "",
           argv[1]);
    for (char **argument = argv + 2; *argument; argument++) {
        const char *value = NULL;
        if ((value = value_of(*argument, "default"))) time_default(number(value));
        if ((value = value_of(*argument, "verify"))) time_verifying(number(value));
        if ((value = value_of(*argument, "canvas"))) time_canvas(number(value));
        fflush(stdout);
    }
    gesso_model_close(model);
    return 0;
}
