/* From a decision's probabilities to its reply. */
#include <math.h>

#include "api/decide/decision.h"
#include "base/python_json.h"

size_t question_best(const question *q) {
    size_t best = 0;
    for (size_t i = 1; i < q->label_count; i++)
        if (q->probabilities[i] > q->probabilities[best]) best = i;
    return best;
}

static double confidence_of(const question *q) {
    double entropy = 0;
    for (size_t i = 0; i < q->label_count; i++)
        if (q->probabilities[i] > 0) entropy -= q->probabilities[i] * log(q->probabilities[i]);
    return q->label_count == 1 ? 1 : fmin(fmax(1 - entropy / log((double)q->label_count), 0), 1);
}

static json_t *choice_answer(const question *q) {
    json_t *probabilities = json_object();
    const char *name = NULL, *chosen = NULL;
    const json_t *description = NULL;
    size_t index = 0;
    bool whole = true;
    json_object_foreach (q->criteria, name, description) {
        if (index == question_best(q)) chosen = name;
        whole &= json_object_set_new(probabilities, name, json_real(q->probabilities[index++])) == 0;
    }
    return json_pack("{ss ss so sf}", "type", "choice", "choice", whole ? chosen : NULL, "probabilities", probabilities,
                     "confidence", confidence_of(q));
}

static json_t *score_answer(const question *q) {
    json_t *legend = json_object(), *probabilities = json_object();
    double score = 0;
    bool whole = true;
    for (size_t i = 0; i < q->label_count; i++) {
        const char level[] = {(char)('0' + i), '\0'};
        whole &= json_object_set(legend, level, json_array_get(q->criteria, i)) == 0 &&
                 json_object_set_new(probabilities, level, json_real(q->probabilities[i])) == 0;
        score += (double)i * q->probabilities[i];
    }
    return json_pack("{ss sf so so sf}", "type", whole ? "score" : NULL, "score", score, "legend", legend,
                     "probabilities", probabilities, "confidence", confidence_of(q));
}

static json_t *answer_of(const question *q) {
    if (q->type == QUESTION_NOUL) return json_pack("{ss sf}", "type", "noul", "noul", q->probabilities[0]);
    return q->type == QUESTION_CHOICE ? choice_answer(q) : score_answer(q);
}

void decision_append_reply(const decision *d, const char *name, buffer *out) {
    json_t *reply = json_pack("{so s{} s{sI sI}}", "model", text_json(name), "answers", "usage", "input_tokens",
                              (json_int_t)d->input_tokens, "output_tokens", (json_int_t)d->output_tokens);
    for (const question *q = d->questions; q < d->questions + d->question_count; q++)
        out->failed |= json_object_set_new(json_member(reply, "answers"), q->id, answer_of(q)) != 0;
    python_json_append(out, reply, (python_style){0});
    json_decref(reply);
}
