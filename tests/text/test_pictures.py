import base64
import copy
import gc
import io

import numpy as np
import pytest
from PIL import Image

from lit_rl.errors import UsageError
from lit_rl.text.pictures import Picture, picture_of, pictures_among
from lit_rl.types import FIRST_PICTURE_ID, Rows, padded
from tests.tiny_vision import picture


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    image, path = picture(1, (8, 6)), tmp_path / "a b.png"
    path.write_bytes(data := encoded(image))
    uri = "data:image/png;base64," + base64.b64encode(data).decode()
    files = [data, path, "a b.png", path.as_uri(), uri, {"url": uri}, {"bytes": data, "path": "gone.png"}]
    files += [{"bytes": None, "path": "a b.png"}, Image.open(io.BytesIO(data))]
    assert len({Picture.read(source, tmp_path) for source in files}) == 1
    for source in (*files, image, np.asarray(image)):
        read = Picture.read(source, tmp_path)
        assert (read.open().tobytes(), read.size) == (image.tobytes(), (8, 6))
        assert FIRST_PICTURE_ID <= read.id < 2**63
    assert Picture.read(image) != Picture.read(picture(2, (8, 6)))


def test_an_opened_file_is_not_decoded_into_the_users_object_and_a_changed_one_is_not_its_file(tmp_path):
    picture().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        assert Picture.read(image).stored == str(tmp_path / "a.png") and image.tile
        image.putpixel((0, 0), (1, 2, 3))
        assert Picture.read(image).open().getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_phone_picture_is_turned_upright(kind):
    image, exif = Image.new("RGB", (32, 16), "white"), Image.Exif()
    image.paste("black", (0, 0, 16, 16))
    exif[0x0112] = 6  # to be turned clockwise, so its left half goes on top
    data = encoded(image, kind, exif=exif)
    decoded = Image.open(io.BytesIO(data))
    decoded.load()
    for read in map(Picture.read, (data, decoded)):
        assert read.size == read.open().size == (16, 32)
        assert read.open().getpixel((8, 4))[0] < 9 < 246 < read.open().getpixel((8, 28))[0]


def test_palettes_greys_and_transparency_become_rgb():
    clear = Image.new("P", (2, 2), 0)
    clear.info["transparency"] = 0
    cases = [
        (Image.new("RGB", (2, 2), "red").quantize(), (255, 0, 0)),
        (Image.new("L", (2, 2), 7), (7, 7, 7)),
        (Image.new("I;16", (2, 2), 100 * 256), (100, 100, 100)),
        (deep := b"P5 1 1 65535 " + bytes([100, 0]), (100, 100, 100)),
        (decoded := Image.open(io.BytesIO(deep)), (100, 100, 100)),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), (0, 255, 255)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        (clear, (255, 255, 255)),
    ]
    decoded.load()
    assert [Picture.read(image).open().getpixel((0, 0)) for image, _ in cases] == [colour for _, colour in cases]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gone.png", "There is no image file .*gone.png"),
        (b"text", "is damaged, or is none of PNG"),
        (encoded(picture(size=(64, 64)))[:-2000], "cannot be read: .*truncated"),
        (encoded(picture(size=(64, 64)), "JPEG")[:-500], "cannot be read: .*truncated"),
        (encoded(Image.new("1", (9000, 8000)))[:200], "9000 by 8000 pixels, and the limit is 64,000,000"),
        ("data:image/png;base64,A", "not valid base64"),
        ("http://127.0.0.1/a.png", "not fetched unless you ask"),
        (7, "must be a Pillow image"),
        (Image.new("F", (2, 2), 0.5), "levels of 32 bits"),
        (encoded(Image.new("I", (2, 2), 999), "TIFF"), "levels of 32 bits"),
    ],
    ids=range(10),
)
def test_a_bad_picture_is_refused_with_its_cause(source, cause):
    with pytest.raises(UsageError, match=cause):
        _ = Picture.read(source).size


def test_a_file_that_changes_is_noticed_unless_it_is_held(tmp_path):
    picture(1).save(tmp_path / "a.png")
    read = Picture.read(tmp_path / "a.png")
    held = read.held()
    picture(2).save(tmp_path / "a.png")
    assert picture_of(read.id).open().tobytes() == held.open().tobytes() == picture(1).tobytes()
    with pytest.raises(UsageError, match="has changed"):
        read.open()


def test_an_id_finds_its_picture_while_any_copy_lives():
    first = Picture.read(picture(77))
    second, number = copy.deepcopy(first), first.id
    del first
    assert pictures_among([3, number, number, 4]) == (second,)
    del second
    gc.collect()
    with pytest.raises(LookupError, match="nothing holds it"):
        picture_of(number)


def test_rows_with_and_without_pictures_join():
    read, (ids, mask) = Picture.read(picture()), padded([[1], [2]])
    plain, seeing = (
        Rows(prompt_ids=ids, prompt_mask=mask),
        Rows(prompt_ids=ids, prompt_mask=mask, pictures=[(read,), ()]),
    )
    assert plain.join(seeing).select(slice(1, 3)).pictures == [(), (read,)]
    assert seeing.join(plain).pictures == [(read,), (), (), ()]
    assert plain.join(plain).pictures is None
