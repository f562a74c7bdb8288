/* RMSNorm and RoPE of one head of q, k or v, by one warp. */
#pragma once

#include "runtime/backend/cuda/kv_cache.cuh"

struct rope_job {
    const float *q_norm, *k_norm, *frequencies;
    float epsilon;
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

/* The head that a warp takes. Heads are numbered through the queries, then the keys, then the values. */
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
    __device__ bool exists() const { return head < op.written_heads; }
    /* The head's offset in qkv, or in each of its split-K partial sums. */
    __device__ size_t source() const {
        const int after_queries = kv_head + (is_value && !op.values_from_keys) * job.kv_heads;
        return size_t(row) * op.row_width +
               (is_query ? head * op.query_stride : job.heads * op.query_stride + after_queries * job.head_dim);
    }
    /* The RMSNorm factor, from each lane's sum of squares. */
    __device__ float norm_factor(float squares) const {
        const bool normalize = is_value ? op.normalize_values : norm != nullptr;
        return normalize ? rsqrtf(warp_sum(squares) / job.head_dim + op.epsilon) : 1;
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

    __device__ void add(uint2 bits) {
        v[0] += unpack_pair(bits.x).x, v[1] += unpack_pair(bits.x).y;
        v[2] += unpack_pair(bits.y).x, v[3] += unpack_pair(bits.y).y;
    }
    __device__ static vec4 load(const float *from) {
        const float4 values = *reinterpret_cast<const float4 *>(from);
        return {{values.x, values.y, values.z, values.w}};
    }
    __device__ void store(void *to) const {
        *static_cast<uint2 *>(to) = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3])};
    }
};

/* RoPE over a whole head. A lane holds RUNS runs of dimensions i..i+3, and their partners half a head on. */
template <int RUNS>
struct rope_angles {
    struct share {
        vec4 of[RUNS][2];
    };
    int half;
    float gain; /* of the queries */
    float2 cos_sin[RUNS][4];
    share q_norm, k_norm;

    __device__ static int first_dim(int run) { return int(run * WARP + threadIdx.x % WARP) * 4; }

    /* Reads only weights, so it need not await the kernel's inputs. */
    __device__ rope_angles(const attention_job &job, const rope_job &op, int position)
        : half(job.head_dim / 2), gain(query_gain_at(op.gain, position)) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const int dim = min(first_dim(run), half - 4);
            const vec4 frequencies = vec4::load(op.frequencies + dim), ones = {{1, 1, 1, 1}};
            for (int side = 0; side < 2; side++) {
                q_norm.of[run][side] = op.q_norm ? vec4::load(op.q_norm + side * half + dim) : ones;
                k_norm.of[run][side] = op.k_norm ? vec4::load(op.k_norm + side * half + dim) : ones;
                for (int i = 0; job.keys_from_values && dim >= ROTATED_DIMS && i < 4; i++)
                    q_norm.of[run][side].v[i] *= k_norm.of[run][side].v[i];
            }
            for (int i = 0; i < 4; i++) cos_sin[run][i] = rope_cos_sin(position, frequencies.v[i]);
        }
    }

    /* Adds up the head's first AHEAD split-K partial sums, whose loads are all issued before any is used. */
    template <int AHEAD>
    __device__ share load(const head_task &task) const {
        const split_values &qkv = task.job.qkv;
        const device_bf16 *from = qkv.data + task.source();
        share x = {};
        uint2 bits[AHEAD][RUNS * 2];
#pragma unroll
        for (int part = 0; part < AHEAD; part++, from += qkv.stride)
            for (int i = 0; i < RUNS * 2; i++) bits[part][i] = read(from, i, part == 0 || part < qkv.parts);
#pragma unroll
        for (int i = 0; i < AHEAD * RUNS * 2; i++) x.of[i / 2 % RUNS][i % 2].add(bits[i / (RUNS * 2)][i % (RUNS * 2)]);
        return x;
    }
    __device__ void add_parts_from(int part, const head_task &task, share &x) const {
        const split_values &qkv = task.job.qkv;
#pragma unroll 2
        for (; part < qkv.parts; part++)
            for (int i = 0; i < RUNS * 2; i++)
                x.of[i / 2][i % 2].add(read(qkv.data + part * qkv.stride + task.source(), i, true));
    }
    /* Side i % 2 of run i / 2, or zeros. With an `if`, the compiler computes each address anew behind a branch. */
    __device__ uint2 read(const device_bf16 *head, int i, bool wanted) const {
        uint2 bits = {};
        asm volatile("{\n.reg .pred real;\nsetp.ne.b32 real, %3, 0;\n@real ld.global.v2.u32 {%0, %1}, [%2];\n}"
                     : "+r"(bits.x), "+r"(bits.y)
                     : "l"(head + i % 2 * half + first_dim(i / 2)), "r"(int(wanted && first_dim(i / 2) < half)));
        return bits;
    }

    /* Applies RMSNorm and RoPE, and calls store(dim, values) for each run of four that the lane holds. */
    template <class Store>
    __device__ void apply(const head_task &task, share x, Store store) const {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < RUNS * 2; i++)
            for (float value : x.of[i / 2][i % 2].v) squares = fmaf(value, value, squares);
        const float factor = task.norm_factor(squares) * (task.is_query ? gain : 1);
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            if (first_dim(run) >= half) break;
            vec4(&pair)[2] = x.of[run];
            if (task.is_value) {
                for (int i = 0; i < 8; i++) pair[i / 4].v[i % 4] = finite(pair[i / 4].v[i % 4] * factor);
            } else {
                for (int i = 0; i < 8; i++)
                    pair[i / 4].v[i % 4] *=
                        factor * (task.is_query ? q_norm.of[run][i / 4].v[i % 4] : k_norm.of[run][i / 4].v[i % 4]);
                for (int i = 0; i < 4; i++) rotate(pair[0].v[i], pair[1].v[i], cos_sin[run][i]);
            }
            for (int side = 0; side < 2; side++) store(side * half + first_dim(run), pair[side]);
        }
    }
};

inline rope_job rope_job_of(const attention_op *op) {
    const attention_shape &shape = *op->shape;
    return {data_of(shape.q_norm),
            data_of(shape.k_norm),
            shape.frequencies->data,
            op->epsilon,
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
