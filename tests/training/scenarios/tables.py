"""Data sets in pandas and in Hugging Face's datasets, which CI does not install."""

import pytest
import torch
from torch.utils.data import Dataset

from tests.training.scenarios.data import split, train, wrapped

COLUMNS = {"x": torch.linspace(0, 1, 256).view(64, 4).tolist(), "label": [0, 1] * 32}


class Rows(Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return torch.tensor(self.table["x"][index])


def shuffled(library, seed):
    module = pytest.importorskip(library)
    if library == "pandas":
        return module.DataFrame(COLUMNS).sample(frac=1, random_state=seed).reset_index(drop=True)
    grids = [[each] for each in COLUMNS["x"]]  # pandas makes no one array of such a column.
    rows = module.Dataset.from_dict(COLUMNS | {"grid": grids})
    rows = rows.cast_column("grid", module.Array2D((1, 4), "float32"))
    rows = rows.train_test_split(0.25, seed=seed)["train"]
    return rows.map(lambda row: row)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("library", ["pandas", "datasets"])
def test_table(library, seed):
    train(wrapped(), split(Rows(shuffled(library, seed))))
