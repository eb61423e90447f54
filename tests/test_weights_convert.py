import argparse
import hashlib
import io
import json
import zipfile
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from conftest import SMALL, fails, first_model, parse, run, weights_file

import evaluate
import train
import weights_convert
from support import weight_files
from svdvit import Config, load_checkpoint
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


def pixels(size, mean, std):
    """The same photos as we take them, and as weights with that mean and std do."""
    photos = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
    return 2 * photos - 1, (photos - mean) / std


IMAGENET = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


@torch.no_grad()
@pytest.mark.real
@pytest.mark.parametrize("name, size", [("augreg", "base"), ("augreg-small", "small")])
def test_augreg_matches_timm(name, size):
    theirs = timm.create_model(f"vit_{size}_patch16_224", num_classes=21843).eval()
    theirs.load_state_dict(safetensors.torch.load_file(weights_file(name)))
    ours = load_pretrained(Config(variant="cls", num_classes=0), name)
    images, _ = pixels(224, *IMAGENET)
    assert (ours(images) - theirs.forward_features(images)[:, 0]).abs().max() < 1e-4


@torch.no_grad()
@pytest.mark.real
def test_dinov2_matches_transformers():
    Path("model.safetensors").symlink_to(weights_file("dinov2-small"))
    transformers.Dinov2Config(
        hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14
    ).save_pretrained(".")
    theirs = transformers.Dinov2Model.from_pretrained(".").eval()
    config = Config(variant="cls", num_classes=0, image_size=518, patch_size=14)
    ours, (for_us, for_them) = load_pretrained(config, "dinov2-small"), pixels(518, *IMAGENET)
    assert (ours(for_us) - theirs(for_them).pooler_output).abs().max() < 1e-4
    assert load_pretrained(Config(), "dinov2-small").config.patches == 256


def from_flags(weights, *more):
    """The plain model that train.py would start from."""
    arguments = ["--weights", str(weights), "--variant", "cls", "--image-size", "16", *more]
    return first_model(arguments, classes="")


@pytest.mark.parametrize("saved_by", ["save_pretrained", "torch.save", "our converter"])
@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_shape_and_pixel_range_come_from_hugging_faces_files(family, saved_by, capsys):
    torch.manual_seed(0)
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6}
    config = getattr(transformers, f"{family}Config")(
        image_size=16, patch_size=4, intermediate_size=48, layer_norm_eps=1e-3, **shape
    )
    theirs = getattr(transformers, f"{family}Model")(config).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(".")
    processor = {"image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
    Path("preprocessor_config.json").write_text(json.dumps(processor), "utf-8-sig")
    name = "model.safetensors" if saved_by == "save_pretrained" else "w.pt"
    if saved_by == "torch.save":
        torch.save(theirs.state_dict(), name)
    if saved_by == "our converter":  # It lands beside the config files, and must not fold twice.
        main(["model.safetensors", "--out", name])

    for_us, for_them = pixels(16, *IMAGENET)
    expected = theirs(for_them).last_hidden_state[:, 0]
    torch.testing.assert_close(from_flags(name)(for_us), expected, atol=1e-4, rtol=0)
    assert "assume" not in capsys.readouterr().err
    for heads in (2, 12):
        assert f"heads 6, not {heads}" in fails(train.main, "--weights", name, "--heads", heads)


def test_timms_config_file_and_layer_scale():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "init_values": 0.3}
    theirs = timm.create_model("vit_small_patch16_224", **sizes).eval()
    theirs.pretrained_cfg |= {"mean": IMAGENET[0], "std": IMAGENET[1]}
    timm.models._hub.save_for_hf(theirs, ".", safe_serialization=True)
    for_us, for_them = pixels(16, *IMAGENET)
    expected = theirs.forward_features(for_them)[:, 0]
    torch.testing.assert_close(from_flags("model.safetensors")(for_us), expected, atol=1e-5, rtol=0)


def test_with_no_config_file_one_line_says_what_is_assumed(reference, capsys):
    wide = timm.models.VisionTransformer(16, 4, embed_dim=128, depth=1, num_heads=2)
    torch.save(wide.state_dict(), "wide.pt")
    assert from_flags("wide.pt").config.heads == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "assume heads 2, norm_eps 1e-06, pixels scaled to [-1, 1]" in line
    torch.save(reference.state_dict(), "narrow.pt")
    assert "Give --heads" in fails(train.main, "--weights", "narrow.pt")


def test_a_config_file_with_nulls_and_pairs(reference):
    torch.save(reference.state_dict(), "w.pt")
    config = {"architecture": "vit_tiny", "model_args": None, "pretrained_cfg": None}
    Path("config.json").write_text(json.dumps(config | {"patch_size": [4, 4], "num_features": 24}))
    assert from_flags("w.pt").config.heads == 3


def test_a_converted_copy_is_not_folded_again(reference):
    torch.save(reference.state_dict(), "w.pt")
    Path("config.json").write_text(json.dumps({"mean": IMAGENET[0], "std": IMAGENET[1]}))
    main(["w.pt", "--out", "copy.pt"])
    torch.testing.assert_close(convert("copy.pt").state, convert("w.pt").state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"hidden_size": 768}', "says 768"),
        ('{"architecture": "vit_base_patch16_224"}', "says 768"),
        ("{", "not valid JSON"),
        ('{"hidden_act": "relu"}', "GELU"),
        ('{"model_args": {"act_layer": "silu"}}', "act_layer silu"),
        ('{"architecture": "vit_base_patch16_clip_quickgelu_224"}', "quickgelu"),
        ('{"image_size": [8, 32]}', "image_size [8, 32]"),
        ('{"image_size": {"height": 8, "width": 32}}', "image_size {'height'"),
        ('{"model_args": {"img_size": [8, 32]}}', "img_size [8, 32]"),
        ('{"mean": null, "std": [0.2, 0.2, 0.2]}', "image_mean None"),
        ('{"mean": [0.5, 0.5], "std": 0.5}', "image_mean [0.5, 0.5]"),
        ('{"mean": 0.5, "std": 0}', "image_std 0"),
    ],
)
def test_a_config_file_that_does_not_fit_is_named(reference, text, cause):
    torch.save(reference.state_dict(), "w.pt")
    Path("config.json").write_text(text)
    assert cause in fails(main, "w.pt", "--out", "out.pt")


@pytest.mark.parametrize("key", [None, "model", "state_dict"])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "model.", "_orig_mod.module."])
def test_wrapped_state_dicts(reference, prefix, key):
    state = {prefix + name: tensor for name, tensor in reference.state_dict().items()}
    torch.save({key: state, "args": argparse.Namespace(lr=1)} if key else state, "w.pt")
    assert_backbone(convert("w.pt").state, reference)


@pytest.mark.parametrize("same_classes", [True, False])
@pytest.mark.parametrize(
    "before, after", [("spc+ssva", None), ("spc+ssva", "spc"), ("cls8", "cls8"), ("subspace", None)]
)
def test_a_runs_checkpoint_is_a_starting_point(photos, before, after, same_classes):
    run(photos, "first", variant=before, calibrate=False)
    old, saved = load_checkpoint("first/ckpt.pt")
    s = parse(arguments := ["--weights", "first/ckpt.pt", *(["--variant", after] if after else [])])
    new = first_model(arguments, saved["classes"] if same_classes else "abc").state_dict()
    assert (s.variant, s.dim, s.image_size, s.layer) == (after or before, 24, 16, 2)
    for name in ("cls_token", "blocks.1.mlp.fc1.weight", "head.weight", "spc.norm.bias"):
        kept = {"head.weight": same_classes, "spc.norm.bias": after is None}.get(name, True)
        assert name not in new or new[name].equal(old.state_dict()[name]) == kept, name


def test_a_run_resumes_without_the_checkpoint_that_it_began_from(checkpoint, photos):
    arguments = ["--weights", str(checkpoint), "--dataset", str(photos), "--epochs", "1"]
    arguments += ["--out", "second", "--resume"]
    scores = train.run(arguments)
    checkpoint.unlink()
    assert train.run(arguments) == scores


def test_a_run_resumes_without_its_weights_file(reference, photos):
    torch.save(reference.state_dict(), "w.pt")
    arguments = ["--weights", "w.pt", "--heads", "2", "--variant", "cls", "--image-size", "16"]
    arguments += ["--dataset", str(photos), "--epochs", "1", "--resume"]
    train.main(arguments)
    Path("config.json").write_text('{"model_args": {"act_layer": "silu"}}')  # A release allowed it.
    train.main(arguments)
    Path("w.pt").unlink()
    assert train.run(arguments)["out"].endswith("run1")


class Trap:
    def __reduce__(self):
        return open, ("code-was-run", "w")


class EasyDict(dict):
    pass


def renamed(state, old, new):
    return {name.replace(old, new, 1): tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda state: {
            "epoch": 3,
            "model_state_dict": state,
            "optimizer_state_dict": {"state": {}},
        },
        lambda state: {
            "model": state,
            "best": np.float64(0.9),
            "losses": np.ones(3),
            "out": Path(),
        },
        lambda state: {"model": state, "model_ema": {k: 2 * v for k, v in state.items()}},
        lambda state: {"run": {"net": renamed(state, "", "encoder.")}, "hook": Trap()},
        lambda state: {"model": state, "history": defaultdict(list, loss=[1.0]), "q": deque([1])},
        lambda state: {"model": defaultdict(None, state), "cfg": EasyDict(lr=0.1)},
        lambda state: {"model": {"name": "vit"}, "state_dict": state},
        lambda state: [state, {"lr": 0.1}],
        lambda state: state | {"epoch": 3},
        lambda state: renamed(state, "head.", "head.1.") | {"head.0.steps": torch.tensor(7)},
        lambda state: renamed(renamed(state, "", "backbone."), "backbone.head.", "my_classifier."),
    ],
)
def test_weights_as_people_save_them_give_timms_features(reference, save):
    torch.save(save(reference.state_dict()), "w.pth")
    images, ours = torch.randn(2, 3, 16, 16), from_flags("w.pth", "--heads", "2")
    torch.testing.assert_close(ours(images), reference.forward_features(images)[:, 0])
    assert ours.config.norm_eps == 1e-6 and not Path("code-was-run").exists()


@pytest.mark.parametrize("as_downloaded", [False, True])
def test_torchvisions_vit_gives_its_own_features(as_downloaded):
    torch.manual_seed(0)
    theirs = torchvision.models.VisionTransformer(
        16, 4, 2, 2, 128, 256, representation_size=8
    ).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    state = theirs.state_dict()
    if as_downloaded:
        state = renamed(renamed(state, "mlp.0", "mlp.linear_1"), "mlp.3", "mlp.linear_2")
    torch.save(state, "w.pth")
    theirs.heads, (for_us, for_them) = torch.nn.Identity(), pixels(16, *IMAGENET)
    torch.testing.assert_close(from_flags("w.pth")(for_us), theirs(for_them), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "save, cause",
    [
        (lambda model: model, "state_dict()"),
        (lambda model: {"model": model, "epoch": 1}, "state_dict()"),
        (lambda model: {"a": model.state_dict(), "b": model.state_dict()}, "several models (a"),
        (lambda model: model.head.state_dict(), "no state dict of a ViT"),
    ],
)
def test_a_file_that_holds_something_else_says_what(reference, save, cause):
    torch.save(save(reference), "w.pth")
    assert cause in fails(main, "w.pth", "--out", "out.pt")


def test_weights_that_are_not_there_say_why(checkpoint):
    config = transformers.ViTConfig(
        image_size=16, hidden_size=24, num_hidden_layers=1, intermediate_size=48
    )
    (model := transformers.ViTModel(config)).save_pretrained("saved", max_shard_size="20KB")
    assert "max_shard_size" in fails(main, "saved", "--out", "out.pt")
    model.save_pretrained("saved", max_shard_size="100GB")
    assert convert("saved").shape["dim"] == 24
    for name in "google/vit-base-patch16-224", "vit_base_patch16_224.augreg_in21k":
        assert "on a hub" in fails(main, name, "--out", "out.pt")
    checkpoint.unlink()
    for name in "run", checkpoint:
        assert "--keep-checkpoints" in fails(main, name, "--out", "out.pt")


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
    assert_backbone(convert(name).state, reference)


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
    assert_backbone(convert("w.npz").state, reference)


def test_the_safetensors_reader_matches_the_package(tmp_path):
    tensors = {
        str(t): torch.randn(3, 5).to(t)
        for t in (torch.half, torch.bfloat16, torch.float, torch.double)
    }
    safetensors.torch.save_file(tensors, "w.safetensors", {"format": "pt"})
    found = weight_files.read_file(tmp_path / "w.safetensors")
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
        "blocks.0.ls3.gamma",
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
    assert f"can't read weights from {name}: " in fails(main, name, "--out", "out.pt")


def test_the_command_downloads_once_and_checks_the_sum(reference, server, monkeypatch, tmp_path):
    folder, address = server
    content = safetensors.torch.save(reference.state_dict())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_ENDPOINT", address + "/")
    monkeypatch.setitem(weight_files.NAMED, "in21k", ("a/b", hashlib.sha256(content).hexdigest()))
    monkeypatch.setitem(weights_convert.NAMED, "in21k", ({}, None))
    (served := folder / "a/b/resolve/main/model.safetensors").parent.mkdir(parents=True)

    served.write_bytes(content[:-1])
    message = fails(main, "--out", "a.pt")
    assert "changed on the server" in message and "--weights" in message
    assert not list((tmp_path / "home").rglob("b.safetensors*"))
    served.write_bytes(content)
    main(["--out", "a.pt"])
    next((tmp_path / "home").rglob("b.safetensors")).write_bytes(content[:-4] + b"junk")
    main(["--out", "mended.pt"])
    assert_backbone(torch.load("mended.pt"), reference)
    served.unlink()
    main(["--out", "b.pt"])
    assert_backbone(torch.load("b.pt"), reference)
    assert "exists" in fails(main, "--out", "b.pt")


@pytest.mark.parametrize(
    "processor, prepare",
    [
        ({"do_rescale": False, "image_mean": 120, "image_std": 60}, lambda p: (p - 120) / 60),
        ({"rescale_factor": 0.01, "image_mean": 1, "image_std": 2}, lambda p: (p / 100 - 1) / 2),
        ({"rescale_factor": 0.01, "do_normalize": False}, lambda p: p / 100),
        ({"image_mean": None, "image_std": None}, lambda p: p / 127.5 - 1),
    ],
)
def test_the_processors_rescaling_is_followed(reference, processor, prepare):
    torch.save(reference.state_dict(), "w.pt")
    Path("preprocessor_config.json").write_text(json.dumps(processor))
    raw = torch.randint(256, (2, 3, 16, 16)).float()
    expected = reference.forward_features(prepare(raw))[:, 0]
    found = load_pretrained(Config(**CONFIG), "w.pt")(raw / 127.5 - 1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_weights_for_grey_photos_are_refused():
    grey = timm.models.VisionTransformer(16, 4, in_chans=1, embed_dim=24, depth=1, num_heads=2)
    torch.save(grey.state_dict(), "w.pt")
    Path("config.json").write_text('{"mean": [0.5], "std": [0.5]}')
    assert "num_channels 1" in fails(main, "w.pt", "--out", "out.pt")


@pytest.mark.parametrize("name", ["position_ids", "norm.weight"])
def test_a_tensor_of_integers_is_refused_by_name(reference, name):
    state = reference.state_dict() | {name: torch.arange(24)}
    safetensors.torch.save_file(state, "w.safetensors")
    assert f"holds {name}" in fails(main, "w.safetensors", "--out", "out.pt")


@pytest.mark.parametrize("blocks", ["blocks.", "blocks.0."])
def test_dinov2s_own_teacher_checkpoint(blocks):
    sizes = {"embed_dim": 64, "depth": 2, "num_heads": 1, "num_classes": 0, "init_values": 0.3}
    theirs = timm.models.VisionTransformer(16, 4, **sizes).eval()
    state = theirs.state_dict() | {"mask_token": torch.zeros(1, 64)}
    teacher = {"backbone." + k.replace("blocks.", blocks): v for k, v in state.items()}
    teacher |= {
        "dino_head.mlp.0.weight": torch.ones(2),
        "ibot_head.last_layer.weight_g": torch.ones(2),
    }
    torch.save({"teacher": teacher}, "teacher_checkpoint.pth")
    ours, (for_us, for_them) = from_flags("teacher_checkpoint.pth"), pixels(16, *IMAGENET)
    assert ours.config.norm_eps == 1e-6
    torch.testing.assert_close(ours(for_us), theirs(for_them), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["c.safetensors", "c.NPZ"])
def test_a_format_that_we_do_not_write_is_refused_before_any_work(name):
    assert "End --out in .pt" in fails(main, "missing.pt", "--out", name)


def test_a_true_width_changes_nothing():
    torch.save(timm.models.VisionTransformer(16, 4, embed_dim=384, depth=1).state_dict(), "w.pt")
    assert from_flags("w.pt", "--dim", "384").config.heads == from_flags("w.pt").config.heads == 6


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_folder_stands_for_the_weights_in_it(reference, checkpoint, name):
    Path("saved").mkdir()
    (safetensors.torch.save_file if "safe" in name else torch.save)(
        reference.state_dict(), f"saved/{name}"
    )
    assert_backbone(convert("saved").state, reference)
    assert from_flags("run").pos_embed.equal(load_checkpoint(checkpoint)[0].pos_embed)


def test_a_new_run_takes_the_head_without_its_temperature(checkpoint):
    old, saved = load_checkpoint(checkpoint)
    new = first_model(["--weights", "run"], saved["classes"])
    assert saved["temperature"] != 1
    torch.testing.assert_close(new.head.weight, old.head.weight * saved["temperature"])


@pytest.mark.parametrize("library, eps", [("timm", 1e-6), ("transformers", 1e-12)])
def test_a_converted_copy_keeps_the_norm_eps_of_its_layout(reference, library, eps):
    sizes = {"image_size": 16, "hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 48}
    model = (
        reference if library == "timm" else transformers.ViTModel(transformers.ViTConfig(**sizes))
    )
    torch.save(model.state_dict(), "w.pt")
    main(["w.pt", "--out", "copy.pt"])
    assert {from_flags(name, "--heads", "2").config.norm_eps for name in ("w.pt", "copy.pt")} == {
        eps
    }


def test_weights_with_no_bias_for_the_attention_give_timms_features():
    sizes = {"embed_dim": 24, "depth": 3, "num_heads": 2}
    theirs = timm.models.VisionTransformer(16, 4, qkv_bias=False, **sizes).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    torch.save(theirs.state_dict(), "w.pth")
    images, ours = torch.randn(2, 3, 16, 16), from_flags("w.pth", "--heads", "2")
    torch.testing.assert_close(ours(images), theirs.forward_features(images)[:, 0])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "ckpt.pt"])
def test_a_git_lfs_pointer_says_what_it_is(name):
    Path("clone").mkdir()
    Path("clone", name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * 'a'}"
    )
    assert "git lfs pull" in fails(main, "clone", "--out", "out.pt")
    assert "git lfs pull" in fails(evaluate.main, Path("clone", name))
    assert name != "ckpt.pt" or "git lfs pull" in fails(train.main, "--out", "clone", "--resume")


def test_an_unzipped_checkpoint_says_what_it_is(checkpoint):
    zipfile.ZipFile(checkpoint).extractall("shared/ckpt.pt")
    for path in "shared", "shared/ckpt.pt", *Path("shared/ckpt.pt").iterdir():
        assert "as it was" in fails(evaluate.main, path)
        assert "as it was" in fails(main, path, "--out", "out.pt")


def test_a_name_that_the_terminal_cannot_show_is_escaped(reference, monkeypatch):
    torch.save(reference.state_dict(), "w.pth")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(["w.pth", "--out", "重み.pt"])
    assert b"\\u91cd" in terminal.buffer.getvalue() and Path("重み.pt").exists()
