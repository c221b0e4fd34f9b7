import json
import random

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from rwkv_peft.checkpoints.export.tokenizer_json import longest_match_json
from rwkv_peft.checkpoints.export.vocabulary import Vocabulary
from rwkv_peft.checkpoints.read import open_model
from rwkv_peft.cli.main import main
from rwkv_peft.data.chat import Turn, render_prompt
from rwkv_peft.data.tokenizers import load_tokenizer
from rwkv_peft.errors import UserError
from tests.checkpoints.export.fla_layout import fla_logits
from tests.exporting import TEXT, byte_level_bpe, export
from tests.methods.tuning import load, logits_of, read, saved_run
from tests.tiny import random_tokens, save_tiny

TOKENS = random_tokens(1, 24)[0]


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def tuned_folder(tmp_path, version, **sizes):
    base = save_tiny(tmp_path / "base.pth", version, dim_ffn=48, **sizes)
    adapter, tuned = saved_run(tmp_path / "run", base, peft="pissa")
    folder = export(base, tmp_path / "folder", "--format", "hf", "--adapter", adapter)
    return folder, logits_of(tuned.model, TOKENS)


def test_version_4_gives_our_logits_in_transformers(tmp_path):
    folder, expected = tuned_folder(tmp_path, "4", n_layer=7)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        assert_same_logits(model(TOKENS[None]).logits[0], expected)


def test_a_folder_that_transformers_wrote_in_shards_loads(tmp_path):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=256, hidden_size=32, num_hidden_layers=2)
    model = transformers.RwkvForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path, max_shard_size="50KB")
        expected = model.eval()(TOKENS[None]).logits[0]
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_logits(logits_of(load(tmp_path), TOKENS), expected)


@pytest.mark.parametrize(("version", "head_size"), [("6", 16), ("7", 8), ("7", 64)])
def test_versions_6_and_7_give_our_logits_in_flas_layout(tmp_path, version, head_size):
    folder, expected = tuned_folder(tmp_path, version, n_embd=128, head_size=head_size)
    assert_same_logits(fla_logits(folder, TOKENS), expected)
    assert_same_logits(logits_of(load(folder), TOKENS), expected)


@pytest.mark.parametrize("version", ["4", "6", "7"])
def test_a_round_trip_changes_no_bit(tmp_path, version):
    base = save_tiny(tmp_path / "base.pth", version, dtype=torch.bfloat16, n_embd=64, head_size=64)
    tensors = open_model(export(base, tmp_path / "folder", "--format", "hf")).tensors
    torch.testing.assert_close(tensors, read(base), atol=0, rtol=0)


def test_a_folder_trains_and_its_adapter_merges(tmp_path):
    folder = export(save_tiny(tmp_path / "base.pth", "6"), tmp_path / "folder", "--format", "hf")
    adapter, tuned = saved_run(tmp_path / "run", folder, peft="lora")
    merged = tmp_path / "merged.pth"
    words = ["merge", "--base_model", folder, "--adapter", adapter, "--output", merged]
    assert main(list(map(str, words))) == 0
    assert_same_logits(logits_of(load(merged), TOKENS), logits_of(tuned.model, TOKENS))


def test_an_early_version_7_folder_loads(tmp_path):
    folder, expected = tuned_folder(tmp_path, "7")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for attn in ("model.layers.0.attn", "model.layers.1.attn"):
        tensors[f"{attn}.x_x"] = torch.cat([tensors.pop(f"{attn}.x_{n}")[0] for n in "rwkvag"])
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_same_logits(logits_of(load(folder), TOKENS), expected)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "llama"}, {}, "type 'llama'"),
        ({"norm_eps": 1e-6}, {}, "sets norm_eps"),
        ({"hidden_act": "gelu"}, {}, "sets hidden_act"),
        ({"num_hidden_layers": "2"}, {}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, {}, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 1}, {}, "such as layers.1"),
        ({}, {"model.layers.0.attn.x_bias": torch.zeros(4, 32)}, "unexpected shape"),
        ({}, {"model.layers.1.attn.bonus": torch.zeros(3)}, "other shapes"),
    ],
)
def test_another_kind_of_folder_is_refused(tmp_path, config, tensors, message):
    folder = export(save_tiny(tmp_path / "base.pth", "6"), tmp_path / "folder", "--format", "hf")
    weights, settings = folder / "model.safetensors", folder / "config.json"
    save_file({name: t.clone() for name, t in load_file(weights).items()} | tensors, weights)
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    with pytest.raises(UserError, match=message):
        open_model(folder)


def test_the_world_tokenizer_and_chat_format_need_no_code(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "4", n_layer=1, n_embd=8, vocab_size=65536)
    folder = export(base, tmp_path / "folder", "--format", "hf")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer("world", None)
    text = TEXT + ours.decode(random.Random(0).choices(range(1, 65530), k=3000))
    assert theirs(text).input_ids == ours.encode(text)
    assert theirs.decode(ours.encode(text)) == text
    assert theirs.eos_token_id == 0
    turns = [Turn("System", "S"), Turn("User", " a\n"), Turn("Assistant", "b"), Turn("User", "c")]
    messages = [{"role": turn.role.lower(), "content": turn.content} for turn in turns]
    prompt = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompt == render_prompt(turns)
    assert load_tokenizer(None, 65536, folder).name == "world"


def test_the_longest_match_wins_in_any_vocabulary():
    draw = random.Random(0)
    for _ in range(50):
        letters = "a.\\(^ é"
        words = ["".join(draw.choices(letters, k=draw.randint(2, 5))) for _ in range(40)]
        words = ["", *dict.fromkeys([*letters, *words])]
        vocabulary = Vocabulary([word.encode() for word in words], 0)
        text = rest = "".join(draw.choices(words, k=30))
        expected = []
        while rest:
            word = max(filter(rest.startswith, words), key=len)
            expected.append(words.index(word))
            rest = rest[len(word) :]
        tokenizer = tokenizers.Tokenizer.from_str(longest_match_json(vocabulary))
        assert tokenizer.encode(text).ids == expected


def test_a_tokenizer_json_goes_with_the_model(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "4", vocab_size=320)
    tokenizer = byte_level_bpe(tmp_path / "bpe.json")
    folder = export(base, tmp_path / "hf", "--format", "hf", "--tokenizer", tmp_path / "bpe.json")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert (theirs(TEXT).input_ids, theirs.eos_token_id) == (tokenizer.encode(TEXT).ids, 0)


def test_a_vocabulary_of_characters_goes_with_the_model(tmp_path):
    base = save_tiny(tmp_path / "base.pth", "4", vocab_size=4)
    (tmp_path / "vocab.json").write_text(json.dumps(dict(enumerate("\n a好"))))
    folder = export(base, tmp_path / "hf", "--format", "hf")
    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_tokenizer(None, 4, folder),
    )
    assert theirs("a 好\n").input_ids == ours.encode("a 好\n") == [2, 1, 3, 0]
    assert (ours.end_token, ours.decode([0, 3])) == (None, "\n好")
