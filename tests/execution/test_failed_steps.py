"""A failed step leaves no trace, wherever a script's reads and launches cut its steps.

Each script is compared with one on the CPU that leaves its bad step out.
"""

import contextlib
import dataclasses
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, on_strict, run_script
from torch import nn, optim
from torch.func import functional_call, grad, jacfwd, jacrev
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*this line has compiled")

STEPS = 5
POINTS = ("data", "forward", "backward", "update")


class ByHand:
    """Momentum, with no torch.optim."""

    def __init__(self, parameters):
        self.pairs = [(p, torch.zeros_like(p)) for p in parameters]

    @torch.no_grad()
    def step(self):
        for parameter, velocity in self.pairs:
            parameter.sub_(velocity.lerp_(parameter.grad, 0.5), alpha=0.5)


class CountsInItsGroup(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for parameter in group["params"]:
            parameter -= parameter.grad / group["count"]


class InHooks:
    """An optimizer for each parameter, which steps during the backward pass."""

    def __init__(self, parameters):
        for parameter in parameters:
            adam = optim.Adam([parameter], 0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, adam=adam: adam.step())

    def step(self):
        pass


OPTIMIZERS = {
    "adam": lambda parameters: optim.Adam(parameters, 0.1),
    "fused": lambda parameters: optim.Adam(parameters, 0.1, fused=True),
    "momentum": lambda parameters: optim.SGD(parameters, 0.5, momentum=0.9),
    "adafactor": optim.Adafactor,
    "by hand": ByHand,
    "counts in its group": CountsInItsGroup,
    "after one on the host": lambda ours: optim.Adam([nn.Parameter(torch.ones(1)), *ours], 0.1),
    "in hooks": InHooks,
}


@dataclasses.dataclass
class Script:
    optimizer: str = "adam"
    bad_step: int = 2
    #: A bad "label", "token" or "row" of the data, or a batch that is "too large".
    fault: str = "label"
    #: The POINTS at which it launches its work with no read, and those at which it reads.
    launches: tuple = ()
    reads: tuple = ()
    microbatches: int = 1
    trains_only_the_head: bool = False
    #: A loss with no check of its own.
    regresses: bool = False
    prepares_on_a_thread: bool = False
    in_a_function: bool = False
    #: The transform that gives its gradients, if autograd is to see no parameter.
    functional: Callable | None = None
    #: It differentiates through an inner step, and only that sees the bad label.
    adapts: bool = False
    scales: bool = False
    clips: bool = False
    mode: torch.tpu.EagerMode = torch.tpu.EagerMode.DEFER_AND_FUSE


class Run:
    def __init__(self, script, device):
        torch.manual_seed(0)
        self.script, self.device = script, device
        self.embedding, self.rows = nn.Embedding(10, 6).to(device), torch.randn(10, 6).to(device)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)).to(device)
        embeds = script.fault != "row" and not script.functional
        self.model = nn.ModuleList([self.embedding] * embeds + [self.body])
        trained = self.body[-1] if script.trains_only_the_head else self.model
        self.optimizer = OPTIMIZERS[script.optimizer](list(trained.parameters()))
        self.scaler = torch.amp.GradScaler(
            torch.device(device).type, growth_interval=2, enabled=script.scales
        )

    def reach(self, point, value):
        if self.device != "cpu" and point in self.script.launches:
            torch.tpu.Event(enable_timing=True).record()
        if point in self.script.reads:
            value.cpu()

    def batch(self, step, part):
        generator = torch.Generator().manual_seed(step * 9 + part)
        tokens, labels = torch.randint(4, (2, 8), generator=generator)
        if (step, part) == (self.script.bad_step, step % self.script.microbatches):
            if self.script.fault == "too large":
                tokens, labels = tokens.repeat(320), labels.repeat(320)
            else:
                (labels if self.script.fault == "label" else tokens)[2] = 77
        return tokens.to(self.device), labels.to(self.device)

    def features(self, tokens, step):
        if self.script.fault != "row":
            return self.embedding(tokens)
        with ThreadPoolExecutor(1) as pool:
            threaded = self.script.prepares_on_a_thread
            x = (
                pool.submit(self.rows.__getitem__, tokens).result()
                if threaded
                else self.rows[tokens]
            )
        return x * 2 if step % 2 else x  # so that a batch's ops are not the last one's

    def loss(self, x, labels, weights=None):
        y = functional_call(self.body, weights, x) if weights else self.body(x)
        y = y + 0.1 * (y @ y.T).softmax(-1) @ y
        regresses = self.script.regresses and self.script.fault != "label"
        return (y - 1).square().mean() if regresses else F.cross_entropy(y, labels)

    def functional_pass(self, tokens, labels):
        weights = {name: p.detach() for name, p in self.body.named_parameters()}
        x = F.embedding(tokens, self.rows)
        good_labels = labels.clamp(max=3)

        def adapted(x, labels, weights):
            inner = grad(self.loss, argnums=2)(x, labels, weights)
            return self.loss(x, good_labels, {k: weights[k] - 0.1 * inner[k] for k in weights})

        objective = adapted if self.script.adapts else self.loss
        gradients = self.script.functional(objective, argnums=2)(x, labels, weights)
        for name, parameter in self.body.named_parameters():
            parameter.grad = gradients[name]

    def step(self, step, waits=False):
        self.model.zero_grad()
        for part in range(self.script.microbatches):
            tokens, labels = self.batch(step, part)
            if self.script.functional:
                self.functional_pass(tokens, labels)
                self.reach("backward", None)
                continue
            x = self.features(tokens, step)
            self.reach("data", x)
            if self.script.in_a_function:
                loss = checkpoint(self.loss, x, labels, use_reentrant=True)
            else:
                loss = self.loss(x, labels)
            self.reach("forward", loss)
            self.scaler.scale(loss).backward()
            self.reach("backward", loss)
        if self.script.clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1).item()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.reach("update", None if self.script.functional else loss)
        if waits:
            torch.tpu.synchronize()

    def state(self):
        return list(self.model.parameters()), torch.tensor(self.scaler.get_scale())


def assert_no_error_is_left():
    """Neither for this thread, nor for autograd's."""
    x, seen = torch.ones(1).to(DEVICE).requires_grad_(), []
    x.register_hook(lambda gradient: seen.append(gradient.item()))
    x.backward(torch.ones(1).to(DEVICE))
    torch.tpu.synchronize()
    assert seen == [1]


def check(script):
    ours, theirs = Run(script, DEVICE), Run(script, "cpu")
    error = torch.OutOfMemoryError if script.fault == "too large" else IndexError
    with torch.tpu.set_eager_mode(script.mode):
        for step in range(STEPS):
            if step == script.bad_step:
                with pytest.raises(error):
                    ours.step(step, waits=True)
            else:
                ours.step(step)
                theirs.step(step)
    assert_matches(ours.state(), theirs.state(), rtol=1e-4, atol=1e-4)
    assert_no_error_is_left()


SCRIPTS = {
    "a scaler": Script(scales=True),
    "a scaler and clipping": Script(scales=True, clips=True),
    "a scaler's first step": Script("fused", bad_step=0, scales=True, reads=("update",)),
    "an optimizer that reads": Script("adafactor"),
    "an optimizer that reads, at first": Script("adafactor", bad_step=0),
    "a count in a group": Script("counts in its group"),
    "a first parameter on the host": Script("after one on the host"),
    "steps in hooks": Script("in hooks"),
    "the last update is still pending": Script(reads=("backward",), trains_only_the_head=True),
    "and this one comes later": Script(
        launches=("backward",), reads=("update",), trains_only_the_head=True
    ),
    "an update by hand comes later": Script("by hand", launches=("backward",)),
    "and op by op": Script("by hand", mode=torch.tpu.EagerMode.DEFER_NEVER),
    "a read of what was launched before": Script(launches=("forward",), reads=("update",)),
    "a check in either pass": Script(launches=("forward", "backward")),
    "a forward pass in a Function": Script(launches=("forward",), in_a_function=True),
    "torch.func": Script(functional=grad, bad_step=3),
    "forward mode": Script(functional=jacfwd),
    "torch.func by hand": Script("by hand", functional=grad),
    "and later": Script("by hand", bad_step=0, functional=grad, launches=("backward",)),
    "torch.func op by op": Script(functional=grad, mode=torch.tpu.EagerMode.DEFER_NEVER),
    "torch.func twice over": Script("by hand", functional=grad, adapts=True),
    "torch.func's second step": Script(functional=grad, bad_step=1, fault="token"),
}
BAD_DATA = {
    "accumulated op by op": Script(
        fault="row", microbatches=2, regresses=True, mode=torch.tpu.EagerMode.DEFER_NEVER
    ),
    "launched before": Script(fault="row", launches=("data",), regresses=True),
    "from a thread": Script(fault="row", prepares_on_a_thread=True, regresses=True),
    "launched with the last step": Script(fault="row", bad_step=3, prepares_on_a_thread=True),
}


@pytest.mark.parametrize("script", (SCRIPTS | BAD_DATA).values(), ids=SCRIPTS | BAD_DATA)
def test_a_failed_check(script):
    check(script)


def random_script(seed):
    draw = random.Random(seed)
    script = Script(
        optimizer=draw.choice([name for name in OPTIMIZERS if name != "in hooks"]),
        bad_step=draw.randrange(STEPS - 1),
        fault=draw.choice(["label", "token", "row"]),
        launches=tuple(point for point in POINTS if draw.random() < 0.2),
        reads=tuple(point for point in POINTS if draw.random() < 0.2),
        microbatches=draw.choice([1, 1, 2]),
        trains_only_the_head=draw.random() < 0.3,
        regresses=draw.random() < 0.5,
        prepares_on_a_thread=draw.random() < 0.3,
        mode=torch.tpu.EagerMode.DEFER_NEVER if draw.random() < 0.15 else Script.mode,
    )
    script.in_a_function = script.fault != "row" and draw.random() < 0.2
    script.scales = script.optimizer != "by hand" and draw.random() < 0.2
    script.clips = script.scales and not script.trains_only_the_head and draw.random() < 0.5
    return script


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 500))]
)
def test_random_scripts(seed):
    check(random_script(seed))


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.full) for n in range(100)])
def test_random_scripts_with_torch_func(seed):
    draw, script = random.Random(-seed), random_script(seed)
    script.functional, script.adapts = draw.choice([grad, jacrev]), draw.random() < 0.4
    check(dataclasses.replace(script, reads=(), scales=False, clips=False))


def test_a_scaler_with_two_fused_optimizers():
    def train(device, labels):
        torch.manual_seed(0)
        layers = [nn.Linear(3, 3).to(device) for _ in range(2)]
        optimizers = [optim.SGD(layer.parameters(), 0.5, 0.9, fused=True) for layer in layers]
        scaler, x = torch.amp.GradScaler(torch.device(device).type), torch.ones(1, 3).to(device)
        optimizers[1].register_step_post_hook(lambda *_: layers[1].bias.cpu())

        def step(label):
            for layer, optimizer in zip(layers, optimizers, strict=True):
                optimizer.zero_grad()
                if layer is layers[1] or label != 7:
                    loss = F.cross_entropy(layer(x), torch.tensor([label]).to(device))
                    scaler.scale(loss).backward()
                    scaler.step(optimizer)
            scaler.update()

        for label in labels:
            with pytest.raises(IndexError) if label == 7 else contextlib.nullcontext():
                step(label)
        return [list(layer.parameters()) for layer in layers]

    assert_matches(train(DEVICE, [0, 1, 7, 2, 0]), train("cpu", [0, 1, 2, 0]))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_model_on_two_devices(frozen):
    run_script(
        f"""
        import pytest
        from support import assert_matches

        def train(first, second, batches):
            torch.manual_seed(0)
            table, head = torch.nn.Embedding(4, 4).to(first), torch.nn.Linear(4, 3).to(second)
            weights = [*table.requires_grad_({not frozen}).parameters(), *head.parameters()]
            optimizer = torch.optim.Adam(weights, 0.1)

            def step(token, label):
                optimizer.zero_grad()
                logits = head(table(torch.tensor([token]).to(first)).to(second))
                labels = torch.tensor([label]).to(second)
                torch.nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                torch.tpu.synchronize("tpu:1")

            for batch in batches:
                if 7 in batch:
                    pytest.raises(IndexError, step, *batch)
                else:
                    step(*batch)
            return weights

        ours = train("tpu:0", "tpu:1", [(0, 0), (7, 0), (1, 1), (0, 7), (2, 2)])
        assert_matches(ours, train("cpu", "cpu", [(0, 0), (1, 1), (2, 2)]))
        with pytest.raises(IndexError):
            ours[0][torch.tensor([7]).to("tpu:0")].to("tpu:1").cpu()
        """,
        TORCH_TPU_PLATFORM="cpu",
        TORCH_TPU_CPU_DEVICES=2,
    )


def test_one_optimizer_for_models_on_two_devices():
    run_script(
        """
        import pytest
        from support import assert_matches

        def train(devices, batches):
            torch.manual_seed(0)
            tables = [torch.nn.Embedding(4, 4).to(device) for device in devices]
            optimizer = torch.optim.Adam([table.weight for table in tables], 0.1)

            def step(tokens):
                optimizer.zero_grad()
                for table, token, device in zip(tables, tokens, devices):
                    table(torch.tensor([token]).to(device)).square().sum().backward()
                optimizer.step()

            for batch in batches:
                pytest.raises(IndexError, step, batch) if 7 in batch else step(batch)
            return [table.weight for table in tables]

        ours = train(["tpu:0", "tpu:1"], [(0, 0), (7, 0), (1, 1), (0, 7), (2, 2)])
        assert_matches(ours, train(["cpu", "cpu"], [(0, 0), (1, 1), (2, 2)]))
        """,
        TORCH_TPU_PLATFORM="cpu",
        TORCH_TPU_CPU_DEVICES=2,
    )


def test_a_step_that_does_not_fit():
    on_strict(
        """
        import dataclasses
        from test_failed_steps import SCRIPTS, check
        ballast = torch.ones(45_000_000).to("tpu")
        for name, script in SCRIPTS.items():
            print(name)
            check(dataclasses.replace(script, fault="too large"))
        """,
        STRICT_PLUGIN_MEMORY=200_000_000,
    )
