import os
from pathlib import Path

import pytest
import torch

# Without a card, Triton's interpreter runs the kernels. It is chosen when Triton is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def fixtures():
    """Models, adapters and token files made by other RWKV programs."""
    folder = os.environ.get("RWKV_PEFT_FIXTURES")
    if not folder:
        pytest.skip("set RWKV_PEFT_FIXTURES to the folder of reference fixtures")
    return Path(folder)


@pytest.fixture(scope="session")
def device():
    """Where kernels run: the card if there is one, else the CPU under the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RWKV_PEFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
