"""`Judge`: a language model that scores or ranks replies by a rubric."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any, Literal

import numpy as np

from lit_rl.errors import UsageError, require, require_at_least, require_choice
from lit_rl.models.load import Source, load_model, load_tokenizer, resolve_dtype
from lit_rl.models.outline import outlining
from lit_rl.rewards.base import Reward, column_of
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.extras import CallInfo
from lit_rl.rewards.judges import questions
from lit_rl.rewards.judges.questions import Case
from lit_rl.rewards.judges.reading import Odds, Unreadable, read_odds, read_places, read_scores
from lit_rl.rewards.judges.rubric import Criterion, check_rubric, read_rubric, scored
from lit_rl.text.media import is_empty, pictures_in

SERVER_RETRIES, SERVER_TIMEOUT = 5, 120.0
REMINDER = "\n\nAn earlier answer to this could not be read. Keep exactly to that form, and be brief."
NO_INFO = CallInfo()
ONLY_SERVED = (
    "A Judge without a `url` is shown only text, and would judge a row without its picture. Serve a model that sees, "
    "and give its `url`."
)


@dataclass
class Job:
    """The questions about `size` adjacent replies, and how to make their results of the answers."""

    size: int
    questions: list[str]
    read: Callable[[list[Any]], list[Any]]


class Judge(Reward):
    """A language model that scores each reply by a rubric, from 0 to 1, or ranks the replies to one prompt.

    It is shown the prompt and the reply or the whole episode, with tool calls and their results, but no thoughts.
    With `url` it is also shown their images. Without, it refuses a row that has one.

    Args:
        model: With `url`, the name that the server knows it by. Without, a hub name, a folder or a transformers model.
        rubric: One text, answered from 1 to 5. Or criteria, answered with no or yes: a dict from texts to weights, or
            a list of texts and of dicts with `text`, `weight`, `name` and `levels`.
        url: That of an OpenAI-compatible server, such as "http://localhost:8000/v1".
        key_variable: The name of the environment variable that holds the server's key. Without it no key is sent.
        rubric_column: A column with each row's own criteria, which are added to those of `rubric`.
        reference_column: A column with a reference answer, which the judge is shown.
        levels: The answers to choose from, from the worst to the best.
        verdict: "written" asks for a reason and then the levels. "probabilities" asks for one token, and weighs
            the levels by their probabilities, which is cheaper and suits small judges.
        per_group: Rank a prompt's replies in one call. A reply's score is the share of the others that it beats.
        max_tokens: The most that the judge may write.
        request: Further fields of each request. None removes one, as in `{"temperature": None}`.
        tokenizer: A local model's, by default its own.
        dtype: The type of a local model's weights; by default fp32.
        batch_size: The questions that a local model answers at once.
        name: The name in the metrics.
        weight: Its factor in the sum.
        retries: Further tries after a failure that may pass, or an unreadable verdict. With `url`, by default 5.
        timeout: The seconds that one try may take. With `url`, by default 120.
        max_concurrent: The most requests under way at once on each rank, by default 16.
        on_error: After the last try, "raise" ends the run, and "skip" leaves those samples unscored.
    """

    reads_pictures = True

    def __init__(
        self,
        model: Source,
        rubric: str | list[Any] | dict[str, Any] | None = None,
        *,
        url: str | None = None,
        key_variable: str | None = None,
        rubric_column: str | None = None,
        reference_column: str | None = None,
        levels: list[Any] | None = None,
        verdict: Literal["written", "probabilities"] = "written",
        per_group: bool = False,
        max_tokens: int = 2048,
        request: dict[str, Any] | None = None,
        tokenizer: Any = None,
        dtype: str | None = None,
        batch_size: int = 8,
        name: str = "judge",
        weight: float = 1.0,
        retries: int | None = None,
        timeout: float | None = None,
        max_concurrent: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        require_choice("verdict", verdict, ("written", "probabilities"))
        require_at_least(1, max_tokens=max_tokens, batch_size=batch_size)
        require(verdict == "written" or not per_group, 'A ranking is more than one token. Use verdict="written".')
        self.rubric, self.levels, self.verdict, self.url, self.relative = rubric, levels, verdict, url, per_group
        self.rubric_column, self.reference_column, self.batch_size = rubric_column, reference_column, batch_size
        self.needs = tuple(filter(None, (rubric_column, reference_column)))
        self.criteria = read_rubric(rubric, levels)
        if not rubric_column:
            require(self.criteria, "A Judge needs a `rubric`, or a rubric_column.")
            self._check(self.criteria)
        self.backend: Any
        if url is None:
            from lit_rl.rewards.judges.local import LocalJudge

            require(key_variable is None, "key_variable is for a judge behind a `url`. Give that too.")
            self.model: Any = load_model(model, dtype=resolve_dtype(dtype), frozen=True).model.eval()
            tokenizer = load_tokenizer(tokenizer, model)
            self.backend = LocalJudge(self.model, tokenizer, batch_size, max_tokens, request or {})
        else:
            from lit_rl.rewards.judges.served import ServedJudge

            require(isinstance(model, str | os.PathLike), "With `url`, `model` is the name that the server knows.")
            self.model, self.backend = str(model), ServedJudge(str(model), url, key_variable, max_tokens, request or {})
            if not outlining.get():
                self.backend.key()
            retries = SERVER_RETRIES if retries is None else retries
            timeout = SERVER_TIMEOUT if timeout is None else timeout
        function, per_call = (self._ask_server, None if per_group else 1) if url else (self._ask_model, None)
        super().__init__(function, name, weight, retries or 0, timeout, per_call, per_group, max_concurrent, on_error)
        self._compares = False
        self.refusal_of_images = None if url or self.needs else ONLY_SERVED  # With `needs` it may leave those rows out.

    def prefers(
        self,
        prompts: Sequence[Any],
        firsts: Sequence[Any],
        seconds: Sequence[Any],
        columns: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]] | None = None,
    ) -> list[float | None]:
        """For each row, 1 if the judge prefers the first reply, 0 if the second, and 0.5 for a tie.

        The replies are shown in that order, so ask both ways round to cancel a judge's bias. The result is None where
        the verdict cannot be read, or the row lacks its rubric or reference. Other failures follow `on_error`.

        Args:
            prompts: Texts, or lists of messages.
            firsts: Texts, or lists of messages, such as whole episodes.
            seconds: The same.
            columns: A dict for each row, or a list for each column.
        """
        require(len(prompts) == len(firsts) == len(seconds), "prefers needs two replies for each prompt.")
        if not prompts:
            return []
        if isinstance(columns, Mapping):
            columns = [{name: values[i] for name, values in columns.items()} for i in range(len(prompts))]
        rows = [dict(row) for row in columns or [{}] * len(prompts)]
        judge = copy.copy(self)
        judge._compares, judge.per_group = True, bool(self.url)
        judge.function = judge._ask_server if self.url else judge._ask_model
        reward, origins = WeightedSum(judge), [f"pair {number}" for number in range(1, len(prompts) + 1)]
        reward.check_columns({name: "The rows" for row in rows for name in row})
        replies = [reply for pair in zip(firsts, seconds, strict=True) for reply in pair]
        [scores] = reward(_twice(prompts), replies, _twice(rows), _twice(origins))[1].values()
        pairs = zip(scores[::2], scores[1::2], strict=True)
        return [None if a is None or b is None else 0.5 if abs(a - b) < 1e-9 else float(a > b) for a, b in pairs]

    async def _ask_server(
        self, prompts: list[Any], completions: list[Any], call_info: CallInfo = NO_INFO, **columns: Any
    ) -> list[Any]:
        """A call has one request under way at a time, so max_concurrent is a limit on requests."""
        again = any(isinstance(error, Unreadable) for error in call_info.errors)

        async def answer(question: str) -> Any:
            if self.verdict == "probabilities":
                return await self.backend.weigh(question)
            return await self.backend.write(question + REMINDER * again, again)

        results: list[Any] = []
        for job in self._jobs(prompts, completions, call_info, columns):
            try:
                results += job.read([await answer(question) for question in job.questions])
            except Unreadable:
                if not self._compares or len(call_info.errors) < self.retries:
                    raise
                results += [None] * job.size
        return results

    def _ask_model(
        self, prompts: list[Any], completions: list[Any], call_info: CallInfo = NO_INFO, **columns: Any
    ) -> list[Any]:
        """A reply that cannot be judged gets its exception, and leaves the rest of the batch alone."""
        jobs = self._jobs(prompts, completions, call_info, columns)
        ask = self.backend.weigh if self.verdict == "probabilities" else self.backend.write
        answers = iter(ask([question for job in jobs for question in job.questions]))
        results: list[Any] = []
        for job in jobs:
            own = [next(answers) for _ in job.questions]
            try:
                for answer in own:
                    if isinstance(answer, Exception):
                        raise answer
                results += job.read(own)
            except (Unreadable, UsageError) as error:
                results += [None if self._compares and isinstance(error, Unreadable) else error] * job.size
        return results

    def _jobs(self, prompts: list[Any], completions: list[Any], info: CallInfo, columns: dict[str, Any]) -> list[Job]:
        size = 2 if self._compares else len(prompts) if self.relative else 1
        seed = info.circumstances[0].group if info.circumstances else 0
        jobs = []
        for first in range(0, len(prompts), size):
            try:
                found = [self._case(i, prompts[i], completions[i], info, columns) for i in range(first, first + size)]
            except UsageError as error:
                jobs.append(_settled([error] * size))
                continue
            cases = [case for case in found if case]
            if len(cases) < size or (self.relative and size == 1):
                jobs.append(_settled([None] * size))
            elif size == 1:
                jobs.append(_scoring(cases[0]) if self.verdict == "written" else _weighing(cases[0]))
            else:
                jobs.append(_ranking(cases, None if self._compares else seed, self.verdict == "written"))
        return jobs

    def _case(self, row: int, prompt: Any, completion: Any, info: CallInfo, columns: dict[str, Any]) -> Case | None:
        """None for a row that lacks its rubric or its reference, and so is not meant for this judge."""

        def cell(name: str | None) -> Any:
            value = column_of(columns, name)[row] if name and name.lower() in map(str.lower, columns) else None
            return None if isinstance(value, str | list) and not value else value

        criteria = self.criteria + read_rubric(cell(self.rubric_column), self.levels, from_row=True)
        reference = cell(self.reference_column)
        if not criteria or (self.reference_column and reference is None):
            return None
        self._check(criteria)
        heard = info.circumstances[row].heard if info.circumstances else ()
        case = Case(
            questions.prompt_blocks(heard[0] if heard else prompt, cell("tools")),
            tuple(questions.reply_blocks(prompt, completion, cell("parsed_replies") or (), heard)),
            () if reference is None else questions.reference_blocks(reference),
            tuple(criteria),
        )
        # An agent need not have sent the row's pictures to the policy.
        unsent = "".join(tag for tag in map(questions.tag_of, pictures_in(prompt)) if not case.has(tag))
        case = replace(case, prompt=(("The task's images", unsent), *case.prompt)) if unsent else case
        if case.has(questions.TAG):
            require(self.url, ONLY_SERVED)
        else:
            require(is_empty(cell("image")) and is_empty(cell("images")), questions.NO_PICTURES)
        return case

    def _check(self, criteria: Sequence[Criterion]) -> None:
        check_rubric(criteria)
        for criterion in criteria if self.verdict == "probabilities" else ():
            require(
                not any(a.startswith(b) or a[:3] == b[:3] for a, b in permutations(criterion.levels, 2)),
                f"One token must tell the levels apart, but some of {', '.join(criterion.levels)} begin alike. "
                'Choose others, or use verdict="written".',
            )


def _twice(values: Sequence[Any]) -> list[Any]:
    return [value for value in values for _ in range(2)]


def _settled(results: list[Any]) -> Job:
    return Job(len(results), [], lambda answers: results)


def _scoring(case: Case) -> Job:
    question = questions.to_score(case)
    return Job(
        1, [question], lambda answers: [scored(case.criteria, *read_scores(answers[0], question, case.criteria))]
    )


def _weighing(case: Case) -> Job:
    def expected(criterion: Criterion, odds: Odds) -> float:
        return sum(chance * criterion.value_of(i) for i, chance in enumerate(read_odds(odds, criterion.levels)))

    asked = list(map(partial(questions.to_name_a_level, case), case.criteria))
    return Job(1, asked, lambda answers: [scored(case.criteria, list(map(expected, case.criteria, answers)), None)])


def _ranking(cases: list[Case], seed: Any, written: bool) -> Job:
    """Equal replies are shown once, and so tie. Without a `seed` they keep their order."""
    criteria = cases[0].criteria
    cases = [replace(case, criteria=criteria) for case in cases]
    shown = list(dict.fromkeys(cases))
    if seed is not None:
        shown = [shown[i] for i in np.random.default_rng(seed).permutation(len(shown))]
    if len(shown) == 1:
        return _settled([scored(criteria, [0.5] * len(criteria), None)] * len(cases))
    numbers = list(map(shown.index, cases))
    asked = [questions.to_rank(shown)] if written else [questions.to_name_the_better(shown, x) for x in criteria]

    def read(answers: list[Any]) -> list[Any]:
        if not written:
            chances = [read_odds(odds, "ab") for odds in answers]
            return [scored(criteria, [pair[number] for pair in chances], None) for number in numbers]
        places, reason = read_places(answers[0], asked[0], len(criteria), len(shown))
        shares = [_shares_beaten([row[number] for number in numbers]) for row in places]
        return [
            scored(criteria, own, f"(This is reply {number + 1}.) {reason}")
            for number, own in zip(numbers, zip(*shares, strict=True), strict=True)
        ]

    return Job(len(cases), asked, read)


def _shares_beaten(places: list[int]) -> list[float]:
    """For each place, the share of the others that come after it. A tie counts as half."""
    return [(sum(x > own for x in places) + (places.count(own) - 1) / 2) / (len(places) - 1) for own in places]
