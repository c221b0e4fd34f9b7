// RWKV-5 and RWKV-6. Per head, with the state S as [value, key] and decay = exp(-exp(w + w_bias)):
//
//     y = (S + v (u * k)^T) r;    S = S diag(decay) + v k^T
#include "keys.cuh"

// One slice of one token, and the recurrence itself.
struct Wkv6 {
    enum Parameter { W_BIAS, U, PARAMETERS };
    // From here on the decay and its gradient are zero. exp(w) must not reach infinity.
    static constexpr float SATURATED = 10.0f;

    const Job& job;
    const Place& place;
    Slice r, k, log_decay;

    DEVICE Wkv6(const Job& job, const Place& place, const Token& token)
        : job(job), place(place), r(widen(token.r)), k(widen(token.k)) {
        const Slice raw = widen(token.w) + place.parameter(job, W_BIAS);
        // Padding must leave the state as it is.
        log_decay = (place.count > 0 ? -1.0f : 0.0f) * exponential(at_most(raw, SATURATED));
    }

    DEVICE Step step() const {
        return {{r, k, exponential(log_decay)}, head_dot(r * k, place.parameter(job, U))};
    }

    // From the gradients of the step, store those of the inputs and return those of the parameters.
    DEVICE Step backward(const Step& d) const {
        const float d_bonus = head_dot(widen(place.load(job.dy)), widen(place.load(job.v)));
        const Slice d_product = d_bonus * place.parameter(job, U);
        const Slice dw = d.along[DECAY] * exponential(log_decay) * log_decay;
        place.store(job.dr, d.along[R] + d_product * k);
        place.store(job.dk, d.along[K] + d_product * r);
        if constexpr (VERSION == 6) place.store(job.dw, dw);
        return {{dw, d_bonus * r * k}};
    }

    static DEVICE Yield advance(Slice& state, const Step& step, float v) {
        const float y = dot(state, step.along[R]);
        state = state * step.along[DECAY] + v * step.along[K];
        return {y};
    }

    static DEVICE Yield retreat(Slice& d_state, const Step& step, float dy) {
        const float dv = dot(d_state, step.along[K]);
        d_state = d_state * step.along[DECAY] + dy * step.along[R];
        return {dv};
    }

    // For one element of the state, given before the chunk, and its gradient, given after it.
    static DEVICE void add_gradients(KeyHistory& d, const KeyHistory& key,
                                     const ValueHistory& value, float state, float d_state) {
        float before[CHUNK];
        UNROLL for (int t = 0; t < CHUNK; ++t) {
            before[t] = state;
            state = fmaf(state, key.of[DECAY][t], value.of[V][t] * key.of[K][t]);
        }
        UNROLL for (int t = CHUNK - 1; t >= 0; --t) {
            d.of[R][t] += value.of[DY][t] * before[t];
            d.of[K][t] += d_state * value.of[V][t];
            d.of[DECAY][t] += d_state * before[t];
            d_state = fmaf(d_state, key.of[DECAY][t], value.of[DY][t] * key.of[R][t]);
        }
    }
};

ENTRY wkv_forward(const Job* job, void* stream) { return launch_forward<Wkv6>(*job, stream); }
ENTRY wkv_backward(const Job* job, void* stream) { return launch_backward<Wkv6>(*job, stream); }
