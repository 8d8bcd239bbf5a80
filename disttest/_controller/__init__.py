"""The controller's pytest session: which tests run on ranks, how, and their reports."""
