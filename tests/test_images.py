import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from pipeline.imaging import images
from pipeline.imaging.images import BadImage, fit, load_picture


def encoded(image, form="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


@given(st.tuples(*[st.integers(40, 700)] * 2), st.sampled_from(["letterbox", "stretch"]))
def test_boxes_follow_pixels_onto_the_canvas_and_back(size, resize):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    box = np.array([[size[0] // 4, size[1] // 8, size[0] // 2, size[1] * 7 // 8]])
    pixels[box[0, 1] : box[0, 3], box[0, 0] : box[0, 2]] = 255
    canvas, placement = fit(load_picture(pixels, (160, 128), resize), (160, 128), resize)
    rows, columns = np.nonzero(canvas[..., 0] > images.PADDING)
    assert placement.to_canvas(box)[0] == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.1
    )
    assert placement.to_original(placement.to_canvas(box)) == pytest.approx(box)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_at_any_decoding_size(orientation, form):
    stored = Image.new("RGB", (256, 128))
    stored.paste((255, 0, 0), (0, 0, 64, 64))
    exif = stored.getexif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    content = encoded(stored, form, exif=exif)
    for source in (content, Image.open(io.BytesIO(content))):
        picture = load_picture(source, (64, 64))
        assert picture.size == upright.size
        assert np.abs(picture.pixels.astype(int) - np.asarray(upright.reduce(4))).mean() < 4


@pytest.mark.parametrize(
    ("mode", "form"), [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGB", "BMP")]
)
def test_every_colour_mode_becomes_rgb(mode, form):
    pixels = load_picture(encoded(Image.new("RGB", (8, 6), (102, 102, 102)).convert(mode), form)).pixels
    assert pixels.shape == (6, 8, 3) and np.abs(pixels.astype(int) - 102).max() <= 1


def test_sixteen_bits_are_scaled_not_clipped():
    assert (load_picture(encoded(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)))).pixels == 100).all()


@pytest.mark.parametrize(
    "array", [np.zeros((4, 4, 3), np.float32), np.zeros((3, 64, 64), np.uint8), np.zeros((0, 4), np.uint8)]
)
def test_other_arrays_are_refused(array):
    with pytest.raises(BadImage, match="is not an image"):
        load_picture(array)


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(BadImage, match="over the limit"):
        load_picture(encoded(Image.new("1", (10_000, 9_000)))[:200])
