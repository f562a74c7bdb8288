#include "workbench/train/losses.h"

#include <math.h>

static double softplus(double x) { return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x)); }
static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double sum_of_last(const scored *s, const float *values, size_t count) {
    double sum = 0;
    for (size_t i = s->count - count; i < s->count; i++) sum += values[i];
    return sum;
}

static void set_slopes(const scored *s, double of_all, double of_response) {
    for (size_t i = 0; i < s->count; i++)
        s->slopes[i] = (float)(of_all + (i + s->response < s->count ? 0 : of_response));
}

static void note_margin(double margin, double weight, tally *sum) {
    sum->accuracy += weight * (margin > 0);
    sum->margin += weight * margin;
}

static void add_dpo(double beta, const scored *sides, double weight, tally *sum) {
    double gains[2];
    for (size_t i = 0; i < 2; i++) {
        const scored *s = &sides[i];
        gains[i] = sum_of_last(s, s->logprobs, s->response) - sum_of_last(s, s->reference, s->response);
    }
    const double margin = beta * (gains[0] - gains[1]), pull = weight * beta * sigmoid(-margin);
    sum->loss += weight * softplus(-margin);
    note_margin(margin, weight, sum);
    set_slopes(&sides[0], 0, -pull);
    set_slopes(&sides[1], 0, pull);
}

static void add_orpo(double lambda, const scored *sides, double weight, tally *sum) {
    const double floor = 1e-7;
    double log_odds[2], slopes[2];
    for (size_t i = 0; i < 2; i++) {
        const scored *s = &sides[i];
        const double mean = sum_of_last(s, s->logprobs, s->response) / (double)s->response, rest = -expm1(mean);
        log_odds[i] = mean - log(fmax(rest, floor));
        slopes[i] = (rest > floor ? 1 / rest : 1) / (double)s->response;
    }
    const scored *chosen = sides;
    const double margin = log_odds[0] - log_odds[1], pull = weight * lambda * sigmoid(-margin);
    const double of_token = -weight / (double)chosen->count;
    sum->loss += of_token * sum_of_last(chosen, chosen->logprobs, chosen->count) + weight * lambda * softplus(-margin);
    note_margin(margin, weight, sum);
    set_slopes(chosen, of_token, -pull * slopes[0]);
    set_slopes(&sides[1], 0, pull * slopes[1]);
}

static void add_sft(const scored *s, double weight, tally *sum) {
    double total = 0;
    for (size_t i = 0; i < s->count; i++) {
        const bool counts = !s->learned || s->learned[i];
        total += counts ? s->logprobs[i] : 0;
        s->slopes[i] = counts ? (float)-weight : 0;
    }
    sum->loss -= weight * total;
}

void loss_add(const train_options *o, const scored *sides, double weight, tally *sum) {
    switch (o->method) {
    case METHOD_DPO: add_dpo(o->dpo_beta, sides, weight, sum); break;
    case METHOD_ORPO: add_orpo(o->orpo_lambda, sides, weight, sum); break;
    case METHOD_SFT: add_sft(sides, weight, sum); break;
    }
}
