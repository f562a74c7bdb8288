/* RMSNorm and RoPE of the heads of q, k and v. All kernels share this arithmetic, so that they round alike. */
#pragma once

#include "runtime/backend/cuda/kv_cache.cuh"

struct rope_job {
    const float *q_norm, *k_norm, *frequencies;
    float epsilon, inverse_dim;
    int pairs, grid_across; /* pairs of dimensions that RoPE rotates on each axis; and as in attention_op */
    int row_width, query_stride, written_heads, cached_dim;
    bool normalize_values, values_from_keys;
    query_gain gain;
};

/* Where a row of the batch goes in the KV cache. */
struct cached_row {
    int row, position, page_base;
    char *layer;

    __device__ cached_row(const attention_job &job, int row, const device_span &s)
        : row(row), position(s.position + row - s.first_row), page_base(s.page_base[job.cache_kind]),
          layer(layer_in_page(job, page_base, position)) {}
    __device__ cached_row(const attention_job &job, int row)
        : cached_row(job, row, job.work.spans[job.work.row_spans[row]]) {}
};

/* One head of a row. Heads are numbered through the queries, then the keys, then the values. */
struct head_task {
    const attention_job &job;
    const rope_job &op;
    int row, head, kv_head, position, page_base;
    char *layer;
    bool is_query, is_value;
    const float *norm;

    __device__ head_task(const attention_job &job, const rope_job &op, const cached_row &at, int head)
        : job(job), op(op), row(at.row), head(head), position(at.position), page_base(at.page_base), layer(at.layer) {
        is_query = head < job.heads;
        is_value = head >= job.heads + job.kv_heads;
        kv_head = head - job.heads - is_value * job.kv_heads;
        norm = is_query ? op.q_norm : is_value ? nullptr : op.k_norm;
    }
    /* The head's offset in qkv, or in each of its split-K partial sums. */
    __device__ size_t source() const {
        const int after_queries = kv_head + (is_value && !op.values_from_keys) * job.kv_heads;
        return size_t(row) * op.row_width +
               (is_query ? head * op.query_stride : job.heads * op.query_stride + after_queries * job.head_dim);
    }
    /* The RMSNorm factor, from the head's sum of squares. */
    __device__ float norm_factor(float squares) const {
        const bool normalize = is_value ? op.normalize_values : norm != nullptr;
        return normalize ? rsqrtf(fmaf(squares, op.inverse_dim, op.epsilon)) : 1;
    }
    /* Where the head is stored: the queries' scratch, or an unquantized KV cache page. */
    __device__ char *target() const {
        if (is_query) return reinterpret_cast<char *>(job.queries + (size_t(row) * job.heads + head) * job.head_dim);
        return layer + (2 * kv_head + is_value) * PAGE_TOKENS * op.cached_dim * sizeof(device_bf16);
    }
    __device__ int offset_in_target(int dim) const {
        return is_query ? dim * 2 : swizzled(op.cached_dim, position % PAGE_TOKENS, dim / 8) + dim % 8 * 2;
    }
};

/* 2 pi is subtracted in two parts, to keep the reduced angle precise. */
__device__ inline float2 rope_cos_sin(int place, float frequency) {
    const float angle = __fmul_rn(float(place), frequency), turns = rintf(angle * 0.15915494f);
    float2 cos_sin;
    __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &cos_sin.y, &cos_sin.x);
    return cos_sin;
}

__device__ inline void rotate(float &a, float &b, float2 cos_sin) {
    const float first = fmaf(a, cos_sin.x, -__fmul_rn(b, cos_sin.y)); /* explicit, so that all kernels round alike */
    b = fmaf(b, cos_sin.x, __fmul_rn(a, cos_sin.y));
    a = first;
}

struct vec4 {
    float v[4];

    __device__ static vec4 unpack(uint2 bits) {
        const float2 a = unpack_pair(bits.x), b = unpack_pair(bits.y);
        return {{a.x, a.y, b.x, b.y}};
    }
    __device__ static vec4 load(const float *from) {
        const float4 values = *reinterpret_cast<const float4 *>(from);
        return {{values.x, values.y, values.z, values.w}};
    }
    __device__ void store(void *to) const {
        *static_cast<uint2 *>(to) = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3])};
    }
};

/* A lane's run of a head that RoPE rotates whole: dimensions i..i+3, and their partners half a head on. */
struct rope_run {
    vec4 of[2];

    /* As stored, or zeros unless `real`. With an `if`, the compiler computes each address anew behind a branch. */
    struct stored {
        uint2 of[2] = {};

        __device__ void load(const device_bf16 *from, int half, bool real) {
            for (int side = 0; side < 2; side++)
                asm volatile("{\n.reg .pred real;\nsetp.ne.b32 real, %3, 0;\n@real ld.global.v2.u32 {%0, %1}, [%2];\n}"
                             : "+r"(of[side].x), "+r"(of[side].y)
                             : "l"(from + side * half), "r"(int(real)));
        }
    };

    /* The RMSNorm's weights. */
    __device__ static rope_run weights(const float *norm, int dim, int half) {
        const vec4 ones = {{1, 1, 1, 1}};
        return norm ? rope_run{{vec4::load(norm + dim), vec4::load(norm + half + dim)}} : rope_run{{ones, ones}};
    }
    /* Adds up split-K partial sums. */
    template <int PARTS>
    __device__ static rope_run sum(const stored (&parts)[PARTS]) {
        rope_run x = {{vec4::unpack(parts[0].of[0]), vec4::unpack(parts[0].of[1])}};
        for (int part = 1; part < PARTS; part++)
            for (int i = 0; i < 8; i++) x[i] += vec4::unpack(parts[part].of[i / 4]).v[i % 4];
        return x;
    }
    __device__ float &operator[](int i) { return of[i / 4].v[i % 4]; }
    __device__ float add_squares(float sum) {
        for (int i = 0; i < 8; i++) sum = fmaf((*this)[i], (*this)[i], sum);
        return sum;
    }
    __device__ void finish_value(float factor) {
        for (int i = 0; i < 8; i++) (*this)[i] = finite((*this)[i] * factor);
    }
    __device__ void normalize_and_rotate(float factor, rope_run weights, const float2 (&cos_sin)[4]) {
        for (int i = 0; i < 8; i++) (*this)[i] *= factor * weights[i];
        for (int i = 0; i < 4; i++) rotate(of[0].v[i], of[1].v[i], cos_sin[i]);
    }
};

__device__ inline void run_angles(const rope_job &op, int position, int dim, float2 (&cos_sin)[4]) {
    const vec4 frequencies = vec4::load(op.frequencies + dim);
    for (int i = 0; i < 4; i++) cos_sin[i] = rope_cos_sin(position, frequencies.v[i]);
}

inline rope_job rope_job_of(const attention_op *op) {
    const attention_shape &shape = *op->shape;
    return {data_of(shape.q_norm),
            data_of(shape.k_norm),
            shape.frequencies->data,
            op->epsilon,
            1.0f / float(shape.head_dim),
            int(shape.frequencies->length),
            int(op->grid_across),
            int(attention_input_width(&shape)),
            int(attention_query_width(&shape) / shape.heads),
            int(shape.heads + (shape.borrows_cache ? 0 : 2 * shape.kv_heads)),
            cached_head_dim(shape.head_dim),
            shape.normalize_values,
            shape.values_from_keys,
            shape.gain};
}
