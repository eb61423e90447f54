import hashlib
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from conftest import SMALL, fails

import weights_convert
from svdvit import Config
from weights_convert import convert, load_pretrained, main

CONFIG = {**SMALL, "variant": "cls", "num_classes": 0, "norm_eps": 1e-6}


@pytest.fixture
def reference():
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(16, 4, num_classes=7, embed_dim=24, depth=3, num_heads=2)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def assert_backbone(state, model):
    expected = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    torch.testing.assert_close(state, expected, atol=0, rtol=0)


def test_real_weights_match_transformers(real_weights, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(real_weights)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit"}))
    theirs = transformers.ViTModel.from_pretrained(tmp_path).eval()
    ours = load_pretrained(Config(variant="cls", num_classes=0)).eval()
    images = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.no_grad():
        expected = theirs(images).last_hidden_state
        assert (ours.norm(ours.inspect(images, 12).tokens) - expected).abs().max() < 1e-4
        assert (ours(images) - expected[:, 0]).abs().max() < 1e-4


def test_a_hugging_face_classifier(tmp_path):
    theirs = transformers.ViTForImageClassification(
        transformers.ViTConfig(
            image_size=16,
            patch_size=4,
            hidden_size=24,
            num_hidden_layers=3,
            num_attention_heads=2,
            intermediate_size=96,
            layer_norm_eps=1e-6,
            initializer_range=0.2,
        )
    ).eval()
    theirs.save_pretrained(tmp_path)
    ours, images = load_pretrained(Config(**CONFIG), "model.safetensors"), torch.randn(2, 3, 16, 16)
    expected = theirs.vit(images).last_hidden_state[:, 0]
    torch.testing.assert_close(ours(images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "w.bin"])
def test_a_timm_file(reference, name):
    save = safetensors.torch.save_file if "safe" in name else torch.save
    save(reference.state_dict(), name)
    assert_backbone(convert(name), reference)


@pytest.mark.parametrize("prefix", ["", "opt/target/"])
def test_googles_npz_matches_timms_loader(reference, prefix):
    shapes = {"cls": (1, 1, 24), "Transformer/posembed_input/pos_embedding": (1, 17, 24)}
    layers = {
        "embedding": (4, 4, 3, 24),
        "pre_logits": (24, 24),
        "head": (24, 7),
        "Transformer/encoder_norm": (24,),
    }
    for i in range(3):
        attention = {
            "query": (24, 2, 12),
            "key": (24, 2, 12),
            "value": (24, 2, 12),
            "out": (2, 12, 24),
        }
        block = {
            "LayerNorm_0": (24,),
            "LayerNorm_2": (24,),
            "MlpBlock_3/Dense_0": (24, 96),
            "MlpBlock_3/Dense_1": (96, 24),
            **{f"MultiHeadDotProductAttention_1/{k}": v for k, v in attention.items()},
        }
        layers |= {f"Transformer/encoderblock_{i}/{k}": v for k, v in block.items()}
    for name, shape in layers.items():
        shapes[name + ("/scale" if len(shape) == 1 else "/kernel")] = shape
        shapes[name + "/bias"] = shape[1:] if shape == (24, 2, 12) else shape[-1:]
    np.savez("w.npz", **{prefix + name: torch.randn(s).numpy() for name, s in shapes.items()})
    reference.load_pretrained("w.npz")
    assert_backbone(convert("w.npz"), reference)


def test_the_safetensors_reader_matches_the_package(tmp_path):
    tensors = {
        str(t): torch.randn(3, 5).to(t)
        for t in (torch.half, torch.bfloat16, torch.float, torch.double)
    }
    safetensors.torch.save_file(tensors, "w.safetensors", {"format": "pt"})
    found = weights_convert._read(tmp_path / "w.safetensors")
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)


@pytest.mark.parametrize("size, side", [(32, 8), (12, 3)])
def test_positions_are_resized_as_timm_does(reference, size, side):
    torch.save(reference.state_dict(), "w.pt")
    model = load_pretrained(Config(**{**CONFIG, "image_size": size}), "w.pt")
    expected = timm.layers.resample_abs_pos_embed(reference.pos_embed, [side, side])
    torch.testing.assert_close(model.pos_embed, expected)


@pytest.mark.parametrize(
    "name",
    [
        "blocks.0.ls1.gamma",
        "blocks.1.attn.q.weight",
        "cls_token.bias",
        "layernorm.bias",
        "-blocks.1.norm2.bias",
        "-pos_embed",
    ],
)
def test_an_extra_or_missing_tensor_is_named(reference, name):
    state = {**reference.state_dict(), name: torch.zeros(24)}
    if name.startswith("-"):
        del state[name], state[name[1:]]
    torch.save(state, "w.pt")
    assert name.lstrip("-") in fails(main, "w.pt", "--out", "out.pt")


@pytest.mark.parametrize("change", [{"dim": 48}, {"depth": 2}, {"depth": 4}, {"patch_size": 8}])
def test_weights_of_another_size_are_refused(reference, change):
    torch.save(reference.state_dict(), "w.pt")
    with pytest.raises(ValueError, match="don't fit"):
        load_pretrained(Config(**{**CONFIG, **change}), "w.pt")


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "w.npz"])
def test_a_cut_file_is_named(reference, tmp_path, name):
    (tmp_path / name).write_bytes(safetensors.torch.save(reference.state_dict())[:-10])
    assert f"{name} is damaged" in fails(main, name, "--out", "out.pt")


def test_the_command_downloads_once_and_checks_the_sum(reference, server, monkeypatch, tmp_path):
    folder, address = server
    content = safetensors.torch.save(reference.state_dict())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(weights_convert, "_URL", f"{address}/w")
    monkeypatch.setattr(weights_convert, "_SHA256", hashlib.sha256(content).hexdigest())

    (folder / "w").write_bytes(content[:-1])
    assert "invalid hash" in fails(main, "--out", "a.pt")
    assert not list((tmp_path / "home").rglob("*.safetensors*"))
    (folder / "w").write_bytes(content)
    main(["--out", "a.pt"])
    (folder / "w").unlink()
    main(["--out", "b.pt"])
    assert_backbone(torch.load("b.pt"), reference)
    assert "exists" in fails(main, "--out", "b.pt")
