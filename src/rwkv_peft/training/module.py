"""The model as a LightningModule. Our loop calls `forward`; a stock Trainer can fit it as it is."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from rwkv_peft.config.optimizer import OptimizerSettings
from rwkv_peft.data.batch import Batch
from rwkv_peft.models.rwkv import RWKV, State
from rwkv_peft.training.groups import Grouping


class RWKVModule(LightningModule):
    """`grouping` and `lr` serve a Trainer only: the `Stepper` brings its own optimizer."""

    def __init__(self, model: RWKV, grouping: Grouping | None = None, lr: float = 1e-4) -> None:
        super().__init__()
        self.model = model
        self._grouping = grouping or Grouping(OptimizerSettings())
        self._lr = lr

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        weight: Tensor | float = 1.0,
        bounds: Tensor | None = None,
        state: State | None = None,
        carry: bool = False,
    ) -> tuple[Tensor, State]:
        """`weight` times the summed loss of the counted tokens, and with `carry` the next state.

        Without targets, the hidden states take the place of the loss.
        """
        hidden, after = self.model(tokens, state, bounds, carry=carry)
        return hidden if targets is None else self.model.loss(hidden, targets, weight).loss, after

    def training_step(self, batch: Batch) -> Tensor:
        weight = 1 / max(batch.counted, 1)
        loss, _ = self.forward(batch.tokens, batch.targets, weight, batch.bounds)
        self.log("loss", loss, prog_bar=True, batch_size=len(batch.tokens))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = self._grouping.parameter_groups(self.model)
        for group in groups:
            lr, decay, beta1, beta2, eps = self._grouping.rates(
                group.pop("group"), self._lr, self._grouping.settings.weight_decay
            )
            group.update(lr=lr, weight_decay=decay, betas=(beta1, beta2), eps=eps)
        return torch.optim.AdamW(groups)
