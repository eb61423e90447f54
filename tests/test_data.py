import hashlib
import io
import pickle
import shutil
import tarfile
import unicodedata
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.io
import torch
from conftest import make_photos
from PIL import Image
from torchvision import datasets, transforms

import data

ORANGE = (255, 128, 0)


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
    data.draw_shape(0)[0].save(content := io.BytesIO(), kind)
    (photos / "tern" / "bad.jpg").write_bytes(content.getvalue()[: int(share * content.tell())])
    split = data.load(str(photos))[0]
    with pytest.raises(ValueError, match=r"^\S*bad\.jpg is empty, cut short[^\n]*\Z"):
        list(data.Loader(data.Photos(split, 16, 1), range(len(split)), 8, workers).epoch())


@pytest.mark.parametrize("side", [9000, 12000, 20000])  # below, at and past Pillow's own alarms
@pytest.mark.filterwarnings("error")
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "big.ppm").write_bytes(f"P6 {side} {side} 255 ".encode())
    with pytest.raises(ValueError, match=r"big\.ppm has more than 80,000,000 pixels"):
        data.read_image("big.ppm")


def test_the_test_crop_matches_torchvision():
    image = data.draw_shape(0)[0].resize((340, 256))
    recipe = transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.5),
        ]
    )
    torch.testing.assert_close(data.to_tensor(data.center_crop(image, 224, 0.875)), recipe(image))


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


def test_litter_is_neither_class_nor_image(photos):
    for name in (
        ".ipynb_checkpoints/a.jpg",
        "__MACOSX/gull/._a.jpg",
        "gull/._a.jpg",
        ".DS_Store",
        "gull/Thumbs.db",
        "gull/notes.txt",
        "notes.txt",
        "docs/notes.txt",
        "gull/.ipynb_checkpoints/0-checkpoint.png",
    ):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("litter")
    shutil.copy(photos / "gull/0.png", photos / "gull/Möwe 1.JPG")
    split, test = data.load(str(photos))
    assert (split.classes, Counter(split.labels), test) == (
        ["gull", "tern", "wren"],
        {0: 8, 1: 7, 2: 7},
        None,
    )


@pytest.mark.parametrize("name", ["test", "val", "Test"])
def test_labels_are_matched_by_name(tmp_path, name):
    make_photos(tmp_path / "train", ["auk", "gull", "möwe"])
    make_photos(tmp_path / name, [unicodedata.normalize("NFD", "möwe")])
    assert data.load(".")[1].labels == [2] * 7
    make_photos(tmp_path / name, ["dodo"])
    with pytest.raises(ValueError, match="'dodo', which is not among the training classes"):
        data.load(".")


def test_a_class_may_be_called_train(tmp_path):
    make_photos(tmp_path, ["bus", "train"])
    assert data.load(".")[0].classes == ["bus", "train"]


@pytest.mark.parametrize("names", [("train", "eval"), ("Training", "Test")])
def test_splits_with_other_names_are_not_taken_for_classes(tmp_path, names):
    for name in names:
        make_photos(tmp_path / name)
    with pytest.raises(ValueError, match="looks like a split"):
        data.load(".")


def test_hold_out_is_stratified_and_seeded():
    labels = [0] * 50 + [1] * 10 + [2] * 2 + [3]
    keep, held = data.hold_out(labels, 0.2, 0)
    assert Counter(labels[i] for i in held) == {0: 10, 1: 2, 2: 1}
    assert sorted(keep + held) == list(range(63))
    assert held == data.hold_out(labels, 0.2, 0)[1] != data.hold_out(labels, 0.2, 1)[1]


def test_a_shapes_mask_covers_exactly_its_stripes():
    train, test = data.load("shapes")
    assert not set(train.sources) & set(test.sources)
    assert Counter(test.labels) == dict.fromkeys(range(4), 250)
    for seed in range(20):
        image, mask = map(np.asarray, data.draw_shape(seed))
        assert np.array_equal(image, train.picture(seed))
        assert (
            len(np.unique(image[mask > 0], axis=0)) == 2 < len(np.unique(image[mask == 0], axis=0))
        )


@pytest.mark.parametrize(
    "name, counts",
    [("cub", (50, 1500, 1389)), ("cars", (40, 1106, 534)), ("food101", (10, 1000, 750))],
)
def test_real_slices(real_data, capsys, name, counts):
    train, test = data.load(name, real_data)
    assert (len(train.classes), len(train), len(test)) == counts
    assert f"not the official {name}" in capsys.readouterr().err
    assert not set(train.sources) & set(test.sources)
    for split in (train, test):
        assert [p.parent.name for p in split.sources] == [split.classes[i] for i in split.labels]
        assert split.picture(0).mode == "RGB"


def test_real_class_folders(real_data):
    train, test = data.load(str(real_data / "cifar100_folders"))
    assert (len(train.classes), len(train), len(test)) == (100, 2000, 1000)


def copy_labels(real_data, name, tmp_path):
    for path in (real_data / "annotations_only" / name).rglob("*.*"):
        target = tmp_path / path.relative_to(real_data / "annotations_only")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
    return tmp_path / name


def test_aircraft_with_its_real_labels(real_data, tmp_path, capsys):
    folder = copy_labels(real_data, "fgvc-aircraft-2013b", tmp_path) / "data"
    (folder / "images").mkdir()
    with pytest.raises(FileNotFoundError, match="aircraft is incomplete"):
        data.load("aircraft", tmp_path)
    for line in (folder / "images_box.txt").read_text().splitlines():
        (folder / "images" / f"{line.split()[0]}.jpg").touch()
    train, test = data.load("aircraft", tmp_path)
    assert (len(train.classes), len(train), len(test)) == (100, 6667, 3333)
    assert capsys.readouterr().err == ""
    listed = (folder / "images_variant_test.txt").read_text().splitlines()
    assert [
        f"{p.stem} {test.classes[i]}" for p, i in zip(test.sources, test.labels, strict=True)
    ] == listed

    photo = Image.new("L", (50, 60), 255)
    photo.paste(0, (0, 40, 50, 60))
    photo.save(test.sources[0], "PNG")
    assert test.picture(0).size == (50, 40) and np.asarray(test.picture(0)).min() == 255


def test_cars_with_its_real_labels(real_data, tmp_path, monkeypatch):
    folder = copy_labels(real_data, "stanford_cars", tmp_path)
    with pytest.raises(FileNotFoundError, match="no official download.*car_data.*cars_train"):
        data.load("cars", tmp_path)
    for part, count in ("cars_train", 8144), ("cars_test", 8041):
        (folder / part).mkdir()
        for i in range(count):
            (folder / part / f"{i + 1:05}.jpg").touch()
    train, test = data.load("cars", tmp_path)
    truth = scipy.io.loadmat(folder / "cars_test_annos_withlabels.mat")["annotations"]["class"][0]
    assert (len(train.classes), len(train)) == (196, 8144)
    assert test.labels == [label.item() - 1 for label in truth]
    monkeypatch.setattr(data, "find_spec", lambda name: None)
    with pytest.raises(OSError, match="pip install scipy"):
        data.load("cars", tmp_path)


def serve(server, monkeypatch, name, files, with_sum=True):
    folder, address = server
    with tarfile.open(folder / "a.tgz", "w:gz") as tar:
        for path, content in files.items():
            (info := tarfile.TarInfo(f"{name}/{path}")).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    md5 = hashlib.md5((folder / "a.tgz").read_bytes()).hexdigest() if with_sum else None
    monkeypatch.setitem(data._ARCHIVES, name, (f"{address}/a.tgz", md5))
    return folder / "a.tgz"


CUB = {
    "classes.txt": b"1 gull\n2 tern\n",
    "images.txt": b"1 a.jpg\r\n2 b.jpg\r\n3 c.jpg\r\n\r\n",
    "image_class_labels.txt": b"3 2\n1 2\n2 1\n",
    "train_test_split.txt": b"1 1\n2 1\n3 0\n",
    **{f"images/{name}.jpg": np.random.default_rng(0).bytes(9999) for name in "abc"},
}


@pytest.mark.parametrize("with_sum", [True, False])
def test_a_cut_download_is_never_taken_for_a_whole_one(server, monkeypatch, tmp_path, with_sum):
    archive = serve(server, monkeypatch, "CUB_200_2011", CUB, with_sum)
    whole = archive.read_bytes()
    archive.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(OSError, match="Download http.*put it.*in data"):
        data.load("cub")
    assert not list((tmp_path / "data").iterdir())

    archive.write_bytes(whole)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(data.load, ["cub"] * 3))
    assert all((train.labels, test.names) == ([1, 0], ["c.jpg"]) for train, test in results)
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["CUB_200_2011"]


def test_an_archive_put_there_by_hand_is_used(server, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir()
    serve(server, monkeypatch, "CUB_200_2011", CUB).rename(tmp_path / "data" / "a.tgz")
    assert data.load("cub")[0].classes == ["gull", "tern"]


def test_a_half_extracted_food101_is_refused(tmp_path):
    (tmp_path / "food-101" / "images").mkdir(parents=True)
    with pytest.raises(ValueError, match="incomplete"):
        data.load("food101", tmp_path)


def test_cifar100(server, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    batch = pickle.dumps({"data": pixels, "fine_labels": [1, 0]})
    meta = pickle.dumps({"fine_label_names": ["apple", "bear"]})
    serve(server, monkeypatch, "cifar-100-python", {"train": batch, "test": batch, "meta": meta})
    for part in ("train", "test"):
        monkeypatch.setattr(
            datasets.CIFAR100, f"{part}_list", [[part, hashlib.md5(batch).hexdigest()]]
        )
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", hashlib.md5(meta).hexdigest())
    test = data.load("cifar100")[1]
    assert (test.labels, test.classes) == ([1, 0], ["apple", "bear"])
    assert test.picture(1).getpixel((0, 0)) == tuple(pixels[1, ::1024])
