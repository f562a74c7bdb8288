#include "text/tokenizer/added.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/tokenizer/unicode.h"

gesso_status added_set_add(added_set *set, added_token token, const char *text, size_t length, gesso_error *err) {
    if (!ARRAY_RESERVE(set->tokens, set->capacity, set->count + 1) || !(token.text = malloc(length)))
        return error_no_memory(err);
    memcpy(token.text, text, length);
    token.length = length;
    set->tokens[set->count++] = token;
    set->opens_a_token[(unsigned char)text[0]] = true;
    return GESSO_OK;
}

static int compare_tokens(const void *a, const void *b) {
    const added_token *x = a, *y = b;
    const int order = memcmp(x->text, y->text, size_min(x->length, y->length));
    return order ? order : (x->length > y->length) - (x->length < y->length);
}

void added_set_sort(added_set *set) {
    if (set->count) qsort(set->tokens, set->count, sizeof *set->tokens, compare_tokens);
}

void added_set_free(added_set *set) {
    for (size_t i = 0; i < set->count; i++) free(set->tokens[i].text);
    free(set->tokens);
    *set = (added_set){0};
}

/* Of tokens that agree before `depth`, the first whose byte there is at least `byte`. One that has ended sorts first.
 */
static const added_token *first_from(const added_token *low, const added_token *high, size_t depth, unsigned byte) {
    while (low < high) {
        const added_token *middle = low + (high - low) / 2;
        if (middle->length <= depth || (unsigned char)middle->text[depth] < byte) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* The sorted tokens serve as a trie: each byte of the text narrows the range of those that could still match. */
static const added_token *longest_at(const added_set *set, const char *text, size_t length) {
    const added_token *low = set->tokens, *high = low + set->count, *longest = NULL;
    for (size_t depth = 0; depth < length && low < high; depth++) {
        const unsigned byte = (unsigned char)text[depth];
        low = first_from(low, high, depth, byte);
        high = first_from(low, high, depth, byte + 1);
        if (low < high && low->length == depth + 1) longest = low;
    }
    return longest;
}

static bool touches_plain_text(const added_search *s, size_t start, size_t end) {
    for (size_t i = 0; i < s->plain_count; i++)
        if (size_max(start, s->plain[i].start) < size_min(end, s->plain[i].end)) return true;
    return false;
}

added_segment added_next(added_search *s) {
    added_segment segment = {.start = s->consumed, .length = s->length - s->consumed, .id = NO_TOKEN};
    while (s->set->count && s->scanned < s->length) {
        const size_t start = s->scanned++;
        if (!s->set->opens_a_token[(unsigned char)s->text[start]]) continue;
        const added_token *token = longest_at(s->set, s->text + start, s->length - start);
        if (!token || (token->special && touches_plain_text(s, start, start + token->length))) continue;
        const size_t end = s->scanned = start + token->length;
        if (token->single_word && (ends_with_word(s->text, start) || starts_with_word(s->text + end, s->length - end)))
            continue;

        /* A token can lie in the white space that the one before it swallowed. */
        segment.id = token->id;
        segment.length = start - size_min(start, segment.start);
        if (token->lstrip) segment.length -= trailing_space(s->text + segment.start, segment.length);
        const size_t known = token->rstrip ? size_max(end, s->consumed) : end;
        s->consumed = known + (token->rstrip ? leading_space(s->text + known, s->length - known) : 0);
        break;
    }
    return segment;
}
