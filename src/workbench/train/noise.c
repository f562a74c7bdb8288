/* What a diffusion model trains on: one block of a reply, partly replaced by noise, after all that comes before it. */
#include "workbench/train/objective.h"

#include "base/size.h"

enum { DRAW_NARROW = 1, DRAW_WIDTH, DRAW_FULL_NOISE, DRAW_NOISE, DRAW_CONDITIONED };

static uint32_t draw(random_key key, uint32_t what) { return threefry(key, what, 0).first; }
static size_t below(uint32_t word, size_t count) { return (size_t)((uint64_t)word * count >> 32); }

/* Generation narrows only a last block, when few tokens are still allowed. A sequence that was cut gets no padding,
 * which would teach that the reply ends there. */
static size_t choose_width(const model *m, const sequence *s, random_key key) {
    const size_t left = s->length - s->prompt, full = m->canvas_length;
    if (left >= full || s->cut) return size_min(left, full);
    const size_t least = size_max(left, m->defaults.min_canvas_length);
    return below(draw(key, DRAW_NARROW), 2) ? least + below(draw(key, DRAW_WIDTH), full - least + 1) : full;
}

noisy_block noise_choose(const model *m, const sequence *s, random_key key) {
    return (noisy_block){.start = s->prompt,
                         .width = choose_width(m, s, key),
                         .noise = below(draw(key, DRAW_FULL_NOISE), 10) ? 1 - random_uniform(draw(key, DRAW_NOISE)) : 1,
                         .conditioned = below(draw(key, DRAW_CONDITIONED), 2),
                         .key = key};
}

size_t noise_most_rows(const model *m, const sequence *s) { return s->cut ? s->length : s->prompt + m->canvas_length; }

void noise_fill(const model *m, const noisy_block *b, const int32_t *ids, size_t length, int32_t pad, int32_t *canvas,
                int32_t *targets) {
    for (size_t i = 0; i < b->width; i++) {
        const random_key words = threefry(b->key, (uint32_t)i, 1);
        targets[i] = b->start + i < length ? ids[b->start + i] : pad;
        canvas[i] = random_uniform(words.first) < b->noise ? (int32_t)below(words.second, m->vocabulary) : targets[i];
    }
}
