#include "text/tokenizer/normalizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/tokenizer/charsmap.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/tokenizer/unicode.h"

typedef struct normalizer_step {
    enum { NORMAL_FORM, LOWERCASE, PREPEND, REPLACE, STRIP, STRIP_MARKS, CLEAN, SPACE_IDEOGRAPHS, CHARSMAP } kind;
    bool composed, compatible; /* NORMAL_FORM */
    bool left, right;          /* STRIP */
    bool all_marks;            /* STRIP_MARKS */
    charsmap map;              /* CHARSMAP */
    pattern pattern;           /* REPLACE */
    const char *text;          /* PREPEND and REPLACE */
    size_t length;
} step;

static gesso_status add_step(normalizer *n, step added, gesso_error *err) {
    if (!ARRAY_RESERVE(n->steps, n->capacity, n->count + 1)) return error_no_memory(err);
    n->steps[n->count++] = added;
    return GESSO_OK;
}

static gesso_status read_normal_form(void *n, const json_t *given, gesso_error *err) {
    const char *form = json_text_or_null(given, "type");
    return add_step(n, (step){.kind = NORMAL_FORM, .composed = strchr(form, 'C'), .compatible = strchr(form, 'K')},
                    err);
}

static gesso_status read_lowercase(void *n, const json_t *given, gesso_error *err) {
    (void)given;
    return add_step(n, (step){.kind = LOWERCASE}, err);
}

static gesso_status read_prepend(void *n, const json_t *given, gesso_error *err) {
    step added = {.kind = PREPEND};
    TRY(member_text(given, "prepend", &added.text, &added.length, err));
    return add_step(n, added, err);
}

static gesso_status read_replace(void *stage, const json_t *given, gesso_error *err) {
    normalizer *n = stage;
    step added = {.kind = REPLACE};
    TRY(member_text(given, "content", &added.text, &added.length, err));
    TRY(add_step(n, added, err));
    return pattern_read(given, &n->steps[n->count - 1].pattern, err);
}

static gesso_status read_strip(void *n, const json_t *given, gesso_error *err) {
    const bool left = member_flag(given, "strip_left", true), right = member_flag(given, "strip_right", true);
    return add_step(n, (step){.kind = STRIP, .left = left, .right = right}, err);
}

static gesso_status read_strip_accents(void *n, const json_t *given, gesso_error *err) {
    (void)given;
    return add_step(n, (step){.kind = STRIP_MARKS, .all_marks = true}, err);
}

static gesso_status read_bert(void *n, const json_t *given, gesso_error *err) {
    const bool lowercase = member_flag(given, "lowercase", true);
    if (member_flag(given, "clean_text", true)) TRY(add_step(n, (step){.kind = CLEAN}, err));
    if (member_flag(given, "handle_chinese_chars", true)) TRY(add_step(n, (step){.kind = SPACE_IDEOGRAPHS}, err));
    if (member_flag(given, "strip_accents", lowercase)) {
        TRY(add_step(n, (step){.kind = NORMAL_FORM}, err));
        TRY(add_step(n, (step){.kind = STRIP_MARKS}, err));
    }
    return lowercase ? add_step(n, (step){.kind = LOWERCASE}, err) : GESSO_OK;
}

static gesso_status read_precompiled(void *stage, const json_t *given, gesso_error *err) {
    normalizer *n = stage;
    const char *base64;
    size_t length;
    TRY(member_text(given, "precompiled_charsmap", &base64, &length, err));
    TRY(add_step(n, (step){.kind = CHARSMAP}, err));
    return charsmap_read(base64, length, &n->steps[n->count - 1].map, err);
}

gesso_status normalizer_read(const json_t *tree, normalizer *out, gesso_error *err) {
    static const step_reader readers[] = {
        {"NFC", read_normal_form},
        {"NFD", read_normal_form},
        {"NFKC", read_normal_form},
        {"NFKD", read_normal_form},
        {"Lowercase", read_lowercase},
        {"Prepend", read_prepend},
        {"Replace", read_replace},
        {"Strip", read_strip},
        {"StripAccents", read_strip_accents},
        {"BertNormalizer", read_bert},
        {"Precompiled", read_precompiled},
    };
    return read_stage(tree, &(stage_format){"normalizer", "normalizers", readers, COUNT(readers)}, out, err);
}

void normalizer_free(normalizer *n) {
    for (size_t i = 0; i < n->count; i++) {
        pattern_free(&n->steps[i].pattern);
        buffer_free(&n->steps[i].map.bytes);
    }
    free(n->steps);
    *n = (normalizer){0};
}

static gesso_status apply_step(const step *s, const char *text, size_t length, buffer *out, pcre2_match_data *scratch,
                               gesso_error *err) {
    switch (s->kind) {
    case NORMAL_FORM: append_normal_form(out, text, length, s->composed, s->compatible); break;
    case LOWERCASE: append_lowercase(out, text, length); break;
    case STRIP_MARKS: append_without_marks(out, text, length, s->all_marks); break;
    case CLEAN: append_cleaned(out, text, length); break;
    case SPACE_IDEOGRAPHS: append_spaced_ideographs(out, text, length); break;
    case CHARSMAP: charsmap_apply(&s->map, text, length, out); break;
    case PREPEND:
        buffer_append(out, s->text, s->length);
        buffer_append(out, text, length);
        break;
    case REPLACE: {
        pattern_search search = {.pattern = &s->pattern, .text = text, .length = length, .scratch = scratch};
        return pattern_replace(&search, s->text, s->length, out, err);
    }
    case STRIP: {
        const size_t start = s->left ? leading_space(text, length) : 0, rest = length - start;
        buffer_append(out, text + start, rest - (s->right ? trailing_space(text + start, rest) : 0));
        break;
    }
    }
    return out->failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status normalizer_apply(const normalizer *n, const char **text, size_t *length, buffer buffers[2],
                              pcre2_match_data *scratch, gesso_error *err) {
    for (size_t i = 0; i < n->count && *length; i++) {
        buffer *out = &buffers[i % 2];
        buffer_truncate(out, 0);
        TRY(apply_step(&n->steps[i], *text, *length, out, scratch, err));
        *text = out->data;
        *length = out->length;
    }
    return GESSO_OK;
}
