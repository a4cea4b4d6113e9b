import pytest
import torch

from lit_rl.errors import UsageError
from lit_rl.text.pictures import Picture
from lit_rl.text.processing import Processing
from tests import tiny_vision
from tests.tiny_vision import FAMILIES, IMAGE_TOKEN, picture


@pytest.mark.parametrize("family", FAMILIES)
def test_a_picture_has_the_processors_own_tokens_and_pixels(family):
    processor, images = tiny_vision.processor(family), [picture(1, (32, 16)), picture(2)]
    processing, pictures = Processing(processor, IMAGE_TOKEN), list(map(Picture.read, images))
    text = f"a{processing.marker}b{processing.marker}c"
    ids = processing.ids(processing.tagged(text, pictures), processor.tokenizer.encode)
    plain = processor(text=[text], images=[images])["input_ids"][0]
    assert [IMAGE_TOKEN if token in [p.id for p in pictures] else token for token in ids] == list(plain)
    for image, read in zip(images, pictures, strict=True):
        alone, ours = (
            processor(text=[processing.marker], images=[[image]], return_tensors="pt"),
            processing.inputs(read),
        )
        assert ids.count(read.id) == (ours["input_ids"] == IMAGE_TOKEN).sum()
        assert torch.equal(ours["pixel_values"], alone["pixel_values"])


def test_settings_change_a_copy_of_the_processor():
    processor = tiny_vision.processor("idefics3")
    processing = Processing(processor, IMAGE_TOKEN, {"do_image_splitting": False})
    assert (processing.inputs(Picture.read(picture()))["input_ids"] == IMAGE_TOKEN).sum() == 4
    assert processor.image_processor.do_image_splitting


@pytest.mark.parametrize(
    ("settings", "cause"), [({"do_splitting": False}, "has only"), ({"do_pan_and_scan": True}, "resets at each call")]
)
def test_a_setting_that_would_be_lost_is_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        Processing(tiny_vision.processor("gemma3"), IMAGE_TOKEN, settings).described()
