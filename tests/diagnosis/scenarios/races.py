"""Uses of buffers in flight. `test_bug_*` must fail, and `test_legal_*` must pass."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.flop_counter import FlopCounterMode

USES = {
    "arithmetic": lambda x: x * 2,
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "repr": repr,
    "alias": lambda x: x.data.view(2, 2).t().zero_(),
    "index": lambda x: x[torch.tensor([1])],
    "cast": lambda x: x.to(torch.float64),
    "collective": dist.all_reduce,
}
HARMLESS = {
    "shape": lambda x: (x.shape, x.dtype, len(x), x.data_ptr()),
    "like": lambda x: (torch.empty_like(x), torch.zeros_like(x), x.new_ones(2)),
    "views": lambda x: (x.view(2, 2).t(), x[1:], x.detach(), x.chunk(2), x.reshape(4, 1)),
    "no_copy": lambda x: (x.contiguous(), x.to("cpu"), x.float()),
    "template": lambda x: (torch.ones(4).double().type_as(x), torch.ones(2, 2).view_as(x)),
}


@pytest.mark.parametrize("use", USES)
def test_bug_output_used(use):
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)  # call
    USES[use](x)
    work.wait()


def test_bug_send_buffer_reused(world):
    x = torch.ones(4)
    if world.rank == 1:
        work = dist.isend(x, 0)  # call
        x.zero_()  # here
        work.wait()
    else:
        dist.recv(x, 1)


def test_bug_half_sent_half_received(world):
    x, peer = torch.ones(2, 4), 1 - world.rank
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, x[0], peer), dist.P2POp(dist.irecv, x[1], peer)]
    )
    x.sum()  # here
    for work in works:
        work.wait()


def test_bug_step_before_the_gradients_are_reduced():
    model, works = nn.Linear(4, 2), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda each: works.append(dist.all_reduce(each.grad, async_op=True))
        )
    model(torch.ones(1, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()  # here
    for work in works:
        work.wait()


def test_bug_wait_for_the_other_call():
    x, y = torch.ones(4), torch.ones(4)
    first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(y, async_op=True)
    first.wait()
    x.add_(y)  # here
    second.wait()


STARTS = {
    "group": lambda x: dist.group.WORLD.allreduce([x]),
    "group_with_one_tensor": lambda x: dist.group.WORLD.allreduce(x),
    "backend": lambda x: dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([x]),
    "thread": lambda x: _in_new_thread(lambda: dist.all_reduce(x, async_op=True)),
}
POOL = ThreadPoolExecutor(1)
POOL.submit(int)  # Its thread is older than any call.


def _in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _in_old_thread(function):
    return POOL.submit(function).result()


THREADS = {"new": _in_new_thread, "old": _in_old_thread}


@pytest.mark.parametrize("start", STARTS)
def test_bug_started_by(start):
    work = STARTS[start](x := torch.ones(4))
    x.div_(2)  # here
    work.wait()


@pytest.mark.parametrize("start", STARTS)
def test_legal_started_by(start):
    STARTS[start](x := torch.ones(4)).wait()
    assert x.div_(2).tolist() == [1] * 4


@pytest.mark.parametrize("thread", THREADS)
def test_bug_read_in_a_thread(thread):
    work = dist.all_reduce(loss := torch.ones(1), async_op=True)
    THREADS[thread](lambda: loss.item())  # here
    work.wait()


@pytest.mark.parametrize("thread", THREADS)
def test_legal_read_in_a_thread_that_has_waited(thread):
    work = dist.all_reduce(loss := torch.ones(1), async_op=True)
    assert THREADS[thread](lambda: work.wait() and loss.item()) == 2


def test_bug_after_a_callback():
    x = torch.ones(4)
    future = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] / 2)
    time.sleep(0.2)  # By now the callback has most likely run, but nothing has told this thread.
    x.add_(1)  # here
    future.wait()


def test_legal_callback_that_hands_the_tensor_on():
    results, work = queue.Queue(), dist.all_reduce(torch.ones(4), async_op=True)
    work.get_future().then(lambda done: results.put(done.value()[0].div_(2)))
    assert results.get().tolist() == [1] * 4


def test_bug_callback_uses_another_call():
    x, y = torch.ones(4), torch.ones(4)
    first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(y, async_op=True)
    first.get_future().then(lambda _: x.add_(y)).wait()  # here
    second.wait()


def test_bug_collected_but_not_waited():
    x = torch.ones(4)
    both = torch.futures.collect_all([dist.all_reduce(x, async_op=True).get_future()])
    x.sum()  # here
    both.wait()


def test_bug_dropped_future():
    x = torch.ones(4)
    dist.all_reduce(x, async_op=True).get_future()
    x.sum()  # here
    dist.barrier()


def _backward_with_hooks(on_output, on_input):
    x = torch.ones(4, requires_grad=True)
    y = x * 2
    y.register_hook(on_output)
    x.register_hook(on_input)
    y.sum().backward()


def test_bug_later_hook_of_a_backward_pass():
    norm, works = torch.ones(1), []
    _backward_with_hooks(
        lambda _: works.append(dist.all_reduce(norm, async_op=True)),
        lambda gradient: gradient / norm,  # here
    )
    works[0].wait()


def test_legal_later_hook_that_waits():
    norm, works = torch.ones(1), []
    _backward_with_hooks(
        lambda _: works.append(dist.all_reduce(norm, async_op=True)),
        lambda gradient: works[0].wait() and gradient / norm,
    )


def test_bug_index_into_the_part_in_flight():
    grid = torch.ones(4, 4)
    work = dist.all_reduce(grid[3], async_op=True)
    grid[torch.tensor([1, 3])]  # here
    work.wait()


def test_bug_oldest_of_many_calls():
    flat = torch.ones(300)
    works = [dist.all_reduce(each, async_op=True) for each in flat.split(1)]
    flat[:1].zero_()  # here
    for work in works:
        work.wait()


def test_bug_then_a_caught_error(world):
    work = dist.all_reduce(x := torch.ones(4), async_op=True)
    x.sum()  # here
    work.wait()
    with pytest.raises((ValueError, RuntimeError)):
        dist.all_gather([torch.ones(1)], torch.ones(1))


@pytest.mark.distributed(check_collectives=False)
def test_legal_with_the_checks_off():
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()


@pytest.mark.parametrize("use", HARMLESS)
def test_legal_metadata(use):
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)
    HARMLESS[use](x)
    work.wait()
    assert x.tolist() == [2] * 4


def _poll(work):
    while not work.is_completed():
        pass


def _wait_in_a_thread(work):
    thread = threading.Thread(target=work.wait)
    thread.start()
    thread.join()


def _be_called_back(work):
    done = threading.Event()
    work.get_future().add_done_callback(lambda _: done.set())
    done.wait()


COMPLETIONS = {
    "poll": _poll,
    "thread": _wait_in_a_thread,
    "callback": _be_called_back,
    "future": lambda work: work.get_future().wait(),
    "then": lambda work: work.get_future().then(lambda done: done.value()[0].mul_(1)).wait(),
    "wait_all": lambda work: torch.futures.wait_all([work.get_future()]),
    "collect_all": lambda work: torch.futures.collect_all([work.get_future()]).wait(),
    "barrier": lambda work: dist.barrier(),
}


@pytest.mark.parametrize("complete", COMPLETIONS)
def test_legal_after_completion(complete):
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)
    COMPLETIONS[complete](work)
    assert x.add_(1).tolist() == [3] * 4
    work.wait()


def test_legal_other_part_of_the_storage():
    grid = torch.ones(4, 4)
    works = [dist.all_reduce(grid[0, :2], async_op=True), dist.all_reduce(grid[3], async_op=True)]
    grid[1:3].mul_(2)
    grid[:3, 2:].add_(1)
    grid[torch.tensor([1, 2])].sum()
    for work in works:
        work.wait()


def test_legal_reading_what_is_sent(world):
    x, out = torch.ones(4), torch.empty(8)
    works = [
        dist.all_gather_into_tensor(out, x, async_op=True),
        dist.broadcast(x if world.rank == 0 else x + 1, 0, async_op=True),
    ]
    assert x.sum() == 4
    for work in works:
        work.wait()


def test_legal_result_that_gloo_copies_within_the_wait():
    dist.reduce_scatter_tensor(x := torch.empty(2), torch.ones(4), async_op=True).wait()
    assert x.tolist() == [2, 2]


def test_legal_gather_in_place(world):
    whole = torch.ones(8)
    dist.all_gather_into_tensor(whole, whole.chunk(2)[world.rank], async_op=True).wait()


def test_legal_functional_collective():
    x = torch.ones(4)
    assert (functional.all_reduce(x, "sum", dist.group.WORLD) + x).tolist() == [3] * 4


@pytest.mark.parametrize("hook", ["own", "fp16"])
def test_legal_comm_hook(hook):
    def average(_, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: done.value()[0])

    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
    model.register_comm_hook(None, average if hook == "own" else default_hooks.fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()


def test_legal_compiled_code_beside_a_call():
    compiled = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", fullgraph=True)
    work = dist.all_reduce(torch.ones(4), async_op=True)
    assert compiled(torch.zeros(2)).tolist() == [1, 1]
    work.wait()


def test_legal_compiled_code_that_reads_directly():
    dist.all_reduce(torch.ones(4), async_op=True).wait()
    compiled = torch.compile(
        lambda x: torch.from_numpy(x.numpy() + 1), backend="eager", fullgraph=True
    )
    assert compiled(torch.zeros(2)).tolist() == [1, 1]


def test_legal_call_that_outlives_the_users_own_mode():
    with FlopCounterMode(display=False) as counter:
        work = dist.all_reduce(torch.ones(4), async_op=True)
        torch.ones(2, 2) @ torch.ones(2, 2)
    torch.ones(2, 2) @ torch.ones(2, 2)
    work.wait()
    assert counter.get_total_flops() == 16
    assert torch._C._len_torch_dispatch_stack() == 0
