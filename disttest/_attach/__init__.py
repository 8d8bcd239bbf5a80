"""Watches ranks that a command or a test starts itself."""
