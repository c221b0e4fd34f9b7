"""From settings to a plan: everything about the model is checked here, and nothing is loaded."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from rwkv_peft.checkpoints.read import ModelFile, open_model
from rwkv_peft.config import method as defaults
from rwkv_peft.config.method import AdapterSettings, MethodSettings, canonical_quant
from rwkv_peft.config.model import ModelSettings
from rwkv_peft.errors import UserError
from rwkv_peft.methods.adapters import Adapter, Lora, Miss
from rwkv_peft.methods.layout import Layout
from rwkv_peft.methods.lisa import Lisa
from rwkv_peft.methods.meft import choose_meft, describe, table_shapes
from rwkv_peft.methods.parts import holds_states, layer_of, linear_of, part_of, state_names
from rwkv_peft.methods.pissa import START_FILE, Start, read_start
from rwkv_peft.methods.saved import NAMES, SavedAdapter, open_adapter, require_states
from rwkv_peft.methods.sizes import check_sizes, fresh_shape
from rwkv_peft.models.rwkv import RWKV
from rwkv_peft.models.shape import ModelShape
from rwkv_peft.paths import INIT_FILE, user_path

_log = logging.getLogger(__name__)

_PLACEHOLDER = "rwkv-0"
_BLOCK_OUTPUTS = (".att.output.weight", ".ffn.value.weight")


@dataclass(frozen=True)
class ModelPlan:
    """`layout.trained` is all that ever trains. `base` is None for a model still to be made."""

    method: str
    layout: Layout
    base: ModelFile | None
    loaded: SavedAdapter | None
    start: Start | None
    lisa: Lisa | None
    settings: MethodSettings
    untrained: bool

    @property
    def shape(self) -> ModelShape:
        return self.layout.shape

    @cached_property
    def switched(self) -> frozenset[str]:
        """The tensors that train only while LISA has drawn their layer."""
        return frozenset(filter(linear_of, self.layout.trained) if self.lisa else ())

    def layout_for(self, layers: Iterable[int]) -> Layout:
        """The layout while LISA trains these layers."""
        drawn = set(layers)
        resting = {name for name in self.switched if layer_of(name) not in drawn}
        return replace(self.layout, trained=self.layout.trained - resting)

    def skeleton(self, dtype: torch.dtype) -> RWKV:
        """The model on the meta device, as one step sees it."""
        return self.layout_for(range(self.lisa.layers if self.lisa else 0)).skeleton(dtype)

    @cached_property
    def model(self) -> RWKV:
        return self.skeleton(torch.float32)

    @property
    def saved_bytes(self) -> int:
        """The most that one rwkv-N.pth takes."""
        names = self.layout.trained.union(self.loaded.tensors if self.loaded else ())
        return 4 * sum(p.numel() for name, p in self.model.named_parameters() if name in names)

    @property
    def input_files(self) -> list[Path]:
        loaded = user_path(self.settings.lora_load) if self.loaded else None
        paths = (self.base and self.base.path, loaded, self.start and self.start.path)
        return [path for path in paths if path]

    def initial_files(self, folder: Path) -> list[Path]:
        """What `Tuned.save_initial` writes. A file that this run started from is left alone."""
        files = [] if self.base else [folder / INIT_FILE]
        if self.method == "pissa" and self.layout.adapted:
            target, source = folder / START_FILE, self.start and self.start.path
            if not (source and target.exists() and target.samefile(source)):
                files.append(target)
        return files

    @property
    def lora_alpha(self) -> float | None:
        """None for every other method: PiSSA's scale is not a setting."""
        adapter = self.layout.adapter
        return adapter.alpha if self.method == "lora" and isinstance(adapter, Lora) else None

    @property
    def trained_parts(self) -> list[str]:
        """However the flags spelt them."""
        adapters = (name for name in self.layout.trained if part_of(name) == "adapter")
        weights = (f"{name.rpartition('.')[0]}.weight" for name in adapters)
        return _parts([*self.layout.trained, *weights])

    @property
    def description(self) -> str:
        """The method in one line."""
        layout, words = self.layout, [NAMES[self.method]]
        if layout.adapter:
            words.append(f"rank {layout.adapter.rank}")
            if self.method == "lora" and isinstance(layout.adapter, Lora):
                words.append(f"alpha {layout.adapter.alpha:g}, dropout {layout.adapter.dropout:g}")
            words.append("on " + " and ".join(_parts(f"{name}.weight" for name in layout.adapted)))
        if self.lisa:
            words.append(f"{self.lisa.layers} layers at a time for {self.lisa.period} steps")
        if layout.meft:
            words.append(describe(layout.meft))
        beside = [part for part in _parts(layout.trained) if part != "adapter"]
        if (self.method in defaults.ADAPTER_METHODS or layout.meft) and beside:
            words.append("with " + " ".join(beside))
        if layout.quant != "none":
            words.append(f"{layout.quant} base")
        if self.loaded:
            words.append(f"continuing {self.settings.lora_load}")
        return ", ".join(words)


def plan_model(
    model: ModelSettings,
    method: MethodSettings,
    vocab_size: int | None = None,
    *,
    resume_folder: Path | None = None,
) -> ModelPlan:
    """`vocab_size` is for a new model. A resumed run starts from its folder's initial files."""
    if not model.from_scratch:
        base = open_model(model.load_model)
    elif resume_folder and (resume_folder / INIT_FILE).exists():
        base = open_model(resume_folder / INIT_FILE)
    else:
        return _plan(fresh_shape(model, vocab_size), None, method, model.dropout, untrained=True)
    if resume_folder and method.peft == "pissa" and (resume_folder / START_FILE).exists():
        method = replace(method, pissa_init=str(resume_folder / START_FILE))
    check_sizes(model, base)
    return _plan(base.shape, base, method, model.dropout, untrained=_is_untrained(base))


def _is_untrained(base: ModelFile) -> bool:
    """The blocks of a new model add nothing yet. Its name is no guide: users rename models."""
    outputs = (name for name in base.tensors if name.endswith(_BLOCK_OUTPUTS))
    return not any(base.tensors[name].any() for name in outputs)


def plan_weights(base: ModelFile, method: MethodSettings, dropout: float = 0.0) -> ModelPlan:
    """A plan for weights from anywhere, such as random ones that are made as they are read."""
    return _plan(base.shape, base, method, dropout, untrained=False)


def _plan(
    shape: ModelShape,
    base: ModelFile | None,
    settings: MethodSettings,
    dropout: float,
    *,
    untrained: bool,
) -> ModelPlan:
    _check_method(settings, shape, untrained)
    loaded = _continued(settings, base)
    start = _given_start(settings, base, loaded)
    layout = replace(_layout(shape, settings, loaded, start, untrained), dropout=dropout)
    if base and settings.peft != "pissa":
        layout = replace(layout, source_dtype=base.linear_dtype)
    if loaded and (resting := _parts(set(loaded.tensors) - layout.trained)):
        _log.info("Not trained now, but kept from --lora_load: %s tensors.", ", ".join(resting))
    if settings.peft in defaults.ADAPTER_METHODS and not layout.adapted:
        _log.warning("Rank, alpha and dropout have no effect: the parts hold neither att nor ffn.")
    lisa = None
    if settings.peft == "lisa":
        lisa = Lisa(shape.n_layer, settings.lisa_r, settings.lisa_k)
    return ModelPlan(settings.name, layout, base, loaded, start, lisa, settings, untrained)


def _layout(
    shape: ModelShape,
    settings: MethodSettings,
    loaded: SavedAdapter | None,
    start: Start | None,
    untrained: bool,
) -> Layout:
    """An adapter that is continued stays attached whole, whatever part of it trains now."""
    names = list(shape.tensor_shapes())
    trained = _chosen(settings, names, loaded, start, untrained)
    linears = set() if settings.trains_weights else set(filter(None, map(linear_of, trained)))
    adapted = linears.union(loaded.linears if loaded else ())
    if start and adapted != set(start.linears):
        raise UserError(
            f"{start.path} decomposes other layers than these parts adapt. "
            "Leave --lora_parts and --train_parts out, or give those of its run."
        )
    adapter = _adapter(settings, loaded, start) if adapted else None
    if adapter:
        trained -= {f"{linear}.weight" for linear in linears}
        trained |= {f"{linear}.{key}" for linear in linears for key in adapter.shapes(0, 0)}
    if settings.state_tune:
        trained |= set(state_names(shape.n_layer))
    meft = None
    if settings.peft == "meft":
        meft = choose_meft(settings, shape, loaded.meft if loaded else None)
        trained |= set(table_shapes(meft, shape.n_embd))
    return Layout(
        shape,
        adapter,
        adapted=tuple(linear for linear in map(linear_of, names) if linear and linear in adapted),
        states=holds_states([*names, *trained, *(loaded.tensors if loaded else ())]),
        quant=loaded.quant if loaded else canonical_quant(settings.quant) or "none",
        trained=frozenset(trained),
        meft=meft,
    )


def _check_method(settings: MethodSettings, shape: ModelShape, untrained: bool) -> None:
    if settings.state_tune:
        require_states(shape)
    if settings.name == "state" and untrained:
        raise UserError(
            "State tuning needs a trained model: in a new one the state does not reach the output. "
            "Give one with --load_model."
        )
    if settings.peft == "meft" and untrained:
        raise UserError(
            "MEFT adds to a trained model, and trains nothing else. Give one with --load_model."
        )
    if settings.peft == "lisa" and settings.lisa_r > shape.n_layer:
        raise UserError(
            f"--lisa_r is {settings.lisa_r}, but the model has {shape.n_layer} layers. Lower it."
        )
    if unread := settings.unread():
        flags = ", ".join(f"--{name}" for name in unread)
        why = ": its scale is 1, with no dropout" if settings.peft in ("pissa", "miss") else ""
        _log.warning("%s: no effect on %s%s.", flags, NAMES[settings.name], why)
    elif settings.peft == "pissa":
        _log.info("PiSSA's scale is 1, with no dropout.")


def _continued(settings: MethodSettings, base: ModelFile | None) -> SavedAdapter | None:
    """The adapter that `--lora_load` names."""
    path = settings.lora_load
    if not path:
        return None
    if path == _PLACEHOLDER and not Path(path).is_file():
        _log.info("--lora_load %s is the examples' placeholder, so nothing is continued.", path)
        return None
    if settings.trains_weights:
        raise UserError(
            f"--lora_load continues an adapter, and {NAMES[settings.name]} has none. Add the "
            "adapter's method, such as --lora, or merge it and train the merged model."
        )
    if base is None:
        raise UserError(
            f"--lora_load needs the model that {path} was trained on. Give it with --load_model; "
            f"after a run from scratch, it is that run's {INIT_FILE}."
        )
    pissa = settings.peft == "pissa"
    given = AdapterSettings(
        adapter=path,
        lora_alpha=settings.lora_alpha if settings.peft == "lora" else None,
        lora_init=settings.pissa_init if pissa else "",
        quant=settings.quant,
    )
    loaded = open_adapter(given, base, expected=settings.name)
    if loaded.method not in (settings.name, "state"):
        raise UserError(
            f"{path} is from {NAMES[loaded.method]}, so {NAMES[settings.name]} cannot continue it. "
            f"Use --peft {loaded.method}, or merge it and train the merged model."
        )
    return loaded


def _given_start(
    settings: MethodSettings, base: ModelFile | None, loaded: SavedAdapter | None
) -> Start | None:
    if loaded and loaded.start:
        return loaded.start
    if settings.peft != "pissa" or not settings.pissa_init:
        return None
    if base is None:
        raise UserError("--pissa_init needs the model that it decomposes. Give --load_model.")
    return read_start(user_path(settings.pissa_init), base.tensors)


def _chosen(
    settings: MethodSettings,
    names: list[str],
    loaded: SavedAdapter | None,
    start: Start | None,
    untrained: bool,
) -> set[str]:
    """The base's tensors that train: directly or, a linear layer's weight, through an adapter."""
    usable = {name for name in names if part_of(name) not in ("unused", "state")}
    if settings.trains_weights:
        return usable
    if settings.name in ("state", "meft"):
        return set()
    parts, inherited = set(), set()
    if settings.lora_parts is not None or settings.train_parts is not None:
        parts = {*(settings.lora_parts or defaults.ADAPTED_PARTS), *(settings.train_parts or ())}
        if "ln" in (settings.train_parts or ()):
            parts.add("ln_out")
    elif loaded and loaded.method != "state":
        inherited = {*loaded.tensors, *(f"{linear}.weight" for linear in loaded.linears)}
    elif start:
        parts = set(defaults.DEFAULT_PARTS) - set(defaults.ADAPTED_PARTS)
        inherited = {f"{linear}.weight" for linear in start.linears}
    else:
        parts = set(defaults.DEFAULT_PARTS)
    if settings.emb or untrained:
        parts |= {"emb", "head"}
    if untrained:
        parts |= {"ln", "ln_out"}
    return {name for name in usable if part_of(name) in parts or name in inherited}


def _adapter(settings: MethodSettings, loaded: SavedAdapter | None, start: Start | None) -> Adapter:
    earlier = loaded.adapter if loaded else None
    known = earlier.rank if earlier else start.rank if start else None
    if known and settings.lora_r not in (None, known):
        source = settings.lora_load if earlier else settings.pissa_init
        raise UserError(f"--lora_r is {settings.lora_r}, but {source} has rank {known}. Drop it.")
    rank = known or settings.lora_r or defaults.DEFAULT_RANK
    if settings.peft != "lora":
        return Miss(rank) if settings.peft == "miss" else Lora(rank, rank)
    alpha = earlier.alpha if isinstance(earlier, Lora) else settings.lora_alpha
    return Lora(rank, alpha or defaults.DEFAULT_ALPHA, settings.lora_dropout)


def _parts(names: Iterable[str]) -> list[str]:
    return sorted(set(map(part_of, names)))
