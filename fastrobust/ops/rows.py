"""The fused operations of an lp search, one flattened image to a row, with their twins.

`x` is (N, D) and the other images are (R, D), where R is a multiple of N: row r is centred on
``x[r % N]``, so lanes share their clean images. Norm codes and `k` are (R,) in int32; radii and
step sizes are (R,) in the images' dtype. No operation writes to its arguments.
"""

import torch
from torch import Tensor

from fastrobust.ops import noise
from fastrobust.ops.backend import Fused

LINF, L1, L2 = 0, 1, 2
# Logits that span less than this leave softmax unable to tell the rivals apart.
FLAT_SPREAD, SHARP_SPREAD = 0.05, 10.0


def _unit(v: Tensor) -> Tensor:
    """Rows scaled to length 1, or left at 0. Doubles keep the squares of tiny floats."""
    return (v.double() / v.double().norm(dim=-1, keepdim=True)).nan_to_num(0).to(v.dtype)


@Fused
def random_start(x: Tensor, norm: Tensor, eps: Tensor, keys: Tensor) -> Tensor:
    """Random images around `x`, clipped to [0, 1].

    The offset is uniform in the l-infinity ball, or has l2 or l1 length `eps` along a Gaussian or
    Laplace direction. `keys` (R, 2) come from `noise.row_keys`.
    """
    width = x.shape[1]
    offset = x.new_empty(len(norm), width)
    offset[norm == LINF] = 2 * noise.uniform(keys[norm == LINF], width).to(x.dtype) - 1
    offset[norm == L2] = _unit(noise.normal(keys[norm == L2], width).to(x.dtype))
    spikes = noise.laplace(keys[norm == L1], width).to(x.dtype)
    offset[norm == L1] = spikes / spikes.abs().sum(1, keepdim=True)
    return (x.repeat(len(norm) // len(x), 1) + eps[:, None] * offset).clamp(0, 1)


@Fused
def topk(scores: Tensor, k: Tensor) -> Tensor:
    """Each row's k-th largest magnitude, or 0 where k exceeds the width. NaN counts as 0.

    ``scores.abs() >= topk(scores, k)[:, None]`` selects the k largest and their ties.
    """
    magnitudes = scores.abs().where(~scores.isnan(), 0)
    ranked = torch.nn.functional.pad(magnitudes.sort(descending=True).values, (0, 1))
    return ranked.gather(1, (k.long() - 1).clamp(max=scores.shape[1])[:, None])[:, 0]


def _project_l1(z: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    """The nearest point of the l1 ball within the box (Croce and Hein, 2021).

    Every offset shrinks by one amount and is then capped by its room. The resulting length is
    piecewise linear in that amount, so it is solved for between two sorted kinks.
    """
    offset = z.double() - x.double()
    want, room = offset.abs(), torch.where(offset > 0, 1 - x.double(), x.double())
    kinks, order = torch.cat([want, (want - room).clamp(min=0)], 1).sort(descending=True)
    slope = torch.where(order < x.shape[1], 1, -1).cumsum(1)
    length = (slope * -kinks.diff(prepend=kinks[:, :1]).roll(-1, 1)).cumsum(1)
    segment = (length <= eps).sum(1, keepdim=True).clamp(max=kinks.shape[1] - 2)
    excess = length.gather(1, segment) - eps
    shrink = kinks.gather(1, segment + 1) + excess / slope.gather(1, segment)
    kept = (want - shrink.where(excess > 0, 0)).clamp(min=0).minimum(room)
    return (x + offset.sign() * kept).to(z.dtype)


def sparse_direction(grad: Tensor, z: Tensor, k: Tensor) -> Tensor:
    """The l1 ascent direction: equal shares for the k steepest pixels that have room to move.

    Steeper pixels already at the box's edge get the same push. The projection clips it off
    again, and it keeps them from being shrunk along with the pixels that no longer help.
    """
    free = grad.where(torch.where(grad > 0, z < 1, z > 0), 0)
    threshold = topk(free, k)[:, None]
    count = ((free != 0) & (free.abs() >= threshold)).sum(1, keepdim=True)
    return grad.sign() * (grad.abs() >= threshold) / count.clamp(min=1)


def direction(grad: Tensor, z: Tensor, code: int, k: Tensor) -> Tensor:
    """The ascent direction of unit length in one norm."""
    if code == L1:
        return sparse_direction(grad, z, k)
    return _unit(grad) if code == L2 else grad.sign()


def _project(z: Tensor, x: Tensor, code: int, eps: Tensor) -> Tensor:
    if code == L1:
        return _project_l1(z, x, eps)
    if code == LINF:
        return z.clamp(x - eps, x + eps)
    length = (z - x).double().norm(dim=1, keepdim=True)
    return x + (z - x) * torch.where(length > eps, eps / length, 1).to(z.dtype)


@Fused
def step(
    z: Tensor, x: Tensor, grad: Tensor, norm: Tensor, eps: Tensor, size: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    """Move each row by `size` along its norm's `direction`, project it and clip it to [0, 1].

    Gradient entries that are not finite count as 0, and a `size` of 0 projects only.

    Returns:
        The new rows, and each row's largest gradient magnitude, which is 0 for a dead gradient.
    """
    x, grad = x.repeat(len(z) // len(x), 1), grad.nan_to_num(0, 0, 0)
    out = torch.empty_like(z)
    for code in norm.unique().tolist():
        rows = norm == code
        moved = z[rows] + size[rows, None] * direction(grad[rows], z[rows], code, k[rows])
        out[rows] = _project(moved, x[rows], code, eps[rows, None])
    return out.clamp(0, 1), grad.abs().amax(1)


@Fused
def pair_ascent(h: Tensor) -> tuple[Tensor, Tensor]:
    """The distance (N,) between two points' features `h` (2, N, F), and its gradient.

    Where the features coincide every direction is an ascent, and the first axis is taken.
    """
    gap = (h[0] - h[1]).nan_to_num(0, 0, 0)
    distance = gap.double().norm(dim=1).to(h.dtype)
    up = _unit(gap)
    up[:, 0] += distance == 0
    return distance, torch.stack([up, -up])


@Fused
def log_odds_ascent(logits: Tensor, anchor: Tensor, sign: float) -> Tensor:
    """`sign` times the gradient of the log-odds against each row's `anchor` class.

    Logits that are nearly flat are first spread out.
    """
    low, high = logits.aminmax(dim=1, keepdim=True)
    spread = (high - low).clamp(min=1e-30)
    sharp = torch.where(spread < FLAT_SPREAD, (logits - low) / spread * SHARP_SPREAD, logits)
    others = sharp.scatter_(1, anchor[:, None], -torch.inf).softmax(1)
    return others.scatter_(1, anchor[:, None], -1).mul_(sign)


@Fused
def to_plane(z: Tensor, normal: Tensor, gap: Tensor, code: int) -> tuple[Tensor, Tensor]:
    """The shortest move from each row within [0, 1] whose product with `normal` is `gap` (R,).

    Rows share `normal` (N, D) as they would `x`. If no move gets that far, each pixel that helps
    goes to the box's edge. Returns the moves, and their lengths in the norm that `code` names.
    """
    slope = normal.nan_to_num(0, 0, 0).double().repeat(len(z) // len(normal), 1)
    slope, need = slope * torch.where(gap < 0, -1, 1)[:, None], gap.abs().double()[:, None]
    gain, room = slope.abs(), torch.where(slope > 0, 1 - z.double(), z.double()) * (slope != 0)
    worth = gain * room
    if code == L1:  # Pixels steeper than a level go all the way, and those at it share the rest.
        ranked, order = gain.sort(descending=True)
        level = ranked.where(worth.gather(1, order).cumsum(1) > need, 0).amax(1, keepdim=True)
        above, tied = (
            (worth * pixels).sum(1, keepdim=True) for pixels in (gain > level, gain == level)
        )
        share = ((need - above) / tied).nan_to_num(0).clamp(max=1)
        amount = room * torch.where(gain == level, share, gain > level)
    else:  # The product is concave in the level, so the level is the largest root of its pieces.
        rate = gain if code == L2 else gain.sign()
        order = (room / rate).nan_to_num(0).argsort()
        worth, growth = worth.gather(1, order), (gain * rate).gather(1, order)
        roots = (need - worth.cumsum(1) + worth) / growth.flip(1).cumsum(1).flip(1)
        amount = (roots.nan_to_num(0).amax(1, keepdim=True) * rate).minimum(room)
    length = torch.linalg.vector_norm(amount, code or torch.inf, dim=1)
    return (amount * slope.sign()).to(z.dtype), length.to(z.dtype)
