/* The write stage. An article is edited in memory, and nothing of it is saved or recorded until all its chunks are
 * folded, so an error on the way leaves no trace. */
#include <string.h>

#include "workbench/wiki/synthesis/edit.h"
#include "workbench/wiki/synthesis/replies.h"
#include "workbench/wiki/synthesis/run.h"

enum { STATEMENT_TOKENS = 320, LEAD_TOKENS = 256 };

typedef struct {
    const subject *subject;
    const char *title, *stem;
    buffer text, reply;
    article parsed;   /* of `text` */
    json_t *outcomes; /* by chunk */
    size_t written;
    bool has_new_lead;
    replacement file;
} draft;

static gesso_status reparse(draft *d, gesso_error *err) {
    article_free(&d->parsed);
    return article_parse(&d->text, &d->parsed) ? GESSO_OK : error_no_memory(err);
}

static gesso_status fold_messages(synthesis *s, draft *d, const json_t *chunk, const json_t *messages,
                                  gesso_error *err) {
    static const char *const outcomes[] = {
        [VERDICT_USABLE] = "written", [VERDICT_NONE] = "none", [VERDICT_REJECTED] = "rejected"};
    buffer prompt = {0}, section = {0}, paragraph = {0};
    prompt_to_write(&prompt, buffer_text(&s->policy), messages, d->title, &d->parsed);
    TRY(synthesis_consult(s, &prompt, STATEMENT_TOKENS, &d->reply, err));
    const verdict v = read_statement(&d->reply, &section, &paragraph);
    if (v == VERDICT_USABLE) {
        const citation source = {json_text(chunk, "chat"), json_number(chunk, "ts"),
                                 json_text(json_array_get(messages, 0), "title")};
        edit_add_statement(&d->text, section.data, paragraph.data, &source);
        trailer_add_chunk(&d->file.trailers, json_text(chunk, "id"));
        d->written++;
    } else if (v == VERDICT_REJECTED) {
        synthesis_log(s, "%s: the model's text from chat %.8s was unusable", d->stem, json_text(chunk, "chat"));
        s->rejected++;
    }
    buffer_free(&section);
    buffer_free(&paragraph);
    if (v == VERDICT_NO_MEMORY || json_object_set_new(d->outcomes, json_text(chunk, "id"), json_string(outcomes[v])))
        return error_no_memory(err);
    return reparse(d, err);
}

static gesso_status fold(synthesis *s, draft *d, const json_t *chunk, gesso_error *err) {
    json_t *messages = NULL;
    TRY(state_messages(&s->state, chunk, &messages, err));
    const gesso_status status = json_array_size(messages) ? fold_messages(s, d, chunk, messages, err) : GESSO_OK;
    json_decref(messages);
    return status;
}

static gesso_status renew_lead(synthesis *s, draft *d, gesso_error *err) {
    bool owned = d->parsed.lead.first == d->parsed.lead.end;
    if (!owned) TRY(state_owns_lead(&s->state, d->stem, &d->parsed, &owned, err));
    if (!owned) return GESSO_OK;
    buffer prompt = {0}, lead = {0};
    prompt_for_lead(&prompt, d->title, &d->parsed);
    TRY(synthesis_consult(s, &prompt, LEAD_TOKENS, &d->reply, err));
    const verdict v = read_lead(&d->reply, &lead);
    if ((d->has_new_lead = v == VERDICT_USABLE)) edit_set_lead(&d->text, d->title, lead.data);
    buffer_free(&lead);
    if (v == VERDICT_NO_MEMORY) return error_no_memory(err);
    if (!d->has_new_lead) synthesis_log(s, "%s: the model's lead was unusable", d->stem);
    s->rejected += !d->has_new_lead;
    return reparse(d, err);
}

static gesso_status refuse(synthesis *s, draft *d, const char *reason, gesso_error *err) {
    const char *chunk;
    json_t *outcome;
    synthesis_log(s, "%s: the edit was refused, as %s", d->stem, reason);
    s->rejected += d->written;
    json_object_foreach (d->outcomes, chunk, outcome)
        if (!strcmp(json_string_value(outcome), "written")) json_string_set(outcome, "refused");
    return state_record_folds(&s->state, d->outcomes, d->subject->keys, err);
}

static gesso_status save(synthesis *s, draft *d, const page *p, gesso_error *err) {
    const bool is_new = !d->subject->page;
    const lead_hash hash = lead_hash_of(&d->parsed);
    char headline[PATH_MAX];
    snprintf(headline, sizeof headline, "%s %s", is_new ? "Create" : "Update", d->stem);
    if (d->has_new_lead) trailer_add_lead(&d->file.trailers, d->stem, hash.text);
    d->file.path = p->path;
    d->file.before = is_new ? NULL : &p->saved;
    page_encode(p, &d->text, &d->file.after);
    TRY(writer_replace(&s->writer, headline, &d->file, 1, err));
    if (!d->file.applied) {
        synthesis_log(s, "%s changed on disk meanwhile, and waits for the next run", d->stem);
        return GESSO_OK;
    }
    *(is_new ? &s->created : &s->patched) += 1;
    if (d->has_new_lead) TRY(state_record_lead(&s->state, d->stem, hash.text, err));
    TRY(state_record_folds(&s->state, d->outcomes, d->subject->keys, err));
    synthesis_log(s, "%s %s", is_new ? "created" : "updated", d->stem);
    return GESSO_OK;
}

static gesso_status write_page(synthesis *s, draft *d, const page *p, gesso_error *err) {
    buffer_append(&d->text, p->text.data, p->text.length);
    if (!p->text.length) buffer_printf(&d->text, "# %s\n", d->title);
    TRY(reparse(d, err));
    for (size_t i = 0; i < json_array_size(d->subject->pending); i++)
        TRY(fold(s, d, json_array_get(d->subject->pending, i), err));
    if (!d->written) return state_record_folds(&s->state, d->outcomes, d->subject->keys, err);
    TRY(renew_lead(s, d, err));
    const char *refusal = edit_refusal(&p->parsed, &d->parsed);
    if (refusal == edit_no_memory) return error_no_memory(err);
    return refusal ? refuse(s, d, refusal, err) : save(s, d, p, err);
}

/* An obstacle that the user can mend is looked for first, so that no model call is wasted and the chunks stay pending.
 */
static gesso_status write_subject(synthesis *s, const subject *about, gesso_error *err) {
    char relative[PATH_MAX], path[PATH_MAX];
    snprintf(relative, sizeof relative, ARTICLES_FOLDER "/%s.md", about->stem.data);
    TRY(path_join(path, s->writer.root, relative, err));
    const page blank = {.path = relative, .parsed.text = slice_of("")};
    const char *obstacle = about->page                           ? edit_obstacle(about->page)
                           : lstat(path, &(struct stat){0}) == 0 ? "something else has its file's name"
                                                                 : NULL;
    if (obstacle) {
        synthesis_log(s, "%s waits, as %s", about->stem.data, obstacle);
        return GESSO_OK;
    }
    draft d = {about, buffer_text(&about->title), about->stem.data, .outcomes = json_object()};
    const gesso_status status = write_page(s, &d, about->page ? about->page : &blank, err);
    buffer_free(&d.text);
    buffer_free(&d.reply);
    buffer_free(&d.file.after);
    buffer_free(&d.file.trailers);
    article_free(&d.parsed);
    json_decref(d.outcomes);
    return status;
}

gesso_status stage_write(synthesis *s, gesso_error *err) {
    size_t put_off = 0;
    for (size_t i = 0; i < s->subjects.count; i++) {
        const subject *about = &s->subjects.items[i];
        if (!json_array_size(about->pending)) continue;
        TRY(synthesis_go_on(s, err));
        if (about->page || s->created < s->options.limit)
            TRY(write_subject(s, about, err));
        else
            put_off++;
    }
    if (put_off) synthesis_log(s, "new articles left for the next run: %zu", put_off);
    return GESSO_OK;
}
