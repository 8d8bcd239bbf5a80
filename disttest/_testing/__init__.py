"""The parts of the library that need torch."""
