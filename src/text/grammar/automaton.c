#include "text/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

enum {
    BOTTOM = 0, /* the frame under all others. As a thread, it means that the grammar has ended */
    /* Alternatives that start alike double the threads at each level of a recursion. Each thread is sound by itself, so
     * those beyond this many, or one for each rule, are dropped. */
    THREADS_MAX = 1024,
    /* Beside a thread that goes on, one that refuses the byte is cheap, and a new state's row takes much memory. */
    REFUSALS_PER_WORK = 16,
    ROW_WORK = 128,
};

/* A sequence's `step` is its next part. A list's `bits` are its next member, or the members seen if their order is
 * free; its `step` says that a separator came last. */
typedef struct {
    progress at;
    rule_id rule;
    uint32_t below;
    uint64_t depth;
} frame;

static frame frame_at(const automaton *a, uint32_t number) { return *(const frame *)interned(&a->frames, number); }

static uint32_t number_of(automaton *a, frame f) { return intern(&a->frames, &f, sizeof f); }

static const uint32_t *threads_of(const automaton *a, state_id state, size_t *count) {
    *count = interned_length(&a->states, state) / sizeof(uint32_t);
    return *count ? interned(&a->states, state) : NULL;
}

/* ---- From one byte to the threads that wait for the next ---- */

static void enter(automaton *a, rule_id id, uint32_t below);
static void resume(automaton *a, frame f);

static bool is_full(const automaton *a) { return a->thread_count >= size_max(THREADS_MAX, a->g->count); }

static void add_thread(automaton *a, uint32_t thread) {
    a->failed |= !ARRAY_RESERVE(a->threads, a->thread_capacity, a->thread_count + 1);
    if (!a->failed) a->threads[a->thread_count++] = thread;
}

static void leave(automaton *a, frame f) {
    if (f.below == BOTTOM)
        add_thread(a, BOTTOM);
    else
        resume(a, frame_at(a, f.below));
}

static bool fits(const automaton *a, rule_id id, uint64_t depth) { return depth + a->g->rules[id].height <= DEPTH_MAX; }

static bool is_used(const rule *r, progress at, size_t member) {
    return r->list.order == LIST_ANY_ORDER ? at.bits >> member & 1 : member < at.bits;
}

static size_t required_left(const automaton *a, const rule *r, progress at) {
    size_t left = 0;
    for (size_t i = 0; i < r->count; i++) left += grammar_links(a->g, r)[i].required && !is_used(r, at, i);
    return left;
}

/* Returns whether any item may come next, and enters them all if `entering`. */
static bool offer_items(automaton *a, frame f, const rule *r, bool entering) {
    const list_rule *list = &r->list;
    const size_t owed = required_left(a, r, f.at);
    /* With no upper limit the count stops early, so that states repeat. */
    const bool counts = list->most != NO_LIMIT || f.at.count < size_max(list->least, 1);
    bool any = false;
    for (size_t i = 0; i <= r->count; i++) {
        if (i < r->count ? is_used(r, f.at, i) : owed) continue;
        const rule_link item = i < r->count ? grammar_links(a->g, r)[i] : (rule_link){list->rest, false};
        if (item.required || (f.at.count + owed < list->most && fits(a, item.rule, f.depth))) {
            frame after = f;
            after.at = (progress){.bits = size_min(i + 1, r->count), .count = f.at.count + counts};
            if (list->order == LIST_ANY_ORDER) after.at.bits = f.at.bits | (i < r->count ? (uint64_t)1 << i : 0);
            if (entering) enter(a, item.rule, number_of(a, after));
            any = true;
        }
        if (list->order == LIST_IN_TURN || (list->order == LIST_IN_ORDER && item.required)) break;
    }
    return any;
}

static void resume_list(automaton *a, frame f, const rule *r) {
    if (!f.at.step && f.at.count >= r->list.least && !required_left(a, r, f.at)) leave(a, f);
    if (f.at.step || !f.at.count) {
        offer_items(a, f, r, true);
    } else if (offer_items(a, f, r, false)) {
        f.at.step = 1;
        enter(a, r->list.separator, number_of(a, f));
    }
}

/* Adds the threads that follow from a frame's progress. */
static void resume(automaton *a, frame f) {
    const rule *r = &a->g->rules[f.rule];
    if (is_full(a)) return;
    if (r->kind == RULE_LIST) {
        resume_list(a, f, r);
    } else if (r->kind == RULE_STRING || r->kind == RULE_NUMBER) {
        add_thread(a, number_of(a, f));
        if (r->kind == RULE_STRING ? string_is_whole(&r->string, f.at) : number_is_whole(&r->number, f.at)) leave(a, f);
    } else if (f.at.step == r->count) {
        leave(a, f);
    } else if (r->kind == RULE_TEXT) {
        add_thread(a, number_of(a, f));
    } else {
        const rule_id part = grammar_links(a->g, r)[f.at.step++].rule;
        enter(a, part, number_of(a, f));
    }
}

static void enter(automaton *a, rule_id id, uint32_t below) {
    const rule *r = &a->g->rules[id];
    const uint64_t depth = frame_at(a, below).depth;
    if (!fits(a, id, depth)) return;
    if (r->kind != RULE_CHOICE) resume(a, (frame){.rule = id, .below = below, .depth = depth + 1});
    for (size_t i = 0; r->kind == RULE_CHOICE && i < r->count; i++) enter(a, grammar_links(a->g, r)[i].rule, below);
}

static bool take(const grammar *g, frame *f, unsigned char byte) {
    const rule *r = &g->rules[f->rule];
    if (r->kind == RULE_TEXT) return (unsigned char)g->texts.data[r->first + f->at.step++] == byte;
    if (r->kind == RULE_STRING) return string_take(&r->string, &f->at, byte);
    return r->kind == RULE_NUMBER && number_take(&r->number, &f->at, byte);
}

/* ---- States ---- */

/* Turns the threads in hand into a state. */
static state_id make_state(automaton *a) {
    const size_t count = sort_distinct(a->threads, a->thread_count);
    const state_id state = intern(&a->states, a->threads, count * sizeof *a->threads);
    a->thread_count = 0;
    a->failed |=
        a->frames.failed || a->states.failed || !ARRAY_RESERVE(a->rows, a->row_capacity, a->states.count * 256);
    if (a->failed) return DEAD;
    if (state == a->row_count) memset(a->rows + a->row_count++ * 256, 0, 256 * sizeof *a->rows);
    return state;
}

/* Gives BOTTOM and DEAD their numbers. */
static bool begin(automaton *a) {
    number_of(a, (frame){.rule = NOTHING});
    make_state(a);
    return !a->failed;
}

state_id automaton_start(automaton *a) {
    if (begin(a)) enter(a, a->g->root, BOTTOM);
    return make_state(a);
}

state_id automaton_add_transition(automaton *a, state_id from, unsigned char byte) {
    size_t count = 0;
    const uint32_t *threads = threads_of(a, from, &count);
    for (size_t i = 0; i < count; i++) {
        frame f = frame_at(a, threads[i]);
        if (take(a->g, &f, byte)) resume(a, f);
    }
    const size_t rows_before = a->row_count;
    a->work += a->thread_count + count / REFUSALS_PER_WORK;
    const state_id to = a->thread_count ? make_state(a) : DEAD;
    a->work += (a->row_count - rows_before) * ROW_WORK;
    a->rows[(size_t)from * 256 + byte] = to + 1;
    return to;
}

bool automaton_accepts(const automaton *a, state_id state) {
    size_t count = 0;
    const uint32_t *threads = threads_of(a, state, &count);
    return count && threads[0] == BOTTOM;
}

bool automaton_takes_any_plain(const automaton *a, state_id state, uint32_t *room) {
    size_t count = 0;
    const uint32_t *threads = threads_of(a, state, &count);
    bool exact = true;
    *room = 0;
    for (size_t i = 0; i < count; i++) {
        const frame f = frame_at(a, threads[i]);
        const rule *r = &a->g->rules[f.rule];
        uint32_t own = 0;
        if (r->kind == RULE_STRING && string_takes_any_plain(&r->string, f.at, &own))
            *room = own > *room ? own : *room;
        else if (r->kind == RULE_TEXT)
            exact = exact && !is_plain((unsigned char)a->g->texts.data[r->first + f.at.step]);
        else
            exact = exact && threads[i] == BOTTOM;
    }
    return exact || *room >= UINT8_MAX; /* no token is longer, so the other threads add nothing */
}

/* ---- Memory ---- */

static size_t interner_bytes(const interner *table) {
    return table->keys.length + table->count * sizeof *table->entries + table->slot_count * sizeof *table->slots;
}

size_t automaton_bytes(const automaton *a) {
    return a->row_count * 256 * sizeof *a->rows + interner_bytes(&a->frames) + interner_bytes(&a->states);
}

static uint32_t copy_stack(automaton *to, const automaton *from, uint32_t top) {
    if (top == BOTTOM) return BOTTOM;
    frame f = frame_at(from, top);
    f.below = copy_stack(to, from, f.below);
    return number_of(to, f);
}

automaton automaton_extract(const automaton *a, state_id *kept, size_t count) {
    automaton fresh = {.g = a->g, .failed = a->failed};
    if (!begin(&fresh)) return fresh;
    for (size_t i = 0; i < count; i++) {
        size_t thread_count = 0;
        const uint32_t *threads = threads_of(a, kept[i], &thread_count);
        for (size_t j = 0; j < thread_count; j++) add_thread(&fresh, copy_stack(&fresh, a, threads[j]));
        kept[i] = make_state(&fresh);
    }
    return fresh;
}

void automaton_free(automaton *a) {
    interner_free(&a->frames);
    interner_free(&a->states);
    free(a->rows);
    free(a->threads);
    *a = (automaton){0};
}
