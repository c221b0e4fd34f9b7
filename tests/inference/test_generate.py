import collections
import itertools
import random

import pytest
import torch

from rwkv_peft.config.inference import SamplingSettings, with_line_breaks
from rwkv_peft.data.tokenizers import Bytes
from rwkv_peft.inference import pieces
from rwkv_peft.inference.chat import Conversation
from rwkv_peft.inference.decoder import decoding
from rwkv_peft.inference.generate import continuation, generate, until_stop
from rwkv_peft.inference.loading import only_decoding
from rwkv_peft.inference.sampling import sample
from tests.oracle import oracle_logits
from tests.tiny import VERSIONS, model_from, random_tensors, random_tokens, tiny_model, tiny_shape

GREEDY = SamplingSettings(temperature=0)


def first(count, tokens):
    return list(itertools.islice(tokens, count))


class Scripted:
    """Stands in for a decoder, giving these answers in turn and then ending the document."""

    def __init__(self, *answers, **sampling):
        self.answers, self.prompts = list(answers), []
        self.sampling = SamplingSettings(**sampling)

    def tokens(self, prompt):
        self.prompts.append(bytes(prompt).decode())
        yield from self.answers.pop(0).encode() + b"\0never"


@pytest.mark.parametrize("version", VERSIONS)
def test_greedy_tokens_are_the_rwkv_packages(version, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_TOKENS", 7)
    tensors = random_tensors(tiny_shape(version))
    if version in ("6", "7"):
        generator = torch.Generator().manual_seed(0)
        for layer in range(2):
            tensors[f"blocks.{layer}.att.time_state"] = torch.randn(2, 16, 16, generator=generator)
    prompt = random_tokens(1, 22)[0].tolist()
    model = model_from(tensors)
    with decoding(model, GREEDY) as decoder:
        written = first(12, decoder.tokens(prompt))
    with only_decoding(model), decoding(model, GREEDY) as decoder:
        assert first(12, decoder.tokens(prompt)) == written
    assert written == oracle_logits(tensors, prompt + written)[21:-1].argmax(-1).tolist()


def test_a_prompt_that_extends_the_last_reads_only_what_is_new():
    model, read = tiny_model("7"), []
    start, more = random_tokens(2, 9).tolist()
    prompts = [start, start + more, start + more, more, start[:1]]
    expected = []
    for prompt in prompts:
        with decoding(model, GREEDY) as decoder:
            expected.append(first(6, decoder.tokens(prompt)))
    model.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    with decoding(model, GREEDY) as decoder:
        assert [first(6, decoder.tokens(prompt)) for prompt in prompts] == expected
    assert read[::6] == [9, 9, 18, 9, 1]


def test_a_seed_repeats_and_training_is_undisturbed():
    model = model_from(random_tensors(tiny_shape("6")), dropout=0.5).train()
    before = torch.get_rng_state(), random.getstate()

    def text(seed):
        sampling = SamplingSettings(max_tokens=20, top_p=1.0, seed=seed)
        return "".join(generate(model, Bytes(), "", sampling))

    assert text(1) == text(1) != text(2)
    assert text(None) != text(None)
    assert model.training
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [1, 4, 0, 3, 2]),
        (1, 0.65, [0, 4, 0, 3, 0]),
        (1, 0.75, [0, 4, 0, 3, 2]),
        (0.5, 1, [1, 16, 0, 9, 4]),
        (0.5, 0.8, [0, 16, 0, 9, 0]),
        (1, 0.01, [0, 1, 0, 0, 0]),
        (1, 0, [0, 1, 0, 0, 0]),
        (0, 1, [0, 1, 0, 0, 0]),
        (1e-60, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_even_draws_give_the_exact_distribution(temperature, top_p, weights):
    logits = torch.tensor([1.0, 4, 0, 3, 2]).log() + 50
    draws = (torch.arange(630.0)[:, None] + 0.5) / 630
    counts = collections.Counter(int(sample(logits, draw, temperature, top_p)) for draw in draws)
    expected = [630 * weight / sum(weights) for weight in weights]
    assert [counts[token] for token in range(5)] == pytest.approx(expected, abs=0.9)
    for extreme in torch.tensor([[0.0], [1.0]]):
        assert weights[sample(logits, extreme, temperature, top_p)] > 0


def test_stops_do_not_depend_on_how_the_text_is_cut():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices("abc", k=draw.randint(0, 16)))
        stops = ["".join(draw.choices("abc", k=3)) for _ in range(draw.randint(0, 2))]
        cuts = sorted(draw.choices(range(len(text) + 1), k=4))
        stream = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
        end = min([text.index(stop) for stop in stops if stop in text], default=len(text))
        assert "".join(until_stop(stream, stops)) == text[:end]


def test_text_streams_as_soon_as_it_cannot_be_a_stop():
    assert list(until_stop(["a", "b\n", "c", "\n", "\n", "d"], ["\n\n"])) == ["a", "b", "\nc"]


def test_text_ends_at_the_end_token_or_the_limit_with_whole_characters():
    assert [*filter(None, continuation(Scripted("你好"), Bytes(), "x"))] == ["你", "好"]
    assert "".join(continuation(Scripted("abcdef", max_tokens=4), Bytes(), "x")) == "abcd"


def test_typed_line_breaks():
    assert with_line_breaks(r"a\n\nb\\nc\t\\") == "a\n\nb" + r"\nc\t\\"


def test_a_conversation_keeps_the_training_format():
    decoder = Scripted(" One.\n\nTwo.\n\nUser: invented", " No \n", " Yes", " Half way", " Bye", "")
    chat = Conversation(decoder, Bytes(), "Be brief.")
    opening = "System: Be brief.\n\nUser: Count\n\nAssistant:"
    second = f"{opening} One.\n\nTwo.\n\nUser: More?\n\nAssistant:"
    assert chat.take_back() is None
    assert "".join(chat.reply("Count")) == "One.\n\nTwo."
    assert "".join(chat.reply("More?")) == "No"
    assert "".join(chat.reply(chat.take_back())) == "Yes"
    assert "".join(first(4, chat.reply("Go"))) == "Half"
    assert "".join(chat.reply("Stop")) == "Bye"
    chat.reset()
    assert list(chat.reply("Count")) == []
    third = f"{second} Yes\n\nUser: Go\n\nAssistant:"
    fourth = f"{third} Half\n\nUser: Stop\n\nAssistant:"
    assert decoder.prompts == [opening, second, second, third, fourth, opening]
