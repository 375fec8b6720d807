"""For tests of your own: `train(run, "key=value").ok()` launches train.py, and `curve(run)` reads its log."""

from accelerate_template.testing.launching import *  # noqa: F403

# tables: begin
TOY = "--config=tests/toy.yaml"
# tables: end
