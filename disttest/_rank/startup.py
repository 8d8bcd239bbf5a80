"""What the zygote hands to a rank."""

from __future__ import annotations

import dataclasses

from disttest._protocol import commands
from disttest._protocol.channel import Channel


@dataclasses.dataclass(frozen=True)
class RankStartup:
    """What a newly forked rank knows."""

    order: commands.Fork
    channel: Channel
    probe: Channel
    journal_fd: int
