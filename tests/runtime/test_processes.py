"""Tensors between processes, and the notice of a process that leaves its chip idle."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hosts import HOSTS
from jobs import script, start
from support import DEVICE, assert_matches, finish_script


def sent(x):
    return pickle.loads(ForkingPickler.dumps(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.T[1:],
        lambda x: x.bfloat16(),
        lambda x: x > 0,
        lambda x: x[:0].clone(),
        lambda x: x.sum(),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        torch.nn.Parameter,
        lambda x: x.to_sparse(),
    ],
)
def test_a_tensor_arrives_as_it_was(make):
    x = make(torch.randn(3, 4).to(DEVICE) * 2)
    back = sent(x)
    assert (type(back), back.device, back.requires_grad) == (type(x), x.device, x.requires_grad)
    assert_matches(back, x)


def test_views_in_one_message_share_memory_with_each_other_alone():
    x = torch.zeros(4, device=DEVICE)
    whole, part = sent((x, x[2:]))
    part += 1
    assert (x.tolist(), whole.tolist()) == ([0, 0, 0, 0], [0, 0, 1, 1])
    assert sent(torch.ones(2)).is_shared()


def test_queues_arguments_and_pools(tmp_path):
    source = """
        import torch.multiprocessing as mp

        def work(_rank, model, queue):
            queue.put(model(torch.ones(2, device="tpu")).detach())

        if __name__ == "__main__":
            model = torch.nn.Linear(2, 2).to("tpu")
            x = model(torch.ones(2, device="tpu")).detach()
            queue = mp.get_context("spawn").SimpleQueue()
            mp.spawn(work, (model, queue))
            results = [queue.get()]  # whose sender has ended
            for method in ("spawn", "fork"):
                with mp.get_context(method).Pool(1) as pool:
                    results.append(pool.apply(torch.neg, (-x,)))
            print([(y.device.type, torch.equal(y.cpu(), x.cpu())) for y in results])
    """
    done = finish_script(start(script(tmp_path, source)))
    assert done.stdout == "[('tpu', True), ('tpu', True), ('cpu', True)]\n"
    assert "a tensor from another process stays on the CPU" in done.stderr


USES = {
    "print(torch.ones(2) + 1)": 1,
    "list(torch.utils.data.DataLoader(range(4), num_workers=2))": 1,
    "print(torch.ones(2, device='tpu') + 1); torch.tpu.reset_stats()": 0,
    "os.environ['TORCH_TPU_PLATFORM'] = 'cpu'": 0,
}


@pytest.mark.parametrize("use", USES)
def test_the_notice_of_an_idle_chip(use, tmp_path):
    done = finish_script(start(script(tmp_path, use), **HOSTS["vm"].environment(tmp_path)))
    assert done.stderr.count("this process ran nothing on it") == USES[use]


def test_no_notice_without_a_chip(tmp_path):
    assert finish_script(start(script(tmp_path, "pass"), TORCH_TPU_PLATFORM="")).stderr == ""
