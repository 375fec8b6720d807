import template  # noqa: F401  (which tells the library where the project is)

# generator: begin
from . import quick_settings  # noqa: F401
from .support.layouts import plain  # noqa: F401
from .support.projects import repository  # noqa: F401

# generator: end
from accelerate_template.testing.launching import in_the_project, pytest_configure, run  # noqa: F401
