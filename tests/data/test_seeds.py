import os
import random

import numpy as np
import torch

from template import utils


def test_seed_covers_three_generators_and_sets_the_flags():
    draws = []
    for deterministic in (True, False):
        utils.set_seed(3, deterministic=deterministic)
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
        assert torch.are_deterministic_algorithms_enabled() == deterministic != torch.backends.cudnn.benchmark
    assert draws[0] == draws[1] and "CUBLAS_WORKSPACE_CONFIG" in os.environ
