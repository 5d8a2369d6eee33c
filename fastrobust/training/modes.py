"""Which parts of a model train, for the length of a run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from fastrobust.checks import check_choice
from fastrobust.engine import state


@contextmanager
def training_mode(model: nn.Module, freeze: str | Sequence[str]) -> Iterator[None]:
    """Train mode, except for what is frozen.

    That is each submodule named in `freeze`, and any in eval mode inside a model in train mode. In
    a model that is in eval mode as a whole, it is each BatchNorm whose weights take no gradient.
    """
    named = dict(model.named_modules(remove_duplicate=False))
    with ExitStack() as stack:
        if not model.training:
            stack.enter_context(state.mode(model, training=True))
            for norm in model.modules():
                if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine:
                    norm.training &= norm.weight.requires_grad
        for name in [freeze] if isinstance(freeze, str) else freeze:
            if name not in named:
                listed = [name for name, _ in model.named_children()]
                check_choice("A name in freeze", name, listed)
            stack.enter_context(state.mode(named[name], training=False))
            stack.enter_context(state.constant(named[name]))
        yield
