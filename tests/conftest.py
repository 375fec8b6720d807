import template  # noqa: F401  (which tells the library where the project is)

# generator: begin
from . import launching
from .repository_rules import pytest_runtest_makereport  # noqa: F401
from .support.layouts import plain  # noqa: F401
from .support.projects import history, repository, shared_repository  # noqa: F401
from .support.releases import released_project  # noqa: F401

# generator: end
from accelerate_template.testing.launching import in_the_project, pytest_configure, run  # noqa: F401

# generator: begin
launching.SERVER.set_forkserver_preload([*launching.PRELOADED, "warm_server"])
# generator: end
