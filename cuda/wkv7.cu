// RWKV-7. Per head, with the state S as [value, key], A = -kk and B = kk * alpha:
//
//     S = S diag(decay) + (S A) B^T + v k^T;    y = S r
//
// ops/wkv7.py says how the decay, alpha, kk and the scaled k follow from the raw inputs.
#include "keys.cuh"

// One slice of one token, and the recurrence itself.
struct Wkv7 {
    enum Parameter { W0, A0, K_K, K_A, R_K, PARAMETERS };
    static constexpr float MAX_LOG_DECAY = 0.60653066f;  // exp(-0.5)
    static constexpr float MIN_NORM = 1e-12f;            // as in torch's normalize

    const Job& job;
    const Place& place;
    Slice r, raw_k, forgetting, log_decay, alpha, k_scale, kk;
    float inverse_norm;

    DEVICE Wkv7(const Job& job, const Place& place, const Token& token)
        : job(job), place(place), r(widen(token.r)), raw_k(widen(token.k)) {
        forgetting = sigmoid(widen(token.w) + place.parameter(job, W0));
        // Padding must leave the state as it is.
        log_decay = (place.count > 0 ? -MAX_LOG_DECAY : 0.0f) * forgetting;
        alpha = sigmoid(widen(token.a) + place.parameter(job, A0));
        k_scale = 1.0f + (alpha - 1.0f) * place.parameter(job, K_A);
        kk = raw_k * place.parameter(job, K_K);
        inverse_norm = rsqrtf(fmaxf(head_dot(kk, kk), MIN_NORM * MIN_NORM));
        kk = kk * inverse_norm;
    }

    DEVICE Step step() const {
        const Slice k = raw_k * k_scale;
        const float bonus = head_dot(r * k, place.parameter(job, R_K));
        return {{r, k, exponential(log_decay), -1.0f * kk, kk * alpha}, bonus};
    }

    // From the gradients of the step, store those of the inputs and return those of the parameters.
    DEVICE Step backward(const Step& d) const {
        const float d_bonus = job.d_bonus && place.count > 0 ? job.d_bonus[place.token_head] : 0.0f;
        const Slice k = raw_k * k_scale, d_product = d_bonus * place.parameter(job, R_K);
        const Slice dk = d.along[K] + d_product * r, d_k_scale = dk * raw_k;
        const Slice d_kk = d.along[B] * alpha - d.along[A];
        const Slice d_unnormalised = (d_kk - kk * head_dot(kk, d_kk)) * inverse_norm;
        const Slice d_alpha = d.along[B] * kk + d_k_scale * place.parameter(job, K_A);
        const Slice da = d_alpha * alpha * (1.0f - alpha);
        const Slice dw = d.along[DECAY] * exponential(log_decay) * log_decay * (1.0f - forgetting);
        place.store(job.dr, d.along[R] + d_product * k);
        place.store(job.dw, dw);
        place.store(job.dk, dk * k_scale + d_unnormalised * place.parameter(job, K_K));
        place.store(job.da, da);
        return {{dw, da, d_unnormalised * raw_k, d_k_scale * (alpha - 1.0f), d_bonus * r * k}};
    }

    static DEVICE Yield advance(Slice& state, const Step& step, float v) {
        const float read = row_dot(state, step.along[A]);
        state = state * step.along[DECAY] + v * step.along[K] + read * step.along[B];
        return {dot(state, step.along[R]), read};
    }

    static DEVICE Yield retreat(Slice& d_state, const Step& step, float dy) {
        d_state = d_state + dy * step.along[R];
        const float dv = dot(d_state, step.along[K]), d_read = row_dot(d_state, step.along[B]);
        d_state = d_state * step.along[DECAY] + d_read * step.along[A];
        return {dv, d_read};
    }

    // For one element of the state, given before the chunk, and its gradient, given after it.
    static DEVICE void add_gradients(KeyHistory& d, const KeyHistory& key,
                                     const ValueHistory& value, float state, float d_state) {
        float states[CHUNK + 1] = {state};
        UNROLL for (int t = 0; t < CHUNK; ++t) {
            const float written = value.of[V][t] * key.of[K][t] + value.of[READ][t] * key.of[B][t];
            states[t + 1] = fmaf(states[t], key.of[DECAY][t], written);
        }
        UNROLL for (int t = CHUNK - 1; t >= 0; --t) {
            d_state += value.of[DY][t] * key.of[R][t];
            d.of[R][t] += value.of[DY][t] * states[t + 1];
            d.of[K][t] += d_state * value.of[V][t];
            d.of[DECAY][t] += d_state * states[t];
            d.of[A][t] += value.of[D_READ][t] * states[t];
            d.of[B][t] += d_state * value.of[READ][t];
            d_state = fmaf(d_state, key.of[DECAY][t], value.of[D_READ][t] * key.of[A][t]);
        }
    }
};

ENTRY wkv_forward(const Job* job, void* stream) { return launch_forward<Wkv7>(*job, stream); }
ENTRY wkv_backward(const Job* job, void* stream) { return launch_backward<Wkv7>(*job, stream); }
