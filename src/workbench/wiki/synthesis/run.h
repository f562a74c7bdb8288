/* What the stages of a run share. */
#pragma once

#include "workbench/wiki/synthesis.h"
#include "workbench/wiki/synthesis/state.h"
#include "workbench/wiki/synthesis/subjects.h"
#include "workbench/wiki/writer.h"

struct synthesis {
    synthesis_options options;
    wiki_writer writer;
    synthesis_state state;
    buffer policy;
    wiki wiki;
    subject_list subjects;
    json_t *chats, *chunks; /* sets of those that had work waiting */
    size_t created, patched, rejected;
};

void synthesis_log(const synthesis *s, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Fails once the run has been asked to stop, or denied memory. */
gesso_status synthesis_go_on(const synthesis *s, gesso_error *err);
/* Asks the model, and releases the prompt. *reply is as `ask` leaves it, but always UTF-8 without a NUL. */
gesso_status synthesis_consult(const synthesis *s, buffer *prompt, size_t max_tokens, buffer *reply, gesso_error *err);

/* Appends the user's two files in Meta/, as a prompt shows them. */
gesso_status policy_read(const char *root, buffer *out, gesso_error *err);

/* What the model is asked. No prompt holds a sample answer, which a small model would repeat, and chat text is always
 * quoted. `messages` are rows of state_messages. */
void prompt_to_extract(buffer *out, const char *policy, const json_t *messages);
void prompt_to_write(buffer *out, const char *policy, const json_t *messages, const char *title, const article *a);
void prompt_for_lead(buffer *out, const char *title, const article *a);

gesso_status stage_write(synthesis *s, gesso_error *err);
gesso_status stage_link(synthesis *s, gesso_error *err);
