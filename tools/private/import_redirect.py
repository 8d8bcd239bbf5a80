"""Becomes the __init__.py of the repository's folder in a consumer's runfiles.

Python rules put the runfiles root first on the path and, unless legacy_create_init is off, an empty
__init__.py in every folder. `import disttest` would then find the repository, not the package.
"""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(
    __name__, Path(__file__).parent / "disttest" / "__init__.py"
)
assert _spec and _spec.loader
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
