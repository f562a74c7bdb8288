/* The template of "Q:" and "A:" lines. */
#include <ctype.h>

#include "workbench/jobs/dataset/template.h"

/* What follows the label, if the line opens with one such as "Q:"; else NULL. */
static const char *after_label(slice line, char letter) {
    line = slice_trim(line);
    return line.length >= 2 && toupper((unsigned char)*line.text) == letter && line.text[1] == ':' ? line.text + 2
                                                                                                   : NULL;
}

static bool answer_comes_next(reader text) {
    for (slice line; read_line(&text, &line) && !after_label(line, 'Q');)
        if (after_label(line, 'A')) return true;
    return false;
}

typedef struct {
    size_t line; /* 0 before any text */
    const char *question, *question_end, *answer;
} pair;

static gesso_status add_pair(dataset *d, pair p, const char *end, gesso_error *err) {
    if (p.answer) {
        const slice question = slice_trim((slice){p.question, (size_t)(p.question_end - p.question)});
        const slice answer = slice_trim((slice){p.answer, (size_t)(end - p.answer)});
        if (question.length && answer.length)
            return dataset_add_messages(d, messages_json(NULL, slice_json(question), slice_json(answer)), err);
    }
    if (p.line) dataset_skip(d, p.line, "the block lacks a \"Q:\" line, or an \"A:\" line after it");
    return GESSO_OK;
}

/* An answer runs on, over blank lines, until the next question. A "Q:" in the middle of a paragraph of an answer is a
 * question only if it gets an answer of its own. */
gesso_status dataset_from_qa_pairs(dataset *d, gesso_error *err) {
    reader text = dataset_reader(d, "pairs_text");
    pair p = {0};
    bool after_blank = true;
    for (slice line; read_line(&text, &line); after_blank = !slice_trim(line).length) {
        if (after_label(line, 'Q') && (after_blank || !p.answer || answer_comes_next(text))) {
            TRY(add_pair(d, p, line.text, err));
            p = (pair){.line = text.line, .question = after_label(line, 'Q')};
        } else if (p.question && !p.answer && after_label(line, 'A')) {
            p.question_end = line.text;
            p.answer = after_label(line, 'A');
        } else if (!p.line && slice_trim(line).length) {
            p.line = text.line;
        }
    }
    return add_pair(d, p, text.rest, err);
}
