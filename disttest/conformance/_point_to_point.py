"""Messages from one rank to another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist

from disttest.conformance._case import ConformanceCase, GroupView, Scope


def _send_recv(case: ConformanceCase, group: GroupView) -> None:
    for sender in group.members:
        message = group.cube(sender + 1, sender + 1)
        if group.rank == sender:
            for receiver in group.others:
                dist.send(message, receiver)
        else:
            received = group.cube(sender + 1, -1)
            dist.recv(received, sender)
            case.assertEqual(received, message, f"the message from rank {sender}")


def _any_source(case: ConformanceCase, group: GroupView) -> None:
    for receiver in group.members:
        if group.rank != receiver:
            dist.send(group.cube(10, group.rank), receiver)
            continue
        senders = []
        for _ in group.others:
            received = group.cube(10, -1)
            sender = dist.recv(received)
            case.assertEqual(received, group.cube(10, sender), f"recv returned rank {sender}")
            senders.append(sender)
        case.assertEqual(sorted(senders), group.others, "the senders")


def _with_tag(case: ConformanceCase, group: GroupView) -> None:
    for receiver in group.members:
        if group.rank != receiver:
            dist.send(group.cube(10, group.rank), receiver, tag=group.rank)
            continue
        for sender in group.others:
            received = group.cube(10, -1)
            dist.recv(received, sender, tag=sender)
            case.assertEqual(received, group.cube(10, sender), f"the message with tag {sender}")


def _complete(case: ConformanceCase, group: GroupView, request: dist.Work | None) -> None:
    assert request is not None, "a member must get a request to wait on"
    request.wait()
    group.wait_for_device()
    case.assertTrue(request.is_completed(), "the request is not complete after wait()")


def _isend(case: ConformanceCase, group: GroupView) -> None:
    if group.rank == 0:
        messages = {receiver: group.cube(receiver, 10) for receiver in group.others}
        for request in [dist.isend(message, receiver) for receiver, message in messages.items()]:
            _complete(case, group, request)
    else:
        received = group.cube(group.rank, -1)
        dist.recv(received, 0)
        case.assertEqual(received, group.cube(group.rank, 10), "the message from rank 0")


def _irecv(case: ConformanceCase, group: GroupView) -> None:
    if group.rank == 0:
        buffers = {sender: group.cube(sender, -1) for sender in group.others}
        requests = {sender: dist.irecv(buffer, sender) for sender, buffer in buffers.items()}
        for sender, request in requests.items():
            _complete(case, group, request)
            case.assertEqual(
                buffers[sender], group.cube(sender, 10), f"the message from rank {sender}"
            )
    else:
        dist.send(group.cube(group.rank, 10), 0)


class TestPointToPoint(ConformanceCase):
    """The cases for sends and receives."""

    def _check_messages(self, procedure: Callable[[ConformanceCase, GroupView], None]) -> None:
        group = self.make_group(Scope.WORLD)
        if self.transport == "gloo":
            # Gloo stages GPU tensors for collectives only; send would read one as host memory.
            group = dataclasses.replace(group, device=torch.device("cpu"))
        procedure(self, group)
        self.release(group)

    def test_send_recv(self) -> None:
        self._check_messages(_send_recv)

    def test_send_recv_any_source(self) -> None:
        if self.has_nccl_rules:
            self.skipTest("NCCL cannot receive from an unnamed source")
        self._check_messages(_any_source)

    def test_send_recv_with_tag(self) -> None:
        if self.has_nccl_rules:
            self.skipTest("NCCL has no tags")
        self._check_messages(_with_tag)

    def test_isend(self) -> None:
        self._check_messages(_isend)

    def test_irecv(self) -> None:
        self._check_messages(_irecv)
