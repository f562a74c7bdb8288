#include "engine/mounts.h"

#include <stdlib.h>

#include "base/size.h"

#define SEPARATORS "+,"

struct mount {
    mount *next;
    char id[ADAPTER_ID_MAX + 1], folder[PATH_MAX];
    adapter *adapter;
    size_t holds;
    bool is_default;
};

void mounts_init(mount_table *t) {
    *t = (mount_table){0};
    pthread_mutex_init(&t->device, NULL);
    pthread_mutex_init(&t->turn, NULL);
    pthread_mutex_init(&t->lock, NULL);
    pthread_cond_init(&t->released, NULL);
}

void mounts_take_device(mount_table *t) {
    pthread_mutex_lock(&t->turn);
    pthread_mutex_lock(&t->device);
    pthread_mutex_unlock(&t->turn);
}

void mounts_leave_device(mount_table *t) { pthread_mutex_unlock(&t->device); }

static void mount_free(mount_table *t, mount *entry) {
    mounts_take_device(t);
    adapter_free(entry->adapter);
    mounts_leave_device(t);
    free(entry);
}

void mounts_destroy(mount_table *t) {
    for (mount *entry; (entry = t->first);) {
        t->first = entry->next;
        mount_free(t, entry);
    }
    pthread_cond_destroy(&t->released);
    pthread_mutex_destroy(&t->lock);
    pthread_mutex_destroy(&t->turn);
    pthread_mutex_destroy(&t->device);
}

/* Under the lock: the link to the mount with this id, or the one that ends the list. */
static mount **find(mount_table *t, const char *id, size_t length) {
    mount **link = &t->first;
    while (*link && (strlen((*link)->id) != length || memcmp((*link)->id, id, length) != 0)) link = &(*link)->next;
    return link;
}

/* ---- Mounting ---- */

/* Under the lock. An id that is mounted from the same folder is no conflict. */
static gesso_status check_free(mount_table *t, const mount *entry, bool *present, gesso_error *err) {
    const mount *old = *find(t, entry->id, strlen(entry->id));
    *present = old != NULL;
    if (!old || strcmp(old->folder, entry->folder) == 0) return GESSO_OK;
    return error_set(err, GESSO_CONFLICT, "the adapter \"%s\" is already mounted, from %s", old->id, old->folder);
}

/* The table takes the entry, unless this fails or finds it present. */
static gesso_status add(mount_table *t, mount *entry, bool *present, gesso_error *err) {
    pthread_mutex_lock(&t->lock);
    gesso_status status = check_free(t, entry, present, err);
    pthread_mutex_unlock(&t->lock);
    if (*present) return status;

    TRY(adapter_read(t->m, entry->folder, &entry->adapter, err));
    mounts_take_device(t);
    status = adapter_load(entry->adapter, t->m, err);
    mounts_leave_device(t);
    TRY(status);

    pthread_mutex_lock(&t->lock);
    status = check_free(t, entry, present, err); /* another thread may have been quicker */
    entry->adapter->terms.serial = ++t->last_serial;
    if (!*present) *find(t, entry->id, strlen(entry->id)) = entry;
    pthread_mutex_unlock(&t->lock);
    return status;
}

static gesso_status add_named(mount_table *t, const char *id, const char *folder, bool is_default, gesso_error *err) {
    if (!id || !*id || strlen(id) > ADAPTER_ID_MAX || strpbrk(id, SEPARATORS) || strcmp(id, "none") == 0)
        return error_set(err, GESSO_INVALID, "an adapter's id has 1 to %d bytes and no + or comma, and is not \"none\"",
                         ADAPTER_ID_MAX);
    if (!folder || !path_is_folder(folder))
        return error_set(err, GESSO_NOT_FOUND, "there is no adapter folder %s", folder ? folder : "");
    mount *entry = calloc(1, sizeof *entry);
    if (!entry) return error_no_memory(err);
    snprintf(entry->id, sizeof entry->id, "%s", id);
    entry->is_default = is_default;
    bool present = false;
    const gesso_status status =
        realpath(folder, entry->folder) ? add(t, entry, &present, err) : error_from_errno(err, "open", folder);
    if (status != GESSO_OK || present) mount_free(t, entry);
    return status;
}

gesso_status mounts_add(mount_table *t, const char *id, const char *folder, gesso_error *err) {
    return add_named(t, id, folder, false, err);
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
    if (count > ADAPTER_STACK_MAX)
        return error_set(err, GESSO_INVALID, "at most %d adapters can be stacked", ADAPTER_STACK_MAX);
    for (size_t i = 0; i < count; i++) {
        char id[ADAPTER_ID_MAX + 1];
        if (!folders || !folders[i]) return error_set(err, GESSO_INVALID, "an adapter's folder is NULL");
        name_after_folder(t, folders[i], id);
        TRY(add_named(t, id, folders[i], true, err));
    }
    return GESSO_OK;
}

gesso_status mounts_remove(mount_table *t, const char *id, gesso_error *err) {
    pthread_mutex_lock(&t->lock);
    mount **link = find(t, id, id ? strlen(id) : 0), *entry = *link;
    if (entry) *link = entry->next;
    while (entry && entry->holds) pthread_cond_wait(&t->released, &t->lock);
    pthread_mutex_unlock(&t->lock);
    if (!entry) return error_set(err, GESSO_NOT_FOUND, "no adapter \"%.128s\" is mounted", id ? id : "");
    mount_free(t, entry);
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
        const adapter *a = entry->adapter;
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
    stack->terms[stack->count++] = &entry->adapter->terms;
}

/* Under the lock. */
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
    for (size_t i = 0; i < out->count; i++) out->mounts[i]->holds++;
    pthread_mutex_unlock(&t->lock);
    return status;
}

void mounts_release(mount_table *t, adapter_stack *stack) {
    if (!stack->count) return;
    pthread_mutex_lock(&t->lock);
    while (stack->count) stack->mounts[--stack->count]->holds--;
    pthread_cond_broadcast(&t->released);
    pthread_mutex_unlock(&t->lock);
}
