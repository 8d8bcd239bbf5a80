"""What the zygote hands to a rank."""

from __future__ import annotations

from disttest._frozen import frozen
from disttest._protocol import commands
from disttest._protocol.channel import Channel


@frozen
class RankStartup:
    """What a newly forked rank knows."""

    order: commands.Fork
    channel: Channel
    probe: Channel
    journal_fd: int
