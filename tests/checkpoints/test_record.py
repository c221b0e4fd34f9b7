import json

import pytest
import torch

from rwkv_peft.checkpoints.fingerprint import fingerprint
from rwkv_peft.checkpoints.record import AdapterRecord
from rwkv_peft.errors import UserError

RECORD = AdapterRecord("lora", "基础.pth", "abc", "nf4", lora_r=4, lora_alpha=8.0)


def test_round_trip_also_through_a_windows_editor(tmp_path):
    checkpoint, path = tmp_path / "rwkv-0.pth", tmp_path / "rwkv-0.json"
    assert AdapterRecord.read(checkpoint) is None
    RECORD.write(checkpoint)
    text = path.read_text()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding=encoding, newline="\r\n")
        assert AdapterRecord.read(checkpoint) == RECORD


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"method": "dora"}, "method"),
        ({"quant": "int3"}, "quant"),
        ({"lora_r": "4"}, "lora_r"),
        ({"base_fingerprint": None}, "base_fingerprint"),
        *(({"lora_alpha": alpha}, "lora_alpha") for alpha in (None, "8", 0, True, float("nan"))),
    ],
)
def test_a_wrong_field_is_named(tmp_path, change, message):
    RECORD.write(tmp_path / "rwkv-0.pth")
    path = tmp_path / "rwkv-0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        AdapterRecord.read(tmp_path / "rwkv-0.pth")


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": 1', "[" * 100_000])
def test_other_json_is_not_a_record(tmp_path, text):
    (tmp_path / "rwkv-0.json").write_text(text)
    with pytest.raises(UserError, match="not a usable adapter record"):
        AdapterRecord.read(tmp_path / "rwkv-0.pth")


def test_fingerprint_follows_values_and_not_their_storage():
    generator = torch.Generator().manual_seed(0)
    small, large = (torch.randn(size, 300, generator=generator).bfloat16() for size in (3, 999))
    base = fingerprint({"small": small, "large": large})
    assert fingerprint({"large": large.t().contiguous().t(), "small": small.float()}) == base
    assert fingerprint({"small": small, "large": large.float() + 1e-6}) != base
    assert fingerprint({"small": small.view(300, 3), "large": large}) != base
    small[1, 77] += 1
    assert fingerprint({"small": small, "large": large}) != base
