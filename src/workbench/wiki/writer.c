/* A rename and a commit cannot be one step, so a journal joins them:
 *
 *   1. Each new text is stored in git and in a staging folder, and the journal lists them.
 *   2. Each staged file is renamed over its article, if that has not changed.
 *   3. The listed files that have left the staging folder are committed, and the journal is removed.
 *
 * Recovery is step 3 again. It never reads or writes an article, so the user may have edited one since. */
#include "workbench/wiki/writer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/account.h"
#include "base/folder.h"
#include "base/optional.h"
#include "workbench/wiki/wiki.h"

gesso_status writer_open(const char *root, bool create, wiki_writer *out, gesso_error *err) {
    *out = (wiki_writer){.lock = -1};
    if (!realpath(root, out->root)) return error_from_errno(err, "open", root);
    if (!folder_try_lock(out->root, &out->lock))
        return error_set(err, GESSO_BUSY, "a synthesis is already running on %s", root);
    TRY(repository_open(out->root, create, &out->repo, err));
    TRY(path_join(out->journal, git_repository_path(out->repo), "gesso-journal.json", err));
    return path_join(out->staging, out->root, ARTICLES_FOLDER "/.gesso-staging", err);
}

void writer_close(wiki_writer *w) {
    git_repository_free(w->repo);
    w->repo = NULL;
    folder_unlock(&w->lock);
}

static gesso_status write_journal(const wiki_writer *w, const char *subject, json_t *files, gesso_error *err) {
    buffer text = {0};
    append_json(&text, json_pack("{ss sO*}", "subject", subject, "files", files));
    const gesso_status status =
        text.failed ? error_no_memory(err) : file_replace(w->journal, text.data, text.length, 0666, err);
    buffer_free(&text);
    return status;
}

/* The journal goes first: without the staging folder it would call every file renamed. */
static gesso_status clear_journal(const wiki_writer *w, gesso_error *err) {
    TRY(folder_remove(w->journal, err));
    return folder_remove(w->staging, err);
}

static gesso_status staged_path(const wiki_writer *w, size_t number, char out[PATH_MAX], gesso_error *err) {
    char name[24];
    snprintf(name, sizeof name, "%zu", number);
    return path_join(out, w->staging, name, err);
}

/* ---- Committing ---- */

static int commit_tree(git_repository *repo, const git_commit *head, const git_oid *tree_id, const char *message) {
    git_signature *author = NULL;
    git_tree *tree = NULL;
    git_oid id;
    int code = git_signature_now(&author, WRITER_NAME, WRITER_NAME "@localhost");
    if (!code) code = git_tree_lookup(&tree, repo, tree_id);
    if (!code) code = git_commit_create_v(&id, repo, "HEAD", author, author, NULL, message, tree, head != NULL, head);
    git_tree_free(tree);
    git_signature_free(author);
    return code;
}

/* The user's own git may have changed it since it was last read. */
static int fresh_index(git_repository *repo, git_index **out) {
    const int code = git_repository_index(out, repo);
    return code ? code : git_index_read(*out, true);
}

static gesso_status add_change(git_index *index, const git_diff_delta *change, filter_charges *charges,
                               gesso_error *err) {
    if (!(change->new_file.flags & GIT_DIFF_FLAG_EXISTS))
        return repository_check(git_index_remove_bypath(index, change->old_file.path), err);
    TRY(git_memory_for_added_file(charges, change->new_file.path, err));
    return repository_check(git_index_add_bypath(index, change->new_file.path), err);
}

/* git_index_add_all would also read both versions of each changed file whole, for a patch that it never uses. */
static gesso_status add_all(git_repository *repo, git_index *index, gesso_error *err) {
    const git_diff_options options = {.version = GIT_DIFF_OPTIONS_VERSION,
                                      .flags = GIT_DIFF_INCLUDE_TYPECHANGE | GIT_DIFF_INCLUDE_UNTRACKED |
                                               GIT_DIFF_RECURSE_UNTRACKED_DIRS,
                                      .notify_cb = git_memory_for_change,
                                      .ignore_submodules = GIT_SUBMODULE_IGNORE_UNSPECIFIED};
    git_diff *changes = NULL;
    filter_charges charges = {.repo = repo};
    gesso_status status = git_memory_for_touched_files(&charges, index, err);
    if (status == GESSO_OK) status = repository_check(git_diff_index_to_workdir(&changes, repo, index, &options), err);
    for (size_t i = 0; status == GESSO_OK && i < git_diff_num_deltas(changes); i++)
        status = add_change(index, git_diff_get_delta(changes, i), &charges, err);
    git_diff_free(changes);
    account_credit(charges.bytes);
    return status;
}

gesso_status writer_commit_all(wiki_writer *w, const char *subject, bool *committed, gesso_error *err) {
    git_commit *head = NULL;
    git_index *index = NULL;
    git_oid tree;
    *committed = false;
    TRY(write_journal(w, subject, NULL, err)); /* so that a lock file which a kill leaves is known to be ours */
    gesso_status status = repository_check(fresh_index(w->repo, &index), err);
    if (status == GESSO_OK &&
        (git_index_has_conflicts(index) || git_repository_state(w->repo) != GIT_REPOSITORY_STATE_NONE))
        status = error_set(err, GESSO_INVALID, "a merge or rebase is under way in %s; finish it first", w->root);
    if (status == GESSO_OK) status = repository_head(w->repo, &head, err);
    if (status == GESSO_OK) status = add_all(w->repo, index, err);
    if (status == GESSO_OK) {
        int code = git_index_write_tree(&tree, index);
        *committed = !code && !(head && git_oid_equal(&tree, git_commit_tree_id(head)));
        if (*committed) code = git_index_write(index);
        if (*committed && !code) code = commit_tree(w->repo, head, &tree, subject);
        status = repository_check(code, err);
    }
    git_index_free(index);
    git_commit_free(head);
    const gesso_status cleared = clear_journal(w, status == GESSO_OK ? err : NULL);
    return status == GESSO_OK ? cleared : status;
}

static int add_entry(git_index *index, const json_t *file) {
    git_index_entry entry = {.path = json_text(file, "path"),
                             .mode = json_is_true(json_member(file, "executable")) ? GIT_FILEMODE_BLOB_EXECUTABLE
                                                                                   : GIT_FILEMODE_BLOB};
    const int code = git_oid_fromstrp(&entry.id, json_text(file, "blob"));
    return code ? code : git_index_add(index, &entry);
}

/* The commit is made from an index of its own, so that nothing which the user has staged gets into it. */
static int commit_files(git_repository *repo, const git_commit *head, const json_t *files, const char *message) {
    git_index *own = NULL, *shared = NULL;
    git_tree *base = NULL;
    git_oid tree;
    int code = git_index_new(&own);
    if (!code && head) code = git_commit_tree(&base, head);
    if (!code && head) code = git_index_read_tree(own, base);
    if (!code) code = fresh_index(repo, &shared);
    for (size_t i = 0; !code && i < json_array_size(files); i++)
        if (!(code = add_entry(own, json_array_get(files, i)))) code = add_entry(shared, json_array_get(files, i));
    if (!code) code = git_index_write_tree_to(&tree, own, repo);
    if (!code) code = git_index_write(shared);
    const bool done_before =
        !code && head && git_oid_equal(&tree, git_commit_tree_id(head)) && !strcmp(git_commit_message(head), message);
    if (!code && !done_before) code = commit_tree(repo, head, &tree, message);
    git_tree_free(base);
    git_index_free(shared);
    git_index_free(own);
    return code;
}

static gesso_status commit_renamed(wiki_writer *w, const char *subject, const json_t *files, gesso_error *err) {
    json_t *renamed = json_array(), *file;
    buffer message = {0};
    git_commit *head = NULL;
    char path[PATH_MAX];
    size_t i;
    buffer_printf(&message, "%s\n\n", subject);
    gesso_status status = repository_head(w->repo, &head, err);
    json_array_foreach (files, i, file) {
        if (status != GESSO_OK || (status = staged_path(w, i, path, err)) != GESSO_OK || path_exists(path)) continue;
        buffer_append_string(&message, json_text(file, "trailers"));
        message.failed |= json_array_append(renamed, file) != 0;
    }
    if (status == GESSO_OK && message.failed) status = error_no_memory(err);
    if (status == GESSO_OK && json_array_size(renamed))
        status = repository_check(commit_files(w->repo, head, renamed, message.data), err);
    git_commit_free(head);
    buffer_free(&message);
    json_decref(renamed);
    return status == GESSO_OK ? clear_journal(w, err) : status;
}

/* ---- Recovering ---- */

/* A lock file from much later than the journal is that of the user's own git. */
static gesso_status remove_own_lock(const wiki_writer *w, const char *locked, gesso_error *err) {
    enum { LONGEST_COMMIT_S = 60 };
    char path[PATH_MAX];
    struct stat journal, lock;
    if (snprintf(path, sizeof path, "%s%s.lock", git_repository_path(w->repo), locked) >= PATH_MAX ||
        stat(w->journal, &journal) != 0 || stat(path, &lock) != 0 ||
        lock.st_mtime - journal.st_mtime > LONGEST_COMMIT_S)
        return GESSO_OK;
    return folder_remove(path, err);
}

gesso_status writer_recover(wiki_writer *w, gesso_error *err) {
    if (!path_exists(w->journal)) return clear_journal(w, err);
    git_reference *head = NULL;
    TRY(repository_check(git_reference_lookup(&head, w->repo, "HEAD"), err));
    const char *branch = git_reference_symbolic_target(head);
    gesso_status status = remove_own_lock(w, branch ? branch : "HEAD", err);
    git_reference_free(head);
    json_t *journal = NULL;
    if (status == GESSO_OK) status = remove_own_lock(w, "index", err);
    if (status == GESSO_OK) status = json_read_object(w->journal, &journal, err);
    if (status == GESSO_OK)
        status = commit_renamed(w, json_text(journal, "subject"), json_member(journal, "files"), err);
    json_decref(journal);
    return status;
}

/* ---- Replacing ---- */

/* Through a stream, which applies the repository's settings for line ends as `git add` would. */
static int store_blob(git_repository *repo, const replacement *r, git_oid *id) {
    git_writestream *stream = NULL;
    int code = git_blob_create_from_stream(&stream, repo, r->path);
    if (code) return code;
    if (!(code = stream->write(stream, r->after.data, r->after.length)))
        return git_blob_create_from_stream_commit(id, stream);
    stream->free(stream);
    return code;
}

static gesso_status stage(const wiki_writer *w, const replacement *r, json_t *files, gesso_error *err) {
    char path[PATH_MAX], staged[PATH_MAX], hash[GIT_OID_HEXSZ + 1];
    git_oid blob;
    struct stat old;
    if (r->after.failed || r->trailers.failed) return error_no_memory(err);
    TRY(path_join(path, w->root, r->path, err));
    TRY(staged_path(w, json_array_size(files), staged, err));
    const bool existed = stat(path, &old) == 0;
    TRY(file_replace(staged, r->after.data, r->after.length, 0666, err));
    if (existed) chmod(staged, old.st_mode & ACCESSPERMS);
    TRY(repository_check(store_blob(w->repo, r, &blob), err));
    json_t *file = json_pack("{ss ss ss sb}", "path", r->path, "blob", git_oid_tostr(hash, sizeof hash, &blob),
                             "trailers", buffer_text(&r->trailers), "executable", existed && old.st_mode & S_IXUSR);
    return json_array_append_new(files, file) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status is_as_read(const char *path, const buffer *before, bool *same, gesso_error *err) {
    struct stat info;
    const bool exists = lstat(path, &info) == 0;
    *same = !exists && !before && errno == ENOENT;
    if (!exists || !before || !S_ISREG(info.st_mode)) return GESSO_OK;
    buffer now = {0};
    const gesso_status status = file_read(path, &now, NULL);
    *same = status == GESSO_OK && now.length == before->length && !memcmp(now.data, buffer_text(before), now.length);
    buffer_free(&now);
    return if_readable(status, err);
}

static gesso_status apply(const wiki_writer *w, replacement *r, size_t number, gesso_error *err) {
    char path[PATH_MAX], staged[PATH_MAX];
    TRY(path_join(path, w->root, r->path, err));
    TRY(staged_path(w, number, staged, err));
    TRY(is_as_read(path, r->before, &r->applied, err));
    return !r->applied || rename(staged, path) == 0 ? GESSO_OK : error_from_errno(err, "write", path);
}

gesso_status writer_replace(wiki_writer *w, const char *subject, replacement *files, size_t count, gesso_error *err) {
    json_t *listed = json_array();
    gesso_status status = GESSO_OK;
    for (size_t i = 0; status == GESSO_OK && i < count; i++) status = stage(w, &files[i], listed, err);
    if (status == GESSO_OK) status = write_journal(w, subject, listed, err);
    for (size_t i = 0; status == GESSO_OK && i < count; i++) status = apply(w, &files[i], i, err);
    if (status == GESSO_OK) status = commit_renamed(w, subject, listed, err);
    json_decref(listed);
    return status;
}
