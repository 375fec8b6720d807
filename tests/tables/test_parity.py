"""The default config is level with scikit-learn's linear model and MLP, on the same splits of its tables."""

import numpy as np
import pytest
from sklearn import datasets, linear_model, neural_network, pipeline, preprocessing

from tests.launching import summary, train

from accelerate_template import load_task, split_mask
from accelerate_template.tables.encoding import input_digests
from accelerate_template.tables.reading import Table


def held_rows(task):
    return split_mask(task.config, "val", input_digests(Table(task.config.data.path, ["target"]), task.assets))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("rows", [None, 40])
@pytest.mark.parametrize("name", ["breast_cancer", "wine", "diabetes"])
def test_the_default_config_is_level_with_scikit_learn(name, rows, tmp_path):
    table, is_regression = getattr(datasets, f"load_{name}")(as_frame=True), name == "diabetes"
    frame = table.frame.sample(rows, random_state=0) if rows else table.frame
    frame.to_csv(tmp_path / "table.csv", index=False)
    x, y, scores = frame.drop(columns="target").values, frame.target.values, []
    peers = [linear_model.LogisticRegression(), neural_network.MLPClassifier(max_iter=1000, random_state=0)]
    if is_regression:
        peers = [linear_model.LinearRegression(), neural_network.MLPRegressor(max_iter=2000, random_state=0)]
    for seed in range(3):
        train(
            run := tmp_path / str(seed), f"data.path={tmp_path / 'table.csv'}", "data.target=target", f"seed={seed}"
        ).ok()
        val = held_rows(load_task(run))
        fitted = [pipeline.make_pipeline(preprocessing.StandardScaler(), peer).fit(x[~val], y[~val]) for peer in peers]
        errors = [each.predict(x[val]) - y[val] for each in fitted]
        theirs = [np.mean(error**2 if is_regression else error == 0) for error in errors]
        scores.append([summary(run)["metrics"]["val/mse" if is_regression else "val/accuracy"], *theirs])
    ours, *theirs = np.mean(scores, 0)
    print(name, rows, ours, *theirs)
    assert (
        ours < min(theirs) * 1.05 if is_regression else ours > max(theirs) - (1 / 24 if rows else 0.02) - 1e-9
    )  # of 24, one row
