"""Small installed libraries that count how often they are imported."""

import collections
import textwrap

_COUNT = """\
import os as _os
with open(_os.environ["IMPORT_LOG"], "a") as _log:
    _log.write(__name__ + "\\n")
"""


class Site:
    """A site-packages folder, and a project beside it."""

    def __init__(self, root):
        self.packages = root / "site-packages"
        self.project = root / "project"
        self._log = root / "imports"
        self._log.touch()
        self.project.mkdir()
        self.variables = {"PYTHONPATH": self.packages, "IMPORT_LOG": self._log}

    def install(self, **sources):
        """`a__b` is the module a.b."""
        for name, source in sources.items():
            package, _, module = name.partition("__")
            path = self.packages / package / f"{module or '__init__'}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_COUNT + textwrap.dedent(source))

    def write(self, **sources):
        for name, source in sources.items():
            (self.project / f"{name}.py").write_text(textwrap.dedent(source))

    def write_counted(self, name, source=""):
        self.write(**{name: _COUNT + source})

    @property
    def imports(self):
        return collections.Counter(self._log.read_text().split())
