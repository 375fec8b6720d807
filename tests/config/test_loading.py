import pytest

from tests.launching import script

from accelerate_template import UserError, load_config, save_config
from accelerate_template.config.loading import flatten

SIZED = ["model._target_=tests.config.test_loading.sized", "model.sizes=[16,16,16]"]


def test_files_are_laid_over_the_default_in_order_and_overrides_over_them(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\noptim: {lr: 1e-4}\nlog: {every: 3}")
    (tmp_path / "b.yaml").write_text("seed: 2\nlog: {every: 4}\ndata:\n")
    config = load_config([tmp_path / "a.yaml", tmp_path / "b.yaml"], ["seed=3"])
    assert (config.seed, config.log.every, config.optim["lr"], config.data.target) == (3, 4, 1e-4, "label")


def test_a_new_target_starts_its_section_afresh():
    config = load_config(overrides=["optim.momentum=0.9", "optim._target_=torch.optim.SGD"])
    assert config.optim == {"_target_": "torch.optim.SGD", "momentum": 0.9}


def test_the_budget_set_last_wins():
    train = load_config(overrides=["train.epochs=2", "train.time=1h30m"]).train
    assert (train.steps, train.epochs, train.time) == (None, None, 5400)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.steps=1e5", 100000),
        ("model.dropout=0", 0.0),
        ("data.target=no", "no"),
        ("data.target=007", "007"),
        ("data.path=a: b, #c", "a: b, #c"),
        ("ema.decay=null", None),
        ("optim.betas=[0.9,0.95]", [0.9, 0.95]),
    ],
)
def test_a_value_is_what_was_meant_and_survives_saving(override, expected, tmp_path):
    config = load_config(overrides=[override])
    found = flatten(config.model_dump())[override.partition("=")[0]]
    assert found == expected and type(found) is type(expected)
    save_config(config, tmp_path)
    assert load_config([tmp_path / "config.yaml"]) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.learning_rat=1", "unknown key optim.learning_rat; did you mean optim.lr"),
        ("batch_size=8", "did you mean train.batch_size"),
        ("model.widht=8", "did you mean model.width"),
        ("task.kinds=auto", "did you mean task.kind"),
        ("train.steps=true", "train.steps should not be true"),
        ("train.steps=2.5", "train.steps"),
        ("train.batch_size=0", "train.batch_size"),
        ("optim.lr=fast", "optim.lr"),
        ("clip.mode=off", "clip.mode"),
        ("run.time_limit=soon", "90s"),
        ("model._target_=no.where", "model._target_"),
        ("train=5", "train is a section"),
        ("seed", "expected key=value"),
    ],
)
def test_a_mistake_names_its_key(override, message):
    with pytest.raises(UserError, match=message):
        load_config(overrides=[override])


def test_a_typo_in_a_file_names_the_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("trian:\n  steps: 5")
    with pytest.raises(UserError, match="mine.yaml: unknown key trian.steps; did you mean train.steps"):
        load_config([tmp_path / "mine.yaml"])


def test_help_lists_every_key_with_its_default():
    shown = script("train.py", "--help").ok().out
    assert all(f"  {key}=" in shown for key in flatten(load_config().model_dump()))
    assert "train.batch_size=64" in shown and "Examples in one update" in shown


@pytest.mark.parametrize("key", ["model.sizes.1", "model.sizes[1]", "model.sizes.-2"])
def test_an_index_sets_one_item_of_a_list(key):
    assert load_config(overrides=[*SIZED, f"{key}=64"]).model["sizes"] == [16, 64, 16]


@pytest.mark.parametrize("override", ["model.sizes.3=1", "model.sizes.first=1", "optim.betas.1=0.9"])
def test_an_item_that_is_not_there_is_refused(override):
    with pytest.raises(UserError, match="past the end|give all of it"):
        load_config(overrides=[*SIZED, override])


@pytest.mark.parametrize(
    ("text", "advice"), [("None", "null"), ("off", "true or false"), ("(1,2)", "[a,b]"), ("'None'", ""), ("none", "")]
)
def test_text_that_looks_like_something_else_gets_a_warning(text, advice, capsys):
    assert load_config(overrides=[*SIZED, f"model.act={text}"]).model["act"] == text.strip("'")
    told = capsys.readouterr().err
    assert advice in told and bool(told) == bool(advice)


def test_numbers_are_text_as_typed_where_text_is_wanted(tmp_path):
    (tmp_path / "a.yaml").write_text("wandb: {project: 1.50}")
    config = load_config([tmp_path / "a.yaml"], ["eval.splits=[2024,007]"])
    assert (config.wandb.project, config.eval.splits) == ("1.50", ["2024", "007"])


def test_a_long_value_under_many_aliases_gets_a_short_error(tmp_path):
    (tmp_path / "a.yaml").write_text(f"seed: [&a {'x' * 100_000}{', *a' * 3000}]")
    with pytest.raises(UserError, match="with aliases expanded") as caught:
        load_config([tmp_path / "a.yaml"])
    assert len(str(caught.value)) < 500


def sized(sizes=(8, 8), act=None):
    """A model's arguments without annotations."""
