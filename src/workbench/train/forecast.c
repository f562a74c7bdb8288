#include "workbench/train/forecast.h"

#include <math.h>
#include <stdio.h>

enum { ENOUGH_STEPS = 8, ENOUGH_MS = 3000 };

bool forecast_add_step(forecast *f, size_t tokens, double ms) {
    if (f->made) return false;
    if (++f->steps_timed == 2) f->tokens_timed = f->ms = 0; /* the first step also faults the memory in */
    f->tokens_timed += (double)tokens;
    f->ms += ms;
    return f->made = f->steps_timed == ENOUGH_STEPS || f->steps_timed == f->steps || f->ms >= ENOUGH_MS;
}

duration_text forecast_duration(const forecast *f) {
    const double forward_share = 0.4; /* of a step, which also goes backward and recomputes a part */
    const double seconds = (f->training_tokens + forward_share * f->validation_tokens) * f->ms / f->tokens_timed / 1000;
    duration_text out;
    if (seconds < 90)
        snprintf(out.text, sizeof out.text, "%.0f s", ceil(seconds));
    else if (seconds < 90 * 60)
        snprintf(out.text, sizeof out.text, "%.0f min", seconds / 60);
    else
        snprintf(out.text, sizeof out.text, "%.1f h", seconds / 3600);
    return out;
}
