"""A rank's side of its connection to the controller."""

from __future__ import annotations

from disttest._protocol.channel import Channel
from disttest._rank import ending
from disttest._rank.process import RankEnvironment


class Link:
    """The main channel, as only the rank itself may use it, and no child that it forks."""

    def __init__(self, channel: Channel, process: RankEnvironment) -> None:
        self._channel = channel
        self._process = process
        self.take_fds = channel.take_fds

    def send(self, event: object) -> None:
        self._process.end_if_child()
        self._channel.send(event)

    def receive(self) -> object:
        self._process.end_if_child()
        while True:
            try:
                command = self._channel.receive()
            except KeyboardInterrupt:
                continue  # The controller has had it too, and says what happens next.
            if command is None:  # The controller has gone.
                ending.run_exit_handlers()
                self._process.leave(1)
            return command

    def expect(self, kind: type) -> None:
        command = self.receive()
        if not isinstance(command, kind):
            raise RuntimeError(f"the rank expected {kind.__name__}, but was sent {command}")
