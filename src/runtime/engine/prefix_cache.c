#include "runtime/engine/prefix_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

enum {
    /* The next turn repeats a prompt but for this many tokens, such as an empty thought. Another question under the
     * same system prompt differs earlier, since the markers that close it take at least as many tokens. */
    TURN_SLACK = 5,
    /* In the tree, each part of a key is a mark and a digest, placed before the first token that depends on it. */
    PART_MARK = -1,
    PART_SYMBOLS = 1 + DIGEST_BYTES / sizeof(int32_t),
};

typedef struct prefix_node node;

typedef struct prefix {
    TAILQ_ENTRY(prefix) link;
    node *end_node;
    size_t length;
    size_t earliest; /* the least position that a prompt can resume at */
    size_t turn;
    bool superseded;
    kv_sequence pages;
} prefix;

struct prefix_node {
    node *parent, *child, *sibling;
    prefix *entry; /* that ends here, or NULL */
    /* The fewest tokens that a prompt must share with some entry of this subtree to resume from it, and to supersede
     * it. These minima lead a search straight to that entry. */
    size_t to_resume, to_supersede;
    size_t depth, count; /* in symbols: from the root to here, and from the parent */
    int32_t *symbols;
};

/* ---- Paths ---- */

/* A sequence's tokens and key parts, as the tree's symbols. The owner frees `symbols`. */
typedef struct {
    prefix_text text;
    int32_t *symbols;
    size_t count;
} path;

static bool path_of(prefix_text text, path *out) {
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
static size_t tokens_within(const path *route, size_t symbols) {
    const sequence_key *key = route->text.key;
    for (const key_part *part = key->parts; part < key->parts + key->count && part->first < symbols; part++) {
        if (symbols < PART_SYMBOLS + size_max(part->end, part->first)) return part->first;
        symbols -= PART_SYMBOLS;
    }
    return symbols;
}

/* The last node that the path enters. It may leave that node's edge before the end. */
static node *follow(node *from, const path *route, size_t *matched) {
    for (*matched = 0; *matched == from->depth && *matched < route->count;) {
        node *next = from->child;
        while (next && next->symbols[0] != route->symbols[*matched]) next = next->sibling;
        if (!next) break;
        const int32_t *symbol = next->symbols;
        while (*matched < size_min(next->depth, route->count) && *symbol++ == route->symbols[*matched]) ++*matched;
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
static node *make_node(prefix_cache *p, const path *route) {
    if (!p->root) {
        TAILQ_INIT(&p->live);
        TAILQ_INIT(&p->superseded);
        if (!(p->root = calloc(1, sizeof *p->root))) return NULL;
    }
    size_t matched = 0;
    node *last = follow(p->root, route, &matched);
    if (matched < last->depth && !(last = split(last, matched))) return NULL;
    node *end_node = matched < route->count ? add_child(last, route->symbols + matched, route->count - matched) : last;
    if (!end_node) prune(p, last);
    return end_node;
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
    if (e->superseded) e->turn = 0; /* a second conversation continues it, so it is a shared point */
    move_to_end(p, e, false);
    summarize_upwards(e->end_node);
}

/* Frees an entry, but leaves its node in the tree. */
static void discard(prefix_cache *p, prefix *e) {
    TAILQ_REMOVE(list_of(p, e), e, link);
    p->count--;
    e->end_node->entry = NULL;
    kv_cache_release(p->pages, &e->pages);
    free(e);
}

bool prefix_cache_evict(prefix_cache *p) {
    if (!p->count) return false;
    prefix *e = TAILQ_FIRST(TAILQ_EMPTY(&p->superseded) ? &p->live : &p->superseded);
    node *end_node = e->end_node; /* NOLINT(clang-analyzer-unix.Malloc): it cannot see TAILQ_REMOVE change the head */
    discard(p, e);
    prune(p, end_node);
    return true;
}

prefix_match prefix_cache_resume(prefix_cache *p, prefix_text text, kv_sequence *to) {
    path route;
    if (!p->root || !path_of(text, &route)) return (prefix_match){0};
    size_t matched = 0;
    const node *n = follow(p->root, &route, &matched);
    free(route.symbols);
    prefix_match match = {.shared = tokens_within(&route, matched)};
    while ((match.resumed = tokens_within(&route, size_min(matched, n->depth))) && n->to_resume > match.resumed)
        n = n->parent;
    if (!match.resumed) return match;

    prefix *best = find_resumable(n, match.resumed);
    if (kv_cache_fork(&best->pages, match.resumed, to, NULL) != GESSO_OK) {
        kv_cache_release(p->pages, to);
        return (prefix_match){0};
    }
    kv_cache_trim(p->pages, to, match.resumed);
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

void prefix_cache_supersede(prefix_cache *p, prefix_text prompt) {
    path route;
    if (!p->root || !path_of(prompt, &route)) return;
    size_t matched = 0;
    for (node *n = follow(p->root, &route, &matched); n; n = n->parent) {
        supersede_below(p, n, tokens_within(&route, size_min(matched, n->depth)), prompt.length);
        summarize(n);
    }
    free(route.symbols);
}

/* Returns NULL if the entry would serve no prompt, or is larger than the budget. */
static prefix *make_entry(prefix_cache *p, size_t length, size_t turn, const kv_sequence *from) {
    prefix *e = malloc(sizeof *e);
    if (!e) return NULL;
    *e = (prefix){.length = length, .turn = turn};
    if (kv_cache_fork(from, length, &e->pages, NULL) == GESSO_OK) {
        kv_cache_trim(p->pages, &e->pages, length - size_min(length, PREFIX_SLACK));
        e->earliest = kv_cache_earliest_position(p->pages, &e->pages, length);
        if (e->earliest <= length && kv_cache_sequence_bytes(p->pages, &e->pages) <= p->budget) return e;
    }
    kv_cache_release(p->pages, &e->pages);
    free(e);
    return NULL;
}

/* Of two entries on one path, the longer covers the shorter if it can resume as early. Only that one is kept. */
static void insert(prefix_cache *p, prefix *e, node *end_node) {
    prefix *same_node = end_node->entry;
    if (same_node && !same_node->turn) e->turn = 0;
    if (same_node) discard(p, same_node);
    kv_cache_retain(p->pages, &e->pages);
    TAILQ_INSERT_TAIL(&p->live, e, link);
    p->count++;
    e->end_node = end_node;
    end_node->entry = e;
    for (node *n = end_node->parent; n; n = n->parent) {
        if (!n->entry || n->entry->earliest < e->earliest) continue;
        if (!n->entry->turn) e->turn = 0;
        discard(p, n->entry);
        prune(p, n);
        n = end_node; /* pruning may have freed nodes, so the walk starts again */
    }
    summarize_upwards(end_node);
}

void prefix_cache_keep(prefix_cache *p, prefix_text text, size_t turn, const kv_sequence *from) {
    path route = {0};
    prefix *e = p->budget && text.length ? make_entry(p, text.length, turn, from) : NULL;
    if (!e) return;
    size_t matched = 0;
    const node *last = path_of(text, &route) && p->root ? follow(p->root, &route, &matched) : NULL;
    node *end_node = NULL;
    if (last && matched == route.count && last->to_resume <= e->earliest) {
        prefix *cover = find_resumable(last, e->earliest);
        if (!turn) cover->turn = 0;
        mark_used(p, cover);
    } else if (route.symbols) {
        end_node = make_node(p, &route);
    }
    free(route.symbols);
    if (end_node) {
        insert(p, e, end_node);
    } else {
        kv_cache_release(p->pages, &e->pages);
        free(e);
    }
    while (p->pages->retained_bytes > p->budget && prefix_cache_evict(p)) {
    }
}
