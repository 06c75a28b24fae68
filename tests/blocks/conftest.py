import pytest
import torch

from torch_tilegemm._blocks import products


@pytest.fixture(autouse=True)
def _unwritten_memory_is_nan():
    """In this mode `torch.empty` fills, and an op with atomics raises."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _our_products(monkeypatch):
    """In that mode any card but the fitted one would get the vendor's, which test_vendor.py has."""
    monkeypatch.setattr(products, "_is_fitted", lambda _: True)
