"""The best score of a run so far, and which way a metric gets better."""

import math
import re
from collections.abc import Collection
from typing import Any

from ..utils import UserError
from ..utils.errors import did_you_mean

LOWER = "bpb bpc brier cer distance ece fid kid kl lpips mae mape mse nll perplexity ppl regret rmse wer"
HIGHER = """acc accuracy ap auc auprc auroc bleu dice f1 iou map mcc miou mrr ndcg precision psnr r2 recall return
reward rouge ssim success"""
LIKELY_HIGHER = re.compile(r"acc|auc|auroc|f1|r2|precision|recall|iou|psnr|bleu|reward|score")


def known_direction(metric: str) -> bool | None:
    """Whether higher is better, if the name leaves no doubt."""
    spellings = set(re.split(r"[^a-z\d]+", metric.lower()))
    words = spellings | {word.rstrip("0123456789") for word in spellings}  # as in mAP50
    if words & {"neg", "negative", "minus", "gap", "drop", "std"}:
        return None
    if words & {"loss", "error", "err"}:
        return False
    is_lower, is_higher = (not words.isdisjoint(names.split()) for names in (LOWER, HIGHER))
    return is_higher if is_lower != is_higher else None


def higher_is_better(metric: str, mode: str) -> bool:
    if mode in ("min", "max"):
        return mode == "max"
    if (known := known_direction(metric)) is not None:
        return known
    return bool(LIKELY_HIGHER.search(metric)) and not re.search("loss|error", metric)


class BestScore:
    """The best value of a metric, and how many evaluations have not beaten it."""

    def __init__(self, metric: str | None, mode: str, patience: int | None, sample: int | None = None) -> None:
        """Values are of `sample` examples, or of all."""
        self.metric, self.patience, self.sample = metric, patience, sample
        self.higher = higher_is_better(metric or "", mode)
        self.forget()

    def forget(self) -> None:
        self.value: float | None = None
        self.step = self.stale = 0

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def require_among(self, known: Collection[str]) -> None:
        if self.metric and self.metric not in known:
            raise UserError(f"checkpoint.best_metric: there is no {self.metric}{did_you_mean(self.metric, known)}")

    def update(self, metrics: dict[str, Any], step: int) -> bool:
        """Whether this is a new best."""
        if not self.metric:
            return False
        self.require_among(metrics)
        value = metrics[self.metric]
        if math.isfinite(value) and (self.value is None or (value > self.value if self.higher else value < self.value)):
            self.value, self.step, self.stale = value, step, 0
            return True
        self.stale += 1
        return False

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("metric", "higher", "sample", "value", "step", "stale")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A value is only compared with its like."""
        if (state["metric"], state["higher"], state.get("sample")) == (self.metric, self.higher, self.sample):
            vars(self).update(state)
