"""The best score of a run so far, and which way is better."""

import math
import re
from collections.abc import Collection
from typing import Any

from ..console import note
from ..errors import UserError, did_you_mean

LOWER = "bpb bpc brier cer distance ece fid kid kl lpips mae mape mse nll perplexity ppl regret rmse wer"
HIGHER = """acc accuracy ap auc auprc auroc bleu dice f1 iou map mcc miou mrr ndcg precision psnr r2 recall return
reward rouge ssim success"""
LIKELY_HIGHER = re.compile(r"acc|auc|auroc|f1|r2|precision|recall|iou|psnr|bleu|reward|score")


def known_direction(metric: str) -> bool | None:
    """Tells whether higher is better, if the metric's name leaves no doubt."""
    spellings = set(re.split(r"[^a-z\d]+", metric.lower()))
    words = spellings | {word.rstrip("0123456789") for word in spellings}  # as in mAP50
    if words & {"neg", "negative", "minus", "gap", "drop", "std"}:
        return None
    if words & {"loss", "error", "err"}:
        return False
    is_lower, is_higher = bool(words & set(LOWER.split())), bool(words & set(HIGHER.split()))
    return is_higher if is_lower != is_higher else None


def higher_is_better(metric: str, mode: str) -> bool:
    if mode in ("min", "max"):
        return mode == "max"
    if (known := known_direction(metric)) is not None:
        return known
    return bool(LIKELY_HIGHER.search(metric)) and not re.search("loss|error", metric)


class BestScore:
    """The best value of a metric, and how many evaluations have not beaten it.

    Values are of `sample` examples or of all, from the `data` with that checksum. Only their like are compared.
    """

    def __init__(
        self, metric: str | None, mode: str, patience: int | None, sample: int | None = None, data: str | None = None
    ) -> None:
        self.metric, self.patience, self.sample, self.data = metric, patience, sample, data
        self.earlier_data = data  # for a saved state that does not name its own
        self.higher = higher_is_better(metric or "", mode)
        self.value: float | None = None
        self.step = self.stale = 0

    def forget(self) -> None:
        self.value, self.step, self.stale = None, 0, 0

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def require_among(self, known: Collection[str]) -> None:
        if self.metric and self.metric not in known:
            raise UserError(f"checkpoint.best_metric: there is no {self.metric}{did_you_mean(self.metric, known)}")

    def update(self, metrics: dict[str, Any], step: int) -> bool:
        """Takes an evaluation's metrics, and tells whether they are a new best."""
        if not self.metric:
            return False
        self.require_among(metrics)
        value = metrics[self.metric]
        is_better = self.value is None or (value > self.value if self.higher else value < self.value)
        if math.isfinite(value) and is_better:
            self.value, self.step, self.stale = value, step, 0
            return True
        self.stale += 1
        return False

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("metric", "higher", "sample", "data", "value", "step", "stale")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_same_data = self.data in (None, state["data"] or self.earlier_data)
        if state["step"] and not is_same_data:
            note("the validation data is not the earlier one, so the search for the best score starts again")
        if is_same_data and all(state[name] == getattr(self, name) for name in ("metric", "higher", "sample")):
            self.value, self.step, self.stale = state["value"], state["step"], state["stale"]
