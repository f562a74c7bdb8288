/* Reads tokenizer.json. Nearly all of its bytes are the vocabulary and the merges, which are streamed straight into
 * flat tables; a tree of them would take five times as long and 200 MB. The small remainder becomes a JSON tree. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/vocabulary.h"

typedef struct {
    buffer text; /* each merge's left and right spelling, which together spell its result, one merge after another */
    struct merge_lengths {
        uint32_t left, right;
    } * lengths; /* [count], best rank first */
    size_t count, capacity;
} merge_list;

/* *tree lacks the contents of model.vocab and model.merges. The caller frees all three results, on failure too. */
gesso_status tokenizer_json_read(const char *path, json_t **tree, vocabulary *words, merge_list *merges,
                                 gesso_error *err);
void merge_list_free(merge_list *merges);

/* ---- Reading the tree ---- */

/* Whether a member is that string. */
bool member_is(const json_t *object, const char *key, const char *text);
/* A boolean member, or `absent`. */
bool member_flag(const json_t *object, const char *key, bool absent);
/* A member that must be a string. It belongs to the tree. */
gesso_status member_text(const json_t *object, const char *key, const char **text, size_t *length, gesso_error *err);
/* Whether the value is a token id, which is then stored. */
bool read_token_id(const json_t *value, int32_t *id);

/* Each stage of the pipeline is null, one step, or a Sequence of steps. A stage has a table of the steps that it knows.
 */
typedef struct {
    const char *type;
    gesso_status (*read)(void *stage, const json_t *step, gesso_error *err); /* NULL: the step changes nothing here */
} step_reader;

typedef struct {
    const char *name;         /* its key in the file */
    const char *sequence_key; /* where a Sequence lists its steps */
    const step_reader *readers;
    size_t reader_count;
} stage_format;

/* Reads the stage's steps in order. A step of a type not in the table is refused by name. */
gesso_status read_stage(const json_t *tree, const stage_format *format, void *stage, gesso_error *err);

/* Whether a Metaspace step puts its mark before a text. Older files say so with add_prefix_space. */
static inline bool metaspace_prepends(const json_t *step) {
    return member_flag(step, "add_prefix_space", true) && !member_is(step, "prepend_scheme", "never");
}
