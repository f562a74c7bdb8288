#include "runtime/model/kv_cache.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/size.h"

/* Pages are taken from the device several at a time: allocating there is slow, and rounds sizes up. */
enum { SLAB_BYTES = 32 << 20, SLAB_PAGES_MAX = 16 };

struct kv_page {
    void *memory[DEVICES_MAX];
    size_t references;
    size_t retainers; /* the references from retained sequences */
    kv_slab *owner;
    kv_page *next_spare;
};

struct kv_slab {
    kv_slab *next;
    size_t pool, count, in_use;
    kv_page pages[];
};

/* ---- The pools ---- */

/* One pool on one device. */
typedef struct {
    backend *be;
    size_t page_bytes, budget, *held_bytes;
} pool_part;

static pool_part part_of(kv_cache *c, size_t pool, size_t device) {
    if (!device) return (pool_part){c->be, c->page_bytes[pool], c->budget, &c->held_bytes};
    kv_part *p = &c->parts[device - 1];
    return (pool_part){p->be, p->page_bytes[pool], p->budget, &p->held_bytes};
}

static void free_slab(kv_cache *c, kv_slab *s) {
    for (size_t device = 0; device <= c->part_count; device++) {
        const pool_part p = part_of(c, s->pool, device);
        if (!s->pages[0].memory[device]) continue;
        *p.held_bytes -= s->count * p.page_bytes;
        p.be->ops->release(p.be, s->pages[0].memory[device]);
    }
    free(s);
}

static bool add_slab(kv_cache *c, size_t pool) {
    size_t count = SLAB_PAGES_MAX;
    for (size_t device = 0; device <= c->part_count; device++) {
        const pool_part p = part_of(c, pool, device);
        if (!p.page_bytes) continue;
        const size_t affordable = (p.budget - *p.held_bytes) / p.page_bytes;
        count = size_min(size_min(count, div_up(SLAB_BYTES, p.page_bytes)), div_up(affordable, 8));
    }
    kv_slab *s = count ? calloc(1, sizeof *s + count * sizeof(kv_page)) : NULL;
    if (!s) return false;
    s->pool = pool;
    s->count = count;
    for (size_t device = 0; device <= c->part_count; device++) {
        const pool_part p = part_of(c, pool, device);
        if (!p.page_bytes) continue;
        char *memory = p.be->ops->allocate(p.be, count * p.page_bytes);
        if (!memory) {
            free_slab(c, s);
            return false;
        }
        *p.held_bytes += count * p.page_bytes;
        for (size_t i = 0; i < count; i++) s->pages[i].memory[device] = memory + i * p.page_bytes;
    }
    s->next = c->slabs;
    c->slabs = s;
    for (size_t i = count; i--;) {
        s->pages[i].owner = s;
        s->pages[i].next_spare = c->spare[pool];
        c->spare[pool] = &s->pages[i];
    }
    return true;
}

void kv_cache_free_idle(kv_cache *c) {
    for (size_t pool = 0; pool < CACHE_POOLS; pool++)
        for (kv_page **link = &c->spare[pool]; *link;) {
            if ((*link)->owner->in_use)
                link = &(*link)->next_spare;
            else
                *link = (*link)->next_spare;
        }
    for (kv_slab **link = &c->slabs, *s; (s = *link);) {
        if (s->in_use) {
            link = &s->next;
            continue;
        }
        *link = s->next;
        free_slab(c, s);
    }
}

static bool has_unheld(kv_cache *c, const size_t bytes[DEVICES_MAX]) {
    for (size_t device = 0; device <= c->part_count; device++) {
        const pool_part p = part_of(c, 0, device);
        if (p.budget - *p.held_bytes < bytes[device]) return false;
    }
    return true;
}

bool kv_cache_give_up(kv_cache *c, const size_t bytes[DEVICES_MAX]) {
    if (!has_unheld(c, bytes)) kv_cache_free_idle(c);
    if (!has_unheld(c, bytes)) return false;
    c->budget -= bytes[0];
    for (size_t i = 0; i < c->part_count; i++) c->parts[i].budget -= bytes[1 + i];
    return true;
}

void kv_cache_take_back(kv_cache *c, const size_t bytes[DEVICES_MAX]) {
    c->budget += bytes[0];
    for (size_t i = 0; i < c->part_count; i++) c->parts[i].budget += bytes[1 + i];
}

static kv_page *page_take(kv_cache *c, size_t pool) {
    if (!c->spare[pool] && !add_slab(c, pool)) {
        kv_cache_free_idle(c);
        if (!add_slab(c, pool)) return NULL;
    }
    kv_page *p = c->spare[pool];
    c->spare[pool] = p->next_spare;
    p->references = 1;
    p->owner->in_use++;
    c->pages_in_use++;
    return p;
}

static void page_drop(kv_cache *c, kv_page *p) {
    if (--p->references) return;
    p->next_spare = c->spare[p->owner->pool];
    c->spare[p->owner->pool] = p;
    p->owner->in_use--;
    c->pages_in_use--;
}

static size_t bytes_of(const kv_cache *c, const kv_page *p) { return c->page_bytes[p->owner->pool]; }

size_t kv_cache_range_bytes(const kv_cache *c, size_t kind, size_t first, size_t end) {
    const size_t plain = size_min(size_max(c->plain_pages, first), end) - first;
    return plain * c->page_bytes[CACHE_KINDS + kind] + (end - first - plain) * c->page_bytes[kind];
}

size_t kv_cache_bytes_for(const kv_cache *c, size_t tokens, size_t rows) {
    const size_t pages = div_up(tokens, PAGE_TOKENS),
                 sliding = size_min(pages, div_up(c->window + rows, PAGE_TOKENS) + 1);
    return kv_cache_range_bytes(c, CACHE_FULL, 0, pages) + kv_cache_range_bytes(c, CACHE_SLIDING, 0, sliding) +
           c->page_bytes[CACHE_STATES];
}

/* ---- Sequences ---- */

static bool table_reserve(struct page_table *t, size_t count) {
    size_t capacity = t->capacity;
    return ARRAY_RESERVE(t->pages, capacity, count) && ARRAY_RESERVE(t->addresses, t->capacity, count);
}

static void table_set(struct page_table *t, size_t index, kv_page *p) {
    t->pages[index] = p;
    t->addresses[index] = p ? p->memory[0] : NULL;
}

/* Makes *slot, which may be NULL, a page that no other sequence has. */
static gesso_status own_page(kv_cache *c, size_t pool, kv_page **slot, size_t tokens, gesso_error *err) {
    kv_page *shared = *slot;
    if (shared && shared->references == 1) return GESSO_OK;
    kv_page *own = page_take(c, pool);
    if (!own)
        return error_set(err, GESSO_NO_MEMORY, "%s has no room to cache %zu tokens; raise the memory budget",
                         c->be->name, tokens);
    *slot = own;
    if (!shared) return GESSO_OK;
    page_drop(c, shared);
    for (size_t device = 0; device <= c->part_count; device++) {
        const pool_part p = part_of(c, pool, device);
        if (p.page_bytes) TRY(p.be->ops->copy(p.be, own->memory[device], shared->memory[device], p.page_bytes, err));
    }
    return GESSO_OK;
}

gesso_status kv_cache_prepare_pages(kv_cache *c, kv_sequence *s, size_t position, size_t rows, gesso_error *err) {
    const size_t end = div_up(position + rows, PAGE_TOKENS);
    for (size_t kind = 0; kind < CACHE_KINDS; kind++) {
        struct page_table *t = &s->kinds[kind];
        if (!c->page_bytes[kind]) continue;
        if (!table_reserve(t, end)) return error_no_memory(err);
        for (size_t i = size_min(position / PAGE_TOKENS, t->end); i < end; i++) {
            kv_page *p = i < t->end ? t->pages[i] : NULL;
            const gesso_status status =
                own_page(c, i < c->plain_pages ? CACHE_KINDS + kind : kind, &p, position + rows, err);
            table_set(t, i, p);
            if (p) t->end = size_max(t->end, i + 1);
            TRY(status);
        }
    }
    return GESSO_OK;
}

gesso_status kv_cache_prepare(kv_cache *c, kv_sequence *s, size_t position, size_t rows, gesso_error *err) {
    if (kv_cache_is_recurrent(c)) TRY(own_page(c, CACHE_STATES, &s->state, position + rows, err));
    return kv_cache_prepare_pages(c, s, position, rows, err);
}

void kv_cache_attach(const kv_sequence *s, span *to) {
    for (size_t kind = 0; kind < CACHE_KINDS; kind++) to->pages[kind] = s->kinds[kind].addresses;
    to->recurrent_state = s->state ? s->state->memory[0] : NULL;
    to->sequence = s;
}

size_t kv_cache_attach_part(span *s, size_t device, void **table) {
    const kv_sequence *own = s->sequence;
    const size_t count = div_up(s->position + s->rows, PAGE_TOKENS);
    for (size_t kind = 0; kind < CACHE_KINDS; kind++, table += count) {
        if (!s->pages[kind]) continue;
        kv_page *const *pages = own->kinds[kind].pages;
        for (size_t i = 0; i < count; i++) table[i] = pages[i] ? pages[i]->memory[device] : NULL;
        s->pages[kind] = table;
    }
    s->recurrent_state = own->state ? own->state->memory[device] : NULL;
    return CACHE_KINDS * count;
}

static void drop_before(kv_cache *c, struct page_table *t, size_t index) {
    for (; t->first < size_min(index, t->end); t->first++) {
        page_drop(c, t->pages[t->first]);
        table_set(t, t->first, NULL);
    }
}

void kv_cache_trim(kv_cache *c, kv_sequence *s, size_t position) {
    const span next = {.position = position};
    drop_before(c, &s->kinds[CACHE_SLIDING], span_first_key(&next, 0, c->window) / PAGE_TOKENS);
}

gesso_status kv_cache_fork(const kv_sequence *from, size_t length, kv_sequence *to, gesso_error *err) {
    for (size_t kind = 0; kind < CACHE_KINDS; kind++) {
        const struct page_table *source = &from->kinds[kind];
        struct page_table *t = &to->kinds[kind];
        const size_t end = size_min(source->end, div_up(length, PAGE_TOKENS));
        if (!table_reserve(t, end)) return error_no_memory(err);
        t->first = size_min(source->first, end);
        t->end = end;
        for (size_t i = 0; i < end; i++) {
            table_set(t, i, source->pages[i]);
            if (source->pages[i]) source->pages[i]->references++;
        }
    }
    to->state = from->state;
    if (to->state) to->state->references++;
    return GESSO_OK;
}

size_t kv_cache_earliest_position(const kv_cache *c, const kv_sequence *s, size_t length) {
    if (s->state) return length;
    const size_t first_key = s->kinds[CACHE_SLIDING].first * PAGE_TOKENS;
    return first_key ? first_key + c->window - 1 : 0;
}

size_t kv_cache_sequence_bytes(const kv_cache *c, const kv_sequence *s) {
    size_t bytes = s->state ? bytes_of(c, s->state) : 0;
    for (size_t kind = 0; kind < CACHE_KINDS; kind++)
        bytes += kv_cache_range_bytes(c, kind, s->kinds[kind].first, s->kinds[kind].end);
    return bytes;
}

static void page_retain(kv_cache *c, kv_page *p) {
    if (p->retainers++) return;
    c->retained_pages++;
    c->retained_bytes += bytes_of(c, p);
}

static void page_stop_retaining(kv_cache *c, kv_page *p) {
    if (--p->retainers) return;
    c->retained_pages--;
    c->retained_bytes -= bytes_of(c, p);
}

static void for_each_page(kv_cache *c, const kv_sequence *s, void (*visit)(kv_cache *c, kv_page *p)) {
    for (size_t kind = 0; kind < CACHE_KINDS; kind++)
        for (size_t i = s->kinds[kind].first; i < s->kinds[kind].end; i++) visit(c, s->kinds[kind].pages[i]);
    if (s->state) visit(c, s->state);
}

void kv_cache_retain(kv_cache *c, kv_sequence *s) {
    s->retained = true;
    for_each_page(c, s, page_retain);
}

void kv_cache_release(kv_cache *c, kv_sequence *s) {
    if (s->retained) for_each_page(c, s, page_stop_retaining);
    for_each_page(c, s, page_drop);
    for (struct page_table *t = s->kinds; t < s->kinds + CACHE_KINDS; t++) {
        free((void *)t->pages);
        free((void *)t->addresses);
    }
    *s = (kv_sequence){0};
}
