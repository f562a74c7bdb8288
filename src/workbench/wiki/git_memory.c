#include "workbench/wiki/git_memory.h"

#include <git2/sys/odb_backend.h>
#include <sys/stat.h>

#include "base/account.h"
#include "base/folder.h"
#include "base/size.h"
#include "base/text.h"

/* Of the whole process. By default libgit2 would keep 256 MiB of objects, and map 8 GiB of packs. */
enum { OBJECT_CACHE_BYTES = 1 << 20, PACK_WINDOW_BYTES = 256 << 10, MAPPED_PACK_BYTES = 2 << 20 };

/* libgit2 has no option for these: what it keeps of each pack's objects, as the bases of deltas. */
enum { DELTA_CACHE_BYTES = 16 << 20, LARGEST_CACHED_BASE = 1 << 20 };

enum {
    PACK_INDEX_COPIES = 6, /* an object has 28 bytes there, 28 in two lists, and about 100 as an entry of the cache */
    INDEX_COPIES = 5,      /* a commit holds two indexes and a tree, which take about 3.4 times the index's file */
    ADDED_FILE_BYTES = 512,
    FILTER_COPIES = 4,     /* of a file whose line ends are converted: as read, converted and compressed, with slack */
    WALK_STEP_BYTES = 128, /* a walk takes two steps a commit, and holds about 165 bytes for it */
    DIFF_COPIES = 4,       /* of each version: as it is unpacked, as a blob, and in the patch's growing text */
    DIFF_LINE_BYTES = 192, /* xdiff's records and the patch's take about 140 */
};

static int charge(size_t bytes) { return account_charge(bytes) ? 0 : GIT_MEMORY_DENIED; }

/* False if there is no such file. */
static bool stat_in(const char *folder, const char *name, struct stat *out) {
    char path[PATH_MAX];
    return path_join(path, folder, name, NULL) == GESSO_OK && lstat(path, out) == 0;
}

void git_memory_limit_caches(void) {
    git_libgit2_opts(GIT_OPT_SET_CACHE_MAX_SIZE, (ssize_t)OBJECT_CACHE_BYTES);
    git_libgit2_opts(GIT_OPT_SET_MWINDOW_SIZE, (size_t)PACK_WINDOW_BYTES);
    git_libgit2_opts(GIT_OPT_SET_MWINDOW_MAPPED_LIMIT, (size_t)MAPPED_PACK_BYTES);
}

/* ---- Packs ---- */

typedef struct {
    git_odb *objects;
    size_t bytes;
} pack_total;

static int add_object(const git_oid *id, void *context) {
    pack_total *total = context;
    git_object_t type;
    size_t bytes = 0;
    const int code = git_odb_read_header(&bytes, &type, total->objects, id);
    if (bytes <= LARGEST_CACHED_BASE) total->bytes += bytes;
    return !code && total->bytes >= DELTA_CACHE_BYTES ? GIT_ITEROVER : code;
}

/* A pull can leave dozens of small packs, so each is charged only for the objects that it has. */
static int charge_for_delta_cache(const char *pack_index) {
    pack_total total = {0};
    git_odb_backend *pack = NULL;
    int code = git_odb_new(&total.objects);
    if (!code) code = git_odb_backend_one_pack(&pack, pack_index);
    if (!code && (code = git_odb_add_backend(total.objects, pack, 1))) pack->free(pack);
    if (!code) code = git_odb_foreach(total.objects, add_object, &total);
    git_odb_free(total.objects);
    /* A pack that cannot be read may be one that `git gc` has just replaced. It is charged as a full one. */
    return charge(code ? DELTA_CACHE_BYTES : total.bytes);
}

int git_memory_for_reading(git_repository *repo) {
    if (!account_current()) return 0;
    char folder[PATH_MAX], path[PATH_MAX];
    name_list files = {0};
    gesso_status status = path_join(folder, git_repository_commondir(repo), "objects/pack", NULL);
    if (status == GESSO_OK) status = folder_list(folder, &files, NULL);
    int code = status == GESSO_NO_MEMORY ? GIT_MEMORY_DENIED : 0;
    for (size_t i = 0; !code && i < files.count; i++) {
        struct stat index;
        if (!text_ends_with(files.names[i], ".idx") || path_join(path, folder, files.names[i], NULL) != GESSO_OK ||
            stat(path, &index) != 0)
            continue;
        if (!(code = charge(PACK_INDEX_COPIES * (size_t)index.st_size))) code = charge_for_delta_cache(path);
    }
    name_list_free(&files);
    return code;
}

/* ---- Walks and diffs ---- */

/* A sorted walk loads the whole history before it gives a commit. Hiding the rest is the only way to stop that. */
int git_memory_hide_if_denied(const git_oid *commit, void *context) {
    walk_charges *charges = context;
    (void)commit;
    charges->denied = !account_charge(WALK_STEP_BYTES);
    if (!charges->denied) charges->bytes += WALK_STEP_BYTES;
    return charges->denied;
}

int git_memory_load_for_diff(git_repository *repo, const git_oid *id, git_blob **out) {
    git_odb *objects = NULL;
    git_object_t type;
    size_t bytes = 0, lines = 1;
    int code = git_repository_odb(&objects, repo);
    if (!code) code = git_odb_read_header(&bytes, &type, objects, id);
    git_odb_free(objects);
    if (!code) code = charge(DIFF_COPIES * bytes);
    if (!code) code = git_blob_lookup(out, repo, id);
    if (code) return code;
    const char *text = git_blob_rawcontent(*out);
    for (size_t i = 0; i < bytes; i++) lines += text[i] == '\n';
    return charge(DIFF_LINE_BYTES * lines);
}

/* ---- The index ---- */

int git_memory_for_index(git_repository *repo) {
    struct stat index;
    return stat_in(git_repository_path(repo), "index", &index) ? charge(INDEX_COPIES * (size_t)index.st_size) : 0;
}

typedef struct {
    git_repository *repo;
    size_t largest; /* of the files that are read whole, which is done one at a time */
} addition;

/* A file is streamed, unless core.autocrlf or an attribute gives it a filter. */
static int charge_if_filtered(addition *a, const char *path, const struct stat *file) {
    const size_t bytes = (size_t)file->st_size;
    if (bytes <= a->largest) return 0;
    git_filter_list *filters = NULL;
    int code = git_filter_list_load(&filters, a->repo, NULL, path, GIT_FILTER_TO_ODB, GIT_FILTER_DEFAULT);
    if (filters && !(code = charge(FILTER_COPIES * (bytes - a->largest)))) a->largest = bytes;
    git_filter_list_free(filters);
    return code;
}

static int charge_for_added_file(const char *path, const char *pattern, void *context) {
    addition *a = context;
    struct stat file;
    (void)pattern;
    const int code = charge(ADDED_FILE_BYTES);
    return code || !stat_in(git_repository_workdir(a->repo), path, &file) ? code : charge_if_filtered(a, path, &file);
}

int git_memory_add_all(git_repository *repo, git_index *index) {
    addition a = {.repo = repo};
    int code = 0;
    /* A file that has been touched is hashed to see whether it has changed, with no callback before that. */
    for (size_t i = 0; !code && account_current() && i < git_index_entrycount(index); i++) {
        const git_index_entry *entry = git_index_get_byindex(index, i);
        struct stat file;
        if (stat_in(git_repository_workdir(repo), entry->path, &file) && file.st_ctime != entry->ctime.seconds)
            code = charge_if_filtered(&a, entry->path, &file);
    }
    if (!code) code = git_index_add_all(index, &(git_strarray){0}, GIT_INDEX_ADD_DEFAULT, charge_for_added_file, &a);
    account_credit(FILTER_COPIES * a.largest);
    return code;
}
