/* MoE routing on the host: a row's top-k experts and their softmax weights, as moe_op defines them. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t experts, per_row;
    bool softmax_of_all;
    const float *expert_scale; /* host [experts], or NULL */
} routing_rule;

/* Fills in chosen and gains [per_row], best first. Whatever the scores, even NaN, the experts are distinct. Returns the
 * softmax's denominator, relative to the best score. */
static inline float route_scores(routing_rule rule, const float *scores, uint32_t *chosen, float *gains) {
    for (uint32_t expert = 0; expert < rule.experts; expert++) {
        size_t rank = expert < rule.per_row ? expert : rule.per_row;
        for (; rank && scores[expert] > scores[chosen[rank - 1]]; rank--)
            if (rank < rule.per_row) chosen[rank] = chosen[rank - 1];
        if (rank < rule.per_row) chosen[rank] = expert;
    }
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
