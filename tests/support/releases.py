"""Where the released scripts are, and inputs for them."""

from tests.launching import ROOT

RELEASE = ROOT / "tests" / "releases" / "v0_1"


TRAIN = {"released": RELEASE / "scripts" / "train.py", "today's": ROOT / "train.py"}


INPUTS = {"default": "data/digits.csv", "finetune": "data/numbers.jsonl"}


def something_to_predict(config, folder):
    if config == "image":
        from PIL import Image

        Image.new("L", (24, 24)).save(folder / "input.png")
        return folder / "input.png"
    source = ROOT / INPUTS.get(config, folder / "text.txt")
    (folder / f"input{source.suffix}").write_text("".join(source.read_text().splitlines(True)[:3]))
    return folder / f"input{source.suffix}"
