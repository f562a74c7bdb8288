#include "support/rig.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/buffer.h"
#include "base/float16.h"

enum { GUARD = 256, GUARD_BYTE = 0xA5, NAN_BYTE = 0xFF, EXIT_SKIPPED = 77 };

typedef struct holding {
    enum { HELD_HOST, HELD_MAPPING, HELD_DEVICE, HELD_MATRIX } kind;
    void *memory;
    size_t bytes;
} holding;

/* bfloat16 has 8 significant bits and float16 has 11. An 8-bit code is within 1/254 of its block's largest value. */
static const rounding float32 = {.output = 0x1p-22, .cache = 0x1p-20};
static const rounding integer = {.input = 1 / 254.0, .output = 0x1p-22, .cache = 0x1p-11, .table = 1 / 254.0};
static const rounding bfloat16 = {
    .input = 0x1p-8, .weight = 0x1p-7, .output = 0x1p-8, .cache = 0x1p-8, .table = 0x1p-7};

static gesso_status open_backend(rig *r, gesso_error *err) {
    return r->cuda ? cuda_backend_open(&r->options, &r->be, err) : cpu_backend_open(&r->options, &r->be, err);
}

static void run_cases(rig *r, void (*cases)(rig *r)) {
    gesso_error err;
    const gesso_status status = open_backend(r, &err);
    if (status == GESSO_NOT_FOUND || status == GESSO_UNSUPPORTED) {
        printf("%-8s SKIPPED: %s\n", r->label, err.message);
        return;
    }
    rig_require(r, status == GESSO_OK && r->be, err.message);
    r->be->ops->close(r->be);
    cases(r);
    if (!r->cases)
        printf("%-8s SKIPPED: no case applies\n", r->label);
    else
        printf("%-8s %zu of %zu cases passed; the largest error was %.2f of its bound\n", r->label,
               r->cases - r->failures, r->cases, r->worst_share);
    free(r->holdings);
}

int rig_main(int argc, char **argv, void (*cases)(rig *r)) {
    static const char *const labels[] = {"exact", "portable", "avx2", "avx512", "neon", "sm90", "sm80", "sm86"};
    const char *wanted = argc > 1 ? argv[1] : "all";
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    size_t ran = 0, failures = 0;
    for (size_t i = 0; i < COUNT(labels); i++) {
        rig r = {.label = labels[i], .cuda = !strncmp(labels[i], "sm", 2), .filter = argc > 2 ? argv[2] : ""};
        if (strcmp(wanted, "all") != 0 && strcmp(wanted, r.label) != 0 && strcmp(wanted, r.cuda ? "cuda" : "cpu") != 0)
            continue;
        const bool exact = !strcmp(r.label, "exact");
        r.options = (backend_options){.kernels = exact ? NULL : r.label,
                                      .precision = exact ? GESSO_PRECISION_EXACT : GESSO_PRECISION_FAST,
                                      .threads = 3};
        r.units = exact ? float32 : r.cuda ? bfloat16 : integer;
        run_cases(&r, cases);
        ran += r.cases;
        failures += r.failures;
    }
    if (!ran) puts("SKIPPED: no case ran");
    return failures ? EXIT_FAILURE : ran ? EXIT_SUCCESS : EXIT_SKIPPED;
}

/* ---- Cases ---- */

bool rig_begin(rig *r, backend_limits limits, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(r->name, sizeof r->name, format, arguments);
    va_end(arguments);
    if (!strstr(r->name, r->filter)) return false;
    r->cases++;
    r->failed = r->replayable = false;
    r->random = 0;
    for (const char *c = r->name; *c; c++) r->random = r->random * 131 + (unsigned char)*c;

    size_t *const sizes[] = {&limits.hidden, &limits.vocabulary, &limits.widest_input, &limits.widest_output,
                             &limits.head_dim};
    for (size_t i = 0; i < COUNT(sizes); i++)
        if (!*sizes[i]) *sizes[i] = 64;
    limits.rows = size_max(limits.rows, limits.canvas_length);
    limits.context = size_max(limits.context, limits.rows);
    limits.spans = size_max(limits.spans, 1);
    limits.heads = size_max(limits.heads, 1);
    r->limits = limits;

    gesso_error err;
    r->be = NULL;
    if (open_backend(r, &err) == GESSO_OK && r->be->ops->reserve(r->be, &limits, &err) == GESSO_OK) return true;
    rig_fail(r, "%s", err.message);
    if (r->be) r->be->ops->close(r->be);
    return false;
}

void rig_require(const rig *r, bool condition, const char *complaint) {
    if (condition) return;
    printf("%-8s FAILED %s: %s\n", r->label, r->name, complaint);
    abort();
}

void rig_fail(rig *r, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("%-8s FAILED %s: ", r->label, r->name);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
    r->failures += !r->failed;
    r->failed = true;
}

static void download(rig *r, void *host, const void *device, size_t bytes) {
    gesso_error err;
    if (r->be->ops->download(r->be, host, device, bytes, &err) != GESSO_OK) rig_fail(r, "%s", err.message);
}

static void upload(rig *r, void *device, const void *host, size_t bytes) {
    gesso_error err;
    if (r->be->ops->upload(r->be, device, host, bytes, &err) != GESSO_OK) rig_fail(r, "%s", err.message);
}

static void check_guards(rig *r, const holding *h) {
    unsigned char guards[2 * GUARD] = {0};
    download(r, guards, h->memory, GUARD);
    download(r, guards + GUARD, (unsigned char *)h->memory + GUARD + h->bytes, GUARD);
    for (size_t i = 0; i < sizeof guards; i++)
        if (guards[i] != GUARD_BYTE) {
            rig_fail(r, "a kernel wrote %s a buffer of %zu bytes", i < GUARD ? "before" : "past", h->bytes);
            return;
        }
}

void rig_end(rig *r) {
    while (r->holding_count) {
        const holding *h = &r->holdings[--r->holding_count];
        switch (h->kind) {
        case HELD_HOST: free(h->memory); break;
        case HELD_MAPPING: munmap(h->memory, h->bytes); break;
        case HELD_MATRIX: r->be->ops->free_matrix(r->be, h->memory); break;
        case HELD_DEVICE:
            check_guards(r, h);
            r->be->ops->release(r->be, h->memory);
            break;
        }
    }
    r->be->ops->close(r->be);
}

/* SplitMix64. */
uint32_t rig_word(rig *r) {
    uint64_t x = r->random += 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return (uint32_t)(x >> 32);
}

float rig_uniform(rig *r) { return (float)(rig_word(r) >> 8) * 0x1p-23f - 1; }

size_t rig_heavy_rows(const rig *r, size_t rows) { return r->cuda ? rows : size_min(rows, 7); }

/* ---- Memory ---- */

static void *hold(rig *r, holding h) {
    rig_require(r, h.memory && ARRAY_RESERVE(r->holdings, r->holding_capacity, r->holding_count + 1), "no room");
    r->holdings[r->holding_count++] = h;
    return h.memory;
}

void *rig_host(rig *r, size_t count, size_t element_bytes) {
    return hold(r, (holding){.kind = HELD_HOST, .memory = calloc(size_max(count, 1), element_bytes)});
}

unsigned char *rig_mapping(rig *r, size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return hold(r, (holding){HELD_MAPPING, memory == MAP_FAILED ? NULL : memory, bytes});
}

void *rig_device(rig *r, size_t bytes, unsigned char filler) {
    const size_t whole = GUARD + bytes + GUARD;
    unsigned char *device = hold(r, (holding){HELD_DEVICE, r->be->ops->allocate(r->be, whole), bytes});
    unsigned char *host = rig_host(r, whole, 1);
    memset(host, GUARD_BYTE, whole);
    memset(host + GUARD, filler, bytes);
    upload(r, device, host, whole);
    return device + GUARD;
}

float *rig_values(rig *r, size_t count, float spread) {
    float *values = rig_host(r, count, sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = bf16_to_f32(f32_to_bf16(spread * rig_uniform(r)));
    return values;
}

float *rig_floats(rig *r, const float *values, size_t count) {
    float *device = rig_device(r, count * sizeof *device, NAN_BYTE);
    if (values) upload(r, device, values, count * sizeof *device);
    return device;
}

void *rig_activations(rig *r, const float *values, size_t count) {
    if (r->be->activation_bytes == sizeof(float)) return rig_floats(r, values, count);
    void *device = rig_device(r, count * sizeof(bf16), NAN_BYTE);
    if (!values) return device;
    bf16 *halves = rig_host(r, count, sizeof *halves);
    for (size_t i = 0; i < count; i++) halves[i] = f32_to_bf16(values[i]);
    upload(r, device, halves, count * sizeof *halves);
    return device;
}

float *rig_read_floats(rig *r, const float *device, size_t count) {
    float *values = rig_host(r, count, sizeof *values);
    download(r, values, device, count * sizeof *values);
    return values;
}

float *rig_read_activations(rig *r, const void *device, size_t count) {
    if (r->be->activation_bytes == sizeof(float)) return rig_read_floats(r, device, count);
    bf16 *halves = rig_host(r, count, sizeof *halves);
    float *values = rig_host(r, count, sizeof *values);
    download(r, halves, device, count * sizeof *halves);
    for (size_t i = 0; i < count; i++) values[i] = bf16_to_f32(halves[i]);
    return values;
}

const vector *rig_vector_of(rig *r, float *values, size_t length) {
    vector *v = rig_host(r, 1, sizeof *v);
    v->length = length;
    v->host = values;
    v->data = rig_floats(r, values, length);
    return v;
}

const vector *rig_vector(rig *r, size_t length, float mean, float spread) {
    float *values = rig_host(r, length, sizeof *values);
    for (size_t i = 0; i < length; i++) values[i] = mean + spread * rig_uniform(r);
    return rig_vector_of(r, values, length);
}

void rig_load(rig *r, matrix *m) {
    gesso_error err;
    hold(r, (holding){.kind = HELD_MATRIX, .memory = m});
    if (r->be->ops->load_matrix(r->be, m, &err) != GESSO_OK) rig_fail(r, "%s", err.message);
}

batch rig_run(rig *r, span *spans, size_t count, backend_pass *pass, void *context) {
    batch work = {.spans = spans, .count = count, .replayable = r->replayable};
    for (span *s = spans; s < spans + count; s++) {
        s->first_row = work.rows;
        work.rows += s->rows;
        work.has_images |= s->image_count > 0;
        work.outputs += s->outputs;
        if (s->role == ROLE_DENOISE) work.canvas_rows += s->rows;
        if (!s->tokens) s->tokens = rig_host(r, s->rows, sizeof *s->tokens);
        for (size_t kind = 0; kind < CACHE_KINDS; kind++)
            if (!s->pages[kind])
                s->pages[kind] = (void **)rig_host(r, div_up(s->position + s->rows, PAGE_TOKENS), sizeof(void *));
    }
    gesso_error err;
    if (!r->failed && r->be->ops->run(r->be, &work, pass, context, &err) != GESSO_OK) rig_fail(r, "%s", err.message);
    return work;
}

/* ---- Comparing ---- */

void tally_add(tally *t, size_t row, size_t col, double got, estimate want) {
    const double error = fabs(got - want.value), share = isnan(error) ? INFINITY : error ? error / want.bound : 0;
    t->count++;
    if (share > t->worst.share) {
        t->worst.share = share;
        t->worst.got = got;
        t->worst.want = want;
        t->worst.row = row;
        t->worst.col = col;
    }
    if (error <= want.bound) return;
    t->first_row = t->off ? size_min(t->first_row, row) : row;
    t->first_col = t->off ? size_min(t->first_col, col) : col;
    t->last_row = size_max(t->last_row, row);
    t->last_col = size_max(t->last_col, col);
    t->not_finite += !isfinite(got);
    t->off++;
}

void rig_judge(rig *r, const tally *t) {
    r->worst_share = fmax(r->worst_share, t->worst.share);
    if (!t->off) return;
    rig_fail(r,
             "%s: %zu of %zu values are off (%zu not finite), in rows %zu-%zu and columns %zu-%zu; the worst is at "
             "[%zu, %zu]: got %.6g, want %.6g within %.3g",
             t->what, t->off, t->count, t->not_finite, t->first_row, t->last_row, t->first_col, t->last_col,
             t->worst.row, t->worst.col, t->worst.got, t->worst.want.value, t->worst.want.bound);
}
