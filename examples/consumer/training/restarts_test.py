import unittest

from training.restarts import should_restart


class ShouldRestartTest(unittest.TestCase):
    def test_a_timeout_may_pass(self):
        self.assertTrue(should_restart(RuntimeError("Timed out waiting 5000ms for recv")))

    def test_a_bug_will_not(self):
        self.assertFalse(should_restart(ZeroDivisionError()))


if __name__ == "__main__":
    unittest.main()
