"""The `disttest` command, and `python -m disttest`."""

import sys

from disttest._config import hash_seeds


def main() -> int:
    hash_seeds.restart_with_first()

    from disttest._launcher.main import main

    return main()


if __name__ == "__main__":
    sys.exit(main())
