/* One row of the LM head's logits, with its soft cap and its sampling settings. */
#pragma once

#include "runtime/backend/cuda/common.cuh"

/* tanh u = 1 - 2 / (exp(2u) + 1). The hardware's own tanh would be off by 0.015 in a logit capped at 30. */
__device__ inline float capped(float logit, float cap) {
    return cap == 0 ? logit : fmaf(-2 * cap, fast_reciprocal(fast_exp2(logit * (2 * LOG2_E / cap)) + 1), cap);
}

struct logit_row {
    const float *raw;
    sampling choose;
    float cap, inverse_divisor;
    bool bounded;
    uint32_t first_word, words; /* the row's part of its span's random draw */

    __device__ logit_row(const head_job &job, int row)
        : raw(job.logits + size_t(row) * job.pitch), cap(job.edited ? 0 : job.cap) {
        const int output = job.first_output + row;
        const device_span &s = job.work.spans[job.work.row_spans[job.work.output_rows[output]]];
        choose = s.row_choose ? s.row_choose[output - s.first_output] : s.choose;
        inverse_divisor = 1 / choose.divisor;
        bounded = logits_are_bounded(job.cap, &choose);
        first_word = s.row_choose ? 0 : uint32_t(output - s.first_output) * job.vocabulary;
        words = uint32_t(s.row_choose ? 1 : s.outputs) * job.vocabulary;
    }

    /* Gives the same bits whether the cap is applied here, or was applied earlier because another row has edits. */
    __device__ float z(float logit) const { return __fmul_rn(capped(logit, cap), inverse_divisor); }

    __device__ bool is_filtered() const { return choose.temperature > 0 && (choose.top_p > 0 || choose.top_k > 0); }

    /* Gumbel noise spans less than 20, so a token far below `top` cannot win. At a temperature of 0, none is drawn. */
    __device__ bool may_win(float z, float top) const { return top - z < 20 * choose.temperature; }

    /* The token's Gumbel-max score. */
    __device__ ranked draw(float z, float top, int token) const {
        if (!may_win(z, top)) return ranked::none();
        return {z / choose.temperature + random_gumbel(random_word_at(choose.key, first_word + token, words)), token};
    }
};
