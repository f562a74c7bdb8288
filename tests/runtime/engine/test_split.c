/* How a model is split, on the published geometries. The "GPUs" are CPU backends that count bytes as a GPU does. */
#include <stdio.h>

#include "base/size.h"
#include "runtime/engine/split.h"
#include "support/check.h"

#define GB ((size_t)1000000000)
#define MOE "bench/geometry/qwen3-30b-a3b-4bit.json"
#define DENSE "bench/geometry/qwen3-8b-4bit.json"

enum { CONTEXT = 8192, OVERHEAD_BYTES = 500000000 };

/* 4 bits, and 32 more for each 64. */
static size_t gpu_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m) {
    (void)be;
    return (m->count - (m->uses & USE_EXPERTS ? limits->host_experts : 0)) * m->rows * m->cols * 9 / 16;
}

static size_t gpu_scratch_bytes(const backend *be, const backend_limits *limits) {
    return (void)be, limits->rows * 100000 + limits->host_layer_bytes;
}

static device_facts describe_gpu(const backend *be) {
    return (void)be, (device_facts){.runtime_bytes = OVERHEAD_BYTES};
}
static double link_rate(backend *be) { return (void)be, 1e10; }

typedef struct {
    const char *config;
    size_t gpus[3]; /* their free bytes; 0 ends the list */
    size_t host, budget, context;
    bool named;
    const beside_bytes *beside;   /* or NULL */
    size_t *weights_as_allocated; /* if set, gets the first GPU's matrices as CUDA rounds them up */
} machine;

static size_t as_allocated(const model *m, const placement *p) {
    size_t total = 0;
    for (size_t i = 0; i < m->text.matrix_count; i++) {
        const size_t bytes = gpu_matrix_bytes(p->be, &p->limits, m->text.matrices[i]);
        total += round_up(bytes, bytes < 1 << 20 ? 512 : 2 << 20);
    }
    return total + program_vector_bytes(&m->text);
}

/* The placement's backends are left only as names. */
static gesso_status split_on(machine on, placement *out, gesso_error *error) {
    static backend backends[DEVICES_MAX];
    static backend_ops gpu_ops;
    gesso_error err;
    const gesso_model_options options =
        GESSO_MODEL_OPTIONS(.path = on.config, .synthetic = true, .memory_budget = on.budget, .context = on.context);
    model *m = NULL;
    CHECK_OK(model_describe(&options, &m, &err));
    device_list devices = {.named = on.named};
    split_request request = {m, &options, &devices, .host_room = on.host};
    if (on.beside) request.beside = *on.beside;
    for (bool is_gpu = true; is_gpu; devices.count++) {
        is_gpu = devices.count < COUNT(on.gpus) && on.gpus[devices.count];
        if (!is_gpu && on.named) break;
        CHECK_OK(cpu_backend_open(&(backend_options){.threads = 1}, &devices.be[devices.count], &err));
        backend *be = devices.be[devices.count];
        request.room[devices.count] = is_gpu ? on.gpus[devices.count] : on.host;
        if (!is_gpu) continue;
        gpu_ops = *be->ops;
        gpu_ops.matrix_bytes = gpu_matrix_bytes, gpu_ops.scratch_bytes = gpu_scratch_bytes;
        gpu_ops.describe = describe_gpu, gpu_ops.link_rate = link_rate;
        be->ops = &gpu_ops;
        be->prefill_rows = 4096;
        snprintf(be->name, sizeof be->name, "cuda:%zu (a mock)", devices.count);
    }
    const gesso_status status = split_place(&request, out, error);
    if (status == GESSO_OK && on.weights_as_allocated) *on.weights_as_allocated = as_allocated(m, out);
    for (size_t i = 0; i < devices.count; i++) {
        backends[i] = *devices.be[i];
        for (size_t s = 0; status == GESSO_OK && s < out->stage_count; s++)
            if (out->stages[s].be == devices.be[i]) out->stages[s].be = &backends[i];
        devices.be[i]->ops->close(devices.be[i]);
    }
    model_free(m);
    return status;
}

static void test_the_fewest_experts_go_to_the_host(void **state) {
    (void)state;
    const size_t one_of_each_layer = (size_t)48 * 3 * 2048 * 768 * 9 / 16;
    gesso_error err;
    placement p;
    CHECK_OK(split_on((machine){MOE, {11 * GB}, 64 * GB, .context = CONTEXT}, &p, &err));
    assert_int_equal(p.stage_count, 1);
    assert_true(p.limits.lean && p.chunk_rows == 1024);
    assert_int_equal(p.host_expert_bytes, p.limits.host_experts * one_of_each_layer);
    assert_int_equal(p.limits.host_layer_bytes, p.host_expert_bytes / 48);
    assert_in_range(p.stage_bytes[0], 11 * GB - one_of_each_layer, 11 * GB);
    assert_int_equal(p.weight_bytes + p.scratch_bytes + p.pages.budget, 11 * GB);
    assert_non_null(strstr(split_describe(&p, 0).text, "of each layer's 128 experts"));

    const size_t unbudgeted = p.limits.host_experts;
    CHECK_OK(split_on((machine){MOE, {80 * GB}, 64 * GB, .budget = 11 * GB, .context = CONTEXT}, &p, &err));
    assert_true(p.limits.host_experts > unbudgeted && p.usable_bytes + OVERHEAD_BYTES <= 11 * GB);
}

static void test_a_default_context_grows_only_while_that_costs_nothing(void **state) {
    (void)state;
    gesso_error err;
    placement p, asked;
    CHECK_OK(split_on((machine){MOE, {11 * GB}, 64 * GB, .context = CONTEXT}, &asked, &err));
    CHECK_OK(split_on((machine){MOE, {11 * GB}, .host = 64 * GB}, &p, &err));
    assert_true(p.context >= CONTEXT && p.limits.host_experts == asked.limits.host_experts);
    CHECK_OK(split_on((machine){MOE, {24 * GB, 24 * GB}, 64 * GB, .named = true}, &p, &err));
    assert_int_equal(p.context, 40960);
}

static void test_a_dense_model_ends_on_the_cpu(void **state) {
    (void)state;
    gesso_error err;
    placement p;
    CHECK_OK(split_on((machine){DENSE, {4 * GB}, 64 * GB, .context = CONTEXT}, &p, &err));
    assert_true(p.stage_count == 2 && backend_is_cpu(p.stages[1].be) && !p.limits.host_experts);
    assert_true(p.stages[0].end_layer == p.stages[1].first_layer && p.stages[1].end_layer == 36);
    assert_in_range(p.stage_bytes[0], 4 * GB - 6 * GB / 36, 4 * GB);
}

static void test_gpus_are_filled_evenly_and_before_the_host(void **state) {
    (void)state;
    gesso_error err;
    placement p;
    CHECK_OK(split_on((machine){MOE, {16 * GB, 8 * GB, 8 * GB}, 64 * GB, .context = CONTEXT}, &p, &err));
    assert_true(p.stage_count == 2 && !p.limits.host_experts && !p.limits.lean);
    assert_in_range(100 * p.stage_bytes[0] / p.stage_bytes[1], 185, 215);
    CHECK_OK(split_on((machine){MOE, {6 * GB, 6 * GB}, 64 * GB, .context = CONTEXT}, &p, &err));
    assert_true(p.stage_count == 2 && p.limits.host_experts && !backend_is_cpu(p.stages[1].be));
}

static void test_a_budget_holds_the_matrices_as_they_are_rounded_up(void **state) {
    (void)state;
    gesso_error err;
    placement p;
    for (size_t budget = 6 * GB, weights = 0; budget < 19 * GB; budget += GB * 7 / 10) {
        CHECK_OK(
            split_on((machine){MOE, {80 * GB}, 64 * GB, budget, CONTEXT, .weights_as_allocated = &weights}, &p, &err));
        const size_t slabs = div_up(p.pages.budget, 32 << 20); /* each loses under 2 MiB */
        assert_in_range(OVERHEAD_BYTES + weights + p.scratch_bytes + p.pages.budget + (slabs << 21), budget - GB / 4,
                        budget);
    }
}

static void test_each_gpu_has_room_for_its_layers_of_an_adapter(void **state) {
    (void)state;
    gesso_error err;
    placement bare, p;
    beside_bytes adapter = {0};
    adapter.adapters[47] = 3 * GB;
    machine on = {MOE, {12 * GB, 12 * GB}, 64 * GB, .context = CONTEXT, .named = true};
    CHECK_OK(split_on(on, &bare, &err));
    assert_true(placement_spare_bytes(&bare, 1) < 3 * GB);
    on.beside = &adapter;
    CHECK_OK(split_on(on, &p, &err));
    assert_true(placement_spare_bytes(&p, 1) >= 3 * GB && !p.adapter_bytes);
    assert_true(p.stages[0].end_layer > bare.stages[0].end_layer);
}

static void test_too_little_memory_is_named(void **state) {
    (void)state;
    gesso_error err;
    placement p;
    CHECK_FAILS(split_on((machine){MOE, {11 * GB}, 4 * GB, .context = CONTEXT}, &p, &err), GESSO_NO_MEMORY,
                "GB of host memory for what does not fit cuda:0 (a mock), but 4 GB is free");
    CHECK_FAILS(split_on((machine){DENSE, {2 * GB}, GB, .context = CONTEXT}, &p, &err), GESSO_NO_MEMORY, "host memory");
    CHECK_FAILS(split_on((machine){DENSE, {GB / 2}, .host = 64 * GB}, &p, &err), GESSO_UNSUPPORTED,
                "however it is split");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_fewest_experts_go_to_the_host),
        cmocka_unit_test(test_a_default_context_grows_only_while_that_costs_nothing),
        cmocka_unit_test(test_a_dense_model_ends_on_the_cpu),
        cmocka_unit_test(test_gpus_are_filled_evenly_and_before_the_host),
        cmocka_unit_test(test_a_budget_holds_the_matrices_as_they_are_rounded_up),
        cmocka_unit_test(test_each_gpu_has_room_for_its_layers_of_an_adapter),
        cmocka_unit_test(test_too_little_memory_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
