"""Short ways to build, nudge and run a tuned model."""

import torch

from rwkv_peft.config.method import AdapterSettings, MethodSettings
from rwkv_peft.config.model import ModelSettings
from rwkv_peft.methods.build import build_model
from rwkv_peft.methods.load import load_for_inference
from rwkv_peft.methods.plan import plan_model

CPU = torch.device("cpu")


def plan(base, **method):
    return plan_model(ModelSettings(load_model=str(base)), MethodSettings(**method))


def tune(base, dtype=torch.float32, seed=0, **method):
    return build_model(plan(base, **method), CPU, dtype, "torch", seed)


def load(base, adapter="", dtype=torch.float32, **settings):
    settings = AdapterSettings(adapter=str(adapter), **settings)
    return load_for_inference(str(base), settings, CPU, dtype, "torch")


def nudge(tuned, size=0.05, seed=1):
    """Stands in for training: adds noise to all that trains now."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in tuned.model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return tuned


def saved_run(folder, base, size=0.05, **method):
    """A run's folder without the training. Returns the checkpoint's path and the model."""
    folder.mkdir(exist_ok=True)
    tuned = nudge(tune(base, **method), size)
    tuned.save_initial(folder)
    tuned.save(folder / "rwkv-0.pth")
    return folder / "rwkv-0.pth", tuned


@torch.no_grad()
def logits_of(model, tokens):
    hidden, _ = model.eval()(torch.as_tensor(tokens).long().view(1, -1).to(model.device))
    return model.logits(hidden)[0].float().cpu()


def read(path):
    return torch.load(path, weights_only=True)
