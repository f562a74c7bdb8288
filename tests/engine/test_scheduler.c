/* Fairness and the prefix cache, with no model: pages are plain memory, and every pass's results are scripted. */
#include <stdlib.h>

#include "engine/scheduler.h"
#include "model/model.h"
#include "support/check.h"

enum { ROWS = 64, WINDOW = 128, PAGE_BYTES = 256, REQUESTS = 12, LONG = 4000, VOCABULARY = 1 << 20 };

static void *allocate(backend *be, size_t bytes) {
    (void)be;
    return calloc(1, bytes);
}

static void release(backend *be, void *memory) {
    (void)be;
    free(memory);
}

static gesso_status copy(backend *be, void *to, const void *from, size_t bytes, gesso_error *err) {
    (void)be, (void)to, (void)from, (void)bytes, (void)err;
    return GESSO_OK;
}

static bool on_tokens(void *context, const int32_t *ids, size_t *count, const gesso_block *block) {
    (void)context, (void)ids, (void)count, (void)block;
    return true;
}

typedef struct {
    backend be;
    cache pages;
    scheduler s;
    size_t canvas_length;
    party parties[REQUESTS];
    request requests[REQUESTS], *running[REQUESTS];
    int32_t tokens[LONG]; /* 0, 1, 2, ... */
} stage;

static stage *stage_new(size_t canvas_length, size_t prefix_budget) {
    static const backend_ops ops = {.allocate = allocate, .release = release, .copy = copy};
    stage *b = calloc(1, sizeof *b);
    CHECK(b, "out of memory");
    b->be.ops = &ops;
    b->pages = (cache){.be = &b->be, .page_bytes = {PAGE_BYTES, PAGE_BYTES}, .window = WINDOW, .budget = 1 << 24};
    b->s = (scheduler){.prefixes = {.pages = &b->pages, .budget = prefix_budget},
                       .room = {.rows = ROWS, .chunk_rows = ROWS},
                       .running = b->running};
    b->canvas_length = canvas_length;
    for (int32_t i = 0; i < LONG; i++) b->tokens[i] = i;
    return b;
}

static void stage_free(stage *b) {
    for (size_t i = 0; i < b->s.count; i++) {
        scheduler_release(&b->s, b->running[i]);
        decoder_free(b->running[i]->decoder);
    }
    CHECK(b->pages.pages_in_use == b->pages.retained_pages, "pages leaked");
    while (prefixes_evict(&b->s.prefixes)) {
    }
    cache_free(&b->pages);
    CHECK(!b->pages.pages_in_use && !b->pages.retained_bytes && !b->pages.held_bytes, "prefixes leaked");
    free(b);
}

static const request *admit(stage *b, size_t prompt_tokens) {
    const gesso_request_options options = {.prompt_ids = b->tokens,
                                           .prompt_id_count = prompt_tokens,
                                           .t_max = 1,
                                           .diffusion_threshold = 1,
                                           .max_denoising_steps = 4096,
                                           .min_canvas_length = 1,
                                           .max_canvas_length = b->canvas_length};
    request *r = b->running[b->s.count] = &b->requests[b->s.count];
    gesso_error err;
    CHECK_OK(decoder_new(&(decoder_model){VOCABULARY, 1 << 16, .canvas_length = b->canvas_length}, &options,
                         &(listener){.tokens = on_tokens}, &r->decoder, &err));
    r->party = &b->parties[b->s.count];
    r->last_pass = r->party->last_pass[REPLIES] = r->party->last_pass[PROMPTS] = b->s.passes;
    b->s.count++;
    return r;
}

static void run_pass(stage *b) {
    span spans[REQUESTS * DECODER_SPANS_MAX];
    batch work = {.spans = spans};
    scheduler_plan(&b->s, &work);
    size_t rows = 0;
    for (const span *s = spans; s < spans + work.count; s++) {
        rows += s->rows;
        for (size_t i = 0; i < s->outputs; i++) s->choices[i] = (row_choice){7, 7, 0.5f, 1};
    }
    CHECK(rows > 0 && rows <= ROWS, "a pass of %zu rows", rows);
    scheduler_absorb(&b->s, &(pass_report){1, 0}, NULL);
}

static void test_long_prompts_never_hold_up_a_reply(void **state) {
    (void)state;
    stage *b = stage_new(0, 0);
    const request *reply = admit(b, 3);
    run_pass(b);
    for (size_t i = 0; i < 8; i++) admit(b, LONG);
    for (size_t pass = 2; pass < 50; pass++) {
        run_pass(b);
        CHECK(reply->decoder->count == 3 + pass, "the reply missed pass %zu", pass);
    }
    stage_free(b);
}

static void test_a_short_prompt_need_not_wait_for_a_long_one(void **state) {
    (void)state;
    stage *b = stage_new(0, 0);
    admit(b, LONG);
    run_pass(b);
    const request *late = admit(b, 10);
    run_pass(b);
    run_pass(b);
    CHECK(late->decoder->count == 11, "the short prompt has no token after two passes");
    stage_free(b);
}

/* The image needs a whole pass, and the replies would always take some of it. */
static void test_an_image_is_neither_split_nor_starved(void **state) {
    (void)state;
    stage *b = stage_new(0, 0);
    b->s.vision = (tower_lease){.files = &(tensor_set){0}, .bytes = 1}; /* as if the tower were loaded */
    for (size_t i = 0; i < 3; i++) admit(b, 2);
    run_pass(b);
    decoder *d = admit(b, 2 * (size_t)ROWS)->decoder;
    placed_image shown = {&(image){.tokens = ROWS}, 10};
    d->images = &shown;
    d->image_count = 1;
    static const size_t cached[] = {10, 10, 10 + ROWS};
    for (size_t pass = 0; pass < COUNT(cached); pass++) {
        run_pass(b);
        CHECK(d->cached == cached[pass], "%zu tokens are cached after pass %zu", d->cached, pass);
    }
    d->images = NULL;
    d->image_count = 0;
    stage_free(b);
}

/* Eight canvases of 16 rows would fill every pass twice over. */
static void test_canvases_and_a_prompt_share_the_passes(void **state) {
    (void)state;
    enum { CANVASES = 8, PASSES = 12 };
    stage *b = stage_new(16, 0);
    for (size_t i = 0; i < CANVASES; i++) admit(b, 2);
    run_pass(b);
    const request *prompt = admit(b, LONG);
    for (size_t pass = 0; pass < PASSES; pass++) {
        run_pass(b);
        /* At least two fit each pass, so a turn comes within four. */
        for (size_t i = 0; i < CANVASES; i++)
            CHECK(b->s.passes - b->running[i]->last_pass < 4, "canvas %zu waited too long", i);
    }
    CHECK(prompt->decoder->cached == PASSES / 2 * ROWS / 2, "the prompt got %zu rows", prompt->decoder->cached);
    stage_free(b);
}

static prefix_match try_resume(stage *b, size_t shared_tokens) {
    cache_sequence resumed = {0};
    const prefix_match match =
        prefixes_resume(&b->s.prefixes, (prefix_text){b->tokens, &(sequence_key){0}, shared_tokens}, &resumed);
    span next = {.position = match.resumed};
    cache_attach(&resumed, &next);
    for (size_t key = 0; key < match.resumed; key++) {
        const bool visible = key >= span_first_key(&next, 0, WINDOW);
        CHECK(next.pages[CACHE_FULL][key / PAGE_TOKENS] && (!visible || next.pages[CACHE_SLIDING][key / PAGE_TOKENS]),
              "resuming at %zu lacks key %zu", match.resumed, key);
    }
    cache_release(&b->pages, &resumed);
    return match;
}

static void test_a_prompt_resumes_only_where_its_window_was_kept(void **state) {
    (void)state;
    stage *b = stage_new(0, SIZE_MAX);
    const request *r = admit(b, 1000);
    while (decoder_in_prompt(r->decoder)) run_pass(b);
    /* The last pass began at 960, which sees keys from 833 on. They lie in the pages from 832 on, and the first
     * position that sees no key before that is 959. */
    for (size_t shared = 0; shared <= 1000; shared++) {
        const prefix_match match = try_resume(b, shared);
        CHECK(match.shared == shared && match.resumed == (shared >= 959 ? shared : 0), "%zu shared: resumed at %zu",
              shared, match.resumed);
    }
    CHECK(b->pages.retained_pages == 16 + 3, "%zu pages are kept", b->pages.retained_pages);
    stage_free(b);
}

static void test_a_prefix_beyond_the_budget_pushes_nothing_out(void **state) {
    (void)state;
    stage *b = stage_new(0, (size_t)4 * PAGE_BYTES);
    admit(b, 50);
    const request *large = admit(b, 1000);
    while (decoder_in_prompt(large->decoder)) run_pass(b);
    CHECK(b->s.prefixes.count == 1 && try_resume(b, 1000).resumed == 50, "the small prefix was lost");
    stage_free(b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_long_prompts_never_hold_up_a_reply),
        cmocka_unit_test(test_a_short_prompt_need_not_wait_for_a_long_one),
        cmocka_unit_test(test_an_image_is_neither_split_nor_starved),
        cmocka_unit_test(test_canvases_and_a_prompt_share_the_passes),
        cmocka_unit_test(test_a_prompt_resumes_only_where_its_window_was_kept),
        cmocka_unit_test(test_a_prefix_beyond_the_budget_pushes_nothing_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
