import hashlib
import io
import struct
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms

import data
from support.files import hash_of
from support.shapes import draw_shape
from svdvit import center_crop, load_checkpoint, preprocess, scale_pixels, to_tensor

ORANGE = (255, 128, 0)
NEEDS_AVIF = pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="old Pillow")


def saved(image, name, **options):
    image.save(name, **options)
    return data.read_image(name)


@pytest.mark.parametrize(
    "name, mode, kind",
    [
        ("a.png", "P", "PNG"),
        ("a.png", "RGBA", "PNG"),
        ("a.JPG", "CMYK", "JPEG"),
        ("png.jpg", "RGB", "PNG"),
        ("gif.jpg", "RGB", "GIF"),
        pytest.param("a.avif", "RGB", "AVIF", marks=NEEDS_AVIF),
        ("Möwe am Meer.webp", "RGB", "WEBP"),
    ],
)
def test_colour_formats(name, mode, kind):
    image = Image.new("RGB", (8, 6), ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)
    read = saved(image, name, format=kind)
    assert (read.mode, read.size) == ("RGB", (8, 6))
    assert np.abs(np.asarray(read).astype(int) - ORANGE).max() <= 3


def test_grey_and_16_bit():
    assert saved(Image.new("L", (2, 2), 77), "a.png").getpixel((0, 0)) == (77, 77, 77)
    deep = Image.fromarray(np.array([[0, 77 * 257, 65535]], np.uint16))
    assert np.asarray(saved(deep, "b.png"))[0].tolist() == [[0] * 3, [77] * 3, [255] * 3]


def test_transparency_shows_white():
    assert saved(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "a.png").getpixel((0, 0)) == (255,) * 3
    assert saved(Image.new("LA", (2, 2), (0, 128)), "b.png").getpixel((0, 0)) == (127,) * 3
    assert saved(Image.new("P", (2, 2)), "c.gif", transparency=0).getpixel((0, 0)) == (255,) * 3


@pytest.mark.parametrize(
    "orientation, turn",
    [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")],
)
def test_an_exif_rotation_gives_the_upright_twin(orientation, turn):
    # Flat 8 × 8 blocks survive JPEG unchanged, whichever way they are turned.
    upright = Image.fromarray(
        np.kron([[10, 90, 170], [50, 130, 250]], np.ones((8, 8))).astype("u1")
    )
    exif = Image.Exif()
    exif[0x0112] = orientation
    turned = saved(upright.transpose(Image.Transpose[turn]), "a.jpg", exif=exif, quality=100)
    assert np.array_equal(turned, saved(upright, "b.jpg", quality=100))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind, share", [("JPEG", 0.5), ("PNG", 0.5), ("WEBP", 0.5), ("JPEG", 0)])
def test_a_cut_image_is_named_in_one_line(photos, kind, share, workers):
    draw_shape(0)[0].save(content := io.BytesIO(), kind)
    (photos / "tern" / "bad.jpg").write_bytes(content.getvalue()[: int(share * content.tell())])
    split = data.load(str(photos))[0]
    with pytest.raises(ValueError, match=r"^\S*bad\.jpg is empty, cut short[^\n]*\Z"):
        list(data.Loader(data.Photos(split, 16, 1), range(len(split)), 8, workers).epoch())


@pytest.mark.parametrize("side", [9000, 20000, 30000])  # below, at and past Pillow's own alarms
@pytest.mark.filterwarnings("error")
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "big.ppm").write_bytes(f"P6 {side} {side} 255 ".encode())
    with pytest.raises(ValueError, match=r"big\.ppm.*80,000,000"):
        data.read_image("big.ppm")


def test_the_test_crop_matches_torchvision():
    image = draw_shape(0)[0].resize((340, 256))
    recipe = transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.5),
        ]
    )
    torch.testing.assert_close(to_tensor(center_crop(image, 224, 0.875)), recipe(image))


def test_a_crop_of_zero_squeezes_the_whole_photo():
    image = draw_shape(0)[0].resize((300, 70))
    expected = to_tensor(transforms.Resize((32, 32))(image))
    assert preprocess(image, 32, crop=0).equal(expected)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "renamed.jpg"])
def test_heic_is_named_as_such(name, monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    Path(name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(200))
    with pytest.raises(ValueError, match="HEIC.*pip install pillow-heif"):
        data.read_image(name)


def test_an_epoch_is_a_function_of_its_seed(photos):
    dataset = data.Photos(data.load(str(photos))[0], 16, 1, augment=True)

    def epoch(loader, seed):
        return torch.cat([x for x, _ in loader.epoch(seed)])

    plain, parallel = data.Loader(dataset, range(21), 4), data.Loader(dataset, range(21), 4, 2)
    state = torch.get_rng_state()
    assert not epoch(parallel, 1).equal(epoch(parallel, 2))
    assert epoch(parallel, 3).equal(epoch(plain, 3))
    assert not dataset[0, 1][0].equal(dataset[0, 2][0])
    assert torch.get_rng_state().equal(state)


def test_an_odd_exif_block_still_gives_the_upright_photo():
    sideways = struct.pack("<HHI4s", 274, 3, 1, b"\6")
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + sideways + resolution_as_text + bytes(4)
    assert saved(Image.new("RGB", (96, 64)), "a.jpg", exif=exif).size == (64, 96)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_an_unreadable_exif_block_is_ignored(name):
    assert saved(Image.new("RGB", (96, 64)), name, exif=b"Exif\0\0nonsense").size == (96, 64)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_preprocess_turns_a_photo_once_as_pillow_does(orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    draw_shape(0)[0].resize((40, 30)).save(name, exif=exif)
    expected = to_tensor(center_crop(ImageOps.exif_transpose(Image.open(name)), 16, 0.9))
    photos = data.Photos(data.Split([Path(name)], [0], [], [name]), 16, 0.9)
    assert preprocess(Image.open(name), 16, 0.9).equal(expected)
    assert next(data.Loader(photos, [0], 1).epoch())[0][0].equal(expected)


@pytest.mark.parametrize("augment, decoded", [(False, (750, 600)), (True, (1500, 1200))])
def test_a_large_jpeg_is_decoded_small_but_never_too_small(augment, decoded, monkeypatch):
    draw_shape(0)[0].resize((3000, 2400), Image.Resampling.BICUBIC).save("a.jpg", quality=95)
    photos = data.Photos(data.Split([Path("a.jpg")], [0], [], ["a"]), 224, 0.875, augment)
    sizes, read = [], data.read_image

    def watched(*arguments):
        sizes.append((image := read(*arguments)).size)
        return image

    monkeypatch.setattr(data, "read_image", watched)
    reduced = photos[0, 1][0]
    monkeypatch.setattr(data, "read_image", lambda path, _: read(path))
    assert sizes == [decoded] and read("a.jpg").size == (3000, 2400)
    assert augment or (reduced.float() - photos[0, 1][0]).abs().mean() < 2.5


@pytest.mark.parametrize("min_crop", [0.08, 0.6])
@pytest.mark.parametrize("seed", range(6))
def test_the_random_crop_matches_torchvision(seed, min_crop):
    split = data.load("shapes")[0]
    steps = [transforms.RandomResizedCrop(16, (min_crop, 1)), transforms.RandomHorizontalFlip()]
    torch.manual_seed(seed)
    expected = to_tensor(transforms.Compose(steps)(split.picture(0)))
    found = scale_pixels(data.Photos(split, 16, 1, True, min_crop)[0, seed][0])
    torch.testing.assert_close(found, expected, atol=2.01 / 127.5, rtol=0)


def test_heic_is_read_where_its_package_is():
    pytest.importorskip("pillow_heif")
    read = saved(Image.new("RGB", (64, 48), ORANGE), "a.heic")
    assert read.size == (64, 48) and np.abs(np.asarray(read).astype(int) - ORANGE).max() <= 3


@pytest.mark.parametrize(
    "name, mode", [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB")]
)
def test_a_colour_profile_is_applied_once(name, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # In this profile, the first number of a pixel stands for blue and the last for red.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    image = Image.new("RGB", (8, 8), ORANGE[::-1]).convert(mode, palette=Image.Palette.ADAPTIVE)
    read = saved(image, name, icc_profile=swapped)
    assert np.abs(np.asarray(read).astype(int) - ORANGE).max() <= 3
    assert preprocess(read, 8, 0).equal(preprocess(Image.open(name), 8, 0))


def test_a_broken_colour_profile_is_ignored():
    assert (
        saved(Image.new("RGB", (2, 2), ORANGE), "a.png", icc_profile=b"junk").getpixel((0, 0))
        == ORANGE
    )


def test_a_short_exif_block_is_ignored():
    assert saved(Image.new("RGB", (96, 64)), "a.png", exif=b"Exif\0\0MM\0*").size == (96, 64)


def test_preprocess_leaves_the_callers_photo_alone():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save("a.jpg", exif=exif)
    preprocess(photo := Image.open("a.jpg"))
    assert photo.size == (40, 30) and photo.getexif()[0x0112] == 6


@pytest.mark.parametrize(
    "name, low, high, kind",
    [
        ("thermal.png", 7000, 7765, np.uint16),
        ("12-bit.tif", 0, 4095, np.uint16),
        ("14-bit.tif", 0, 16383, np.uint16),
        ("32-bit.tif", 0, 2**30, np.int32),
        ("signed.tif", -30000, 30000, np.int32),
        ("float.tif", 0, 1, np.float32),
    ],
)
def test_an_ambiguous_range_of_pixels_is_an_error(name, low, high, kind):
    with pytest.raises(ValueError, match=f"{name}.*8 bits"):
        saved(Image.fromarray(np.linspace(low, high, 400).astype(kind).reshape(20, 20)), name)


def test_the_limit_is_on_what_is_decoded():
    Image.new("L", (16320, 12240), 77).save("a.jpg")
    assert data.read_image("a.jpg", 448).size == (2040, 1530)
    with pytest.raises(ValueError, match="more than 80,000,000 pixels"):
        data.read_image("a.jpg")


def test_no_file_is_held_whole_to_hash_it():
    Path("large").write_bytes(content := bytes(30_000_000))
    tracemalloc.start()
    found, (_, peak) = hash_of(Path("large")), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == hashlib.sha256(content).hexdigest()[:32] and peak < 5_000_000


@pytest.mark.parametrize("number", range(3))
def test_reduced_decoding_hardly_moves_a_probability(checkpoint, number):
    model = load_checkpoint(checkpoint)[0]
    draw_shape(number)[0].resize((4000, 3000), Image.Resampling.BICUBIC).save("a.jpg", quality=90)
    reduced = data.Photos(data.Split([Path("a.jpg")], [0], [], ["a"]), 16, model.crop)[0, None][0]
    both = torch.stack([scale_pixels(reduced), model.preprocess(Image.open("a.jpg"))])
    assert 0 < model(both).softmax(1).diff(dim=0).abs().max() < 0.01


def test_a_random_crop_is_resized_on_bytes_as_pillow_would(monkeypatch):
    photo = data.read_image(ROOT / "docs/cat.jpg")
    monkeypatch.setattr(data.RandomResizedCrop, "get_params", lambda *_: (5, 9, 150, 200))
    monkeypatch.setattr(data.F, "interpolate", resize := Mock(wraps=data.F.interpolate))
    found = data._random_crop(photo, 64, 0.08, seed=1).permute(1, 2, 0).numpy().astype(int)
    wanted = np.array(photo.crop((9, 5, 209, 155)).resize((64, 64), Image.Resampling.BILINEAR))
    assert np.abs(found - wanted).max() <= 1 and resize.call_args.args[0].dtype == torch.uint8


def test_photos_that_share_a_colour_profile_share_its_transform(monkeypatch):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + b"a new one"
    monkeypatch.setattr(ImageCms, "buildTransform", build := Mock(wraps=ImageCms.buildTransform))
    for name in "ab":
        photo = saved(Image.new("RGB", (2, 2), ORANGE), f"{name}.png", icc_profile=srgb)
        assert photo.getpixel((0, 0)) == ORANGE
    assert build.call_count == 1
