"""A model's own processor, which says what tokens and what pixels stand for a picture.

In a rendered chat a picture is a short tag with its id. Tokenising puts the processor's own text in the tag's place,
and then the picture's id wherever that text has the model's image token.
"""

import copy
import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from lit_rl.errors import UsageError, require
from lit_rl.text.media import FIRST_PICTURE_ID, PICTURE_TAG
from lit_rl.text.pictures import Picture, picture_of

_TAGS = re.compile(rf"{PICTURE_TAG}(\d+)Q")
_ABOUT_PICTURES = re.compile(r"(?i)[<\[].*(image|img|vision|video|row_\d+_col).*[>\]]")
FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
SIZES_KEPT = 4096


class Processing:
    """The processor is loaded when the first picture needs it.

    Args:
        source: A hub name, a folder, or a processor, which is left as it is.
        image_token_id: The token that the model swaps for a picture's features, as its config has it.
        settings: Changes to its own, or to those of its image processor.
    """

    def __init__(
        self,
        source: Any,
        image_token_id: int,
        settings: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.source, self.image_token_id, self.trust_remote_code = source, image_token_id, trust_remote_code
        self.settings = dict(settings or {})
        self._texts: dict[tuple[int, int], tuple[str, int]] = {}
        self._tokens: dict[str, int] = {}
        self._repeats_itself = False  # whether several pictures have been seen to get the tokens that each gets alone

    def __deepcopy__(self, memo: dict[int, Any]) -> "Processing":
        return self  # A policy's copies see as it does.

    @cached_property
    def processor(self) -> Any:
        """With `settings` as its defaults."""
        processor = loaded(self.source, self.trust_remote_code) if isinstance(self.source, str) else self.source
        require(
            hasattr(processor, "image_processor") and getattr(processor, "image_token", None),
            f"A {type(processor).__name__} cannot put images in a text. Pass the model's own `processor`.",
        )
        return _with_settings(processor, self.settings) if self.settings else processor

    @property
    def marker(self) -> str:
        """What a chat template writes for one picture."""
        return str(self.processor.image_token)

    @property
    def chat_template(self) -> Any:
        """The processor's own, which a tokenizer may lack. No processor is loaded."""
        if isinstance(self.source, str):
            return transformers.ProcessorMixin.get_processor_dict(self.source)[0].get("chat_template")
        return self.source.chat_template

    def tokens(self, tokenizer: Any, repeated: bool = False) -> dict[str, int]:
        """The tokens that a picture and its frame are made of, or only the `repeated` one. No processor is loaded."""
        if not self._tokens:
            added = tokenizer.added_tokens_decoder.items()
            ours = self.image_token_id
            self._tokens = {t.content: i for i, t in added if i == ours or _ABOUT_PICTURES.fullmatch(t.content)}
        return {text: i for text, i in self._tokens.items() if not repeated or i == self.image_token_id}

    def marks(self, ids: Iterable[int], tokenizer: Any) -> list[bool]:
        """Which of these ids belong to a picture or its frame."""
        frame = set(self.tokens(tokenizer).values())
        return [token >= FIRST_PICTURE_ID or token in frame for token in ids]

    def save(self, folder: Path) -> None:
        """Write its settings beside a tokenizer, which has the template."""
        for file in FILES:
            (folder / file).unlink(missing_ok=True)
        if self.settings or not isinstance(self.source, str):
            self.processor.to_json_file(folder / FILES[0])
            self.processor.image_processor.to_json_file(folder / FILES[1])  # Some servers read only this one.
            return
        for file in FILES:
            with suppress(OSError):  # Each family has only some of them.
                shutil.copyfile(cached_file(self.source, file) or "", folder / file)

    def described(self) -> dict[str, Any]:
        """All that decides a picture's tokens and pixels, as JSON values."""
        return json.loads(self.processor.to_json_string())

    def inputs(self, *pictures: Picture) -> dict[str, Any]:
        """The processor's tensors for one row of these pictures alone. Its `input_ids` have the real image token."""
        return dict(self._call(pictures, self.marker * len(pictures), return_tensors="pt"))

    def tagged(self, text: str, pictures: Sequence[Picture]) -> str:
        """A rendered chat with the tag of each picture in the place of its marker."""
        first, *rest = text.split(self.marker)
        require(
            len(rest) == len(pictures),
            f"The chat has {len(pictures)} images, but the chat template writes {self.marker} {len(rest)} times. Many "
            "templates show only a user's images: move them to a user message, or set another `chat_template`.",
        )
        if len(pictures) > 1 and not self._repeats_itself:
            self._check_two(pictures[:2])
        return first + "".join(f"{PICTURE_TAG}{p.id}Q{after}" for p, after in zip(pictures, rest, strict=True))

    def ids(self, text: str, tokenise: Callable[[str], list[int]]) -> list[int]:
        """The ids of a text with tags, in which nothing else spells the image token."""
        owners: list[int] = []

        def expanded(tag: re.Match[str]) -> str:
            replacement, count = self._text_of(picture_of(int(tag[1])))
            owners.extend([int(tag[1])] * count)
            return replacement

        ids = tokenise(_TAGS.sub(expanded, text))
        require(
            ids.count(self.image_token_id) == len(owners),
            "The tokenizer does not read the processor's image tokens. Use the model's own tokenizer and processor.",
        )
        each = iter(owners)
        return [next(each) if token == self.image_token_id else token for token in ids]

    def _check_two(self, pictures: Sequence[Picture]) -> None:
        """Some processors number a text's pictures, or make each smaller when there are several."""
        together = self._call(pictures, self.marker * 2)["input_ids"][0]
        apart = "".join(self._text_of(picture)[0] for picture in pictures)
        require(
            list(map(int, together)) == self.processor.tokenizer.encode(apart, add_special_tokens=False),
            f"A {type(self.processor).__name__} gives an image other tokens beside another image than alone, which "
            "lit_rl cannot follow. Give each row one image, or use another model.",
        )
        self._repeats_itself = True

    def _text_of(self, picture: Picture) -> tuple[str, int]:
        """What the processor writes in place of the marker, and how many image tokens that has.

        Both follow from the picture's size, so a data set of one size has its pixels made once before training.
        """
        if (found := self._texts.get(picture.size)) is None:
            made = self._call([picture], self.marker, return_text_replacement_offsets=True)
            ids = [int(token) for token in made["input_ids"][0]]
            offsets = made.get("text_replacement_offsets")
            text = offsets[0][0]["replacement"] if offsets else self.processor.tokenizer.decode(ids)
            found = text, ids.count(self.image_token_id)
            require(
                found[1], "The processor does not write this model's image token. Pass the model's own `processor`."
            )
            require(
                self.processor.tokenizer.encode(text, add_special_tokens=False) == ids,
                f"A {type(self.processor).__name__} adds tokens of its own to a text with an image, which lit_rl "
                "cannot follow. Use another model.",
            )
            if len(self._texts) >= SIZES_KEPT:
                self._texts.clear()
            self._texts[picture.size] = found
        return found

    def _call(self, pictures: Sequence[Picture], text: str, **options: Any) -> Any:
        processor, images = self.processor, [picture.open() for picture in pictures]
        try:
            return processor(text=[text], images=[images], add_special_tokens=False, **options)
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise UsageError(
                f"The processor refuses an image of {images[0].width} by {images[0].height} pixels. Check the image, "
                f"and `processor_kwargs`. ({error})"
            ) from error


def loaded(name: str, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise UsageError(
            f"Cannot load the processor of {name!r}, which images need. Pass `processor`, or install what it "
            f"lacks. ({' '.join(str(error).split()):.300})"
        ) from error


def _with_settings(processor: Any, settings: Mapping[str, Any]) -> Any:
    """A copy whose image processor is built again, so that saving it saves the settings too."""
    pixels = processor.image_processor
    own = {name: value for name, value in pixels.to_dict().items() if name != "image_processor_type"}
    # The processor has a few numbers of its own, such as how many tokens a tile takes.
    outer = {name for name, value in processor.to_dict().items() if isinstance(value, int)}
    known = sorted({*own, *outer, *pixels.valid_kwargs.__annotations__})
    for name, value in settings.items():
        require(name in known, f"processor_kwargs has {name!r}, but the processor has only {', '.join(known)}.")
        require(
            getattr(processor, "images_kwargs", {}).get(name, value) == value,
            f"processor_kwargs has {name!r}, which a {type(processor).__name__} resets at each call, so an export "
            "would not see images as training did. Remove it.",
        )
    changed = copy.copy(processor)
    vars(changed).update({name: value for name, value in settings.items() if name in outer})
    inner = {name: value for name, value in settings.items() if name in own or name not in outer}
    changed.image_processor = type(pixels).from_dict(own | inner)
    return changed
