"""The processes that share one training run or evaluation, as started by ``torchrun``."""

import atexit
import os
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

PATIENCE = 20.0  # Seconds for the other processes to make the same call.
_calls: Counter[str] = Counter()
_missed: list[str] = []


@dataclass(frozen=True)
class Team:
    """Every member must call the same methods in the same order. Alone, they do nothing."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    group: Any = None

    @classmethod
    def of(cls, device: torch.device, group: Any = None) -> "Team":
        return cls(dist.get_rank(group), dist.get_world_size(group), device, group)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _placed(self) -> AbstractContextManager:
        """NCCL sends objects through the current GPU."""
        gpu = self.device is not None and self.device.type == "cuda"
        return torch.cuda.device(self.device) if gpu else nullcontext()

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self._placed():
                dist.all_gather_object(values, value, self.group)
        return values

    def from_leader[T](self, make: Callable[[], T]) -> T:
        """What `make` gives on the first process, which alone runs it. Its error is everyone's."""
        if self.size == 1:
            return make()
        box: list[Any] = [None, None]
        try:
            box[0] = make() if self.leads else None
        except Exception as error:
            box[1] = error
        with self._placed():
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        if box[1]:
            raise box[1]
        return box[0]

    def together[T](self, make: Callable[[], T]) -> T:
        """What `make` gives on this process. Anyone's error is everyone's, so that none hangs."""
        if self.size == 1:
            return make()
        try:
            result = make()
        except Exception as error:
            self.gather(error)
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
        return result

    def check_agreed(self, settings: Mapping[str, Any], job: str) -> None:
        everyones = self.gather(settings)
        spread = {key: [str(s[key]) for s in everyones if key in s] for key in settings}
        if odd := [
            f"{key} ({' or '.join(dict.fromkeys(v))})"
            for key, v in spread.items()
            if len(set(v)) > 1
        ]:
            raise ValueError(
                f"The {self.size} processes would share one {job}, but differ in their "
                f"{' and '.join(odd)}. Give each the same, with all the data. For a job of its own "
                "in each process, pass distributed=False."
            )

    def _in_place(self, tensors: Iterable[Tensor], exchange: Callable[[Tensor], Any]) -> None:
        kinds = defaultdict(list)
        for tensor in tensors if self.size > 1 else ():
            kinds[tensor.dtype].append(tensor.detach())
        for alike in kinds.values():
            exchange(flat := torch.cat([t.flatten().to(self.device) for t in alike]))
            for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Replace each by its sum over the processes."""
        self._in_place(tensors, lambda flat: dist.all_reduce(flat, group=self.group))

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Replace each by the first process's."""
        self._in_place(tensors, lambda flat: dist.broadcast(flat, group=self.group, group_src=0))


ALONE = Team()


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def own_device(device: str | torch.device) -> torch.device:
    """Under torchrun, ``"cuda"`` is this process's GPU."""
    device = torch.device(device)
    bare = device.type == "cuda" and device.index is None and _launched()
    return torch.device("cuda", int(os.environ["LOCAL_RANK"])) if bare else device


def _leave() -> None:
    if _joined():
        dist.destroy_process_group()


def everyone(device: torch.device) -> Team:
    """All the processes. Under torchrun, their group is set up if the script has not done that."""
    if not _joined() and _launched():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    return Team.of(device) if _joined() else ALONE


def _store() -> Any:
    if _joined():
        return dist.distributed_c10d._get_default_store() if dist.get_world_size() > 1 else None
    if _launched() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return None


def those_who_ask(device: torch.device, topic: Callable[[], str]) -> Team:
    """Everyone, if all the processes come with this topic in time, and otherwise this one alone.

    Scripts often evaluate on one process only, and must not hang. After one such wait, a process
    waits only a tenth as long.
    """
    if (store := _store()) is None:
        return ALONE
    size = dist.get_world_size() if _joined() else int(os.environ["WORLD_SIZE"])
    _calls[name := topic()] += 1
    key = f"fastrobust/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}/{_calls[name]}"
    arrived, deadline = store.add(key, 1), time.monotonic() + PATIENCE / (10 if _missed else 1)
    while arrived < size and time.monotonic() < deadline and not store.check([f"{key}/plan"]):
        time.sleep(0.01)
        arrived = store.add(key, 0)
    # The first to decide decides for all.
    if store.compare_set(f"{key}/plan", "", "share" if arrived == size else "alone") == b"share":
        return everyone(device)
    if not _missed:
        warnings.warn(
            "Not every process made this call with the same weights and data, so this one works "
            "alone. If that is meant, pass distributed=False to skip the wait.",
            stacklevel=4,
        )
    _missed.append(key)
    return ALONE
