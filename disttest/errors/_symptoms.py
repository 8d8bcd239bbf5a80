"""What an exception tells about itself, read without importing torch."""

from __future__ import annotations

import builtins
import dataclasses
import re
import sys
import traceback

# The last exception in a formatted traceback: the first line at the margin after its frames.
_FORMATTED_EXCEPTION = re.compile(r'.*^  File "[^\n]*\n(?: [^\n]*\n)*([\w.]+):? ?(.*)', re.S | re.M)
_SOURCE_LOCATION = re.compile(r"\[(enforce fail at )?[^\]\s]+\.(cc|cpp|h):\d+\] ")


@dataclasses.dataclass(frozen=True)
class Symptoms:
    """The facts that an exception's kind is told from."""

    class_names: frozenset[str]
    """Those of the exception's class and its bases that Python or torch defines."""
    text: str
    operation: str | None = None
    """The torch.distributed function that the program called."""
    raised_outside_torch: bool = False
    """False also where there is no traceback to tell."""

    @classmethod
    def of(cls, exc: BaseException) -> Symptoms:
        calls = [
            (str(frame.f_globals.get("__name__")), frame.f_code.co_name)
            for frame, _ in traceback.walk_tb(exc.__traceback__)
        ]
        operations = (
            function
            for module, function in calls
            if module.startswith("torch.distributed.")
            and function[0].isalpha()
            and hasattr(sys.modules.get(module), function)
        )
        return cls(
            class_names=_names_of(type(exc)),
            text=_text_of(exc),
            operation=next(operations, None),
            raised_outside_torch=bool(calls) and not calls[-1][0].startswith("torch."),
        )

    @classmethod
    def of_traceback_text(cls, text: str) -> Symptoms | None:
        """For an exception that another process reported as a formatted traceback."""
        if not (match := _FORMATTED_EXCEPTION.match(text)):
            return None
        name = match[1].rpartition(".")[2]
        known = RuntimeError if name.startswith("Dist") else getattr(builtins, name, None)
        bases = _names_of(known) if isinstance(known, type) else frozenset()
        last_file = re.findall(r'^  File "([^"]*)"', text, re.M)[-1]
        return cls(bases | {name}, match[2].strip(), None, "/torch/" not in last_file)

    @property
    def summary(self) -> str:
        """The text on one line, less torch's C++ locations and stack."""
        text = self.text.partition("\nException raised from")[0]
        return " ".join(_SOURCE_LOCATION.sub("", text).split())

    def find(self, *patterns: str) -> str | None:
        """The first group of the first pattern that occurs in the text."""
        matches = (re.search(pattern, self.text) for pattern in patterns)
        return next((match[1] for match in matches if match), None)

    def number(self, *patterns: str) -> int | None:
        found = self.find(*patterns)
        return None if found is None else int(found)


def _names_of(exception_class: type) -> frozenset[str]:
    """A program's own class may share a name with one of torch's, and so does not count."""
    return frozenset(
        base.__name__
        for base in exception_class.__mro__
        if base.__module__.partition(".")[0] in ("builtins", "_pickle", "torch")
    )


def _text_of(exc: BaseException) -> str:
    try:
        return str(exc)
    except Exception:
        return f"<unprintable {type(exc).__name__}>"
