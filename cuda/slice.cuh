// A slice is eight neighbouring channels of one token and head, held by one thread.
// A head is padded with zeros to PADDED_SIZE, which is 32, 64 or 128.
#pragma once

#include <string.h>

#include "job.cuh"

constexpr int WIDTH = 8;
constexpr int SLICES = PADDED_SIZE / WIDTH;
constexpr int WARP = 32;

struct alignas(16) Slice {
    float x[WIDTH];

    Slice() = default;
    DEVICE Slice(float value) { UNROLL for (int i = 0; i < WIDTH; ++i) x[i] = value; }
};

#define ELEMENTWISE(signature, expression)                               \
    DEVICE Slice signature {                                             \
        Slice result;                                                    \
        UNROLL for (int i = 0; i < WIDTH; ++i) result.x[i] = expression; \
        return result;                                                   \
    }
ELEMENTWISE(operator+(Slice a, Slice b), a.x[i] + b.x[i])
ELEMENTWISE(operator-(Slice a, Slice b), a.x[i] - b.x[i])
ELEMENTWISE(operator*(Slice a, Slice b), a.x[i] * b.x[i])
ELEMENTWISE(exponential(Slice a), __expf(a.x[i]))
ELEMENTWISE(sigmoid(Slice a), __fdividef(1.0f, 1.0f + __expf(-a.x[i])))
// Unlike fminf, this keeps a NaN.
ELEMENTWISE(at_most(Slice a, float limit), a.x[i] > limit ? limit : a.x[i])
#undef ELEMENTWISE

DEVICE float dot(Slice a, Slice b) {
    float sum = a.x[0] * b.x[0];
    UNROLL for (int i = 1; i < WIDTH; ++i) sum += a.x[i] * b.x[i];
    return sum;
}

DEVICE float exchange(float x, int lane_mask) { return __shfl_xor_sync(~0u, x, lane_mask); }

// The sum over the lanes whose numbers differ only in the bits from `low` up to below `high`.
DEVICE float lane_sum(float x, int low, int high) {
    UNROLL for (int bit = low; bit < high; bit *= 2) x += exchange(x, bit);
    return x;
}

// Over a whole head, whose slices lie in neighbouring lanes.
DEVICE float head_dot(Slice a, Slice b) { return lane_sum(dot(a, b), 1, SLICES); }

// A slice as it came from memory. The load is not waited for until the slice is widened.
template <class T>
struct Packed {
    uint4 words[WIDTH * sizeof(T) / sizeof(uint4)];
};

template <class T>
DEVICE Slice widen(const Packed<T>& packed) {
    T elements[WIDTH];
    memcpy(static_cast<void*>(elements), &packed, sizeof packed);
    Slice slice;
    UNROLL for (int i = 0; i < WIDTH; ++i) slice.x[i] = widen(elements[i]);
    return slice;
}

// Where one of the CHUNK * SLICES slices of a chunk lies. Padding loads as zero and is not stored.
struct Place {
    int token, slice;    // within the chunk and the head
    int64_t token_head;  // index into [tokens, H]
    int channel;         // index into [H, N]
    int count;           // how many of the channels exist

    DEVICE Place(const Job& job, Span chunk, int head, int index)
        : token(index / SLICES),
          slice(index % SLICES),
          token_head((chunk.start + token) * job.heads + head),
          channel(head * HEAD_SIZE + slice * WIDTH),
          count(token < chunk.length ? HEAD_SIZE - slice * WIDTH : 0) {}

    template <class T>
    DEVICE Packed<T> load(const T* activation) const {
        return load_at(activation + token_head * HEAD_SIZE + slice * WIDTH);
    }

    DEVICE Slice parameter(const Job& job, int index) const {
        return widen(load_at(job.parameters + index * job.heads * HEAD_SIZE + channel));
    }

    DEVICE void store(Real* activation, Slice value) const {
        Real* target = activation + token_head * HEAD_SIZE + slice * WIDTH;
        Real elements[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; ++i) elements[i] = narrow(value.x[i]);
        if constexpr (HEAD_SIZE % WIDTH == 0) {
            Packed<Real> packed;
            memcpy(&packed, elements, sizeof packed);
            if (count > 0) *reinterpret_cast<Packed<Real>*>(target) = packed;
        } else {
            UNROLL for (int i = 0; i < WIDTH; ++i) if (i < count) target[i] = elements[i];
        }
    }

  private:
    template <class T>
    DEVICE Packed<T> load_at(const T* source) const {
        Packed<T> packed = {};
        if constexpr (HEAD_SIZE % WIDTH == 0) {
            if (count > 0) packed = *reinterpret_cast<const Packed<T>*>(source);
        } else {
            T elements[WIDTH] = {};
            UNROLL for (int i = 0; i < WIDTH; ++i) if (i < count) elements[i] = source[i];
            memcpy(&packed, elements, sizeof packed);
        }
        return packed;
    }
};

// The inputs that lie along the keys.
struct Token {
    Packed<Real> r, w = {}, k, a = {};

    DEVICE Token(const Job& job, const Place& place) : r(place.load(job.r)), k(place.load(job.k)) {
        if constexpr (VERSION >= 6) w = place.load(job.w);
        if constexpr (VERSION == 7) a = place.load(job.a);
    }
};

// What a step applies along the keys. A and B belong to version 7: S += (S A) B^T.
enum Vector { R, K, DECAY, A, B };
constexpr bool READS_STATE = VERSION == 7;
constexpr int VECTORS = READS_STATE ? 5 : 3;

// One slice of each of those vectors, or of their gradients, and a scalar for the whole head.
struct Step {
    Slice along[VECTORS];
    float bonus;
};

// The steps of a chunk in shared memory.
struct SharedSteps {
    Slice along[VECTORS][CHUNK][SLICES];

    DEVICE void put(const Place& place, const Step& step) {
        UNROLL for (int i = 0; i < VECTORS; ++i) along[i][place.token][place.slice] = step.along[i];
    }

    DEVICE Step get(int token, int slice) const {
        Step step = {};
        UNROLL for (int i = 0; i < VECTORS; ++i) step.along[i] = along[i][token][slice];
        return step;
    }

    DEVICE float& at(int vector, int token, int key) {
        return along[vector][token][key / WIDTH].x[key % WIDTH];
    }
};

// Orders a head's channels so that the same element of neighbouring slices is adjacent.
DEVICE int interleaved(int channel) { return channel % WIDTH * SLICES + channel / WIDTH; }

// The state at a chunk's edge is kept as [quad of values][interleaved key][4].
constexpr int QUADS = (HEAD_SIZE + 3) / 4;

DEVICE float4* checkpoint(float* states, const Job& job, int64_t slot, int head) {
    return reinterpret_cast<float4*>(states) + (slot * job.heads + head) * QUADS * PADDED_SIZE;
}
