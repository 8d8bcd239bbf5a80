"""The category of disttest's own warnings."""


class CollectiveWarning(UserWarning):
    """A doubtful use of collectives. It fails a test only if a warning filter says so."""
