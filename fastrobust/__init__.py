"""Train image classifiers to withstand attacks they never saw, and measure whether they do."""

from fastrobust import models, ops
from fastrobust.attacks.pgd import PGD, pgd
from fastrobust.attacks.variation import variation_pair
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.explain import explain
from fastrobust.engine.taps import input_of
from fastrobust.ops.backend import FallbackError, use_backend
from fastrobust.threats import L1, L2, Linf, Noise, Threat
