#include "runtime/engine/prefix_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

enum {
    /* The next turn repeats a prompt but for this many tokens, such as an empty thought. Another question under the
     * same system prompt differs earlier, since the marks that close it take at least as many. */
    TURN_SLACK = 5,
    /* In the tree, each part of a key stands before the token that it first bears on, as a mark and its digest. */
    PART_MARK = -1,
    PART_SYMBOLS = 1 + DIGEST_BYTES / sizeof(int32_t),
};

typedef struct prefix_node node;

typedef struct prefix {
    TAILQ_ENTRY(prefix) link;
    node *place;
    size_t length;
    size_t earliest; /* the least position that a prompt can resume at */
    size_t turn;
    bool superseded;
    cache_sequence pages;
} prefix;

struct prefix_node {
    node *parent, *child, *sibling;
    prefix *entry; /* that ends here, or NULL */
    /* The least, over the entries from here down, of the tokens that a prompt must share with one to resume from it,
     * and to supersede it. They lead a search straight to those entries. */
    size_t to_resume, to_supersede;
    size_t depth, count; /* in symbols: from the root to here, and from the parent */
    int32_t *symbols;
};

/* ---- Paths ---- */

/* A text, spelled in symbols. Free them. */
typedef struct {
    prefix_text text;
    int32_t *symbols;
    size_t count;
} path;

static bool spell(prefix_text text, path *out) {
    const sequence_key *key = text.key;
    *out = (path){text, calloc(text.length + key->count * PART_SYMBOLS + 1, sizeof *out->symbols), 0};
    for (size_t i = 0, part = 0; out->symbols && i < text.length; i++) {
        for (; part < key->count && key->parts[part].first == i; part++, out->count += PART_SYMBOLS) {
            out->symbols[out->count] = PART_MARK;
            memcpy(out->symbols + out->count + 1, key->parts[part].digest, DIGEST_BYTES);
        }
        out->symbols[out->count++] = text.tokens[i];
    }
    return out->symbols;
}

/* The tokens that a path's first symbols stand for. An image counts only if all of it is among them. */
static size_t tokens_within(const path *way, size_t symbols) {
    const sequence_key *key = way->text.key;
    for (const key_part *part = key->parts; part < key->parts + key->count && part->first < symbols; part++) {
        if (symbols < PART_SYMBOLS + size_max(part->end, part->first)) return part->first;
        symbols -= PART_SYMBOLS;
    }
    return symbols;
}

/* The last node that the path enters. It may leave that node's edge before the end. */
static node *follow(node *from, const path *way, size_t *matched) {
    for (*matched = 0; *matched == from->depth && *matched < way->count;) {
        node *next = from->child;
        while (next && next->symbols[0] != way->symbols[*matched]) next = next->sibling;
        if (!next) break;
        const int32_t *symbol = next->symbols;
        while (*matched < size_min(next->depth, way->count) && *symbol++ == way->symbols[*matched]) ++*matched;
        from = next;
    }
    return from;
}

/* ---- The tree ---- */

static size_t shared_to_supersede(const prefix *e) {
    return e->turn && !e->superseded ? size_min(e->length, e->turn - size_min(e->turn - 1, TURN_SLACK)) : SIZE_MAX;
}

static void summarize(node *n) {
    n->to_resume = n->entry ? n->entry->earliest : SIZE_MAX;
    n->to_supersede = n->entry ? shared_to_supersede(n->entry) : SIZE_MAX;
    for (const node *c = n->child; c; c = c->sibling) {
        n->to_resume = size_min(n->to_resume, c->to_resume);
        n->to_supersede = size_min(n->to_supersede, c->to_supersede);
    }
}

static void summarize_upwards(node *n) {
    for (; n; n = n->parent) summarize(n);
}

static node **link_to(node *n) {
    node **link = &n->parent->child;
    while (*link != n) link = &(*link)->sibling;
    return link;
}

static node *add_child(node *parent, const int32_t *symbols, size_t count) {
    node *n = malloc(sizeof *n);
    int32_t *copy = malloc(count * sizeof *copy);
    if (!n || !copy) {
        free(n);
        free(copy);
        return NULL;
    }
    *n = (node){.parent = parent,
                .sibling = parent->child,
                .depth = parent->depth + count,
                .count = count,
                .symbols = memcpy(copy, symbols, count * sizeof *copy)};
    return parent->child = n;
}

/* Puts a node on the edge above `lower`. */
static node *split(node *lower, size_t depth) {
    const size_t count = depth - lower->parent->depth;
    node *upper = add_child(lower->parent, lower->symbols, count);
    if (!upper) return NULL;
    *link_to(lower) = lower->sibling;
    lower->count -= count;
    memmove(lower->symbols, lower->symbols + count, lower->count * sizeof *lower->symbols);
    lower->parent = upper;
    lower->sibling = NULL;
    upper->child = lower;
    summarize(upper);
    return upper;
}

/* Joins a node's edge to its only child's. If memory is short the two stay apart, which does no harm. */
static bool join_child(node *n) {
    node *child = n->child;
    int32_t *symbols = realloc(n->symbols, (n->count + child->count) * sizeof *symbols);
    if (!symbols) return false;
    memcpy(symbols + n->count, child->symbols, child->count * sizeof *symbols);
    n->symbols = child->symbols;
    child->symbols = symbols;
    child->count += n->count;
    child->parent = n->parent;
    child->sibling = n->sibling;
    return true;
}

/* Removes the nodes, from this one up, that neither hold an entry nor branch. */
static void prune(prefix_cache *p, node *n) {
    while (n->parent && !n->entry && (!n->child || (!n->child->sibling && join_child(n)))) {
        node *parent = n->parent;
        *link_to(n) = n->child ? n->child : n->sibling;
        free(n->symbols);
        free(n);
        n = parent;
    }
    summarize_upwards(n);
    if (!p->root || p->root->child) return;
    free(p->root);
    p->root = NULL;
}

/* The node at the path's end; NULL if memory runs out. */
static node *make_place(prefix_cache *p, const path *way) {
    if (!p->root) {
        TAILQ_INIT(&p->live);
        TAILQ_INIT(&p->superseded);
        if (!(p->root = calloc(1, sizeof *p->root))) return NULL;
    }
    size_t matched = 0;
    node *last = follow(p->root, way, &matched);
    if (matched < last->depth && !(last = split(last, matched))) return NULL;
    node *place = matched < way->count ? add_child(last, way->symbols + matched, way->count - matched) : last;
    if (!place) prune(p, last);
    return place;
}

/* An entry from `n` down that can resume at this position. There must be one. */
static prefix *find_resumable(const node *n, size_t position) {
    while (!n->entry || n->entry->earliest > position)
        for (n = n->child; n->to_resume > position;) n = n->sibling;
    return n->entry;
}

/* ---- Entries ---- */

static struct prefix_list *list_of(prefix_cache *p, const prefix *e) {
    return e->superseded ? &p->superseded : &p->live;
}

static void move_to_end(prefix_cache *p, prefix *e, bool superseded) {
    TAILQ_REMOVE(list_of(p, e), e, link);
    e->superseded = superseded;
    TAILQ_INSERT_TAIL(list_of(p, e), e, link);
}

static void mark_used(prefix_cache *p, prefix *e) {
    if (e->superseded) e->turn = 0; /* a second conversation goes on from it */
    move_to_end(p, e, false);
    summarize_upwards(e->place);
}

/* Leaves its node in the tree. */
static void discard(prefix_cache *p, prefix *e) {
    TAILQ_REMOVE(list_of(p, e), e, link);
    p->count--;
    e->place->entry = NULL;
    cache_release(p->pages, &e->pages);
    free(e);
}

bool prefixes_evict(prefix_cache *p) {
    if (!p->count) return false;
    prefix *e = TAILQ_FIRST(TAILQ_EMPTY(&p->superseded) ? &p->live : &p->superseded);
    node *place = e->place; /* NOLINT(clang-analyzer-unix.Malloc): it cannot see TAILQ_REMOVE change the head */
    discard(p, e);
    prune(p, place);
    return true;
}

prefix_match prefixes_resume(prefix_cache *p, prefix_text text, cache_sequence *to) {
    path way;
    if (!p->root || !spell(text, &way)) return (prefix_match){0};
    size_t matched = 0;
    const node *n = follow(p->root, &way, &matched);
    free(way.symbols);
    prefix_match match = {.shared = tokens_within(&way, matched)};
    while ((match.resumed = tokens_within(&way, size_min(matched, n->depth))) && n->to_resume > match.resumed)
        n = n->parent;
    if (!match.resumed) return match;

    prefix *best = find_resumable(n, match.resumed);
    if (cache_fork(&best->pages, match.resumed, to, NULL) != GESSO_OK) {
        cache_release(p->pages, to);
        return (prefix_match){0};
    }
    cache_trim(p->pages, to, match.resumed);
    mark_used(p, best);
    /* A system prompt is in use for as long as any conversation under it is. */
    for (; n; n = n->parent)
        if (n->entry && !n->entry->turn) move_to_end(p, n->entry, false);
    return match;
}

static void supersede_below(prefix_cache *p, node *n, size_t shared, size_t prompt_length) {
    if (n->to_supersede > shared) return;
    prefix *e = n->entry;
    if (e && shared_to_supersede(e) <= shared && e->turn < prompt_length) move_to_end(p, e, true);
    for (node *c = n->child; c; c = c->sibling) supersede_below(p, c, shared, prompt_length);
    summarize(n);
}

void prefixes_supersede(prefix_cache *p, prefix_text prompt) {
    path way;
    if (!p->root || !spell(prompt, &way)) return;
    size_t matched = 0;
    for (node *n = follow(p->root, &way, &matched); n; n = n->parent) {
        supersede_below(p, n, tokens_within(&way, size_min(matched, n->depth)), prompt.length);
        summarize(n);
    }
    free(way.symbols);
}

/* NULL if it would serve no prompt, or does not fit. */
static prefix *make_entry(prefix_cache *p, size_t length, size_t turn, const cache_sequence *from) {
    prefix *e = malloc(sizeof *e);
    if (!e) return NULL;
    *e = (prefix){.length = length, .turn = turn};
    if (cache_fork(from, length, &e->pages, NULL) == GESSO_OK) {
        cache_trim(p->pages, &e->pages, length - size_min(length, PREFIX_SLACK));
        e->earliest = cache_earliest_position(p->pages, &e->pages, length);
        if (e->earliest <= length && cache_sequence_bytes(p->pages, &e->pages) <= p->budget) return e;
    }
    cache_release(p->pages, &e->pages);
    free(e);
    return NULL;
}

/* Of two entries on one path, the longer covers the shorter if it can resume as early. Only that one is kept. */
static void insert(prefix_cache *p, prefix *e, node *place) {
    prefix *same_place = place->entry;
    if (same_place && !same_place->turn) e->turn = 0;
    if (same_place) discard(p, same_place);
    cache_retain(p->pages, &e->pages);
    TAILQ_INSERT_TAIL(&p->live, e, link);
    p->count++;
    e->place = place;
    place->entry = e;
    for (node *n = place->parent; n; n = n->parent) {
        if (!n->entry || n->entry->earliest < e->earliest) continue;
        if (!n->entry->turn) e->turn = 0;
        discard(p, n->entry);
        prune(p, n);
        n = place; /* that may have freed nodes, so the walk starts again */
    }
    summarize_upwards(place);
}

void prefixes_keep(prefix_cache *p, prefix_text text, size_t turn, const cache_sequence *from) {
    path way = {0};
    prefix *e = p->budget && text.length ? make_entry(p, text.length, turn, from) : NULL;
    if (!e) return;
    size_t matched = 0;
    const node *last = spell(text, &way) && p->root ? follow(p->root, &way, &matched) : NULL;
    node *place = NULL;
    if (last && matched == way.count && last->to_resume <= e->earliest) {
        prefix *cover = find_resumable(last, e->earliest);
        if (!turn) cover->turn = 0;
        mark_used(p, cover);
    } else if (way.symbols) {
        place = make_place(p, &way);
    }
    free(way.symbols);
    if (place) {
        insert(p, e, place);
    } else {
        cache_release(p->pages, &e->pages);
        free(e);
    }
    while (p->pages->retained_bytes > p->budget && prefixes_evict(p)) {
    }
}
