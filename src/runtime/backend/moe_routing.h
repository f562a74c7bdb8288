/* MoE routing on the host: a row's top-k experts and their weights, as moe_op defines them. */
#pragma once

#include <math.h>

#include "runtime/backend/backend.h"

typedef struct {
    size_t experts, per_row;
    bool softmax_of_all;
    const float *expert_scale; /* host [experts], or NULL */
} routing_rule;

/* The places of the `wanted` largest values, best first. Whatever the values, even NaN, they are distinct. */
static inline void choose_best(const float *values, size_t count, size_t wanted, uint32_t *chosen) {
    for (uint32_t place = 0; place < count; place++) {
        size_t rank = place < wanted ? place : wanted;
        for (; rank && values[place] > values[chosen[rank - 1]]; rank--)
            if (rank < wanted) chosen[rank] = chosen[rank - 1];
        if (rank < wanted) chosen[rank] = place;
    }
}

/* Fills in chosen and gains [per_row], best first. Returns the softmax's denominator, relative to the best score. */
static inline float route_scores(routing_rule rule, const float *scores, uint32_t *chosen, float *gains) {
    choose_best(scores, rule.experts, rule.per_row, chosen);
    float mass = 0;
    for (size_t rank = 0; rank < rule.per_row; rank++) {
        gains[rank] = expf(scores[chosen[rank]] - scores[chosen[0]]);
        if (!rule.softmax_of_all) mass += gains[rank];
    }
    for (size_t e = 0; rule.softmax_of_all && e < rule.experts; e++) mass += expf(scores[e] - scores[chosen[0]]);
    for (size_t rank = 0; rank < rule.per_row; rank++)
        gains[rank] = gains[rank] / mass * (rule.expert_scale ? rule.expert_scale[chosen[rank]] : 1);
    return mass;
}
