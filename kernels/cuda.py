"""The CUDA build of csrc/sites.h. It exists if nvcc was there when the package was installed."""

from typing import Any

import torch

from fastrobust.ops.sites import Sites, addresses

try:
    from _fastrobust_C import cuda_sites
except ImportError:
    cuda_sites = None


def _launch(name: str, *args: Any) -> None:
    """The dispatch has made the tensors' device the current one."""
    cuda_sites(name, *addresses(*args), torch.cuda.current_stream().cuda_stream)


_sites = Sites(_launch if cuda_sites and torch.version.cuda and torch.cuda.is_available() else None)
warp, warp_gradient, flow_step = _sites.warp, _sites.warp_gradient, _sites.flow_step
corner_step, lattice_step, transport = _sites.corner_step, _sites.lattice_step, _sites.transport
