"""train.py with every dropout off. Its masks depend on the layout, and would hide whatever else does."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
    setattr(F, name, lambda input, *args, **kwargs: input)

attend, build_rnn = F.scaled_dot_product_attention, torch.nn.RNNBase.__init__


def attend_to_all(query, key, value, attn_mask=None, dropout_p=0.0, *args, **kwargs):
    return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)


def build_rnn_without(self, *args, **kwargs):
    build_rnn(self, *args, **kwargs)
    self.dropout = 0.0


F.scaled_dot_product_attention, torch.nn.RNNBase.__init__ = attend_to_all, build_rnn_without
runpy.run_path(str(Path(__file__).parents[1] / "train.py"), run_name="__main__")
