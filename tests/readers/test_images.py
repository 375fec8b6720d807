import json

import datasets
import numpy as np
import pytest
from PIL import Image

from accelerate_template import load_config
from accelerate_template.readers import images
from accelerate_template.task import build_task

GREY = {"size": 2, "channels": 1, "classes": [], "ground": "white"}


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), "gray").save(root / name, "JPEG" if name.endswith("jfif") else None)
    return str(root)


def classes_of(path, *settings):
    return images.survey(load_config(["configs/image.yaml"], [f"data.path={path}", *settings]), None)["classes"]


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("clear.png", np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]] * 2, np.uint8)),
        ("grey-and-clear.png", np.array([[[0, 255], [0, 0]]] * 2, np.uint8)),
        ("deep.png", np.array([[0, 65535]] * 2, np.uint16)),
        ("whole.tif", np.array([[0, 255]] * 2, np.int32)),
        ("float.tif", np.array([[0, 1]] * 2, np.float32)),
        ("overshot.tif", np.array([[-0.01, 1.02]] * 2, np.float32)),
    ],
)
def test_a_picture_is_read_as_a_viewer_shows_it(name, pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    assert images.load_images(str(tmp_path), "label", GREY)[0].tolist() == [[[[0, 255], [0, 255]]]]


def test_what_is_read_and_what_is_skipped_is_counted(tmp_path, capsys):
    (tmp_path / "film.mp4").touch()
    assert len(images.load_images(folder_of(tmp_path, "a/1.jfif", "a/2.avif", "b/3.PNG"), "label", GREY)[0]) == 3
    assert "3 files are read, and 1 skipped, such as film.mp4" in capsys.readouterr().out


@pytest.mark.parametrize(
    "names",
    [
        ["cat/2023/a.png", "dog/2024/a.png"],
        ["cat/2023/a.png", "cat/2024/a.png", "dog/2023/a.png", "dog/b.png"],
        ["2023/cat/a.png", "2024/dog/a.png"],
        ["all/cat/tabby/a.png", "all/cat/manx/a.png", "all/dog/pug/a.png"],
        ["north/cat/a.png", "north/dog/a.png", "south/cat/a.png"],
        ["train/cat/a.png", "train/dog/a.png", "test/cow/a.png"],
        ["training_set/cat/a.png", "training_set/dog/a.png", "seg_test/cow/a.png"],
        ["train/cat/a.png", "train/dog/a.png", "test/a.png"],
        ["cat/a.png", "dog/a.png", "preview.png"],
    ],
)
def test_the_classes_are_the_folders_that_a_person_would_name(names, tmp_path, capsys):
    assert classes_of(folder_of(tmp_path, *names)) == ["cat", "dog"]
    assert ("are kept apart" in capsys.readouterr().out) == ("test" in names[-1])


def test_another_level_can_be_chosen_and_a_runs_classes_decide(tmp_path):
    path = folder_of(tmp_path, "cat/2023/a.png", "dog/2024/a.png")
    assert classes_of(path, "data.target=folder2") == ["2023", "2024"]
    assert images.load_images(path, "label", GREY | {"classes": ["2023", "2024"]})[1] == ["2023", "2024"]
    task = build_task(load_config(["configs/image.yaml"], [f"data.path={path}", "data.target=folder2"])).eval()
    task.predict(folder_of(tmp_path / "new", "a.png"), tmp_path / "out.csv")
    assert "a.png,202" in (tmp_path / "out.csv").read_text()


def test_a_label_of_minus_one_is_none(tmp_path):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b", "c"]))
    columns = {"image": [Image.new("L", (2, 2))] * 3, "label": [0, -1, 1]}
    datasets.Dataset.from_dict(columns, features).save_to_disk(tmp_path)
    config = load_config(["configs/image.yaml"], [f"data.path={tmp_path}", f"data.val_path={tmp_path}"])
    assert (assets := images.survey(config, None))["classes"] == ["a", "b"]
    assert images.load_split(config, "train", assets)[2].tolist() == [0, 2]


def test_renamed_files_get_their_new_names(tmp_path):
    images.load_images(folder_of(tmp_path, "old.png"), "label", GREY)
    (tmp_path / "old.png").rename(tmp_path / "new.png")
    assert images.load_images(str(tmp_path), "label", GREY)[2] == [str(tmp_path / "new.png")]


def test_a_wide_picture_is_scaled_whole(tmp_path):
    for label, columns in [("left", slice(4)), ("right", slice(-4, None))]:
        (pixels := np.zeros((16, 32), np.uint8))[:, columns] = 255
        (tmp_path / label).mkdir()
        Image.fromarray(pixels).save(tmp_path / label / "0.png")
    config = load_config(["configs/image.yaml"], [f"data.path={tmp_path}"])
    (left, right), *_ = images.load_images(str(tmp_path), None, images.survey(config, None))
    assert left[0, :, 0].min() == right[0, :, -1].min() == 255
    assert not images.load_images(str(tmp_path), None, images.survey(config, None, crop=True))[0].any()


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_metadata_file_gives_the_labels(name, tmp_path):
    labels = {f"{('monday', 'friday', 'sunday')[n % 3]}/{n}.png": ("dark", "light")[n % 2] for n in range(6)}
    for file, label in labels.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), 255 * (label == "light")).save(tmp_path / file)
    as_json = [json.dumps({"file_name": file, "label": label}) for file, label in labels.items()]
    (tmp_path / name).write_text(
        "\n".join(as_json if "json" in name else ["File_Name;Label", *map(";".join, labels.items())])
    )
    assets = images.survey(load_config(["configs/image.yaml"], [f"data.path={tmp_path}"]), None)
    pixels, found, _ = images.load_images(str(tmp_path), "label", assets)
    assert assets["classes"] == ["dark", "light"] and found == ["light" if each.any() else "dark" for each in pixels]
