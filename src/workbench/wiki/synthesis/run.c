/* The order of a run, and the stages that change no article. */
#include "workbench/wiki/synthesis/run.h"

#include <stdarg.h>
#include <stdlib.h>

#include "base/account.h"
#include "base/size.h"
#include "workbench/wiki/synthesis/replies.h"

enum { EXTRACT_TOKENS = 128 };

static void emit(const synthesis *s, json_t *event) {
    if (event) s->options.emit(s->options.context, event);
    json_decref(event);
}

void synthesis_log(const synthesis *s, const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    emit(s, json_pack("{ss so}", "type", "log", "message", text_json(line)));
}

gesso_status synthesis_go_on(const synthesis *s, gesso_error *err) {
    if (!account_goes_on()) return error_no_memory(err);
    if (!s->options.should_stop(s->options.context)) return GESSO_OK;
    return error_set(err, GESSO_IO, "the run was stopped; the next one goes on from here");
}

gesso_status synthesis_consult(const synthesis *s, buffer *prompt, size_t max_tokens, buffer *reply, gesso_error *err) {
    buffer raw = {0};
    gesso_status status =
        prompt->failed ? error_no_memory(err) : s->options.ask(s->options.context, prompt->data, max_tokens, &raw, err);
    buffer_truncate(reply, 0);
    if (status == GESSO_OK) status = saved_to_text(&raw, "the reply", reply, err);
    buffer_free(&raw);
    buffer_free(prompt);
    return status;
}

/* ---- Stages ---- */

static gesso_status count_waiting(synthesis *s, const json_t *chunks, gesso_error *err) {
    const json_t *chunk;
    size_t i;
    json_array_foreach (chunks, i, chunk)
        if (json_object_set_new(s->chats, json_text(chunk, "chat"), json_true()) != 0 ||
            json_object_set_new(s->chunks, json_text(chunk, "id"), json_true()) != 0)
            return error_no_memory(err);
    return GESSO_OK;
}

static gesso_status segment_chats(store *records, void *context, gesso_error *err) {
    (void)records;
    synthesis *s = context;
    return state_segment(&s->state, err);
}

static gesso_status stage_segment(synthesis *s, gesso_error *err) {
    return store_transaction(s->state.store, segment_chats, s, err);
}

static gesso_status extract_chunk(synthesis *s, const json_t *chunk, gesso_error *err) {
    json_t *messages = NULL;
    buffer prompt = {0}, reply = {0};
    name_list names = {0};
    TRY(state_messages(&s->state, chunk, &messages, err));
    gesso_status status = GESSO_OK;
    if (json_array_size(messages)) {
        prompt_to_extract(&prompt, buffer_text(&s->policy), messages);
        status = synthesis_consult(s, &prompt, EXTRACT_TOKENS, &reply, err);
    }
    const verdict v = status == GESSO_OK ? read_names(&reply, &names) : VERDICT_NONE;
    if (v == VERDICT_NO_MEMORY) status = error_no_memory(err);
    if (status == GESSO_OK) status = state_record_mentions(&s->state, chunk, &names, err);
    if (status == GESSO_OK) {
        s->rejected += v == VERDICT_REJECTED;
        buffer_truncate(&reply, 0);
        for (size_t i = 0; i < names.count; i++) buffer_printf(&reply, "%s%s", i ? ", " : "", names.names[i]);
        synthesis_log(s, "chat %.8s: %s", json_text(chunk, "chat"),
                      v == VERDICT_REJECTED ? "the model's list was unusable"
                      : names.count         ? buffer_text(&reply)
                                            : "no subject");
    }
    name_list_free(&names);
    buffer_free(&reply);
    json_decref(messages);
    return status;
}

static gesso_status stage_extract(synthesis *s, gesso_error *err) {
    json_t *chunks = NULL;
    TRY(state_unextracted(&s->state, &chunks, err));
    gesso_status status = count_waiting(s, chunks, err);
    for (size_t i = 0; status == GESSO_OK && !s->options.dry && i < json_array_size(chunks); i++)
        if ((status = synthesis_go_on(s, err)) == GESSO_OK) status = extract_chunk(s, json_array_get(chunks, i), err);
    json_decref(chunks);
    return status;
}

static gesso_status commit_manual_edits(synthesis *s, gesso_error *err) {
    bool committed = false;
    TRY(writer_commit_all(&s->writer, "Manual edits", &committed, err));
    if (committed) synthesis_log(s, "committed your own edits");
    return GESSO_OK;
}

/* Starts afresh from the files, since the stage before may have taken hours. */
static gesso_status find_subjects(synthesis *s, gesso_error *err) {
    if (!s->options.dry) TRY(commit_manual_edits(s, err));
    subjects_free(&s->subjects);
    wiki_close(&s->wiki);
    TRY(wiki_open(&s->wiki, err));
    return subjects_find(&s->state, &s->wiki, &s->subjects, err);
}

static gesso_status stage_route(synthesis *s, gesso_error *err) {
    TRY(find_subjects(s, err));
    for (size_t i = 0; i < s->subjects.count; i++) TRY(count_waiting(s, s->subjects.items[i].pending, err));
    return GESSO_OK;
}

static gesso_status route_and_link(synthesis *s, gesso_error *err) {
    TRY(find_subjects(s, err));
    return stage_link(s, err);
}

static const struct {
    const char *name, *message;
    gesso_status (*run)(synthesis *s, gesso_error *err);
} stages[] = {
    {"segment", "cutting new messages into chunks", stage_segment},
    {"extract", "naming the subjects of each chunk", stage_extract},
    {"route", "matching subjects to articles", stage_route},
    {"write", "adding to the articles", stage_write},
    {"link", "linking the articles", route_and_link},
};

/* ---- A run ---- */

/* A dry run does the real bookkeeping, in a transaction that then fails on purpose. */
static gesso_status dry_run(store *records, void *context, gesso_error *err) {
    (void)records;
    synthesis *s = context;
    TRY(state_segment(&s->state, err));
    TRY(stage_extract(s, err));
    TRY(stage_route(s, err));
    return GESSO_UNSUPPORTED;
}

static gesso_status prepare_dry(synthesis *s, gesso_error *err) {
    if (!store_exists()) return GESSO_OK;
    TRY(state_open(&s->state, &s->writer, s->options.since_ms, err));
    const gesso_status status = store_transaction(s->state.store, dry_run, s, err);
    return status == GESSO_UNSUPPORTED ? GESSO_OK : status;
}

static gesso_status prepare(synthesis *s, gesso_error *err) {
    TRY(writer_recover(&s->writer, err));
    TRY(commit_manual_edits(s, err));
    TRY(policy_read(s->writer.root, &s->policy, err));
    return state_open(&s->state, &s->writer, s->options.since_ms, err);
}

static void emit_summary(const synthesis *s) {
    const size_t chats = json_object_size(s->chats), chunks = json_object_size(s->chunks);
    char note[256];
    const int length = snprintf(note, sizeof note, "%zu chunk%s of %zu chat%s ", chunks, chunks == 1 ? "" : "s", chats,
                                chats == 1 ? "" : "s");
    if (s->options.dry)
        snprintf(note + length, sizeof note - (size_t)length, "to read; a dry run changes nothing");
    else
        snprintf(note + length, sizeof note - (size_t)length, "read; articles: %zu new, %zu updated; rejected: %zu",
                 s->created, s->patched, s->rejected);
    json_t *names = json_array();
    for (size_t i = 0; i < COUNT(stages); i++) json_array_append_new(names, json_string(stages[i].name));
    emit(s, json_pack("{ss ss}", "type", "done", "message", note));
    emit(s, json_pack("{ss sb so ss sI sI sI sI sI}", "type", "summary", "implemented", true, "stages", names, "note",
                      note, "chats", (json_int_t)chats, "chunks", (json_int_t)chunks, "created", (json_int_t)s->created,
                      "patched", (json_int_t)s->patched, "rejected", (json_int_t)s->rejected));
}

gesso_status synthesis_run(synthesis *s, gesso_error *err) {
    TRY(json_give(json_object(), &s->chats, err));
    TRY(json_give(json_object(), &s->chunks, err));
    TRY(git_memory_for_handle(s->writer.repo, READS_FEW_TREES, err));
    TRY(s->options.dry ? prepare_dry(s, err) : prepare(s, err));
    for (size_t i = 0; i < COUNT(stages); i++) {
        TRY(synthesis_go_on(s, err));
        emit(s, json_pack("{ss ss ss}", "type", "stage", "stage", stages[i].name, "message", stages[i].message));
        if (!s->options.dry) TRY(stages[i].run(s, err));
    }
    emit_summary(s);
    return GESSO_OK;
}

gesso_status synthesis_open(const synthesis_options *options, synthesis **out, gesso_error *err) {
    synthesis *s = *out = calloc(1, sizeof *s);
    if (!s) return error_no_memory(err);
    s->options = *options;
    s->writer.lock = -1;
    char root[PATH_MAX];
    gesso_status status = wiki_locate(root, err);
    if (status == GESSO_OK) status = writer_open(root, false, &s->writer, err);
    if (status == GESSO_OK) return GESSO_OK;
    synthesis_close(s);
    *out = NULL;
    return status;
}

void synthesis_close(synthesis *s) {
    if (!s) return;
    subjects_free(&s->subjects);
    wiki_close(&s->wiki);
    buffer_free(&s->policy);
    state_close(&s->state);
    writer_close(&s->writer);
    json_decref(s->chats);
    json_decref(s->chunks);
    free(s);
}
