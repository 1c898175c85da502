"""After a step fails, the model and its optimizer are as they were, and training goes on."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_matches, count, on_strict, program_text, run_script, to_host
from torch import nn

OPTIMIZERS = {
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "nadam": lambda parameters: torch.optim.NAdam(parameters, 0.01),
    # One reads a value in its step, and the other keeps a copy of the gradient.
    "adafactor": torch.optim.Adafactor,
    "rprop": torch.optim.Rprop,
    "fused": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True),
}


class Training:
    def __init__(self, optimizer="adamw", device=DEVICE):
        torch.manual_seed(0)
        self.device = device
        self.model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def loss(self, seed, label=0, rows=8, square=False):
        x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
        labels = torch.arange(rows) % 3
        labels[0] = label
        y = self.model(x.to(self.device))
        if square:
            y = (y @ y.T).softmax(-1) @ y
        return F.cross_entropy(y, labels.to(self.device))

    def step(self, seed, **options):
        self.optimizer.zero_grad()
        loss = self.loss(seed, **options)
        loss.backward()
        self.optimizer.step()
        return loss

    def state(self):
        return copy.deepcopy(
            to_host([self.model.state_dict(), self.optimizer.state_dict()["state"]])
        )


def reference(optimizer, seeds):
    training = Training(optimizer, "cpu")
    for seed in seeds:
        training.step(seed)
    return training.state()


@pytest.mark.parametrize("good", [0, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_bad_label(optimizer, good):
    training = Training(optimizer)
    for seed in range(good):
        training.step(seed)
    before = training.state()
    with pytest.raises(IndexError, match="nll_loss"):
        training.step(9, label=7).item()
    assert_matches(training.state(), before, rtol=0, atol=0)
    training.step(good)
    assert_matches(training.state(), reference(optimizer, range(good + 1)))


def test_a_bad_label_before_a_compiled_optimizer():
    training = Training()
    training.optimizer.step = torch.compile(training.optimizer.step)
    training.step(0)
    with pytest.raises(IndexError, match="nll_loss"):
        training.step(9, label=7).item()
    assert_matches(training.state(), reference("adamw", [0]))


def test_a_bad_label_long_before_a_read_costs_only_its_own_step():
    training = Training("momentum")
    for seed in range(12):
        training.step(seed, label=7 if seed == 3 else 0)
    with pytest.raises(IndexError, match="nll_loss"):
        torch.tpu.synchronize()
    assert_matches(training.state(), reference("momentum", [0, 1, 2, *range(4, 12)]))
    assert count("host_syncs") < 20


def test_a_bad_label_among_accumulated_gradients():
    training = Training()
    training.step(0)
    weights, counts = training.state()
    training.optimizer.zero_grad()
    for label in (7, 0, 0):
        training.loss(1, label).backward()
    training.optimizer.step()
    with pytest.raises(IndexError, match="nll_loss"):
        torch.tpu.synchronize()
    assert_matches(training.state()[1], counts, rtol=0, atol=0)
    for name, weight in training.model.named_parameters():
        assert_matches(weight, weights[name], rtol=0, atol=0)


def test_a_bad_index_in_a_branch_is_raised_once():
    weight, index = torch.ones(3).to(DEVICE).requires_grad_(), torch.tensor([9]).to(DEVICE)
    branches = (lambda w, i: w[i].sum(), lambda w, _: w.sum())
    loss = torch.cond(weight.sum() > 0, *branches, (weight, index))
    loss.backward()
    torch.optim.SGD([weight], 1).step()
    with pytest.raises(IndexError):
        loss.item()
    assert weight.tolist() == [1, 1, 1]


def test_a_bad_index_after_a_step_leaves_the_step():
    training, table = Training(), torch.ones(3).to(DEVICE)
    training.step(0)
    with pytest.raises(IndexError, match="index"):
        table[torch.tensor([3])].cpu()
    assert_matches(training.state(), reference("adamw", [0]))


def test_all_the_writes_of_a_step_share_one_condition():
    def conditions(layers):
        model = nn.Sequential(nn.Embedding(4, 4), *(nn.Linear(4, 4) for _ in range(layers)))
        optimizer = torch.optim.AdamW(model.to(DEVICE).parameters())
        tokens = torch.arange(4).to(DEVICE)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()

        return program_text(step).count("(tensor<i1>, tensor<i1>) -> (tensor<i1>)")

    assert conditions(4) == conditions(1) > 0


WRITES = {
    "index_add_": lambda x, table, i: x.index_add_(0, i, table[:2]),
    "index_put_": lambda x, table, i: x.index_put_((i,), table[0]),
    "a slice": lambda x, table, i: x[1:3].copy_(table[i]),
    "a flat slice": lambda x, table, i: x.view(-1)[1:5].add_(table[i].flatten()),
    "a copy of a written tensor": lambda x, table, i: x.copy_((x + table[i].sum()).mul_(2)),
    "twice": lambda x, table, i: x.add_(table[i].sum()).mul_(2),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_bad_index_stops_only_the_writes_that_need_it(name):
    x, table, other = (torch.randn(4, 2) for _ in range(3))
    ours = [each.to(DEVICE) for each in (x, table, other)]
    WRITES[name](*ours[:2], torch.tensor([1, 4]).to(DEVICE))
    ours[2].add_(1)
    with pytest.raises(IndexError):
        torch.tpu.synchronize()
    assert_matches(ours, [x, table, other + 1], rtol=0, atol=0)
    WRITES[name](*ours[:2], torch.tensor([1, 3]).to(DEVICE))
    assert_matches(ours[0], (WRITES[name](x, table, torch.tensor([1, 3])), x)[1])


TOO_LARGE = """
import pytest
from support import assert_matches
from test_recovery import Training, reference
for optimizer, good in [("momentum", 0), ("adamw", 2), ("fused", 0)]:
    training = Training(optimizer)
    for seed in range(good):
        training.step(seed)
    before = training.state()
    limit()
    for fail in (training.step, training.loss):
        with pytest.raises(torch.OutOfMemoryError):
            fail(9, rows=ROWS, square=True).item()
        assert_matches(training.state(), before, rtol=0, atol=0)
    training.step(good)
    assert_matches(training.state(), reference(optimizer, range(good + 1)))
"""


@pytest.mark.full
def test_a_step_that_the_host_has_no_room_for():
    limit = """
import functools, resource
ROWS = 20_000
@functools.cache
def limit():
    Training().step(0).item()
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
"""
    run_script(limit + TOO_LARGE, TORCH_TPU_PLATFORM="cpu", MALLOC_ARENA_MAX=2)


def test_a_step_that_does_not_fit_beside_other_tensors():
    limit = """
ROWS = 2500
ballast = torch.ones(45_000_000).to("tpu")
def limit(): pass
"""
    on_strict(limit + TOO_LARGE, STRICT_PLUGIN_MEMORY=200_000_000)


@pytest.mark.parametrize("kind", ["compile", "allocation", "launch"])
def test_each_one_of_a_run_fails_in_turn(kind, tmp_path):
    printed = on_strict(
        f"""
        import itertools
        from test_recovery import Training, reference
        from torch_tpu import _C

        def train(failure):
            _C.forget_programs()
            os.environ["STRICT_PLUGIN_FAIL"] = failure
            training, losses, errors = Training(), [], 0
            while len(losses) < 3:
                try:
                    losses.append(training.step(len(losses)).item())
                except RuntimeError as error:
                    assert "STRICT_PLUGIN_FAIL" in str(error)
                    errors += 1
                    assert_matches(training.state(), reference("adamw", range(len(losses))))
            del os.environ["STRICT_PLUGIN_FAIL"]
            assert_matches(training.state(), reference("adamw", range(3)))
            # An allocation is tried again, after the other programs have been unloaded.
            return losses, (errors, count("program_bytes"))

        expected, undisturbed = train("")
        noticed = []
        for number in itertools.count(1):
            losses, signs = train("{kind}:" + str(number))
            assert losses == expected
            if any(noticed) and signs == undisturbed:
                break  # the run has no such one
            noticed.append(signs != undisturbed)
        print(len(noticed))
        """,
        TORCH_TPU_CACHE_DIR="" if kind == "compile" else tmp_path,
    ).stdout
    assert int(printed) >= {"compile": 2, "allocation": 40, "launch": 4}[kind]


@pytest.mark.full
def test_accelerate_and_lightning_find_a_batch_size(tmp_path):
    on_strict(
        f"""
        import accelerate, lightning
        from test_recovery import Training
        from torch_tpu.integrations.lightning import TPUStrategy

        training, alone = Training(), Training(device="cpu")

        @accelerate.find_executable_batch_size(
            starting_batch_size=1 << 13, reduce_batch_size_fn=iter([1 << 12, 1 << 9]).__next__
        )
        def train(rows):
            training.step(0, rows=rows, square=True).item()
            return rows

        alone.step(0, rows=train(), square=True)
        assert_matches(list(training.model.parameters()), list(alone.model.parameters()))

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.batch_size, self.layer = 1, torch.nn.Linear(4, 4)

            def training_step(self, x):
                y = self.layer(x)
                return ((y @ y.T).softmax(-1) @ y).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.randn(1 << 15, 4), self.batch_size)

        module = Module()
        before = module.layer.weight.detach().clone()
        os.chdir("{tmp_path}")
        trainer = lightning.Trainer(strategy=TPUStrategy(), logger=False)
        tuner = lightning.pytorch.tuner.Tuner(trainer)
        assert 512 <= tuner.scale_batch_size(module, init_val=1024, steps_per_trial=2) < 4096
        assert_matches(module.layer.weight, before, rtol=0, atol=0)
        """,
        STRICT_PLUGIN_MEMORY=50_000_000,
    )


def test_a_step_that_halts_names_the_cause_in_every_tensor():
    on_strict(
        """
        from test_recovery import Training
        training = Training()
        training.step(0).item()
        os.environ["STRICT_PLUGIN_FAIL"] = "run"
        with pytest.raises(RuntimeError, match="halted"):
            training.step(1).item()
        del os.environ["STRICT_PLUGIN_FAIL"]
        for tensor in training.model.state_dict().values():
            with pytest.raises(RuntimeError, match="halted"):
                tensor.cpu()
        """
    )


def test_kept_outputs_do_not_keep_the_weights_of_their_steps():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2)).to(device)
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
        for step in range(30):
            optimizer.zero_grad()
            out = model(torch.randn(2, 256).to(device))
            loss = out.square().mean()
            loss.backward()
            optimizer.step()
            if step >= 5:
                kept.append(out.detach())
            del out
            loss.item()
            held.append((count("buffer_bytes"), torch.tpu.memory_allocated()))
        return kept

    held, weights = [], 256 * 256 * 4
    before = count("buffer_bytes"), torch.tpu.memory_allocated()
    kept = train(DEVICE)
    for buffers, allocated in held:
        assert buffers - before[0] < 4 * weights
        assert buffers - before[0] <= allocated - before[1] + 4096
    assert_matches(kept, train("cpu"))


@pytest.mark.full
def test_memory_is_flat_over_a_long_loop():
    run_script(
        """
        import collections, gc, resource
        kept, used = collections.deque(maxlen=20), []
        model = torch.nn.Linear(64, 64).to("tpu")
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5000):
            head = torch.nn.Linear(64, 2).to("tpu")
            optimizer.zero_grad()
            out = head(model(torch.randn(4, 64).to("tpu")))
            torch.nn.functional.cross_entropy(out, torch.randint(2, (4,)).to("tpu")).backward()
            optimizer.step()
            kept.append((out.detach(), torch.tpu.current_stream().record_event()))
            if step % 1000 == 999:
                gc.collect()
                pages = int(open("/proc/self/statm").read().split()[1])
                used.append((pages * resource.getpagesize(), torch.tpu.stats()["buffer_bytes"]))
        print(used)
        assert used[-1][0] - used[0][0] < 4 << 20, used
        assert used[-1][1] <= used[0][1], used
        """
    )
