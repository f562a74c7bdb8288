#include "runtime/backend/expert_cache.h"

static const float USE_DECAY = 1 - 1.0f / 128; /* so a new topic's experts are on the GPU within some 100 tokens */

/* The GPU's GEMMs follow the streaming, and the CPU works on through them. They take as long as this many experts'
 * streams. */
static const double GEMM_STREAMS = 0.5;

void expert_cache_init(expert_cache *c, size_t experts, size_t resident) {
    *c = (expert_cache){.experts = experts, .resident = resident};
    for (size_t e = 0; e < experts; e++) c->slots[e] = (uint16_t)e;
}

/* The link's time does not grow with an expert's rows, and only what crosses it can be promoted. */
static bool suits_link_better(const expert_cache *c, const int *rows, size_t a, size_t b) {
    return rows[a] != rows[b] ? rows[a] > rows[b] : c->use[a] > c->use[b];
}

/* Lists the chosen experts that are on the host, those that suit the link first. Returns how many there are. */
static size_t list_missing(const expert_cache *c, const int *rows, uint16_t *missing) {
    size_t count = 0;
    for (size_t e = 0; e < c->experts; e++) {
        if (!rows[e] || c->slots[e] < c->resident) continue;
        size_t at = count++;
        for (; at && suits_link_better(c, rows, e, missing[at - 1]); at--) missing[at] = missing[at - 1];
        missing[at] = (uint16_t)e;
    }
    return count;
}

/* How many of the list the link takes. The CPU takes from its end for as long as that ends the pass sooner. */
static size_t count_streamed(const uint16_t *missing, size_t count, const int *rows, expert_costs costs) {
    for (double cpu = 0; count; count--) {
        cpu += costs.cpu_row * rows[missing[count - 1]];
        if (cpu >= costs.stream * ((double)count + GEMM_STREAMS)) break;
    }
    return count;
}

/* The least used resident expert that this pass does not need, or SIZE_MAX. */
static size_t find_victim(const expert_cache *c, const int *rows) {
    size_t victim = SIZE_MAX;
    for (size_t e = 0; e < c->experts; e++)
        if (!rows[e] && c->slots[e] < c->resident && (victim == SIZE_MAX || c->use[e] < c->use[victim])) victim = e;
    return victim;
}

/* The margins keep chance from causing swaps. One that would cross the link anyway is promoted almost for free. */
static bool deserves_promotion(float use, float victim_use, bool streamed) {
    return use > (streamed ? 1.25f * victim_use + 1 : 2 * victim_use + 4);
}

void expert_cache_order(expert_cache *c, const int *rows, expert_costs costs, expert_order *orders) {
    for (size_t e = 0; e < c->experts; e++) {
        c->use[e] = c->use[e] * USE_DECAY + (rows[e] ? 1 : 1e-9f); /* never subnormal, which is slow */
        orders[e] = (expert_order){EXPERT_RESIDENT, c->slots[e], c->slots[e]};
    }
    uint16_t missing[EXPERTS_MAX];
    const size_t count = list_missing(c, rows, missing), streamed = count_streamed(missing, count, rows, costs);
    size_t victim = count ? find_victim(c, rows) : SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        const size_t e = missing[i];
        orders[e].path = i < streamed ? EXPERT_STREAMED : EXPERT_ON_CPU;
        if (victim == SIZE_MAX || !deserves_promotion(c->use[e], c->use[victim], i < streamed)) continue;
        orders[e].path = EXPERT_STREAMED;
        orders[e].to = c->slots[e] = c->slots[victim];
        c->slots[victim] = orders[e].from;
        victim = find_victim(c, rows);
    }
}
