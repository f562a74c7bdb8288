/* The CPU backend's table of operations, and their scratch memory. */
#include <stdlib.h>
#include <string.h>

#include "base/carver.h"
#include "base/machine.h"
#include "base/size.h"
#include "runtime/backend/cpu/pack.h"

enum { CACHE_LINE = 64, PREFILL_ROWS = 256 };
enum { PROGRAM_BYTES = 12 << 20 }; /* the resident parts of gesso's code and libraries */

static cpu_scratch lay_out_scratch(const cpu_backend *cpu, const backend_limits *l, carver *c) {
    const size_t slots = l->rows * l->experts_per_row, slice = size_min(HEAD_SLICE, l->rows);
    const size_t widest = size_max(l->widest_input, size_max(l->hidden, l->expert_width));
    const size_t padded_hidden = round_up(l->hidden, PANEL);
    const size_t mixed = l->canvas_length ? slice * round_up(l->vocabulary, STRIPE) : 0;
    const size_t inputs =
        size_max(size_max(l->rows * round_up(widest, STRIPE), slots * round_up(l->expert_width, STRIPE)), mixed);
    size_t quantized = l->encoder_head_dim ? l->rows * int16_row_bytes(widest) : 0;
    for (code_kind kind = CODES_NONE + 1; kind < CODE_KIND_END; kind++)
        quantized = size_max(quantized, cpu->kernels->integers->quantized_bytes(kind, inputs));
    const size_t mixing = size_max(size_max(cpu_attention_floats(l->head_dim), l->gdn_matrix),
                                   cpu_encoder_attention_floats(l->encoder_head_dim, l->context));
    cpu_scratch s = {.worker_floats = round_up(size_max(DOT_ROWS * widest, mixing), PANEL)};
    s.workers = carve(c, thread_pool_size(cpu->team) * s.worker_floats * sizeof(float));
    s.quantized = carve(c, cpu->exact ? 0 : quantized);
    s.queries = carve(c, l->rows * l->heads * l->head_dim * sizeof(float));
    s.partial_floats = cpu_attention_partial_floats(l);
    s.partials = carve(c, s.partial_floats * sizeof(float));
    s.scores = carve(c, l->rows * l->experts * sizeof(float));
    s.chosen = carve(c, slots * sizeof(uint32_t));
    s.gains = carve(c, slots * sizeof(float));
    s.order = carve(c, slots * sizeof(uint32_t));
    s.segments = carve(c, l->experts * sizeof(segment));
    s.expert_hidden = carve(c, slots * l->expert_width * sizeof(float));
    s.head_input = carve(c, slice * l->hidden * sizeof(float));
    s.logits = carve(c, slice * l->vocabulary * sizeof(float));
    s.candidates = carve(c, thread_pool_size(cpu->team) * l->vocabulary * sizeof(candidate));
    s.table_panels = carve(c, padded_hidden * MIX_DEPTH * sizeof(float));
    s.mixed = carve(c, slice * padded_hidden * sizeof(float));
    s.ranks = carve(c, size_max(l->rows, slots) * LORA_RANK_MAX * sizeof(float));
    s.before_gate = carve(c, size_max(l->rows * l->widest_output, slots * 2 * l->expert_width) * sizeof(float));
    s.lora_segments = carve(c, (l->experts + 1) * sizeof(segment));
    s.convolved = carve(c, l->rows * l->gdn_channels * sizeof(float));
    return s;
}

static size_t scratch_bytes(const backend *be, const backend_limits *limits) {
    carver c = {.alignment = CACHE_LINE};
    lay_out_scratch((const cpu_backend *)be, limits, &c);
    return c.bytes;
}

static gesso_status reserve(backend *be, const backend_limits *limits, gesso_error *err) {
    cpu_backend *cpu = cpu_of(be);
    const size_t bytes = scratch_bytes(be, limits);
    cpu->scratch_memory = block_new(bytes);
    if (!cpu->scratch_memory) return error_set(err, GESSO_NO_MEMORY, "no room for %zu MiB of scratch", bytes >> 20);
    cpu->scratch = lay_out_scratch(cpu, limits, &(carver){.memory = cpu->scratch_memory, .alignment = CACHE_LINE});
    return GESSO_OK;
}

static device_facts describe(const backend *be) {
    (void)be;
    device_facts facts = {.memory_bytes = machine_total_bytes(), .runtime_bytes = PROGRAM_BYTES};
    machine_cpu_name(facts.chip, sizeof facts.chip);
    return facts;
}

static size_t free_bytes(backend *be) {
    (void)be;
    return machine_free_bytes();
}

static size_t peak_bytes(backend *be) {
    (void)be;
    return machine_peak_bytes();
}

static void *allocate(backend *be, size_t bytes) {
    (void)be;
    return block_new(bytes);
}

static void release(backend *be, void *memory) {
    (void)be;
    block_free(memory);
}

static gesso_status copy(backend *be, void *to, const void *from, size_t bytes, gesso_error *err) {
    (void)be, (void)err;
    if (bytes) memcpy(to, from, bytes);
    return GESSO_OK;
}

static gesso_status run(backend *be, batch *work, backend_pass *pass, void *context, gesso_error *err) {
    (void)err;
    cpu_of(be)->work = work;
    gemv_shares_begin_pass(cpu_of(be)->shares);
    pass(be, work, context);
    cpu_of(be)->work = NULL;
    return GESSO_OK;
}

static void close_backend(backend *be) {
    if (!be) return;
    thread_pool_free(cpu_of(be)->team);
    block_free(cpu_of(be)->scratch_memory);
    block_free(cpu_of(be)->shares);
    arena_close(&cpu_of(be)->weights);
    free(be);
}

static gesso_status open_sibling(const backend *be, backend **out, gesso_error *err) {
    const cpu_backend *cpu = (const cpu_backend *)be;
    return cpu_backend_open(&(backend_options){.kernels = be->kernels,
                                               .precision = cpu->exact ? GESSO_PRECISION_EXACT : GESSO_PRECISION_FAST,
                                               .threads = thread_pool_size(cpu->team)},
                            out, err);
}

static const backend_ops operations = {
    .close = close_backend,
    .describe = describe,
    .open_sibling = open_sibling,
    .free_bytes = free_bytes,
    .peak_bytes = peak_bytes,
    .allocate = allocate,
    .release = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .scratch_bytes = scratch_bytes,
    .matrix_bytes = cpu_matrix_bytes,
    .page_bytes = cpu_page_bytes,
    .reserve = reserve,
    .load_matrix = cpu_load_matrix,
    .free_matrix = cpu_free_matrix,
    .run = run,
    .embed = cpu_embed,
    .residual = cpu_residual,
    .linear = cpu_linear,
    .attention = cpu_attention,
    .moe = cpu_moe,
    .keep_outputs = cpu_keep_outputs,
    .head = cpu_head,
    .patches = cpu_patches,
    .pool = cpu_pool,
    .layer_input = cpu_layer_input,
    .gdn = cpu_gdn,
    .short_conv = cpu_short_conv,
    .clip = cpu_clip,
    .encoder = &cpu_encoder,
    .training = &cpu_training,
};

gesso_status cpu_backend_open(const backend_options *options, backend **out, gesso_error *err) {
    *out = NULL;
    const kernel_set *kernels;
    thread_pool *team;
    TRY(kernel_set_find(options->kernels, &kernels, err));
    TRY(thread_pool_new(options->threads, &team, err));
    cpu_backend *cpu = malloc(sizeof *cpu);
    gemv_shares *shares = block_new(gemv_shares_bytes(thread_pool_size(team)));
    if (!cpu || !shares) {
        free(cpu);
        block_free(shares);
        thread_pool_free(team);
        return error_no_memory(err);
    }
    *cpu = (cpu_backend){.base = {.ops = &operations,
                                  .name = "cpu",
                                  .kernels = kernels->name,
                                  .activation_bytes = sizeof(float),
                                  .prefill_rows = PREFILL_ROWS},
                         .kernels = kernels,
                         .exact = options->precision == GESSO_PRECISION_EXACT,
                         .team = team,
                         .shares = shares};
    *out = &cpu->base;
    return GESSO_OK;
}
