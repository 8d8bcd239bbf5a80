"""The recent file operations of a test's ranks, and the races among those that are forgotten."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable

from disttest._trace.file_conflicts import Conflicts, FileRace
from disttest._trace.files import FileOperation, Mark, Signal
from disttest._trace.matching import MatchedCalls, Matching
from disttest._trace.order import Event, Order

# An operation is compared with at least so many before it, and so many after.
EVENTS_COMPARED = 4096
_MOST_RACES = 256


class FileHistory:
    """A window on the events of all ranks, in the order of their arrival."""

    def __init__(self, size: int, compared: int = EVENTS_COMPARED) -> None:
        self.marks: list[Event] = []
        """All of them, each with its reach once the step has ended."""
        self._size = size
        self._compared = compared
        self._events: list[Event] = []
        self._judged = 0
        """How many of them have been judged as uses."""
        self._settled = self._at_last_read = 0
        """How many had arrived by the last read but one, and by the last."""
        self._forgotten_up_to = [0] * size
        self._races: dict[Hashable, FileRace] = {}

    def __len__(self) -> int:
        return len(self._events)

    def note(self, rank: int, what: FileOperation | Signal) -> None:
        if isinstance(what, FileOperation) and what.when.position < self._forgotten_up_to[rank]:
            # The reader has been held up, and the calls that ordered this may be gone.
            what = what._replace(only_signals=True)
        self._events.append(event := Event(rank, what))
        if isinstance(what, Mark):
            self.marks.append(event)

    def before_forgetting(self, matching: Matching, forgotten: Iterable[MatchedCalls]) -> None:
        """Notes in each event what those calls prove."""
        if not all(event.is_known_to_all for event in self._events):
            Order(self._size, self._events, matching.matches, False).extend_reach(of_all=False)
        up_to = self._forgotten_up_to
        for matched in forgotten:
            for part in matched.parts:
                up_to[part.rank] = max(up_to[part.rank], part.position + 1)

    def after_reading(self, matching: Callable[[], Matching]) -> None:
        """Judges and drops old events. A signal that orders the newest may be on its way."""
        if len(self._events) > self._at_last_read:
            self._settled, self._at_last_read = self._at_last_read, len(self._events)
        if self._settled >= 3 * self._compared:
            end = self._settled - self._compared
            self._judge(matching(), end, self._settled, is_over=False)
            dropped = end - self._compared
            del self._events[:dropped]
            self._judged = end - dropped
            self._settled -= dropped
            self._at_last_read -= dropped

    def take_races(self, matching: Matching) -> list[FileRace]:
        """Ends a step, and returns the first race for each pair of lines and of ranks."""
        self._judge(matching, len(self._events), len(self._events), is_over=True)
        races, self._races, self._events = list(self._races.values()), {}, []
        self._judged = self._settled = self._at_last_read = 0
        return races

    def _judge(self, matching: Matching, uses_end: int, end: int, is_over: bool) -> None:
        @functools.cache
        def work_out_order() -> None:
            Order(self._size, self._events, matching.matches, is_over).extend_reach(of_all=True)

        if self.marks:
            work_out_order()
        conflicts = Conflicts(self._events[:end], work_out_order)
        for event in self._events[self._judged : uses_end]:
            for race in conflicts.races_of(event):
                if len(self._races) < _MOST_RACES:
                    key = race.hazard, race.rank, race.use.site, race.other_rank, race.change.site
                    self._races.setdefault(key, race)
