from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import data
from rsvd import SIGN_RULES, _lesson, halko, rsvd
from svdvit import Config, scale_pixels
from weights_convert import load_pretrained


def with_spectrum(values, rows, columns, batch=()):
    left, right = (
        torch.linalg.qr(torch.randn(*batch, n, len(values)).double()).Q for n in (rows, columns)
    )
    return left * values @ right.mT, left


# rsvd forms X Xᵀ only for a gradient.
@pytest.mark.parametrize("solver, needs_gradient", [(halko, False), (rsvd, False), (rsvd, True)])
@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_spectra_match_their_known_svd(seed, solver, needs_gradient):
    torch.manual_seed(seed)
    rows, columns = (int(torch.randint(1, [8, 40, 400][seed % 3], ())) for _ in range(2))
    side = min(rows, columns)
    rank = int(torch.randint(1, min(side, 8) + 1, ()))
    index = torch.arange(side).double()
    values = [0.6**index, (1 + index) ** -1.5, torch.where(index == 0, 30, 0.7**index)][seed // 10]
    values = values * 10.0 ** int(torch.randint(-6, 7, ()))
    x, left = with_spectrum(values, rows, columns, [(), (3,), (2, 2), (1,)][seed % 4])

    u, s, v = (t.double() for t in solver(x.float().requires_grad_(needs_gradient), rank))

    assert (u.shape, v.shape) == (left[..., :rank].shape, (*x.shape[:-2], columns, rank))
    assert torch.allclose(s, values[:rank].expand_as(s), rtol=5e-3, atol=0)
    assert (u * left[..., :rank]).sum(-2).abs().min() > 0.99
    assert (u.mT @ u - torch.eye(rank)).abs().max() < 1e-4
    assert (v.mT @ v - torch.eye(rank)).abs().max() < 1e-2
    assert ((u * s[..., None, :] @ v.mT - u @ u.mT @ x) / values[0]).abs().max() < 1e-5


@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_halko_is_pytorchs_from_the_same_random_numbers(iterations):
    x = torch.randn(2, 30, 20, dtype=torch.double)
    torch.manual_seed(0)
    theirs = [t[..., :4] for t in torch.svd_lowrank(x, 6, iterations)]
    torch.manual_seed(0)
    torch.testing.assert_close(list(halko(x, 4, 2, iterations)), theirs)


@pytest.mark.parametrize("iterations", [0, 2])
def test_rsvd_is_halko_started_from_x_transposed_omega(iterations, monkeypatch):
    """On a flat spectrum, where both are far from the exact SVD, and so can't agree by luck."""
    x, sketch = torch.randn(20, 30, dtype=torch.double), torch.randn(20, 6, dtype=torch.double)
    u, s, v = rsvd(x, 4, sketch=sketch, iterations=iterations)
    monkeypatch.setattr(torch, "randn", lambda *_, **__: x.T @ sketch)
    published_u, published_s, published_v = halko(x, 4, 2, iterations)
    signs = (u * published_u).sum(0).sign()
    torch.testing.assert_close((u, s, v), (published_u * signs, published_s, published_v * signs))
    assert not torch.allclose(s, torch.linalg.svdvals(x)[:4], rtol=1e-4)


@pytest.mark.parametrize("solver, needs_gradient", [(halko, False), (rsvd, False), (rsvd, True)])
@pytest.mark.parametrize("scale", [1e-25, 1e20, -1e30])
def test_any_scale_of_float32(scale, solver, needs_gradient):
    torch.manual_seed(0)
    values = 0.5 ** torch.arange(20.0)
    x, left = with_spectrum(values, 20, 30)
    u, s, v = solver((scale * x).float().requires_grad_(needs_gradient), 4)
    torch.testing.assert_close(s / abs(scale), values[:4], rtol=1e-4, atol=0)
    assert (u * left[:, :4]).sum(0).abs().min() > 0.9999
    torch.testing.assert_close(v.mT @ v, torch.eye(4), atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_the_gradient_scales_inversely(scale):
    torch.manual_seed(0)
    x, sketch = with_spectrum(0.7 ** torch.arange(20.0), 20, 30)[0].float(), torch.randn(20, 8)
    gradient = torch.func.grad(lambda m: rsvd(m, 4, sketch=sketch)[0].sum())
    torch.testing.assert_close(gradient(scale * x) * scale, gradient(x), atol=1e-3, rtol=1e-2)


def test_halko_keeps_the_small_pieces_that_rsvd_sends_to_it():
    values = torch.logspace(0, -6, 8, dtype=torch.double)
    x, left = with_spectrum(values, 40, 60)
    u, s, _ = halko(x, 8)
    torch.testing.assert_close(s, values, rtol=1e-8, atol=0)
    assert (u * left).sum(0).abs().min() > 1 - 1e-8


def test_second_derivatives_match_the_exact_svds():
    torch.manual_seed(0)
    x, weights = torch.randn(5, 7, dtype=torch.double), torch.randn(5, 2, dtype=torch.double)
    ours, exact = (
        torch.autograd.functional.hessian(lambda m, f=f: (f(m)[0][:, :2] ** 2 * weights).sum(), x)
        for f in (lambda m: rsvd(m, 2), lambda m: torch.linalg.svd(m, full_matrices=False))
    )
    torch.testing.assert_close(ours, exact, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64, torch.uint8])
@pytest.mark.parametrize("solver", [halko, rsvd])
def test_halves_and_integers_are_computed_in_float32(solver, dtype):
    x = torch.randint(9, (6, 9), generator=torch.Generator().manual_seed(0))
    expected = torch.linalg.svdvals(x.float())[:2]
    torch.testing.assert_close(solver(x.to(dtype), 2)[1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("solver", [halko, rsvd])
def test_vmap_and_func_grad(solver):
    torch.manual_seed(0)
    x = torch.randn(3, 6, 9, dtype=torch.double, requires_grad=True)
    exact = torch.linalg.svd(x, full_matrices=False).U[..., :2]
    each = torch.vmap(torch.func.grad(lambda m: (solver(m, 2)[0] ** 4).sum()), randomness="same")
    torch.testing.assert_close(
        each(x), torch.autograd.grad((exact**4).sum(), x)[0], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("solver", [halko, rsvd])
def test_complex_input_is_refused(solver):
    with pytest.raises(ValueError, match="complex"):
        solver(torch.randn(5, 9, dtype=torch.cfloat), 2)


def test_the_published_algorithm_has_no_gradient_on_a_blank_image():
    x = torch.zeros(20, 30, requires_grad=True)
    assert not torch.autograd.grad(halko(x, 4)[0].sum(), x)[0].isfinite().any()


HARD = {
    "zero": lambda m, n: torch.zeros(m, n),
    "constant": lambda m, n: torch.ones(m, n),
    "rank 1": lambda m, n: torch.randn(m, 1) @ torch.randn(1, n),
    "identity": lambda m, n: torch.eye(m, n),
    "repeated": lambda m, n: with_spectrum(torch.tensor([3, 3, 3, 1, 1.0]), m, n)[0],
    "random": lambda m, n: torch.randn(m, n),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(20, 30), (8, 8), (300, 20)])
@pytest.mark.parametrize("kind", HARD)
def test_outputs_and_gradients_are_finite(kind, shape, dtype):
    torch.manual_seed(0)
    for scale in (1e-6, 1, 1e6):
        for iterations in (0, 2, 8):
            x = (scale * HARD[kind](*shape)).to(dtype).requires_grad_()
            learned = x @ torch.randn(shape[1], 16, dtype=dtype)  # as deficient as x is
            for sketch in (None, learned):
                outputs = rsvd(x, 8, sketch=sketch, iterations=iterations)
                (gradient,) = torch.autograd.grad(
                    outputs, x, [torch.randn_like(t) for t in outputs]
                )
                assert all(t.isfinite().all() for t in (*outputs, gradient)), (scale, iterations)


@pytest.mark.parametrize("shape", [(2, 7, 9), (9, 6), (257, 5)])
@pytest.mark.parametrize("iterations", [0, 2])
def test_gradcheck(shape, iterations):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.double, requires_grad=True)
    sketch = torch.randn(shape[-2], 4, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x, o: rsvd(x, 3, sketch=o, iterations=iterations),
        (x, sketch),
        fast_mode=shape[-2] > 100,
    )


def test_gradient_agrees_with_the_exact_svd():
    torch.manual_seed(0)
    x = with_spectrum(0.8 ** torch.arange(40.0), 40, 60)[0].requires_grad_()
    u, s, v = rsvd(x, 8, iterations=10)
    exact_u, exact_s, exact_vt = torch.linalg.svd(x, full_matrices=False)
    signs = (u * exact_u[:, :8]).sum(0).sign().detach()
    exact = exact_u[:, :8] * signs, exact_s[:8], exact_vt[:8].T * signs
    directions = [torch.randn_like(t) for t in exact]
    ours, theirs = (torch.autograd.grad(t, x, directions)[0] for t in ((u, s, v), exact))
    assert (ours - theirs).norm() / theirs.norm() < 1e-4


@pytest.mark.parametrize("rule", [rule for rule in SIGN_RULES if rule != "first"])
def test_a_rule_makes_signs_independent_of_the_sketch(rule):
    torch.manual_seed(0)
    x = with_spectrum(0.6 ** torch.arange(20.0), 20, 30, (5,))[0]
    first, second = (rsvd(x, 4, signs=rule)[0] for _ in range(2))
    assert torch.allclose(first, second, atol=1e-5) == (rule != "solver")
    scores = {
        "skew": (first**3).sum(1),
        "sum": first.sum(1),
        "peak": first.gather(1, first.abs().argmax(1, keepdim=True)),
    }
    assert rule == "solver" or (scores[rule] > 0).all()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(half):
    x, sketch = torch.randn(2, 20, 30).to(half), torch.randn(20, 8)
    expected = rsvd(x.float(), 4, sketch=sketch)
    with torch.autocast("cpu", half):
        found = rsvd(x, 4, sketch=sketch)
    assert all(
        a.dtype == torch.float32 and a.equal(b) for a, b in zip(found, expected, strict=True)
    )


def test_a_device_without_float64_is_never_given_any():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                seen.add((result.device.type, result.dtype))
            return result

    with FakeTensorMode(), Watch():  # Tensors with a device and a shape, but no numbers.
        outputs = rsvd(torch.empty(2, 20, 30, device="mps"), 4)
    assert [t.device.type for t in outputs] == ["mps"] * 3
    assert ("cpu", torch.float64) in seen and ("mps", torch.float64) not in seen


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_bad_matrix_gives_nan_and_spares_its_batch(bad):
    x = torch.randn(2, 20, 30)
    x[0, 3, 3] = bad
    u = rsvd(x, 4)[0]
    assert u[0].isnan().all() and u[1].isfinite().all()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"rank": 6}, "shorter side"),
        ({"rank": 0}, "shorter side"),
        ({"rank": 3, "sketch": torch.ones(5, 2)}, "at least 3 columns"),
        ({"rank": 3, "sketch": torch.ones(9, 4)}, "5 rows"),
        ({"rank": 3, "signs": "up"}, "signs must be"),
        ({"rank": 3, "iterations": -1}, "negative"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        rsvd(torch.ones(5, 9), **arguments)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_accuracy_on_real_tokens(real_tokens, needs_gradient):
    torch.manual_seed(0)
    u = rsvd(real_tokens.clone().requires_grad_(needs_gradient), 8)[0].double()
    exact, s, _ = torch.linalg.svd(real_tokens.double(), full_matrices=False)
    energy = ((u.mT @ real_tokens.double()) ** 2).sum((1, 2)) / (s[:, :8] ** 2).sum(1)
    assert energy.min() >= 0.999
    assert (u[..., 7] * exact[..., 7]).sum(1).abs().median() >= 0.99
    assert (u.mT @ u - torch.eye(8)).abs().max() < 1e-4


@pytest.fixture(scope="module")
def real_tokens(real_data, real_weights):
    photos = data.Photos(data.load("cub", real_data)[0], 224, 0.875)
    images = scale_pixels(torch.stack([photos[i, None][0] for i in range(0, 1500, 125)]))
    return load_pretrained(Config(), real_weights).inspect(images, 11).tokens


def test_the_lesson_shows_the_error_falling_to_the_exact_one(capsys):
    _lesson()
    lines = capsys.readouterr().out.splitlines()
    errors = [[float(x) for x in line.split()[4:]] for line in lines if "spare" in line]
    exact = float(next(line for line in lines if line.startswith("the exact")).split()[-1])
    assert errors[0][0] > errors[0][-1] > errors[-1][-1] == pytest.approx(exact, abs=1e-4)
    solver, first, ruled = (line for line in lines if line.startswith("signs="))
    assert "-1.00" in solver and "-" not in ruled and first.split()[1] == "+1.00"


def test_the_rule_first_fixes_the_first_sign_and_leaves_the_others():
    torch.manual_seed(0)
    x, sketch = torch.randn(20, 12, 30), torch.randn(12, 10)
    first, fixed, free = (rsvd(x, 4, sketch=sketch, signs=r)[0] for r in ("first", "sum", "solver"))
    assert first[..., 0].equal(fixed[..., 0]) and not first[..., 0].equal(free[..., 0])
    assert first[..., 1:].equal(free[..., 1:]) and not first[..., 1:].equal(fixed[..., 1:])


def test_the_rule_first_flips_as_halko_does_on_real_tokens(real_tokens):
    def flips(solver):
        """The share of each vector that comes back reversed from another sketch."""
        torch.manual_seed(0)
        pairs = [solver(real_tokens, 8)[0] * solver(real_tokens, 8)[0] for _ in range(20)]
        return (torch.cat(pairs).sum(1) < 0).float().mean(0)

    published = flips(halko)
    first, solver, fixed = (flips(partial(rsvd, signs=r)) for r in ("first", "solver", "sum"))
    # With these weights, halko also holds u2 and u3 fairly still, and the rule first doesn't.
    assert (first - published)[0].abs() < 0.05 and (first - published)[3:].abs().max() < 0.2
    assert (solver - published)[0] > 0.15 and (published - fixed)[1:].mean() > 0.15
