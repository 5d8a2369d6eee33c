"""The operations that share one source between the CPU and CUDA, against PyTorch in float64."""

import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fastrobust as fr
from fastrobust.ops import backend as dispatch
from fastrobust.ops import cpu, field, flow, lattice, sites, transport
from tests.helpers import saturated
from tests.threats import plain

BUILDS = {build.name: build for build in cpu.extension.available()}
SHAPES = [(2, 3, 32, 32), (3, 1, 13, 9), (1, 4, 5, 37), (2, 2, 1, 1), (1, 3, 224, 224)]


@pytest.fixture(params=[*BUILDS, "cuda on the host", pytest.param("cuda", marks=pytest.mark.gpu)])
def build(request, monkeypatch):
    """Makes the dispatch use one build, and gives that build's device."""
    if request.param in BUILDS:
        monkeypatch.setattr(cpu, "isa", BUILDS[request.param])
    elif not hasattr(cpu.extension, "cuda_sites"):
        pytest.skip("needs nvcc when the package is built")
    elif request.param != "cuda":
        run, host = cpu.extension.cuda_sites, cpu.extension.ON_HOST
        threads = sites.Sites(lambda name, *args: run(name, *sites.addresses(*args), host))
        monkeypatch.setattr(dispatch, "_load", lambda device_type: threads)
    with fr.use_backend("fast"):
        yield "cuda" if request.param == "cuda" else "cpu"


def flows(x, pixels):
    """Flows that keep clear of whole shifts, where the two sides' slopes differ."""
    shift = (pixels * torch.randn(len(x), *x.shape[2:], 2)).floor()
    shift += 0.05 + 0.9 * torch.rand_like(shift)
    return shift * 2 / torch.tensor([x.shape[3], x.shape[2]])


def doubled(args):
    return [a.double() if isinstance(a, torch.Tensor) else a for a in args]


def run(operation, device, *args):
    """The fast version's results, and the twin's in float64."""
    moved = [a.to(device) if isinstance(a, torch.Tensor) else a for a in args]
    got = getattr(dispatch.fast_module(torch.device(device)), operation.name)(*moved)
    return [t.cpu().double() for t in got], list(operation.twin(*doubled(args)))


@pytest.mark.parametrize("pixels", [0.1, 0.5, 2.5, 6])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_warp_and_its_gradient_match_grid_sample(build, shape, pixels):
    x, grad = saturated(*shape), torch.randn(shape)
    field32 = flows(x, pixels).to(build).requires_grad_()
    field64 = field32.detach().cpu().double().requires_grad_()
    got, want = fr.ops.warp(x.to(build), field32), plain.warp(x.double(), field64)
    torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=5e-6)
    got.backward(grad.to(build))
    want.backward(grad.double())
    scale = max(shape[2:])
    torch.testing.assert_close(field32.grad.cpu().double(), field64.grad, rtol=0, atol=1e-5 * scale)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_twin_and_both_its_gradients_are_grid_samples_in_float64(shape):
    x, grad = saturated(*shape).double().requires_grad_(), torch.randn(shape).double()
    shift = flows(x, 3).double().requires_grad_()
    got, want = (warp(x, shift) for warp in (fr.ops.warp, plain.warp))
    slopes = [torch.autograd.grad(z, (x, shift), grad) for z in (got, want)]
    torch.testing.assert_close((got, slopes[0]), (want, slopes[1]), rtol=0, atol=1e-10)


def test_the_warp_has_second_derivatives_and_compiles():
    x = torch.rand(1, 2, 3, 4, dtype=torch.float64)
    shift = flows(x, 1).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda f: fr.ops.warp(x, f), [shift])
    compiled = torch.compile(fr.ops.warp, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, shift), fr.ops.warp(x, shift))


def test_no_flow_is_exactly_the_image_and_a_wild_one_reads_nothing(build):
    x = torch.rand(2, 3, 7, 23, device=build).contiguous(memory_format=torch.channels_last)
    shift = x.new_zeros(2, 7, 23, 2)
    assert torch.equal(fr.ops.warp(x, shift), x)
    shift[0, 0, :5, 0] = x.new_tensor([1e30, -1e30, 3e9, torch.inf, torch.nan])
    got = fr.ops.warp(x, shift)
    assert not got[0, :, 0, :3].any()
    assert got[0, :, 0, 3:5].isnan().all()
    assert torch.equal(got[0, :, 1:], x[0, :, 1:])


@pytest.mark.parametrize("shape", [(2, 2, 8, 6), (1, 8, 6, 2), (2, 6, 8, 2)])
def test_a_flow_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match=r"shape \(2, 8, 6, 2\)"):
        fr.ops.warp(torch.rand(2, 3, 8, 6), torch.zeros(shape))


def assert_mostly_close(got, want, share=0.002):
    """A sign, or a choice among corners, may go either way on a near tie."""
    for mine, theirs in zip(got, want, strict=True):
        assert mine.shape == theirs.shape
        assert (~mine.isclose(theirs, rtol=1e-3, atol=2e-5)).sum() <= share * mine.numel()


@pytest.mark.parametrize(("adam", "tau"), [(False, 0), (False, 0.5), (True, 0.5)])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_flow_step_matches_its_twin(build, shape, adam, tau):
    x, grad = saturated(*shape), torch.randn(2 * shape[0], *shape[1:])
    grad[0], grad[1, 0, 0, 0] = 0, torch.nan
    planes, unit = flows(grad, 1 if adam else 0.1).movedim(3, 1), flow.grid_unit(x)
    update = field.Update(3, 0.2 / unit[0], tau, (1.3 if adam else 0.8) / unit[0])
    args = x, planes, grad, torch.rand(2 * adam, *planes.shape), unit, update
    got, want = run(flow.flow_step, build, *args)
    assert_mostly_close(got, want)
    assert got[2][0] == 0


def test_the_flow_step_is_adam_on_the_papers_goal():
    x, weights = torch.rand(2, 3, 6, 9).double(), torch.randn(2, 3, 6, 9).double()
    space = plain.Flow(x, 0.3)
    theirs = space.project(flows(x, 0.5).double()).requires_grad_()
    ours, adam = theirs.detach().movedim(3, 1).clone(), torch.optim.Adam([theirs], 0.02)
    moments = field.new_moments(ours, adam=True)
    for step in range(5):
        adam.zero_grad()
        cost = space.tau * plain.smoothness(theirs).sum() - (space.render(theirs) * weights).sum()
        cost.backward()
        adam.step()
        theirs.data = space.project(theirs.data)
        update = field.Update(step, 0.02, space.tau, 0.3)
        ours, image, _, moments = flow.flow_step(x, ours, weights, moments, (4.5, 3), update)
    torch.testing.assert_close((ours.movedim(1, 3), image), (theirs, space.render(theirs)))


@pytest.mark.parametrize("pixels", [0.4, 1, 2.5])
@pytest.mark.parametrize("shape", SHAPES[:4])
def test_the_corner_step_matches_its_twin(build, shape, pixels):
    x, grad = torch.rand(shape), torch.randn(shape)
    planes = flow.confine(torch.randn(shape[0], 2, *shape[2:]), (1, 1), pixels)
    args = x, planes, grad, (1, 1), field.Update(0, 0.7, 0, pixels)
    assert_mostly_close(*run(flow.corner_step, build, *args))


def test_a_long_corner_step_is_the_optimum_of_a_linear_goal():
    x, grad, planes = torch.rand(1, 3, 6, 7), torch.randn(1, 3, 6, 7), torch.zeros(1, 2, 6, 7)
    image = flow.corner_step(x, planes, grad, (1, 1), field.Update(0, 2, 0, 0.8))[1]
    tried = flow.confine(2 * torch.randn(500, 2, 6, 7), (1, 1), 0.8)
    best = (flow.sample(x, tried, (1, 1)) * grad).sum(1).amax(0)
    assert ((image * grad).sum(1) >= best - 1e-5).all()


@pytest.mark.parametrize(("adam", "tau"), [(False, 0), (True, 0.06)])
def test_the_lattice_step_matches_its_twin(build, adam, tau):
    offsets = 0.03 * torch.randn(2, 3, *lattice.NODES)
    slope, moments = torch.randn_like(offsets), torch.rand(2 * adam, *offsets.shape)
    slope[0, 0, 8, 16, 16] = torch.inf
    update = field.Update(2, 0.01, tau, 0.06)
    assert_mostly_close(*run(lattice.lattice_step, build, offsets, slope, moments, update))


def test_the_lattice_step_ascends_the_papers_goal():
    space = plain.Lattice(torch.rand(1, 3, 1, 1).double(), 0.06)
    offsets = (0.03 * torch.randn_like(space.zero)).requires_grad_()
    slope = 0.3 * torch.randn_like(offsets)
    ((slope * offsets).sum() - space.tau * plain.smoothness(offsets).sum()).backward()
    want = space.project(offsets.detach() + 0.01 * offsets.grad.sign())
    planes = [t.detach().movedim(4, 1) for t in (offsets, slope)]
    none, update = field.new_moments(planes[0], False), field.Update(0, 0.01, space.tau, 0.06)
    got = lattice.lattice_step(*planes, none, update)[0]
    torch.testing.assert_close(got.movedim(1, 4), want, rtol=0, atol=1e-6)


@pytest.mark.parametrize("scale", [0.01, 1, 30])
@pytest.mark.parametrize("size", [(32, 32), (3, 7), (1, 1)])
def test_transport_matches_its_twin_and_keeps_the_mass(build, size, scale):
    wish, mass, price = scale * torch.randn(3, 25, *size), saturated(3, *size), torch.rand(3)
    got, want = run(transport.transport, build, wish, mass, price * scale, True)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * max(scale, 1))
    torch.testing.assert_close(got[0].sum(1), mass.double(), rtol=0, atol=2e-6)
    assert torch.equal(
        run(transport.transport, build, wish, mass, price * scale, False)[0][1], got[1]
    )


def test_a_steps_check_on_a_gpu_allows_ties_and_catches_a_wrong_kernel():
    want = torch.randn(10_000)
    tied, wrong = want.clone(), want.clone()
    tied[:20], wrong[:500] = 0, 0
    assert not flow.flow_step.disagrees(tied, want)
    assert flow.flow_step.disagrees(wrong, want)
    assert flow.flow_step.disagrees(want * 1.05, want)


def test_a_launch_is_on_the_stream_that_is_current_then(monkeypatch):
    pytest.importorskip("triton")
    from fastrobust.kernels import cuda

    launches = []
    monkeypatch.setattr(cuda, "cuda_sites", lambda *words: launches.append(words[-1]))
    for stream in (7, 9):
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda s=stream: SimpleNamespace(cuda_stream=s)
        )
        cuda._launch("warp", 1)
    assert launches == [7, 9]


@pytest.mark.gpu
def test_a_warp_on_a_side_stream_is_recorded_and_follows_its_inputs(fast):
    x = torch.rand(8, 3, 32, 32, device="cuda")
    shift, graph = flows(x, 1).cuda(), torch.cuda.CUDAGraph()
    fr.ops.warp(x, shift)
    with torch.cuda.graph(graph):
        got = fr.ops.warp(x, shift)
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(got, plain.warp(x, shift), rtol=0, atol=1e-5)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_cuda_source_compiles_without_atomics_or_spills(architecture, tmp_path):
    source = Path(__file__).parents[2] / "csrc" / "cuda.cu"
    command = ["nvcc", "-std=c++17", "-O3", f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v"]
    done = subprocess.run(
        [*command, "--keep", source], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
    ptx = (tmp_path / "cuda.ptx").read_text()
    assert ptx.count(".entry") == 6
    assert not re.search(r"\s(atom|red)\.", ptx)
    assert re.findall(r"(\d+) bytes stack frame", done.stderr) == ["0"] * 6
