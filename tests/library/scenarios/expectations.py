"""Expectations on ranks. Tests copy this file, since accepting edits it."""

import disttest


class TestRecorded(disttest.DistTestCase):
    def test_all_ranks(self):
        self.assertExpected("shared\n")
        self.assertExpectedInline("one\ntwo\n", """""")

    def test_one_rank_each(self):
        self.assertExpected(f"from {self.rank}", subname=f"rank{self.rank}")
        if self.rank == 1:
            self.assertExpectedInline("only\nrank 1\n", """""")
        if self.rank == 0:
            self.assertExpectedInline("only\nrank 0\n", """""")

    def test_ranks_disagree(self):
        self.assertExpected(str(self.rank))

    def test_with_a_new_gang(self):
        self.assertExpectedInline("last", """""")
