import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, Mock

import pytest
import torch
from conftest import CPU, RECIPE, run, small_model

import data
import svdvit
import train
from support.shapes import draw_shape
from svdvit import load_checkpoint, to_tensor
from workflow import token_cache


def cached(photos, model=None, freeze=2, precision="float32", crop=1.0, banner=0):
    split = replace(data.load(str(photos))[0], banner=banner)
    s, machine = train.Settings(**RECIPE, freeze=freeze), CPU._replace(precision=precision)
    return token_cache.cached_tokens(
        s, model or small_model(), data.Photos(split, 16, crop), machine
    )


def written():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*")}


def contents(tokens):
    return next(data.Loader(tokens, range(21), 21).epoch())[0]


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(
    "variant, freeze",
    [
        ("spc", 2),
        ("spc+ssva+idrsvd", 1),
        ("cls", 3),
        ("subspace", 3),
        ("foreground", 3),
        ("central", 1),
    ],
)
def test_cached_and_uncached_runs_agree(photos, variant, freeze, precision, tolerance):
    logits = []
    for cache in (False, True):
        run(
            photos,
            f"{cache}",
            variant=variant,
            freeze=freeze,
            precision=precision,
            augment=False,
            cache=cache,
            min_steps=0,
            calibrate=False,
            signs="sum",  # In six steps, SPC then learns enough for a difference to show.
        )
        assert any(Path("cache").glob("*/probe")) == cache
        images = torch.stack([to_tensor(draw_shape(i)[0].resize((16, 16))) for i in range(4)])
        logits.append(load_checkpoint(f"{cache}/ckpt.pt")[0](images))
    assert logits[0].abs().max() > 0.03
    assert (logits[0] - logits[1]).abs().max() < tolerance * logits[0].abs().max()


def test_other_variants_and_later_blocks_reuse_the_files(photos):
    cached(photos)
    before = written()
    other = small_model(variant="mean", layer=3)
    other.load_backbone(small_model(variant="cls").state_dict())
    other.blocks[2].norm1.bias.data += 1
    cached(photos, other)
    assert written() == before


def test_whatever_changes_the_tokens_changes_the_folder(photos):
    nudged = [small_model(), small_model()]
    nudged[0].blocks[1].mlp.fc2.bias.data[0] += 1e-3
    nudged[1].cls_token.data += 1e-3
    models = [*nudged, small_model(heads=3), small_model(norm_eps=0.1), small_model(variant="cls8")]
    models += [
        small_model(variant=v, layer=1, patch_share=share)
        for v in svdvit.SELECTIONS
        for share in (0.25, 0.5)
    ]
    changes = [
        {},
        {"freeze": 1},
        {"precision": "bfloat16"},
        {"crop": 0.9},
        {"banner": 5},
        *({"model": model} for model in models),
    ]
    assert len({cached(photos, **change).folder for change in changes}) == len(changes)


def test_a_changed_image_is_noticed_whatever_its_date(photos):
    before, path = contents(cached(photos)), photos / "gull" / "0.png"
    stat = path.stat()
    draw_shape(99)[0].save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = contents(cached(photos))
    assert not after[0].equal(before[0]) and after[1:].equal(before[1:])


@pytest.mark.parametrize("name", ["a photo's", "probe"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:1000],
        lambda b: bytes(len(b)),
        lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:],
        lambda b: b"",
    ],
)
def test_a_damaged_file_is_computed_again(photos, damage, name):
    tokens = cached(photos)
    whole, path = contents(tokens), tokens.folder / (name if name == "probe" else tokens.hashes[3])
    path.write_bytes(damage(path.read_bytes()))
    torch.testing.assert_close(contents(cached(photos)), whole, atol=1e-6, rtol=0)


def test_a_photo_that_is_edited_during_the_filling_spoils_no_file(photos, monkeypatch):
    path, read = photos / "wren" / "6.png", data.photo_files.decode
    original = path.read_bytes()

    def editing(*arguments):
        draw_shape(99)[0].save(path)
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="6.png"):
        patch.setattr(data.photo_files, "decode", editing)
        cached(photos)
    path.write_bytes(original)
    images = contents(data.Photos(data.load(str(photos))[0], 16, 1.0))
    torch.testing.assert_close(contents(cached(photos)), small_model().inspect(images, 2).tokens)


def test_a_full_cache_starts_no_loader(photos, monkeypatch):
    cached(photos)
    monkeypatch.setattr(data, "Loader", Mock(side_effect=AssertionError))
    assert len(cached(photos)) == 21


def test_a_frozen_readout_is_computed_once_for_each_photo(photos, monkeypatch):
    sizes, describe = [], svdvit.Whitened.describe
    monkeypatch.setattr(
        svdvit.Whitened, "describe", lambda self, x: sizes.append(len(x)) or describe(self, x)
    )
    run(photos, "run", variant="whitened", freeze=3, augment=False, min_steps=50)
    assert sum(sizes) == 21


def test_simultaneous_writers_leave_only_whole_files(photos):
    model = small_model()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: contents(cached(photos, model)), range(3)))
    assert len(written()) == 1 + 21
    images = data.Photos(data.load(str(photos))[0], 16, 1.0)
    expected = model.inspect(contents(images), 2).tokens
    assert all(torch.allclose(result, expected, atol=1e-5) for result in results)


def test_too_little_disk_is_said_up_front(photos, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(OSError, match="--no-cache"):
        cached(photos)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on file size to set")
def test_a_disk_that_fills_up_names_the_cache_and_the_way_out(photos):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"can't write cache.*--cache-dir or --no-cache"):
            cached(photos)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not written()


def test_an_added_photo_costs_one_photo(photos):
    cached(photos)
    before = written()
    draw_shape(99)[0].save(photos / "gull" / "new.png")
    shutil.copy(photos / "gull" / "new.png", photos / "gull" / "copy.png")
    cached(photos)
    assert before.items() < written().items() and len(written()) == len(before) + 1


def test_a_stopped_filling_goes_on_where_it_was(photos, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            data,
            "center_crop",
            Mock(wraps=data.center_crop, side_effect=[DEFAULT] * 9 + [KeyboardInterrupt]),
        )
        cached(photos)
    before = written()
    cached(photos)
    assert (len(before), len(written())) == (1 + 8, 1 + 21) and before.items() < written().items()


def test_an_edited_block_is_never_served_old_tokens(photos, monkeypatch):
    before, forward = contents(cached(photos)), svdvit.Block.forward
    with monkeypatch.context() as patch:
        patch.setattr(svdvit.Block, "forward", lambda self, x: 1.01 * forward(self, x))
        images = contents(data.Photos(data.load(str(photos))[0], 16, 1.0))
        torch.testing.assert_close(
            contents(cached(photos)), small_model().inspect(images, 2).tokens
        )
    files = written()
    assert contents(cached(photos)).equal(before) and written() == files


def test_an_edit_that_touches_only_some_photos_is_noticed_too(photos, monkeypatch):
    before, as_seen = cached(photos).folder, svdvit.as_seen

    def edited(image):
        return as_seen(image.rotate(90) if image.mode == "CMYK" else image)

    monkeypatch.setattr(svdvit, "as_seen", edited)
    assert cached(photos).folder != before
