"""Tokenise a plain, a reasoning and a tool-calling chat under every chat template that the installed TRL ships.

The oracle uses transformers alone. Each template gets a tokenizer of bytes, in which its tags are special tokens.
The exit code is 1 if any chat is silently wrong, or if under 95% of those that a template can render are trained.

    python benchmarks/check_templates.py [--only 'qwen*']
"""

import argparse
import json
import re
import sys
from collections import Counter
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lit_rl import SFT, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.serving.collate import collate

Message = dict[str, Any]
Runs = list[tuple[list[int], list[int]]]  # each run of trained ids, with the ids before it
Outcome = tuple[str, str]  # what became of a chat, and any cause

TAG = r"<[^<>\s{}'\"+~]{1,40}>|\[/?[A-Z_]{3,}\]"
WORD = r"ZZ[A-Z0-9]+"  # Every text in the chats is such a word, and so can be followed through any template.
EOS = "<eos>"
# The tokens at which these models stop. GLM stops at the header of the next message.
STOPS = "<|im_end|> <|eot_id|> <|eom_id|> <|eot|> <end_of_turn> <turn|> <|tool_response> <|END_OF_TURN_TOKEN|> "
STOPS += "<｜end▁of▁sentence｜> <end_of_utterance> </assistant> <|return|> <|call|> <|content_model_end_sampling|>"
FAMILY_STOPS = {"phi": ["<|end|>"], "glm": ["<|user|>", "<|observation|>"]}

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "ZZTOOL", "description": "ZZABOUT", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "ZZTOOL", "arguments": {"a": "ZZARGUMENT"}}}
RESULT = {"role": "tool", "name": "ZZTOOL", "tool_call_id": "abcdefghi", "content": "ZZRESULT"}


def user(n: int) -> Message:
    return {"role": "user", "content": f"ZZQ{n}"}


def reply(n: int, thinks: bool = False) -> Message:
    return {"role": "assistant", "content": f"ZZA{n}"} | ({"reasoning_content": f"ZZR{n}"} if thinks else {})


CHATS = {
    "plain": [user(1), reply(1), user(2), reply(2)],
    "reasoning": [user(1), reply(1, True), user(2), reply(2, True)],
    "tools": [user(1), {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT, reply(1), user(2), reply(2)],
}


class Oracle:
    """What plain transformers renders, in whichever form of messages the template reads."""

    def __init__(self, file: Path) -> None:
        template = file.read_text(encoding="utf-8")
        core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        own = [stop for family, stops in FAMILY_STOPS.items() if file.name.startswith(family) for stop in stops]
        self.stops = [EOS, *STOPS.split(), *own]
        tags = sorted({*re.findall(TAG, template), *self.stops})
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<bos>", eos_token=EOS, extra_special_tokens=tags, chat_template=template
        )

    def choose_form(self, chat: list[Message], options: dict[str, Any]) -> bool:
        """Whether some form of the messages renders, with all that each of them says."""
        self.options = options
        for self.parts, self.json_text in ((False, False), (False, True), (True, False)):
            try:
                said = [(self.render(chat[: i + 1]), m) for i, m in enumerate(chat) if m["role"] == "assistant"]
            except Exception:
                continue
            shown = all(word in text for text, message in said for word in words(message))
            if shown and (not options["tools"] or ("ZZABOUT" in said[-1][0] and "ZZRESULT" in said[-1][0])):
                return True
        return False

    def render(self, chat: list[Message], cue: bool = False) -> str:
        chat = json.loads(json.dumps(chat))
        for message in chat:
            if self.parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if self.json_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=cue, tokenize=False, **self.options)

    def through_stop(self, text: str) -> str | None:
        stop = re.search("|".join(map(re.escape, self.stops)), text)
        return stop and text[: stop.end()]

    def fault(self, chat: list[Message], runs: Runs) -> str | None:
        """What is wrong with the trained ids, if anything."""
        places = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
        if len(runs) != len(places):
            return f"{len(runs)} trained runs for {len(places)} replies"
        for i, (before, ids) in zip(places, runs, strict=True):
            cue, whole, text = self.render(chat[:i], True), self.render(chat[: i + 1]), self.tokenizer.decode(ids)
            if before != self.tokenizer.encode(cue, add_special_tokens=False):
                return f"message {i + 1} does not follow its generation prompt"
            if text != self.through_stop(text):
                return f"{text!r} does not end at its first stop token"
            if set(re.findall(WORD, text)) != words(chat[i]) or text.count("ZZA1") + text.count("ZZA2") > 1:
                return f"{text!r} is not message {i + 1}"
            # Where the rendered reply does not follow the cue, they must still agree from its first word on.
            first = re.search(WORD, text)
            own = whole[len(cue) :] if whole.startswith(cue) else whole[whole.rindex(first[0]) :]
            ours = text if whole.startswith(cue) else text[text.rindex(first[0]) :]
            if self.through_stop(own) not in (ours, None) or not (own + "\0").startswith(ours[: len(own.rstrip())]):
                return f"{ours!r} is not {own!r}"
            if not whole.startswith(cue):
                lead = re.sub(r"^\s*</think>\s*", "", text[: first.start()])
                turn = cue[-12:] + text
                if not whole[: whole.rindex(first[0])].endswith(lead) or re.search("assistant|model", lead.lower()):
                    return f"{text!r} starts with what the model would not write"
                if turn.count("<think>") > turn.count("</think>") or turn.count("</think>") > 1:
                    return f"{turn!r} does not close its thought once"
        return None


def words(message: Message) -> set[str]:
    return set(re.findall(WORD, str(message)))


def trained_runs(module: SFT, row: dict[str, Any]) -> tuple[Runs, Any]:
    data = TextDataModule([row])
    data.prepare_for(module, "fit")
    rows, runs = collate(data.splits["train"][""].records, [0], []).rows, []
    for prompt, real, ids, mask in zip(rows.prompt_ids, rows.prompt_mask, rows.completion_ids, rows.mask, strict=True):
        before = prompt[real].tolist()
        for trained, run in groupby(zip(ids.tolist(), mask.tolist(), strict=True), lambda token: token[1]):
            run = [token for token, _ in run]
            runs += [(before, run)] * trained
            before = before + run
    return runs, data.findings.framing


def check_chat(oracle: Oracle, module: SFT, kind: str) -> Outcome:
    chat, tools = CHATS[kind], TOOLS if kind == "tools" else None
    renders = oracle.choose_form(chat, {"tools": tools})
    try:
        runs, framing = trained_runs(module, {"messages": chat, "tools": tools})
    except UsageError as error:
        return ("refused", str(error)) if renders else ("cannot render: refused", "")
    if framing.chat_template_kwargs.get("enable_thinking"):
        oracle.choose_form(chat, {"tools": tools, "enable_thinking": True})
        fault = oracle.fault(chat, runs)
        return ("WRONG", fault) if fault else ("trained with thinking on", "")
    if renders:
        fault = oracle.fault(chat, runs)
        return ("WRONG", fault) if fault else ("trained", "")
    # The template shows no reasoning, but its generation prompt opens a thought for the model to fill.
    texts = [oracle.tokenizer.decode(before[-12:]) + "|" + oracle.tokenizer.decode(ids) for before, ids in runs]
    if kind == "reasoning" and all(re.search(r"<think>\s*\|ZZR(\d)\s*</think>\s*ZZA\1", text) for text in texts):
        return "cannot render: trained in the open thought", ""
    if kind == "reasoning" and all(re.search(r"\|.*<think>ZZR(\d)</think>\s*ZZA\1", text, re.S) for text in texts):
        return "cannot render: trained as an inline thought", ""
    return "WRONG", "a part of the chat is lost without a word"


def check_observation(oracle: Oracle, module: SFT, kind: str) -> Outcome:
    """After a reply's stop token, the appended ids must be the end of the next prompt that transformers renders."""
    chat, tools = CHATS[kind], TOOLS if kind == "tools" else None
    if not oracle.choose_form(chat, {"tools": tools}):
        return "cannot render", ""
    tokenizer, prompt = oracle.tokenizer, oracle.render(chat[:3], True)
    try:
        sampled = trained_runs(module, {"messages": chat[:2], "tools": tools})[0][0][1]
        stopped, cut = (module.codec.observation_ids(chat[2:3], last, {"tools": tools}) for last in (sampled[-1], 0))
        hostile = module.codec.observation_ids([chat[2] | {"content": "".join(oracle.stops)}], 0, {"tools": tools})
    except UsageError as error:
        return "refused", str(error)
    word = "ZZARGUMENT" if tools else "ZZA1"
    written, expected = (text.rpartition(word)[2] for text in (tokenizer.decode(sampled), prompt))
    body = expected.removesuffix(tokenizer.decode(cut))  # what is left for the model to write
    if body == expected != tokenizer.decode(cut) or not written.startswith(body) or oracle.through_stop(body):
        return "WRONG", f"{tokenizer.decode(cut)!r} after a cut, for {expected!r}"
    # A model may stop with another token than the one that the template then writes in its place.
    if written + tokenizer.decode(stopped) != expected and (stopped != cut or expected.startswith(written)):
        return "WRONG", f"{tokenizer.decode(stopped)!r} after {written!r}, for {expected!r}"
    special = [[token for token in ids if token in tokenizer.added_tokens_decoder] for ids in (cut, hostile)]
    return ("appended", "") if special[0] == special[1] else ("WRONG", "its text became a special token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="A pattern of template names.")
    arguments, trl, counts = parser.parse_args(), distribution("trl"), Counter()
    files = sorted(Path(trl.locate_file("trl/chat_templates")).glob(f"{arguments.only}.jinja"))
    sizes = {"vocab_size": 512, "n_positions": 8192, "n_embd": 2, "n_head": 1, "n_layer": 1, "bos_token_id": None}
    model = GPT2LMHeadModel(GPT2Config(**sizes, eos_token_id=None))
    for file in files:
        oracle = Oracle(file)
        model.generation_config.eos_token_id = oracle.tokenizer.convert_tokens_to_ids(oracle.stops)
        module = SFT(model, tokenizer=oracle.tokenizer)
        results = {kind: check_chat(oracle, module, kind) for kind in CHATS}
        results |= {f"{kind} observation": check_observation(oracle, module, kind) for kind in ("plain", "tools")}
        for kind, (outcome, cause) in results.items():
            counts[kind, outcome] += 1
            if cause:
                print(f"{file.stem}, {kind}: {outcome}: {cause}")
    print(f"\n{len(files)} templates of TRL {trl.version}")
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind:20}{outcome:45}{count:4}")
    few = any(counts[kind, "trained"] < 19 * counts[kind, "refused"] for kind in CHATS)
    sys.exit(few or any(outcome == "WRONG" for _, outcome in counts))


if __name__ == "__main__":
    main()
