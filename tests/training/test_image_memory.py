"""The count of a vision part's memory, against the tensors that it really makes."""

from dataclasses import replace

import pytest
import transformers

import lit_rl
from lit_rl.datamodules import TextDataModule
from lit_rl.models.encoding import features_of
from lit_rl.text.pictures import Picture
from lit_rl.training.memory import Devices, Limits, choose, peaks
from lit_rl.training.workload import run_of
from tests import tiny_vision
from tests.sampling.tensor_bytes import TensorBytes

WIDE = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "depth": 6}
IMAGE = tiny_vision.picture(0, (48, 32))


def planned(family, **settings):
    config = tiny_vision.config(family)
    config.vision_config.update({name: x for name, x in WIDE.items() if hasattr(config.vision_config, name)})
    model, processor = transformers.AutoModelForImageTextToText.from_config(config), tiny_vision.processor(family)
    module = lit_rl.SFT(model, processor=processor, **settings)
    data = TextDataModule([{"prompt": "so", "completion": "a", "images": [IMAGE] * 2}] * 64, batch_size=64)
    data.prepare_for(module, "fit")
    return module.policy, run_of(module, data.findings, Devices(1e12, accelerator=True))


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_what_one_image_takes(family):
    picture = Picture.read(IMAGE)
    policy, run = planned(family)
    with TensorBytes() as frozen:
        features = features_of(policy, picture.id).values
    assert run.images.features(4) == 64 * 2 * features.nbytes
    assert 0.9 < run.images.encoding(4) / frozen.peak < 1.5
    for checkpointing in (False, True):
        policy, run = planned(family, vision="trained", activation_checkpointing=checkpointing)
        with TensorBytes() as trained:
            tokens = sum(values.shape[1] for values in [features_of(policy, picture.id).values for _ in range(4)])
        # LLaVA adds a class token to its four patches here, which among hundreds would not show.
        least = 0.65 if family == "llava" else 0.85
        assert least < run.images.saved(tokens, 4, False, checkpointing) / trained.peak < 1.6


def test_a_vision_part_that_trains_makes_micro_batches_smaller():
    run = planned("idefics3", vision="trained")[1]
    blind = replace(run, images=None)
    devices = replace(run.devices, memory=(0.55e9 + 2 * max(peaks(blind, Limits()).values())) / 0.95)
    assert choose(replace(run, devices=devices)).tokens < 4096 < choose(replace(blind, devices=devices)).tokens
