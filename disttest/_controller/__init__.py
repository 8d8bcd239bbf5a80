"""The pytest session that collects, schedules and reports."""
