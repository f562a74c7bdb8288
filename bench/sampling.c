/* Times sampling and grammars at a vocabulary of 262,144 tokens, on one core, and prints one JSON object.
 *
 *     build/bench/sampling [FOLDER]
 *
 * The logits are synthetic. So is the vocabulary, unless FOLDER has a tokenizer to take it from. Times are the thread's
 * CPU time, in milliseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/backend/cpu/sample.h"
#include "runtime/sample/random.h"
#include "text/grammar/matcher.h"
#include "text/grammar/replies.h"
#include "text/grammar/schema.h"
#include "text/grammar/token_trie.h"

enum { VOCABULARY = 262144, RUNS = 201, COMPILES = 11, SAMPLES_MAX = 1024, SPELLING_BYTES = 32 };

/* As Pydantic writes it, with ' for ". */
static const char usual_schema[] =
    "{'$defs':{'Line':{'type':'object','properties':{'sku':{'type':'string','pattern':'^[A-Z]{3}-[0-9]{4}$'},"
    "'title':{'type':'string','maxLength':80},'quantity':{'type':'integer','minimum':1,'maximum':999},"
    "'price':{'type':'number','exclusiveMinimum':0}},'required':['sku','title','quantity','price']}},"
    "'type':'object','properties':{'summary':{'type':'string'},'placed':{'type':'string','format':'date-time'},"
    "'email':{'type':'string','format':'email'},'status':{'enum':['open','shipped','returned']},"
    "'lines':{'type':'array','items':{'$ref':'#/$defs/Line'}},'note':{'anyOf':[{'type':'string'},{'type':'null'}]}},"
    "'required':['summary','placed','email','status','lines'],'additionalProperties':false}";
static const char usual_reply[] =
    "{\n  'summary': 'Two brushes and a tin of primer, to be left at the side door if no one is in.',\n"
    "  'placed': '2025-03-14T09:26:53Z',\n  'email': 'orders@example.com',\n  'status': 'shipped',\n  'lines': [\n"
    "    {'sku': 'BRU-0012', 'title': 'Flat hog brush, size twelve', 'quantity': 2, 'price': 7.95},\n"
    "    {'sku': 'PRI-0500', 'title': 'Acrylic primer, half a litre', 'quantity': 1, 'price': 12.5}\n  ],\n"
    "  'note': 'The customer asks for no plastic in the parcel.'\n}";

static void *checked(void *memory) {
    if (memory) return memory;
    fputs("the benchmark could not be set up\n", stderr);
    exit(1);
}

static double now_ms(void) {
    struct timespec t;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    return (double)t.tv_sec * 1e3 + (double)t.tv_nsec / 1e6;
}

static int by_value(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Leaves them sorted. */
static double median(double *times, size_t count) {
    qsort(times, count, sizeof *times, by_value);
    return times[count / 2];
}

static uint32_t draw(random_key *stream, uint32_t below) { return random_next(stream).first % below; }

/* ---- Top-p ---- */

/* About `survivors` tokens, strewn over the row, hold the mass that top-p keeps. */
static void time_top_p(const row_kernels *kernels, uint32_t survivors) {
    float *z = checked(calloc(VOCABULARY, sizeof *z));
    candidate *list = checked(calloc(VOCABULARY, sizeof *list));
    random_key stream = random_seed(survivors);
    for (size_t v = 0; v < VOCABULARY; v++) z[v] = (float)draw(&stream, 8000) / 1000 - 22;
    for (uint32_t i = 0; i < survivors * 107 / 100; i++)
        z[draw(&stream, VOCABULARY)] = (float)draw(&stream, 1000) / 1000;
    span s = {.outputs = 1, .sampling = {.divisor = 1, .temperature = 0.8f, .top_p = 0.95f}};
    double times[RUNS];
    for (size_t run = 0; run < RUNS; run++) {
        s.sampling.key = random_next(&stream);
        const double start = now_ms();
        choose_token(kernels, &s, 0, z, VOCABULARY, list);
        times[run] = now_ms() - start;
    }
    ranking r = {kernels, z, VOCABULARY, kernels->largest(z, VOCABULARY), .list = list};
    printf("{\"survivors\": %zu, \"median_ms\": %.3f}",
           score_tokens(&r, &s.sampling, z, kernels->exponentiate(z, VOCABULARY, r.top, false)), median(times, RUNS));
    free(z);
    free(list);
}

/* ---- Grammars ---- */

static char *with_quotes(const char *text) {
    char *copy = checked(strdup(text));
    for (char *at = copy; (at = strchr(at, '\''));) *at = '"';
    return copy;
}

static size_t append_random(char *to, const char *letters, size_t width, size_t count, random_key *stream) {
    for (size_t i = 0; i < count; i++)
        memcpy(to + i * width, letters + width * draw(stream, (uint32_t)(strlen(letters) / width)), width);
    return count * width;
}

/* Every byte; then one token in 50 is punctuation, and the rest are Latin, Cyrillic and Chinese words. */
static void make_up_tokens(token_text *texts, char *memory) {
    random_key stream = random_seed(1);
    for (size_t id = 0; id < VOCABULARY; id++) {
        char *text = memory + id * SPELLING_BYTES;
        size_t length = 0;
        if (id < 256 || draw(&stream, 2)) text[length++] = (char)(id < 256 ? id : ' ');
        if (id >= 256) {
            const uint32_t kind = draw(&stream, 50), count = 2 + draw(&stream, 8);
            length += kind == 0 ? append_random(text + length, "\"\"\\<>/{}[](),.:;=-'\n", 1, 1 + count / 3, &stream)
                      : kind < 6
                          ? append_random(text + length, "的一是不了人我在有他这中大来上国", 3, 1 + count / 3, &stream)
                      : kind < 14 ? append_random(text + length, "оеаинтсрвлкмдпуя", 2, count, &stream)
                                  : append_random(text + length, "eeettaaooiinnsshrrdlcumwfgypbvkT", 1, count, &stream);
        }
        texts[id] = (token_text){text, length};
    }
}

static gesso_status compile(const char *text, grammar **out) {
    reply_rules rules = {0};
    TRY(json_parse(text, strlen(text), "schema", &rules.schema, NULL));
    const gesso_status status = reply_grammar(&rules, out, NULL);
    json_decref(rules.schema);
    return status;
}

static double time_compile(const char *text, bool valid) {
    double times[COMPILES];
    for (size_t run = 0; run < COMPILES; run++) {
        grammar *g = NULL;
        const double start = now_ms();
        if ((compile(text, &g) == GESSO_OK) != valid) checked(NULL);
        times[run] = now_ms() - start;
        grammar_free(g);
    }
    return median(times, COMPILES);
}

/* One reply from a fresh matcher, so that no mask is known beforehand. */
static void time_masks(const token_trie *l, const tokenizer *t, const char *schema) {
    char *reply = with_quotes(usual_reply);
    grammar *g = NULL;
    matcher *m = NULL;
    token_list tokens = {0};
    if (compile(schema, &g) != GESSO_OK || matcher_new(g, l, &m, NULL) != GESSO_OK) checked(NULL);
    if (t) tokenizer_encode(t, reply, strlen(reply), false, &tokens, NULL);
    double times[SAMPLES_MAX], total = 0;
    size_t count = 0;
    for (const char *at = reply; !matcher_is_over(m) && count < SAMPLES_MAX; count++) {
        const int32_t id = count < tokens.count ? tokens.ids[count] : token_trie_longest(l, at, strlen(at));
        const uint32_t *mask = NULL;
        const double start = now_ms();
        if (matcher_mask(m, &mask, NULL) != GESSO_OK || !token_set_has(mask, (uint32_t)id)) checked(NULL);
        matcher_commit(m, &id, 1);
        total += times[count] = now_ms() - start;
        at += t ? 0 : l->texts[id].length;
    }
    printf("{\"tokens\": %zu, \"median_ms\": %.3f, ", count, median(times, count));
    printf("\"mean_ms\": %.3f, \"most_ms\": %.3f}", total / (double)count, times[count - 1]);
    matcher_free(m);
    free(tokens.ids);
    free(reply);
}

static void time_refusals(void) {
    buffer wide = {0}, deep = {0};
    buffer_append_string(&wide, "{\"enum\":[0");
    for (int i = 1; i <= SCHEMA_VALUES_MAX; i++) buffer_printf(&wide, ",%d", i);
    buffer_append_string(&wide, "]}");
    for (int i = 0; i < 2 * (SCHEMA_NESTING_MAX + 2); i++)
        buffer_append_string(&deep, i <= SCHEMA_NESTING_MAX ? "{\"items\":" : i == SCHEMA_NESTING_MAX + 1 ? "{" : "}");
    printf("{\"size_ms\": %.3f, \"depth_ms\": %.3f, \"pattern_ms\": %.3f}", time_compile(buffer_text(&wide), false),
           time_compile(buffer_text(&deep), false), time_compile("{\"pattern\":\"a.{40}$\"}", false));
    buffer_free(&wide);
    buffer_free(&deep);
}

int main(int argc, char **argv) {
    const kernel_set *set = NULL;
    tokenizer *t = NULL;
    gesso_error err;
    if (kernel_set_find(NULL, &set, &err) != GESSO_OK || (argc > 1 && tokenizer_open(argv[1], &t, &err) != GESSO_OK)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    printf("{\"kernels\": \"%s\", \"top_p\": [", set->name);
    for (uint32_t survivors = 10; survivors <= 1000; survivors *= 10) {
        time_top_p(set->rows, survivors);
        fputs(survivors < 1000 ? ", " : "],\n", stdout);
    }

    const size_t vocabulary = t ? tokenizer_size(t) : VOCABULARY;
    token_text *texts = checked(calloc(vocabulary, sizeof *texts));
    char *spellings = checked(calloc(VOCABULARY, SPELLING_BYTES)), *schema = with_quotes(usual_schema);
    for (size_t id = 0; t && id < vocabulary; id++)
        texts[id].bytes = tokenizer_bytes(t, (int32_t)id, &texts[id].length);
    if (!t) make_up_tokens(texts, spellings);
    token_trie *l = NULL;
    const double start = now_ms();
    token_trie_new(texts, vocabulary, &l, NULL);
    printf(" \"vocabulary\": %zu, \"token_trie_ms\": %.1f, ", vocabulary, now_ms() - start);
    printf("\"compile_ms\": %.3f,\n \"mask\": ", time_compile(schema, true));
    time_masks(checked(l), t, schema);
    printf(",\n \"refusal\": ");
    time_refusals();
    puts("}");
    token_trie_free(l);
    tokenizer_close(t);
    free(spellings);
    free(schema);
    return 0;
}
