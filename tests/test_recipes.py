"""The manual's recipes for SPC in a library's ViT give our own model's logits."""

import copy
import re

import pytest
import timm
import torch
import transformers
from conftest import python_blocks

from svdvit import SPC, Config
from weights_convert import load_pretrained

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def recipe(name):
    (source,) = re.findall(rf"def {name}\(.*\n(?: +.*\n)+", python_blocks("docs/python.md"))
    exec(source, names := {"SPC": SPC})
    return names[name]


def shaken(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def our_logits(source, head, layer):
    config = Config(image_size=16, heads=2, layer=layer, rank=4, num_classes=5)
    ours = load_pretrained(config, source).eval()
    ours.head.load_state_dict(head.state_dict())
    return ours(IMAGES)


def timms(**options):
    torch.manual_seed(0)
    sizes = {"num_classes": 5, "embed_dim": 24, "depth": 3, "num_heads": 2}
    return shaken(timm.models.VisionTransformer(16, 4, **sizes, **options))


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_in_timm(layer):
    torch.save(stored := (vit := timms()).state_dict(), "w.pt")
    vit = copy.deepcopy(recipe("add_spc_to_timm")(vit, layer, rank=4))
    missing, unexpected = vit.load_state_dict(stored, strict=False)
    assert not unexpected and all(".spc." in name for name in missing)
    torch.testing.assert_close(vit(IMAGES), our_logits("w.pt", vit.head, layer), atol=1e-4, rtol=0)


def test_register_tokens_are_pooled_and_passed_on_like_patches():
    vit, seen = recipe("add_spc_to_timm")(timms(reg_tokens=2), 2, rank=4), []
    vit.blocks[2].spc.register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
    tokens = vit.forward_features(IMAGES)
    assert seen[0].shape[1] == 1 + 2 + 16 and seen[1][:, 4:].equal(seen[0][:, 1:])
    torch.testing.assert_close(vit(IMAGES), vit.head(tokens[:, :4].mean(1)))


@pytest.mark.parametrize("layer", [1, 2, 3])
def test_in_hugging_face(layer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"image_size": 16, "patch_size": 4, "intermediate_size": 96}
    config = transformers.ViTConfig(num_labels=5, **sizes)
    (model := shaken(transformers.ViTForImageClassification(config))).save_pretrained("saved")
    names = model.state_dict().keys()
    recipe("add_spc_to_hugging_face")(model, layer, rank=4)
    assert names < model.state_dict().keys()
    expected = our_logits("saved", model.classifier, layer)
    torch.testing.assert_close(model(IMAGES).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layer", [2, 3])
def test_in_a_timm_vit_that_averaged_its_patches(layer):
    vit = recipe("add_spc_to_timm")(timms(global_pool="avg"), layer, rank=4)
    tokens = vit.forward_features(IMAGES)
    assert tokens.shape[1] == 4 + 16
    torch.testing.assert_close(vit(IMAGES), vit.head(vit.fc_norm(tokens[:, :4].mean(1))))
    with pytest.raises(AssertionError, match="class token"):
        recipe("add_spc_to_timm")(timms(global_pool="avg", class_token=False), layer)


def test_a_second_spc_replaces_only_the_first_summary():
    once = SPC(tokens=17, dim=24, rank=4)(torch.randn(2, 17, 24))
    twice = SPC(tokens=4 + 16, dim=24, rank=4)(once)
    assert twice[:, 4:].equal(once[:, 1:])
