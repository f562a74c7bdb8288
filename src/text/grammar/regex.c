#include "text/grammar/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "base/utf8.h"

enum { EDGES_MAX = 100000, GROUP_DEPTH_MAX = 32, RANGES_MAX = 256, UNBOUNDED = -1, NO_CHARACTER = -1 };

typedef struct {
    const char *at, *end;
    nfa graph;
    bool generous; /* within a negation, where a class must cover all that any validator puts in it */
    size_t depth;
    const char *fault; /* the first */
} parser;

static void fail(parser *p, const char *fault) {
    if (!p->fault) p->fault = fault;
    p->at = p->end;
}

static bool take(parser *p, const char *text) {
    const size_t length = strlen(text);
    const bool found = (size_t)(p->end - p->at) >= length && memcmp(p->at, text, length) == 0;
    if (found) p->at += length;
    return found;
}

static uint32_t new_state(parser *p) { return p->graph.state_count++; }

static uint32_t add_edge(parser *p, uint32_t from, uint32_t to, int32_t low, int32_t high) {
    nfa *n = &p->graph;
    if (n->edge_count < EDGES_MAX && ARRAY_RESERVE(n->edges, n->edge_capacity, n->edge_count + 1))
        n->edges[n->edge_count++] = (nfa_edge){from, to, low, high};
    else
        fail(p, "it needs too large an automaton");
    return to;
}

static uint32_t join(parser *p, uint32_t from, uint32_t to) { return add_edge(p, from, to, EDGE_FREE, EDGE_FREE); }

/* ---- Characters ---- */

typedef struct {
    int32_t low, high;
} range;

typedef struct {
    range ranges[RANGES_MAX];
    size_t count;
} charset;

static void include(parser *p, charset *set, int32_t low, int32_t high) {
    if (set->count == RANGES_MAX) fail(p, "a class has too many members");
    if (set->count < RANGES_MAX && low <= high) set->ranges[set->count++] = (range){low, high};
}

static int by_low(const void *left, const void *right) {
    return ((const range *)left)->low - ((const range *)right)->low;
}

static void include_all(parser *p, charset *set, charset *given, bool negated) {
    qsort(given->ranges, given->count, sizeof(range), by_low);
    int32_t uncovered = 0;
    for (const range *r = given->ranges; r < given->ranges + given->count; r++) {
        include(p, set, negated ? uncovered : r->low, negated ? r->low - 1 : r->high);
        if (r->high >= uncovered) uncovered = r->high + 1;
    }
    if (negated) include(p, set, uncovered, CODE_POINT_MAX);
}

static void include_named(parser *p, charset *set, char name, bool generous) {
    static const range rare_spaces[] = {{0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
                                        {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                                        {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    const bool negated = name < 'a', space = (name | ' ') == 's', wide = generous != negated;
    charset named = {.count = 0};
    for (const char *ends = space ? "\t\r  " : (name | ' ') == 'd' ? "09" : "09AZ__az"; *ends; ends += 2)
        include(p, &named, ends[0], ends[1]);
    for (size_t i = 0; wide && space && i < COUNT(rare_spaces); i++)
        include(p, &named, rare_spaces[i].low, rare_spaces[i].high);
    if (wide && !space) include(p, &named, 0x80, CODE_POINT_MAX);
    include_all(p, set, &named, negated);
}

static int32_t take_hex(parser *p, size_t digits) {
    char text[5] = "";
    if (strspn(p->at, "0123456789abcdefABCDEF") < digits) fail(p, "an escape lacks its hexadecimal digits");
    if (p->fault) return 0;
    memcpy(text, p->at, digits);
    p->at += digits;
    return (int32_t)strtol(text, NULL, 16);
}

/* Gives one character, or adds a class such as \d to the set and gives NO_CHARACTER. */
static int32_t take_character(parser *p, charset *set, bool generous) {
    static const char letters[] = "tnrfv0", meanings[] = "\t\n\r\f\v";
    const bool escaped = take(p, "\\");
    int32_t code = 0;
    if (p->at == p->end) fail(p, "it ends too soon");
    if (p->fault) return 0;
    p->at += utf8_decode(p->at, (size_t)(p->end - p->at), &code);
    if (!escaped || code < 0 || code > 0x7F || !isalnum(code)) return code;
    if (code == 'x' || code == 'u') return take_hex(p, code == 'x' ? 2 : 4);
    if (strchr(letters, code)) return meanings[strchr(letters, code) - letters];
    if (strchr("dDwWsS", code))
        include_named(p, set, (char)code, generous);
    else
        fail(p, "back references, word boundaries and Unicode properties are not supported");
    return NO_CHARACTER;
}

static void take_class(parser *p, charset *set) {
    const bool negated = take(p, "^"), generous = p->generous != negated;
    charset listed = {.count = 0};
    while (!take(p, "]") && !p->fault) {
        const int32_t low = take_character(p, &listed, generous);
        if (low == NO_CHARACTER) continue;
        const int32_t high = p->at[0] && p->at[1] != ']' && take(p, "-") ? take_character(p, &listed, generous) : low;
        if (high < low) fail(p, "a range is out of order");
        include(p, &listed, low, high);
    }
    include_all(p, set, &listed, negated);
}

/* ---- Structure. Each function reads its part, starting at the state `from`, and returns the state after it ---- */

static uint32_t take_alternatives(parser *p, uint32_t from);

static uint32_t take_one_of(parser *p, uint32_t from) {
    charset set = {.count = 0};
    if (take(p, "[")) {
        take_class(p, &set);
    } else if (take(p, ".")) {
        include_all(p, &set, &(charset){{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}, p->generous ? 1 : 3}, true);
    } else {
        const int32_t code = take_character(p, &set, p->generous);
        if (code >= 0) include(p, &set, code, code);
    }
    const uint32_t to = new_state(p);
    for (size_t i = 0; i < set.count; i++) add_edge(p, from, to, set.ranges[i].low, set.ranges[i].high);
    return to;
}

static uint32_t take_group(parser *p, uint32_t from) {
    if (++p->depth > GROUP_DEPTH_MAX) fail(p, "its groups nest too deeply");
    const uint32_t to = take_alternatives(p, from);
    if (!take(p, ")")) fail(p, "a group is not closed");
    p->depth--;
    return to;
}

static uint32_t take_atom(parser *p, uint32_t from) {
    if (take(p, "^") || take(p, "\\A")) return add_edge(p, from, new_state(p), EDGE_AT_START, EDGE_FREE);
    if (take(p, "$") || take(p, "\\Z") || take(p, "\\z"))
        return add_edge(p, from, new_state(p), EDGE_AT_END, EDGE_FREE);
    if (take(p, "*") || take(p, "+") || take(p, "?")) fail(p, "a quantifier has nothing to repeat");
    if (!take(p, "(")) return take_one_of(p, from);
    const bool named = p->at[0] == '?' && (take(p, "?P<") || (p->at[1] == '<' && isalpha((unsigned char)p->at[2])));
    if (named) p->at += strcspn(p->at, ">");
    if (!take(p, named ? ">" : "?:") && take(p, "?"))
        fail(p, "flags and lookarounds are not supported, but for lookaheads right after an opening ^");
    return take_group(p, from);
}

/* Braces that hold no count are ordinary characters. */
static bool take_counts(parser *p, long *least, long *most) {
    if (p->at[0] != '{' || !(isdigit((unsigned char)p->at[1]) || p->at[1] == ',')) return false;
    char *end = NULL;
    *most = *least = strtol(p->at + 1, &end, 10);
    if (*end == ',') *most = isdigit((unsigned char)*++end) ? strtol(end, &end, 10) : UNBOUNDED;
    if (*end != '}') return false;
    p->at = end + 1;
    if (*most != UNBOUNDED && *most < *least) fail(p, "a range is out of order");
    return true;
}

static uint32_t take_repeated(parser *p, uint32_t from) {
    const size_t first_edge = p->graph.edge_count;
    const uint32_t start = new_state(p), end = take_atom(p, start), states = p->graph.state_count - start;
    const size_t end_edge = p->graph.edge_count;
    long least = 1, most = 1;
    if (take(p, "*") || take(p, "+") || take(p, "?")) {
        least = p->at[-1] == '+';
        most = p->at[-1] == '?' ? 1 : UNBOUNDED;
    } else if (!take_counts(p, &least, &most)) {
        join(p, from, start);
        return end;
    }
    take(p, "?"); /* a lazy quantifier matches the same texts */

    const uint32_t out = new_state(p);
    const long copies = most != UNBOUNDED ? most : least ? least : 1;
    for (long copy = 0; copy < copies && !p->fault; copy++) {
        const uint32_t shift = copy ? p->graph.state_count - start : 0;
        if (copy) p->graph.state_count += states;
        for (size_t i = first_edge; copy && i < end_edge; i++) {
            const nfa_edge e = p->graph.edges[i];
            add_edge(p, e.from + shift, e.to + shift, e.low, e.high);
        }
        if (copy >= least) join(p, from, out);
        join(p, from, start + shift);
        from = end + shift;
        if (most == UNBOUNDED && copy == copies - 1) join(p, from, start + shift);
    }
    return join(p, from, out);
}

static uint32_t take_sequence(parser *p, uint32_t from) {
    while (p->at < p->end && *p->at != '|' && *p->at != ')') from = take_repeated(p, from);
    return from;
}

static uint32_t take_alternatives(parser *p, uint32_t from) {
    const uint32_t out = new_state(p);
    do join(p, take_sequence(p, from), out);
    while (take(p, "|"));
    return out;
}

/* ---- The whole ---- */

/* Reads one part, and narrows *out to what that part allows. */
static gesso_status require(parser *p, uint32_t (*take_part)(parser *, uint32_t), bool negated, size_t *budget,
                            dfa *out, gesso_error *err) {
    p->graph.edge_count = 0;
    p->graph.state_count = 1;
    p->generous = negated;
    const uint32_t end = take_part(p, 0);
    p->graph.goal = join(p, end, new_state(p));
    if (p->fault) return error_set(err, GESSO_UNSUPPORTED, "%s", p->fault);
    dfa part, before = *out;
    TRY(dfa_from_nfa(&p->graph, budget, &part, err));
    if (negated) dfa_negate(&part);
    *out = part;
    if (!before.state_count) return GESSO_OK;
    const gesso_status status = dfa_intersect(&before, &part, budget, out, err);
    dfa_free(&before);
    dfa_free(&part);
    return status;
}

static uint32_t take_search(parser *p, uint32_t from) {
    return take_alternatives(p, add_edge(p, from, from, 0, CODE_POINT_MAX));
}

gesso_status regex_compile(const char *pattern, size_t *budget, dfa *out, gesso_error *err) {
    parser p = {.at = pattern, .end = pattern + strlen(pattern)};
    *out = (dfa){0};
    gesso_status status = GESSO_OK;
    const bool looks_ahead = (!strncmp(pattern, "^(?=", 4) || !strncmp(pattern, "^(?!", 4)) && take(&p, "^");
    while (looks_ahead && status == GESSO_OK && (take(&p, "(?=") || take(&p, "(?!")))
        status = require(&p, take_group, p.at[-1] == '!', budget, out, err);
    if (status == GESSO_OK) status = require(&p, looks_ahead ? take_sequence : take_search, false, budget, out, err);
    if (status == GESSO_OK && p.at < p.end)
        status = error_set(err, GESSO_UNSUPPORTED, "it has a %c that is out of place", *p.at);
    if (status != GESSO_OK) dfa_free(out);
    free(p.graph.edges);
    return status;
}

void regex_quote(buffer *out, const char *text, size_t length) {
    for (const unsigned char *at = (const unsigned char *)text; length--; at++) {
        if (*at < 0x80 && !isalnum(*at))
            buffer_printf(out, "\\x%02x", *at);
        else
            buffer_append_byte(out, (char)*at);
    }
}
