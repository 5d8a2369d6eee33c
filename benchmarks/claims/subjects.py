"""The check data's network and images, for the recipes here."""

from tests.check_data import load_check_data

IMAGES, NETWORKS = load_check_data()


def resnet32():
    return NETWORKS.load("resnet32-linf").requires_grad_()


def training():
    return tuple(t[:4096] for t in IMAGES.load("cifar10", "train"))


def larger():
    return tuple(t[:20_000] for t in IMAGES.load("cifar10", "train"))


def held_out():
    return IMAGES.load("cifar10", "test")
