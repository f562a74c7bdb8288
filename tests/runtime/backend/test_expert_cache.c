/* The policy for experts in host memory, on scripted routing. */
#include <math.h>

#include "runtime/backend/expert_cache.h"
#include "support/check.h"

enum { EXPERTS = 16, RESIDENT = 8 };

static const expert_costs LINK_ONLY = {1, INFINITY};

static size_t count_path(const expert_order *orders, expert_path path) {
    size_t count = 0;
    for (size_t e = 0; e < EXPERTS; e++) count += orders[e].path == path;
    return count;
}

static size_t experts_on_cpu(const int *rows, expert_costs costs, expert_order *orders) {
    expert_cache cache;
    expert_cache_init(&cache, EXPERTS, RESIDENT);
    expert_cache_order(&cache, rows, costs, orders);
    return count_path(orders, EXPERT_ON_CPU);
}

static void test_the_link_and_the_cpu_end_together(void **state) {
    (void)state;
    expert_order orders[EXPERTS];
    const int token[EXPERTS] = {1, 1, [8] = 1, 1, 1, 1};
    assert_int_equal(experts_on_cpu(token, LINK_ONLY, orders), 0);
    assert_int_equal(count_path(orders, EXPERT_STREAMED), 4);
    assert_int_equal(experts_on_cpu(token, (expert_costs){1, 1}, orders), 2);
    assert_int_equal(experts_on_cpu(token, (expert_costs){2, 1}, orders), 3);
    assert_int_equal(experts_on_cpu(token, (expert_costs){9, 1}, orders), 4);
    assert_int_equal(experts_on_cpu(token, (expert_costs){1, 9}, orders), 0);

    /* The link takes 8 for two experts, and the CPU 6 for the three with the fewest rows. */
    const int canvas[EXPERTS] = {[8] = 30, 1, 20, 3, 2};
    assert_int_equal(experts_on_cpu(canvas, (expert_costs){4, 1}, orders), 3);
    assert_true(orders[8].path == EXPERT_STREAMED && orders[10].path == EXPERT_STREAMED);
}

/* Even where the CPU is so fast that nothing would cross the link. */
static void test_the_most_used_come_to_stay(void **state) {
    (void)state;
    expert_cache cache;
    expert_order orders[EXPERTS];
    expert_cache_init(&cache, EXPERTS, RESIDENT);
    static const int topics[][EXPERTS] = {{[8] = 1, 1, 1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1, 1, 1}};
    for (size_t topic = 0; topic < COUNT(topics); topic++) {
        for (int pass = 0; pass < 300; pass++) expert_cache_order(&cache, topics[topic], (expert_costs){99, 1}, orders);
        assert_int_equal(count_path(orders, EXPERT_RESIDENT), EXPERTS);
    }
}

/* Carries the orders out on slots that hold experts' numbers. */
static void test_orders_never_lose_an_expert(void **state) {
    (void)state;
    for (size_t resident = 0; resident < EXPERTS; resident += 5) {
        expert_cache cache;
        expert_order orders[EXPERTS];
        size_t held[EXPERTS], swaps = 0;
        for (size_t e = 0; e < EXPERTS; e++) held[e] = e;
        expert_cache_init(&cache, EXPERTS, resident);
        for (uint32_t pass = 0, random = 1; pass < 4000; pass++) {
            int rows[EXPERTS] = {0};
            for (int i = 0; i < 4; i++) rows[(pass / 300 * 3 + ((random = random * 69069 + 1) >> 24) % 6) % EXPERTS]++;
            expert_cache_order(&cache, rows, pass % 2 ? LINK_ONLY : (expert_costs){2, 1}, orders);
            for (size_t e = 0; e < EXPERTS; e++) {
                const expert_order o = orders[e];
                if (!rows[e]) assert_true(o.path == EXPERT_RESIDENT && o.to == o.from);
                if (!rows[e]) continue;
                assert_int_equal(held[o.from], e);
                assert_int_equal(o.path == EXPERT_RESIDENT, o.from < resident);
                if (o.to == o.from) continue;
                assert_true(o.path == EXPERT_STREAMED && o.to < resident && !rows[held[o.to]]);
                held[o.from] = held[o.to];
                held[o.to] = e;
                swaps++;
            }
        }
        assert_int_equal(swaps > 0, resident > 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_link_and_the_cpu_end_together),
        cmocka_unit_test(test_the_most_used_come_to_stay),
        cmocka_unit_test(test_orders_never_lose_an_expert),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
