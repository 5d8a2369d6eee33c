import pytest
import torch

from fastrobust.objectives import base
from tests.helpers import saturated


@pytest.fixture
def batch(device):
    return saturated(8, 3, 8, 8).to(device), torch.arange(8).to(device)


@pytest.fixture
def searches(monkeypatch):
    """The jobs and results of each search that an objective makes."""
    seen, search = [], base.search

    def spy(classifier, x, jobs, *args, **kwargs):
        seen.append((jobs, search(classifier, x, jobs, *args, **kwargs)))
        return seen[-1][1]

    monkeypatch.setattr(base, "search", spy)
    return seen
