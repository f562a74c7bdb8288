#include "runtime/sample/tone.h"

#include <stdlib.h>

#include "base/error.h"

/* ---- HLG ---- */

static gesso_status check_shaper_points(const gesso_request_options *o, gesso_error *err) {
    if (!(o->hlg_x_floor < o->hlg_x_m && o->hlg_x_m < 1))
        return error_set(err, GESSO_INVALID, "hlg.x_m must lie between hlg.x_floor, %g, and 1, not at %g",
                         o->hlg_x_floor, o->hlg_x_m);
    if (!(o->hlg_y_floor < o->hlg_y_m))
        return error_set(err, GESSO_INVALID, "hlg.y_m must be above hlg.y_floor, %g, not %g", o->hlg_y_floor,
                         o->hlg_y_m);
    return GESSO_OK;
}

/* Joins the three pieces so that their values and slopes meet, and scales the whole. */
static gesso_status fit_shaper(const gesso_request_options *o, tone_curve *c, gesso_error *err) {
    const double x_floor = o->hlg_x_floor, y_floor = o->hlg_y_floor, p = o->hlg_p, reach = o->hlg_x_m - x_floor;
    const double k = (o->hlg_y_m - o->hlg_s_m * reach - y_floor) / pow(reach, p);
    const double floor_slope = o->hlg_s_m + k * p * pow(reach, p - 1);
    c->shaper.window = o->hlg_window;
    c->shaper.x_m = o->hlg_x_m;
    c->shaper.y_m = o->hlg_y_m;
    c->shaper.x_floor = o->hlg_x_floor;
    c->shaper.p = o->hlg_p;
    c->shaper.s_m = o->hlg_s_m;
    c->shaper.shoulder = o->hlg_shoulder_a;
    c->shaper.k = (float)k;
    c->shaper.e = (float)((floor_slope * x_floor - 2 * y_floor) / pow(x_floor, 3));
    c->shaper.f = (float)((3 * y_floor - floor_slope * x_floor) / pow(x_floor, 2));
    c->shaper.y_top = tone_shaper_y(c, 1);
    if (!o->hlg_max_brightness) c->brightness = o->hlg_target_gap / fmaxf(1e-6f, 1 - tone_shaper(c, -o->hlg_ref_gap));
    if (isfinite(c->shaper.k + c->shaper.e + c->shaper.f + c->shaper.y_top + c->brightness)) return GESSO_OK;
    return error_set(err, GESSO_INVALID,
                     "hlg describes a shaper too steep to compute; move p or x_floor towards its default");
}

gesso_status tone_from_hlg(const gesso_request_options *o, tone_curve *out, gesso_error *err) {
    static const tone_kind kinds[] = {[GESSO_HLG_PIECEWISE] = TONE_PIECEWISE,
                                      [GESSO_HLG_OETF] = TONE_OETF,
                                      [GESSO_HLG_EOTF] = TONE_EOTF,
                                      [GESSO_HLG_PIPELINE] = TONE_PIPELINE,
                                      [GESSO_HLG_SHAPER] = TONE_SHAPER};
    TRY(check_shaper_points(o, err));
    const tone_kind kind = kinds[o->hlg_mode];
    const double lw = o->hlg_lw ? o->hlg_lw : kind == TONE_SHAPER ? 1200 : 1000;
    *out = (tone_curve){.kind = kind,
                        .gamma = (float)(1.2 + 0.42 * log10(lw / 1000)),
                        .brightness = o->hlg_max_brightness ? o->hlg_max_brightness : 5,
                        .piecewise = {.pivot = o->hlg_pivot,
                                      .gain = o->hlg_gain || !o->temperature ? o->hlg_gain : 1 / o->temperature,
                                      .width = o->hlg_width,
                                      .shoulder = o->hlg_shoulder,
                                      .toe = o->hlg_toe,
                                      .offset = o->hlg_pivot_offset}};
    if (out->gamma <= 0)
        return error_set(err, GESSO_INVALID, "hlg.lw must be above 1.39, for a gamma above 0, not %g", lw);
    return kind == TONE_SHAPER ? fit_shaper(o, out, err) : GESSO_OK;
}

/* ---- The drawn curve ---- */

static float log_share(float percent) { return (float)log(fmax(percent, 1e-9) / 100); }

static int by_x(const void *left, const void *right) {
    const tone_knot *a = left, *b = right;
    return (a->x > b->x) - (a->x < b->x);
}

static double run(const tone_knot *from) { return (double)from[1].x - from->x; }
static double secant(const tone_knot *from) { return ((double)from[1].y - from->y) / run(from); }

/* Fritsch and Butland's weighted harmonic mean, which keeps the cubic from overshooting. */
static double inner_slope(const tone_knot *knot) {
    const double before = secant(knot - 1), after = secant(knot);
    const double w1 = 2 * run(knot) + run(knot - 1), w2 = run(knot) + 2 * run(knot - 1);
    return before * after > 0 ? (w1 + w2) / (w1 / before + w2 / after) : 0;
}

gesso_status tone_from_points(const gesso_curve_point *points, size_t count, tone_curve *out, gesso_error *err) {
    if (!points || count < 2 || count > GESSO_CURVE_POINTS_MAX)
        return error_set(err, GESSO_INVALID, "curve needs from 2 to %d points, not %zu", GESSO_CURVE_POINTS_MAX,
                         points ? count : 0);
    *out = (tone_curve){.kind = TONE_DRAWN, .knot_count = (int)count};
    tone_knot *knots = out->knots, *last = knots + count - 1;
    for (size_t i = 0; i < count; i++) {
        const float x = points[i].x_pct, y = points[i].y_pct;
        if (!(x >= 0 && x <= 100 && y >= 0 && y <= 100))
            return error_set(err, GESSO_INVALID, "curve has the point (%g, %g); both must be from 0 to 100", x, y);
        knots[i] = (tone_knot){.x = log_share(x), .y = log_share(y)};
    }
    qsort(knots, count, sizeof *knots, by_x);
    for (const tone_knot *knot = knots; knot < last; knot++) {
        if (run(knot) == 0)
            return error_set(err, GESSO_INVALID, "curve has two points at an x_pct of %.4g", 100 * expf(knot->x));
        if (secant(knot) < 0)
            return error_set(err, GESSO_INVALID, "curve must not fall, as it does after an x_pct of %.4g",
                             100 * expf(knot->x));
    }
    knots->slope = (float)secant(knots);
    last->slope = (float)secant(last - 1);
    for (tone_knot *knot = knots + 1; knot < last; knot++) knot->slope = (float)inner_slope(knot);
    return GESSO_OK;
}
