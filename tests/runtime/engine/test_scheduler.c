/* Fairness and the prefix cache, with no model: pages are plain memory, and every pass's results are scripted. */
#include <stdlib.h>

#include "runtime/engine/admission.h"
#include "runtime/model/model.h"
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
    kv_cache pages;
    scheduler s;
    size_t canvas_length, steps, made;
    gesso_client clients[REQUESTS];
    request requests[REQUESTS], *running[REQUESTS];
    int32_t tokens[LONG]; /* 0, 1, 2, ... */
} stage;

static stage *stage_new(size_t canvas_length, size_t prefix_budget) {
    static const backend_ops ops = {.allocate = allocate, .release = release, .copy = copy};
    stage *b = calloc(1, sizeof *b);
    CHECK(b, "out of memory");
    b->be.ops = &ops;
    b->pages = (kv_cache){.be = &b->be, .page_bytes = {PAGE_BYTES, PAGE_BYTES}, .window = WINDOW, .budget = 1 << 24};
    b->s = (scheduler){.prefixes = {.pages = &b->pages, .budget = prefix_budget},
                       .room = {.rows = ROWS, .chunk_rows = ROWS},
                       .running = b->running};
    b->canvas_length = canvas_length;
    b->steps = 4096;
    for (int32_t i = 0; i < LONG; i++) b->tokens[i] = i;
    return b;
}

static void stage_free(stage *b) {
    for (size_t i = 0; i < b->s.count; i++) {
        scheduler_release(&b->s, b->running[i]);
        decoder_free(b->running[i]->decoder);
    }
    CHECK(b->pages.pages_in_use == b->pages.retained_pages, "pages leaked");
    while (prefix_cache_evict(&b->s.prefixes)) {
    }
    kv_cache_free_idle(&b->pages);
    CHECK(!b->pages.pages_in_use && !b->pages.retained_bytes && !b->pages.held_bytes, "prefixes leaked");
    free(b);
}

static request *make_request(stage *b, size_t prompt_tokens) {
    const gesso_request_options options = {.prompt_ids = b->tokens,
                                           .prompt_id_count = prompt_tokens,
                                           .t_max = 1,
                                           .diffusion_threshold = 1,
                                           .max_denoising_steps = b->steps,
                                           .min_canvas_length = 1,
                                           .max_canvas_length = b->canvas_length};
    request *r = &b->requests[b->made++];
    gesso_error err;
    CHECK_OK(decoder_new(&(decoder_model){b->canvas_length ? GESSO_MODEL_DIFFUSION : GESSO_MODEL_AUTOREGRESSIVE,
                                          VOCABULARY, 1 << 16, .canvas_length = b->canvas_length},
                         &options, &(listener){.tokens = on_tokens}, &r->decoder, &err));
    return r;
}

/* As a client of its own. */
static const request *admit(stage *b, size_t prompt_tokens) {
    request *r = b->running[b->s.count] = make_request(b, prompt_tokens);
    r->client = &b->clients[b->s.count];
    r->client->running[UNPACKED] = 1;
    r->last_pass = r->client->last_pass[DECODE] = r->client->last_pass[PREFILL] = b->s.passes;
    b->s.count++;
    return r;
}

static void run_pass(stage *b) {
    span spans[REQUESTS * DECODER_SPANS_MAX];
    batch work = {.spans = spans};
    scheduler_plan(&b->s, false, &work);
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
    CHECK(late->decoder->count == 11, "the short prompt has no token after its first pass");
    stage_free(b);
}

/* The image needs a whole pass, and the replies would always take some of it. */
static void test_an_image_is_neither_split_nor_starved(void **state) {
    (void)state;
    stage *b = stage_new(0, 0);
    vision_tower loaded = {.be = b->s.prefixes.pages->be};
    b->s.vision = (tower_lease){.tower = &loaded, .files = &(tensor_set){0}, .bytes = 1};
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

/* The backend refuses any pass that has the third request in it, as it would one whose masks it has no room for. */
static void test_a_pass_without_memory_fails_only_the_request_that_caused_it(void **state) {
    (void)state;
    stage *b = stage_new(0, 0);
    for (size_t i = 0; i < 4; i++) admit(b, 3);
    run_pass(b);
    for (size_t pass = 0; pass < 1 + 4; pass++) {
        span spans[REQUESTS * DECODER_SPANS_MAX];
        batch work = {.spans = spans};
        scheduler_plan(&b->s, false, &work);
        for (size_t i = 0; i < work.count; i++) *spans[i].choices = (row_choice){7, 7, 0.5f, 1};
        scheduler_absorb(&b->s, &(pass_report){1, 0},
                         b->running[2]->planned ? &(gesso_error){GESSO_NO_MEMORY, "no room"} : NULL);
    }
    for (size_t i = 0; i < 4; i++) {
        const decoder *d = b->running[i]->decoder;
        CHECK(d->finished == (i == 2) && d->count == (i == 2 ? 4 : 5), "request %zu has %zu tokens", i, d->count);
    }
    stage_free(b);
}

/* ---- Clients ---- */

static const request *queue_up(stage *b, admission *a, gesso_client *p, size_t prompt_tokens) {
    request *r = make_request(b, prompt_tokens);
    gesso_error err;
    CHECK_OK(admission_add(a, p, r, &err));
    return r;
}

/* The passes from a newcomer's arrival to its first token, beside clients that have this many endless replies in all.
 */
static size_t passes_to_first_token(size_t canvas_length, size_t choices, size_t hog_count, size_t their_prompt,
                                    size_t arrival) {
    enum { SLOTS = 8 };
    stage *b = stage_new(canvas_length, 0);
    b->steps = 12;
    const placement layout = {.limits = {.rows = ROWS}, .max_requests = SLOTS, .pages = b->pages};
    admission a = {.layout = &layout, .capacity = SIZE_MAX, .spare_soft_embeddings = (float *[SLOTS]){0}};
    gesso_client *hogs[REQUESTS], *newcomer = NULL;
    gesso_error err;
    for (size_t i = 0; i < hog_count; i++) CHECK_OK(admission_join(&a, NULL, &hogs[i], &err));
    CHECK_OK(admission_join(&a, NULL, &newcomer, &err));
    for (size_t i = 0; i < choices; i++) queue_up(b, &a, hogs[i % hog_count], their_prompt);
    for (size_t pass = 0; choices && pass < arrival; pass++) {
        admission_fill(&a, &b->s);
        run_pass(b);
    }
    const decoder *d = queue_up(b, &a, newcomer, 5)->decoder;
    size_t passes = 0;
    for (; d->count == 5 && passes < 100; passes++) {
        admission_fill(&a, &b->s);
        run_pass(b);
    }
    CHECK(a.preemptions == (choices >= SLOTS), "%zu replies were preempted", a.preemptions);
    for (request *r = admission_collect(&a, &b->s, true); r; r = r->next) {
        scheduler_release(&b->s, r);
        decoder_free(r->decoder);
    }
    for (size_t i = 0; i < hog_count; i++) admission_leave(&a, hogs[i]);
    admission_leave(&a, newcomer);
    CHECK(!a.clients && !a.waiting && !a.running[UNPACKED], "the queue is not empty");
    stage_free(b);
    return passes;
}

static void test_a_newcomer_is_within_three_passes_of_an_idle_engine(void **state) {
    (void)state;
    static const size_t canvases[] = {0, ROWS / 2}, prompts[] = {2, LONG};
    for (size_t i = 0; i < COUNT(canvases); i++) {
        const size_t idle = passes_to_first_token(canvases[i], 0, 0, 0, 0);
        CHECK(idle == (canvases[i] ? 1 + 12 : 1), "%zu passes when idle", idle);
        for (size_t j = 0; j < COUNT(prompts); j++) {
            const size_t beside = size_max(passes_to_first_token(canvases[i], REQUESTS - 1, 1, prompts[j], 30),
                                           passes_to_first_token(canvases[i], REQUESTS - 1, 3, prompts[j], 30));
            CHECK(beside <= idle + 3, "canvas %zu, prompt %zu: %zu passes, and %zu when idle", canvases[i], prompts[j],
                  beside, idle);
        }
    }
}

/* The hog is new to decoding then too, while its other prompts leave room for one canvas in every second pass. */
static void test_a_newcomer_is_not_held_up_by_a_hog_that_starts_to_decode(void **state) {
    (void)state;
    const size_t idle = passes_to_first_token(ROWS / 2, 0, 0, 0, 0);
    for (size_t prompt = 100; prompt <= 400; prompt += 50)
        for (size_t arrival = 1; arrival < 70; arrival++) {
            const size_t beside = passes_to_first_token(ROWS / 2, REQUESTS - 1, 1, prompt, arrival);
            /* The third pass of the bound is for one that is under way. */
            CHECK(beside <= idle + 2, "prompt %zu, arrival %zu: %zu passes, and %zu when idle", prompt, arrival, beside,
                  idle);
        }
}

/* ---- Prefixes ---- */

static prefix_match try_resume(stage *b, size_t shared_tokens) {
    kv_sequence resumed = {0};
    const prefix_match match =
        prefix_cache_resume(&b->s.prefixes, (prefix_text){b->tokens, &(sequence_key){0}, shared_tokens}, &resumed);
    span next = {.position = match.resumed};
    kv_cache_attach(&resumed, &next);
    for (size_t key = 0; key < match.resumed; key++) {
        const bool visible = key >= span_first_key(&next, 0, WINDOW);
        CHECK(next.pages[CACHE_FULL][key / PAGE_TOKENS] && (!visible || next.pages[CACHE_SLIDING][key / PAGE_TOKENS]),
              "resuming at %zu lacks key %zu", match.resumed, key);
    }
    kv_cache_release(&b->pages, &resumed);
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

static void keep(stage *b, prefix_text text, size_t turn) {
    kv_sequence pages = {0};
    gesso_error err;
    CHECK_OK(kv_cache_prepare(&b->pages, &pages, 0, text.length, &err));
    prefix_cache_supersede(&b->s.prefixes, text);
    prefix_cache_keep(&b->s.prefixes, text, turn, &pages);
    kv_cache_release(&b->pages, &pages);
}

static size_t resumed(stage *b, prefix_text text) {
    kv_sequence pages = {0};
    const size_t length = prefix_cache_resume(&b->s.prefixes, text, &pages).resumed;
    kv_cache_release(&b->pages, &pages);
    return length;
}

enum { SAMPLE_TOKENS = 400 };

typedef struct {
    int32_t tokens[SAMPLE_TOKENS];
    key_part parts[2];
    sequence_key key;
    size_t length;
} sample;

static size_t draw(uint64_t *state, size_t count) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (*state >> 33) % count;
}

/* Few choices, so that samples share much: a token that differs here and there, an adapter, and an image. */
static prefix_text draw_sample(uint64_t *state, sample *s) {
    *s = (sample){.key.parts = s->parts, .length = 1 + draw(state, SAMPLE_TOKENS)};
    for (size_t i = 0; i < SAMPLE_TOKENS; i++) s->tokens[i] = i % 50 == 49 && !draw(state, 4);
    if (draw(state, 2)) s->parts[s->key.count++] = (key_part){0, 0, {(uint8_t)draw(state, 2)}};
    if (draw(state, 2)) s->parts[s->key.count++] = (key_part){70, 90, {(uint8_t)draw(state, 2)}};
    return (prefix_text){s->tokens, &s->key, s->length};
}

/* An entry keeps whole pages from the first key that the position PREFIX_SLACK before its end sees. */
static size_t resumable_by_definition(const sample *kept, const sample *asked) {
    size_t shared = 0;
    while (shared < size_min(kept->length, asked->length) && kept->tokens[shared] == asked->tokens[shared]) shared++;
    shared = key_agreement(&kept->key, &asked->key, shared);
    const size_t reach = PREFIX_SLACK + WINDOW - 1;
    const size_t first_key = (kept->length - size_min(kept->length, reach)) / PAGE_TOKENS * PAGE_TOKENS;
    return !first_key || shared >= first_key + WINDOW - 1 ? shared : 0;
}

static void test_the_tree_finds_what_a_search_of_every_entry_does(void **state) {
    (void)state;
    enum { KEPT = 400 };
    stage *b = stage_new(0, SIZE_MAX);
    sample *kept = calloc(KEPT, sizeof *kept), asked;
    CHECK(kept, "out of memory");
    uint64_t random = 1;
    for (size_t count = 1; count <= KEPT; count++) {
        const prefix_text text = draw_sample(&random, &kept[count - 1]);
        keep(b, text, draw(&random, 2) * text.length);
        for (size_t i = 0; i < 10; i++) {
            const size_t got = resumed(b, draw_sample(&random, &asked));
            size_t want = 0;
            for (size_t k = 0; k < count; k++) want = size_max(want, resumable_by_definition(&kept[k], &asked));
            CHECK(got == want, "with %zu kept, it resumed at %zu, not %zu", count, got, want);
        }
    }
    CHECK(b->s.prefixes.count > 128, "only %zu entries are kept", b->s.prefixes.count);
    free(kept);
    stage_free(b);
}

static void test_superseded_turns_go_first(void **state) {
    (void)state;
    stage *b = stage_new(0, SIZE_MAX);
    const sequence_key plain = {0};
    const prefix_text other = {b->tokens + 1, &plain, 300}, system = {b->tokens, &plain, 300};
    keep(b, other, other.length);
    keep(b, system, 0);
    for (size_t length = 600; length <= 1500; length += 300) keep(b, (prefix_text){b->tokens, &plain, length}, length);
    for (size_t i = 0; i < 3; i++) prefix_cache_evict(&b->s.prefixes);
    CHECK(resumed(b, other) == 300 && resumed(b, system) == 300, "an older entry that is still wanted was evicted");
    CHECK(resumed(b, (prefix_text){b->tokens, &plain, 1500}) == 1500, "the last turn was evicted");
    stage_free(b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_long_prompts_never_hold_up_a_reply),
        cmocka_unit_test(test_a_short_prompt_need_not_wait_for_a_long_one),
        cmocka_unit_test(test_an_image_is_neither_split_nor_starved),
        cmocka_unit_test(test_canvases_and_a_prompt_share_the_passes),
        cmocka_unit_test(test_a_pass_without_memory_fails_only_the_request_that_caused_it),
        cmocka_unit_test(test_a_newcomer_is_within_three_passes_of_an_idle_engine),
        cmocka_unit_test(test_a_newcomer_is_not_held_up_by_a_hog_that_starts_to_decode),
        cmocka_unit_test(test_the_tree_finds_what_a_search_of_every_entry_does),
        cmocka_unit_test(test_superseded_turns_go_first),
        cmocka_unit_test(test_a_prompt_resumes_only_where_its_window_was_kept),
        cmocka_unit_test(test_a_prefix_beyond_the_budget_pushes_nothing_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
