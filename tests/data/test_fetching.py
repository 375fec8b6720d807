import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from accelerate_template.data.loader import Fetcher, LoaderSettings

TABLE = datasets.Dataset.from_dict({"x": np.arange(60.0).reshape(20, 3), "y": range(20), "name": list("ab" * 10)})


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)[0].sum()


def jitter(rows):
    return {"x": [torch.tensor(x) + torch.randn(3) for x in rows["x"]]}


class RarelyRandom(list):
    def __getitem__(self, index):
        return torch.rand(()) if index == 13 else torch.tensor(0.0)


def fetch(dataset, indices, micro_batch_size=None, collate=None):
    settings = LoaderSettings(0, "train", len(indices), micro_batch_size)
    return [part.data for part in Fetcher(dataset, settings, collate).fetch((0, np.array(indices))).parts]


@pytest.mark.parametrize("collate", [None, default_collate])
@pytest.mark.parametrize("is_subset", [False, True])
@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.randn(20, 3), torch.arange(20)),
        Doubled(torch.randn(20, 3)),
        *(TABLE.with_format(kind) for kind in (None, "torch", "numpy")),
        TABLE.with_transform(lambda rows: {"y": torch.tensor(rows["y"]) * 2}),
    ],
)
def test_a_batch_is_the_one_that_torchs_loader_makes(dataset, is_subset, collate):
    dataset = Subset(Subset(dataset, range(19, -1, -1)), [9, 3, 5, 7, 1]) if is_subset else dataset
    (ours,), (theirs,) = fetch(dataset, [3, 0, 4], collate=collate), DataLoader(dataset, 3, sampler=[3, 0, 4])
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.pop("name", None) == theirs.pop("name", None)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dataset", [TABLE.with_transform(jitter), Subset(TABLE.with_transform(jitter), range(16)), RarelyRandom(range(20))]
)
def test_what_an_example_draws_does_not_depend_on_the_others_in_its_micro_batch(dataset):
    def joined(size):
        return torch.cat([data["x"] if isinstance(data, dict) else data for data in fetch(dataset, range(16), size)])

    assert joined(None).equal(joined(4)) and joined(None).equal(joined(1)) and joined(None).frac().any()
