#include "workbench/wiki/repository.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

#include "base/account.h"
#include "base/file.h"
#include "base/utf8.h"

bool repository_exists(const char *root) { return path_exists_in(root, ".git"); }

gesso_status repository_check(int code, gesso_error *err) {
    if (code >= 0) return GESSO_OK;
    if (code == GIT_MEMORY_DENIED) return error_no_memory(err);
    const git_error *cause = git_error_last();
    return error_set(err, GESSO_IO, "the wiki's git repository: %s", cause ? cause->message : "unknown error");
}

static void start_library(void) {
    git_libgit2_init();
    git_memory_limit_caches();
    /* A commit must be on disk before the record of what it was to hold is removed. */
    git_libgit2_opts(GIT_OPT_ENABLE_FSYNC_GITDIR, 1);
}

gesso_status repository_open(const char *root, bool create, git_repository **out, gesso_error *err) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_library);
    *out = NULL;
    /* Without a search upwards, which could find a repository of the user's that merely holds the wiki. */
    if (repository_exists(root))
        return repository_check(git_repository_open_ext(out, root, GIT_REPOSITORY_OPEN_NO_SEARCH, NULL), err);
    if (!create)
        return error_set(err, GESSO_INVALID, "%s is no git repository; `gesso memory init` makes it one", root);
    git_repository_init_options options = {.version = GIT_REPOSITORY_INIT_OPTIONS_VERSION, .initial_head = "main"};
    return repository_check(git_repository_init_ext(out, root, &options), err);
}

gesso_status repository_open_to_read(const char *root, git_reading reads, git_repository **out, gesso_error *err) {
    TRY(repository_open(root, false, out, err));
    const gesso_status status = git_memory_for_handle(*out, reads, err);
    if (status == GESSO_OK) return GESSO_OK;
    git_repository_free(*out);
    *out = NULL;
    return status;
}

gesso_status repository_head(git_repository *repo, git_commit **out, gesso_error *err) {
    git_oid id;
    *out = NULL;
    const int code = git_reference_name_to_id(&id, repo, "HEAD");
    if (code == GIT_ENOTFOUND) return GESSO_OK;
    return repository_check(code ? code : git_commit_lookup(out, repo, &id), err);
}

gesso_status repository_walk(git_repository *repo, commit_visitor *visit, void *context, gesso_error *err) {
    if (git_repository_head_unborn(repo) == 1) return GESSO_OK;
    git_revwalk *walk = NULL;
    walk_charges charges = {0};
    int code = git_revwalk_new(&walk, repo);
    if (!code) code = git_revwalk_add_hide_cb(walk, git_memory_hide_if_denied, &charges);
    if (!code) code = git_revwalk_sorting(walk, GIT_SORT_TOPOLOGICAL | GIT_SORT_TIME);
    if (!code) code = git_revwalk_push_head(walk);
    gesso_status status = GESSO_OK;
    git_oid id;
    for (bool stop = false; !code && !stop && status == GESSO_OK && !(code = git_revwalk_next(&id, walk));) {
        git_commit *commit = NULL;
        code = charges.denied ? GIT_MEMORY_DENIED : git_commit_lookup(&commit, repo, &id);
        if (!code) status = visit(context, commit, &stop, err);
        git_commit_free(commit);
    }
    git_revwalk_free(walk);
    account_credit(charges.bytes);
    if (charges.denied) return error_no_memory(err);
    return status != GESSO_OK || code == GIT_ITEROVER ? status : repository_check(code, err);
}

/* ---- One file's history ---- */

/* The file's contents in a commit, or all zeros if it is not there. */
static int blob_in(const git_commit *commit, const char *path, git_oid *out) {
    git_tree *tree = NULL;
    git_tree_entry *entry = NULL;
    int code = git_commit_tree(&tree, commit);
    if (!code && (code = git_tree_entry_bypath(&entry, tree, path)) == GIT_ENOTFOUND) code = 0;
    *out = entry ? *git_tree_entry_id(entry) : (git_oid){{0}};
    git_tree_entry_free(entry);
    git_tree_free(tree);
    return code;
}

static int blob_in_parent(const git_commit *commit, unsigned number, const char *path, git_oid *out) {
    git_commit *parent = NULL;
    *out = (git_oid){{0}};
    if (number >= git_commit_parentcount(commit)) return 0;
    int code = git_commit_parent(&parent, commit, number);
    if (!code) code = blob_in(parent, path, out);
    git_commit_free(parent);
    return code;
}

typedef struct {
    const char *path;
    size_t limit;
    json_t *entries;
    git_oid known_commit, known_blob; /* the last parent looked into, which is most often the next commit */
} history;

static json_t *history_entry(git_commit *commit) {
    const git_time when = git_commit_author(commit)->when;
    const time_t local = (time_t)(when.time + when.offset * 60);
    const char *subject = git_commit_summary(commit);
    char date[32] = "", hash[GIT_OID_HEXSZ + 1];
    struct tm parts;
    if (gmtime_r(&local, &parts)) strftime(date, sizeof date, "%Y-%m-%d", &parts);
    return json_pack("{ss ss so}", "hash", git_oid_tostr(hash, sizeof hash, git_commit_id(commit)), "date", date,
                     "subject", text_json(subject ? subject : ""));
}

/* As in `git log`, a merge changed the file only if it differs from every parent's. */
static gesso_status note_change(void *context, git_commit *commit, bool *stop, gesso_error *err) {
    history *h = context;
    git_oid after = h->known_blob;
    if (!git_oid_equal(&h->known_commit, git_commit_id(commit)))
        TRY(repository_check(blob_in(commit, h->path, &after), err));
    const unsigned parents = git_commit_parentcount(commit);
    for (unsigned i = 0; i < parents; i++) {
        TRY(repository_check(blob_in_parent(commit, i, h->path, &h->known_blob), err));
        h->known_commit = *git_commit_parent_id(commit, i);
        if (git_oid_equal(&after, &h->known_blob)) return GESSO_OK;
    }
    if (!parents && git_oid_is_zero(&after)) return GESSO_OK;
    if (json_array_append_new(h->entries, history_entry(commit)) != 0) return error_no_memory(err);
    *stop = json_array_size(h->entries) >= h->limit;
    return GESSO_OK;
}

gesso_status repository_history(git_repository *repo, const char *path, size_t limit, json_t *entries,
                                gesso_error *err) {
    return repository_walk(repo, note_change, &(history){.path = path, .limit = limit, .entries = entries}, err);
}

static int append_patch(git_repository *repo, const char *path, const git_oid ids[2], buffer *out) {
    git_blob *blobs[2] = {NULL, NULL};
    git_patch *patch = NULL;
    git_buf text = {0};
    int code = 0;
    for (size_t i = 0; i < 2 && !code; i++)
        if (!git_oid_is_zero(&ids[i])) code = git_memory_load_for_diff(repo, &ids[i], &blobs[i]);
    if (!code) code = git_patch_from_blobs(&patch, blobs[0], path, blobs[1], path, NULL);
    if (!code) code = git_patch_to_buf(&text, patch);
    if (!code) utf8_append_repaired(out, text.ptr, text.size);
    git_buf_dispose(&text);
    git_patch_free(patch);
    git_blob_free(blobs[0]);
    git_blob_free(blobs[1]);
    return code;
}

gesso_status repository_diff(git_repository *repo, const char *path, const char *revision, buffer *out,
                             gesso_error *err) {
    const size_t digits = strspn(revision, "0123456789abcdef");
    git_oid prefix, ids[2];
    if (revision[digits] || digits < GIT_OID_MINPREFIXLEN || digits > GIT_OID_HEXSZ)
        return error_set(err, GESSO_INVALID, "rev must be 4 to 40 lowercase hexadecimal digits");
    git_commit *commit = NULL;
    int code = git_oid_fromstrn(&prefix, revision, digits);
    if (!code) code = git_commit_lookup_prefix(&commit, repo, &prefix, digits);
    if (code == GIT_ENOTFOUND) return error_set(err, GESSO_NOT_FOUND, "there is no commit %s", revision);
    if (code == GIT_EAMBIGUOUS) return error_set(err, GESSO_INVALID, "rev %s is ambiguous; give more digits", revision);
    if (!code) code = blob_in_parent(commit, 0, path, &ids[0]);
    if (!code) code = blob_in(commit, path, &ids[1]);
    git_commit_free(commit);
    TRY(repository_check(code, err));
    if (git_oid_equal(&ids[0], &ids[1]))
        return error_set(err, GESSO_NOT_FOUND, "commit %s did not change %s", revision, path);
    TRY(repository_check(append_patch(repo, path, ids, out), err));
    return out->failed ? error_no_memory(err) : GESSO_OK;
}
