"""Random programs of views, writes, constants and training steps give the CPU's values."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, assert_matches, count, evaluating_on_host, in_parts

DTYPES = [torch.float32, torch.int64, torch.complex64, torch.int16, torch.float64]
EVALUATED_ON_HOST = [torch.float32, torch.int64, torch.int16]


def random_view(rng, x):
    """A function that takes some view of any tensor laid out like `x`."""
    if x.dim() == 0:
        return lambda t: t.view(1)
    dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.size(dim)
    start, step = rng.randrange(max(size, 1)), rng.randint(1, 3)
    stop = rng.randint(min(start + 1, size), size)
    order = rng.sample(range(x.dim()), x.dim())
    views = [
        lambda t: t[(slice(None),) * dim + (slice(start, stop, step),)],
        lambda t: t.narrow(dim, min(start, stop), stop - min(start, stop)),
        lambda t: t.transpose(dim, other),
        lambda t: t.permute(order),
        lambda t: t.unsqueeze(dim),
        lambda t: t.squeeze(),
        lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], 2, *t.shape[dim:]),
        lambda t: t.reshape(-1),
        lambda t: t.chunk(2, dim)[-1],
        lambda t: t.data,
    ]
    if size > 0:
        views += [lambda t: t.select(dim, start), lambda t: t.unfold(dim, stop - start, step)]
    if size % 2 == 0:
        views.append(lambda t: t.unflatten(dim, (size // 2, 2)))
    if dim != other:
        views.append(lambda t: t.diagonal(step - 2, dim, other))
    if x.is_complex():
        views += [
            torch.conj,
            torch.real,
            torch.imag,
            lambda t: torch.view_as_real(t.resolve_conj()),
        ]
    elements = x.untyped_storage().nbytes() // x.itemsize
    sizes, strides = [rng.randint(1, 3) for _ in "ab"], [rng.randint(0, 5) for _ in "ab"]
    reach = sum((n - 1) * s for n, s in zip(sizes, strides, strict=True))
    if reach < elements:
        offset = rng.randrange(elements - reach)
        views.append(lambda t: t.as_strided(sizes, strides, offset))
    return rng.choice(views)


def overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(
        x.shape, x.stride(), x.storage_offset()
    )
    return places.unique().numel() < x.numel()


def random_write(rng, x):
    number = rng.randint(-5, 5)
    values = torch.randint(-9, 9, x.shape, generator=torch.Generator().manual_seed(number + 5))
    return rng.choice(
        [
            lambda t: t.fill_(number),
            lambda t: t.zero_(),
            lambda t: t.add_(number),
            lambda t: t.neg_(),
            lambda t: t.copy_(values),
            lambda t: t.copy_(values.to(t.device)),
            lambda t: t.sub_(values.to(t.device, t.dtype)),
            lambda t: t.copy_(t * 2),
            lambda t: torch.add(t, number, out=t),
        ]
    )


def random_constant(rng, x):
    """A function that mixes a tensor with one that XLA can fold."""
    makers = [torch.zeros_like, lambda t: (~torch.zeros_like(t, dtype=torch.int32)).to(t.dtype)]
    mixes = [lambda t, c: c, lambda t, c: t * c + c]
    if not x.is_complex():
        mixes += [torch.maximum, lambda t, c: t.where(c < c * c, c), lambda _, c: c.sign().relu()]
    make, mix = rng.choice(makers), rng.choice(mixes)
    return lambda t: mix(t, make(t))


def random_alias_write(rng, x):
    """A function that writes one part of a tensor from another."""
    half = x.size(0) // 2
    return rng.choice(
        [
            lambda t: t[:half].copy_(t[half : 2 * half] + 1),
            lambda t: t[1:].copy_(t[:-1].flip(0)),
            lambda t: t.add_(t),
            lambda t: t.index_add_(
                0, torch.zeros(half, dtype=torch.long).to(t.device), t[:half] * 1
            ),
        ]
    )


class Program:
    """Each tensor is a pair: on the CPU, and on the device. Their values are whole numbers."""

    def __init__(self, seed, dtypes=DTYPES):
        self.rng = rng = random.Random(seed)
        dtype = rng.choice(dtypes)
        shape = [rng.randint(2, 6) for _ in range(rng.randint(1, 4))]
        base = torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
        self.pairs = [(base, base.to(DEVICE))]
        self.weights = [torch.ones(3).to(device).requires_grad_() for device in ("cpu", DEVICE)]

    def train(self):
        """Mostly it keeps the output, which the step's program may have left pending."""
        batch, outputs = torch.tensor([self.rng.randint(-2, 2) for _ in range(3)]), []
        for weight in self.weights:
            output = weight * batch.to(weight.device)
            (gradient,) = torch.autograd.grad(output.sum(), weight)
            weight.detach().sub_(gradient)
            outputs.append(output.detach())
        if self.rng.random() < 0.7:
            self.pairs.insert(0, tuple(outputs))

    def act(self):
        rng = self.rng
        pair = host, device = rng.choice(self.pairs[-6:] if rng.random() < 0.7 else self.pairs)
        action = rng.choices(
            ["view", "add", "constant", "write", "alias", "train", "read", "synchronize"],
            [40, 7, 8, 25, 7, 7, 4, 2],
        )[0]
        if action in ("view", "constant"):
            derive = (random_view if action == "view" else random_constant)(rng, host)
            self.pairs.append(tuple(map(derive, pair)))
        elif action == "add":
            self.pairs.append((host + 1, device + 1))
        elif action == "train":
            for _ in range(rng.randint(1, 4)):
                self.train()
        elif action == "read":
            assert_matches(device, host, rtol=0, atol=0)
        elif action == "synchronize":
            torch.tpu.synchronize()
        elif not overlaps_itself(host):
            aliased = action == "alias" and host.dim() > 0
            write = (random_alias_write if aliased else random_write)(rng, host)
            write(host)
            write(device)

    def run(self, actions):
        for _ in range(actions):
            self.act()

    def check(self):
        computed = [device * 1 for _, device in self.pairs]
        for (host, device), product in zip(self.pairs, computed, strict=True):
            assert device.stride() == host.stride()
            assert device.storage_offset() == host.storage_offset()
            assert_matches(device, host, rtol=0, atol=0)
            assert_matches(product, host * 1, rtol=0, atol=0)
        assert_matches(self.weights[1], self.weights[0], rtol=0, atol=0)


SEEDS = [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 8)) for seed in range(1000)]


def swap_between_threads(*programs):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for threads in ((first, second), (second, first)):
            pairs = zip(threads, programs, strict=True)
            for running in [thread.submit(program.run, 20) for thread, program in pairs]:
                running.result()
        for program in programs:
            program.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_two_threads_that_swap_their_programs(seed):
    swap_between_threads(Program(2 * seed), Program(2 * seed + 1))


@pytest.mark.parametrize("seed", SEEDS[4:100])
def test_the_same_in_parts(seed):
    with in_parts():
        test_two_threads_that_swap_their_programs(seed)
    assert count("programs_in_parts") > 0


@pytest.mark.parametrize("seed", SEEDS[:300])
def test_the_same_with_the_host_evaluating(seed):
    with evaluating_on_host():
        swap_between_threads(Program(2 * seed, EVALUATED_ON_HOST), Program(2 * seed + 1))
    assert count("host_evaluations") > 0
