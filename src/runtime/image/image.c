#include "runtime/image/image.h"

#include <math.h>
#include <nettle/sha2.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/account.h"
#include "base/size.h"

_Static_assert(DIGEST_BYTES == SHA256_DIGEST_SIZE, "a digest is SHA-256");

typedef struct {
    image image;
    atomic_size_t references;
    holding memory;
} counted_image;

/* As transformers' smart_resize, which refuses an image that is over 200 times as long as it is thick. */
static void fit_within(const bitmap *b, image_budget budget, size_t *across, size_t *down) {
    const double side = (double)(budget.patch * budget.pool), width = (double)b->width, height = (double)b->height;
    double columns = rint(width / side), lines = rint(height / side);
    if (columns * lines > (double)budget.most_tokens) {
        const double beta = sqrt(height * width / ((double)budget.most_tokens * side * side));
        columns = floor(width / beta / side), lines = floor(height / beta / side);
    } else if (columns * lines < (double)budget.least_tokens) {
        const double beta = sqrt((double)budget.least_tokens * side * side / (height * width));
        columns = ceil(width * beta / side), lines = ceil(height * beta / side);
    }
    /* A thin strip, or rounding up, may still be over the budget. */
    *down = size_min(size_max((size_t)lines, 1), budget.most_tokens);
    *across = size_min(size_max((size_t)columns, 1), budget.most_tokens / *down);
}

/* The arithmetic is in the order of transformers' processor, so that a side on the edge of a token rounds alike. */
static gesso_status fit(image *to, image_budget budget, gesso_error *err) {
    const size_t side = budget.patch * budget.pool, width = to->pixels.width, height = to->pixels.height;
    const double factor = sqrt((double)(budget.most_tokens * side * side) / (double)(width * height));
    size_t across = (size_t)(factor * (double)width / (double)side);
    size_t down = (size_t)(factor * (double)height / (double)side);
    if (budget.least_tokens) {
        fit_within(&to->pixels, budget, &across, &down);
    } else if (!across || !down) { /* a thin strip is stretched to one token's thickness */
        across = size_max(size_min(width / height, budget.most_tokens), 1);
        down = size_max(size_min(height / width, budget.most_tokens), 1);
    }
    to->tokens = across * down;
    to->across = across;
    return bitmap_resize(&to->pixels, across * side, down * side, err);
}

/* Of the file, which is usually far smaller than its pixels. */
static void take_digest(image *of, const void *file, size_t length) {
    const bitmap *b = &of->pixels;
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, sizeof b->width, (const uint8_t *)&b->width);
    sha256_update(&context, sizeof b->height, (const uint8_t *)&b->height);
    sha256_update(&context, length, file);
    sha256_digest(&context, sizeof of->digest, of->digest);
}

gesso_status image_new(const void *bytes, size_t length, image_budget budget, const image **out, gesso_error *err) {
    *out = NULL;
    counted_image *made = calloc(1, sizeof *made);
    if (!made) return error_no_memory(err);
    atomic_init(&made->references, 1);
    const size_t balance = account_balance();
    gesso_status status = account_goes_on() ? GESSO_OK : error_no_memory(err);
    if (status == GESSO_OK) status = bitmap_decode(bytes, length, &made->image.pixels, err);
    if (status == GESSO_OK) status = fit(&made->image, budget, err);
    account_rewind(balance);
    made->memory = holding_open();
    const bitmap *kept = &made->image.pixels;
    if (status == GESSO_OK && !holding_grow(&made->memory, kept->width * kept->height * CHANNELS))
        status = error_no_memory(err);
    if (status != GESSO_OK) {
        image_release(&made->image);
        return status;
    }
    take_digest(&made->image, bytes, length);
    *out = &made->image;
    return GESSO_OK;
}

const image *image_retain(const image *shared) {
    atomic_fetch_add(&((counted_image *)shared)->references, 1);
    return shared;
}

void image_release(const image *shared) {
    counted_image *counted = (counted_image *)shared;
    if (!counted || atomic_fetch_sub(&counted->references, 1) > 1) return;
    free(counted->image.pixels.rgb);
    holding_close(&counted->memory);
    free(counted);
}
