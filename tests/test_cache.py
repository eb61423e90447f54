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
from conftest import RECIPE, run, small_model

import data
import svdvit
import train
from support.files import hash_code
from support.shapes import draw_shape
from svdvit import load_checkpoint, to_tensor


def cached(photos, model=None, freeze=2, precision="float32", crop=1.0, banner=0):
    split = replace(data.load(str(photos))[0], banner=banner)
    s = train.Settings(**RECIPE | {"freeze": freeze, "crop": crop})
    return train.cached_tokens(s, model or small_model(), data.Photos(split, 16, crop), precision)


def written():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/*")}


def contents(tokens):
    return torch.stack([tokens[i, None][0] for i in range(21)])


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(
    "variant, freeze", [("spc", 2), ("spc+ssva+idrsvd", 1), ("cls8", 3), ("subspace", 3)]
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


def test_a_cut_file_is_computed_again(photos):
    tokens = cached(photos)
    whole = contents(tokens)
    os.truncate(tokens.folder / tokens.hashes[3], 1000)
    assert contents(cached(photos)).equal(whole)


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
            "preprocess",
            Mock(wraps=data.preprocess, side_effect=[DEFAULT] * 9 + [KeyboardInterrupt]),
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


def test_a_comment_is_no_change_to_the_code(monkeypatch):
    monkeypatch.setattr("inspect.getsource", str)
    plain = hash_code("def f():\n return 1")
    assert plain == hash_code('"A."\ndef f():\n    "B."\n    return (1)  # C.')
    assert plain != hash_code("def f():\n return 2")
