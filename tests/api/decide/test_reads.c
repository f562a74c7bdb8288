/* The read decoder against the reads that mlx-vlm recorded, and the noise against Python's `random`. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/decide/decision.h"
#include "runtime/decode/read.h"
#include "runtime/sample/mt19937.h"
#include "support/session.h"

enum { SLOTS_MAX = 16, LABELS_MAX = 4, COPIES = 3 };

/* A recorded canvas among others that differ from it, which it must not see. */
typedef struct {
    int32_t *prompt, *canvases[COPIES], ids[SLOTS_MAX][LABELS_MAX];
    uint32_t slots[SLOTS_MAX];
    float logprobs[COPIES][SLOTS_MAX][LABELS_MAX];
    probe probes[COPIES];
    read_script script;
} trial;

static gesso_status no_more(void *context, read_round *out, gesso_error *err) {
    (void)context, (void)out, (void)err;
    return GESSO_OK;
}

static gesso_status make(void *context, size_t index, const decoder_model *m, const listener *to, decoder **out,
                         gesso_error *err) {
    (void)index;
    return read_new(m, context, to, out, err);
}

static double worst_error(engine *e, const json_t *recorded, size_t copies) {
    const json_t *slots = json_member(recorded, "slots");
    trial t = {.prompt = ids_from_json(json_member(recorded, "prompt_ids"))};
    for (size_t s = 0; s < json_array_size(slots); s++) {
        const json_t *slot = json_array_get(slots, s), *ids = json_member(slot, "label_ids");
        t.slots[s] = (uint32_t)json_integer_value(json_member(slot, "position"));
        for (size_t k = 0; k < LABELS_MAX; k++) t.ids[s][k] = (int32_t)json_integer_value(json_array_get(ids, k));
    }
    const size_t width = json_array_size(json_member(recorded, "canvas")), middle = copies / 2;
    for (size_t c = 0; c < copies; c++) {
        t.canvases[c] = ids_from_json(json_member(recorded, "canvas"));
        for (size_t i = 0; c != middle && i < width; i++) t.canvases[c][i] = 700;
        t.probes[c] = (probe){t.canvases[c],
                              width,
                              t.slots,
                              json_array_size(slots),
                              {.id_count = LABELS_MAX, .ids = t.ids[0], .of_ids = t.logprobs[c][0]}};
    }
    t.script = (read_script){{t.prompt, json_array_size(json_member(recorded, "prompt_ids")), t.probes, copies},
                             .steps = 1,
                             .next = no_more};
    gesso_error err;
    CHECK_OK(bulk_run(e, &(bulk_job){.count = 1, .window = 1, .context = &t.script, .make = make}, &err));

    double worst = 0;
    for (size_t s = 0; s < json_array_size(slots); s++) {
        const json_t *want = json_member(json_array_get(slots, s), "logprobs");
        for (size_t k = 0; k < json_array_size(want); k++) {
            const double error = fabs(t.logprobs[middle][s][k] - json_number_value(json_array_get(want, k)));
            if (!(error <= worst)) worst = error;
        }
    }
    for (size_t c = 0; c < copies; c++) free(t.canvases[c]);
    free(t.prompt);
    return worst;
}

static void check_model(const char *name, size_t copies) {
    char folder[128], path[128];
    snprintf(folder, sizeof folder, "tests/models/%s", name);
    snprintf(path, sizeof path, "tests/models/expected/%s.reads.json", name);
    const gesso_model_options options = setup_options(&setup_exact, folder);
    gesso_error err;
    engine *e = NULL;
    CHECK_OK(engine_open(&options, &e, &err));
    json_t *file = read_json(path);
    const json_t *cases = json_member(file, "cases");
    CHECK(json_array_size(cases) == 5, "the cases have changed");
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const double worst = worst_error(e, json_array_get(cases, i), copies);
        print_message("%s, read %zu: worst error %.2g\n", name, i, worst);
        CHECK(worst <= 1e-3, "that is over 1e-3");
    }
    engine_close(e);
    json_decref(file);
}

static void test_recorded_reads(void **state) {
    (void)state;
    check_model("tiny-diffusion", COPIES);
    check_model("tiny-diffusion-4bit", 1);
}

static void test_seed_and_noise(void **state) {
    (void)state;
    json_t *body = json_pack("{ss ss s{s{ss}}}", "model", "jev-latest", "state", "x", "questions", "a", "type", "noul");
    gesso_error err;
    decision d = {0};
    uint32_t seed = 0;
    CHECK_OK(decision_parse(&d, body, NULL, NULL, &err));
    CHECK(decision_seed(&d, &seed) && seed == 2243908759U, "the seed is %u", seed);
    decision_free(&d);
    json_decref(body);

    mt19937 t;
    mt19937_seed(&t, seed);
    static const uint32_t noise[] = {108887, 84007, 197114};
    for (size_t i = 0; i < COUNT(noise); i++) CHECK(mt19937_below(&t, 262144) == noise[i], "token %zu differs", i);
    /* random.Random(2**32 + 5).randrange(2048), for the thousandth time. */
    mt19937_seed(&t, (UINT64_C(1) << 32) + 5);
    for (int i = 1; i < 1000; i++) mt19937_below(&t, 2048);
    CHECK(mt19937_below(&t, 2048) == 1625, "a seed of two words gives other noise");
}

static void test_the_public_function(void **state) {
    (void)state;
    gesso_error err;
    gesso_model *opened = NULL;
    char *reply = NULL;
    CHECK_OK(
        gesso_model_open(&GESSO_MODEL_OPTIONS(.path = "tests/models/tiny-gemma4", .device = "cpu"), &opened, &err));
    CHECK_FAILS(gesso_decide(opened, &GESSO_DECIDE_OPTIONS(.request = "{}"), &reply, &err), GESSO_INVALID,
                "body.state: Field required");
    const char *request = "{\"state\": [1], \"questions\": {\"a\": {\"type\": \"noul\"}}}";
    CHECK_OK(gesso_decide(opened, &GESSO_DECIDE_OPTIONS(.request = request), &reply, &err));
    CHECK(strstr(reply, "{\"model\": \"gemma4\", \"answers\": {\"a\": {\"type\": \"noul\", \"noul\": "), "%s", reply);
    gesso_free(reply);
    gesso_model_close(opened);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_recorded_reads), cmocka_unit_test(test_seed_and_noise),
                                       cmocka_unit_test(test_the_public_function)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
