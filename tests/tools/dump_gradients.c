/* Takes one training step's gradient, for the comparisons with PyTorch.
 *
 *     dump_gradients JOB.json
 *
 * The job has "model", "device", "precision", "options", and "examples": each a list of one or two {"ids", "prompt"}.
 * The gradient goes to "folder" in the shape of an adapter. It prints the loss, and the last pass's spans. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/sample/random.h"
#include "support/session.h"
#include "workbench/train/objective.h"

static void add_example(example_list *data, const json_t *sides, size_t max_length) {
    gesso_error err;
    whole_sequence whole[2] = {0};
    CHECK(data->sides <= COUNT(whole), "an example has one or two sequences");
    for (size_t i = 0; i < data->sides; i++) {
        const json_t *side = json_array_get(sides, i), *ids = json_member(side, "ids");
        whole[i] =
            (whole_sequence){ids_from_json(ids), json_array_size(ids), (size_t)json_number(side, "prompt"), NULL};
    }
    CHECK_OK(examples_add(data, whole, max_length, &err));
    for (size_t i = 0; i < COUNT(whole); i++) free((void *)whole[i].ids);
}

static json_t *list_of(const int32_t *ids, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) json_array_append_new(list, json_integer(ids[i]));
    return list;
}

static void print_result(const training_pass *p, tally sums) {
    json_t *spans = json_array();
    for (size_t i = 0, output = 0; i < p->work.count; output += p->work.spans[i++].outputs) {
        const span *s = &p->work.spans[i];
        json_array_append_new(spans,
                              json_pack("{so so sb}", "tokens", list_of(p->tokens + s->first_row, s->rows), "targets",
                                        list_of(p->targets + output, s->outputs), "conditioned", p->conditioned[i]));
    }
    json_t *result =
        json_pack("{sf sf sf so}", "loss", sums.loss, "accuracy", sums.accuracy, "margin", sums.margin, "spans", spans);
    CHECK(json_dumpf(result, stdout, 0) == 0, "the loss is not finite");
    json_decref(result);
}

int main(int argc, char **argv) {
    CHECK(argc == 2, "usage: dump_gradients JOB.json");
    gesso_error err;
    json_t *job = read_json(argv[1]);
    const setup device = {"", json_text(job, "device"), NULL,
                          strcmp(json_text(job, "precision"), "exact") ? GESSO_PRECISION_FAST : GESSO_PRECISION_EXACT};
    const gesso_model_options where = setup_options(&device, json_text(job, "model"));
    model *m = NULL;
    train_options options;
    lora trained = {0};
    CHECK_OK(model_describe(&where, &m, &err));
    CHECK_OK(train_options_read(json_member(job, "options"), m->kind == GESSO_MODEL_DIFFUSION, &options, &err));
    CHECK_OK(lora_choose(&trained, m, &options, &err));
    CHECK_OK(lora_fill(&trained, m, &options, &err));

    const json_t *examples = json_member(job, "examples");
    example_list data = {.sides = json_array_size(json_array_get(examples, 0))};
    size_t chosen[64];
    CHECK(json_array_size(examples) <= COUNT(chosen), "too many examples");
    for (size_t i = 0; i < json_array_size(examples); i++) {
        add_example(&data, json_array_get(examples, i), options.max_seq_length);
        chosen[i] = i;
    }
    objective goal = {.m = m, .options = &options, .adapter = &trained, .rows = objective_rows(m, &options, &data)};
    tally sums;
    CHECK_OK(objective_init(&goal, &err));
    CHECK_OK(network_open(m, &trained, &where, (memory_source){0}, goal.rows, &goal.net, &err));
    CHECK_OK(objective_run(&goal, &(minibatch){&data, chosen, data.count, random_seed(options.seed), .learn = true},
                           &sums, &err));
    CHECK_OK(lora_save(&trained, trained.gradients, "", json_text(job, "folder"), &err));
    print_result(&goal.pass, sums);

    network_close(goal.net);
    objective_free(&goal);
    examples_free(&data);
    lora_free(&trained);
    model_free(m);
    json_decref(job);
    return 0;
}
