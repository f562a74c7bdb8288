#include "runtime/engine/mounts.h"

#include <stdlib.h>

#include "base/size.h"

#define SEPARATORS "+,"

struct loaded_adapter {
    loaded_adapter *next;
    adapter *adapter;
    uint8_t digest[SHA256_DIGEST_SIZE];
    size_t bytes[DEVICES_MAX];
    size_t references; /* from ids and requests */
};

struct mount {
    mount *next;
    char id[ADAPTER_ID_MAX + 1], folder[PATH_MAX];
    loaded_adapter *weights;
    size_t holds;
    bool is_default;
};

void mounts_init(mount_table *t) {
    *t = (mount_table){0};
    pthread_mutex_init(&t->device, NULL);
    pthread_mutex_init(&t->turn, NULL);
    pthread_mutex_init(&t->mounting, NULL);
    pthread_mutex_init(&t->lock, NULL);
    pthread_cond_init(&t->released, NULL);
}

void mounts_attach(mount_table *t, const model *m, const placement *layout, prefix_cache *prefixes, size_t kept_bytes) {
    t->m = m;
    t->layout = layout;
    t->prefixes = prefixes;
    for (size_t i = 0; i < layout->stage_count; i++)
        t->room[i] = placement_spare_bytes(layout, i) - (i ? 0 : kept_bytes);
}

void mounts_take_device(mount_table *t) {
    pthread_mutex_lock(&t->turn);
    pthread_mutex_lock(&t->device);
    pthread_mutex_unlock(&t->turn);
}

void mounts_leave_device(mount_table *t) { pthread_mutex_unlock(&t->device); }

/* ---- Memory. The caller holds `device`. ---- */

/* Evicts prefixes until the KV cache can give up the bytes. */
static bool take_from_cache(mount_table *t, const size_t bytes[DEVICES_MAX]) {
    while (!kv_cache_give_up(t->prefixes->pages, bytes))
        if (!prefix_cache_evict(t->prefixes)) return false;
    for (size_t i = 0; i < DEVICES_MAX; i++) t->room[i] -= bytes[i];
    return true;
}

static void return_to_cache(mount_table *t, const size_t bytes[DEVICES_MAX]) {
    kv_cache_take_back(t->prefixes->pages, bytes);
    for (size_t i = 0; i < DEVICES_MAX; i++) t->room[i] += bytes[i];
}

/* Preemption lets the requests take turns in a smaller KV cache, as long as each would fit there alone. */
static gesso_status borrow_from_cache(mount_table *t, const size_t bytes[DEVICES_MAX], gesso_error *err) {
    for (size_t i = 0; i < t->layout->stage_count; i++) {
        const size_t room = t->room[i] + (i ? 0 : t->lent);
        if (bytes[i] > room)
            return error_set(err, GESSO_INVALID,
                             "the adapter needs %.3g MB on %s, but the memory budget has %.3g MB left beside a context "
                             "of %zu tokens; unmount one, lower the context, or load it with the model",
                             (double)bytes[i] / 1e6, t->layout->stages[i].be->name, (double)room / 1e6,
                             t->layout->context);
    }
    if (bytes[0] > t->room[0])
        return error_set(err, GESSO_BUSY, "a job has the memory that the adapter needs; try again when it has ended");
    if (take_from_cache(t, bytes)) return GESSO_OK;
    return error_set(err, GESSO_NO_MEMORY, "running requests have the memory that the adapter needs; try again");
}

void mounts_free_unused(mount_table *t) {
    pthread_mutex_lock(&t->lock);
    for (loaded_adapter **link = &t->loaded, *w; (w = *link);) {
        if (w->references) {
            link = &w->next;
            continue;
        }
        *link = w->next;
        return_to_cache(t, w->bytes);
        adapter_free(w->adapter);
        free(w);
    }
    pthread_mutex_unlock(&t->lock);
}

/* ---- The table ---- */

static void take_device_and_free_unused(mount_table *t) {
    mounts_take_device(t);
    mounts_free_unused(t);
    mounts_leave_device(t);
}

void mounts_destroy(mount_table *t) {
    for (mount *entry; (entry = t->first);) {
        t->first = entry->next;
        entry->weights->references--;
        free(entry);
    }
    mounts_free_unused(t);
    pthread_cond_destroy(&t->released);
    pthread_mutex_destroy(&t->lock);
    pthread_mutex_destroy(&t->mounting);
    pthread_mutex_destroy(&t->turn);
    pthread_mutex_destroy(&t->device);
}

/* Returns the link to the mount with this id, or the link that ends the list. The caller holds the lock. */
static mount **find(mount_table *t, const char *id, size_t length) {
    mount **link = &t->first;
    while (*link && (strlen((*link)->id) != length || memcmp((*link)->id, id, length) != 0)) link = &(*link)->next;
    return link;
}

/* ---- Loading ---- */

static void count_bytes(const mount_table *t, loaded_adapter *w) {
    size_t by_layer[LAYERS_MAX] = {0};
    adapter_count_bytes(w->adapter, t->m, by_layer);
    for (size_t i = 0; i < t->layout->stage_count; i++) w->bytes[i] = stage_sum(&t->layout->stages[i], by_layer);
}

/* Takes over the open adapter. Its values are read once their memory is set aside, and meanwhile the passes go on. */
static gesso_status load(mount_table *t, loaded_adapter wanted, loaded_adapter **out, gesso_error *err) {
    loaded_adapter *w = malloc(sizeof *w);
    mounts_take_device(t);
    gesso_status status = w ? borrow_from_cache(t, wanted.bytes, err) : error_no_memory(err);
    mounts_leave_device(t);
    if (status != GESSO_OK) {
        adapter_free(wanted.adapter);
        free(w);
        return status;
    }
    status = adapter_read_values(wanted.adapter, err);
    mounts_take_device(t);
    if (status == GESSO_OK) status = adapter_load(wanted.adapter, t->m, err);
    pthread_mutex_lock(&t->lock);
    wanted.adapter->deltas.serial = ++t->last_serial;
    wanted.references = status == GESSO_OK; /* or else mounts_free_unused gives the memory back */
    wanted.next = t->loaded;
    *w = wanted;
    *out = t->loaded = w;
    pthread_mutex_unlock(&t->lock);
    mounts_leave_device(t);
    return status;
}

/* On success the caller has a reference to the weights that are in the folder now. */
static gesso_status read_weights(mount_table *t, const char *folder, loaded_adapter **out, gesso_error *err) {
    loaded_adapter wanted = {0};
    TRY(adapter_open(t->m, folder, &wanted.adapter, err));
    adapter_digest(wanted.adapter, wanted.digest);
    count_bytes(t, &wanted);
    pthread_mutex_lock(&t->lock);
    loaded_adapter *same = t->loaded;
    while (same && (!same->references || memcmp(same->digest, wanted.digest, sizeof wanted.digest) != 0))
        same = same->next;
    if (same) same->references++;
    pthread_mutex_unlock(&t->lock);
    if (!same) return load(t, wanted, out, err);
    adapter_free(wanted.adapter);
    *out = same;
    return GESSO_OK;
}

/* ---- Lending ---- */

size_t mounts_lend(mount_table *t, size_t bytes) {
    const kv_cache *pages = t->prefixes->pages;
    mounts_take_device(t);
    return_to_cache(t, (size_t[DEVICES_MAX]){t->lent});
    bytes = size_min(bytes, t->room[0]);
    while (!take_from_cache(t, (size_t[DEVICES_MAX]){bytes}))
        bytes = pages->budget - pages->held_bytes; /* running requests have the rest */
    t->lent = bytes;
    mounts_leave_device(t);
    return bytes;
}

/* ---- Mounting ---- */

static gesso_status check_free(mount_table *t, const mount *entry, gesso_error *err) {
    pthread_mutex_lock(&t->lock);
    const mount *old = *find(t, entry->id, strlen(entry->id));
    const gesso_status status =
        !old || strcmp(old->folder, entry->folder) == 0
            ? GESSO_OK
            : error_set(err, GESSO_CONFLICT, "the adapter \"%s\" is already mounted, from %s", old->id, old->folder);
    pthread_mutex_unlock(&t->lock);
    return status;
}

/* The caller holds `mounting`. An id that is mounted already gets the new weights; its running requests keep the old.
 */
static gesso_status add(mount_table *t, const mount *wanted, gesso_error *err) {
    loaded_adapter *weights = NULL;
    TRY(check_free(t, wanted, err));
    TRY(read_weights(t, wanted->folder, &weights, err));
    pthread_mutex_lock(&t->lock);
    mount **link = find(t, wanted->id, strlen(wanted->id));
    if (*link)
        (*link)->weights->references--;
    else if ((*link = malloc(sizeof **link)))
        **link = *wanted;
    const bool added = *link != NULL;
    if (added)
        (*link)->weights = weights;
    else
        weights->references--;
    pthread_mutex_unlock(&t->lock);
    return added ? GESSO_OK : error_no_memory(err);
}

gesso_status mounts_add(mount_table *t, const char *id, const char *folder, bool is_default, gesso_error *err) {
    if (!id || !*id || strlen(id) > ADAPTER_ID_MAX || strpbrk(id, SEPARATORS) || strcmp(id, "none") == 0)
        return error_set(err, GESSO_INVALID, "an adapter's id has 1 to %d bytes and no + or comma, and is not \"none\"",
                         ADAPTER_ID_MAX);
    if (!folder || !path_is_folder(folder))
        return error_set(err, GESSO_NOT_FOUND, "there is no adapter folder %s", folder ? folder : "");
    mount wanted = {.is_default = is_default};
    snprintf(wanted.id, sizeof wanted.id, "%s", id);
    if (!realpath(folder, wanted.folder)) return error_from_errno(err, "open", folder);
    pthread_mutex_lock(&t->mounting);
    const gesso_status status = add(t, &wanted, err);
    take_device_and_free_unused(t);
    pthread_mutex_unlock(&t->mounting);
    return status;
}

/* Called before any other thread has the table. */
static void name_after_folder(mount_table *t, const char *folder, char id[ADAPTER_ID_MAX + 1]) {
    char whole[PATH_MAX];
    const char *name = realpath(folder, whole) ? strrchr(whole, '/') + 1 : "";
    const int length =
        snprintf(id, ADAPTER_ID_MAX + 1, "%.100s", *name && strcmp(name, "none") != 0 ? name : "adapter");
    for (char *c; (c = strpbrk(id, SEPARATORS));) *c = '_';
    for (int number = 2; *find(t, id, strlen(id)); number++) snprintf(id + length, 16, "-%d", number);
}

gesso_status mounts_add_defaults(mount_table *t, const char *const *folders, size_t count, gesso_error *err) {
    for (size_t i = 0; i < count; i++) {
        char id[ADAPTER_ID_MAX + 1];
        name_after_folder(t, folders[i], id);
        TRY(mounts_add(t, id, folders[i], true, err));
    }
    return GESSO_OK;
}

gesso_status mounts_remove(mount_table *t, const char *id, gesso_error *err) {
    pthread_mutex_lock(&t->lock);
    mount **link = find(t, id, id ? strlen(id) : 0), *entry = *link;
    if (entry) *link = entry->next;
    while (entry && entry->holds) pthread_cond_wait(&t->released, &t->lock);
    if (entry) entry->weights->references--;
    pthread_mutex_unlock(&t->lock);
    if (!entry) return error_set(err, GESSO_NOT_FOUND, "no adapter \"%.128s\" is mounted", id ? id : "");
    free(entry);
    take_device_and_free_unused(t);
    return GESSO_OK;
}

gesso_status mounts_list(mount_table *t, gesso_adapter_info ***out, size_t *count, gesso_error *err) {
    typedef struct {
        gesso_adapter_info info;
        mount copy; /* for its strings */
    } listed;
    pthread_mutex_lock(&t->lock);
    *count = 0;
    for (const mount *entry = t->first; entry; entry = entry->next) ++*count;
    gesso_adapter_info **list = *out = (gesso_adapter_info **)malloc(*count * (sizeof *list + sizeof(listed)) + 1);
    listed *to = list ? (listed *)(list + *count) : NULL;
    for (const mount *entry = t->first; to && entry; entry = entry->next, to++) {
        const adapter *a = entry->weights->adapter;
        to->copy = *entry;
        to->info = (gesso_adapter_info){to->copy.id,   to->copy.folder, a->rank,          a->scale,
                                        a->file_bytes, a->modules,      entry->is_default};
        *list++ = &to->info;
    }
    pthread_mutex_unlock(&t->lock);
    if (!*out) *count = 0;
    return *out ? GESSO_OK : error_no_memory(err);
}

/* ---- Choosing ---- */

static void push(adapter_stack *stack, mount *entry) {
    stack->mounts[stack->count] = entry;
    stack->weights[stack->count] = entry->weights;
    stack->deltas[stack->count++] = &entry->weights->adapter->deltas;
}

/* The caller holds the lock. */
static gesso_status resolve(mount_table *t, const char *choice, adapter_stack *out, gesso_error *err) {
    for (mount *entry = t->first; !choice && entry; entry = entry->next)
        if (entry->is_default) push(out, entry);
    if (!choice || strcmp(choice, "none") == 0) return GESSO_OK;
    for (const char *id = choice;; id++) {
        const size_t length = strcspn(id, SEPARATORS);
        mount *entry = *find(t, id, length);
        if (!entry)
            return error_set(err, GESSO_INVALID, "no adapter \"%.*s\" is mounted",
                             (int)size_min(length, ADAPTER_ID_MAX), id);
        if (out->count == ADAPTER_STACK_MAX)
            return error_set(err, GESSO_INVALID, "at most %d adapters can be stacked", ADAPTER_STACK_MAX);
        push(out, entry);
        if (!*(id += length)) return GESSO_OK;
    }
}

gesso_status mounts_choose(mount_table *t, const char *choice, adapter_stack *out, gesso_error *err) {
    pthread_mutex_lock(&t->lock);
    const gesso_status status = resolve(t, choice, out, err);
    if (status != GESSO_OK) out->count = 0;
    for (size_t i = 0; i < out->count; i++) {
        out->mounts[i]->holds++;
        out->weights[i]->references++;
    }
    pthread_mutex_unlock(&t->lock);
    return status;
}

void mounts_release(mount_table *t, adapter_stack *stack) {
    if (!stack->count) return;
    pthread_mutex_lock(&t->lock);
    while (stack->count) {
        stack->mounts[--stack->count]->holds--;
        stack->weights[stack->count]->references--;
    }
    pthread_cond_broadcast(&t->released);
    pthread_mutex_unlock(&t->lock);
}
