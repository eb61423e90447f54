"""The SVD's mask, and the variant that drops the patches outside it."""

import numpy as np
import pytest
import torch
from conftest import parse, run, small_model
from PIL import Image

import evaluate
from experiments.foreground import to_mask
from svdvit import center_prior, foreground_score, load_checkpoint

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def kept_patches(model, images):
    numbers = model.selection.kept(model.tokens_after(images, model.config.layer)[:, 1:])
    return torch.zeros(len(images), 16, dtype=torch.bool).scatter(1, numbers, True)


def test_the_mask_finds_an_off_centre_object_despite_an_artifact():
    torch.manual_seed(0)
    truth = torch.zeros(14, 14, dtype=torch.bool)
    truth[2:9, 5:12] = True
    tokens = torch.randn(2, 32)[truth.flatten().long()] + 0.3 * torch.randn(196, 32) + 3
    tokens[0] = 1000 * torch.randn(32)
    for sign in (1, -1):
        assert to_mask(foreground_score(sign * tokens[None])[0], 14, 14).equal(truth)


def test_a_blank_image_has_no_foreground():
    assert foreground_score(torch.zeros(1, 16, 8)).equal(torch.zeros(1, 16))


def test_the_score_is_the_literal_rule_on_tokens_of_low_rank():
    torch.manual_seed(0)
    tokens = torch.randn(1, 49, 6) @ torch.randn(6, 32)
    x = torch.nn.functional.normalize(tokens[0])
    similarity, guess = (x - x.mean(0)) @ (x - x.mean(0)).T, center_prior(49)
    for rounds in range(3):
        score = similarity @ guess
        score = (score - score.min()) / (score.max() - score.min())
        torch.testing.assert_close(foreground_score(tokens, 8, rounds)[0], score, atol=1e-3, rtol=0)
        guess = (score > 2 / 3).float()


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_dropping_patches_is_the_same_as_hiding_them_from_attention(layer):
    model = small_model(variant="foreground", layer=layer)
    x = model.inspect(IMAGES, layer).tokens
    score = foreground_score(x[:, 1:])
    hidden = torch.nn.functional.pad(score < score.topk(4).values[:, -1:], (1, 0))
    for block in model.blocks[layer:]:
        attention = torch.nn.MultiheadAttention(24, 2, batch_first=True)
        attention.in_proj_weight, attention.in_proj_bias = block.attn.qkv.parameters()
        attention.out_proj, normed = block.attn.proj, block.norm1(x)
        x = x + attention(normed, normed, normed, key_padding_mask=hidden)[0]
        x = x + block.mlp(block.norm2(x))
    torch.testing.assert_close(model(IMAGES), model.head(model.norm(x[:, 0])))
    assert kept_patches(model, IMAGES).equal(~hidden[:, 1:])


def test_keeping_every_patch_is_the_plain_vit():
    plain, whole = small_model(variant="cls"), small_model(variant="foreground", patch_share=1)
    torch.testing.assert_close(whole(IMAGES), plain(IMAGES))
    assert whole.state_dict().keys() == plain.state_dict().keys()


def test_whitened_can_read_the_objects_patches_alone():
    x = torch.randn(1, 16, 24)
    half, whole = (small_model(variant="whitened", whitened_share=s).readout for s in (0.5, 1))
    best = foreground_score(x)[0].topk(8).indices
    torch.testing.assert_close(half.describe(x), whole.describe(x[:, best]))


def test_the_control_keeps_the_middle():
    kept = kept_patches(small_model(variant="central"), IMAGES).view(3, 4, 4)
    assert kept[:, 1:3, 1:3].all() and kept.sum() == 3 * 4


def test_it_drops_at_two_thirds_of_the_depth_with_every_block_frozen():
    s = parse(["--dataset", "photos", "--variant", "foreground"])
    assert (s.layer, s.freeze, s.patch_share, s.weights) == (8, 12, 0.25, "dinov2-small")


def test_the_picture_shows_which_patches_were_kept(photos):
    run(photos, "run", variant="foreground")
    Image.effect_noise((16, 16), 20).point(lambda v: v // 2).convert("RGB").save("dark.png")
    evaluate.main(["run", "dark.png", "--picture", "why.png"])
    centres = np.asarray(Image.open("why.png").convert("L"))[8 + 28 :: 56, 8 + 28 :: 56][:4, :4]
    model = load_checkpoint("run")[0]
    kept = kept_patches(model, model.preprocess(Image.open("dark.png"))[None]).view(4, 4)
    assert kept.sum() == 4 and ((centres < 160) == kept.numpy()).all()
