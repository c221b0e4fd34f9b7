"""The implementations that an operator can run on."""

from typing import Literal

Backend = Literal["torch", "triton", "cuda"]
