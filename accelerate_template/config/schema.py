"""Every key that the loop reads, with its type, default and meaning."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
BUDGETS = ("steps", "epochs", "time", "rollouts")
# The keys that a launch may change, as they leave the result alone.
FREE_KEYS = (
    *("run.", "log.", "eval.", "checkpoint.", "wandb.", "distributed."),
    *("data.workers", "data.worker_start", "data.test_path", "train.micro_batch_size", "train.compile"),
    *("data.max_bad_examples", "train.micro_batch_tokens"),
)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"(\d+(\.\d+)? ?[smhd] ?)+", value):
        raise ValueError("should be a duration such as 90s, 20m or 1h30m")
    return sum(float(number) * UNITS[unit] for number, unit in re.findall(r"([\d.]+) ?([smhd])", value))


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


class Section(BaseModel):
    """A frozen group of keys that refuses unknown ones. A task's own `Config` is one too."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and not {bool, Any} & {kind, *get_args(kind)}:
            raise ValueError("should not be true or false")
        return value


class Run(Section):
    dir: str | None = Field(None, description="A folder or a URL; the same command continues it. Unset: new, in runs/.")
    time_limit: Seconds | None = Field(None, description="Save and stop this launch after so long: 90s, 20m, 4h.")
    allow_changes: bool = Field(False, description="Continue a run although its config or its data changed.")
    branch_from: str | None = Field(None, description="A checkpoint folder. A new run goes on from its whole state.")
    replay: int | None = Field(None, ge=1, description="Repeat this step of the run in run.dir, and look into it.")


class Data(Section):
    path: str | None = Field(
        None, description="The data, which the task reads: a file, folder or glob, or a URL of one."
    )
    target: str = Field("label", description="The column to predict.")
    val_path: str | None = Field(None, description="Validation data. Unset: a part of data.path is held out.")
    test_path: str | None = Field(None, description="The data of the split `test`.")
    val_fraction: float = Field(0.2, gt=0, lt=1, description="The share to hold out.")
    workers: int = Field(0, ge=0, description="Loader processes for each rank.")
    worker_start: Literal["auto", "fork", "spawn"] = Field("auto", description="auto forks on Linux, else it spawns.")
    streaming: bool = Field(False, description="Read the training data as it is needed, without preparing it.")
    shuffle_buffer: int = Field(10_000, ge=2, description="Examples of a stream that are shuffled at a time, in all.")
    lanes: int | None = Field(
        None, ge=1, description="The most readers of Shards that read nothing twice. Unset: as fits."
    )
    max_bad_examples: int = Field(0, ge=0, description="Leave out so many training examples that raise.")


class Train(Section):
    steps: int | None = Field(
        None, ge=1, le=10**12, description="Global batches. Of the four budgets, the last set wins."
    )
    epochs: float | None = Field(None, gt=0, le=10**9, description="Passes over the training data.")
    time: Seconds | None = Field(None, description="Training time over all launches; it drives the schedules.")
    rollouts: int | None = Field(None, ge=1, le=10**12, description="Rollouts, if the training data is `Rollouts`.")
    batch_size: int = Field(64, ge=1, le=10**7, description="Examples in one update, over all processes.")
    micro_batch_size: Annotated[int, Field(ge=1)] | Literal["auto"] | None = Field(
        None, description="The most examples in one forward pass. auto halves it when memory runs out."
    )
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="The most in one pass, as examples times the longest."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field("auto", description="auto is the device's best.")
    compile: bool = Field(False, description="Use torch.compile.")
    deterministic: bool = Field(False, description="Repeatable GPU kernels, for an exact resume on a GPU.")
    tf32: bool = Field(True, description="Let NVIDIA GPUs use TF32 for fp32 matrix products.")
    patience: int | None = Field(None, ge=1, description="Finish after so many evaluations without a new best.")
    max_bad_steps: int = Field(10, ge=1, description="Fail after so many non-finite steps in a row.")
    init_from: str | None = Field(None, description="Start from the weights of this run folder or checkpoint.")
    decay_all: bool = Field(False, description="Weight decay on biases and norm weights too, as in plain torch.")
    overfit: bool = Field(False, description="Instead of training, check that the task can learn one batch.")

    @field_validator("micro_batch_size", mode="wrap")
    @classmethod
    def _is_a_size(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:  # which would have a message for each member of the union
            raise ValueError("should be a whole number from 1, or auto") from None

    @property
    def micro_batch_limit(self) -> int | None:
        """A launch replaces auto by the size that its run has come to, if it has had to halve."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if not (self.steps or self.epochs or self.time or self.rollouts):
            raise ValueError("needs one of train.steps, train.epochs, train.time and train.rollouts")
        return self


class Schedule(Section):
    kind: Literal["cosine", "linear", "constant", "wsd", "none"] = Field(
        "cosine",
        description="The rate after warmup. wsd is flat, then falls. Unset, it is none if the task has a scheduler.",
    )
    warmup: float = Field(0.05, ge=0, description="Below 1, a share of training; from 1, steps or train.rollouts.")
    decay: float = Field(0.3, ge=0, le=1, description="For wsd, the share of training in which the rate falls.")
    floor: float = Field(0.0, ge=0, le=1, description="The last rate, as a share of the peak.")


class Clip(Section):
    mode: Literal["auto", "norm", "none"] = Field("auto", description="AutoClip, a fixed norm, or no clipping.")
    percentile: float = Field(99, ge=0, le=100, description="For auto, the percentile of past norms to clip to.")
    history: int = Field(1_000_000, ge=10, description="For auto, how many past norms count.")
    max_norm: float = Field(1.0, gt=0, description="For norm, the threshold.")


class Ema(Section):
    decay: float | None = Field(None, ge=0, lt=1, description="The decay of the weights' average; null turns it off.")
    schedule: Literal["constant", "warmup", "cosine"] = Field("warmup", description="How the decay changes.")


class Eval(Section):
    every: int = Field(200, ge=1, description="Steps between evaluations.")
    splits: list[str] = Field(["val"], description="What to evaluate on: [val,test], or [] for no validation.")
    batch_size: int | None = Field(None, ge=1, description="Examples at once, over all processes. Unset: as training.")
    max_examples: int | None = Field(None, ge=1, description="Evaluations before the last use a sample of so many.")

    @field_validator("splits")
    @classmethod
    def _has_names_of_its_own(cls, splits: list[str]) -> list[str]:
        for name in splits:
            if name in ("train", "speed", "memory", "layers") or name.endswith("_ema") or splits.count(name) > 1:
                raise ValueError(f"cannot have {name}, as other metrics are logged under that name")
        return splits


class Checkpoint(Section):
    every: int = Field(500, ge=1, description="Steps between checkpoints.")
    every_time: Seconds | None = Field(900, description="Also save after so much wall time: 90s, 30m, 2h.")
    keep_every: int | None = Field(None, ge=1, description="Also save at multiples of this, and never remove those.")
    keep: int = Field(2, ge=1, description="How many of the newest to keep.")
    best_metric: str | None = Field("val/loss", description="Also keep the best checkpoint by this metric.")
    best_mode: Literal["auto", "min", "max"] = Field("auto", description="auto goes by the metric's name.")


class Log(Section):
    every: int = Field(10, ge=1, description="Steps between lines of metrics.jsonl.")
    layers: bool = Field(False, description="Also log each module's gradient norm and weight norm.")
    profile: int = Field(0, ge=0, description="Write a profiler trace of so many steps into the run folder.")
    trackers: list[str] = Field([], description="More of Accelerate's trackers, such as [tensorboard].")
    private_text: bool = Field(False, description="Also give trackers the text that may quote your data.")


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = Field("auto", description="auto is online with a login.")
    project: str | None = Field(None, description="The wandb project.")
    entity: str | None = Field(None, description="The wandb user or team.")


class Distributed(Section):
    timeout: Seconds = Field(600, description="How long to wait for another process.")
    overlap: Literal["auto"] | bool = Field(
        "auto", description="Sum gradients during the backward pass, by torch's DDP. auto does so above 25 MB of them."
    )
    reduce_dtype: Literal["fp32", "bf16"] = Field("fp32", description="bf16 halves the gradients' traffic.")
    fsdp: bool = Field(False, description="Shard the model, as accelerate_configs/fsdp.yaml does.")
    replicas: int = Field(1, ge=1, description="Under FSDP, so many groups of processes each shard one copy.")
    activation_checkpointing: bool = Field(False, description="Recompute each block in the backward pass.")
    find_unused_parameters: bool = Field(False, description="For FSDP, if processes use different parameters.")


@dataclass
class HoldOut:
    """Which examples a run holds out. It is chosen when the data is first split, and kept in task.json."""

    seed: int
    fraction: float
    by: Literal["inputs", "row", "end", "shuffle"] | None = None  # the last is how runs up to format 3 split
    threshold: int | None = None  # of the examples' keys
    follows_rows: bool = False  # it still holds when the data changes
    obstacle: str = ""  # why nothing of data.path can be held out

    @property
    def is_legacy(self) -> bool:
        """Tells whether the run reads its data as the releases up to 0.3 did."""
        return self.by == "shuffle"


class Config(Section):
    seed: int = Field(0, ge=0, description="Everything random follows from it.")
    run: Run = Run()
    task: dict[str, Any] = Field(description="The task class.")
    model: dict[str, Any] = Field(description="Any nn.Module; the other keys are its arguments.")
    data: Data = Data()
    optim: dict[str, Any] = Field(
        description="A torch optimizer that needs no closure; the other keys are its arguments."
    )
    train: Train
    schedule: Schedule = Schedule()
    clip: Clip = Clip()
    ema: Ema = Ema()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    wandb: Wandb = Wandb()
    distributed: Distributed = Distributed()
    _hold_out: HoldOut | None = None

    @property
    def hold_out(self) -> HoldOut:
        """That of the run or the task whose config this is, or else a new one."""
        return self._hold_out or HoldOut(self.seed, self.data.val_fraction)

    def with_hold_out(self, hold_out: HoldOut) -> Self:
        config = self.model_copy()
        config._hold_out = hold_out
        return config

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.train.time and self.schedule.warmup >= 1:
            raise ValueError("with train.time, schedule.warmup must be a share below 1")
        if self.train.patience and not (self.checkpoint.best_metric and self.eval.splits):
            raise ValueError("train.patience needs checkpoint.best_metric, and a split in eval.splits")
        return self
