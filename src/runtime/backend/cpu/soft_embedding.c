/* The dense GEMM sums down the embedding table's columns, so the LM head's panels do not serve. A quantized table has a
 * transposed copy for the integer kernels. Any other is turned into float32 panels MIX_DEPTH rows at a time. */
#include "runtime/backend/cpu/cpu.h"

#include <string.h>

#include "runtime/backend/cpu/matmul.h"
#include "runtime/backend/cpu/pack.h"
#include "runtime/backend/sparse_soft_embedding.h"

/* Reading one embedding out of its panels takes about as long as the GEMM spends on this many embeddings. */
enum { GATHER_COST = 256 };

bool soft_embedding_sparse(const cpu_backend *cpu, const matrix *table, const float *p, float *out, size_t worker) {
    const float faintest = sparse_least(SPARSE_LEVELS);
    double dropped = 0, masses[SPARSE_LEVELS] = {0};
    size_t kept = 0, counts[SPARSE_LEVELS] = {0};
    for (size_t token = 0; token < table->rows; token++) {
        if (!(p[token] >= faintest)) {
            dropped += p[token];
            continue;
        }
        const int level = sparse_level(p[token]);
        masses[level] += p[token];
        counts[level]++;
        kept++;
    }
    if (!(dropped <= SPARSE_DROPPED_MAX)) return false;
    int levels = SPARSE_LEVELS;
    while (levels > 1 && (dropped += masses[levels - 1]) <= SPARSE_DROPPED_MAX) kept -= counts[--levels];
    if (kept > div_up(table->rows, GATHER_COST)) return false;

    const float least = sparse_least(levels);
    float *row = worker_scratch(cpu, worker);
    memset(out, 0, table->cols * sizeof *out);
    for (size_t token = 0; token < table->rows; token++) {
        if (p[token] < least) continue;
        matrix_read_row(table, token, row);
        for (size_t i = 0; i < table->cols; i++) out[i] += p[token] * row[i];
    }
    return true;
}

typedef struct {
    const cpu_backend *cpu;
    const matrix *table;
    size_t rows, panels;
    size_t first, depth;     /* for the float kernel: the table's rows that are in table_panels */
    size_t row_bytes, parts; /* for the integer kernel */
} mix_job;

static void spread_row(void *context, size_t index, size_t worker) {
    const mix_job *job = context;
    const size_t hidden = job->table->cols;
    float *row = worker_scratch(job->cpu, worker);
    weight_stack_read_floats(&job->table->source, job->first + index, row);
    for (size_t i = 0; i < hidden; i += PANEL)
        memcpy(job->cpu->scratch.table_panels + i * MIX_DEPTH + index * PANEL, row + i,
               size_min(PANEL, hidden - i) * sizeof *row);
}

static void mix_floats(void *context, size_t panel, size_t worker) {
    (void)worker;
    const mix_job *job = context;
    const cpu_scratch *scratch = &job->cpu->scratch;
    const void *x[HEAD_SLICE];
    for (size_t t = 0; t < job->rows; t++) x[t] = scratch->logits + t * job->table->rows + job->first;
    job->cpu->kernels->floats->multiply(&(tile){.w = scratch->table_panels + panel * MIX_DEPTH * PANEL,
                                                .format.type = DTYPE_F32,
                                                .depth = job->depth,
                                                .x = x,
                                                .rows = job->rows,
                                                .out = scratch->mixed + panel * PANEL,
                                                .out_stride = job->panels * PANEL,
                                                .accumulate = job->first > 0});
}

static void mix_integers(void *context, size_t part, size_t worker) {
    (void)worker;
    const mix_job *job = context;
    const cpu_scratch *scratch = &job->cpu->scratch;
    const integer_kernels *kernels = job->cpu->kernels->integers;
    const size_t vocabulary = round_up(job->table->rows, STRIPE);
    for (size_t first = 0; first < vocabulary; first += MIX_DEPTH) {
        const void *x[HEAD_SLICE];
        for (size_t t = 0; t < job->rows; t++)
            x[t] = scratch->quantized + t * job->row_bytes + kernels->quantized_bytes(MIX_FORMAT.codes, first);
        for (size_t panel = job->panels * part / job->parts; panel < job->panels * (part + 1) / job->parts; panel++)
            kernels->multiply(&(tile){.w = transposed_panel(job->table, first, panel),
                                      .format = MIX_FORMAT,
                                      .depth = size_min(MIX_DEPTH, vocabulary - first),
                                      .x = x,
                                      .rows = job->rows,
                                      .out = scratch->mixed + panel * PANEL,
                                      .out_stride = job->panels * PANEL,
                                      .accumulate = first > 0});
    }
}

void soft_embedding_dense(const cpu_backend *cpu, const matrix *table, size_t rows) {
    const packed_matrix *packed = table->packed;
    mix_job job = {.cpu = cpu, .table = table, .rows = rows, .panels = div_up(table->cols, PANEL)};
    if (packed && packed->transposed) {
        job.row_bytes = matmul_quantize(cpu, cpu->scratch.logits, rows, table->rows, MIX_FORMAT);
        job.parts = size_min(job.panels, 4 * thread_pool_size(cpu->team));
        parallel_for(cpu->team, job.parts, mix_integers, &job);
        return;
    }
    for (; job.first < table->rows; job.first += MIX_DEPTH) {
        job.depth = size_min(MIX_DEPTH, table->rows - job.first);
        parallel_for(cpu->team, job.depth, spread_row, &job);
        parallel_for(cpu->team, job.panels, mix_floats, &job);
    }
}
