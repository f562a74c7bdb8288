/* What every kernel file uses: launching, reductions, and bfloat16 vectors. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "runtime/backend/cuda/kernels.h"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
constexpr float LOG2_E = 1.4426950408889634f;

__host__ __device__ constexpr int ceil_div(int n, int step) { return (n + step - 1) / step; }

__device__ inline int operator/(int n, fast_divisor d) { return __umulhi(2 * n, d.inverse); }
__device__ inline int operator%(int n, fast_divisor d) { return n - n / d * d.value; }

/* The threads of a thread block that takes one row, 8 values a thread. */
inline int row_threads(size_t hidden) { return ceil_div(int(hidden), 8 * WARP) * WARP; }

inline const float *data_of(const vector *v) { return v ? v->data : nullptr; }

/* Pads a request for shared memory until no more thread blocks fit on an SM than would within q->shared_bytes. */
inline int padded_shared_bytes(const cuda_queue *q, int bytes) {
    constexpr int RESERVED = 1024, UNIT = 128; /* what CUDA adds to each thread block's request, and its rounding */
    if (q->shared_bytes == q->real_shared_bytes || !bytes) return bytes;
    return max(bytes, q->real_shared_bytes / (q->shared_bytes / (bytes + RESERVED) + 1) - RESERVED + UNIT);
}

/* On Hopper, programmatic dependent launch (PDL) starts a kernel while the previous one drains. See await_inputs. */
template <class... Parameters, class... Arguments>
void launch_clusters(cuda_queue *q, unsigned cluster_blocks, void (*kernel)(Parameters...), dim3 grid, int threads,
                     int shared_bytes, const Arguments &...arguments) {
    shared_bytes = padded_shared_bytes(q, shared_bytes);
    if (shared_bytes > 32 * 1024)
        queue_note(q, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                         {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = !q->no_early_start;
    attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
    const unsigned count = !q->hopper ? 0 : cluster_blocks > 1 ? 2 : 1;
    const cudaLaunchConfig_t config = {grid, dim3(threads), size_t(shared_bytes), q->stream, attributes, count};
    queue_note(q, cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Kernel, class... Arguments>
void launch(cuda_queue *q, Kernel kernel, dim3 grid, int threads, int shared_bytes, const Arguments &...arguments) {
    launch_clusters(q, 1, kernel, grid, threads, shared_bytes, arguments...);
}

/* An SM sets aside only the shared memory that its first kernel can use, and keeps the rest as L1 cache until it is
 * empty. This has it set aside all, so that the next kernel can start beside this one. */
template <class Kernel>
void leave_room_beside(cuda_queue *q, Kernel kernel) {
    if (!q->hopper) return;
    queue_note(q, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                       cudaSharedmemCarveoutMaxShared));
}

/* Waits for the previous kernel. Every kernel calls it, and until then may only read weights and the batch. Pointers to
 * what other kernels wrote must not be __restrict__, or the compiler may move their loads above the wait. */
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void prefetch(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/* Or the sum of each LANES adjacent lanes. */
template <int LANES = WARP>
__device__ float warp_sum(float x) {
    for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

__device__ inline float2 warp_sum(float2 x) { return {warp_sum(x.x), warp_sum(x.y)}; }

/* A value and its index, for argmax. The lower index wins a tie. */
struct ranked {
    float value;
    int index;

    __device__ static ranked none() { return {-INFINITY, INT_MAX}; }
    __device__ void keep_better(ranked other) {
        if (other.value > value || (other.value == value && other.index < index)) *this = other;
    }
};

__device__ inline ranked warp_best(ranked x) {
    for (int step = WARP / 2; step; step /= 2)
        x.keep_better({__shfl_xor_sync(ALL_LANES, x.value, step), __shfl_xor_sync(ALL_LANES, x.index, step)});
    return x;
}

template <class T>
__device__ T warp_inclusive_sum(T x) {
    for (int step = 1; step < WARP; step *= 2) {
        const T below = __shfl_up_sync(ALL_LANES, x, step);
        if (threadIdx.x % WARP >= step) x += below;
    }
    return x;
}

/* Every thread gets the result. `slots` is shared memory that no other reduction of this kernel uses. */
template <class T>
__device__ T block_sum(T x, T (&slots)[WARP]) {
    const int lane = threadIdx.x % WARP;
    x = warp_sum(x);
    if (lane == 0) slots[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? slots[lane] : T{});
}

__device__ inline ranked block_best(ranked x, ranked (&slots)[WARP]) {
    const int lane = threadIdx.x % WARP;
    x = warp_best(x);
    if (lane == 0) slots[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_best(lane < blockDim.x / WARP ? slots[lane] : ranked::none());
}

__device__ inline __nv_bfloat162 as_pair(uint32_t bits) { return reinterpret_cast<__nv_bfloat162 &>(bits); }
__device__ inline uint32_t as_bits(__nv_bfloat162 pair) { return reinterpret_cast<uint32_t &>(pair); }
__device__ inline uint32_t pack_pair(float low, float high) { return as_bits(__floats2bfloat162_rn(low, high)); }
__device__ inline float2 unpack_pair(uint32_t bits) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000u)};
}

__device__ inline float widen(device_bf16 value) { return unpack_pair(value).x; }
__device__ inline device_bf16 narrow(float value) { return device_bf16(pack_pair(value, 0)); }

/* Eight adjacent values: one 16-byte access in bfloat16. */
struct vec8 {
    float v[8];

    __device__ static vec8 unpack(uint4 bits) {
        const float2 a = unpack_pair(bits.x), b = unpack_pair(bits.y), c = unpack_pair(bits.z), d = unpack_pair(bits.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
    __device__ static vec8 load(const device_bf16 *from) { return unpack(*reinterpret_cast<const uint4 *>(from)); }
    __device__ static vec8 load(const float *from) {
        const float4 a = reinterpret_cast<const float4 *>(from)[0], b = reinterpret_cast<const float4 *>(from)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    __device__ void store(device_bf16 *to) const {
        *reinterpret_cast<uint4 *>(to) = {pack_pair(v[0], v[1]), pack_pair(v[2], v[3]), pack_pair(v[4], v[5]),
                                          pack_pair(v[6], v[7])};
    }
    __device__ void store(float *to) const {
        reinterpret_cast<float4 *>(to)[0] = {v[0], v[1], v[2], v[3]};
        reinterpret_cast<float4 *>(to)[1] = {v[4], v[5], v[6], v[7]};
    }
    __device__ vec8 rounded() const {
        return unpack({pack_pair(v[0], v[1]), pack_pair(v[2], v[3]), pack_pair(v[4], v[5]), pack_pair(v[6], v[7])});
    }
    __device__ vec8 operator+(vec8 other) const {
        for (int i = 0; i < 8; i++) other.v[i] += v[i];
        return other;
    }
    __device__ vec8 operator*(vec8 other) const {
        for (int i = 0; i < 8; i++) other.v[i] *= v[i];
        return other;
    }
    __device__ vec8 operator*(float factor) const {
        vec8 result;
        for (int i = 0; i < 8; i++) result.v[i] = v[i] * factor;
        return result;
    }
    __device__ float squares() const {
        float sum = 0;
        for (int i = 0; i < 8; i++) sum += v[i] * v[i];
        return sum;
    }
};

/* Zeros unless `real`. With an `if`, the compiler computes each address anew behind a branch. */
__device__ inline uint4 load_if(bool real, const device_bf16 *from) {
    uint4 bits = {};
    asm volatile("{\n.reg .pred real;\nsetp.ne.b32 real, %5, 0;\n@real ld.global.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(from), "r"(int(real)));
    return bits;
}

/* Adds up the split-K partial sums of the eight values from `at` on. AHEAD loads are issued before any is used. */
template <int AHEAD>
__device__ vec8 add_parts(split_values from, size_t at) {
    const device_bf16 *next = from.data + at;
    uint4 bits[AHEAD];
    const auto load = [&](int first) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++, next += from.stride) bits[i] = load_if(first + i < from.parts, next);
    };
    load(0);
    vec8 sum = vec8::unpack(bits[0]);
#pragma unroll
    for (int i = 1; i < AHEAD; i++) sum = sum + vec8::unpack(bits[i]);
#pragma unroll 1
    for (int first = AHEAD; first < from.parts; first += AHEAD) {
        load(first);
#pragma unroll
        for (const uint4 &part : bits) sum = sum + vec8::unpack(part);
    }
    return sum;
}

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }

/* What ACTIVATION_CLAMPED_SWIGLU does to the two halves before they are gated as any others are. */
__device__ inline void clamp_for_swiglu(float &gate, float &up) {
    gate = fminf(gate, SWIGLU_LIMIT);
    up = fminf(fmaxf(up, -SWIGLU_LIMIT), SWIGLU_LIMIT) + 1;
}

/* Each activation is x * sigmoid(something): GELU's 0.5 (1 + tanh u) is sigmoid(2 u). */
__device__ inline float activate(activation kind, float x) {
    const float linear = kind == ACTIVATION_SILU        ? -LOG2_E
                         : kind == ACTIVATION_GELU_TANH ? -LOG2_E * 1.5957691216f
                                                        : -LOG2_E * SWIGLU_SLOPE;
    const float cubic = kind == ACTIVATION_GELU_TANH ? -LOG2_E * 0.0713548163f : 0;
    return x * fast_reciprocal(1 + fast_exp2(x * fmaf(cubic * x, x, linear)));
}
