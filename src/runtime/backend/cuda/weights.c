/* Chooses each matrix's layout on the GPU, and loads it. Host threads copy runs of stored rows to pinned memory, and
 * a kernel repacks each run, so loading moves little more than the checkpoint's own bytes over the bus. */
#include <stdlib.h>

#include "base/machine.h"
#include "base/size.h"
#include "runtime/backend/cuda/gpu.h"
#include "runtime/checkpoint/gguf_blocks.h"

enum { RUN_BYTES = 4 << 20, THREADS_MAX = 16 };

typedef struct {
    cuda_queue queue;
    char *pinned, *device; /* RUN_BYTES each */
} upload_lane;

struct uploader {
    thread_pool *team;
    upload_lane lanes[THREADS_MAX];
};

/* The most bits of a stack of GGUF blocks of which some have a scale for every 16 values; otherwise 0. */
static size_t fine_bits(const weight_stack *source) {
    size_t bits = 0;
    bool fine = false;
    for (const weight *w = source->parts; w < source->parts + source->part_count; w++) {
        if (!w->blocks || w->blocks->codes == BLOCK_IQ4) return 0;
        fine |= w->blocks->group < BLOCK_GROUP;
        bits = size_max(bits, w->blocks->bits);
    }
    return fine ? bits : 0;
}

static bool is_centred(const weight_stack *source, size_t bits) {
    for (const weight *w = source->parts; w < source->parts + source->part_count; w++)
        if (w->blocks->codes != BLOCK_CENTRED || w->blocks->bits != bits) return false;
    return true;
}

static matrix_layout tiled_layout(const weight_stack *source) {
    switch (source->format) {
    case WEIGHT_AFFINE: break;
    case WEIGHT_E2M1: return LAYOUT_TILES_E2M1;
    case WEIGHT_E4M3: return LAYOUT_TILES_E4M3;
    default: return LAYOUT_TILES_16;
    }
    const size_t fine = fine_bits(source);
    if (fine && fine <= 6) return fine == 2 ? LAYOUT_FINE_2 : fine == 3 ? LAYOUT_FINE_3 : LAYOUT_FINE_6;
    return source->bits <= 6 ? (matrix_layout)size_max(source->bits, 2) : LAYOUT_TILES_8;
}

static matrix_layout choose_layout(const gpu *c, const backend_limits *limits, const matrix *m) {
    if (m->uses & USE_ADAPTER) return LAYOUT_FLOATS;
    const matrix_layout tiled = tiled_layout(&m->source);
    if (m->uses & (USE_EXPERTS | USE_ROUTER)) return tiled;
    if (m->uses & USE_SOFT_EMBEDDING && !(m->uses & USE_HEAD) && !limits->lean) return LAYOUT_PLAIN;
    if (c->deterministic) return tiled; /* cuBLASLt orders its sums by the number of rows */
    if (tiled == LAYOUT_TILES_16) return LAYOUT_PLAIN;
    /* A wide canvas has so many rows that dense GEMMs are compute-bound, and without Hopper's kernel cuBLASLt does them
     * twice as fast. On the 26B, the bfloat16 copies that it needs take 0.7 GB more. */
    return limits->canvas_length > 64 && !c->queue.hopper && !limits->lean ? LAYOUT_PLAIN : tiled;
}

static bool needs_plain_copy(const backend_limits *limits, const matrix *m, matrix_layout layout) {
    return m->uses & USE_SOFT_EMBEDDING && layout != LAYOUT_PLAIN && !limits->lean;
}

static bool needs_int8_copy(const gpu *c, const matrix *m) {
    return c->int8 && m->uses & (USE_LINEAR | USE_HEAD) && m->rows > TILE_ROWS && m->cols % HADAMARD_COLS == 0;
}

static device_matrix describe(const matrix *m, matrix_layout layout) {
    const size_t cols = layout == LAYOUT_TILES_INT8 ? m->cols / 2 : m->cols;
    device_matrix w = {.layout = layout,
                       .count = (int)m->count,
                       .rows = (int)m->rows,
                       .cols = (int)cols,
                       .gate = m->gate,
                       .tiles = (int)div_up(m->rows, TILE_ROWS),
                       .steps = (int)div_up(cols, TILE_COLS)};
    const int bits = CODE_BITS(w.layout), strip_rows = TILE_ROWS / TILE_STRIPS;
    w.groups = bits == 16 ? 0 : m->source.group < TILE_COLS ? 2 : 1;
    if (LAYOUT_IS_FINE(layout)) w.groups = is_centred(&m->source, (size_t)bits) ? 2 : 4;
    w.strip_bytes = strip_rows * (TILE_COLS * bits / 8 + w.groups * 2 * (int)sizeof(device_bf16));
    return w;
}

static size_t layout_bytes(const matrix *m, matrix_layout layout) {
    const device_matrix w = describe(m, layout);
    if (layout == LAYOUT_FLOATS) return m->source.rows * m->cols * sizeof(float);
    if (layout != LAYOUT_PLAIN) return m->count * w.tiles * w.steps * TILE_STRIPS * w.strip_bytes;
    return round_up(m->rows, TILE_ROWS) * m->cols * sizeof(device_bf16); /* the LM head's GEMM reads the padding */
}

/* The part of those that stays in host memory. */
static size_t host_bytes(const backend_limits *limits, const matrix *m, matrix_layout layout) {
    return m->uses & USE_EXPERTS ? layout_bytes(m, layout) / m->count * limits->host_experts : 0;
}

static size_t row_scale_bytes(const matrix *m) { return round_up(m->rows, 2 * TILE_ROWS) * sizeof(float); }

size_t gpu_matrix_bytes(const backend *be, const backend_limits *limits, const matrix *m) {
    const matrix_layout layout = choose_layout((const gpu *)be, limits, m);
    return layout_bytes(m, layout) - host_bytes(limits, m, layout) +
           (needs_plain_copy(limits, m, layout) ? layout_bytes(m, LAYOUT_PLAIN) : 0) +
           (needs_int8_copy((const gpu *)be, m) ? layout_bytes(m, LAYOUT_TILES_INT8) + row_scale_bytes(m) : 0);
}

/* ---- Uploading ---- */

static gesso_status start_uploader(gpu *c, gesso_error *err) {
    uploader *u = c->uploader = calloc(1, sizeof *u);
    if (!u) return error_no_memory(err);
    TRY(thread_pool_new(size_min(c->threads ? c->threads : machine_cores(), THREADS_MAX), &u->team, err));
    for (upload_lane *l = u->lanes; l < u->lanes + thread_pool_size(u->team); l++) {
        queue_note(&l->queue, cudaStreamCreateWithFlags(&l->queue.stream, cudaStreamNonBlocking));
        queue_note(&l->queue, cudaMallocHost((void **)&l->pinned, RUN_BYTES));
        queue_note(&l->queue, cudaMalloc((void **)&l->device, RUN_BYTES));
        TRY(gpu_status(c, l->queue.fault, "preparing to load weights", err));
    }
    return GESSO_OK;
}

void gpu_finish_loading(gpu *c) {
    warm_up_end(c);
    uploader *u = c->uploader;
    if (!u) return;
    for (upload_lane *l = u->lanes; l < u->lanes + THREADS_MAX && l->queue.stream; l++) {
        cudaFree(l->device);
        cudaFreeHost(l->pinned);
        cudaStreamDestroy(l->queue.stream);
    }
    thread_pool_free(u->team);
    free(u);
    c->uploader = NULL;
}

typedef struct {
    gpu *c;
    const weight_stack *from;
    const device_matrix *to;
    size_t run_rows;
} upload;

/* How a part's rows are staged for a layout, with no pointers yet. */
static stored_rows staged_form(const weight *w, matrix_layout layout) {
    const bool fine = LAYOUT_IS_FINE(layout);
    return (stored_rows){.format = w->format,
                         .type = w->values.type,
                         .bits = (int)(fine ? w->blocks->bits : w->bits),
                         .group = fine ? BLOCK_GROUP / 2 : (int)weight_group(w)};
}

static size_t row_groups(const weight *w, matrix_layout layout) {
    return w->format == WEIGHT_FLOAT ? 0 : w->cols / (size_t)staged_form(w, layout).group;
}

static size_t staged_row_bytes(const weight *w, matrix_layout layout) {
    return weight_packed_bytes(w) + 2 * row_groups(w, layout) * sizeof(float);
}

/* Fills the lane's pinned memory with scales, biases and then values, and returns where they will be on the GPU. */
static stored_rows stage(const upload_lane *l, const weight *w, matrix_layout layout, size_t row, size_t rows) {
    const size_t factors = rows * row_groups(w, layout);
    float *scales = (float *)l->pinned, *biases = scales + factors;
    (LAYOUT_IS_FINE(layout) ? blocks_read_packed : weight_read_packed)(w, row, rows, biases + factors, scales, biases);
    stored_rows staged = staged_form(w, layout);
    staged.scales = (const float *)l->device;
    staged.biases = staged.scales + factors;
    staged.values = staged.biases + factors;
    staged.rows = (int)rows;
    return staged;
}

static void upload_run(void *context, size_t index, size_t worker) {
    const upload *job = context;
    upload_lane *l = &job->c->uploader->lanes[worker];
    cudaSetDevice(job->c->device);
    const size_t end = size_min((index + 1) * job->run_rows, job->from->rows);
    for (size_t first = index * job->run_rows, rows; first < end; first += rows) {
        size_t row = first;
        const weight *w = weight_stack_find(job->from, &row);
        rows = size_min(end - first, w->first_row + w->rows - row);
        stored_rows staged = stage(l, w, job->to->layout, row, rows);
        staged.first_row = first;
        const size_t used = rows * staged_row_bytes(w, job->to->layout);
        queue_note(&l->queue, cudaMemcpyAsync(l->device, l->pinned, used, cudaMemcpyHostToDevice, l->queue.stream));
        launch_repack(&l->queue, &staged, job->to);
        weight_stack_release(job->from, first, rows); /* on one thread, unmapping takes half as long as uploading */
        queue_note(&l->queue, cudaStreamSynchronize(l->queue.stream));
    }
}

static size_t widest_row_bytes(const weight_stack *stack, matrix_layout layout) {
    size_t bytes = 1;
    for (size_t i = 0; i < stack->part_count; i++) bytes = size_max(bytes, staged_row_bytes(&stack->parts[i], layout));
    return bytes;
}

static gesso_status allocate_weights(backend *be, size_t bytes, device_matrix *w, gesso_error *err) {
    if ((w->data = be->ops->allocate(be, bytes))) return GESSO_OK;
    return error_set(err, GESSO_NO_MEMORY, "%s has no room for %zu MB more of weights", be->name, bytes / 1000000);
}

static gesso_status load_as(backend *be, const matrix *m, matrix_layout layout, device_matrix *w, gesso_error *err) {
    gpu *c = gpu_of(be);
    const size_t run_rows = RUN_BYTES / widest_row_bytes(&m->source, layout), bytes = layout_bytes(m, layout);
    const size_t on_host = host_bytes(&c->limits, m, layout);
    *w = describe(m, layout);
    TRY(allocate_weights(be, bytes - on_host, w, err));
    if (on_host) TRY(host_matrix_begin(c, m->packed, bytes / m->count, err));
    if (w->layout == LAYOUT_FLOATS) return be->ops->upload(be, w->data, m->source.parts->values.data, bytes, err);
    if (!c->uploader) TRY(start_uploader(c, err));
    TRY(gpu_status(c, cudaStreamSynchronize(c->queue.stream), "loading weights", err));

    const size_t threads = thread_pool_size(c->uploader->team);
    upload job = {c, &m->source, w, size_min(run_rows, div_up(m->source.rows, threads))};
    parallel_for(c->uploader->team, div_up(m->source.rows, job.run_rows), upload_run, &job);
    for (size_t i = 0; i < threads; i++) TRY(gpu_status(c, c->uploader->lanes[i].queue.fault, "loading weights", err));
    return on_host ? host_matrix_end(c, m->packed, err) : GESSO_OK;
}

static gesso_status copy_as_int8(backend *be, const matrix *m, gpu_matrix *copies, gesso_error *err) {
    const size_t code_bytes = layout_bytes(m, LAYOUT_TILES_INT8);
    copies->int8 = describe(m, LAYOUT_TILES_INT8);
    TRY(allocate_weights(be, code_bytes + row_scale_bytes(m), &copies->int8, err));
    copies->int8.row_scales = (float *)(copies->int8.data + code_bytes);
    launch_quantize_weights(&gpu_of(be)->queue, &copies->w, &copies->int8);
    return take_fault(gpu_of(be), err);
}

gesso_status gpu_load_matrix(backend *be, matrix *m, gesso_error *err) {
    gpu *c = gpu_of(be);
    const matrix_layout layout = choose_layout(c, &c->limits, m);
    gpu_matrix *copies = m->packed = calloc(1, sizeof *copies);
    if (!copies) return error_no_memory(err);
    TRY(load_as(be, m, layout, &copies->w, err));
    copies->plain = copies->w;
    if (needs_plain_copy(&c->limits, m, layout)) TRY(load_as(be, m, LAYOUT_PLAIN, &copies->plain, err));
    if (needs_int8_copy(c, m)) TRY(copy_as_int8(be, m, copies, err));
    if (m->uses & USE_SOFT_EMBEDDING) TRY(warm_up_begin(c, m, err));
    /* Reading a run maps some of its neighbours' pages again. */
    if (layout != LAYOUT_FLOATS) weight_stack_release(&m->source, 0, m->source.rows);
    return GESSO_OK;
}

void gpu_free_matrix(backend *be, matrix *m) {
    gpu_matrix *copies = m->packed;
    if (!copies) return;
    warm_up_end(gpu_of(be));
    if (copies->plain.data != copies->w.data) be->ops->release(be, copies->plain.data);
    be->ops->release(be, copies->w.data);
    be->ops->release(be, copies->int8.data);
    host_matrix_free(copies->host);
    free(copies);
    m->packed = NULL;
}
