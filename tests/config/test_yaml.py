import pytest
from hypothesis import given
from hypothesis import strategies as st

from template import utils

from accelerate_template import UserError, load_config


def read(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return utils.load_config_from_yaml(tmp_path / "c.yaml")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


def test_scalars_read_as_people_mean_them(tmp_path):
    assert read(tmp_path, "") == {}
    found = read(tmp_path, "{a: 3e-4, b: no, c: 010, d: 1:30, e: true, f: null, g: '5', h: 10_000}")
    assert list(found.values()) == [0.0003, "no", 10, "1:30", True, None, "5", 10000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "line 2: the key a is repeated"),
        ("a: !!python/object/apply:print [1]", "not supported"),
        ("a: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a: &a [*a]", "nested too deeply"),
        (BOMB, "aliases expanded"),
        ("a: 1\n" * 100_000, "at most"),
        ("- a", "not a list"),
        ("a: [1", "line 1"),
    ],
    ids=range(8),
)
def test_bad_yaml_is_refused_with_its_cause(text, message, tmp_path):
    with pytest.raises(utils.UserError, match=message):
        read(tmp_path, text)


@pytest.mark.slow
@given(st.text() | st.sampled_from(["1e3", "null", "no", "010", "", "<<"]) | st.floats(allow_nan=False) | st.integers())
def test_a_saved_value_reads_back_the_same(tmp_path, value):
    utils.save_config({"key": value}, tmp_path)
    found = utils.load_config_from_yaml(tmp_path / "config.yaml")["key"]
    assert found == value and type(found) is type(value)


def test_conflict_marks_are_named_with_their_line(tmp_path):
    marks = ["<" * 7 + " ours", "seed: 1", "=" * 7, "seed: 2", ">" * 7 + " theirs"]
    (tmp_path / "mine.yaml").write_text("\n".join(["# mine", *marks]))
    with pytest.raises(UserError, match="line 2.*conflict marks"):
        load_config([tmp_path / "mine.yaml"])
