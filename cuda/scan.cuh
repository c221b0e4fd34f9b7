// Walks a document token by token, with the state in registers. It yields everything that sums
// over the keys: y going forward, and dv going back.
//
// The values evolve independently, so a block takes up to 64 of one head. A thread holds a tile of
// four values by one slice of keys.
#pragma once

#include "slice.cuh"

constexpr int SCAN_THREADS = CHUNK * SLICES;
constexpr int BLOCK_VALUES = PADDED_SIZE < 4 * CHUNK ? PADDED_SIZE : 4 * CHUNK;
constexpr int VALUE_BLOCKS = (HEAD_SIZE + BLOCK_VALUES - 1) / BLOCK_VALUES;
// Neighbouring lanes take the same keys, so that their loads from shared memory merge.
constexpr int WARP_QUADS = WARP / SLICES;

// REPLAY is FORWARD again during the backward pass, for the checkpoints alone.
enum class Pass { FORWARD, REPLAY, REVERSE };

// What one step gives for one value: this thread's share of y or dv, and the whole of S A.
struct Yield {
    float output, read;
};

// Over a whole row of the state.
DEVICE float row_dot(Slice row, Slice vector) {
    return lane_sum(dot(row, vector), WARP_QUADS, WARP);
}

struct Tile {
    Slice rows[4];
    int lane = threadIdx.x % WARP;
    int slice = lane / WARP_QUADS;
    int quad =
        blockIdx.y * (BLOCK_VALUES / 4) + threadIdx.x / WARP * WARP_QUADS + lane % WARP_QUADS;
    // Of the four values, the one whose results this lane writes.
    int value = 4 * quad + lane / 8;

    DEVICE bool writes() const { return lane % 8 < WARP_QUADS && value < HEAD_SIZE; }

    // Calls visit(element, its index in [value, key]) for all but the padding.
    template <class Visit>
    DEVICE void each_element(Visit visit) {
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int j = 0; j < WIDTH; ++j) {
                const int row = 4 * quad + i, key = slice * WIDTH + j;
                if (row < HEAD_SIZE && key < HEAD_SIZE) visit(rows[i].x[j], row * HEAD_SIZE + key);
            }
        }
    }

    DEVICE void save(float4* target) const {
        if (quad >= QUADS) return;
        UNROLL for (int j = 0; j < WIDTH; ++j) {
            target[quad * PADDED_SIZE + j * SLICES + slice] =
                make_float4(rows[0].x[j], rows[1].x[j], rows[2].x[j], rows[3].x[j]);
        }
    }

    // Halving the four sums as they travel takes a third of the shuffles of summing each.
    DEVICE float own_output(const Yield (&y)[4]) const {
        const float even = halve(y[0].output, y[2].output, 16);
        const float odd = halve(y[1].output, y[3].output, 16);
        return lane_sum(halve(even, odd, 8), WARP_QUADS, 8);
    }

    DEVICE float own_read(const Yield (&y)[4]) const {
        const float even = lane & 16 ? y[2].read : y[0].read;
        const float odd = lane & 16 ? y[3].read : y[1].read;
        return lane & 8 ? odd : even;
    }

  private:
    DEVICE float halve(float low, float high, int bit) const {
        return (lane & bit ? high : low) + exchange(lane & bit ? low : high, bit);
    }
};

struct SharedChunk {
    SharedSteps steps;
    Slice values[CHUNK][BLOCK_VALUES / WIDTH];  // v going forward, dy going back
    float bonus[CHUNK];
};

// One thread's share of a chunk's inputs, on its way from memory.
template <Pass PASS>
struct Arriving {
    Place place;
    Token token;
    Packed<Real> values;

    DEVICE Arriving(const Job& job, Span chunk, int head)
        : place(job, chunk, head, threadIdx.x),
          token(job, place),
          values(place.load(PASS == Pass::REVERSE ? job.dy : job.v)) {}
};

template <class Wkv, Pass PASS>
DEVICE void share(const Job& job, const Arriving<PASS>& arriving, SharedChunk& shared) {
    constexpr int BLOCK_SLICES = BLOCK_VALUES / WIDTH;
    const Place& place = arriving.place;
    const Step step = Wkv(job, place, arriving.token).step();
    shared.steps.put(place, step);
    if (place.slice / BLOCK_SLICES == blockIdx.y) {
        shared.values[place.token][place.slice % BLOCK_SLICES] = widen(arriving.values);
    }
    if (place.slice != 0) return;
    if constexpr (!READS_STATE) {
        shared.bonus[place.token] = step.bonus;
    } else if constexpr (PASS == Pass::FORWARD) {
        if (blockIdx.y == 0 && place.count > 0) job.bonus[place.token_head] = step.bonus;
    }
}

template <class Wkv, Pass PASS>
DEVICE void walk_chunk(
    const Job& job, Span chunk, int head, const SharedChunk& shared, Tile& tile) {
    constexpr bool REVERSE = PASS == Pass::REVERSE;
    const int64_t stride = job.heads * HEAD_SIZE;
    int t = REVERSE ? chunk.length - 1 : 0;
    int64_t at = (chunk.start + t) * stride + head * HEAD_SIZE + tile.value;
    _Pragma("unroll 2") for (int walked = 0; walked < chunk.length; ++walked) {
        const Step step = shared.steps.get(t, tile.slice);
        const float* values = reinterpret_cast<const float*>(shared.values[t]);
        const float4 own = reinterpret_cast<const float4*>(values)[tile.quad % (BLOCK_VALUES / 4)];
        const float inputs[4] = {own.x, own.y, own.z, own.w};
        Yield yields[4];
        UNROLL for (int i = 0; i < 4; ++i) {
            yields[i] = REVERSE ? Wkv::retreat(tile.rows[i], step, inputs[i])
                                : Wkv::advance(tile.rows[i], step, inputs[i]);
        }
        if constexpr (PASS != Pass::REPLAY) {
            float output = tile.own_output(yields);
            if constexpr (!READS_STATE) {
                output += shared.bonus[t] * values[tile.value % BLOCK_VALUES];
            }
            if (tile.writes()) (REVERSE ? job.dv : job.y)[at] = narrow(output);
        }
        if constexpr (READS_STATE && PASS != Pass::FORWARD) {
            if (tile.writes()) (REVERSE ? job.d_reads : job.reads)[at] = tile.own_read(yields);
        }
        t += REVERSE ? -1 : 1;
        at += REVERSE ? -stride : stride;
    }
}

template <class Wkv, Pass PASS>
DEVICE void scan(const Job& job, SharedChunk& shared) {
    constexpr bool REVERSE = PASS == Pass::REVERSE;
    const int head = blockIdx.x % unsigned(job.heads);
    const Span document = document_span(job, blockIdx.x / unsigned(job.heads));
    const int chunks = document.chunks();
    const auto nth_chunk = [&](int n) {
        return document.chunk(REVERSE && n < chunks ? chunks - 1 - n : n);
    };
    const int64_t state_offset = int64_t(blockIdx.x) * HEAD_SIZE * HEAD_SIZE;

    Arriving<PASS> arriving(job, nth_chunk(0), head);
    Tile tile = {};
    if (const float* first = REVERSE ? job.d_last : job.first) {
        tile.each_element([&](float& x, int index) { x = first[state_offset + index]; });
    }
    for (int n = 0; n < chunks; ++n) {
        const Span chunk = nth_chunk(n);
        share<Wkv>(job, arriving, shared);
        __syncthreads();
        arriving = Arriving<PASS>(job, nth_chunk(n + 1), head);
        if constexpr (PASS != Pass::FORWARD) {
            tile.save(checkpoint(REVERSE ? job.d_states : job.states, job, chunk.slot, head));
        }
        walk_chunk<Wkv, PASS>(job, chunk, head, shared, tile);
        __syncthreads();
    }
    if (float* last = REVERSE ? job.d_first : job.last) {
        tile.each_element([&](float x, int index) { last[state_offset + index] = x; });
    }
}

template <class Wkv>
static __global__ void __launch_bounds__(SCAN_THREADS) forward_kernel(Job job) {
    __shared__ SharedChunk shared;
    scan<Wkv, Pass::FORWARD>(job, shared);
}

// Neither direction needs the other, so they run side by side. The bound keeps 512 threads
// on a multiprocessor.
template <class Wkv>
static __global__ void __launch_bounds__(SCAN_THREADS, 512 / SCAN_THREADS)
checkpoint_kernel(Job job) {
    __shared__ SharedChunk shared;
    if (blockIdx.z == 0) {
        scan<Wkv, Pass::REVERSE>(job, shared);
    } else {
        scan<Wkv, Pass::REPLAY>(job, shared);
    }
}

template <class Wkv>
const char* launch_forward(const Job& job, void* stream) {
    const dim3 grid(job.documents * job.heads, VALUE_BLOCKS);
    return launch(forward_kernel<Wkv>, grid, SCAN_THREADS, job, stream);
}

template <class Wkv>
const char* launch_checkpoints(const Job& job, void* stream) {
    const dim3 grid(job.documents * job.heads, VALUE_BLOCKS, 2);
    return launch(checkpoint_kernel<Wkv>, grid, SCAN_THREADS, job, stream);
}
