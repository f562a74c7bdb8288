#include "runtime/backend/cpu/logprobs.h"

/* Leaves the logits of the `count` best tokens in `top`, in order. Few tokens ever beat the last, so this is a scan. */
static void find_best(const float *logits, size_t vocabulary, gesso_logprob *top, size_t count) {
    for (size_t i = 0; i < count; i++) top[i] = (gesso_logprob){-1, -INFINITY};
    for (size_t v = 0; count && v < vocabulary; v++) {
        if (!(logits[v] > top[count - 1].logprob)) continue;
        size_t place = count - 1;
        for (; place && logits[v] > top[place - 1].logprob; place--) top[place] = top[place - 1];
        top[place] = (gesso_logprob){(int32_t)v, logits[v]};
    }
}

log_softmax answer_logprobs(const row_kernels *kernels, const logprob_query *query, size_t output, float *logits,
                            size_t vocabulary) {
    const float peak = kernels->largest(logits, vocabulary);
    const log_softmax scale = {peak, (float)log(kernels->exponentiate(logits, vocabulary, peak, false).mass)};
    for (size_t i = output * query->id_count; i < (output + 1) * query->id_count; i++)
        query->of_ids[i] = query->ids[i] < 0 ? -INFINITY : logprob_of(scale, logits[query->ids[i]]);
    if (!query->top_count) return scale;
    gesso_logprob *top = query->top + output * query->top_count;
    find_best(logits, vocabulary, top, query->top_count);
    for (size_t i = 0; i < query->top_count; i++) top[i].logprob = logprob_of(scale, top[i].logprob);
    return scale;
}
