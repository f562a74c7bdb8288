/* Bicubic resizing, one side at a time, with bytes between the two passes and weights in fixed point. Those are
 * Pillow's roundings, and so the pixels that the models were tested with. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/size.h"
#include "runtime/image/formats.h"

enum {
    FRACTION_BITS = 22, /* a byte, and the overshoot of the filter, fill the rest of 32 */
    STRIP_ROWS = 16,
    RUN = STRIP_ROWS * CHANNELS, /* bytes that are blended together */
};

/* Which inputs make each output along one axis. */
typedef struct {
    size_t most_taps;
    struct taps {
        size_t first, count;
    } * taps;         /* [outputs] */
    int32_t *weights; /* [outputs, most_taps] */
} filter;

/* Keys' cubic, with a = -1/2. */
static double cubic(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static bool filter_new(size_t inputs, size_t outputs, filter *f) {
    const double scale = (double)inputs / (double)outputs, stretch = fmax(scale, 1), reach = 2 * stretch;
    f->most_taps = 2 * (size_t)ceil(reach) + 1;
    f->taps = calloc(outputs, sizeof *f->taps);
    f->weights = calloc(outputs * f->most_taps, sizeof *f->weights);
    if (!f->taps || !f->weights) return false;
    for (size_t o = 0; o < outputs; o++) {
        const double centre = ((double)o + 0.5) * scale;
        const size_t first = (size_t)fmax(centre - reach + 0.5, 0),
                     end = size_min((size_t)(centre + reach + 0.5), inputs);
        f->taps[o] = (struct taps){first, end - first};
        double sum = 0;
        for (size_t i = first; i < end; i++) sum += cubic(((double)i - centre + 0.5) / stretch);
        for (size_t i = first; i < end; i++)
            f->weights[o * f->most_taps + i - first] =
                (int32_t)lround(cubic(((double)i - centre + 0.5) / stretch) / sum * (1 << FRACTION_BITS));
    }
    return true;
}

typedef struct {
    int32_t low[RUN];
    int16_t high[RUN];
} run_sums;

/* A weight is taken as two 16-bit halves, since every instruction set has a SIMD multiply of those. */
static inline void add_tap(run_sums *restrict sums, bool is_first, const uint8_t *restrict in, int32_t weight) {
    const int16_t low = (int16_t)weight, high = (int16_t)((weight - low) / 65536);
    for (size_t i = 0; i < RUN; i++) {
        sums->low[i] = (is_first ? 1 << (FRACTION_BITS - 1) : sums->low[i]) + (int16_t)in[i] * low;
        sums->high[i] = (int16_t)((is_first ? 0 : sums->high[i]) + in[i] * high);
    }
}

/* One output of RUN lanes, whose inputs are `stride` bytes apart. Clearing the sums would take as long as a few taps.
 */
static void blend(const filter *f, size_t output, const uint8_t *in, size_t stride, uint8_t *restrict out) {
    const int32_t *weights = f->weights + output * f->most_taps;
    run_sums sums;
    in += f->taps[output].first * stride;
    add_tap(&sums, true, in, weights[0]);
    for (size_t t = 1; t < f->taps[output].count; t++) add_tap(&sums, false, in + t * stride, weights[t]);
    for (size_t i = 0; i < RUN; i++) {
        const int16_t level = (int16_t)((int16_t)(sums.high[i] + (int16_t)(sums.low[i] >> 16)) >> (FRACTION_BITS - 16));
        out[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
    }
}

/* A strip of rows is turned on its side, so that this pass too blends whole runs. */
static bool resize_across(bitmap *from, const filter *f, bitmap *to) {
    const size_t width = from->width, stride = to->width * CHANNELS;
    uint8_t *strip = calloc(width, RUN), column[RUN];
    if (!strip) return false;
    for (size_t top = 0; top < from->height; top += STRIP_ROWS) {
        const size_t rows = size_min(STRIP_ROWS, from->height - top);
        for (size_t y = 0; y < rows; y++) {
            const uint8_t *row = from->rgb + (top + y) * width * CHANNELS;
            for (size_t x = 0; x < width; x++) memcpy(strip + x * RUN + y * CHANNELS, row + x * CHANNELS, CHANNELS);
        }
        for (size_t x = 0; x < to->width; x++) {
            blend(f, x, strip, RUN, column);
            uint8_t *corner = to->rgb + top * stride + x * CHANNELS;
            for (size_t y = 0; y < rows; y++) memcpy(corner + y * stride, column + y * CHANNELS, CHANNELS);
        }
    }
    free(strip);
    return true;
}

/* A row's last run spills into the next row, which is written later, or into the slack after the last. */
static bool resize_down(bitmap *from, const filter *f, bitmap *to) {
    const size_t stride = from->width * CHANNELS;
    uint8_t *padded = realloc(from->rgb, from->height * stride + RUN);
    if (!padded) return false;
    from->rgb = padded;
    memset(padded + from->height * stride, 0, RUN);
    for (size_t y = 0; y < to->height; y++)
        for (size_t at = 0; at < stride; at += RUN) blend(f, y, padded + at, stride, to->rgb + y * stride + at);
    return true;
}

/* At most one side changes. */
static gesso_status resize_side(bitmap *b, size_t width, size_t height, gesso_error *err) {
    const bool across = width != b->width;
    if (!across && height == b->height) return GESSO_OK;
    if (!account_charge(width * height * CHANNELS)) return error_no_memory(err);
    bitmap result = {width, height, malloc(width * height * CHANNELS + RUN)};
    filter f = {0};
    const bool done = result.rgb && filter_new(across ? b->width : b->height, across ? width : height, &f) &&
                      (across ? resize_across : resize_down)(b, &f, &result);
    free(f.taps);
    free(f.weights);
    free(done ? b->rgb : result.rgb);
    if (done) *b = result;
    return done ? GESSO_OK : error_no_memory(err);
}

gesso_status bitmap_resize(bitmap *b, size_t width, size_t height, gesso_error *err) {
    /* The order of the passes changes the rounding. Pillow resizes vertically first if that removes twice as many
     * lines. */
    const bool down_first = b->height > height && b->height + 2 * width > height + 2 * b->width;
    TRY(resize_side(b, down_first ? b->width : width, down_first ? height : b->height, err));
    return resize_side(b, width, height, err);
}
