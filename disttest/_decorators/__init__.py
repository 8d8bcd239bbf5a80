"""Decorators for tests. They load torch or pytest only when they are used."""
