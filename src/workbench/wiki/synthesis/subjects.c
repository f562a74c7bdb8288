#include "workbench/wiki/synthesis/subjects.h"

#include "workbench/wiki/names.h"

enum { CHUNKS_FOR_AN_ARTICLE = 2 };

static bool add_subject(subject_list *r, page *p, slice title, const char *stem) {
    if (!ARRAY_RESERVE(r->items, r->capacity, r->count + 1)) return false;
    subject *s = &r->items[r->count++];
    *s = (subject){.page = p, .keys = json_object(), .chunks = json_object(), .pending = json_array()};
    buffer_append(&s->title, title.text, title.length);
    buffer_append_string(&s->stem, stem);
    return !s->title.failed && !s->stem.failed && s->keys && s->chunks && s->pending;
}

/* A name's key belongs to the first subject that claims it. Later subjects still list the key, since chunks that were
 * folded into them may be recorded under it. */
static bool claim(subject_list *r, size_t index, slice name) {
    buffer key = {0};
    append_key(&key, name.text, name.length);
    bool whole = !key.failed;
    if (whole && key.length)
        whole = !json_object_set_new(r->items[index].keys, key.data, json_true()) &&
                (json_object_get(r->owners, key.data) ||
                 !json_object_set_new(r->owners, key.data, json_integer((json_int_t)index)));
    buffer_free(&key);
    return whole;
}

static gesso_status add_articles(subject_list *r, wiki *w, gesso_error *err) {
    for (size_t i = 0; i < w->article_count; i++) {
        page *p = &w->pages[i];
        TRY(page_parse(w, p, err));
        const slice title = p->parsed.h1.end ? p->parsed.lines[p->parsed.h1.first].title : slice_of(p->name);
        if (!add_subject(r, p, title, p->name) || !claim(r, i, title) || !claim(r, i, slice_of(p->name)))
            return error_no_memory(err);
    }
    for (size_t i = 0; i < w->article_count; i++)
        for (slice rest = article_field(&w->pages[i].parsed, "aliases"); rest.length;)
            if (!claim(r, i, slice_trimmed(slice_next(&rest, ',')))) return error_no_memory(err);
    return GESSO_OK;
}

/* Two names that would make one stem are one subject, so a new article never takes another's file. */
static bool adopt(subject_list *r, slice name) {
    buffer stem = {0}, key = {0};
    append_stem(&stem, name.text, name.length);
    append_key(&key, buffer_text(&stem), stem.length);
    const json_t *owner = json_object_get(r->owners, buffer_text(&key));
    const size_t index = owner ? (size_t)json_integer_value(owner) : r->count;
    bool whole = !stem.failed && !key.failed;
    if (whole && key.length)
        whole = (owner || add_subject(r, NULL, name, stem.data)) && claim(r, index, name) &&
                claim(r, index, slice_of(stem.data));
    buffer_free(&stem);
    buffer_free(&key);
    return whole;
}

static bool is_folded(const subject *s, const json_t *mention) {
    const json_t *key;
    size_t i;
    json_array_foreach (json_member(mention, "folded_json"), i, key)
        if (json_is_string(key) && json_object_get(s->keys, json_string_value(key))) return true;
    return false;
}

static bool add_mentions(subject_list *r, const json_t *mentions, int64_t since_ms) {
    json_t *mention;
    size_t i;
    json_array_foreach (mentions, i, mention)
        if (!json_object_get(r->owners, json_text(mention, "key")) && !adopt(r, slice_of(json_text(mention, "name"))))
            return false;
    json_array_foreach (mentions, i, mention) {
        const json_t *owner = json_object_get(r->owners, json_text(mention, "key"));
        const subject *s = owner ? &r->items[json_integer_value(owner)] : NULL;
        if (!s || json_object_get(s->chunks, json_text(mention, "id"))) continue;
        if (json_object_set_new(s->chunks, json_text(mention, "id"), json_true()) != 0) return false;
        if (json_number(mention, "ts") >= since_ms && !is_folded(s, mention) && json_array_append(s->pending, mention))
            return false;
    }
    for (i = 0; i < r->count; i++)
        if (!r->items[i].page && json_object_size(r->items[i].chunks) < CHUNKS_FOR_AN_ARTICLE)
            json_array_clear(r->items[i].pending);
    return true;
}

gesso_status subjects_find(const synthesis_state *state, wiki *w, subject_list *out, gesso_error *err) {
    json_t *mentions = NULL;
    *out = (subject_list){.owners = json_object()};
    TRY(add_articles(out, w, err));
    TRY(state_mentions(state, &mentions, err));
    const bool whole = add_mentions(out, mentions, state->since_ms);
    json_decref(mentions);
    return whole ? GESSO_OK : error_no_memory(err);
}

void subjects_free(subject_list *r) {
    for (size_t i = 0; i < r->count; i++) {
        subject *s = &r->items[i];
        buffer_free(&s->title);
        buffer_free(&s->stem);
        json_decref(s->keys);
        json_decref(s->chunks);
        json_decref(s->pending);
    }
    ARRAY_FREE(r->items, r->capacity);
    json_decref(r->owners);
    *r = (subject_list){0};
}
