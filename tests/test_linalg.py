"""What OpInfo's small, well-behaved samples miss: the blocked algorithms, hard matrices, and failures."""

import numpy as np
import pytest
import torch
from torch import linalg
from torch.utils._pytree import tree_map

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=["f32", "c128"])


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def on_device(function, *tensors):
    return tree_map(torch.Tensor.cpu, function(*(tensor.to("tpu") for tensor in tensors)))


def assert_near(actual, expected, roundings=100):
    assert (actual - expected).norm() <= roundings * torch.finfo(actual.dtype).eps * expected.norm()


def assert_orthonormal(vectors):
    assert_near(vectors.mH @ vectors, torch.eye(vectors.shape[-1]).expand(*vectors.shape[:-2], -1, -1), 20)


@each_dtype
def test_blocked_cholesky(dtype):
    x = random(2, 150, 300, dtype=dtype)
    a = x @ x.mH
    factor = on_device(linalg.cholesky, a)
    assert_near(factor, linalg.cholesky(a))
    assert_near(on_device(torch.cholesky_solve, x, factor), torch.cholesky_solve(x, factor))


@each_dtype
@pytest.mark.parametrize("shape", [(2, 140, 170), (290, 260)], ids=["wide", "tall"])
def test_blocked_lu_and_qr(dtype, shape):
    a = random(*shape, dtype=dtype)
    p, lower, upper = on_device(linalg.lu, a)
    assert_near(p @ lower @ upper, a)
    assert lower.abs().max() < 1.5
    q, r = on_device(linalg.qr, a)
    assert_near(q @ r.triu(), a, 20)
    assert_orthonormal(q)


def hard_matrices(n, dtype):
    x = random(n, n, dtype=dtype)
    eye = torch.eye(n, dtype=dtype)
    graded = x * torch.logspace(0, -12, n)
    return torch.stack([x, x[:, :2] @ x[:2], x * 0, x * 0 + 1, eye, eye.roll(1, 0), linalg.qr(x).Q, graded, x.triu(1)])


@each_dtype
def test_svd_and_eigh_of_hard_matrices(dtype):
    a = hard_matrices(33, dtype)
    u, s, vh = on_device(linalg.svd, a)
    hermitian = a + a.mH
    values, vectors = on_device(linalg.eigh, hermitian)
    for i in range(len(a)):
        assert_near(u[i] * s[i] @ vh[i], a[i], 20)
        assert_near(s[i], linalg.svdvals(a[i]), 20)
        assert_near(vectors[i] * values[i] @ vectors[i].mH, hermitian[i], 20)
    for basis in (u, vh, vectors):
        assert_orthonormal(basis)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_svd_of_a_tall_matrix_whose_squares_are_out_of_range(scale):
    a = random(200, 7)
    u, s, vh = on_device(lambda x: linalg.svd(x, full_matrices=False), a * scale)
    assert_near(u * (s / scale) @ vh, a, 20)


@each_dtype
def test_eig_of_hard_matrices(dtype):
    a = hard_matrices(9, dtype)
    values, vectors = on_device(linalg.eig, a)
    for i in range(len(a)):
        matrix = a[i].to(vectors.dtype)
        assert_near(matrix + matrix @ vectors[i] - vectors[i] * values[i], matrix)
    torch.testing.assert_close(vectors.norm(dim=-2), torch.ones(len(a), 9), check_dtype=False)


@each_dtype
@pytest.mark.parametrize("hermitian", [False, True])
def test_ldl_with_blocks_and_exchanges(dtype, hermitian):
    x = random(4, 9, 9, dtype=dtype).tril(-1)
    a = x + (x.mH if hermitian else x.mT) + torch.diag(random(9)) / 2
    packed, pivots = linalg.ldl_factor(a, hermitian=hermitian)
    assert (pivots < 0).any()
    actual = on_device(lambda a: linalg.ldl_factor(a, hermitian=hermitian), a)
    assert torch.equal(actual.pivots, pivots)
    assert_near(actual.LD, packed)
    solution = on_device(lambda *args: linalg.ldl_solve(*args, hermitian=hermitian), packed, pivots, x)
    assert_near(a @ solution, x, 1000)


@pytest.mark.parametrize("length", [1, 131, 600, 2 * 131])
def test_long_fft_in_double_precision(length):
    x = random(2, length, dtype=torch.complex128)
    # On Intel's processors, PyTorch's own result for twice a prime is over 100 roundings out.
    exact = np.fft.ifft(x.numpy().astype(np.clongdouble)).astype(np.complex128)
    assert_near(on_device(torch.fft.ifft, x), torch.from_numpy(exact), 20)


@pytest.mark.parametrize("function", [linalg.cholesky_ex, linalg.inv_ex, linalg.lu_factor_ex, linalg.ldl_factor_ex])
def test_failures_are_reported_in_info_or_raised(mode, function):
    a = torch.stack([torch.eye(3), torch.diag(torch.tensor([1.0, 0.0, 1.0]))])
    assert on_device(function, a).info.tolist() == [0, 2]
    with pytest.raises(linalg.LinAlgError):
        on_device(lambda a: function(a, check_errors=True), a)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv, lambda a: linalg.solve(a, a)])
def test_the_checking_forms_raise_at_the_call(mode, function):
    with pytest.raises(linalg.LinAlgError, match="Batch element 1"):
        function(torch.stack([torch.eye(3), torch.zeros(3, 3)]).to("tpu"))


def test_iterations_end_on_nan():
    a = torch.full((4, 4), torch.nan)
    assert on_device(linalg.eigvalsh, a).isnan().all()
    assert on_device(linalg.matrix_exp, a).isnan().all()
    with pytest.raises(linalg.LinAlgError):
        on_device(linalg.svdvals, a)
    with pytest.raises(RuntimeError):
        on_device(linalg.eigvals, a)


def test_nothing_lies_below_the_diagonal_of_one_element():
    # The mask folds to a comparison of the constants 0 and -1, which XLA gets wrong unless told that they are signed.
    assert on_device(lambda a: a.tril(-1), torch.ones(1, 1)).item() == 0
