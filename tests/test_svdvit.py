import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import run, small_model

import svdvit
from svdvit import SELECTIONS, SPC, VARIANTS, Config, Subspace, SVDViT, load_checkpoint

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(1))


PAPERS = VARIANTS[:7]  # and `mean`


def close(a, b, tolerance=1e-4):
    torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance)


def test_parameter_counts():
    def count(variant):
        with torch.device("meta"):
            return sum(p.numel() for p in SVDViT(Config(variant=variant)).parameters())

    plain, norm = 86_567_656, 2 * 768  # Google's figure for ViT-B/16 with 1,000 classes
    ssva, idrsvd = 769 * 8 + 4 * 197, 769 * 32 + 32 * 16
    assert [count(variant) - plain for variant in PAPERS] == [
        0,
        7 * 768,
        norm,
        norm,
        norm + ssva,
        norm + idrsvd,
        norm + ssva + idrsvd,
    ]


def test_logits_gradients_and_attention_match_timm():
    ours = small_model(variant="cls", norm_eps=1e-6)
    theirs = timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=24, depth=3, num_heads=2)
    theirs.load_state_dict(ours.state_dict())
    last, seen = theirs.blocks[-1].attn, []
    last.fused_attn = False
    last.attn_drop.register_forward_hook(lambda _, x, y: seen.append(y))

    close(ours(IMAGES), theirs(IMAGES), 1e-5)
    close(ours.inspect(IMAGES, 3).attention, seen[0][:, :, 0].mean(1), 1e-5)
    close(ours.norm(ours.inspect(IMAGES, 3).tokens), theirs.forward_features(IMAGES))
    for model in (ours, theirs):
        model(IMAGES).square().sum().backward()
    for name, parameter in theirs.named_parameters():
        close(ours.get_parameter(name).grad, parameter.grad)


def literal_module(spc, x):
    """Equations 1 to 7 for one image, with Halko's algorithm as his paper gives it."""
    c = spc.config
    if c.variant == "mean":
        summaries = [sum(x) / len(x)]
    else:
        omega = spc.sketch
        if spc.idrsvd:  # eq. 7
            phi = spc.idrsvd.phi
            omega = torch.stack([(phi.weight @ t + phi.bias) @ spc.idrsvd.directions for t in x])
        q = omega
        for _ in range(1 + c.iterations):
            q = torch.linalg.qr(x @ torch.linalg.qr(x.T @ q).Q).Q
        u = (q @ torch.linalg.svd(q.T @ x).U)[:, : c.rank]  # eq. 1
        bases = [column if (column**3).sum() > 0 else -column for column in u.T]
        if spc.ssva:
            query = [spc.ssva.query.weight @ t + spc.ssva.query.bias for t in x]  # eq. 3
            w_s = [sum(w * t for w, t in zip(row, query, strict=True)) for row in spc.ssva.w_p]  # 4
            bases = [sum(w * b for w, b in zip(row, bases, strict=True)) for row in w_s]  # eq. 5
        summaries = [sum(w * t for w, t in zip(b, x, strict=True)) for b in bases]  # eq. 2 and 6
    normed = [
        (s - s.mean()) / s.std(correction=0) * spc.norm.weight + spc.norm.bias for s in summaries
    ]
    return torch.stack([*normed, *x[1:]])


@pytest.mark.parametrize("layer", range(4))
@pytest.mark.parametrize("variant", PAPERS)
def test_every_variant_matches_the_literal_equations(variant, layer):
    model = small_model(variant=variant, layer=layer, signs="skew").double()
    expected = []
    for x in model.embed(IMAGES.double()):
        for i in range(4):
            if model.spc and i == layer:
                x = literal_module(model.spc, x)
            if i < 3:
                x = model.blocks[i](x[None])[0]
        expected.append(model.head(model.norm(x[:-16]).mean(0)))
    close(model(IMAGES.double()), torch.stack(expected), 1e-7)


@pytest.mark.parametrize("start", range(4))
@pytest.mark.parametrize("variant", ["cls", "cls8", "spc", "subspace"])
def test_finishing_from_any_layer_gives_the_same_logits(variant, start):
    model = small_model(variant=variant, layer=start)
    close(model.finish(model.inspect(IMAGES, start).tokens, start), model(IMAGES))
    assert model.head(model.features(IMAGES)).equal(model(IMAGES))


def test_spc_tokens_are_the_right_singular_vectors():
    model = small_model(sketch_size=17)
    x = model.inspect(IMAGES, 2).tokens
    right = torch.linalg.svd(x, full_matrices=False).Vh[:, :4]
    assert F.cosine_similarity(model.spc.pooling(x) @ x, right, dim=-1).abs().min() > 0.9999


def literal_readout(model, describe):
    rows = []
    for x in model.norm(model.inspect(IMAGES.double(), 3).tokens):
        described = (describe(x[1:]) @ model.readout.projection).flatten()
        rows.append(torch.cat([2 * x[0] / x[0].norm(), described / described.norm()]))
    return torch.stack(rows)


@pytest.mark.parametrize("power", [0, 0.5, 2])
def test_the_subspace_matches_an_exact_svd(power):
    def describe(patches):
        _, s, v_t = torch.linalg.svd(patches)
        return sum(s[i] ** power * torch.outer(v_t[i], v_t[i]) for i in range(5))

    model = small_model(variant="subspace", subspace_rank=5, subspace_power=power, iterations=20)
    close(model.double().features(IMAGES.double()), literal_readout(model, describe), 1e-6)


def test_the_covariance_is_the_whole_subspace_at_power_2():
    control = small_model(variant="covariance").double()
    close(control.features(IMAGES.double()), literal_readout(control, lambda x: x.T @ x), 1e-9)
    whole = small_model(variant="subspace", subspace_power=2).double()
    close(whole(IMAGES.double()), control(IMAGES.double()), 1e-6)


@pytest.mark.parametrize("dim", [8, 24])  # more tokens than their width, and fewer
def test_whitened_matches_the_same_filter_from_an_exact_svd(dim):
    def describe(patches):
        _, s, v_t = torch.linalg.svd(patches, full_matrices=False)
        lam = (s**2).sum() / len(patches)
        return v_t.T @ torch.diag(s**2 / (s**2 + lam)) @ v_t

    model = small_model(variant="whitened", dim=dim).double()
    close(model.features(IMAGES.double()), literal_readout(model, describe), 1e-9)
    blank = torch.zeros(1, 17, dim, dtype=torch.double, requires_grad=True)
    model.readout(blank).sum().backward()
    assert blank.grad.isfinite().all()


@pytest.mark.parametrize("size", [1e-3, 100])
@pytest.mark.parametrize("power", [2, 8, 200])
def test_the_subspace_is_right_for_any_power(power, size):
    torch.manual_seed(0)
    readout = Subspace(replace(small_model().config, subspace_power=power))
    x = (size * torch.randn(1, 17, 24)).requires_grad_()
    _, s, v_t = torch.linalg.svd(x[0, 1:].detach(), full_matrices=False)
    expected = v_t.T @ torch.diag((s / s[0]) ** power) @ v_t @ readout.projection
    found = readout(x)[0, 24:]
    close(found, expected.flatten() / expected.norm())
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


def test_the_last_block_runs_the_same_attention_with_fewer_queries():
    model, seen = small_model(), []
    attention = model.blocks[-1].attn
    attention.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    model(IMAGES)
    ((tokens, output),) = seen
    close(output, attention(tokens)[:, :4], 1e-6)


def test_the_subspace_is_blind_to_signs_and_to_the_patches_order(monkeypatch):
    readout = Subspace(replace(small_model().config, subspace_rank=8))
    x, solver = torch.randn(2, 16, 24), svdvit.rsvd
    expected = readout.describe(x)
    close(readout.describe(-x[:, torch.randperm(16)]), expected)

    def flipped(*arguments, **options):
        u, s, v = solver(*arguments, **options)
        signs = torch.tensor([1, -1, -1, 1, -1, 1, 1, -1])
        return u * signs, s, v * signs

    monkeypatch.setattr(svdvit, "rsvd", flipped)
    assert readout.describe(x).equal(expected)


def test_the_subspaces_gradient_matches_finite_differences():
    torch.manual_seed(0)
    readout = Subspace(replace(small_model().config, subspace_rank=4)).double()
    x = torch.randn(1, 17, 24, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(readout, x, fast_mode=True)


class Longest(torch.nn.Module):
    """A researcher's own pooling: the eight longest patch tokens."""

    def __init__(self, config):
        super().__init__()

    def forward(self, x):
        chosen = x[:, 1:].norm(dim=-1, keepdim=True).topk(8, dim=1).indices
        return torch.cat([x[:, 1:].take_along_dim(chosen, dim=1), x[:, 1:]], dim=1)


@pytest.mark.parametrize("layer", [2, 3])
def test_a_new_pooling_takes_one_line_and_all_its_tokens_count(monkeypatch, photos, layer):
    monkeypatch.setitem(svdvit.POOLINGS, "longest", Longest)
    model = small_model(variant="longest", layer=layer)
    x = model.spc(model.inspect(IMAGES, layer).tokens)
    for block in model.blocks[layer:]:
        x = block(x)
    close(model(IMAGES), model.head(model.norm(x[:, :8]).mean(1)))
    assert run(photos, "run", variant="longest", layer=layer, epochs=1)["count"] == 3


@pytest.mark.parametrize("variant, count", [("spc", 4), ("spc+ssva+idrsvd", 2)])
def test_spc_drops_into_timms_vit(variant, count):
    theirs = timm.models.VisionTransformer((16, 24), 4, embed_dim=20, depth=3, num_heads=2)
    spc = SPC(tokens=25, dim=20, rank=4, ssva_tokens=2, variant=variant, signs="skew")
    theirs.blocks.insert(2, spc)
    seen = []
    spc.register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
    tokens = theirs.double().eval().forward_features(torch.randn(2, 3, 16, 24).double())
    assert tokens.shape == (2, count + 24, 20)
    close(seen[1][0], literal_module(spc, seen[0][0]), 1e-6)
    tokens[:, :count, 0].sum().backward()
    assert theirs.patch_embed.proj.weight.grad.abs().max() > 0


@pytest.mark.parametrize("variant", ["cls", "spc+ssva+idrsvd", "subspace", "whitened"])
def test_export_takes_a_dynamic_batch(variant):
    model = small_model(variant=variant)
    batch = torch.export.Dim("batch", max=4096)
    program = torch.export.export(model, (IMAGES,), dynamic_shapes=[{0: batch}], strict=False)
    for count in (1, 5):
        images = torch.randn(count, 3, 16, 16)
        close(program.module()(images), model(images))


def test_squared_weights_have_no_sign():
    logits = [small_model(squared=True, signs=rule)(IMAGES) for rule in ("solver", "peak")]
    close(*logits)
    plain = small_model()
    x = plain.inspect(IMAGES, 2).tokens
    close(small_model(squared=True).spc.pooling(x), plain.spc.pooling(x) ** 2)


def test_normalized_mean_is_the_mean_of_normalized_patches():
    model = small_model(variant="mean", normalize=True)
    x = torch.randn(2, 17, 24)
    close(model.spc(x)[:, 0], model.spc.norm(F.layer_norm(x[:, 1:], (24,)).mean(1)))
    assert model.spc(x)[:, 1:].equal(x[:, 1:])


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_gradient(variant, precision):
    model = small_model(variant=variant).train()
    with torch.autocast("cpu", enabled=precision != torch.float32):
        loss = F.cross_entropy(model(IMAGES), torch.tensor([0, 1, 2]))
    loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.abs().max() > 1e-6, name


@pytest.mark.parametrize("layer", [0, 2, 3])
@pytest.mark.parametrize("variant", VARIANTS[3:])
def test_a_blank_image_is_harmless_even_when_all_tokens_are_alike(variant, layer):
    layer = min(layer, 2) if variant in SELECTIONS else layer  # A block must follow those.
    model = small_model(variant=variant, layer=layer).train()
    model.pos_embed.data.zero_()
    logits = model(torch.zeros(2, 3, 16, 16))
    logits.sum().backward()
    assert logits.isfinite().all() and all(p.grad.isfinite().all() for p in model.parameters())


def test_stop_gradient_makes_the_vectors_constants():
    x = torch.randn(2, 17, 24, requires_grad=True)
    assert small_model().spc.pooling(x).requires_grad
    assert not small_model(stop_gradient=True).train().spc.pooling(x).requires_grad


@pytest.mark.parametrize("signs", ["solver", Config.signs])
@pytest.mark.parametrize("variant", VARIANTS)
def test_evaluation_is_repeatable_and_leaves_the_random_state_alone(variant, signs):
    model = small_model(variant=variant, signs=signs)
    state = torch.get_rng_state()
    logits = model(IMAGES)
    assert model(IMAGES).equal(logits)
    close(torch.cat([model(image[None]) for image in IMAGES]), logits)
    model.inspect(IMAGES, 3)
    assert torch.get_rng_state().equal(state)


def test_training_draws_a_fresh_sketch():
    model = small_model(iterations=0).train()
    assert not torch.allclose(model(IMAGES), model(IMAGES), atol=1e-3)


def test_cls8_starts_from_eight_near_copies():
    plain = small_model(variant="cls")
    eight = small_model(variant="cls8")
    eight.load_backbone(plain.state_dict())
    distances = (eight.cls_token - plain.cls_token)[0].norm(dim=-1)
    assert len(distances.unique()) == 8 and distances.max() < 0.2


def test_inspect_gives_the_leading_singular_values():
    seen = small_model().inspect(IMAGES, 3)
    assert seen.u.shape == (3, 20, 4)
    close(seen.s, torch.linalg.svdvals(seen.tokens)[:, :4], 1e-3)
    close(seen.attention.sum(1), torch.ones(3))


def test_a_model_cast_to_16_bits_still_runs():
    model = small_model(variant="spc+ssva+idrsvd", squared=True, rank=1)
    expected = model(IMAGES)
    close(model.bfloat16()(IMAGES.bfloat16()).float(), expected, 0.1)


def test_the_wrong_image_size_is_named():
    with pytest.raises(ValueError, match=r"\(batch, 3, 16, 16\)"):
        small_model()(torch.zeros(1, 3, 32, 32))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("code-was-run"),)


@pytest.mark.parametrize(
    "damage, message",
    [
        ("cut", "damaged"),
        ("empty", "damaged"),
        ("bit", "damaged"),
        ("code", "not an SVD-ViT"),
        ("foreign", "not an SVD-ViT"),
        ("newer", "format version 99"),
        ("misfit", "don't match"),
    ],
)
def test_bad_checkpoints(checkpoint, damage, message):
    raw, saved = bytearray(checkpoint.read_bytes()), torch.load(checkpoint)
    raw[raw.index(saved["model"]["norm.weight"].numpy().tobytes())] ^= 1
    if damage in ("cut", "empty", "bit"):
        checkpoint.write_bytes({"cut": raw[:-100], "empty": b"", "bit": raw}[damage])
    else:
        torch.save(
            {
                "code": Trap(),
                "foreign": saved["model"],
                "newer": {**saved, "version": 99},
                "misfit": {**saved, "model": {}},
            }[damage],
            checkpoint,
        )
    with pytest.raises(ValueError, match=message):
        load_checkpoint(checkpoint)
    assert not Path("code-was-run").exists()


def test_the_lesson_prints_each_stage(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["svdvit.py", "--variant", "spc+ssva", "--layer", "10"])
    svdvit._lesson()
    shapes = {
        line.split()[0]: line.partition("-> ")[2] for line in capsys.readouterr().out.splitlines()
    }
    assert [shapes[name] for name in ("blocks.9", "spc", "blocks.11", "head")] == [
        "(1, 197, 768)",
        "(1, 200, 768)",
        "(1, 4, 768)",
        "(1, 1000)",
    ]


def test_the_last_blocks_shortcut_gives_attention_contiguous_tensors(monkeypatch):
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", spy := Mock(wraps=F.scaled_dot_product_attention)
    )
    small_model()(IMAGES)
    assert spy.call_args.args[0].shape[2] == 4 and all(
        x.is_contiguous() for x in spy.call_args.args
    )


@pytest.mark.parametrize("variant", ["spc", "spc+ssva", "spc+idrsvd"])
def test_spc_takes_16_bit_tokens_under_autocast(variant):
    spc, x = SPC(tokens=17, dim=24, variant=variant).eval(), torch.randn(2, 17, 24).bfloat16()
    with torch.autocast("cpu"):
        found = spc(x)
    assert found.equal(spc(x.float()).bfloat16())


def test_spcs_options_work_alone_and_beside_a_config():
    assert SPC(Config(), rank=4)(torch.randn(1, 197, 768)).shape == (1, 200, 768)
    for variant in ("spc", "spc+idrsvd"):
        assert SPC(tokens=50, dim=64, rank=32, variant=variant)(torch.randn(1, 50, 64)).shape == (
            1,
            81,
            64,
        )
    with pytest.raises(ValueError, match="Mean"):
        SPC(variant="mean")


def test_attentive_pools_as_pytorchs_attention_does():
    readout, x = small_model(variant="attentive", patch_weight=0.5).readout, torch.randn(1, 17, 24)
    sums = F.scaled_dot_product_attention(readout.queries[None], x[:, 1:], x[:, 1:]).flatten()
    close(readout(x)[0], torch.cat([2 * x[0, 0] / x[0, 0].norm(), 0.5 * sums / sums.norm()]))


def test_spc_checks_its_rank_against_the_tokens_that_it_is_given():
    with pytest.raises(ValueError, match="50"):
        SPC(tokens=50, dim=64, rank=60)
    assert SPC(tokens=400, dim=256, rank=200)(torch.randn(1, 400, 256)).shape == (1, 599, 256)


@pytest.mark.parametrize("photo", ["a.jpg", torch.zeros(3, 8, 8), torch.zeros(8, 8, 3).numpy()])
def test_preprocess_asks_for_a_pillow_image(photo):
    with pytest.raises(ValueError, match="Image.open"):
        small_model().preprocess(photo)


def test_in_bfloat16_attention_is_written_out_and_keeps_its_digits(monkeypatch):
    """All keys share a large part here, which would take the scores' three digits."""
    torch.manual_seed(0)
    attention = svdvit.Attention(64, 2)
    queries, keys, values = torch.randn(3, 1, 2, 50, 32)
    qkv = torch.stack([queries, keys + 30, values]).bfloat16()
    expected = attention.proj(
        F.scaled_dot_product_attention(*qkv.float()).transpose(1, 2).flatten(2)
    )
    monkeypatch.setattr(attention, "split", lambda _: qkv)
    monkeypatch.setattr(F, "scaled_dot_product_attention", Mock(side_effect=AssertionError))
    with torch.autocast("cpu", torch.bfloat16):
        found = attention(torch.empty(1, 50, 64))
    assert (found - expected).norm() < 0.01 * expected.norm()
