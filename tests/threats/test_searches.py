"""Every threat beyond lp, in attacks, variation, evaluation and training."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.attacks import driver
from fastrobust.attacks.configured import allows
from fastrobust.engine.classifier import as_classifier
from tests.helpers import Function, Tint, blobs, linear, losses, saturated
from tests.threats import plain
from tests.threats.cases import FEATURES, THREATS, convnet, each, problem


def placed(threat, device):
    own = isinstance(getattr(threat, "features", None), nn.Module)
    return replace(threat, features=copy.deepcopy(FEATURES).to(device)) if own else threat


def found(model, x, y, attack, seed=0):
    return driver.search(as_classifier(model), x, [attack.job()], seed, y)[0]


def margins(model, z, y):
    with torch.no_grad():
        return plain.margin(model(z), y)


@each()
def test_an_attack_stays_in_its_set_and_beats_noise(threat, backend, device):
    model, x, y = (t.to(device) for t in problem())
    threat = placed(threat, device)
    result = found(model, x, y, fr.PGD(threat, steps=10))
    assert allows(threat, model, result.parameter[:, 0], x).all()
    z = result.image[:, 0]
    torch.testing.assert_close(threat.render(result.parameter[:, 0], x), z, rtol=0, atol=1e-5)
    assert 0 <= z.min() <= z.max() <= 1
    still = fr.PGD(threat, steps=1, step_size=1e-9, rule="step", random_start=True, keep="last")
    assert margins(model, z, y).mean() > margins(model, still(model, x, y), y).mean() + 0.4
    assert result.moved.all()


@each()
def test_a_search_leaves_no_trace_in_any_mode_and_ignores_its_batch(threat):
    model, x, y = problem()
    attack = fr.PGD(threat, steps=1, random_start=True, keep="last")
    want = attack(model, x, y, seed=1)
    model.train(), FEATURES.train()
    before = torch.get_rng_state()
    with torch.inference_mode():
        got = attack(model, x[:2].contiguous(memory_format=torch.channels_last), y[:2], seed=1)
    assert (got - want[:2]).abs().mean() < 0.01 * (want - x).abs().mean()
    assert torch.equal(torch.get_rng_state(), before)
    assert model.training
    assert FEATURES.training
    assert all(p.grad is None for net in (model, FEATURES.eval()) for p in net.parameters())


@each()
def test_under_autocast_a_threat_still_works_in_float32(threat):
    model, x, y = problem()
    with torch.autocast("cpu", torch.bfloat16):
        result = found(model, x, y, fr.PGD(threat, steps=4))
    assert allows(threat, model, result.parameter[:, 0], x).all()
    want = threat.render(result.parameter[:, 0], x)
    torch.testing.assert_close(result.image[:, 0], want, rtol=0, atol=1e-5)


@each()
def test_a_dead_gradient_is_reported_and_a_radius_of_zero_is_no_attack(threat):
    model, x, y = problem(3)
    still = replace(threat, eps=0)
    rest = still.render(still.start(x, None), x)
    torch.testing.assert_close(fr.pgd(model, x, y, still, steps=2), rest, rtol=0, atol=1e-4)
    model[-1].weight.data *= 0
    model[-1].bias.data[0] = 99
    with pytest.warns(UserWarning, match="3 of 3 images had a zero or NaN gradient"):
        assert fr.pgd(model, x, y * 0, threat, steps=2).isfinite().all()


@each()
def test_one_images_nan_gradient_spares_the_others(threat):
    model, x, y = problem(4)

    def spoil(self, z):
        if z.requires_grad and len(z) == 4:
            z.register_hook(lambda grad: grad.index_fill(0, torch.tensor(0), torch.nan))
        return self.net(z)

    threat = replace(threat, features=FEATURES) if isinstance(threat, fr.LPIPS) else threat
    attack = fr.PGD(threat, steps=3, keep="last")
    got, want = (found(net, x, y, attack) for net in (Function(spoil, net=model), model))
    assert got.moved.tolist() == [False, True, True, True]
    assert allows(threat, model, got.parameter[:, 0], x).all()
    assert got.image.isfinite().all()
    torch.testing.assert_close(got.image[1:], want.image[1:])


@each("stadv", "recolor", "jpeg_l1", "lpips")
def test_a_random_model_is_recognised_and_broken(threat):
    model, x, y = problem(4)
    noisy = Function(lambda self, z: self.net(z + 0.01 * torch.randn_like(z)), net=model)
    with pytest.warns(UserWarning, match="random in eval mode"):
        assert fr.evaluate(noisy, (x, y), replace(threat, eps=2 * threat.eps)).union == 0


@each("stadv", "recolor")
@pytest.mark.parametrize("rule", ["adam", "step"])
def test_the_fused_lanes_move_as_a_threats_own_methods_would(threat, rule):
    model, x, y = problem()
    unfused = type("Subclass", (type(threat),), {})(threat.eps)
    settings = {"steps": 3, "random_start": True, "keep": "last", "rule": rule, "seed": 0}
    got, want = (fr.pgd(model, x, y, t, **settings) for t in (threat, unfused))
    assert (got - want).abs().mean() < 0.01 * (want - x).abs().mean()


@pytest.mark.parametrize(("name", "space"), [("stadv", plain.Flow), ("recolor", plain.Lattice)])
def test_a_preset_reaches_what_the_transcription_does(name, space):
    model, x, y = problem()
    model[-1].bias.data[3] -= 5  # Logits that span enough to be left as they are.
    y = model(x).argmax(1)
    preset = replace(fr.presets.ATVR_TARGETS[name], steps=20)
    theirs = plain.attack(model, space(x, preset.threat.eps), y, preset.step_size, 20)
    got, want = (
        margins(model, z, y).mean() - margins(model, x, y).mean()
        for z in (preset(model, x, y), theirs)
    )
    assert want > 0.2
    assert got == pytest.approx(want.item(), rel=0.15)


@each("stadv", "recolor")
def test_tiny_logits_do_not_let_the_penalty_stop_an_attack(threat):
    model, x, y = problem()
    tiny = Function(lambda self, z: 1e-3 * self.net(z), net=model)
    assert (margins(model, fr.pgd(tiny, x, y, threat, steps=10), y) > 0).sum() >= 5


def test_lpips_at_a_small_radius_is_as_strong_from_noise_as_from_the_clean_image():
    (model, x, y), threat = problem(), replace(THREATS["lpips"], eps=0.002)
    noisy, clean = (
        (
            margins(model, fr.pgd(model, x, y, threat, steps=20, random_start=start), y)
            - margins(model, x, y)
        ).mean()
        for start in (True, False)
    )
    assert noisy > 0.8 * clean > 0


@pytest.mark.parametrize("kind", [fr.PGD, fr.LPA, fr.PPGD])
def test_lpips_moves_the_rest_of_an_image_whose_black_makes_the_distance_jump(kind):
    (model, x, _), network = problem(), copy.deepcopy(FEATURES)
    x[:, :, :8], network[0].bias, network[2].bias = 0, None, None
    y, threat = model(x).argmax(1), fr.LPIPS(0.2, features=network)
    z = kind(threat, steps=6)(model, x, y)
    assert threat.check(z, x).all()
    assert (margins(model, z, y) > margins(model, x, y) + 0.1).all()


def test_each_preset_raises_the_loss():
    model, x, y = problem()
    sources = [attack for attack, _ in fr.presets.ATVR_SOURCES.values()]
    for attack in [*fr.presets.ATVR_TARGETS.values(), *fr.presets.REX_TARGETS.values(), *sources]:
        start = attack.threat.render(attack.threat.start(x, None), x)
        z = replace(attack, steps=5)(model, x, y)
        assert losses(model, z, y).mean() > losses(model, start, y).mean(), attack


@each("stadv", "recolor", "lpips_self", "lpips")
def test_a_variation_pair_lies_in_the_set_and_far_apart(threat):
    model, x, _ = problem()

    def gap(**settings):
        pair = fr.variation_pair(model, x, threat, seed=0, **settings)
        if isinstance(threat, fr.LPIPS):
            assert all(allows(threat, model, z, x).all() for z in pair)
        return (model(pair[0]) - model(pair[1])).norm(dim=1).mean()

    assert gap(steps=10) > 2 * gap(steps=1, step_size=1e-9) > 0


def transcribed_fast_lpa(goal, threat, x, starts, steps):
    with threat.network(x).plain(x) as embed:
        points, home = starts, embed(x).detach()
        for step in range(steps):
            points, growth = [z.detach().requires_grad_() for z in points], 10 ** (step / steps)
            excess = sum(((embed(z) - home).norm(dim=1) - threat.eps).relu() for z in points)
            grads = torch.autograd.grad((goal(*points) - growth * excess).sum(), points)
            for n, (z, grad) in enumerate(zip(points, grads, strict=True)):
                heading = F.normalize(grad.flatten(1)).view_as(z)
                rate = (embed(z + 0.1 * heading) - embed(z)).norm(dim=1) / 0.1
                size = threat.eps / growth / (rate + 1e-4)
                points[n] = (z + size.view(-1, 1, 1, 1) * heading).clamp(0, 1)
    return points


@pytest.mark.parametrize("pair", [False, True], ids=["Fast-LPA", "Fast-LPV"])
def test_the_fast_perceptual_searches_take_the_papers_steps(pair, monkeypatch):
    (model, x, y), threat, starts = problem(), THREATS["lpips"], []
    start = fr.LPIPS.start
    monkeypatch.setattr(fr.LPIPS, "start", lambda *a: starts.append(start(*a)) or starts[-1])
    attack = fr.FastLPA(threat, steps=3)
    got = fr.variation_pair(model, x, attack) if pair else [attack(model, x, y)]

    def goal(z, other=None):
        return (model(z) - model(other)).norm(dim=1) if pair else plain.margin(model(z), y)

    assert (starts[0][: len(x)] - x).std() == pytest.approx(0.01, rel=0.05)
    want = transcribed_fast_lpa(goal, threat, x, starts[0].split(len(x)), 3)
    torch.testing.assert_close(list(got), want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("keep", ["best", "last"])
@pytest.mark.parametrize("kind", [fr.LPA, fr.PPGD])
def test_lpa_and_ppgd_break_the_model_within_the_bound(kind, keep):
    (model, x, y), threat = problem(), THREATS["lpips"]
    z = kind(threat, steps=8, keep=keep)(model, x, y)
    assert threat.check(z, x).all()
    assert (margins(model, z, y) > 0).float().mean() > 0.8


def test_ppgds_step_is_the_steepest_in_the_features_metric(monkeypatch):
    monkeypatch.setattr(fr.LPIPS, "start", lambda self, x, noise: x.clone())
    x, weight = torch.full((1, 2, 1, 2), 0.5), torch.tensor([[0.0] * 4, [9, 9, -9, -9]])
    model = linear(weight, torch.tensor([50.0, 0]))
    # Beside a constant channel that dwarfs them, the features are linear, with these slopes.
    slopes = torch.tensor([1.0, 3]).view(1, 2, 1, 1)
    network = Function(lambda self, z: [torch.cat([(z - 0.5) * slopes, 0 * z[:, :1] + 10], 1)])
    z = fr.PPGD(fr.LPIPS(0.005, features=network), steps=4, keep="last")(model, x, [0])
    # The gradient's ratio is -1, and the optimum's -9. Projections pull it a little back.
    assert ((z - x)[0, 0] / (z - x)[0, 1]).tolist()[0] == pytest.approx([-8, -8], abs=1)


@each()
def test_evaluation_keeps_parameters_that_are_allowed_and_render_its_breaks(threat, tmp_path):
    model, x, y = problem(5)
    fr.evaluate(model, (x, y), {"it": replace(threat, eps=2 * threat.eps)}, out=tmp_path)
    report, threat = fr.Report.load(tmp_path), replace(threat, eps=2 * threat.eps)
    broken, examples = (~report.robust["it"]).nonzero()[:, 0].tolist(), report.examples["it"]
    assert len(broken) >= 4
    assert (margins(model, examples, y)[broken] > 0).all()
    kept = examples[broken]
    if not isinstance(threat, fr.LPIPS):
        assert list(report.parameters["it"]) == broken
        kept = torch.stack(list(report.parameters["it"].values()))
    assert allows(threat, model, kept, x[broken]).all()
    torch.testing.assert_close(threat.render(kept, x[broken]), examples[broken], rtol=0, atol=1e-5)


def test_parameters_survive_an_interrupted_evaluation(tmp_path, monkeypatch):
    (model, x, y), threats = problem(), {"it": THREATS["stadv"]}
    want = fr.evaluate(model, (x, y), threats, seed=0).parameters["it"]
    with monkeypatch.context() as patch:
        patch.setattr(fr.evaluation.fast._Suite, "pursue", None)
        with pytest.raises(TypeError):
            fr.evaluate(model, (x, y), threats, seed=0, out=tmp_path)
    got = fr.evaluate(model, (x, y), threats, out=tmp_path)
    torch.testing.assert_close(dict(got.parameters["it"]), dict(want), rtol=0, atol=0)
    assert "up to 0.4 pixels across and 0.4 down" in str(got)


def test_a_soft_attack_is_not_evaluated_and_a_feature_network_is_told_by_its_weights(tmp_path):
    model, x, y = problem(2)
    with pytest.raises(TypeError, match="for training only"):
        fr.evaluate(model, (x, y), fr.FastLPA(THREATS["lpips"]))

    def run(network, out):
        return fr.evaluate(model, (x, y), fr.PGD(fr.LPIPS(1, features=network), steps=1), out=out)

    first = run(FEATURES, tmp_path)
    assert run(copy.deepcopy(FEATURES), tmp_path).accuracy == first.accuracy
    with pytest.raises(ValueError, match="other code or settings"):
        run(convnet(), tmp_path)
    with pytest.raises(ValueError, match="with weights"):
        fr.compare(first, run(convnet(), None))


class Costly(Tint):
    def penalty(self, shift, x):
        return 1e3 * shift.abs().sum(1)


def exact_verdicts(weight, lead, threat, x):
    """Who is robust on a linear model of two classes, from the set's corners."""
    if isinstance(threat, Tint):
        return threat.eps * weight.sum((1, 2)).abs().sum() < lead
    if isinstance(threat, fr.JPEG):
        shifts = threat.start(x, None).requires_grad_()
        (slope,) = torch.autograd.grad((threat.render(shifts, x) * weight).sum(), shifts)
        best = slope.abs().sum(1) if threat.norm == "linf" else slope.abs().amax(1)
        return threat.eps * best < lead
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 2) * threat.eps
    shifted = (plain.warp(x, corner.expand(len(x), 16, 16, 2)) for corner in corners)
    gains = torch.stack([((z - x) * weight).sum(1) for z in shifted])
    return gains.amax(0).sum((1, 2)) < lead


@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize(
    "threat", [fr.StAdv(0.05), fr.JPEG(0.1), fr.JPEG(1.5, norm="l1"), Costly(0.1)], ids=repr
)
def test_evaluation_finds_a_linear_models_optimum_whatever_the_penalty_and_scale(threat, scale):
    x, weight = 0.3 + 0.4 * torch.rand(1, 1, 16, 16).expand(1, 3, -1, -1), torch.randn(3, 16, 16)
    leads = torch.logspace(-2, 3, 2000)
    limit = leads[exact_verdicts(weight, leads, threat, x)][0]
    for share in (0.97, 1.03):
        bias = torch.tensor([(weight * x).sum() + share * limit, 0])
        model = linear(scale * torch.stack([0 * weight, weight]).flatten(1), scale * bias)
        assert fr.evaluate(model, (x, [0]), threat).union == (share > 1)


@each()
def test_it_is_a_training_threat_and_a_domain(threat):
    model, x, y = problem()
    rex = fr.REx({"it": threat, "linf": fr.Linf(0.01)}, steps=4)
    (rex + fr.AT(threat, steps=2))(model.train(), x, y).backward()
    rex(model, x, y)
    assert rex.metrics["it_loss"] > rex.metrics["clean_loss"] + 0.2
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    assert all(p.grad is None for p in FEATURES.parameters())


@pytest.mark.parametrize(
    ("kind", "name"), [(fr.ATVR, "stadv"), (fr.ATVR, "recolor"), (fr.PATVR, "lpips_self")]
)
def test_training_with_the_variation_learns_and_lowers_it(kind, name):
    threat, (x, y) = THREATS[name], blobs(32, side=16)
    threat = replace(threat, tau=0) if kind is fr.ATVR else threat

    def variation(lam):
        torch.manual_seed(0)
        model, options = convnet(), {"optimizer": "adam", "lr": 0.01, "batch_size": 16}
        objective = kind(threat, lam=lam, steps=2)
        fr.train(model, (x, y), objective, epochs=12, **options, verbose=False, seed=0)
        assert (model(x).argmax(1) == y).float().mean() > 0.9
        return fr.Variation(threat, steps=3)(model, x, y, seed=0)

    assert variation(0.2) < 0.7 * variation(0)


@pytest.mark.parametrize("parts", [1, 3])
def test_only_correct_samples_are_attacked_and_each_paper_has_its_own_mean(parts):
    model, x, y = problem()
    y[:2] = (y[:2] + 1) % 4
    for kind, threat, count in [(fr.PATVR, THREATS["lpips"], 6), (fr.ATVR, THREATS["stadv"], 4)]:
        objective = kind(threat, lam=1, steps=2)
        attack, pair = objective._search(as_classifier(model), x, y, 0)
        for z in attack.points + pair.points:
            assert (z != x).flatten(1).any(1).tolist() == [False] * 2 + [True] * 4
        gaps = (model(pair.points[0]) - model(pair.points[1])).norm(dim=1)
        want = F.cross_entropy(model(attack.points[0]), y) + gaps.sum() / count
        model.zero_grad()
        assert objective.backward(model, x, y, parts=parts, seed=0) == pytest.approx(
            want.item(), 1e-3
        )
        (slope,) = torch.autograd.grad(want, model[-1].weight)
        torch.testing.assert_close(model[-1].weight.grad, slope, rtol=0, atol=1e-3)
        torch.testing.assert_close(objective(model, x[:2], y[:2]), losses(model, x, y)[:2].mean())
        everyone = kind(threat, lam=1, steps=2, only_correct=False)
        assert everyone(model, x[:2], y[:2]) > losses(model, x, y)[:2].mean()


def test_a_train_mode_search_measures_its_own_features_in_eval_mode():
    modes = []
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)
    )
    objective, x = fr.AT(THREATS["lpips_self"], steps=2, search_mode="train"), saturated(5, 3, 8, 8)
    model.register_forward_pre_hook(
        lambda m, args: modes.append(m.training) if len(args[0]) == 5 else None
    )
    objective(model, x, [0] * 5)
    assert (modes.count(True), model[1].num_batches_tracked) == (3, 1)
    assert False in modes


def test_stadv_and_recolor_match_the_transcription_on_a_trained_network(shared, device):
    images, networks = shared
    x, y = (t[:16].to(device) for t in images.load("cifar10", "test"))
    model = networks.load("resnet32-linf").to(device)
    for name, space in (("stadv", plain.Flow(x, 0.015)), ("recolor", plain.Lattice(x, 0.06))):
        preset = fr.presets.ATVR_TARGETS[name]
        preset = replace(preset, threat=replace(preset.threat, eps=space.eps), steps=30)
        both = x, preset(model, x, y), plain.attack(model, space, y, preset.step_size, 30)
        clean, got, want = (margins(model, z, y) for z in both)
        assert abs((got > 0).sum() - (want > 0).sum()) <= 1
        assert (got - clean).mean() == pytest.approx((want - clean).mean().item(), rel=0.1)
