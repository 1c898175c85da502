"""Sparse tensors against the CPU. `make conformance` has the elementwise ops and the reductions."""

import copy
import io
import pickle

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count, program_text, run_script

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def thin(*sizes):
    return torch.randn(sizes) * (torch.rand(sizes) < 0.4)


def repeated(device, *sizes, sparse_dim=None, entries=14, dtype=torch.float32):
    """In no order, and with duplicates."""
    sparse_dim = len(sizes) if sparse_dim is None else sparse_dim
    indices = torch.stack([torch.randint(size, (entries,)) for size in sizes[:sparse_dim]])
    values = (4 * torch.randn(entries, *sizes[sparse_dim:])).round().to(dtype)
    return torch.sparse_coo_tensor(indices.to(device), values.to(device), sizes)


def parts(x):
    if x.layout == COO:
        return x._indices(), x._values(), torch.tensor(x.is_coalesced()), torch.tensor(x.shape)
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("sparse_dim", [1, 2, 3])
def test_coalescing_and_making_dense(dtype, sparse_dim):
    def program(device):
        x = repeated(device, 3, 2, 4, sparse_dim=sparse_dim, dtype=dtype)
        return parts(x.coalesce()), x.to_dense()

    assert_like_cpu(program)


def test_indices_beyond_32_bits():
    def program(device):
        indices = torch.tensor([[2**32 + 1, 1, 2**32 + 1], [0, 0, 0]]).to(device)
        return parts(torch.sparse_coo_tensor(indices, torch.rand(3).to(device)).coalesce())

    assert_like_cpu(program)


LAYOUTS = [(COO, None), (CSR, None), (CSC, None), (torch.sparse_bsr, 2), (torch.sparse_bsc, 2)]


@pytest.mark.parametrize(("layout", "block"), LAYOUTS)
@pytest.mark.parametrize("fill", [0, 1])
def test_conversions(layout, block, fill):
    def program(device):
        dense = (thin(4, 6) * fill).to(device)
        x = dense.to_sparse(layout=layout, blocksize=block and (block, block))
        others = [] if block else [x.to_sparse_csr(), x.to_sparse_csc()]
        return x, x.to_dense(), x.to_sparse().coalesce(), x.cpu().to(device).double(), others

    assert_like_cpu(program)


def test_batches_of_compressed_matrices():
    def program(device):
        dense = (thin(3, 4).ne(0) * torch.rand(2, 2, 3, 4).add(1)).to(device)
        return [
            (x, x.to_dense(), x.to_sparse()) for x in (dense.to_sparse_csr(), dense.to_sparse_csc())
        ]

    assert_like_cpu(program)


@pytest.mark.parametrize("layout", [COO, CSR])
def test_saving_and_loading(layout):
    host = thin(4, 5).to_sparse(layout=layout)
    x = host.to(DEVICE) * 1
    for source, target in [(x, None), (x, "cpu"), (host, DEVICE)]:
        torch.save({"x": source}, file := io.BytesIO())
        back = torch.load(io.BytesIO(file.getvalue()), map_location=target)["x"]
        assert back.device == torch.device(target or DEVICE)
        assert_matches(back, host)
    assert_matches([pickle.loads(pickle.dumps(x)), copy.deepcopy(x)], [host, host])
    assert "device='tpu:0'" in repr(x)


def test_a_module_with_sparse_state():
    module = torch.nn.Module()
    module.register_buffer("edges", thin(3, 3).to_sparse())
    module.weight = torch.nn.Parameter(thin(3, 3).to_sparse())
    doubled = {name: 2 * x for name, x in module.state_dict().items()}
    moved = module.to(DEVICE)
    assert {x.device.type for x in moved.state_dict().values()} == {"tpu"}
    moved.load_state_dict(doubled)
    assert_matches(moved.cpu().state_dict(), doubled)


def randn(device, *sizes):
    return torch.randn(sizes).to(device).requires_grad_()


#: Each takes a sparse [4, 5] and a dense [5, 3].
DIFFERENTIABLE = {
    "mm": torch.sparse.mm,
    "matmul": lambda x, w: x @ w,
    "transposed": lambda x, w: w.T @ x.t(),
    "mv": lambda x, w: x @ w[:, 0],
    "addmm": lambda x, w: torch.sparse.addmm(w[:4], x, w, beta=2, alpha=3),
    "sum": lambda x, w: x.sum() * w,
    "dense": lambda x, w: x.to_dense() @ w,
    "added": lambda x, w: w[:, :1].T.expand(4, 5) + x,
}
ONLY_COO = {
    "mask": lambda x, w: (w[:4] @ w.T).sparse_mask(x.detach()),
    "scaled": lambda x, w: x * w.detach()[:, 0],
    "sum of rows": lambda x, w: torch.sparse.sum(x, 0).to_dense() @ w,
    "sum of all": lambda x, w: torch.sparse.sum(x, (0, 1)) * w,
    "softmax": lambda x, w: torch.sparse.mm(torch.sparse.softmax(x, 1), w),
    "log_softmax": lambda x, w: torch.sparse.log_softmax(x, 0).to_dense() @ w,
    "values": lambda x, w: x.coalesce().values().sum() * w,
    "sparse factors": lambda x, w: torch.sparse.mm(x, w.relu().to_sparse()),
    "elementwise": lambda x, w: x * (w[:4] @ w.T).relu().to_sparse(),
    "joined": lambda x, w: x + (w[:4] @ w.T).relu().to_sparse(),
    "sparse mask": lambda x, w: x.sparse_mask((w[:4] @ w.T).detach().relu().to_sparse()),
    "bmm": lambda x, w: torch.bmm(torch.stack([x, 2 * x]).detach(), torch.stack([w, w.sin()])),
}
ONLY_CSR = {
    "sampled": lambda x, w: torch.sparse.sampled_addmm(x, w[:4], w.T, beta=2),
    "amax": lambda x, w: torch.sparse.mm(x, w, "amax"),
    "mean": lambda x, w: torch.sparse.mm(x, w, "mean"),
}


@pytest.mark.parametrize(
    ("layout", "name"),
    [(layout, name) for layout in ("coo", "repeated", "csr") for name in DIFFERENTIABLE]
    + [(layout, name) for layout in ("coo", "repeated") for name in ONLY_COO]
    + [("csr", name) for name in ONLY_CSR],
)
def test_values_and_gradients(layout, name):
    def program(device):
        x = repeated(device, 4, 5)
        x = {"coo": x.coalesce, "repeated": x.clone, "csr": x.to_sparse_csr}[layout]()
        x, w = x.requires_grad_(), randn(device, 5, 3)
        y = (DIFFERENTIABLE | ONLY_COO | ONLY_CSR)[name](x, w).to_dense()
        found = torch.autograd.grad(y, (x, w), torch.randn(y.shape).to(device), allow_unused=True)
        return y, [each.to_dense() for each in found if each is not None]

    assert_like_cpu(program)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_ops_along_sparse_and_dense_axes(dim):
    def program(device):
        x = repeated(device, 3, 4, 3, sparse_dim=2).requires_grad_()
        results = torch.sparse.softmax(x, dim).to_dense(), torch.sparse.sum(x, dim).to_dense()
        grad = torch.autograd.grad(sum(y.sin().sum() for y in results), x)[0]
        picked = x.detach().index_select(dim, torch.tensor([2, 0, 2]).to(device))
        return results, grad.to_dense(), picked.to_dense()

    assert_like_cpu(program)


def test_results_that_are_sparse():
    def program(device):
        a, b = (thin(4, 4).to(device).to_sparse() for _ in range(2))
        c, d = a.to_sparse_csr(), b.to_sparse_csr()
        coo = a + b, a - b, a * b
        a.add_(b, alpha=2).mul_(3)
        return (
            [parts(x) for x in coo],
            a.to_dense(),
            c + d,
            c + d.to_dense(),
            (c * d).to_dense(),
            (c @ d).to_dense(),
            torch.hspmm(a, b.to_dense()).to_dense(),
        )

    assert_like_cpu(program)


def test_autocast():
    x, w = thin(4, 5).mul(4).round().to_sparse(), torch.randn(5, 3).round()
    with torch.autocast("tpu"):
        results = [
            torch.sparse.mm(y.to(DEVICE), w.to(DEVICE).bfloat16()) for y in (x, x.to_sparse_csr())
        ]
    assert_matches(results, [(x @ w).bfloat16()] * 2)


def test_a_second_device():
    source = """
        x = torch.eye(3).to_sparse().to("tpu:1")
        results = x + x, x.to_sparse_csr(), x.t().coalesce(), x @ x.to_dense(), x.to("tpu:0")
        print([y.device.index for y in results], [y.to_dense().sum().item() for y in results])
    """
    printed = run_script(source, TORCH_TPU_PLATFORM="cpu", TORCH_TPU_CPU_DEVICES=2).stdout
    assert printed == "[1, 1, 1, 1, 0] [6.0, 3.0, 3.0, 3.0, 3.0]\n"


def test_a_factor_for_each_row_is_not_broadcast():
    size = 1 << 20
    x = repeated(DEVICE, size, size)
    factors = torch.arange(size, device=DEVICE).float()[:, None]
    assert_matches((x * factors)._values(), x._values() * x._indices()[0])


def test_a_long_product_goes_in_blocks():
    def program(device):
        x, w = repeated(device, 50, 40, entries=5000), torch.randn(40, 4096).round().to(device)
        sampled = torch.sparse.sampled_addmm(
            torch.ones(110, 40).to_sparse_csr().to(device), w.repeat(3, 1)[:110], w.T
        )
        if device != "cpu":
            assert "stablehlo.while" in program_text(lambda: x @ w)
        return x @ w, sampled

    assert_like_cpu(program)


def test_products_and_sums_read_nothing():
    x, w = repeated(DEVICE, 4, 5), randn(DEVICE, 5, 3)
    csr = x.to_sparse_csr()
    torch.tpu.reset_stats()
    ((x + x) @ w + csr @ w + (2 * x).to_dense() @ w).sum().backward()
    assert (count("launches"), count("host_syncs")) == (0, 0)


def test_an_index_out_of_range_is_an_error():
    indices, values = torch.tensor([[0], [7]]).to(DEVICE), torch.ones(1, device=DEVICE)
    with pytest.raises(RuntimeError, match="size is inconsistent with indices"):
        torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=True)
    with pytest.raises(RuntimeError, match="col_indices < ncols"):
        torch.sparse_csr_tensor([0, 1, 1], [7], [1.0], (2, 2), device=DEVICE, check_invariants=True)
    x = torch.sparse_coo_tensor(indices, values, (2, 2))
    for use in (x.to_dense, lambda: x @ torch.ones(2, 2, device=DEVICE)):
        with pytest.raises(IndexError, match="out of range"):
            use().cpu()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x: x.cos(), NotImplementedError, "aten::cos.* sparse layout on the tpu"),
        (lambda x: x.to_sparse_csr().cumsum(0), RuntimeError, "(?i)cumsum|sparse"),
        (lambda x: x @ torch.ones(3, 2), RuntimeError, "same device"),
        (lambda x: x @ torch.ones(2, 2, device=DEVICE), RuntimeError, "cannot be multiplied"),
        (lambda x: torch.ones(3, 3) + x, RuntimeError, "same device"),
        (lambda x: x + x.to_dense(), RuntimeError, r"Use add\(dense, sparse\)"),
    ],
)
def test_mistakes(use, error, message):
    with pytest.raises(error, match=message):
        use(repeated(DEVICE, 3, 3))
