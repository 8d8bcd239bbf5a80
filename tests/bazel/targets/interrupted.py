import os
import signal

from torch.testing._internal.common_distributed import MultiProcessTestCase


class InTheController(MultiProcessTestCase):
    def setUp(self):
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()

    def test_first(self):
        self.fail("the signal did not stop the test")

    def test_second(self):
        self.fail("the signal did not stop the run")
