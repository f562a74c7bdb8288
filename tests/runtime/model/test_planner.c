/* The planner, on programs that are written by hand. What each must become follows from runtime/backend/backend.h. */
#include <string.h>

#include "runtime/model/plan.h"
#include "runtime/model/steps.h"
#include "support/check.h"

enum { HIDDEN = 64, WIDE = 256, ROWS = 10 };

typedef struct {
    program p;
    first_error fault;
    builder b;
} bench;

static const vector norm;
static const matrix square = {.rows = HIDDEN, .cols = HIDDEN}, down = {.rows = HIDDEN, .cols = WIDE};
static const matrix gate_up = {.rows = 2 * WIDE, .cols = HIDDEN, .gate = ACTIVATION_SILU};
static const matrix qkv = {.rows = 3 * HIDDEN, .cols = HIDDEN};
static const backend floats = {.activation_bytes = sizeof(float)};

static value begin(bench *t) {
    *t = (bench){.b = {.program = &t->p, .fault = &t->fault}};
    return add_step(&t->b, (program_step){STEP_EMBED, .type = VALUE_RESIDUAL, .width = HIDDEN});
}

static value mlp(builder *b, value x) { return matmul(b, &down, matmul(b, &gate_up, x)); }

static value layer(builder *b, value x) {
    const attention_shape heads = {.heads = 2, .kv_heads = 2, .head_dim = HIDDEN / 2};
    x = add(b, x, matmul(b, &square, attend(b, heads, matmul(b, &qkv, rms_norm_by(b, &norm, x)), NULL)));
    return add(b, x, mlp(b, rms_norm_by(b, &norm, x)));
}

static const exec_plan *finish(bench *t, value x) {
    gesso_error err;
    rms_norm_by(&t->b, &norm, x);
    CHECK_OK(exec_plan_make(&t->p, &err));
    return t->p.plan;
}

static void check_kinds(const exec_plan *p, const op_kind *kinds, size_t count) {
    CHECK(p->op_count == count, "%zu operations, not %zu", p->op_count, count);
    for (size_t i = 0; i < count; i++)
        CHECK(p->ops[i].kind == kinds[i], "operation %zu is of kind %d", i, p->ops[i].kind);
}

static void test_a_layer_is_seven_operations(void **state) {
    (void)state;
    bench t;
    const exec_plan *p = finish(&t, layer(&t.b, begin(&t)));
    const op_kind kinds[] = {OP_EMBED,    OP_RESIDUAL, OP_LINEAR, OP_ATTENTION, OP_LINEAR,
                             OP_RESIDUAL, OP_LINEAR,   OP_LINEAR, OP_RESIDUAL};
    check_kinds(p, kinds, COUNT(kinds));
    CHECK(p->ops[2].linear.read_once && p->ops[4].linear.read_once && p->ops[7].linear.read_once, "sums are whole");
    CHECK(!p->ops[6].linear.read_once, "a matmul cannot read partial sums");
    CHECK(p->last_cache_write == 3, "the cache is last written by operation %zu", p->last_cache_write);
    program_free(&t.p);
}

static void test_a_result_with_two_readers_is_written_whole(void **state) {
    (void)state;
    bench t;
    value x = begin(&t), y = matmul(&t.b, &square, rms_norm_by(&t.b, &norm, x));
    const exec_plan *p = finish(&t, add(&t.b, add(&t.b, x, y), y));
    CHECK(p->ops[2].kind == OP_LINEAR && !p->ops[2].linear.read_once, "the second sum would read a stale buffer");
    program_free(&t.p);
}

static void test_a_shared_expert_joins_the_moe_and_keeps_its_buffers(void **state) {
    (void)state;
    bench t;
    value x = begin(&t), normed = rms_norm_by(&t.b, &norm, x), shared = mlp(&t.b, normed);
    const exec_plan *p = finish(&t, add(&t.b, x, add(&t.b, shared, moe(&t.b, (moe_op){.per_row = 2}, normed, normed))));
    const op_kind kinds[] = {OP_EMBED, OP_RESIDUAL, OP_MOE, OP_RESIDUAL};
    check_kinds(p, kinds, COUNT(kinds));
    static char workspace[1 << 20];
    exec_bind(t.p.plan, &floats, ROWS, workspace);
    const moe_op *m = &p->ops[2].moe;
    const residual_op *sum = &p->ops[3].residual;
    CHECK(m->shared_down.w == &down && m->shared_down.x == m->shared_gate_up.y, "the MLP is not chained");
    CHECK(sum->branch == m->shared_down.y && sum->experts == m->y && sum->experts_per_row == 2, "the sum lacks a part");
    const void *buffers[] = {m->x, m->y, m->shared_gate_up.y, m->shared_down.y, sum->residual, sum->readers[0].out};
    for (size_t i = 0; i < COUNT(buffers); i++)
        for (size_t j = 0; j < i; j++) CHECK(buffers[i] != buffers[j], "buffers %zu and %zu are one", j, i);
    program_free(&t.p);
}

/* Beside the stream, no operation has more than one input and one output. */
static void test_the_workspace_does_not_grow_with_depth(void **state) {
    (void)state;
    bench t;
    value x = begin(&t);
    for (size_t i = 0; i < 50; i++) x = layer(&t.b, x);
    const size_t bytes = exec_workspace_bytes(finish(&t, x), &floats, ROWS);
    CHECK(bytes <= ROWS * sizeof(float) * (HIDDEN + 2 * WIDE), "the workspace has %zu bytes", bytes);
    program_free(&t.p);
}

static void test_a_post_norm_takes_in_its_add_and_feeds_the_next_matmul(void **state) {
    (void)state;
    bench t;
    gesso_error err;
    value x = begin(&t);
    for (size_t i = 0; i < 2; i++)
        x = add_step(&t.b, (program_step){STEP_LAYER_NORM,
                                          {add(&t.b, x, matmul(&t.b, &square, x))},
                                          VALUE_RESIDUAL,
                                          .width = HIDDEN,
                                          .layer_norm.in_place = true});
    add_step(&t.b, (program_step){STEP_POOL_ROWS, {x}, VALUE_FLOATS, ROWS_OUTPUTS, .width = HIDDEN});
    CHECK_OK(exec_plan_make(&t.p, &err));
    const op_kind kinds[] = {OP_EMBED, OP_LINEAR, OP_LAYER_NORM, OP_LINEAR, OP_LAYER_NORM, OP_POOL_ROWS};
    check_kinds(t.p.plan, kinds, COUNT(kinds));
    static char workspace[1 << 20];
    exec_bind(t.p.plan, &floats, ROWS, workspace);
    const planned_op *ops = t.p.plan->ops;
    CHECK(ops[2].layer_norm.branch == ops[1].linear.y && ops[2].layer_norm.out == ops[3].linear.x, "no chain");
    CHECK(!ops[4].layer_norm.out && ops[5].pool_rows.residual == ops[4].layer_norm.residual, "pooling reads a copy");
    program_free(&t.p);
}

static void test_what_no_operation_computes_is_refused(void **state) {
    (void)state;
    for (int stale = 0; stale < 2; stale++) {
        bench t;
        value x = begin(&t), y = matmul(&t.b, &square, rms_norm_by(&t.b, &norm, x));
        if (stale) {
            add(&t.b, x, y); /* overwrites x, which the next sum needs as it was */
            x = add(&t.b, x, y);
        } else {
            x = add(&t.b, x, matmul(&t.b, &square, rms_norm_by(&t.b, &norm, y))); /* a norm between two matmuls */
        }
        rms_norm_by(&t.b, &norm, x);
        gesso_error err;
        CHECK(exec_plan_make(&t.p, &err) == GESSO_UNSUPPORTED, "case %d was planned", stale);
        CHECK(strstr(err.message, ", in layer 0): it "), "case %d names no rule: %s", stale, err.message);
        program_free(&t.p);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_a_layer_is_seven_operations),
                                       cmocka_unit_test(test_a_result_with_two_readers_is_written_whole),
                                       cmocka_unit_test(test_a_shared_expert_joins_the_moe_and_keeps_its_buffers),
                                       cmocka_unit_test(test_the_workspace_does_not_grow_with_depth),
                                       cmocka_unit_test(test_a_post_norm_takes_in_its_add_and_feeds_the_next_matmul),
                                       cmocka_unit_test(test_what_no_operation_computes_is_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
