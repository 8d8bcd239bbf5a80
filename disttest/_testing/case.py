"""The base class of tests that compare tensors."""

from absl.testing import absltest


class TestCase(absltest.TestCase):
    """An absl test case."""

    maxDiff = None
    longMessage = True
