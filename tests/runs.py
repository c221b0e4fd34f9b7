"""Whole training runs on tiny models, and reading what they leave behind."""

import json
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch

from rwkv_peft.cli.main import main
from tests.tiny import save_tiny

REAL_TEXT = "\n".join(topics.values()).encode("ascii", "ignore").decode()


@dataclass(frozen=True)
class Job:
    """A model and data to train on, and a folder to train in."""

    model: Path
    data: Path
    folder: Path

    @classmethod
    def make(cls, place, version="7", characters=4000):
        data = place / "text.txt"
        data.write_text(REAL_TEXT[:characters])
        return cls(save_tiny(place / "base.pth", version), data, place / "out")

    def at(self, name):
        return Job(self.model, self.data, self.folder.with_name(name))

    def words(self, flags=""):
        """Later flags win, so `flags` can change any of these."""
        paths = ["--load_model", self.model, "--data_file", self.data, "--proj_dir", self.folder]
        usual = "--accelerator cpu --ctx_len 16 --micro_bsz 2 --lr_init 1e-2 --random_seed 1"
        return ["train", *map(str, paths), *usual.split(), *flags.split()]

    def train(self, flags="", *more):
        return main([*self.words(flags), *map(str, more)])

    def rows(self, having="loss"):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [row for row in map(json.loads, lines) if having in row]

    def column(self, name):
        return [row[name] for row in self.rows(name)]

    def epoch_lines(self):
        return [line.split() for line in (self.folder / "train_log.txt").read_text().splitlines()]

    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob("*.pth"))

    def weights(self, name):
        return torch.load(self.folder / name, weights_only=True)

    def contents(self):
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files if path.name != ".lock"}


def assert_same_run(job, reference):
    """The same checkpoints bit for bit, and the same logs but for their times."""
    assert job.checkpoints() == reference.checkpoints()
    for name in reference.checkpoints():
        torch.testing.assert_close(job.weights(name), reference.weights(name), rtol=0, atol=0)
    for name in ("step", "epoch", "loss", "lr", "grad_norm", "tokens", "val_loss"):
        assert job.column(name) == reference.column(name)
    assert [line[:4] for line in job.epoch_lines()] == [
        line[:4] for line in reference.epoch_lines()
    ]
