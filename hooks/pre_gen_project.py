"""Refuses an answer that would not give a working project."""

import json
import keyword
import re
import sys

ANSWERS = json.loads(r"""{{ cookiecutter | jsonify }}""")
OWN_NAMES = """
accelerate_configs accelerate_template_generator configs conftest data docs eval export plan
predict report runs slurm sweep sweeps tests train
"""
# What the project's dependencies install.
LIBRARIES = """
accelerate aiohttp annotated_doc annotated_types anyio arrow ast_serialize binaryornot build certifi
charset_normalizer click cloudpickle contourpy cookiecutter cruft cuda cycler datasets dateutil dill distro execnet
filelock fsspec functorch git gitdb google h11 hatchling hf_xet httpcore httpcore2 httpx httpx2 huggingface_hub
hypothesis idna iniconfig isympy jinja2 joblib kiwisolver librt markdown_it markupsafe matplotlib mdurl mpl_toolkits
mpmath multiprocess mypy mypy_extensions narwhals networkx numpy nvidia opentelemetry packaging pandas pathspec pip
platformdirs pluggy psutil py pyarrow pydantic pydantic_core pygments pylab pyparsing pyproject_hooks pytest regex
requests rich ruff safetensors scipy setuptools shellingham sklearn slugify smmap sniffio sortedcontainers sympy
text_unidecode threadpoolctl tokenizers tomlkit torch torchgen torchvision tqdm transformers triton trove_classifiers
truststore typer typing_extensions typing_inspection tzdata urllib3 wandb xdist xxhash yaml
chardet farama_notifications grimp gymnasium importlinter peft python_calamine tensorboard
"""

slug, package = ANSWERS["project_slug"], ANSWERS["package_name"]
if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", slug, re.ASCII):
    sys.exit(f"error: project_slug {slug!r} must be letters, digits and hyphens")
if not (package.isidentifier() and package.isascii()) or keyword.iskeyword(package):
    sys.exit(f"error: Python cannot import a package named {package!r}: choose another project_name or package_name")
if package.lower() == "accelerate_template" or re.sub(r"[-_.]+", "-", slug.lower()) == "accelerate-template":
    sys.exit("error: that is the name of the library in each project: choose another project_name")
if package in {*sys.stdlib_module_names, *OWN_NAMES.split(), *LIBRARIES.split()}:
    sys.exit(f"error: the package name {package!r} is taken: choose another project_name or package_name")
if not re.fullmatch(r"copy|(git\+)?(https?|ssh|git|file)://\S+", library := ANSWERS["library"].strip()):
    sys.exit(f"error: library is {library!r}, but must be `copy`, or a git URL with a tag: git+https://HOST/PATH@TAG")
