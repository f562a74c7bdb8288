/* Times training steps on synthetic weights and random tokens, and prints one JSON object.
 *
 *     train_step GEOMETRY.json DEVICE TOKENS STEPS
 *
 * A row has TOKENS tokens, and its last 256 are the reply. One step warms up first. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "runtime/sample/random.h"
#include "workbench/train/lora.h"
#include "workbench/train/objective.h"

enum { REPLY_TOKENS = 256, MOST_TOKENS = 1 << 14 };

typedef struct {
    gesso_model_options where;
    model *m;
    train_options options;
    lora adapter;
    example_list data;
    objective goal;
    float *moments;
} bench;

static gesso_status set_up(bench *b, size_t tokens, gesso_error *err) {
    static int32_t ids[MOST_TOKENS];
    model *described = NULL;
    TRY(model_describe(&b->where, &described, err));
    b->m = described;
    TRY(train_options_read(NULL, b->m->kind == GESSO_MODEL_DIFFUSION, &b->options, err));
    TRY(lora_choose(&b->adapter, b->m, &b->options, err));
    TRY(lora_fill(&b->adapter, b->m, &b->options, err));
    random_integers(random_seed(0), b->m->vocabulary, tokens, ids);
    TRY(examples_add(&b->data, &(whole_sequence){ids, tokens, tokens - REPLY_TOKENS, NULL}, tokens, err));
    if (!(b->moments = calloc(b->adapter.floats, 2 * sizeof(float)))) return error_no_memory(err);
    b->goal = (objective){
        .m = b->m, .options = &b->options, .adapter = &b->adapter, .rows = objective_rows(b->m, &b->options, &b->data)};
    TRY(objective_init(&b->goal, err));
    return network_open(b->m, &b->adapter, &b->where, (memory_source){0}, b->goal.rows, &b->goal.net, err);
}

static gesso_status time_steps(bench *b, size_t steps, gesso_error *err) {
    double start_ms = 0;
    tally sums = {0};
    for (size_t step = 0; step <= steps; step++) {
        if (step == 1) start_ms = clock_ms();
        TRY(objective_run(&b->goal, &(minibatch){&b->data, &(size_t){0}, 1, random_seed(step), .learn = true}, &sums,
                          err));
        adamw_step(&b->adapter, b->moments, &b->options, step, gradient_norm(&b->adapter));
    }
    const double step_ms = (clock_ms() - start_ms) / (double)steps;
    backend *be = network_backend(b->goal.net);
    printf("{\"device\": \"%s\", \"step_ms\": %.1f, \"tokens_per_s\": %.1f, \"peak_gb\": %.2f, \"loss\": %.4f}\n",
           be->name, step_ms, 1000 * (double)sums.tokens / step_ms, (double)be->ops->peak_bytes(be) / 1e9, sums.loss);
    return GESSO_OK;
}

int main(int argc, char **argv) {
    const size_t tokens = argc == 5 ? strtoul(argv[3], NULL, 10) : 0,
                 steps = argc == 5 ? strtoul(argv[4], NULL, 10) : 0;
    if (tokens <= REPLY_TOKENS || tokens > MOST_TOKENS || !steps) {
        fputs("usage: train_step GEOMETRY.json DEVICE TOKENS STEPS, with 257 to 16384 tokens\n", stderr);
        return 2;
    }
    bench b = {.where = GESSO_MODEL_OPTIONS(.path = argv[1], .synthetic = true, .device = argv[2]), .data.sides = 1};
    gesso_error err;
    gesso_status status = set_up(&b, tokens, &err);
    if (status == GESSO_OK) status = time_steps(&b, steps, &err);
    if (status != GESSO_OK) fprintf(stderr, "train_step: %s\n", err.message);
    network_close(b.goal.net);
    objective_free(&b.goal);
    examples_free(&b.data);
    lora_free(&b.adapter);
    model_free(b.m);
    free(b.moments);
    return status != GESSO_OK;
}
