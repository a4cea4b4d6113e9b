"""A task with pictures that needs no data set: count the red circles."""

import io
import random
import re
from typing import Any

from lit_rl.datamodules.text import TextDataModule

COUNTS = (2, 3, 4, 5)
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CELLS, CELL = 4, 64  # Each circle lies in its own cell of a square grid, so that none hides another.
# The reply is begun for the model, so that it has only the number to learn, and no format.
PROMPT = [
    {"role": "user", "content": "How many red circles are there?"},
    {"role": "assistant", "content": "There are"},
]


def draw_circles(count: int, generator: random.Random) -> bytes:
    """A PNG file with this many circles, in random places and sizes."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    pen = ImageDraw.Draw(image)
    for cell in generator.sample(range(CELLS**2), count):
        size = generator.randint(36, 48)
        x, y = (place * CELL + generator.randint(3, CELL - 3 - size) for place in divmod(cell, CELLS))
        pen.ellipse((x, y, x + size, y + size), fill="red")
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def right_count(completions: list[list[dict[str, str]]], count: list[int]) -> list[float]:
    """1 if the first number in the reply, in digits or as a word, is the number of circles, and otherwise 0."""
    numbers = (re.findall(rf"\b(?:\d+|{'|'.join(WORDS)})\b", reply[0]["content"].lower()) for reply in completions)
    return [float(found[:1] in ([str(n)], [WORDS[n]])) for found, n in zip(numbers, count, strict=True)]


class ShapesDataModule(TextDataModule):
    """Pictures of two to five red circles. Use it with the reward `right_count`.

    Each count is as common as the others, so a model that does not look is right a quarter of the time.

    Args:
        train_rows: How many pictures to draw for training.
        evaluation_rows: How many to draw for validation, and how many others for the test.
        mismatched: Shuffle the pictures among the rows, to see what a model scores without the right one.
        batch_size: Rows per device.
    """

    def __init__(
        self,
        *,
        train_rows: int = 240,
        evaluation_rows: int = 120,
        mismatched: bool = False,
        batch_size: int = 8,
        seed: int = 0,
    ) -> None:
        def rows(split: str, size: int) -> list[Any]:
            generator = random.Random(f"{split} {seed}")
            counts = [COUNTS[i % len(COUNTS)] for i in range(size)]
            images = [draw_circles(count, generator) for count in counts]
            if mismatched:
                generator.shuffle(images)
            return [{"prompt": PROMPT, "image": x, "count": n} for x, n in zip(images, counts, strict=True)]

        splits = rows("train", train_rows), rows("validation", evaluation_rows), rows("test", evaluation_rows)
        super().__init__(*splits, batch_size=batch_size, seed=seed)
