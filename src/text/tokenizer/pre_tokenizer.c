#include "text/tokenizer/pre_tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/tokenizer/unicode.h"

/* What becomes of a match. */
typedef enum { REMOVED, ISOLATED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS } behavior;

/* The file's pre-tokenizers are all made of these four. */
typedef struct pre_tokenizer_step {
    enum { SPLIT, REPLACE, PREFIX, SPELL_BYTES } kind;
    pattern pattern;   /* SPLIT and REPLACE */
    behavior behavior; /* SPLIT */
    bool invert;       /* SPLIT: what lies between the matches counts as matched */
    const char *text;  /* REPLACE and PREFIX */
    size_t length;
    bool first_only; /* PREFIX: only for the piece that opens the input */
} step;

/* ---- Reading ---- */

/* Takes over the step's pattern, even if it fails. */
static gesso_status add_step(pre_tokenizer *s, step added, gesso_error *err) {
    if (s->count < PRE_TOKENIZER_STEPS_MAX && ARRAY_RESERVE(s->steps, s->capacity, s->count + 1)) {
        s->steps[s->count++] = added;
        return GESSO_OK;
    }
    pattern_free(&added.pattern);
    return s->count < PRE_TOKENIZER_STEPS_MAX ? error_no_memory(err)
                                              : error_set(err, GESSO_UNSUPPORTED, "too many steps");
}

static gesso_status add_split(pre_tokenizer *s, const char *expression, behavior how, gesso_error *err) {
    TRY(add_step(s, (step){.kind = SPLIT, .behavior = how}, err));
    return pattern_compile(expression, strlen(expression), &s->steps[s->count - 1].pattern, err);
}

static gesso_status read_behavior(const json_t *given, behavior *out, gesso_error *err) {
    static const char *const names[] = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
    *out = ISOLATED;
    for (size_t i = 0; i < COUNT(names); i++) {
        if (!member_is(given, "behavior", names[i])) continue;
        *out = (behavior)i;
        return GESSO_OK;
    }
    return json_member(given, "behavior") ? error_set(err, GESSO_UNSUPPORTED, "its behavior is unknown") : GESSO_OK;
}

static gesso_status read_split(void *stage, const json_t *given, gesso_error *err) {
    pre_tokenizer *s = stage;
    step added = {.kind = SPLIT, .invert = member_flag(given, "invert", false)};
    TRY(read_behavior(given, &added.behavior, err));
    TRY(add_step(s, added, err));
    return pattern_read(given, &s->steps[s->count - 1].pattern, err);
}

static gesso_status read_digits(void *s, const json_t *given, gesso_error *err) {
    return add_split(s, "\\p{N}", member_flag(given, "individual_digits", false) ? ISOLATED : CONTIGUOUS, err);
}

static gesso_status read_punctuation(void *s, const json_t *given, gesso_error *err) {
    behavior how;
    TRY(read_behavior(given, &how, err));
    /* ASCII's symbols count as punctuation, and so does U+166D, as it did in Unicode 8. */
    return add_split(s, "[\\p{P}$+<=>^`|~\\x{166D}]", how, err);
}

static gesso_status read_whitespace_split(void *s, const json_t *given, gesso_error *err) {
    (void)given;
    return add_split(s, "\\s+", REMOVED, err);
}

static gesso_status read_bert(void *s, const json_t *given, gesso_error *err) {
    TRY(read_whitespace_split(s, given, err));
    return read_punctuation(s, NULL, err);
}

static gesso_status read_byte_level(void *s, const json_t *given, gesso_error *err) {
    static const char gpt2_words[] =
        "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    if (member_flag(given, "add_prefix_space", true))
        TRY(add_step(s, (step){.kind = PREFIX, .text = " ", .length = 1}, err));
    if (member_flag(given, "use_regex", true)) TRY(add_split(s, gpt2_words, ISOLATED, err));
    return add_step(s, (step){.kind = SPELL_BYTES}, err);
}

static gesso_status read_metaspace(void *s, const json_t *given, gesso_error *err) {
    const char *mark;
    size_t length;
    TRY(member_text(given, "replacement", &mark, &length, err));
    if (!length) return error_set(err, GESSO_INVALID, "the replacement is empty");
    const pattern spaces = {.literal = " ", .literal_length = 1}, marks = {.literal = mark, .literal_length = length};
    const bool first_only = member_is(given, "prepend_scheme", "first");
    TRY(add_step(s, (step){.kind = REPLACE, .pattern = spaces, .text = mark, .length = length}, err));
    if (metaspace_prepends(given))
        TRY(add_step(s, (step){.kind = PREFIX, .text = mark, .length = length, .first_only = first_only}, err));
    if (!member_flag(given, "split", true)) return GESSO_OK;
    return add_step(s, (step){.kind = SPLIT, .pattern = marks, .behavior = MERGED_WITH_NEXT}, err);
}

gesso_status pre_tokenizer_read(const json_t *tree, pre_tokenizer *out, gesso_error *err) {
    static const step_reader readers[] = {
        {"ByteLevel", read_byte_level},    {"Digits", read_digits}, {"Metaspace", read_metaspace},
        {"Punctuation", read_punctuation}, {"Split", read_split},   {"WhitespaceSplit", read_whitespace_split},
        {"BertPreTokenizer", read_bert},
    };
    return read_stage(tree, &(stage_format){"pre_tokenizer", "pretokenizers", readers, COUNT(readers)}, out, err);
}

void pre_tokenizer_free(pre_tokenizer *s) {
    for (size_t i = 0; i < s->count; i++) pattern_free(&s->steps[i].pattern);
    free(s->steps);
    *s = (pre_tokenizer){0};
}

/* ---- Splitting ---- */

typedef struct {
    const char *text;
    size_t length;
    bool first;
} piece;

static gesso_status run_from(splitting *run, size_t index, piece p, gesso_error *err);

/* A SPLIT step sees its piece as stretches, each a match or the gap between two, and gathers them into new pieces. */
typedef struct {
    splitting *run;
    size_t index;
    piece whole;
    size_t start, end; /* gathered so far */
    bool matched;      /* the last stretch */
} gathering;

static gesso_status pass_on(gathering *g, gesso_error *err) {
    const piece gathered = {g->whole.text + g->start, g->end - g->start, g->whole.first && !g->start};
    g->start = g->end;
    return gathered.length ? run_from(g->run, g->index + 1, gathered, err) : GESSO_OK;
}

static gesso_status add_stretch(gathering *g, size_t end, bool is_match, gesso_error *err) {
    const step *s = &g->run->pre_tokenizer->steps[g->index];
    const bool matched = is_match != s->invert;
    const bool joins = (s->behavior == CONTIGUOUS && matched == g->matched) ||
                       (s->behavior == MERGED_WITH_PREVIOUS && matched && !g->matched) ||
                       (s->behavior == MERGED_WITH_NEXT && !matched && g->matched);
    if (!joins) TRY(pass_on(g, err));
    if (s->behavior == REMOVED && matched) g->start = end;
    g->end = end;
    g->matched = matched;
    return GESSO_OK;
}

static gesso_status split(gathering *g, pattern_search *search, gesso_error *err) {
    while (pattern_next(search)) {
        if (search->start > g->end) TRY(add_stretch(g, search->start, false, err));
        TRY(add_stretch(g, search->end, true, err));
    }
    TRY(pattern_search_status(search, err));
    if (g->end < g->whole.length) TRY(add_stretch(g, g->whole.length, false, err));
    return pass_on(g, err);
}

static void spell_bytes(piece p, buffer *out) {
    if (!buffer_reserve(out, 2 * p.length)) return;
    for (size_t i = 0; i < p.length; i++)
        out->length += utf8_encode(character_of_byte((unsigned char)p.text[i]), out->data + out->length);
    out->data[out->length] = '\0';
}

static gesso_status run_from(splitting *run, size_t index, piece p, gesso_error *err) {
    for (; index < run->pre_tokenizer->count; index++) {
        const step *s = &run->pre_tokenizer->steps[index];
        pattern_search search = {.pattern = &s->pattern, .text = p.text, .length = p.length, .scratch = run->scratch};
        buffer *out = &run->respelled[index];
        buffer_truncate(out, 0);
        switch (s->kind) {
        case SPLIT: return split(&(gathering){.run = run, .index = index, .whole = p}, &search, err);
        case REPLACE: TRY(pattern_replace(&search, s->text, s->length, out, err)); break;
        case SPELL_BYTES: spell_bytes(p, out); break;
        case PREFIX:
            if ((s->first_only && !p.first) || (p.length >= s->length && !memcmp(p.text, s->text, s->length))) continue;
            buffer_append(out, s->text, s->length);
            buffer_append(out, p.text, p.length);
            break;
        }
        if (out->failed) return error_no_memory(err);
        p = (piece){out->data, out->length, p.first};
    }
    return run->take_word(run->context, p.text, p.length, err);
}

gesso_status splitting_run(splitting *run, const char *text, size_t length, bool first, gesso_error *err) {
    return length ? run_from(run, 0, (piece){text, length, first}, err) : GESSO_OK;
}

void splitting_free(splitting *run) {
    for (size_t i = 0; i < COUNT(run->respelled); i++) buffer_free(&run->respelled[i]);
}
