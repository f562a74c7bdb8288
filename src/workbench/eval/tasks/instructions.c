/* Where a rule looks odd, it is the published checker's, so that scores can be set beside published ones. Those marked
 * "approximate" stand in for a language detector, or for a trained splitter of sentences and words. */
#include "workbench/eval/tasks/instructions.h"

#include <math.h>
#include <stdio.h>

#include "base/size.h"

enum { ARGUMENTS_MAX = 3 };

/* A reply and an instruction's arguments, in the order of its row in the table. */
typedef struct {
    searcher *searcher;
    slice reply;
    const json_t *given[ARGUMENTS_MAX];
} trial;

static slice text_at(const trial *t, size_t index) { return slice_of_json(t->given[index]); }
static size_t number_at(const trial *t, size_t index) { return (size_t)json_number_value(t->given[index]); }

/* For the instructions whose arguments start with a number and a relation. */
static bool within_bound(const trial *t, size_t count) {
    return json_is_text(t->given[1], "at least") == (count >= number_at(t, 0));
}

static size_t count_of(const trial *t, const char *expression) {
    return search(t->searcher, t->reply, expression, NULL).count;
}

static size_t count_literal(const trial *t, const char *before, slice literal, const char *after) {
    return search_literal(t->searcher, t->reply, before, literal, after).count;
}

/* ---- Keywords ---- */

static bool has_keywords(const trial *t) {
    for (size_t i = 0; i < json_array_size(t->given[0]); i++)
        if (!count_literal(t, "(?i)", slice_of_json(json_array_get(t->given[0], i)), "")) return false;
    return true;
}

static bool avoids_words(const trial *t) {
    for (size_t i = 0; i < json_array_size(t->given[0]); i++)
        if (count_literal(t, "(?i)\\b", slice_of_json(json_array_get(t->given[0], i)), "\\b")) return false;
    return true;
}

static bool has_frequency(const trial *t) {
    return within_bound(t, count_literal(t, "(?i)", slice_trimmed(text_at(t, 2)), ""));
}

/* ---- Language ---- */

static const struct {
    const char *codes, *scripts;
} languages[] = {
    {"de en es fi fr it pl pt sw vi", "\\p{Latin}"},
    {"bg ru uk", "\\p{Cyrillic}"},
    {"ar fa ur", "\\p{Arabic}"},
    {"hi mr ne", "\\p{Devanagari}"},
    {"ja", "\\p{Han}\\p{Hiragana}\\p{Katakana}"},
    {"zh", "\\p{Han}"},
    {"ko", "\\p{Hangul}"},
    {"bn", "\\p{Bengali}"},
    {"gu", "\\p{Gujarati}"},
    {"he", "\\p{Hebrew}"},
    {"kn", "\\p{Kannada}"},
    {"ml", "\\p{Malayalam}"},
    {"pa", "\\p{Gurmukhi}"},
    {"ta", "\\p{Tamil}"},
    {"te", "\\p{Telugu}"},
    {"th", "\\p{Thai}"},
};

static const char *scripts_of(slice code) {
    for (size_t i = 0; i < COUNT(languages); i++)
        for (slice rest = slice_of(languages[i].codes); rest.text;)
            if (slice_equal(take_piece(&rest, " "), code)) return languages[i].scripts;
    return NULL;
}

/* Approximate. */
static bool is_in_language(const trial *t) {
    char in_script[96];
    snprintf(in_script, sizeof in_script, "(?=\\p{L})[%s]", scripts_of(text_at(t, 0)));
    return 2 * count_of(t, in_script) > count_of(t, "\\p{L}");
}

/* ---- Length ---- */

/* Unicode's word characters. PCRE2's \w leaves out the marks, and would split a Hindi word at its vowels. */
static bool has_word_count(const trial *t) {
    return within_bound(t, count_of(t, "[\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200C}\\x{200D}]+"));
}

/* Approximate. */
static bool has_sentence_count(const trial *t) {
    return within_bound(t, 1 + search(t->searcher, slice_trimmed(t->reply), "[.!?]\\s", NULL).count);
}

typedef struct {
    bool sound; /* no piece is blank, but for the first and the last */
    size_t count;
    slice first, last; /* trimmed */
} division;

static division divide(slice text, const char *separator) {
    division d = {.sound = true};
    for (bool opening = true; text.text; opening = false) {
        const slice piece = slice_trimmed(take_piece(&text, separator));
        if (!piece.length) {
            d.sound &= opening || !text.text;
            continue;
        }
        if (!d.count++) d.first = piece;
        d.last = piece;
    }
    return d;
}

static bool has_paragraph_count(const trial *t) {
    const division d = divide(t->reply, "***");
    return d.sound && d.count == number_at(t, 0);
}

/* Blank pieces do not count as paragraphs, but they do have a place. */
static bool paragraph_starts_with(const trial *t) {
    const size_t count = divide(t->reply, "\n\n").count, place = number_at(t, 1);
    if (count != number_at(t, 0) || !place || place > count) return false;
    slice rest = t->reply, paragraph = {0};
    for (size_t i = 0; i < place && rest.text; i++) paragraph = slice_trimmed(take_piece(&rest, "\n\n"));
    const slice word = search(t->searcher, paragraph, "\\A'*+\"*+\\K[^\\s.,?!'\"]+", NULL).first;
    return word.text && equal_in_any_case(t->searcher, word, text_at(t, 2));
}

/* ---- Content and format ---- */

static bool has_placeholders(const trial *t) { return count_of(t, "\\[[^\\]\\n]*\\]") >= number_at(t, 0); }

static bool has_postscript(const trial *t) {
    const slice marker = slice_trimmed(text_at(t, 0));
    if (slice_equal(marker, slice_of("P.S."))) return count_of(t, "(?i)p\\.\\s?s\\.");
    if (slice_equal(marker, slice_of("P.P.S"))) return count_of(t, "(?i)p\\.\\s?p\\.\\s?s");
    return count_literal(t, "(?i)", marker, "");
}

/* The two kinds are counted apart, because a lone * takes the next line with it. */
static bool has_bullets(const trial *t) {
    return count_of(t, "^\\s*\\*[^*][^\\n]*") + count_of(t, "^\\s*-[^\\n]*") == number_at(t, 0);
}

static bool highlights_something(slice match) { return !is_blank(stripped(match, '*', '*')); }

static bool has_highlights(const trial *t) {
    return search(t->searcher, t->reply, "\\*[^*\\n]*\\*", highlights_something).count +
               search(t->searcher, t->reply, "\\*\\*[^*\\n]*\\*\\*", highlights_something).count >=
           number_at(t, 0);
}

static bool has_sections(const trial *t) {
    return count_literal(t, "", slice_trimmed(text_at(t, 1)), "\\s?\\d+") >= number_at(t, 0);
}

static bool gives_a_set_answer(const trial *t) { return count_of(t, "My answer is (?:yes|no|maybe)\\."); }

static bool is_json(const trial *t) {
    static const char *const fences[] = {"```json", "```Json", "```JSON", "```"};
    slice text = slice_trimmed(t->reply);
    for (size_t i = 0; i < COUNT(fences); i++) take_prefix(&text, fences[i]);
    take_suffix(&text, "```");
    text = slice_trimmed(text);
    json_t *value = NULL;
    json_parse_if_valid(text.text, text.length, &value, &t->searcher->error);
    const bool parses = value != NULL;
    json_decref(value);
    return parses;
}

static bool names_something(slice match) { return !is_blank(stripped(match, '<', '>')); }
static bool has_title(const trial *t) { return search(t->searcher, t->reply, "<<[^\\n]+>>", names_something).count; }

/* ---- Starts and ends ---- */

static bool has_two_responses(const trial *t) {
    const division d = divide(t->reply, "******");
    return d.sound && d.count == 2 && !slice_equal(d.first, d.last);
}

static bool repeats_prompt(const trial *t) { return count_literal(t, "(?i)\\A\\s*", slice_trimmed(text_at(t, 0)), ""); }

static bool ends_with_phrase(const trial *t) {
    return search_literal(t->searcher, stripped(slice_trimmed(t->reply), '"', '"'), "(?i)",
                          slice_trimmed(text_at(t, 0)), "\\z")
        .count;
}

static bool is_quoted(const trial *t) {
    slice text = slice_trimmed(t->reply);
    return take_prefix(&text, "\"") && take_suffix(&text, "\"");
}

/* ---- Case and punctuation; the first three are approximate ---- */

static bool is_upper_case(const trial *t) { return count_of(t, "\\p{Lu}") && !count_of(t, "[\\p{Ll}\\p{Lt}]"); }
static bool is_lower_case(const trial *t) { return count_of(t, "\\p{Ll}") && !count_of(t, "[\\p{Lu}\\p{Lt}]"); }

static bool has_capital_words(const trial *t) {
    const size_t words = count_of(t, "(?<![\\w-]|\\w['’])(?![\\w-]*\\p{Ll})(?=[\\w-]*\\p{Lu})[\\w-]+");
    return within_bound(t, words);
}

static bool has_no_comma(const trial *t) { return !memchr(t->reply.text, ',', t->reply.length); }

/* ---- The table ---- */

typedef enum { TEXT, TEXTS, NUMBER, RELATION, LANGUAGE } argument_kind;

typedef struct {
    const char *id;
    bool (*is_met)(const trial *t);
    struct {
        const char *name;
        argument_kind kind;
    } arguments[ARGUMENTS_MAX];
} instruction;

static const instruction instructions[] = {
    {"keywords:existence", has_keywords, {{"keywords", TEXTS}}},
    {"keywords:forbidden_words", avoids_words, {{"forbidden_words", TEXTS}}},
    {"keywords:frequency", has_frequency, {{"frequency", NUMBER}, {"relation", RELATION}, {"keyword", TEXT}}},
    {"keywords:letter_frequency",
     has_frequency,
     {{"let_frequency", NUMBER}, {"let_relation", RELATION}, {"letter", TEXT}}},
    {"language:response_language", is_in_language, {{"language", LANGUAGE}}},
    {"length_constraints:number_words", has_word_count, {{"num_words", NUMBER}, {"relation", RELATION}}},
    {"length_constraints:number_sentences", has_sentence_count, {{"num_sentences", NUMBER}, {"relation", RELATION}}},
    {"length_constraints:number_paragraphs", has_paragraph_count, {{"num_paragraphs", NUMBER}}},
    {"length_constraints:nth_paragraph_first_word",
     paragraph_starts_with,
     {{"num_paragraphs", NUMBER}, {"nth_paragraph", NUMBER}, {"first_word", TEXT}}},
    {"detectable_content:number_placeholders", has_placeholders, {{"num_placeholders", NUMBER}}},
    {"detectable_content:postscript", has_postscript, {{"postscript_marker", TEXT}}},
    {"detectable_format:number_bullet_lists", has_bullets, {{"num_bullets", NUMBER}}},
    {"detectable_format:number_highlighted_sections", has_highlights, {{"num_highlights", NUMBER}}},
    {"detectable_format:multiple_sections", has_sections, {{"num_sections", NUMBER}, {"section_spliter", TEXT}}},
    {"detectable_format:constrained_response", gives_a_set_answer, {{0}}},
    {"detectable_format:json_format", is_json, {{0}}},
    {"detectable_format:title", has_title, {{0}}},
    {"combination:two_responses", has_two_responses, {{0}}},
    {"combination:repeat_prompt", repeats_prompt, {{"prompt_to_repeat", TEXT}}},
    {"startend:end_checker", ends_with_phrase, {{"end_phrase", TEXT}}},
    {"startend:quotation", is_quoted, {{0}}},
    {"change_case:english_capital", is_upper_case, {{0}}},
    {"change_case:english_lowercase", is_lower_case, {{0}}},
    {"change_case:capital_word_frequency",
     has_capital_words,
     {{"capital_frequency", NUMBER}, {"capital_relation", RELATION}}},
    {"punctuation:no_comma", has_no_comma, {{0}}},
};

static const instruction *find(const char *id) {
    for (size_t i = 0; i < COUNT(instructions); i++)
        if (strcmp(instructions[i].id, id) == 0) return &instructions[i];
    return NULL;
}

/* What the value should have been, or NULL if it is that. */
static const char *fault_of(argument_kind kind, const json_t *value) {
    switch (kind) {
    case TEXT: return is_blank(slice_of_json(value)) ? "some text" : NULL;
    case TEXTS:
        for (size_t i = 0; i < json_array_size(value); i++)
            if (fault_of(TEXT, json_array_get(value, i))) return "a list of words";
        return json_is_array(value) ? NULL : "a list of words";
    case NUMBER: { /* a table with gaps in a column is saved with 3.0 for 3 */
        const double number = json_is_number(value) ? json_number_value(value) : -1;
        return number >= 0 && number <= INT32_MAX && number == floor(number) ? NULL : "a whole number";
    }
    case RELATION:
        return json_is_text(value, "at least") || json_is_text(value, "less than") ? NULL
                                                                                   : "\"at least\" or \"less than\"";
    default: return scripts_of(slice_of_json(value)) ? NULL : "the code of one of IFEval's languages, such as \"hi\"";
    }
}

gesso_status instruction_check(const char *id, const json_t *arguments, gesso_error *err) {
    const instruction *rule = find(id);
    if (!rule) return error_set(err, GESSO_INVALID, "the instruction \"%.80s\" is unknown", id);
    for (size_t i = 0; i < ARGUMENTS_MAX && rule->arguments[i].name; i++) {
        const char *name = rule->arguments[i].name;
        const char *wanted = fault_of(rule->arguments[i].kind, json_member(arguments, name));
        if (wanted) return error_set(err, GESSO_INVALID, "\"%s\" of %s must be %s", name, id, wanted);
    }
    return GESSO_OK;
}

bool instruction_is_met(searcher *s, const char *id, const json_t *arguments, slice reply) {
    const instruction *rule = find(id);
    if (!rule || is_blank(reply)) return false;
    trial t = {.searcher = s, .reply = reply};
    for (size_t i = 0; i < ARGUMENTS_MAX && rule->arguments[i].name; i++)
        t.given[i] = json_member(arguments, rule->arguments[i].name);
    return rule->is_met(&t);
}
