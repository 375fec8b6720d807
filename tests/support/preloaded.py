"""For the process that launches are forked from, so that they need not each do this."""

import s3fs  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("gpt2")  # the first call compiles a thousand patterns
