/* AdamW, with clipping and the learning rate's schedule. An adapter is small, so this runs on the host. */
#include "workbench/train/lora.h"

#include "base/size.h"

#define BETA_1 0.9
#define BETA_2 0.999
#define EPSILON 1e-8f

float learning_rate_at(const train_options *o, size_t step) {
    if (o->method == METHOD_SFT) return o->learning_rate;
    const bool dpo = o->method == METHOD_DPO;
    const size_t warmup = dpo ? o->dpo_warmup_iters : o->orpo_warmup_iters, ramp = size_max(warmup, 1);
    if (step < ramp) return o->learning_rate * (float)(step + 1) / (float)ramp;
    if ((dpo ? o->dpo_lr_schedule : o->orpo_lr_schedule) == SCHEDULE_CONSTANT) return o->learning_rate;
    const double done = fmin(1, (double)(step - ramp) / (double)(size_max(o->iters, warmup + 1) - warmup));
    return (float)(o->learning_rate * (0.1 + 0.45 * (1 + cos(M_PI * done))));
}

double gradient_norm(const lora *l) {
    double squares = 0;
    for (size_t i = 0; i < l->floats; i++) squares += (double)l->gradients[i] * l->gradients[i];
    return sqrt(squares);
}

typedef struct {
    float clip, decay;
    float mean_gain, root_gain; /* correct the moments' bias */
} update;

static void update_run(const lora *l, float *moments, size_t first, size_t end, float rate, update u) {
    float *restrict values = l->values, *restrict means = moments, *restrict squares = moments + l->floats;
    const float *gradients = l->gradients;
    for (size_t i = first; i < end; i++) {
        const float g = gradients[i] * u.clip;
        means[i] = (float)BETA_1 * means[i] + (float)(1 - BETA_1) * g;
        squares[i] = (float)BETA_2 * squares[i] + (float)(1 - BETA_2) * g * g;
        values[i] = values[i] * (1 - rate * u.decay) -
                    rate * u.mean_gain * means[i] / (sqrtf(squares[i]) * u.root_gain + EPSILON);
    }
}

void adamw_step(lora *l, float *moments, const train_options *o, size_t step, double norm) {
    const float rate = learning_rate_at(o, step);
    const update u = {.clip = o->grad_clip_norm && norm > o->grad_clip_norm ? (float)(o->grad_clip_norm / norm) : 1,
                      .decay = o->weight_decay,
                      .mean_gain = (float)(1 / (1 - pow(BETA_1, (double)step + 1))),
                      .root_gain = (float)(1 / sqrt(1 - pow(BETA_2, (double)step + 1)))};
    for (const lora_pair *p = l->pairs; p < l->pairs + l->count; p++) {
        update_run(l, moments, p->a, p->b, rate, u);
        update_run(l, moments, p->b, p->end, rate * o->lora_plus_ratio, u);
    }
}
