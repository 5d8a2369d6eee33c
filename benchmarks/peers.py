"""Other libraries' attacks on a subject, as contenders. Those not installed are left out."""

import importlib.util
from functools import partial

from pyautoattack.autopgd_base import APGDAttack


def _installed(**makers):
    found = (name for name in makers if importlib.util.find_spec(name))
    return {name: makers[name](importlib.import_module(name)) for name in found}


def _foolbox(subject, make, **options):
    def contender(foolbox):
        wrapped = foolbox.PyTorchModel(subject.model, (0, 1), device=subject.x.device)
        return partial(make(foolbox.attacks).run, wrapped, subject.x, subject.y, **options)

    return contender


def pgd(subject, steps):
    model, x, y, balls = subject
    eps = balls["linf"].eps
    return _installed(
        torchattacks=lambda library: partial(library.PGD(model, eps, eps / 4, steps), x, y),
        foolbox=_foolbox(subject, lambda a: a.LinfPGD(rel_stepsize=0.25, steps=steps), epsilon=eps),
    )


def apgd(subject, steps):
    model, x, y, balls = subject
    eps = balls["linf"].eps
    original = APGDAttack(model, n_iter=steps, eps=eps, device=x.device)
    return {"pyautoattack": partial(original.perturb, x, y)} | _installed(
        torchattacks=lambda library: partial(library.APGD(model, eps=eps, steps=steps), x, y)
    )


def deepfool(subject, steps):
    """torchattacks has it only in l2. foolbox's is unbounded, and is clipped to the ball."""
    x, eps = subject.x, subject.balls["linf"].eps

    def contender(foolbox):
        run = _foolbox(subject, lambda a: a.LinfDeepFoolAttack(steps=steps))(foolbox)
        return lambda: x + (run() - x).clamp(-eps, eps)

    return _installed(foolbox=contender)


def carlini_wagner(subject, steps, rounds, lr):
    """torchattacks' has no search for its constant. foolbox's is weaker if it may stop early."""

    def make(attacks):
        return attacks.L2CarliniWagnerAttack(rounds, steps, lr, abort_early=False)

    def contender(foolbox):
        run = _foolbox(subject, make)(foolbox)
        # Where it fails it returns a black image, which is no break.
        return lambda: (z := run()).where(z.any((1, 2, 3), keepdim=True), subject.x)

    return _installed(foolbox=contender)
