"""What every entry point promises about side effects, ordinary input and bad input."""

import copy
import gc
import subprocess
import sys
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn

import fastrobust as fr
from tests.helpers import Function, interior, linear, saturated, small_resnet

THREAT = fr.Linf(0.1)
ATTACK = fr.PGD(THREAT, steps=2)
BOTH = [THREAT, fr.L2(1)]


def noisy_fgsm(model, x, y):
    z = (x + 0.01 * torch.rand_like(x)).requires_grad_()
    nn.functional.cross_entropy(model(z), y).backward()
    return fr.ops.project(z + 0.05 * z.grad.sign(), x, THREAT)


SEARCHES = {
    "pgd": lambda model, x, y, **k: fr.pgd(model, x, y, ATTACK, **k),
    "pair": lambda model, x, y, **k: torch.stack(fr.variation_pair(model, x, ATTACK, **k)),
    "apgd": lambda model, x, y, **k: fr.apgd(model, x, y, fr.L1(2), steps=3, **k),
    "multi_pgd": lambda model, x, y, **k: fr.multi_pgd(model, x, y, BOTH, steps=2, **k),
    "msd": lambda model, x, y, **k: fr.msd(model, x, y, BOTH, steps=2, random_start=True, **k),
    "deepfool": lambda model, x, y, **k: fr.DeepFool(THREAT, steps=2)(model, x, y, **k),
    "cw2": lambda model, x, y, **k: fr.CW2(steps=10, lr=0.1, rounds=7)(model, x, y, **k),
    "foreign": lambda model, x, y, **k: fr.Attack(noisy_fgsm, THREAT)(model, x, y, **k),
    "evaluate": lambda model, x, y, **k: fr.evaluate(model, (x, y), {"a": ATTACK}, **k).examples[
        "a"
    ],
}
LABELLED = {
    **{name: entry for name, entry in SEARCHES.items() if name != "pair"},
    "train_rex": lambda model, x, y: fr.train_rex(model, (x, y), threats=BOTH, epochs=1),
    "objective": lambda model, x, y: fr.ATVR(THREAT, lam=1)(model, x, y),
    "train": lambda model, x, y: fr.train_atvr(model, (x, y), threat=THREAT, lam=1, epochs=1),
}
ENTRIES = SEARCHES | LABELLED


def over(entries):
    return pytest.mark.parametrize("entry", entries.values(), ids=entries)


@pytest.fixture
def case():
    model, x = small_resnet().eval(), saturated(6, 3, 8, 8)
    model.classifier.bias.data -= 0.9 * model(x).detach().mean(0)  # Brings the boundaries near.
    return model, x, model(x).argmax(1)


def snapshot(model):
    return (
        copy.deepcopy(model.state_dict()),
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        [
            (p.requires_grad, p.stride(), None if p.grad is None else p.grad.sum().item())
            for p in model.parameters()
        ],
    )


def assert_unchanged(model, before):
    after = snapshot(model)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]


@over(SEARCHES)
def test_the_model_and_the_inputs_are_left_as_found(entry, case, backend):
    model, x, y = case
    want = entry(model, x, y, seed=0)
    model.train().bn1.eval()
    model.conv1.weight.requires_grad_(False)
    model.classifier.weight.grad = torch.ones(10, 32)
    before, given = snapshot(model), x.clone()
    got = entry(model, x, y, seed=0)
    assert_unchanged(model, before)
    assert torch.equal(got, want)
    assert not torch.equal(got.view(-1, *x.shape)[0], x)
    got.zero_()
    assert torch.equal(x, given)


@over(SEARCHES)
def test_the_model_is_left_as_found_after_an_error(entry, case):
    model, x, y = case

    def fail(module, args):
        if len(args[0]) > 2:
            raise KeyError("from the model")

    model.train().layer2.register_forward_pre_hook(fail)
    before = snapshot(model)
    with pytest.raises(KeyError, match="from the model"):
        entry(model, x, y)
    assert_unchanged(model, before)


@over({name: entry for name, entry in SEARCHES.items() if name not in ("deepfool", "cw2")})
def test_random_state_follows_pytorchs_habits(entry, case, backend):
    before = torch.get_rng_state()
    seeded = entry(*case, seed=3)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(seeded, entry(*case, seed=4))
    first, second = entry(*case), entry(*case)
    torch.set_rng_state(before)
    assert torch.equal(entry(*case), first)
    assert not torch.equal(first, second)


def test_a_seed_covers_a_random_model():
    model = Function(lambda m, x: m.head(x + torch.randn_like(x)), head=linear(torch.randn(3, 4)))
    x, y = interior(5, 4), torch.arange(5) % 3
    before = torch.get_rng_state()
    assert torch.equal(ATTACK(model, x, y, seed=1), ATTACK(model, x, y, seed=1))
    assert torch.equal(torch.get_rng_state(), before)


@over(SEARCHES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_gradient_mode_works(entry, mode, case, backend):
    model, x, y = case
    with mode():
        got = entry(model, x.clone(), y.clone(), seed=0)
    assert torch.equal(got, entry(model, x, y, seed=0))


@over(SEARCHES)
def test_any_usual_data_gives_the_same_result(entry, case):
    model, x, y = case
    data = (x * 255).round().byte()
    x = data / 255
    want = entry(model, x, y, seed=0)
    variants = [
        (data, y.int()),
        (x.numpy(), y.numpy()),
        (x.flip(0).numpy()[::-1], y.tolist()),
        (x.to(memory_format=torch.channels_last), nn.functional.one_hot(y, 10) * 0.9 + 0.01),
        (x.repeat_interleave(2, 3)[..., ::2], y.byte()),
        (x.clone().requires_grad_(), y[:, None]),
        (x.double(), y.float()),
    ]
    for images, labels in variants:
        assert torch.equal(entry(model, images, labels, seed=0).float(), want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_models_and_images_of_any_precision_are_attacked_within_the_ball(dtype):
    weight, x = torch.randn(2, 16).to(dtype), interior(3, 16).to(dtype)
    z = fr.pgd(linear(weight), x, [0, 0, 0], fr.Linf(0.013), keep="last")
    torch.testing.assert_close(
        z.float(), x.float() + 0.013 * (weight[1] - weight[0]).sign().float()
    )


def test_compiled_models_are_searched_as_written(case):
    model, x, y = case
    want = fr.variation_pair(model, x, ATTACK, layer="layer1", seed=0)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    torch.testing.assert_close(fr.variation_pair(compiled, x, ATTACK, layer="layer1", seed=0), want)
    assert fr.Variation(ATTACK, layer="layer1")(compiled, x, y) > 0


def test_a_distributed_model_is_searched_inside_its_wrapper(case):
    model, x, y = case
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrap = nn.parallel.DistributedDataParallel
        assert torch.equal(ATTACK(wrap(model), x, y, seed=0), ATTACK(model, x, y, seed=0))
        with pytest.raises(TypeError, match="inside the Classifier"):
            fr.AT(THREAT)(wrap(fr.Classifier(model)), x, y)
    finally:
        torch.distributed.destroy_process_group()


@over(SEARCHES)
def test_a_model_that_squeezes_works_on_one_image(entry, backend):
    layers = {"conv": nn.Conv2d(3, 4, 8), "head": nn.Linear(4, 3)}
    squeezes = Function(lambda m, x: m.head(m.conv(x).squeeze()), **layers)
    flattens = Function(lambda m, x: m.head(m.conv(x).flatten(1)), **layers)
    x = interior(1, 3, 8, 8)
    y = flattens(x).argmax(1)
    torch.testing.assert_close(entry(squeezes, x, y, seed=0), entry(flattens, x, y, seed=0))


@over(SEARCHES)
@pytest.mark.filterwarnings("ignore")
def test_buffers_that_move_in_eval_mode_are_put_back(entry):
    def observe(m, x):
        m.peak.copy_(m.peak.maximum(x.detach().max()))
        m.total = m.total + 1
        return m.head(x)

    model = Function(
        observe,
        head=nn.Linear(4, 2),
        peak=nn.Buffer(torch.zeros(())),
        total=nn.Buffer(torch.zeros(())),
    )
    entry(model, interior(3, 4), [0, 1, 0])
    assert (model.peak, model.total) == (0, 0)


def test_a_classifier_and_soft_labels_made_in_inference_mode_work(case):
    model, x, y = case

    def attack():
        classifier = fr.Classifier(model, mean=[0.5] * 3, std=[0.2] * 3, data="pixels")
        return ATTACK(classifier, x, nn.functional.one_hot(y, 10).float(), seed=0)

    with torch.inference_mode():
        got = attack()
    assert torch.equal(got, attack())


def test_named_logits_are_found_and_ambiguous_ones_are_asked_for(case, backend):
    model, x, y = case
    want, output = ATTACK(model, x, y, seed=0), namedtuple("Output", "extra logits")

    def returning(pack):
        return Function(lambda m, x: pack(m.inner(x)), inner=model)

    pair = returning(lambda z: (-z, z))
    for wrapped in (
        returning(lambda z: {"logits": z}),
        returning(lambda z: output(-z, z)),
        fr.Classifier(pair, logits=1),
    ):
        assert torch.equal(ATTACK(wrapped, x, y, seed=0), want)
    with pytest.raises(TypeError, match="logits="):
        ATTACK(pair, x, y)


# CW2 works on atanh of the pixels, which magnifies their rounding at 0 and 1.
@over({name: entry for name, entry in SEARCHES.items() if name != "cw2"})
def test_normalisation_gives_one_answer_wherever_it_is(entry, case, backend):
    model, x, _ = case
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.25, 0.3]]).view(2, 3, 1, 1)
    inside = Function(lambda m, x: m.inner((x - mean) / std), inner=model)
    y = inside(x).argmax(1)
    want = entry(inside, x, y, seed=0)
    on_pixels = fr.Classifier(model, mean=mean, std=std, data="pixels")
    on_normalized = fr.Classifier(model, mean=mean.flatten().tolist(), std=std, data="normalized")
    torch.testing.assert_close(entry(on_pixels, x, y, seed=0), want)
    torch.testing.assert_close(
        entry(on_normalized, (x - mean) / std, y, seed=0), (want - mean) / std
    )
    torch.testing.assert_close(on_pixels(x), on_normalized((x - mean) / std))


def test_a_normalisation_must_be_declared_in_full(case):
    model, x, y = case
    with pytest.raises(ValueError, match="data='pixels'"):
        fr.Classifier(model, mean=0.5, std=0.2)
    with pytest.raises(ValueError, match="both mean and std"):
        fr.Classifier(model, data="normalized")
    with pytest.raises(ValueError, match="divide by 255"):
        fr.Classifier(model, mean=125, std=63, data="pixels")
    with pytest.raises(ValueError, match="once mean and std are undone"):
        ATTACK(fr.Classifier(model, mean=0.5, std=0.5, data="normalized"), (x - 0.5) / 0.2, y)
    model.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.2,) * 3}
    with pytest.raises(ValueError, match=r"Classifier\(model, mean=\(0.5"):
        ATTACK(model, x, y)


@over(ENTRIES)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x * 255, r"span \[0, 255\].*divide by 255"),
        (lambda x: (x - 0.5) / 0.25, r"span \[-2, 2\].*Classifier"),
        (lambda x: x.index_fill(0, torch.tensor([4]), torch.nan), "NaN"),
        (lambda x: x.permute(0, 2, 3, 1), r"8, 8, 3\).*NHWC"),
        (lambda x: x[:0], "at least one image"),
        (lambda x: x.long(), "torch.int64"),
    ],
)
def test_bad_images_are_refused_with_the_cause(entry, spoil, message, case):
    model, x, y = case
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        entry(model, spoil(x), y)
    assert_unchanged(model, before)


@over(LABELLED)
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2, 3, 4, 5, 10], r"span \[1, 10\].*10 classes"),
        ([0, 0, 0, 0, 0, -1], r"span \[-1, 0\]"),
        ([0, 1], r"6 images.*\(2,\)"),
        ([0.5] * 6, "class indices"),
        ([[1.0] * 10] * 6, "probabilities"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(entry, labels, message, case):
    with pytest.raises(ValueError, match=message):
        entry(*case[:2], torch.tensor(labels))


@over(LABELLED)
def test_a_single_logit_is_refused(entry):
    with pytest.raises(ValueError, match="single binary logit"):
        entry(linear(torch.randn(1, 4)), interior(2, 4), torch.tensor([0, 1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threat": 8 / 255}, "Expected a threat"),
        ({"threat": fr.Linf}, "Expected a threat"),
        ({"steps": 0}, "steps must be"),
        ({"restarts": 1.5}, "restarts must be"),
        ({"step_size": -1}, "step_size must be"),
        ({"step_size": 0}, "would not move"),
        ({"keep": "bset"}, "Did you mean 'best'"),
        ({"target": 10}, "targets span"),
        ({"seed": -1}, "seed must be"),
        ({"threat": ATTACK, "steps": 5}, "already configured"),
    ],
)
def test_bad_settings_are_refused(settings, message, case):
    with pytest.raises((ValueError, TypeError), match=message):
        fr.pgd(*case, **{"threat": THREAT} | settings)


def test_a_deleted_model_is_freed(fast, device):
    model = small_resnet().to(device)
    for _ in range(2):
        fr.ATVR(ATTACK, lam=1, layer="layer1")(model, interior(4, 3, 8, 8), [0, 1, 2, 3])
    references = [
        weakref.ref(model),
        weakref.ref(model.conv1.weight),
        weakref.ref(model.conv1.weight.untyped_storage()),
    ]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_importing_changes_no_global_setting_and_works_without_the_extension():
    script = """
import logging, sys, warnings, torch
sys.modules["_fastrobust_C"] = None
def settings():
    threads, seed = torch.get_num_threads(), torch.initial_seed()
    return threads, seed, torch.backends.cudnn.benchmark, logging.root.level
before = settings()
import fastrobust as fr
model, x = torch.nn.Linear(4, 2), torch.full((3, 4), 0.5)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        z = fr.pgd(model, x, [0, 0, 0], fr.Linf(0.1))
torch.testing.assert_close(z, x + 0.1 * (model.weight[1] - model.weight[0]).sign().detach())
assert len(caught) == 1 and "C++ compiler" in str(caught[0].message), caught
assert settings() == before and "torch._dynamo" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
