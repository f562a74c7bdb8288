/* Making a wiki. */
#include "workbench/wiki/wiki.h"

#include <errno.h>
#include <strings.h>

#include "base/home.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/entries.h"
#include "workbench/wiki/names.h"
#include "workbench/wiki/views.h"
#include "workbench/wiki/writer.h"

static const struct {
    const char *path, *text; /* no text: a folder */
} layout[] = {
    {ARTICLES_FOLDER, NULL},
    {REFERENCE_FOLDER, NULL},
    {"Meta", NULL},
    {GUIDELINES_FILE, "# Editorial guidelines\n\n"
                      "- Record facts, decisions and preferences that will still matter later.\n"
                      "- Keep names and numbers exact, and add nothing that was not said.\n"},
    {IGNORED_TOPICS_FILE, "# Topics to ignore\n\n"
                          "- Greetings and small talk.\n"
                          "- Passwords, keys and other secrets.\n"},
    {"README.md",
     "# Memory\n\n"
     "This wiki is yours. Edit it with any editor: gesso never replaces what you wrote.\n\n"
     "- `articles/` has one subject a file. `gesso memory synthesize` adds to them from your saved chats,\n"
     "  and cites the chat each time.\n"
     "- `Reference/` is for your own documents. gesso reads them, and never writes there.\n"
     "- `Meta/` tells the model what to record and what to leave out.\n\n"
     "Every change is a git commit.\n"},
    {".gitignore", ".obsidian/workspace*\n.obsidian/cache\n.trash/\n.DS_Store\n*~\n.*.sw?\n.gesso-*\n"},
};

typedef struct {
    const char *root;
    json_t *created, *skipped;
} setup;

/* Makes a file, or with no `text` a folder, unless something has that name. */
static gesso_status create(const setup *s, const char *relative, const slice *text, bool *made, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, s->root, relative, err));
    if (!(*made = lstat(path, &(struct stat){0}) != 0 && errno == ENOENT)) return GESSO_OK;
    if (text) TRY(file_replace(path, text->text, text->length, 0666, err));
    if (!text && mkdir(path, 0777) != 0) return error_from_errno(err, "make the folder", path);
    return json_array_append_new(s->created, text_json(path)) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status import_file(void *context, const char *path, const char *file, gesso_error *err) {
    const setup *s = context;
    const size_t bare = strlen(file) - size_min(strlen(file), strlen(".md"));
    if (*file == '.' || strcasecmp(file + bare, ".md") != 0 || path_is_folder(path)) return GESSO_OK;
    buffer relative = {0}, bytes = {0};
    buffer_append_string(&relative, ARTICLES_FOLDER "/");
    append_stem(&relative, file, bare);
    const bool named = !text_ends_with(buffer_text(&relative), "/");
    buffer_append_string(&relative, ".md");
    bool made = false;
    gesso_status status = relative.failed ? error_no_memory(err) : file_read(path, &bytes, err);
    if (status == GESSO_OK && named) status = create(s, relative.data, &(slice){bytes.data, bytes.length}, &made, err);
    if (status == GESSO_OK && !made && json_array_append_new(s->skipped, text_json(path)) != 0)
        status = error_no_memory(err);
    buffer_free(&relative);
    buffer_free(&bytes);
    return status;
}

static gesso_status fill(setup *s, wiki_writer *writer, const char *import, gesso_error *err) {
    TRY(git_memory_for_handle(writer->repo, READS_FEW_TREES, err));
    TRY(writer_recover(writer, err));
    const bool first = git_repository_head_unborn(writer->repo) == 1;
    bool done = false;
    if (!first && import) TRY(writer_commit_all(writer, "Manual edits", &done, err));
    for (size_t i = 0; i < COUNT(layout); i++) {
        const slice text = slice_of(layout[i].text ? layout[i].text : "");
        TRY(create(s, layout[i].path, layout[i].text ? &text : NULL, &done, err));
    }
    if (import) TRY(entries_visit(import, import_file, s, err));
    if (!first && !json_array_size(s->created)) return GESSO_OK;
    return writer_commit_all(writer, import && !first ? "Import articles" : "Set up the wiki", &done, err);
}

gesso_status wiki_set_up(const char *import, json_t **reply, gesso_error *err) {
    char root[PATH_MAX], inside[PATH_MAX];
    json_t *seen = *reply = NULL;
    if (import && !path_is_folder(import)) return error_set(err, GESSO_NOT_FOUND, "there is no folder %s", import);
    TRY(wiki_root(root, err));
    TRY(path_join(inside, root, ARTICLES_FOLDER, err));
    TRY(home_make_parents(inside, err));
    const bool had_git = repository_exists(root);
    setup s = {root, json_array(), json_array()};
    wiki_writer writer;
    gesso_status status = writer_open(root, true, &writer, err);
    if (status == GESSO_OK) status = fill(&s, &writer, import, err);
    writer_close(&writer);
    if (status == GESSO_OK) status = wiki_look(view_status, NULL, &seen, err);
    if (status == GESSO_OK)
        status = json_give(json_pack("{s{so sO sO sb sb} sO}", "result", "root", text_json(root), "created", s.created,
                                     "skipped", s.skipped, "gitInitialized", !had_git, "alreadySetUp",
                                     had_git && !json_array_size(s.created), "status", json_member(seen, "status")),
                           reply, err);
    json_decref(seen);
    json_decref(s.created);
    json_decref(s.skipped);
    return status;
}
