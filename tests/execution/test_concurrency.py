"""Threads, DataLoader workers, forked children and Ctrl-C."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, assert_matches, count, run_script, start_script, to_host
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_threads_train_their_own_models():
    def train(seed):
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randn(8, 8, generator=generator).to(DEVICE).requires_grad_()
        optimizer = torch.optim.Adam([weight])
        for _ in range(30):
            optimizer.zero_grad()
            (torch.randn(4, 8, generator=generator).to(DEVICE) @ weight).tanh().sum().backward()
            optimizer.step()
        return weight.cpu()

    alone = [train(seed) for seed in range(8)]
    torch.tpu.reset_stats()
    with ThreadPoolExecutor(8) as pool:
        assert_matches(list(pool.map(train, range(8))), alone, rtol=0, atol=0)
    assert count("compiles") == 0


def test_threads_compile_at_once_and_draw_from_their_own_generators():
    def model(seed):
        torch.manual_seed(seed)
        width = 4 + seed % 4
        layers = [torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Tanh()]
        return torch.nn.Sequential(*layers).to(DEVICE), torch.Generator("tpu").manual_seed(seed)

    def train(model, generator):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for _ in range(6):
            optimizer.zero_grad()
            x = torch.randn(8, 4, device=DEVICE, generator=generator)
            loss = checkpoint(model, x, use_reentrant=False).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses), to_host(model.state_dict())

    models = [model(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda pair: train(*pair), models))
    assert_matches(together, [train(*model(seed)) for seed in range(8)], rtol=0, atol=0)


def test_a_pending_tensor_passes_between_threads():
    x = torch.ones(3).to(DEVICE) + 1
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(lambda: x * 3).result()
    assert (y + x).tolist() == [8, 8, 8]


def test_autocast_defaults_to_bfloat16_on_a_new_thread():
    def dtypes(context):
        x = torch.ones(2, 2).to(DEVICE)
        with context():
            outer = (x @ x).dtype
            with torch.autocast("tpu", torch.float16), context():
                return outer, (x @ x).dtype

    for context in (lambda: torch.autocast("tpu"), torch.tpu.amp.autocast):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(dtypes, context).result() == (torch.bfloat16, torch.float16)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers(method):
    total, rows = torch.zeros(3).to(DEVICE) + 1, torch.randn(16, 3)
    loader = DataLoader(
        TensorDataset(rows), 4, num_workers=1, pin_memory=True, multiprocessing_context=method
    )
    for (batch,) in loader:
        assert batch.is_pinned()
        total += batch.to(DEVICE, non_blocking=True).sum(0)
    assert_matches(total, rows.sum(0) + 1)


def test_a_forked_worker_that_touches_the_device_reports_it():
    dataset = TensorDataset(torch.randn(4, 3).to(DEVICE))
    with pytest.raises(RuntimeError, match="forked subprocess"):
        list(DataLoader(dataset, 2, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.cpu(),
        lambda x: x.add_(1),
        lambda x: x.new_empty(2),
        lambda x: x.untyped_storage().resize_(64),
        lambda _: torch.tpu.synchronize(),
        lambda _: torch.tpu.Event().record(),
        lambda _: torch.tpu.memory_allocated(),
    ],
)
def test_a_forked_child_gets_an_error(use):
    x = torch.ones(2).to(DEVICE) + 1
    child = os.fork()
    if child == 0:
        try:
            use(x)
        except RuntimeError as error:
            del x
            os._exit(7 if "forked subprocess" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert x.tolist() == [2, 2]


def test_an_interrupted_compile_goes_on_and_loses_nothing():
    x = start = torch.linspace(0, 1, 7)
    y = start.to(DEVICE)
    for _ in range(40):
        x, y = (each.sin().cumsum(0).flip(0).tanh() for each in (x, y))

    def interrupt_the_compile(*_):
        if count("compiles") == 0:
            raise KeyboardInterrupt

    def read_with_an_alarm():
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        y.cpu()

    previous = signal.signal(signal.SIGALRM, interrupt_the_compile)
    try:
        with pytest.raises(KeyboardInterrupt):
            read_with_an_alarm()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert count("launches") == 0
    assert_matches(y, x)
    assert count("compiles") == count("launches")


@pytest.mark.parametrize("wait", ["x.cpu()", "event.synchronize()"])
def test_ctrl_c_ends_a_wait_and_the_process(wait):
    """The one program would take a CPU many minutes."""
    process = start_script(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = torch.ones(8192, 8192, device="tpu")
        for _ in range(100):
            x = x @ x
        event = torch.tpu.Event(enable_timing=True)
        event.record()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        {wait}
        """,
        imports="os, signal, threading, torch, torch_tpu",
        TORCH_TPU_PLATFORM="cpu",
    )
    try:
        _, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == -signal.SIGINT, stderr
    assert stderr.endswith("KeyboardInterrupt\n")


def read_fails(tensor):
    try:
        tensor.cpu()
    except IndexError:
        return True
    return False


def test_a_bad_index_is_raised_only_in_its_own_thread():
    table = torch.arange(4.0).to(DEVICE)

    def failures(index):
        return sum(read_fails(table[torch.tensor([index]).to(DEVICE)]) for _ in range(200))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(failures, [1, 99])) == [0, 200]


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x + 1])
def test_a_bad_index_also_reaches_a_thread_that_uses_its_result(use):
    table = torch.arange(4.0).to(DEVICE)
    with ThreadPoolExecutor(1) as pool:
        bad = pool.submit(lambda: table[torch.tensor([9])]).result()
        torch.tpu.synchronize()
        assert not read_fails(table + 1)
        assert read_fails(use(bad))
        assert pool.submit(read_fails, table).result()
        assert not pool.submit(read_fails, table).result()


def test_the_bad_index_of_a_thread_that_has_ended_is_raised_by_synchronize():
    table = torch.arange(4.0).to(DEVICE)
    thread = threading.Thread(target=lambda: table[torch.tensor([9])])
    thread.start()
    thread.join()
    while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # Python's join is a little early
        time.sleep(0.001)
    assert not read_fails(table + 1)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    with ThreadPoolExecutor(1) as pool:
        later = table + 2
        assert not read_fails(later)
        assert not pool.submit(lambda: read_fails(later * 2)).result()


def test_threads_that_end_with_the_process():
    """Each leaves a block just before the exit, when a thread may no longer free objects."""
    run_script(
        """
        import threading
        together = threading.Barrier(32)
        def work():
            with torch.tpu.precision(torch.tpu.Precision.HIGH), torch.tpu.distributed.spmd_safe():
                torch.ones(2).to("tpu").sum().item()
            together.wait()
        for _ in range(32):
            threading.Thread(target=work).start()
        """
    )
