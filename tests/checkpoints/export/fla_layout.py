"""The mathematics of flash-linear-attention's RWKV-6 and 7, in its own tensor names and eps.

The library itself needs a GPU. This follows its layers in release 0.6.2, a token at a time.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional as F


class Tensors:
    """Hands out each tensor once, so that a test can see that none is left."""

    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def under(self, name):
        return Tensors(self.tensors, f"{self.prefix}{name}.")

    def __call__(self, name, *shape):
        tensor = self.tensors.pop(self.prefix + name).double()
        assert tensor.shape == shape, name
        return tensor

    def linear(self, name, x, outputs):
        return x @ self(f"{name}.weight", outputs, x.shape[-1]).t()

    def lora(self, name, x, rank, activation, bias=True):
        width = x.shape[-1]
        y = self.linear(f"{name}.lora.2", activation(self.linear(f"{name}.lora.0", x, rank)), width)
        return y + self(f"{name}.lora.2.bias", width) if bias else y

    def norm(self, name, x, groups=1, eps=1e-5):
        affine = (self(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias"))
        return F.group_norm(x, groups, *affine, eps)


def delta(x):
    return F.pad(x, (0, 0, 1, -1)) - x


def attention6(p, x, config):
    (length, width), heads, rank = x.shape, config["num_heads"], config["proj_low_rank_dim"]
    assert config["expand_k"] == 1
    low = p.linear("x_proj.0.linear", x + delta(x) * p("x_proj.0.mu", width), 5 * rank).tanh()
    up = p("x_proj.2.weight", width, 5 * rank).view(width, 5, rank)
    mu = (
        torch.einsum("tnr,hnr->nth", low.view(length, 5, rank), up) + p("x_bias", 5, width)[:, None]
    )
    mixed = dict(zip("rwkvg", x + delta(x) * mu, strict=True))
    r, k, v, g = (p.linear(f"{n}_proj.linear", mixed[n], width) for n in "rkvg")
    w = p.lora("w_proj.linear", mixed["w"], config["gate_low_rank_dim"], torch.tanh)
    bonus, state, outputs = p("bonus", heads, width // heads)[..., None], 0, []
    for r_t, k_t, v_t, w_t in zip(
        *(t.view(length, heads, -1, 1) for t in (r, k, v, w)), strict=True
    ):
        outer = k_t * v_t.mT
        outputs.append((r_t * (state + bonus * outer)).sum(1).flatten())
        state = state * (-w_t.exp()).exp() + outer
    return p.linear("o_proj", p.norm("g_norm", torch.stack(outputs), heads) * F.silu(g), width)


def attention7(p, x, config, first_values):
    (length, width), size = x.shape, config["head_dim"]
    mixed = {n: x + delta(x) * p(f"x_{n}", 1, 1, width)[0] for n in "rwkvag"}
    r, k, v = (p.linear(f"{n}_proj", mixed[n], width) for n in "rkv")
    w = p.lora("w_lora", mixed["w"], config["decay_low_rank_dim"], torch.tanh).sigmoid()
    a = p.lora("a_lora", mixed["a"], config["a_low_rank_dim"], torch.clone).sigmoid()
    g = p.lora("g_lora", mixed["g"], config["gate_low_rank_dim"], torch.sigmoid, bias=False)
    if first_values:
        gate = p.lora("v_lora", mixed["v"], config["v_low_rank_dim"], torch.clone).sigmoid()
        v = v.lerp(first_values[0], gate)
    first_values.append(v)
    kk, k = k * p("k_k", width), k + k * (a - 1) * p("k_a", width)
    r, k, v, w, a, kk = (t.view(length, -1, size, 1) for t in (r, k, v, w, a, kk))
    kk, state, outputs = F.normalize(kk, dim=2), x.new_zeros(width // size, size, size), []
    for t in range(length):
        decay = (-0.6065306597126334 * w[t]).exp()
        state = state * decay - (kk[t] * a[t]) @ (kk[t].mT @ state) + k[t] * v[t].mT
        outputs.append((r[t] * state).sum(1).flatten())
    y = p.norm("g_norm", torch.stack(outputs), width // size, size * 1e-5)
    y += ((r * k * p("r_k", width // size, size)[..., None]).sum(2, keepdim=True) * v).flatten(1)
    return p.linear("o_proj", y * g, width)


def feed_forward(p, x, config):
    width, inner = x.shape[-1], config["intermediate_size"]
    if config["model_type"] == "rwkv7":
        key = p.linear("key", x + delta(x) * p("x_k", width), inner)
        return p.linear("value", key.relu() ** 2, width)
    key = p.linear("key.linear", x + delta(x) * p("key.mu", width), inner)
    gate = p.linear("receptance.linear", x + delta(x) * p("receptance.mu", width), width)
    return gate.sigmoid() * p.linear("value", key.relu() ** 2, width)


def fla_logits(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    p = Tensors(load_file(folder / "model.safetensors"))
    x = p("model.embeddings.weight", config["vocab_size"], config["hidden_size"])[tokens]
    x, first_values = p.norm("model.layers.0.pre_norm", x), []
    for index in range(config["num_hidden_layers"]):
        layer = p.under(f"model.layers.{index}")
        inputs = layer.under("attn"), layer.norm("attn_norm", x), config
        is_7 = config["model_type"] == "rwkv7"
        x = x + (attention7(*inputs, first_values) if is_7 else attention6(*inputs))
        x = x + feed_forward(layer.under("ffn"), layer.norm("ffn_norm", x), config)
    logits = p.linear("lm_head", p.norm("model.norm", x), config["vocab_size"])
    assert not p.tensors
    return logits.float()
