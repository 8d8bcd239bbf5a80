"""The link between two processes of a job. All on loopback."""

import contextlib
import dataclasses
import os
import re
import signal
import socket
import ssl
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import disttest
from disttest._hosts import host_link, joining, tls
from disttest._hosts.host_link import HostLink
from disttest._hosts.job import Job, JobError
from disttest._hosts.rendezvous import Rendezvous
from tests.nodes.hosts import KEY
from tests.support.runs import PATIENCE, user_environment

JOB = Job(0, 2, 0, 0, "127.0.0.1", 1, "job", PATIENCE, KEY.encode())


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def pool(stack):
    return stack.enter_context(ThreadPoolExecutor(4))


@pytest.fixture
def connect(stack):
    def connect():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        return [stack.enter_context(end) for end in ends]

    return connect


def linked(pool, client, server):
    accepted = pool.submit(tls.secure, server, JOB, True)
    return HostLink(tls.secure(client, JOB, False)), HostLink(accepted.result())


def received(link):
    while True:
        loss = link.loss
        yield from link.drain()
        if loss:
            return
        link.wait(PATIENCE)


@pytest.mark.parametrize("other", [{"key": KEY.upper().encode()}, {"name": "other"}], ids=min)
def test_both_sides_refuse_another_key_or_job(pool, connect, other):
    client, server = connect()
    ends = [
        pool.submit(tls.secure, client, dataclasses.replace(JOB, **other), False),
        pool.submit(tls.secure, server, JOB, True),
    ]
    assert [tls.is_wrong_key(end.exception()) for end in ends] == [True, True]


@pytest.mark.parametrize("has_certificate", [True, False])
def test_a_client_that_checks_nothing_itself_is_refused_too(pool, connect, has_certificate):
    client, server = connect()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if has_certificate:
        context = tls.context(dataclasses.replace(JOB, name="careless"), False)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    accepted = pool.submit(tls.secure, server, JOB, True)
    with context.wrap_socket(client):
        assert "CERTIFICATE" in accepted.exception().reason


def test_a_peer_that_resets_before_the_handshake_gets_no_link(connect):
    client, server = connect()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    with pytest.raises(ConnectionResetError):
        server.recv(1)
    with pytest.raises(OSError, match="not connected"):
        tls.secure(server, JOB, True)


def test_no_plain_text_crosses_and_a_changed_byte_ends_the_link(pool, connect):
    (client, left), (right, server) = connect(), connect()
    crossed, damages = [], []

    def relay(source, sink):
        with contextlib.suppress(ConnectionError):
            while data := source.recv(2**16):
                crossed.append(data)
                sink.sendall(data[:-1] + bytes([data[-1] ^ (source in damages)]))

    relays = pool.submit(relay, left, right), pool.submit(relay, right, left)
    near, far = linked(pool, client, server)
    words = "words that are plain " * 99
    with contextlib.closing(near), contextlib.closing(far):
        for sender, receiver in ((near, far), (far, near)):
            sender.send(words)
            assert next(received(receiver)) == words
        damages.append(left)
        near.send("changed on the way")
        list(received(far))
        assert re.search("bad record mac|record layer failure", far.loss)  # By OpenSSL's version.
    assert [each.result() for each in relays] == [None, None]
    everything = b"".join(crossed)
    assert len(everything) > 2 * len(words)
    assert [plain for plain in (b"are plain", JOB.key) if plain in everything] == []


def test_both_ends_can_send_more_than_the_buffers_hold_at_once(pool, connect):
    links, large = linked(pool, *connect()), os.urandom(2**24)
    list(pool.map(lambda link: link.send(large), links))
    assert [next(received(link)) == large for link in links] == [True, True]
    for link in links:
        link.close()


@pytest.mark.parametrize(
    ("number", "loss"), [(signal.SIGKILL, "was closed"), (signal.SIGSTOP, "nothing was heard")]
)
def test_a_peer_that_dies_or_falls_silent_is_lost(connect, monkeypatch, number, loss):
    client, server = connect()
    program = f"""
import signal, socket
from tests.nodes.link_test import JOB, HostLink, tls
HostLink(tls.secure(socket.socket(fileno={client.fileno()}), JOB, False)).send("last words")
signal.raise_signal({number})
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, pass_fds=[client.fileno()], env=user_environment()) as peer:
        client.close()
        try:
            server.recv(1, socket.MSG_PEEK)
            with contextlib.closing(HostLink(tls.secure(server, JOB, True))) as link:
                assert next(messages := received(link)) == "last words"
                monkeypatch.setattr(host_link, "SILENCE_LIMIT", 1 if "heard" in loss else PATIENCE)
                assert list(messages) == []
                assert loss in link.loss
        finally:
            peer.kill()


def test_two_processes_of_one_rank_do_not_make_up_for_a_missing_one(pool):
    job = dataclasses.replace(JOB, size=3, port=disttest.free_port())
    twins = [pool.submit(joining.join, dataclasses.replace(job, rank=1)) for _ in range(2)]
    with pytest.raises(JobError, match="two processes are rank 1"):
        (rendezvous := Rendezvous(job)).gather()
    for link in (*(twin.result() for twin in twins), *(peer.link for peer in rendezvous.peers)):
        link.close()
