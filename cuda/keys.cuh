// The gradients that sum over the values, for all chunks at once.
//
// A block takes one chunk of one head, and a thread one key. For each value in turn it recomputes
// that element of the state through the chunk, from the checkpoint before it, then walks back from
// the gradient's checkpoint after it. No decay is divided by, and no sums cross threads.
#pragma once

#include "scan.cuh"

// A block has a thread per key, so it takes this many turns over the slices of a chunk.
constexpr int TURNS = CHUNK / WIDTH;

// What a step applies along the values.
enum ValueVector { V, DY, READ, D_READ };
constexpr int VALUE_VECTORS = READS_STATE ? 4 : 2;

// One channel of several vectors, through a chunk.
template <int COUNT>
struct alignas(16) History {
    float of[COUNT][CHUNK];
};
using KeyHistory = History<VECTORS>;
using ValueHistory = History<VALUE_VECTORS>;

union SharedKeys {
    SharedSteps steps;
    struct {
        ValueHistory history;
        float bank_offset[4];
    } values[PADDED_SIZE];
};

DEVICE void share_values(SharedKeys& shared, const Place& place, ValueVector vector, Slice slice) {
    UNROLL for (int i = 0; i < WIDTH; ++i) {
        shared.values[i * SLICES + place.slice].history.of[vector][place.token] = slice.x[i];
    }
}

struct KeyBlock {
    const Job& job;
    SharedKeys& shared;
    int head = blockIdx.x % unsigned(job.heads), key = threadIdx.x;
    Span chunk = chunk_in_slot(job, blockIdx.x / unsigned(job.heads));

    DEVICE Place place_at(int turn) const { return {job, chunk, head, turn * PADDED_SIZE + key}; }

    template <class Wkv>
    DEVICE KeyHistory load_keys() {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const Place place = place_at(turn);
            shared.steps.put(place, Wkv(job, place, Token(job, place)).step());
        }
        __syncthreads();
        KeyHistory keys;
        UNROLL for (int i = 0; i < VECTORS; ++i) {
            UNROLL for (int t = 0; t < CHUNK; ++t) keys.of[i][t] = shared.steps.at(i, t, key);
        }
        __syncthreads();
        return keys;
    }

    DEVICE void load_values() {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const Place place = place_at(turn);
            share_values(shared, place, V, widen(place.load(job.v)));
            share_values(shared, place, DY, widen(place.load(job.dy)));
            if constexpr (READS_STATE) {
                share_values(shared, place, READ, widen(place.load(job.reads)));
                share_values(shared, place, D_READ, widen(place.load(job.d_reads)));
            }
        }
        __syncthreads();
    }

    template <class Wkv>
    DEVICE KeyHistory sum_over_values(const KeyHistory& keys) {
        const float4* states = checkpoint(job.states, job, chunk.slot, head) + interleaved(key);
        const float4* d_states = checkpoint(job.d_states, job, chunk.slot, head) + interleaved(key);
        float4 next = *states, d_next = *d_states;
        KeyHistory sums = {};
        _Pragma("unroll 1") for (int quad = 0; quad < QUADS; ++quad) {
            const float state[4] = {next.x, next.y, next.z, next.w};
            const float d_state[4] = {d_next.x, d_next.y, d_next.z, d_next.w};
            const int ahead = min(quad + 1, QUADS - 1) * PADDED_SIZE;
            next = states[ahead], d_next = d_states[ahead];
            UNROLL for (int i = 0; i < 4; ++i) {
                const int row = interleaved(4 * quad) + i * SLICES;
                Wkv::add_gradients(sums, keys, shared.values[row].history, state[i], d_state[i]);
            }
        }
        __syncthreads();
        return sums;
    }

    // Leaves each token's share of the parameters' gradients in shared memory.
    template <class Wkv>
    DEVICE void store_gradients(const KeyHistory& sums) {
        UNROLL for (int i = 0; i < VECTORS; ++i) {
            UNROLL for (int t = 0; t < CHUNK; ++t) shared.steps.at(i, t, key) = sums.of[i][t];
        }
        __syncthreads();
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            const Place place = place_at(turn);
            const Wkv wkv(job, place, Token(job, place));
            shared.steps.put(place, wkv.backward(shared.steps.get(place.token, place.slice)));
        }
        __syncthreads();
    }

    template <class Wkv>
    DEVICE void store_parameter_shares() {
        if (!job.d_parameters || key >= HEAD_SIZE) return;
        UNROLL for (int i = 0; i < Wkv::PARAMETERS; ++i) {
            float sum = 0.0f;
            for (int t = 0; t < chunk.length; ++t) sum += shared.steps.at(i, t, key);
            const int64_t row = (chunk.slot * Wkv::PARAMETERS + i) * job.heads + head;
            job.d_parameters[row * HEAD_SIZE + key] = sum;
        }
    }
};

template <class Wkv>
static __global__ void __launch_bounds__(PADDED_SIZE) keys_kernel(Job job) {
    __shared__ SharedKeys shared;
    KeyBlock block = {job, shared};
    if (block.chunk.length <= 0) return;
    const KeyHistory keys = block.load_keys<Wkv>();
    block.load_values();
    block.store_gradients<Wkv>(block.sum_over_values<Wkv>(keys));
    block.store_parameter_shares<Wkv>();
}

template <class Wkv>
const char* launch_backward(const Job& job, void* stream) {
    if (const char* error = launch_checkpoints<Wkv>(job, stream)) return error;
    return launch(keys_kernel<Wkv>, dim3(job.slots * job.heads), PADDED_SIZE, job, stream);
}
