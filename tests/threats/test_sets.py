"""Each threat is the set that its authors define."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.threats import features
from tests.helpers import Function, saturated, small_resnet
from tests.threats import plain
from tests.threats.cases import FEATURES, convnet


def test_stadv_is_the_papers_warp_penalty_and_projection():
    x, threat = saturated(2, 3, 10, 16).double(), fr.StAdv(0.2)
    space, shift = plain.Flow(x, 0.2), 0.3 * torch.randn(2, 10, 16, 2).double()
    torch.testing.assert_close(threat.project(shift, x), space.project(shift))
    torch.testing.assert_close(threat.render(shift, x), space.render(shift))
    torch.testing.assert_close(threat.penalty(shift, x), space.tau * plain.smoothness(shift))


def test_a_bound_in_pixels_is_the_same_along_both_axes():
    x, threat = torch.rand(1, 1, 8, 32), fr.StAdv(pixels=2)
    z = threat.render(threat.project(torch.full((1, 8, 32, 2), 9.0), x), x)
    torch.testing.assert_close(z[..., :-2, :-2], x[..., 2:, 2:])
    assert replace(threat, tau=0) == fr.StAdv(pixels=2, tau=0) != fr.StAdv(0.05, tau=0)


def test_recolor_is_the_papers_lattice():
    x, threat = saturated(2, 3, 9, 7).double(), fr.ReColor(0.06)
    x[0, :, 0, :3] = torch.eye(3)  # Beyond the lattice.
    space = plain.Lattice(x, 0.06)
    offsets = 0.05 * torch.randn_like(space.zero)
    want, got = space.project(offsets), threat.project(offsets.movedim(4, 1), x)
    torch.testing.assert_close(got.movedim(1, 4), want, rtol=0, atol=1e-6)
    torch.testing.assert_close(threat.render(got, x), space.render(want), rtol=0, atol=1e-4)
    torch.testing.assert_close(threat.penalty(got, x), space.tau * plain.smoothness(want))
    assert torch.equal(threat.render(threat.trim(got, x), x), threat.render(got, x))


@pytest.mark.parametrize(("shape", "taps", "sigma"), [((32, 48), 5, 3 / 7), ((224, 224), 25, 3)])
@pytest.mark.parametrize("zoom", [False, True])
def test_elastic_is_a_warp_by_the_blurred_field(shape, taps, sigma, zoom):
    x, raw = torch.rand(1, 3, *shape).double(), torch.randn(1, 2, *shape).double()
    line = (-((torch.arange(taps).double() - taps // 2) ** 2) / (2 * sigma**2)).exp()
    kernel = (line[:, None] * line / line.sum() ** 2).expand(2, 1, -1, -1)
    blurred = F.conv2d(F.pad(raw, [taps // 2] * 4, "reflect"), kernel, groups=2)
    base = F.affine_grid(torch.eye(2, 3).double()[None], x.shape, align_corners=zoom)
    grid = base + blurred.movedim(1, 3) * 2 / torch.tensor(shape[::-1])
    want = F.grid_sample(x, grid, align_corners=False)
    torch.testing.assert_close(fr.Elastic(1, zoom=zoom).render(raw, x), want, rtol=0, atol=1e-6)


def test_a_jpeg_shift_of_two_is_one_quantum_of_a_real_encoders(tmp_path):
    from PIL import Image

    Image.new("RGB", (16, 16)).save(tmp_path / "grey.jpg", quality=50)
    with Image.open(tmp_path / "grey.jpg") as file:
        tables = torch.tensor([file.quantization[n] for n in (0, 1, 1)]).view(3, 8, 8)
    x, shifts = torch.full((1, 3, 16, 32), 0.5), 0.1 * torch.randn(1, 768)
    change = 255 * (fr.JPEG(1).render(shifts, x) - x)[0]
    to_ycc = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
    luma, *chroma = torch.einsum("ij,jhw->ihw", torch.tensor(to_ycc), change)
    k = torch.arange(8.0)
    dct = 0.5 * torch.cos((2 * k + 1) * k[:, None] * math.pi / 16)
    dct[0] /= 2**0.5
    found = [
        dct @ plane.unfold(0, 8, 8).unfold(1, 8, 8) @ dct.T / table
        for plane, table in zip([luma, *(c[::2, ::2] for c in chroma)], tables, strict=True)
    ]
    torch.testing.assert_close(
        2 * torch.cat([f.flatten() for f in found]), shifts[0], rtol=0, atol=1e-4
    )


def test_jpeg_starts_from_the_image_with_its_chroma_averaged():
    threat, coarse = fr.JPEG(0.1), F.interpolate(torch.rand(1, 3, 8, 8), scale_factor=2)
    x = (coarse + torch.rand(1, 1, 16, 16)) / 2
    torch.testing.assert_close(threat.render(threat.start(x, None), x), x)
    x = torch.rand(1, 3, 16, 16)
    assert (threat.render(threat.start(x, None), x) - x).abs().mean() > 0.1


def test_jpegs_vertex_spends_the_budget_on_the_steepest_coefficients():
    grad, shifts = torch.tensor([[1.0, -4, 3, 0.1]]), torch.tensor([[0.0, 0.5, 0.5, 0]])
    vertex = fr.JPEG(5, norm="l1").vertex(grad, shifts, None)
    assert vertex.tolist() == [[1, -2.5, 1.5, 0]]


def earth_movers_distance(first, second):
    """On a line it is the area between the two cumulative sums."""
    return (first - second).double().cumsum(-1).abs().sum(-1)


@pytest.mark.parametrize("eps", [0, 0.01, 0.3])
def test_wasserstein_keeps_each_channels_mass_and_the_true_distance(eps):
    x, threat = saturated(4, 2, 1, 40), fr.Wasserstein(eps)
    x[0] = 0
    plan = threat.project(threat.start(x, None) + torch.randn(4, 2, 25, 1, 40), x)
    z = threat.render(plan, x)
    assert threat.check(plan, x).all()
    torch.testing.assert_close(z.sum(3), x.sum(3))
    distance, budget = earth_movers_distance(z, x).sum((1, 2)), eps * x.sum((1, 2, 3))
    assert (distance <= budget + 1e-4).all()
    assert distance.sum() >= 0.3 * budget.sum()


@pytest.mark.parametrize("fault", ["dear", "leaks", "overfills", "creates", "negative"])
def test_wassersteins_check_knows_each_way_to_cheat(fault):
    x, threat = torch.full((1, 1, 4, 4), 0.6), fr.Wasserstein(0.01 if fault == "dear" else 1)
    plan = threat.start(x, None)
    place, amount = {"leaks": (11, 0.1), "overfills": (13, 0.5), "negative": (13, -0.1)}.get(
        fault, (13, 0.2)
    )
    plan[0, 0, place, 0, 0] += amount
    plan[0, 0, 12, 0, 0] -= amount * (fault != "creates")
    assert not threat.check(plan, x)


def lpips(first, second):
    def unit(maps):
        return maps / (maps.norm(dim=1, keepdim=True) + 1e-10)

    pairs = zip(first, second, strict=True)
    return sum((unit(a) - unit(b)).square().sum(1).mean((1, 2)) for a, b in pairs).sqrt()


def after_relus(layers, x):
    return [layers[: n + 1](x) for n, layer in enumerate(layers) if isinstance(layer, nn.ReLU)]


def imagenet(x):
    return torchvision.transforms.functional.normalize(
        x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )


def test_lpips_finds_each_kind_of_networks_maps(monkeypatch):
    with torch.device("meta"):  # Their heads are large, and must not run.
        ours, stock = fr.models.alexnet(), torchvision.models.alexnet()
    for network in (ours, stock):
        network.classifier = nn.Identity()
        network.features.to_empty(device="cpu").apply(
            lambda m: getattr(m, "reset_parameters", list)()
        )
    ours.mean, ours.std = (torch.tensor(v) for v in (features.IMAGENET_MEAN, features.IMAGENET_STD))
    monkeypatch.setattr(fr.threats.lpips, "imagenet_alexnet", lambda device: stock)
    resnet, trunk = small_resnet().eval(), FEATURES[:4]
    listed = Function(lambda self, x: [self.trunk[:1](x), self.trunk(x)], trunk=trunk)

    def stages(x):
        return [first := resnet.layer1(resnet.bn1(resnet.conv1(x)).relu()), resnet.layer2(first)]

    cases = [
        (ours, None, lambda x: after_relus(ours.features, imagenet(x))),
        (stock, None, lambda x: after_relus(stock.features[:12], imagenet(x))),
        ("alexnet", None, lambda x: after_relus(stock.features[:12], imagenet(x))),
        (resnet, None, stages),
        (
            fr.Classifier(resnet, mean=0.5, std=0.1, data="normalized"),
            None,
            lambda x: stages(10 * x - 5),
        ),
        (FEATURES, None, lambda x: after_relus(FEATURES, x)),
        (FEATURES, ["2"], lambda x: [FEATURES[:3](x)]),
        (listed, None, listed),
        (trunk[0], None, lambda x: [trunk[0](x)]),
    ]
    for network, layers, maps in cases:
        x, z = torch.rand(2, 3, 3, *[16 if network is FEATURES else 32] * 2)
        got = fr.LPIPS(1, features=network, layers=layers).distance(z, x)
        torch.testing.assert_close(got, lpips(maps(z), maps(x)), rtol=1e-4, atol=0)


def test_the_cifar_alexnet_has_the_papers_layers():
    with torch.device("meta"):
        model = fr.models.alexnet()
        maps = after_relus(model.features, x := torch.empty(1, 3, 32, 32))
    sizes = [(64, 16), (192, 8), (384, 4), (256, 4), (256, 4)]
    assert [each.shape[1:3] for each in maps] == sizes
    assert [tuple(m.weight.shape) for m in model.classifier[1::3]] == [(4096, 1024), (4096, 4096)]
    assert model(x).shape == (1, 10)


def test_lpips_projects_each_image_alone_and_by_bisection_if_it_has_no_slope():
    x = torch.rand(3, 3, 16, 16)
    z = torch.stack([x[0] * 0.999, 1 - x[1], torch.full_like(x[2], torch.nan)])
    flat = Function(lambda self, x: [self.trunk(x.detach() + 0 * x)], trunk=FEATURES[:4])
    for network in (FEATURES, flat):
        threat = fr.LPIPS(0.2, features=network)
        with torch.inference_mode():
            got = threat.project(z.clone(), x.clone())
        assert torch.equal(got[0], z[0])
        assert 0.15 < threat.distance(got, x)[1] <= 0.2
        assert threat.check(got, x).all()


def test_a_failed_download_of_alexnet_says_where_to_put_it(monkeypatch):
    def offline(**options):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.models, "alexnet", offline)
    with pytest.raises(OSError, match=r"alexnet-\S+\.pth.*checkpoints"):
        fr.LPIPS(0.5, features="alexnet").distance(*torch.rand(2, 1, 3, 32, 32))


@pytest.mark.parametrize(
    ("threat", "text"),
    [
        (fr.StAdv(0.05), "StAdv(0.05 grid units)"),
        (fr.StAdv(pixels=1, tau=0), "StAdv(1 pixels, tau=0)"),
        (fr.ReColor(0.06), "ReColor(0.06 in scaled LUV)"),
        (fr.Elastic(0.25, zoom=True), "Elastic(0.25 pixels, zoom=True)"),
        (fr.JPEG(64, norm="l1"), "JPEG(64 half quanta in l1)"),
        (fr.Wasserstein(0.01), "Wasserstein(0.01 pixels per unit of mass)"),
        (fr.LPIPS(0.5, features="self", layers="a"), "LPIPS(0.5 in the model's own features at a)"),
    ],
)
def test_a_threat_is_a_value_that_states_its_unit(threat, text):
    assert repr(threat) == text
    assert {threat} == {pickle.loads(pickle.dumps(threat))}
    for eps in (-1, math.nan):
        with pytest.raises((ValueError, TypeError), match=r"not negative|one bound"):
            replace(threat, eps=eps)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.StAdv(), "one bound"),
        (lambda: fr.StAdv(0.05, pixels=1), "one bound"),
        (lambda: fr.StAdv(2), r"StAdv\(pixels=2\)"),
        (lambda: fr.ReColor(6), r"ReColor\(0.06\)"),
        (lambda: fr.ReColor(0.06, tau=-1), "tau"),
        (lambda: fr.JPEG(1, norm="l2"), "'linf', 'l1'"),
        (lambda: fr.LPIPS(0.5), "features='self'"),
        (lambda: fr.LPIPS(0.5, features="alex"), "Did you mean 'alexnet'"),
        (lambda: fr.LPIPS(0.5, features="self", layers=[]), "layers must name"),
        (lambda: fr.LPA(fr.L2(1)), "such as LPIPS"),
        (lambda: fr.PGD(fr.L2(1), rule="adam"), "must be one of 'step'"),
        (lambda: fr.PGD(fr.StAdv(0.1), rule="frank_wolfe"), "'adam'"),
        (lambda: fr.PGD(fr.JPEG(9, norm="l1"), step_size=1), "rule='step'"),
        (lambda: fr.PATVR(fr.L2(1), lam=1), "Use ATVR"),
        (lambda: fr.Variation(fr.LPA(fr.LPIPS(1, features="self"))), "use FastLPA"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def noisy():
    return Function(lambda self, x: self.net(x + torch.randn_like(x)), net=convnet())


@pytest.mark.parametrize(
    ("threat", "shape", "message"),
    [
        (fr.StAdv(0.1), (20,), r"images \(N, C, H, W\)"),
        (fr.Elastic(0.1), (4, 5), r"images \(N, C, H, W\)"),
        (fr.Wasserstein(0.1), (20,), r"images \(N, C, H, W\)"),
        (fr.ReColor(0.1), (1, 16, 16), "RGB"),
        (fr.JPEG(0.1), (3, 28, 32), "multiples of 16.*28 x 32"),
        (fr.LPIPS(0.1, features="self"), (3, 16, 16), "layers="),
        (fr.LPIPS(0.1, features=FEATURES, layers="9"), (3, 16, 16), "no submodule '9'"),
        (fr.LPIPS(0.1, features=noisy()), (3, 16, 16), "is random"),
    ],
)
def test_a_threat_says_what_it_needs_before_any_attack_runs(threat, shape, message, monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 2))
    data = torch.rand(4, *shape), torch.arange(4) % 2
    with pytest.raises(ValueError, match=message):
        fr.pgd(model, *data, threat)
    monkeypatch.setattr(fr.attacks.driver, "_attempt", None)
    with pytest.raises(ValueError, match=message):
        fr.evaluate(model, data, [fr.Linf(0.001), threat])
    with pytest.raises(ValueError, match=message):
        fr.train(model, data, fr.AT(fr.L2(1)), validation=data, validation_threats=threat)


@pytest.mark.parametrize(
    "threat", [fr.StAdv(0.1), fr.ReColor(0.1), fr.Elastic(1), fr.Wasserstein(1)], ids=repr
)
def test_a_parameter_for_other_images_never_reaches_a_kernel(threat):
    x = torch.rand(2, 3, 8, 8)
    fitting = threat.start(x, None)
    for parameter in (fitting[0], fitting[..., :1], fitting.to("meta")):
        with pytest.raises(ValueError, match="has a parameter"):
            threat.render(threat.project(parameter, x), x)
