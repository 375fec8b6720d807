"""What else the server does once, before it forks the tests' launches. It must not import the package `tests`."""

import chardet  # noqa: F401
import s3fs  # noqa: F401
import transformers.models.gpt2.modeling_gpt2
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("gpt2")  # its first call compiles a thousand patterns
