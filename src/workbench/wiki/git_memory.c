#include "workbench/wiki/git_memory.h"

#include <git2/sys/odb_backend.h>
#include <sys/stat.h>

#include "base/account.h"
#include "base/folder.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/wiki/git_allocator.h"

/* Of the whole process. By default libgit2 would keep 256 MiB of objects, and map 8 GiB of packs. */
enum { OBJECT_CACHE_BYTES = 1 << 20, PACK_WINDOW_BYTES = 256 << 10, MAPPED_PACK_BYTES = 2 << 20 };

enum {
    DELTA_CACHE_BYTES = 16 << 20, /* of each pack's objects, as the bases of deltas. libgit2 has no option for it */
    FEW_PACKS = 4,                /* a diff reads two large trees and two files, each of which may fill a cache */
};

enum {
    PACK_INDEX_COPIES = 6, /* an object has 28 bytes there, 28 in two lists, and about 100 as an entry of the cache */
    INDEX_COPIES = 5,      /* a commit holds two indexes and a tree, which take about 3.4 times the index's file */
    ADDED_FILE_BYTES = 512,
    WALK_STEP_BYTES = 128, /* a walk takes two steps a commit, and holds about 165 bytes for it */
    DIFF_COPIES = 4,       /* of each version: as it is unpacked, as a blob, and in the patch's growing text */
    DIFF_LINE_BYTES = 192, /* xdiff's records and the patch's take about 140 */
};

static int charge(size_t bytes) { return account_charge(bytes) ? 0 : GIT_MEMORY_DENIED; }

void git_memory_start(void) {
    git_allocator_install();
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
    if (bytes <= GIT_CACHED_BYTES_MAX) total->bytes += bytes;
    return !code && total->bytes >= DELTA_CACHE_BYTES ? GIT_ITEROVER : code;
}

/* A pull can leave dozens of small packs, so each is charged only for the objects that it has. */
static size_t delta_cache_bytes(const char *pack_index) {
    pack_total total = {0};
    git_odb_backend *pack = NULL;
    int code = git_odb_new(&total.objects);
    if (!code) code = git_odb_backend_one_pack(&pack, pack_index);
    if (!code && (code = git_odb_add_backend(total.objects, pack, 1))) pack->free(pack);
    if (!code) code = git_odb_foreach(total.objects, add_object, &total);
    git_odb_free(total.objects);
    /* A pack that cannot be read may be one that `git gc` has just replaced. It is charged as a full one. */
    return code ? DELTA_CACHE_BYTES : total.bytes;
}

gesso_status git_memory_for_reading(git_repository *repo, git_reading reads, gesso_error *err) {
    if (!account_current()) return GESSO_OK;
    const size_t enough = reads == READS_FEW_TREES ? (size_t)FEW_PACKS * DELTA_CACHE_BYTES : SIZE_MAX;
    char folder[PATH_MAX], path[PATH_MAX];
    name_list files = {0};
    size_t packs = 0, cached = 0;
    TRY(path_join(folder, git_repository_commondir(repo), "objects/pack", err));
    gesso_status status = folder_list(folder, &files, err);
    for (size_t i = 0; status == GESSO_OK && i < files.count; i++) {
        struct stat index;
        status = path_join(path, folder, files.names[i], err);
        if (status != GESSO_OK || !text_ends_with(path, ".idx") || stat(path, &index) != 0) continue;
        packs++;
        if (!account_charge(PACK_INDEX_COPIES * (size_t)index.st_size))
            status = error_no_memory(err);
        else if (cached < enough)
            cached = size_min(cached + delta_cache_bytes(path), enough);
    }
    name_list_free(&files);
    TRY(status);
    const size_t most = ledger_statistics(account_ledger(account_current())).most_for_one;
    if (packs > 1 && cached > most)
        return error_set(err, GESSO_INVALID,
                         "the wiki's %zu packs need more than the %zu MiB of memory that a request may take; run "
                         "`git gc` in it, or raise --request-memory",
                         packs, most >> 20);
    return account_charge(cached) ? GESSO_OK : error_no_memory(err);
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

gesso_status git_memory_for_index(git_repository *repo, gesso_error *err) {
    char path[PATH_MAX];
    struct stat index;
    TRY(path_join(path, git_repository_path(repo), "index", err));
    const size_t bytes = stat(path, &index) == 0 ? (size_t)index.st_size : 0;
    return account_charge(INDEX_COPIES * bytes) ? GESSO_OK : error_no_memory(err);
}

int git_memory_for_added_files(size_t count) { return charge(count * ADDED_FILE_BYTES); }
