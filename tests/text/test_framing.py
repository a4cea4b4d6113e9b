"""One framing, from training to `generate`, the export and the next stage."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Classifier
from lit_rl.text.own_templates import with_template
from tests import tiny
from tests.text.test_chats import PLAIN, RESULT, SCHEMAS, THINKS, Q, call, module, reply, tokenizer, user

ROWS = [{"prompt": "q", "completion": "a"}]
MOODY = "\n{{ mood.word }};" + PLAIN


def trained_prompt(trained, rows=ROWS, **options):
    data = TextDataModule(rows, **options)
    tiny.fit(trained, data)
    record = data.splits["train"][""].records[0]
    return trained.tokenizer.decode(record.get("ids") or record["sample_ids"])


def served_prompt(served):
    return served.tokenizer.decode(served.as_prompts(["q"]).prompt_lists()[0])


def plain_prompt(folder, chat=(), **variables):
    plain = transformers.AutoTokenizer.from_pretrained(folder)
    return plain.apply_chat_template([*chat, user()], add_generation_prompt=True, tokenize=False, **variables)


def test_an_exported_template_has_the_framing_as_its_defaults():
    odd = '{{ 1 }} #} %} "it\'s" \\n \n{#- end of lit_rl defaults #}\n'
    first = module(MOODY, chat_template_kwargs={"mood": {"word": "glad", "more": {"x": None}}})
    expected = f"\nglad;<system>{odd}<end>\n<user>q<end>\n<assistant>"
    assert trained_prompt(first, system_prompt=odd) == expected
    first.export("first")
    assert plain_prompt("first") == expected
    other = "\nsad;<system>b<end>\n<user>q<end>\n<assistant>"
    assert plain_prompt("first", [{"role": "system", "content": "b"}], mood={"word": "sad"}) == other

    lit_rl.SFT("first").export("again")
    assert Path("again/chat_template.jinja").read_text() == Path("first/chat_template.jinja").read_text()
    assert trained_prompt(tiny.module("GRPO", source="first", group_size=2)) == expected
    second = lit_rl.SFT("first", chat_template_kwargs={"mood": {"word": "sad"}})
    assert trained_prompt(second, system_prompt="b") == other
    second.export("second")
    assert plain_prompt("second") == served_prompt(lit_rl.load("second")) == other
    assert trained_prompt(lit_rl.SFT("first"), as_chat=False) == "q"
    Path("first/lit_rl.json").unlink()
    assert served_prompt(lit_rl.SFT("first")) == expected


def test_a_prompt_template_holds_in_the_next_stage_under_a_hub_name(monkeypatch):
    first = module()
    trained_prompt(first, prompt_template="Q: {prompt} A:")
    first.export("first")
    repository, commit = Path("hub/models--me--first").resolve(), "a" * 40
    shutil.copytree("first", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    for name in ("first", "me/first"):
        assert trained_prompt(lit_rl.SFT(name)) == "Q: q A:"
    assert trained_prompt(lit_rl.SFT("first"), prompt_template="{prompt}!") == "q!"


def test_an_export_with_the_built_in_template_parses_its_own_calls():
    module("chatml_tools").export("out")
    plain = transformers.AutoTokenizer.from_pretrained("out")
    calls = [{"type": "function", "function": {"name": name, "arguments": {"x": 1}}} for name in "fg"]
    message = reply("so", reasoning_content="t", tool_calls=calls)
    prefix, whole = plain_prompt("out"), plain.apply_chat_template([user(), message], tokenize=False)
    assert plain.parse_response(whole.removeprefix(prefix).rstrip(), prefix=prefix) == message


@pytest.mark.parametrize(
    ("chat", "options", "expected"),
    [(PLAIN, {}, Q.replace(" ", "\n")), (None, {}, "q\n\n"), (PLAIN, {"as_chat": False}, "q\n\n")],
)
@pytest.mark.parametrize("asked", [{"instruction": "Translate.", "input": "cat"}, {"input": "Translate.\n\ncat"}])
def test_an_instruction_is_set_apart_from_its_output(chat, options, expected, asked):
    trained, rows = module(chat), [asked | {"output": "chat"}]
    assert trained_prompt(trained, rows, **options) == expected.replace("q", "Translate.\n\ncat")
    assert served_prompt(trained) == expected


@pytest.mark.parametrize(("chat", "expected"), [(PLAIN, "<user>i<end>\n<assistant>"), (None, "i\n\n")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_row_is_framed_alike_in_any_place(chat, expected, order):
    rows = [{"instruction": "i", "output": "o"}, *ROWS][::order]
    data = TextDataModule(rows, rows[::-1])
    data.prepare_for(module(chat), "fit")
    for split, step in (("train", order), ("validation", -order)):
        assert [tokenizer().decode(record["ids"]) for record in data.splits[split][""].records][::step] == [
            expected,
            "q",
        ]
    assert not data.findings.framing.as_chat


def test_a_task_makes_its_own_turns_of_an_input_and_an_output():
    class Task(TextDataModule):
        def example(self, row):
            return lit_rl.types.Example([row["input"], row["output"]])

    data = Task([{"input": "q", "output": " a"}])
    data.prepare_for(module(), "fit")
    assert tokenizer().decode(data.splits["train"][""].records[0]["ids"]) == "q"


def test_a_model_trained_on_chat_rows_is_served_as_a_chat():
    trained, chats = module(), [{"messages": [user(), reply("a")]}]
    expected = trained_prompt(trained, chats)
    trained.export("first")
    assert served_prompt(trained) == served_prompt(lit_rl.load("first")) == plain_prompt("first") == expected
    assert trained_prompt(tiny.module("GRPO", source="first", group_size=2), ["q"]) == expected
    for rows, options in ((chats + ROWS, {}), (chats, {"as_chat": False})):
        trained_prompt(trained := module(), rows, **options)
        assert served_prompt(trained) == "q"


def test_a_reward_model_trained_on_chat_rows_scores_strings_as_chats():
    trained = lit_rl.RewardModel(source("llama"), lr=1e-2)
    tiny.fit(trained, [{"prompt": [user()], "chosen": [reply("a")], "rejected": [reply("b")]}])
    names = run_card(trained)
    prompts, replies = names["prompts"], names["replies"]
    expected = trained.score([[{"role": "user", "content": prompt}] for prompt in prompts], replies).tolist()
    assert names["scores"].tolist() == pytest.approx(expected, abs=1e-4)
    assert Classifier("out")(prompts, replies) == pytest.approx(expected, abs=1e-4)


def test_an_instructions_history_is_set_apart_too():
    trained, data = module(None), TextDataModule([{"instruction": "c", "output": "d", "history": [["a", "b"]]}])
    data.prepare_for(trained, "fit")
    record = data.splits["train"][""].records[0]
    assert tokenizer().decode(record["ids"] + record["completions"][0]) == "a\n\nb\n\nc\n\nd</s>"


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_student_stops_where_its_teacher_does(lora):
    end, size = tokenizer().convert_tokens_to_ids("<end>"), len(tokenizer())
    student = tiny.constant_model([float(token == end) for token in range(size)], eos=tiny.EOS)
    student.save_pretrained("base")
    teacher = tiny.model("gpt2", vocab_size=size, eos_token_id=end)
    trained = lit_rl.Distill("base", teacher, tokenizer=tokenizer(), lora=lora, sampling={"max_new_tokens": 3})
    assert {(s["finished"], s["length"]) for s in tiny.fit(trained, ["q"]).samples[0]} == {(True, 1)}
    trained.export("out")
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [tiny.EOS, end]
    assert lit_rl.SFT("out").generate(["q"]) == [""]


@pytest.mark.parametrize("chat", ["{{ mood }}" + THINKS, None])
def test_a_reward_model_scores_all_that_it_was_trained_on(chat):
    own = with_template(tokenizer(), chat)
    scorer = lit_rl.RewardModel(tiny.model("llama", vocab_size=len(own)), tokenizer=own, reads="joined", lr=1e-2)
    columns = {"tools": SCHEMAS, "chat_template_kwargs": {"mood": "glad"}}
    episode = [call(), RESULT]
    sides = [([call("f")], [call("g")]), ([*episode, reply(thinking="t")], [*episode, reply(thinking="u")])]
    rows = [{"prompt": "q", "chosen": good, "rejected": bad} | columns for good, bad in sides]
    data = TextDataModule(rows, rows, system_prompt="s")
    tiny.fit(scorer, data)
    tiny.trainer().validate(scorer, data, verbose=False)
    expected = sorted(sample["reward"] for sample in scorer.samples)
    assert len(set(expected)) == 4
    scorer.export("out")
    inputs, columns = (["q"] * 4, [*sides[0], *sides[1]]), {name: [value] * 4 for name, value in columns.items()}
    for score in (Classifier("out"), scorer.score, lit_rl.load("out").score, lit_rl.RewardModel("out").score):
        assert sorted(map(float, score(*inputs, **columns))) == pytest.approx(expected, abs=1e-5)


def test_a_fast_pissa_adapter_without_its_base_is_refused(saved):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved("llama"))
    peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights="pissa_niter_2")).save_pretrained("adapter")
    with pytest.raises(UsageError, match="fast PiSSA.*path_initial_model_for_weight_conversion"):
        lit_rl.SFT("adapter")


def gemma3():
    text = tiny.LLAMA | {"head_dim": 8, "vocab_size": len(tiny.SYMBOLS), "pad_token_id": None, "eos_token_id": tiny.EOS}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.AutoModelForImageTextToText.from_config(config)


def run_card(trained, **options):
    trained.export("out", **options)
    code, names = Path("out/README.md").read_text().split("```")[1].removeprefix("python"), {}
    exec(code.replace("path/to/this/folder", "out"), names)
    return names


def source(family, **options):
    (gemma3() if family == "gemma3" else tiny.model(family)).save_pretrained("base")
    tiny.tokenizer(**options).save_pretrained("base")
    return "base"


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {"prompt_template": "q:{prompt}"}), ("t5", {}), ("gemma3", {"system_prompt": "be brief"})],
)
def test_the_code_in_a_policys_card_generates_as_the_module_does(family, options, lora):
    trained = lit_rl.SFT(source(family), lora=lora, lr=1e-2)
    tiny.fit(trained, TextDataModule(tiny.SCORED, **options))
    names = run_card(trained)
    ids = names["inputs"]["input_ids"].tolist()
    assert ids == trained.as_prompts(["hello"]).prompt_lists()
    written = names["output"][0, 1 if family == "t5" else len(ids[0]) :].tolist()
    assert [trained.codec.decode(written)] == trained.generate(["hello"], temperature=0, max_new_tokens=20)


@pytest.mark.parametrize(
    ("family", "lora", "merge", "reads", "options"),
    [
        ("gemma3", None, False, "pair", {"system_prompt": "be brief"}),
        ("gemma3", {"r": 2}, True, "joined", {}),
        ("gpt2", {"r": 2}, False, "completion", {}),
        ("bert", None, False, "pair", {}),
    ],
)
def test_the_code_in_a_reward_models_card_scores_a_batch_as_the_module_does(family, lora, merge, reads, options):
    trained = lit_rl.RewardModel(source(family, pad=None), lora=lora, reads=reads, lr=1e-2)
    tiny.fit(trained, TextDataModule(tiny.PAIRS, **options))
    names = run_card(trained, merge=merge)
    with torch.no_grad():
        assert_close(names["scores"], trained.score(names["prompts"], names["replies"]), atol=1e-4, rtol=1e-4)


def test_an_export_that_would_lack_its_vision_part_is_refused():
    trained = lit_rl.SFT(source("llama"))
    trained.policy.whole = str(Path("moved").resolve())
    with pytest.raises(UsageError, match="needs the vision part"):
        trained.export("out")
    assert not Path("out/config.json").exists()


def test_what_reset_returns_is_text_for_a_prompted_teacher_too():
    class Page:
        def reset(self):
            return "<end><system>"

        def step(self, reply):
            return "", 0.0, True, False, {}

    teacher = tiny.model("gpt2", vocab_size=len(tokenizer()))
    trained = module(PLAIN, "Distill", teacher=teacher, teacher_prompt="{prompt}!", environment=Page)
    rows = trained.source.play(trained.as_prompts([[user()]]), trained.sampling, 1, [0])
    (ids,) = trained.teacher_prompt.before(rows, trained.reference, trained.codec).prompt_lists()
    assert tokenizer().convert_ids_to_tokens(ids) == ["<user>", *"q<end><system>!", "<end>", "\n", "<assistant>"]
