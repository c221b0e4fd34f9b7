// What every recurrence shares: its arguments, its documents and chunks, and how it is launched.
// A build defines VERSION, HEAD_SIZE, PADDED_SIZE, CHUNK and one of BFLOAT16, FLOAT16 and FLOAT32.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// An entry point returns null, or the reason why a kernel did not start.
#ifdef _WIN32
#define ENTRY extern "C" __declspec(dllexport) const char*
#else
#define ENTRY extern "C" const char*
#endif

// Real is the type of the activations. All arithmetic is in float.
#if defined(BFLOAT16)
#include <cuda_bf16.h>
using Real = __nv_bfloat16;
DEVICE float widen(Real x) { return __bfloat162float(x); }
DEVICE Real narrow(float x) { return __float2bfloat16(x); }
#elif defined(FLOAT16)
#include <cuda_fp16.h>
using Real = __half;
DEVICE float widen(Real x) { return __half2float(x); }
DEVICE Real narrow(float x) { return __float2half(x); }
#else
using Real = float;
DEVICE Real narrow(float x) { return x; }
#endif
DEVICE float widen(float x) { return x; }

// ops/cuda_wkv.py lists the same fields in the same order. What a call does not use is null.
// Version 4 counts each channel as a head of size 1, and its states are [documents, 3, H].
struct Job {
    int64_t documents, length, heads, slots;
    const int32_t* bounds;              // [documents + 1]; null if each row is a document
    const float* parameters;            // [count, H, N]
    const Real *r, *w, *k, *v, *a, *dy; // [tokens, H, N]
    Real *y, *dr, *dw, *dk, *dv, *da;   // [tokens, H, N]
    const float *first, *d_last;        // [documents, H, value, key]; null for an empty state
    float *last, *d_first;              // the same
    float *bonus, *d_bonus;             // [tokens, H]
    float *states, *d_states;           // [slots, ...]: what enters each chunk, from either side
    float *reads, *d_reads;             // [tokens, H, N]: version 7's S kk
    float* d_parameters;                // [slots, count, H, N]: each chunk's share
};

// Tokens start:start + length. Their chunks are numbered from `slot`.
struct Span {
    int64_t start, slot;
    int length;

    DEVICE int chunks() const { return (length + CHUNK - 1) / CHUNK; }

    // Its length is not positive if the span ends before it.
    DEVICE Span chunk(int index) const {
        return {start + int64_t(index) * CHUNK, slot + index, min(length - index * CHUNK, CHUNK)};
    }
};

// One spare slot per document lets each find its slots without summing the others' lengths.
DEVICE Span document_span(const Job& job, int64_t document) {
    const int64_t start = job.bounds ? job.bounds[document] : document * job.length;
    const int64_t end = job.bounds ? job.bounds[document + 1] : start + job.length;
    return {start, start / CHUNK + document, int(end - start)};
}

DEVICE Span chunk_in_slot(const Job& job, int64_t slot) {
    int64_t low = 0, high = job.documents - 1;
    while (low < high) {
        const int64_t middle = (low + high + 1) / 2;
        if (document_span(job, middle).slot <= slot) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    const Span document = document_span(job, low);
    return document.chunk(int(slot - document.slot));
}

inline const char* launch(void (*kernel)(Job), dim3 grid, int threads, Job job, void* stream) {
    void* arguments[] = {&job};
    const cudaError_t status =
        cudaLaunchKernel(kernel, grid, dim3(threads), arguments, 0, (cudaStream_t)stream);
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
