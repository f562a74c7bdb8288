#include "text/tokenizer/post_processor.h"

#include <stdlib.h>

#include "base/optional.h"
#include "base/size.h"

static gesso_status add_id(const post_processor *p, const json_t *value, const char *name, token_list *to,
                           gesso_error *err) {
    int32_t id;
    if (!read_token_id(value, &id) || (size_t)id >= p->id_count)
        return error_set(err, GESSO_INVALID, "%.80s has an invalid id", name);
    return token_list_append(to, id) ? GESSO_OK : error_no_memory(err);
}

static gesso_status check_first(const post_processor *p, gesso_error *err) {
    if (!p->single.before.count && !p->single.after.count) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "only one template is supported");
}

/* A template lists special tokens and the sequences A and B, each with a segment id. *fits says whether it has the
 * wanted number of sequences, in order, and segment ids that rise from 0 to 1 between the two, if at all. */
static gesso_status read_frame(post_processor *p, const json_t *step, bool is_pair, bool *fits, gesso_error *err) {
    const json_t *pieces = json_member(step, is_pair ? "pair" : "single");
    sequence_frame *frame = is_pair ? &p->pair : &p->single;
    size_t sequences = 0;
    *fits = true;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *piece = json_array_get(pieces, i), *sequence = json_member(piece, "Sequence");
        const json_t *special = json_member(piece, "SpecialToken");
        const json_int_t segment = json_number(sequence ? sequence : special, "type_id");
        if (is_pair && segment == 1 && sequences == 1 && !frame->has_segments) {
            frame->has_segments = true;
            frame->first_segment_tail = frame->between.count;
        }
        *fits &= !is_pair || segment == frame->has_segments;
        if (sequence) {
            *fits &= !is_pair || member_is(sequence, "id", sequences ? "B" : "A");
            sequences++;
            continue;
        }
        const char *name = json_text_or_null(special, "id");
        const json_t *ids = name ? json_member(json_member(json_member(step, "special_tokens"), name), "ids") : NULL;
        if (!json_is_array(ids))
            return error_set(err, GESSO_INVALID, "piece %zu names no special token with ids", i + 1);
        token_list *to = !sequences ? &frame->before : is_pair && sequences == 1 ? &frame->between : &frame->after;
        for (size_t j = 0; j < json_array_size(ids); j++) TRY(add_id(p, json_array_get(ids, j), name, to, err));
    }
    *fits &= sequences == (is_pair ? 2 : 1);
    return GESSO_OK;
}

static gesso_status read_template(void *stage, const json_t *step, gesso_error *err) {
    post_processor *p = stage;
    bool fits;
    TRY(check_first(p, err));
    TRY(read_frame(p, step, false, &fits, err));
    if (!fits) return error_set(err, GESSO_UNSUPPORTED, "\"single\" must hold the sequence once");
    const gesso_status status = read_frame(p, step, true, &fits, NULL);
    p->refuses_pairs = status != GESSO_OK || !fits;
    return if_readable(status, err);
}

/* BERT's is CLS A SEP B SEP, in two segments. RoBERTa's has two SEPs in the middle, and one segment. */
static gesso_status read_cls_and_sep(void *stage, const json_t *step, gesso_error *err) {
    post_processor *p = stage;
    TRY(check_first(p, err));
    const json_t *cls = json_array_get(json_member(step, "cls"), 1), *sep = json_array_get(json_member(step, "sep"), 1);
    TRY(add_id(p, cls, "\"cls\"", &p->single.before, err));
    TRY(add_id(p, sep, "\"sep\"", &p->single.after, err));
    TRY(add_id(p, cls, "\"cls\"", &p->pair.before, err));
    TRY(add_id(p, sep, "\"sep\"", &p->pair.between, err));
    TRY(add_id(p, sep, "\"sep\"", &p->pair.after, err));
    p->pair.has_segments = member_is(step, "type", "BertProcessing");
    p->pair.first_segment_tail = 1;
    return p->pair.has_segments ? GESSO_OK : add_id(p, sep, "\"sep\"", &p->pair.between, err);
}

gesso_status post_processor_read(const json_t *tree, size_t id_count, post_processor *out, gesso_error *err) {
    static const step_reader readers[] = {{"BertProcessing", read_cls_and_sep},
                                          {"ByteLevel", NULL},
                                          {"RobertaProcessing", read_cls_and_sep},
                                          {"TemplateProcessing", read_template}};
    out->id_count = id_count;
    return read_stage(tree, &(stage_format){"post_processor", "processors", readers, COUNT(readers)}, out, err);
}

void post_processor_free(post_processor *p) {
    const token_list *lists[] = {&p->single.before, &p->single.after, &p->pair.before, &p->pair.between,
                                 &p->pair.after};
    for (size_t i = 0; i < COUNT(lists); i++) free(lists[i]->ids);
    *p = (post_processor){0};
}
