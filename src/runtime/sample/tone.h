/* Tone curves: functions from a token's logprob to its score in the draw. The five HLG modes borrow the transfer
 * functions of hybrid log-gamma video; the drawn curve is a monotone cubic through the user's points. All constants are
 * worked out once, on the host. tone_score is shared by host code and CUDA kernels. */
#pragma once

#include "gesso/gesso.h"
#include "runtime/sample/threefry.h"

typedef enum { TONE_PIECEWISE, TONE_OETF, TONE_EOTF, TONE_PIPELINE, TONE_SHAPER, TONE_DRAWN } tone_kind;

typedef struct {
    float x, y, slope;
} tone_knot;

typedef struct {
    tone_kind kind;
    float gamma, brightness;
    struct {
        gesso_hlg_pivot pivot;
        float gain, width, shoulder, toe, offset;
    } piecewise;
    struct {
        float window, x_m, y_m, x_floor, p, s_m, shoulder;
        float k, e, f, y_top; /* the toe's and the floor's coefficients, and y(1) */
    } shaper;
    int knot_count;
    tone_knot knots[GESSO_CURVE_POINTS_MAX];
} tone_curve;

/* The options have passed settings_check. Both check the rules that span several values. */
gesso_status tone_from_hlg(const gesso_request_options *options, tone_curve *out, gesso_error *err);
gesso_status tone_from_points(const gesso_curve_point *points, size_t count, tone_curve *out, gesso_error *err);

/* What a curve needs to know of a row. */
typedef struct {
    float best;  /* the largest logprob */
    float pivot; /* the logprob that a piecewise curve's pivot names */
} tone_levels;

/* The median pivot takes a search of the row, so a backend finds it only if this says so. */
SHARED_INLINE bool tone_needs_median(const tone_curve *c) {
    return c->kind == TONE_PIECEWISE && c->piecewise.pivot == GESSO_PIVOT_MEDIAN;
}

SHARED_INLINE tone_levels tone_levels_of(const tone_curve *c, float best, float entropy, float median) {
    const gesso_hlg_pivot pivot = c->piecewise.pivot;
    const tone_levels levels = {best, pivot == GESSO_PIVOT_TOP      ? best
                                      : pivot == GESSO_PIVOT_MEDIAN ? median
                                                                    : -entropy};
    return levels;
}

#define HLG_A 0.17883277f
#define HLG_B 0.28466892f
#define HLG_C 0.55991073f
#define LN_3 1.09861229f

/* ln V(e^d). The square root's part is taken in logarithms, since e^d underflows in the tail. */
SHARED_INLINE float tone_log_signal(float d) {
    const float light = expf(d);
    return light < 1.0f / 12 ? (d + LN_3) / 2 : logf(HLG_A * logf(12 * light - HLG_B) + HLG_C);
}

SHARED_INLINE float tone_log_light(float d) {
    const float signal = expf(d);
    return signal < 0.5f ? 2 * d - LN_3 : logf((expf((signal - HLG_C) / HLG_A) + HLG_B) / 12);
}

SHARED_INLINE float tone_piecewise(const tone_curve *c, float logprob, float pivot) {
    const float width = c->piecewise.width, shoulder = c->piecewise.shoulder, toe = c->piecewise.toe;
    const float z = logprob - (pivot - c->piecewise.offset);
    if (shoulder <= 0 && toe <= 0) return logprob;
    if (z >= width && shoulder > 0) return width + shoulder * log1pf((z - width) / shoulder);
    if (z < -width && toe > 0) return -width - toe * log1pf((-z - width) / toe);
    return z;
}

SHARED_INLINE float tone_shaper_y(const tone_curve *c, float x) {
    const float below = c->shaper.x_m - x;
    if (below <= 0) return c->shaper.y_m + c->shaper.shoulder * log1pf(-below * c->shaper.s_m / c->shaper.shoulder);
    if (x >= c->shaper.x_floor) return c->shaper.y_m - c->shaper.s_m * below - c->shaper.k * powf(below, c->shaper.p);
    return (c->shaper.e * x + c->shaper.f) * x * x;
}

SHARED_INLINE float tone_shaper(const tone_curve *c, float d) {
    const float x = fmaxf(d / c->shaper.window + 1, 0);
    return powf(fmaxf(tone_shaper_y(c, x) / c->shaper.y_top, 1e-9f), c->gamma);
}

SHARED_INLINE float tone_drawn(const tone_curve *c, float logprob) {
    const tone_knot *from = c->knots, *last = c->knots + c->knot_count - 1;
    if (logprob < from->x) return from->y + fmaxf(from->slope, 1) * (logprob - from->x);
    if (logprob >= last->x) return last->y + last->slope * (logprob - last->x);
    while (logprob >= from[1].x) from++;
    const float h = from[1].x - from->x, t = (logprob - from->x) / h, rest = 1 - t;
    return from->y + t * t * (3 - 2 * t) * (from[1].y - from->y) +
           h * t * rest * (rest * from->slope - t * from[1].slope);
}

/* The score of a token whose logit is `d` from the best's. Some curves have a floor, so never pass a masked token. */
SHARED_INLINE float tone_score(const tone_curve *c, float d, tone_levels levels) {
    switch (c->kind) {
    case TONE_PIECEWISE: return c->piecewise.gain * tone_piecewise(c, levels.best + d, levels.pivot);
    case TONE_OETF: return tone_log_signal(d);
    case TONE_EOTF: return c->gamma * tone_log_light(d);
    case TONE_PIPELINE: return c->brightness * expf(c->gamma * fmaxf(tone_log_signal(d), logf(1e-9f)));
    case TONE_SHAPER: return c->brightness * tone_shaper(c, d);
    default: return tone_drawn(c, levels.best + d);
    }
}
