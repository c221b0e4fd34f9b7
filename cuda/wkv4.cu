// RWKV-4. A thread walks one channel of one document. With q = exp(-exp(time_decay)):
//
//     y = (a + exp(time_first + k) v) / (b + exp(time_first + k))
//     a = q a + exp(k) v;    b = q b + exp(k)
#include "job.cuh"

constexpr int THREADS = 32;
constexpr float EMPTY_EXPONENT = -1e30f;

// Stands for a exp(p) and b exp(p). The gradients of the true a and b are held the same way.
struct Sum {
    float a, b, p;
};

// exp(log_decay) * earlier + later.
DEVICE Sum merge(Sum earlier, float log_decay, Sum later) {
    const float top = fmaxf(earlier.p + log_decay, later.p);
    // Subtracting first keeps a slow decay that the sum above rounds away.
    const float kept = __expf(earlier.p - top + log_decay), added = __expf(later.p - top);
    return {kept * earlier.a + added * later.a, kept * earlier.b + added * later.b, top};
}

// One activation through a chunk. It is loaded a chunk ahead, so that no step waits for memory.
struct Run {
    Real at[CHUNK];

    DEVICE float operator[](int t) const { return widen(at[t]); }
};

// Calls body(t) for each token. Whole chunks, nearly all, run without branches.
template <bool REVERSE, class Body>
DEVICE void each_token(Span chunk, Body body) {
    if (chunk.length == CHUNK) {
        UNROLL for (int i = 0; i < CHUNK; ++i) body(REVERSE ? CHUNK - 1 - i : i);
    } else {
        UNROLL for (int i = 0; i < CHUNK; ++i) {
            const int t = REVERSE ? CHUNK - 1 - i : i;
            if (t < chunk.length) body(t);
        }
    }
}

struct Channel {
    const Job& job;
    int64_t document, channel;
    Span span = document_span(job, document);
    float log_decay = -expf(job.parameters[channel]);
    float time_first = job.parameters[job.heads + channel];

    DEVICE int64_t offset(int64_t row) const { return row * job.heads + channel; }

    DEVICE Run load(const Real* activation, Span chunk) const {
        Run run = {};
        each_token<false>(chunk, [&](int t) { run.at[t] = activation[offset(chunk.start + t)]; });
        return run;
    }

    DEVICE Sum load(const float* sums, int64_t index) const {
        if (!sums) return {0.0f, 0.0f, EMPTY_EXPONENT};
        return {sums[offset(3 * index)], sums[offset(3 * index + 1)], sums[offset(3 * index + 2)]};
    }

    DEVICE void store(float* sums, int64_t index, Sum sum) const {
        sums[offset(3 * index)] = sum.a;
        sums[offset(3 * index + 1)] = sum.b;
        sums[offset(3 * index + 2)] = sum.p;
    }

    // Returns the last state. A replay writes the state before each chunk instead of y.
    template <bool REPLAY>
    DEVICE Sum walk() const {
        Sum state = load(job.first, document);
        Run next_k = load(job.k, span.chunk(0)), next_v = load(job.v, span.chunk(0));
        for (int n = 0; n < span.chunks(); ++n) {
            const Span chunk = span.chunk(n);
            const Run k = next_k, v = next_v;
            next_k = load(job.k, span.chunk(n + 1)), next_v = load(job.v, span.chunk(n + 1));
            if constexpr (REPLAY) store(job.states, chunk.slot, state);
            each_token<false>(chunk, [&](int t) {
                const Sum token = {v[t], 1.0f, k[t]};
                if constexpr (!REPLAY) {
                    const Sum read = merge(state, -time_first, token);
                    job.y[offset(chunk.start + t)] = narrow(__fdividef(read.a, read.b));
                }
                state = merge(state, log_decay, token);
            });
        }
        return state;
    }

    struct Inputs {
        Run k, v, dy;
        Sum state;
    };

    DEVICE Inputs load_inputs(Span chunk) const {
        return {load(job.k, chunk), load(job.v, chunk), load(job.dy, chunk),
                load(job.states, chunk.slot)};
    }

    // From the gradient of the state after a chunk to that of the state before it.
    DEVICE Sum walk_back(Span chunk, const Inputs& inputs, Sum d) const {
        Sum before[CHUNK] = {inputs.state};
        UNROLL for (int t = 0; t + 1 < CHUNK; ++t) {
            before[t + 1] = merge(before[t], log_decay, {inputs.v[t], 1.0f, inputs.k[t]});
        }
        float d_log_decay = 0.0f, d_time_first = 0.0f;
        each_token<true>(chunk, [&](int t) {
            const float k = inputs.k[t], v = inputs.v[t];
            const Sum state = before[t], read = merge(state, -time_first, {v, 1.0f, k});
            const float y = __fdividef(read.a, read.b), da = __fdividef(inputs.dy[t], read.b);
            // k and v count twice: directly in this y, and through the state in later ones.
            const float dv = da * __expf(k - read.p), dk = dv * (v - y), weight = __expf(k + d.p);
            job.dk[offset(chunk.start + t)] = narrow(dk + weight * (d.a * v + d.b));
            job.dv[offset(chunk.start + t)] = narrow(dv + weight * d.a);
            d_time_first += dk;
            d_log_decay += __expf(state.p + d.p + log_decay) * (state.a * d.a + state.b * d.b);
            d = merge(d, log_decay, {da, -da * y, -read.p - time_first});
        });
        if (job.d_parameters) {
            job.d_parameters[offset(2 * chunk.slot)] = d_log_decay * log_decay;
            job.d_parameters[offset(2 * chunk.slot + 1)] = d_time_first;
        }
        return d;
    }

    DEVICE void backward() const {
        const Sum last = walk<true>();
        Sum d = load(job.d_last, document);
        if (job.d_last) d.p = -last.p;
        if (span.length > 0) {
            Inputs next = load_inputs(span.chunk(span.chunks() - 1));
            for (int n = span.chunks() - 1; n >= 0; --n) {
                const Inputs inputs = next;
                if (n > 0) next = load_inputs(span.chunk(n - 1));
                d = walk_back(span.chunk(n), inputs, d);
            }
        }
        if (job.d_first) {
            const Sum first = load(job.first, document);
            const float scale = __expf(d.p + first.p), da = d.a * scale, db = d.b * scale;
            store(job.d_first, document, {da, db, da * first.a + db * first.b});
        }
    }
};

template <bool BACKWARD>
static __global__ void __launch_bounds__(THREADS) wkv4_kernel(Job job) {
    const int64_t index = int64_t(blockIdx.x) * THREADS + threadIdx.x;
    if (index >= job.documents * job.heads) return;
    const Channel channel = {job, index / job.heads, index % job.heads};
    if constexpr (BACKWARD) {
        channel.backward();
    } else {
        channel.store(job.last, channel.document, channel.walk<false>());
    }
}

static dim3 grid(const Job& job) {
    return dim3((job.documents * job.heads + THREADS - 1) / THREADS);
}

ENTRY wkv_forward(const Job* job, void* stream) {
    return launch(wkv4_kernel<false>, grid(*job), THREADS, *job, stream);
}

ENTRY wkv_backward(const Job* job, void* stream) {
    return launch(wkv4_kernel<true>, grid(*job), THREADS, *job, stream);
}
