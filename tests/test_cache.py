import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import run, small_model

import data
from cache import frozen_tokens
from svdvit import load_checkpoint


def cached(photos, model=None, freeze=2, precision="float32", crop=1.0, banner=0):
    split = replace(data.load(str(photos))[0], banner=banner)
    return frozen_tokens(
        model or small_model(), data.Photos(split, 16, crop), freeze, precision, Path("cache")
    )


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
        )
        assert any(Path("cache").glob("*.tokens")) == cache
        images = torch.stack(
            [data.to_tensor(data.draw_shape(i)[0].resize((16, 16))) for i in range(4)]
        )
        logits.append(load_checkpoint(f"{cache}/ckpt.pt")[0](images))
    assert logits[0].abs().max() > 0.03
    assert (logits[0] - logits[1]).abs().max() < tolerance * logits[0].abs().max()


def test_other_variants_and_later_blocks_reuse_the_file(photos):
    first = cached(photos).path
    written = first.stat().st_mtime_ns
    other = small_model(variant="mean", layer=3)
    other.load_backbone(small_model().state_dict())
    other.blocks[2].norm1.bias.data += 1
    assert cached(photos, other).path == first and first.stat().st_mtime_ns == written


def test_whatever_changes_the_tokens_changes_the_file(photos):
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
    assert len({cached(photos, **change).path for change in changes}) == len(changes)


def test_a_changed_image_is_noticed_whatever_its_date(photos):
    before, path = contents(cached(photos)), photos / "gull" / "0.png"
    stat = path.stat()
    data.draw_shape(99)[0].save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = contents(cached(photos))
    assert not after[0].equal(before[0]) and after[1:].equal(before[1:])


def test_a_cut_file_is_computed_again(photos):
    tokens = cached(photos)
    whole = contents(tokens)
    os.truncate(tokens.path, 1000)
    assert contents(cached(photos)).equal(whole)


def test_building_on_fewer_frozen_blocks_gives_the_same_tokens(photos):
    direct = contents(cached(photos))
    shutil.rmtree("cache")
    cached(photos, freeze=1)
    model = small_model()
    model.blocks[0].register_forward_hook(lambda *_: pytest.fail("block 1 ran again"))
    assert contents(cached(photos, model)).equal(direct)


def test_simultaneous_writers_leave_one_whole_file(photos):
    model = small_model()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: contents(cached(photos, model)), range(3)))
    assert len(list(Path("cache").iterdir())) == 1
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
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(
            OSError, match=r"can't write cache.*\.tokens.*--cache-dir or --no-cache"
        ):
            cached(photos)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("cache").iterdir())


def test_a_cache_from_before_reduced_decoding_is_not_found(photos, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cache._FORMAT", 1)
        old = cached(photos).path
    assert cached(photos).path != old
