/* The GPU's side of a MoE layer whose experts are partly in host memory.
 * Tiling:   one thread block talks to the host. To stream, 64 thread blocks keep 1 MB of loads in flight, which is
 *           several times what the link holds. Kernels do the copying because what to copy is known only within the
 *           CUDA graph.
 * Budget:   the link: an expert of the 26B is 3.3 MB, or 130 us at the 25 GB/s of PCIe 4.0 x16. */
#include "runtime/backend/cuda/common.cuh"
#include "runtime/backend/cuda/expert_link.h"

namespace {

constexpr int THREADS = 256, STREAM_BLOCKS = 64, LOADS_AHEAD = 4;

__device__ uint32_t read_afresh(const uint32_t *word) { return *const_cast<const volatile uint32_t *>(word); }

/* Sends what the CPU needs to compute experts. */
__device__ void send_rows(const expert_link_job &job, uint16_t *chosen) {
    const routing &route = job.route;
    for (int e = threadIdx.x; e < route.experts; e += blockDim.x)
        for (int i = 0, rows = route.counts[e]; i < rows; i++) chosen[route.pairs[e * job.rows + i]] = e;
    for (int i = threadIdx.x; i < job.rows * job.hidden / 8; i += blockDim.x)
        reinterpret_cast<uint4 *>(job.host_x)[i] = reinterpret_cast<const uint4 *>(job.x)[i];
    __syncthreads();
    for (int pair = threadIdx.x; pair < job.rows * route.per_row; pair += blockDim.x) {
        job.mailbox->chosen[pair] = chosen[pair];
        job.mailbox->weights[pair] = route.weights[pair];
    }
}

__device__ char *address_on_gpu(const expert_memory &memory, int slot, int resident) {
    return slot < resident ? memory.resident + slot * memory.expert_bytes
                           : memory.streamed + (slot - resident) * memory.expert_bytes;
}

/* Thread e takes expert e. */
__global__ void __launch_bounds__(ROUTE_EXPERTS_MAX) ask_for_experts(const __grid_constant__ expert_link_job job) {
    __shared__ uint16_t chosen[CPU_PAIRS_MAX];
    __shared__ bool on_cpu[ROUTE_EXPERTS_MAX];
    __shared__ int moves, cpu_pairs;
    expert_mailbox &mailbox = *job.mailbox;
    expert_schedule &schedule = *job.schedule;
    const int e = threadIdx.x;
    await_inputs();
    const uint32_t turn = schedule.turn + 1;
    if (e < job.route.experts) mailbox.rows[e] = job.route.counts[e];
    if (e == 0) {
        moves = cpu_pairs = 0;
        mailbox.gate_up = job.gate_up, mailbox.down = job.down;
        mailbox.cpu_rows = job.cpu_may_help ? job.rows : 0, mailbox.per_row = job.route.per_row;
    }
    if (job.cpu_may_help) send_rows(job, chosen);
    __syncthreads();
    if (e == 0) asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(&mailbox.turn), "r"(turn) : "memory");

    if (e < job.route.experts) {
        order_word order;
        do order.word = read_afresh(&mailbox.orders[e].word);
        while (order.turn != turn % 256);
        for (int i = 0; i < 2; i++) schedule.addresses[i][e] = address_on_gpu(job.memory[i], order.to, job.resident);
        if (order.path == EXPERT_STREAMED) schedule.moves[atomicAdd(&moves, 1)] = order;
        if ((on_cpu[e] = order.path == EXPERT_ON_CPU)) job.route.counts[e] = 0;
    }
    __syncthreads();
    for (int pair = e; job.cpu_may_help && pair < job.rows * job.route.per_row; pair += blockDim.x)
        if (on_cpu[chosen[pair]]) schedule.cpu_pairs[atomicAdd(&cpu_pairs, 1)] = pair;
    __syncthreads();
    if (e == 0) schedule.turn = turn, schedule.move_count = moves, schedule.cpu_pair_count = cpu_pairs;
}

/* With SWAP, what was on the GPU takes the place of what it reads. The link carries both directions at once. */
template <bool SWAP>
__device__ void stream(char *gpu_bytes, char *host_bytes, size_t bytes) {
    uint4 *gpu = reinterpret_cast<uint4 *>(gpu_bytes), *host = reinterpret_cast<uint4 *>(host_bytes);
    const size_t count = bytes / sizeof(uint4);
    for (size_t first = blockIdx.x * THREADS * LOADS_AHEAD + threadIdx.x; first < count;
         first += STREAM_BLOCKS * THREADS * LOADS_AHEAD) {
        uint4 incoming[LOADS_AHEAD];
#pragma unroll
        for (int i = 0; i < LOADS_AHEAD; i++)
            if (first + i * THREADS < count) incoming[i] = __ldcv(host + first + i * THREADS);
#pragma unroll
        for (int i = 0; i < LOADS_AHEAD; i++) {
            const size_t at = first + i * THREADS;
            if (at >= count) break;
            const uint4 outgoing = SWAP ? gpu[at] : uint4{};
            gpu[at] = incoming[i];
            if (SWAP) host[at] = outgoing;
        }
    }
    if (SWAP) __threadfence_system(); /* the CPU may read the evicted expert in the next pass */
}

__global__ void __launch_bounds__(THREADS) stream_experts(const __grid_constant__ expert_link_job job) {
    await_inputs();
    for (int i = 0, count = job.schedule->move_count; i < count; i++) {
        const order_word order = job.schedule->moves[i];
        for (const expert_memory &memory : job.memory) {
            char *gpu = address_on_gpu(memory, order.to, job.resident);
            char *host = memory.host + (order.from - job.resident) * memory.expert_bytes;
            order.to == order.from ? stream<false>(gpu, host, memory.expert_bytes)
                                   : stream<true>(gpu, host, memory.expert_bytes);
        }
    }
}

__global__ void __launch_bounds__(THREADS) stream_bytes(char *to, char *host, size_t bytes) {
    await_inputs();
    stream<false>(to, host, bytes);
}

__global__ void __launch_bounds__(THREADS) collect_experts(const __grid_constant__ expert_link_job job) {
    await_inputs();
    const expert_schedule &schedule = *job.schedule;
    if (blockIdx.x >= schedule.cpu_pair_count) return;
    for (uint32_t seen = ~schedule.turn; threadIdx.x == 0 && seen != schedule.turn;)
        asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(seen) : "l"(&job.mailbox->computed_turn) : "memory");
    __syncthreads();
    for (int i = blockIdx.x; i < schedule.cpu_pair_count; i += gridDim.x) {
        const int first = schedule.cpu_pairs[i] * job.hidden / 8;
        for (int at = first + threadIdx.x; at < first + job.hidden / 8; at += THREADS)
            reinterpret_cast<uint4 *>(job.y)[at] = __ldcv(reinterpret_cast<const uint4 *>(job.host_y) + at);
    }
}

} // namespace

void launch_ask_for_experts(cuda_queue *q, const expert_link_job *job) {
    const int threads = job->rows > 4 ? ROUTE_EXPERTS_MAX : max(THREADS, ceil_div(job->route.experts, WARP) * WARP);
    launch(q, ask_for_experts, 1, threads, 0, *job);
}

void launch_stream_experts(cuda_queue *q, const expert_link_job *job) {
    launch(q, stream_experts, STREAM_BLOCKS, THREADS, 0, *job);
}

void launch_collect_experts(cuda_queue *q, const expert_link_job *job) {
    launch(q, collect_experts, min(job->rows * job->route.per_row, WARP), THREADS, 0, *job);
}

void launch_stream_bytes(cuda_queue *q, char *to, char *host, size_t bytes) {
    launch(q, stream_bytes, STREAM_BLOCKS, THREADS, 0, to, host, bytes);
}
