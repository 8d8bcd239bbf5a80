"""Measures what the checks add to each use of a file."""

import sys
import tempfile

import processes


def microseconds(*options: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r") as results:
        command = (*processes.DISTTEST, *options, processes.PROGRAMS / "file_uses.py")
        processes.run(command, {"RESULTS": results.name})
        return {name: float(value) for name, value in (line.split(": ") for line in results)}


def main() -> int:
    without, checked = microseconds("--no-diagnosis"), microseconds()
    for name, plain in without.items():
        print(
            f"{name}: {plain:.0f} us, checked {checked[name]:.0f} us: {checked[name] / plain:.2f}"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
