// As much of CUDA as cuda/ uses, on the CPU. A block's threads are fibers that take turns at each
// barrier or shuffle, which every thread of a block must therefore reach in the same order.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf

using std::min;
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
static dim3 threadIdx, blockIdx;

struct Fiber {
    static constexpr size_t STACK = 1 << 16;
    std::unique_ptr<char[]> stack{new char[STACK]};
    ucontext_t context;
    float offered[2];
    int shuffles;
};
static std::vector<Fiber> fibers;
static ucontext_t scheduler;
static bool waiting;

static void __syncthreads() {
    waiting = true;
    swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

static float __shfl_xor_sync(unsigned, float x, int lane_mask) {
    Fiber& fiber = fibers[threadIdx.x];
    const int side = fiber.shuffles++ % 2;
    fiber.offered[side] = x;
    __syncthreads();
    return fibers[threadIdx.x ^ lane_mask].offered[side];
}

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

static void (*thread_body)();

static void run_block() {
    for (Fiber& fiber : fibers) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack.get(), 0, Fiber::STACK};
        fiber.context.uc_link = &scheduler;
        fiber.shuffles = 0;
        makecontext(&fiber.context, thread_body, 0);
    }
    do {
        waiting = false;
        for (threadIdx.x = 0; threadIdx.x < fibers.size(); ++threadIdx.x) {
            swapcontext(&scheduler, &fibers[threadIdx.x].context);
        }
    } while (waiting);
}

template <class Argument>
static cudaError_t cudaLaunchKernel(
    void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
    static decltype(kernel) running;
    static Argument argument;
    running = kernel;
    argument = *static_cast<Argument*>(arguments[0]);
    thread_body = [] { running(argument); };
    fibers.resize(block.x);
    for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
        for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
            for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
        }
    }
    return cudaSuccess;
}
