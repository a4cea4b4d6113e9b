"""Finds the final answer in a text, and tells a number from a formula that merely holds one."""

import re
from fractions import Fraction

_MARKER = re.compile(
    r"(?<!#)####(?!#)|\\boxed\s*\{|<answer>|\banswer(?: is\b|\**:)|(?<=[#*\n])[ *]{0,3}(?:final )?answer\**(?= *\n)",
    re.IGNORECASE,
)
# What follows `####` in Markdown: a numbered title, or words with more text below them.
_HEADING = re.compile(r"[ *]*+(?:\d+[.):][ *]+[A-Za-z]|(?:\d+(?:\.\d+)+\.? +[A-Z]|[A-Za-z])[A-Za-z].{0,200}+\n\s*\S)")
# The words around a marker that only speaks of an answer, as in "check the answer:" or "the answer is right".
_REFERS_BACK = re.compile(r"\b(?:this|that|(?:check|verify|confirm)\w* (?:the|our|my)(?: final)?) \Z", re.IGNORECASE)
_COMMENT = re.compile(
    r" +(?:(?:\w+ly|also|indeed) )?(?:right|correct|consistent|reasonable|plausible|valid|verified|confirmed|because"
    r"|(?:a )?(?:multiple|factor|divisible)|based|found|obtained|rounded|not"
    r"|(?:less|more|greater|smaller) than)\b(?!:)",
    re.IGNORECASE,
)
_RETRACTION = re.compile(r" +(?:\w+ly )?(?:wrong|incorrect)\b", re.IGNORECASE)
_VALUE = r"[-−+$€£\\(\[{√π]|\.?\d|\b[a-z]\b *[-+*/^=]"
_VALUE_IN_SENTENCE = re.compile(rf"[\s:*]*+[^.!?\n]{{0,200}}?(?:{_VALUE})", re.IGNORECASE)
_VALUE_AT_ONCE = re.compile(
    r"(?:[\s:*_,=~≈]|\b(?:\w+ly|about|around|equal to|hence|in fact|indeed|instead|just|now|still|then|therefore|thus)"
    rf"\b)*+(?:{_VALUE})",
    re.IGNORECASE,
)
# 1,234.5 and $18 and -3/4 and .5. A minus sign counts only where it cannot be a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(-)[$€£]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:/([1-9]\d*))?"
)
# Typesetting that leaves a number as it is, and what to put in its place.
_TYPESETTING = (
    (r"\\(?:text\w*|math\w+|mbox)\{([^{}]*)\}", r" \1 "),
    (r"(?<!\d)\\[dt]?frac(?:\{(-?\d+)\}\{(\d+)\}|(\d)(\d))", r"\1\3/\2\4"),
    (r"\\(?:left|right|q?quad|displaystyle)\b|\\[ ,;!%$()\[\]]|\^\{?\\circ\}?|(?<!\d)\*\*|\*\*(?!\d)", ""),
    (r"(\b[ck]?m|\bft|\bin|[a-z]{4}) ?\^\{?[23]\}?", r"\1"),
    (r"\\(?:times|cdot|div)\b|[×÷·]|(?<=\d) x (?=[$€£]?\d)", " * "),
    (r"\\approx|≈", "="),
    (r"\{,\}", ","),
    ("−", "-"),
)
_WORD = re.compile(r"(?<![\\a-z])(?!sqrt|sin\b|cos\b|tan\b|log\b)[a-z]{3}", re.IGNORECASE)
# From a number to the result of the sum that it starts: " + 24 clips = ".
_REST_OF_SUM = re.compile(
    r"(?=[%)} ]*+[a-zA-Z]*+ *[-+*/^=])(?:[-+*/^\d$€£%(){} ]|[.,]\d|[a-zA-Z]+(?= *[-+*/=]))*=[ $€£]*"
)
# What makes a number part of a formula, when it comes just before or just after. Units do not.
_BEFORE = re.compile(r"(?:[\^_√{]|sqrt|\\(?:sin|cos|tan|log|ln|pm|pi)|[\d)}] *[+*/]|\b[a-z] *[-+*/])[ (]*$")
_AFTER = re.compile(
    r" *(?:[\^√π]|\\(?:sqrt|pi|[dt]?frac|sin|cos|tan|log|ln|pm)|sqrt|pi\b|[-+*/] *[$€£]?(?:[\d(\\]|[a-z]\b(?<![hms])))"
    r"|(?!(?:[kcm]?[mgl]|[shp]|st|nd|rd|th|[ap]m|ft|in|lb|oz|hr)\b)[a-z]{1,2}\b"
)


def final_number(text: str, is_answer: bool = False) -> Fraction | None:
    """None if the text ends on no number, or on a formula. With `is_answer`, it may be the bare answer itself."""
    for pattern, plain in _TYPESETTING:
        text = re.sub(pattern, plain, text)
    stated, enclosed = _stated(text)
    if stated is None and is_answer and not _WORD.search(text):
        stated, enclosed = text, True
    if stated is not None and (enclosed or _NUMBER.search(stated)):
        text, number = stated, _result(stated)
        side = stated.rpartition("=")[2]
        if enclosed and not _WORD.search(side) and ("\\" in side or len(_NUMBER.findall(side)) > 1):
            return None
    else:
        number = next(reversed(list(_NUMBER.finditer(text))), None)
    if number is None or len(number[0]) > 1000:  # A policy may ramble in digits, past what Python converts.
        return None
    if _in_formula(text, number):
        return None
    sign, digits, denominator = number.groups("")
    return Fraction(sign + digits.replace(",", "")) / int(denominator or 1)


def is_wording(text: str) -> bool:
    """Whether the text is blank, or words without a number or a formula."""
    return not text.strip() or bool(_WORD.search(text) and not re.search(r"[\d\\$]", text))


def as_latex(text: str) -> str:
    """The final answer, set off so that math-verify reads all of it."""
    stated, enclosed = _stated(text)
    text = (text if stated is None else stated).strip(" :*\n")
    if stated is not None and not enclosed and not text.startswith(("$$", "\\[")):
        text = text.partition("\n")[0]
    if re.search(r"(?<!\\)\$|\\[(\[]", text) or (_WORD.search(text) and not enclosed and "\\text" not in text):
        return text
    return f"\\boxed{{{text.rstrip('.')}}}"


def _stated(text: str) -> tuple[str | None, bool]:
    """What follows the last marker that states a value, and whether a box or a tag says where that ends."""
    marker = None
    for found in _MARKER.finditer(text):
        if found[0] == "####" and _HEADING.match(text, found.end()):
            continue
        if marker is None or _replaces(found, marker):
            marker = found
    if marker is None:
        return None, False
    rest = text[marker.end() :]
    if marker[0].endswith("{"):
        depth = 1
        for brace in re.finditer("[{}]", rest):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return rest[: brace.start()], True
    inside, closed, _ = rest.partition("</answer>")
    return inside, bool(closed)


def _replaces(later: re.Match[str], earlier: re.Match[str]) -> bool:
    """Whether a marker gives a new answer, and is no remark on the earlier one."""
    text, (start, end) = later.string, later.span()
    if later[0][-1] in "{>" or _RETRACTION.match(text, end):
        return True
    if later[0] != "####" and (_REFERS_BACK.search(text, max(start - 30, 0), start) or _COMMENT.match(text, end)):
        return False
    # A box or a tag gives way to "Answer:" or "the final answer is", but otherwise only to a value that comes at once.
    is_label = later[0][-1] == ":" or text[max(start - 8, 0) : start].lower().endswith(("final ", "correct "))
    is_strict = earlier[0][-1] in "{>" and not is_label
    return bool((_VALUE_AT_ONCE if is_strict else _VALUE_IN_SENTENCE).match(text, end))


def _result(text: str) -> re.Match[str] | None:
    """The first number or, if that starts a sum, the last number that stands alone after an equals sign."""
    result = number = _NUMBER.search(text)
    while number and (rest := _REST_OF_SUM.match(text, number.end())):
        number = _NUMBER.match(text, rest.end())
        if number and not _in_formula(text, number):
            result = number
    return result


def _in_formula(text: str, number: re.Match[str]) -> bool:
    before = _BEFORE.search(text, max(number.start() - 20, 0), number.start())
    return bool(before or _AFTER.match(text, number.end()))
