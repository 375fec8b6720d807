"""What else the server does once, before it forks the tests' launches. It must not import `tests` or `template`."""

from pathlib import Path

import chardet  # noqa: F401
import s3fs  # noqa: F401
import transformers.models.gpt2.modeling_gpt2
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from accelerate_template.log.code import KEPT_FILES
from accelerate_template.redaction import has_the_form_of_a_secret

get_checkpoint_conversion_mapping("gpt2")  # its first call compiles a thousand patterns
for pattern in [*KEPT_FILES, "template/**/*.py"]:
    for file in Path(__file__).parents[3].glob(pattern):
        has_the_form_of_a_secret(file.read_text("utf-8"), file.suffix == ".py")  # which remembers each text
