#include "workbench/wiki/git_memory.h"

#include <git2/sys/odb_backend.h>
#include <sys/stat.h>

#include "base/account.h"
#include "base/folder.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/wiki/git_pack.h"

/* Of the whole process. By default libgit2 would keep 256 MiB of objects, and map 8 GiB of packs. */
enum { OBJECT_CACHE_BYTES = 1 << 20, PACK_WINDOW_BYTES = 256 << 10, MAPPED_PACK_BYTES = 2 << 20 };

enum {
    DELTA_CACHE_BYTES = 16 << 20, /* of each pack's objects, as the bases of deltas. libgit2 has no option for it */
    LARGEST_CACHED_BASE = 1 << 20,
    FEW_PACKS = 4, /* a diff reads two large trees and two files, each of which may fill a cache */
};

enum {
    PACK_INDEX_COPIES = 6, /* an object has 28 bytes there, 28 in two lists, and about 100 as an entry of the cache */
    INDEX_COPIES = 5,      /* a commit holds two indexes and a tree, which take about 3.4 times the index's file */
    ADDED_FILE_BYTES = 512,
    FILTER_COPIES = 3,     /* of a file whose line ends are converted: as read, converted and compressed */
    CHAIN_COPIES = 2,      /* a base, and what a delta makes of it */
    WALK_STEP_BYTES = 128, /* a walk takes two steps a commit, and holds about 165 bytes for it */
    DIFF_COPIES = 4,       /* of each version: as it is unpacked, as a blob, and in the patch's growing text */
    DIFF_LINE_BYTES = 192, /* xdiff's records and the patch's take about 140 */
};

static int charge(size_t bytes) { return account_charge(bytes) ? 0 : GIT_MEMORY_DENIED; }

static size_t most_for_request(void) { return ledger_statistics(account_ledger(account_current())).most_for_one; }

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

/* The paths of the packs' indexes. Free the list either way. */
static gesso_status list_packs(git_repository *repo, name_list *out, gesso_error *err) {
    char folder[PATH_MAX], path[PATH_MAX];
    name_list files = {0};
    TRY(path_join(folder, git_repository_commondir(repo), "objects/pack", err));
    gesso_status status = folder_list(folder, &files, err);
    for (size_t i = 0; status == GESSO_OK && i < files.count; i++) {
        status = path_join(path, folder, files.names[i], err);
        if (status == GESSO_OK && text_ends_with(path, ".idx") && !name_list_add(out, path))
            status = error_no_memory(err);
    }
    name_list_free(&files);
    return status;
}

static gesso_status charge_for_packs(const name_list *packs, size_t enough, gesso_error *err) {
    size_t cached = 0;
    for (size_t i = 0; i < packs->count; i++) {
        struct stat index;
        if (stat(packs->names[i], &index) != 0) continue;
        if (!account_charge(PACK_INDEX_COPIES * (size_t)index.st_size)) return error_no_memory(err);
        if (cached < enough) cached = size_min(cached + delta_cache_bytes(packs->names[i]), enough);
    }
    if (packs->count > 1 && cached > most_for_request())
        return error_set(err, GESSO_INVALID,
                         "the wiki's %zu packs need more than the %zu MiB of memory that a request may take; run "
                         "`git gc` in it, or raise --request-memory",
                         packs->count, most_for_request() >> 20);
    return account_charge(cached) ? GESSO_OK : error_no_memory(err);
}

gesso_status git_memory_for_handle(git_repository *repo, git_reading reads, gesso_error *err) {
    if (!account_current()) return GESSO_OK;
    struct stat index; /* it lists what the trees do, so it stands for those that are read too */
    if (stat_in(git_repository_path(repo), "index", &index) && !account_charge(INDEX_COPIES * (size_t)index.st_size))
        return error_no_memory(err);
    name_list packs = {0};
    gesso_status status = list_packs(repo, &packs, err);
    if (status == GESSO_OK)
        status =
            charge_for_packs(&packs, reads == READS_FEW_TREES ? (size_t)FEW_PACKS * DELTA_CACHE_BYTES : SIZE_MAX, err);
    name_list_free(&packs);
    return status;
}

/* A small version may be packed as a delta of a large one. */
static int unpack_blob(git_repository *repo, const git_oid *id, git_blob **out) {
    name_list packs = {0};
    size_t bytes = 0;
    int code = account_current() && list_packs(repo, &packs, NULL) == GESSO_NO_MEMORY ? GIT_MEMORY_DENIED : 0;
    for (size_t i = 0; i < packs.count; i++)
        bytes = size_max(bytes, CHAIN_COPIES * pack_chain_bytes(packs.names[i], id));
    name_list_free(&packs);
    if (code || (code = charge(bytes))) return code;
    code = git_blob_lookup(out, repo, id);
    account_credit(bytes);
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
    if (!code) code = unpack_blob(repo, id, out);
    if (code) return code;
    const char *text = git_blob_rawcontent(*out);
    for (size_t i = 0; i < bytes; i++) lines += text[i] == '\n';
    return charge(DIFF_LINE_BYTES * lines);
}

/* ---- The index ---- */

int git_memory_for_change(const git_diff *diff, const git_diff_delta *change, const char *pattern, void *context) {
    (void)diff, (void)change, (void)pattern, (void)context;
    return charge(ADDED_FILE_BYTES);
}

static gesso_status charge_if_filtered(filter_charges *charges, const char *path, const struct stat *file,
                                       gesso_error *err) {
    const size_t bytes = FILTER_COPIES * (size_t)file->st_size;
    git_filter_list *filters = NULL;
    if (bytes <= charges->bytes || !account_current()) return GESSO_OK;
    git_filter_list_load(&filters, charges->repo, NULL, path, GIT_FILTER_TO_ODB, GIT_FILTER_DEFAULT);
    if (!filters) return GESSO_OK;
    git_filter_list_free(filters);
    if (bytes > most_for_request())
        return error_set(err, GESSO_INVALID,
                         "converting the line ends of the wiki's %.200s needs more than the %zu MiB of memory that a "
                         "request may take; mark it -text in .gitattributes, or raise --request-memory",
                         path, most_for_request() >> 20);
    if (!account_charge(bytes - charges->bytes)) return error_no_memory(err);
    charges->bytes = bytes;
    return GESSO_OK;
}

static bool is_before(struct timespec a, struct timespec b) {
    return a.tv_sec < b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec < b.tv_nsec);
}

/* A file is hashed again unless it is as the index saw it, and older than the index. */
gesso_status git_memory_for_touched_files(filter_charges *charges, git_index *index, gesso_error *err) {
    struct stat written, file;
    if (!account_current() || git_repository_is_bare(charges->repo) || stat(git_index_path(index), &written) != 0)
        return GESSO_OK;
    for (size_t i = 0; i < git_index_entrycount(index); i++) {
        const git_index_entry *entry = git_index_get_byindex(index, i);
        if (stat_in(git_repository_workdir(charges->repo), entry->path, &file) &&
            (file.st_ctime != entry->ctime.seconds || file.st_mtime != entry->mtime.seconds ||
             !is_before(file.st_mtim, written.st_mtim)))
            TRY(charge_if_filtered(charges, entry->path, &file, err));
    }
    return GESSO_OK;
}

gesso_status git_memory_for_added_file(filter_charges *charges, const char *path, gesso_error *err) {
    struct stat file;
    return stat_in(git_repository_workdir(charges->repo), path, &file) ? charge_if_filtered(charges, path, &file, err)
                                                                       : GESSO_OK;
}
