import contextlib
import os
import pickle
import random
import resource
import weakref
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rwkv_peft.checkpoints.atomic import atomic_path
from rwkv_peft.checkpoints.read import open_model, read_tensors
from rwkv_peft.checkpoints.write import write_tensors
from rwkv_peft.errors import UserError
from tests.tiny import random_tensors, save_tiny, tiny_shape


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype
        assert torch.equal(actual[name], tensor)


def assorted_tensors(seed):
    chance = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for index in range(chance.randint(1, 12)):
        shape = [chance.randint(1, 9) for _ in range(chance.randint(1, 3))]
        dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32, torch.uint8])
        tensor = (torch.rand(shape, generator=generator) * 99).to(dtype).transpose(0, -1)
        tensors[f"层{chance.random()}.{index}"] = tensor
    return tensors | {"large": torch.rand(300_000, generator=generator)[1:]}


@pytest.mark.parametrize("seed", range(10))
def test_streamed_file_is_what_torch_and_zip_readers_expect(tmp_path, seed):
    tensors, path = assorted_tensors(seed), tmp_path / "模型 1.pth"
    write_tensors(path, iter(tensors.items()))
    for mmap in (False, True):
        loaded = torch.load(path, weights_only=True, mmap=mmap)
        assert list(loaded) == list(tensors)
        assert_same(loaded, tensors)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert zipfile.ZipFile(path).testzip() is None
    assert list(tmp_path.iterdir()) == [path]


def test_streamed_safetensors(tmp_path):
    tensors, path = assorted_tensors(0), tmp_path / "model.safetensors"
    write_tensors(path, tensors.items())
    assert_same(load_file(path), tensors)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_a_name_that_is_not_in_the_locales_encoding(tmp_path, suffix):
    path, tensors = tmp_path / os.fsdecode(f"模型{suffix}".encode("gbk")), {"x": torch.ones(3)}
    write_tensors(path, tensors.items())
    assert_same(read_tensors(path), tensors)


def test_tensors_are_let_go_once_written(tmp_path):
    storages, most_alive = [], []

    def tensors():
        for index in range(20):
            tensor = torch.ones(1000)
            storages.append(weakref.ref(tensor.untyped_storage()))
            most_alive.append(sum(storage() is not None for storage in storages))
            yield str(index), tensor

    write_tensors(tmp_path / "model.pth", tensors())
    assert max(most_alive) <= 3


def test_a_view_is_written_without_the_rest_of_its_buffer(tmp_path):
    write_tensors(tmp_path / "view.pth", [("view", torch.zeros(10**6)[:4])])
    assert (tmp_path / "view.pth").stat().st_size < 2000


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(tmp_path, name):
    path, old = tmp_path / name, {"old": torch.ones(3)}
    write_tensors(path, old.items())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(UserError, match=f"Cannot write .*{name}"):
            write_tensors(path, ((str(i), torch.ones(2**20)) for i in range(4)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(read_tensors(path), old)
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupted_write_leaves_nothing(tmp_path):
    def tensors():
        yield "first", torch.ones(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_tensors(tmp_path / "model.pth", tensors())
    assert not list(tmp_path.iterdir())


def test_only_ordinary_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="not an ordinary file"), atomic_path(tmp_path / "pipe"):
        pass


def save_compressed(tensors, path):
    torch.save(tensors, path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def with_prefix(prefix):
    return lambda tensors, path: torch.save({prefix + k: v for k, v in tensors.items()}, path)


WAYS_TO_SAVE = {
    "plain.pth": torch.save,
    "plain.safetensors": save_file,
    "old.pth": lambda t, path: torch.save(t, path, _use_new_zipfile_serialization=False),
    "compressed.pth": save_compressed,
    "deepspeed.pth": with_prefix("_forward_module."),
    "wrapped.pth": with_prefix("model."),
    "both.pth": with_prefix("_forward_module.model."),
    "parameters.pth": lambda t, path: torch.save({k: torch.nn.Parameter(t[k]) for k in t}, path),
}


def torch_reads_safely(path):
    with contextlib.suppress(pickle.UnpicklingError):
        return bool(torch.load(path, weights_only=True))
    return False


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_a_model_reads_the_same_however_it_was_saved(tmp_path, name):
    tensors = random_tensors(tiny_shape("6"))
    WAYS_TO_SAVE[name](tensors, tmp_path / name)
    if name == "old.pth" and not torch_reads_safely(tmp_path / name):
        with pytest.raises(UserError, match=r"format of torch before 1\.6"):
            open_model(tmp_path / name)
        return
    model = open_model(tmp_path / name)
    assert model.shape == tiny_shape("6")
    assert_same(model.tensors, tensors)
    assert not any(tensor.requires_grad for tensor in model.tensors.values())


@pytest.mark.parametrize("name", ["plain.pth", "plain.safetensors"])
def test_tensors_are_mapped(tmp_path, name):
    WAYS_TO_SAVE[name]({"weight": torch.ones(2**18)}, tmp_path / name)
    tensor = read_tensors(tmp_path / name)["weight"]
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if name in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    assert any(start <= tensor.data_ptr() < end for start, end in spans)


@pytest.mark.parametrize("name", ["plain.pth", "plain.safetensors", "old.pth"])
def test_every_truncation_is_one_message(tmp_path, name):
    path = tmp_path / name
    WAYS_TO_SAVE[name](random_tensors(tiny_shape("7", n_layer=1)), path)
    whole = path.read_bytes()
    for length in [0, 1, 4, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 20)]:
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="damaged"):
            open_model(path)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("save", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_checkpoint_cannot_run_code(tmp_path, save):
    save({"emb.weight": Toucher(tmp_path / "touched")}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="could run code"):
        open_model(tmp_path / "model.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([torch.ones(1)], "no named tensors"),
        ({"state_dict": {"emb.weight": torch.ones(1)}}, "'state_dict'"),
        ({"emb.weight": torch.ones(1, dtype=torch.int8)}, "floats"),
        ({"emb.weight": torch.ones(1), "model.emb.weight": torch.ones(1)}, "twice"),
        ({"embeddings.weight": torch.ones(1)}, "not an RWKV model"),
        ({"blocks.0.att.time_state": torch.ones(1)}, "--adapter"),
        ({"emb.weight": torch.ones(1), "blocks.0.att.key.lora_A": torch.ones(1)}, "--adapter"),
    ],
)
def test_other_contents_are_named(tmp_path, contents, message):
    torch.save(contents, tmp_path / "model.pth")
    with pytest.raises(UserError, match=message):
        open_model(tmp_path / "model.pth")


def test_a_missing_file_or_a_pointer_to_one(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        open_model(tmp_path / "model.pth")
    (tmp_path / "model.pth").write_text("version 1\noid sha256:0\nsize 3000000000\n")
    with pytest.raises(UserError, match="not a link or a page"):
        open_model(tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"Did you mean .*model\.pth"):
        open_model(tmp_path / "model")


def test_hub_files(tmp_path, monkeypatch):
    path = save_tiny(tmp_path / "cached.pth", "7")

    def download(repository, filename, revision):
        if (repository, filename, revision) != ("owner/repo", "folder/model.pth", "v1"):
            raise OSError("404 Not Found.\nMore detail")
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert open_model("hf://owner/repo@v1/folder/model.pth").path == path
    with pytest.raises(UserError, match=r"404 Not Found\. Check"):
        open_model("hf://owner/repo/other.pth")
    with pytest.raises(UserError, match="hf://OWNER/REPO/FILE"):
        open_model("hf://owner/repo")
