"""Keeps three crash points of each example, to spare CI. benchmarks/resume.py tries them all."""

from disttest._resume import crash_points

_choose = crash_points.choose


def _few(cuts, seed):
    points, _ = _choose(cuts, seed)
    torn = [each for each in points if any(move.is_partial for move in each.last_moves)]
    return [points[0], (torn or points[:-1])[-1], points[-1]], len(points)


crash_points.choose = _few
