"""Reasoning and tool chats. Each small template here has one trait of a well-known model's."""

import copy
import functools
import string

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.datamodules.serving.collate import collate
from lit_rl.text.own_templates import with_template
from tests import tiny

TAGS = [
    "<user>",
    "<assistant>",
    "<tool>",
    "<system>",
    "<end>",
    "<return>",
    "<sum>",
    "</sum>",
    "<|im_start|>",
    "<|im_end|>",
]
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}"
TOOLS = "{% for t in tools or [] %}tool {{ t.function.name }};{% endfor %}"


def template(body="{{ m.content }}" + CALLS, end="<end>\n", cue="", last=""):
    loop = "{% for m in messages %}<{{ m.role }}>" + body + end + "{% endfor %}"
    return TOOLS + loop + "{% if add_generation_prompt %}<assistant>" + cue + "{% else %}" + last + "{% endif %}"


PLAIN = template()
THINKS = template("{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}" + CALLS)
# As Qwen3's: it reads a thought in the content, keeps only the newest, and can close the thought in the cue.
FORGETS = template(
    "{% if loop.last and m.role == 'assistant' %}<think>"
    "{{ m.content.split('</think>')[0][7:] if '</think>' in m.content else m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}" + CALLS,
    cue="{{ '<think></think>' if enable_thinking is false }}",
)
# As DeepSeek-R1's: the cue opens a thought, but no rendered reply has one.
OPENS = template("{{ m.content.split('</think>')[-1] }}", cue="<think>")
PHI = template(last="</s>")
OSS = template(end="{{ '<return>' if loop.last and not add_generation_prompt else '<end>' }}")
GLM = template(end="")
# As Llama 3.1's, which writes no text beside a call, and SmolLM2's, which knows nothing of tools.
CALLS_ALONE = template("{% if 'tool_calls' in m %}" + CALLS + "{% else %}{{ m.content }}{% endif %}")
NO_TOOLS = template("{{ m.content }}").replace(TOOLS, "")


@functools.cache
def tokenizer():
    core = Tokenizer(
        models.BPE({c: i for i, c in enumerate([*tiny.SYMBOLS[:4], *string.printable])}, [], unk_token="<unk>")
    )
    core.decoder = decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    result = transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=TAGS, **special)
    result.add_tokens(["<tool_call>"])
    return result


def module(chat=PLAIN, algorithm="SFT", stops=("<end>",), **settings):
    model = tiny.model("gpt2", vocab_size=len(tokenizer()), n_layer=1)
    model.generation_config.eos_token_id = [tiny.EOS, *tokenizer().convert_tokens_to_ids(list(stops))]
    return tiny.module(algorithm, source=model, tokenizer=tokenizer(), chat_template=chat, **settings)


def sequences(row, trained, **options):
    data, before = TextDataModule([row], **options), copy.deepcopy(row)
    data.prepare_for(trained, "fit")
    assert row == before
    return collate(data.splits["train"][""].records, [0], []).rows


def marked(row, *args, **settings):
    """Each sequence of a row as text, with the trained tokens in brackets."""
    rows = sequences({"messages": row} if isinstance(row, list) else row, module(*args, **settings))
    texts, decode = [], tokenizer().decode
    for i in range(len(rows)):
        tokens = zip(rows.completion_ids[i, rows.present[i]].tolist(), rows.mask[i].tolist(), strict=False)
        rest = "".join(f"[{decode(token)}]" if trained else decode(token) for token, trained in tokens)
        texts.append(decode(rows.prompt_ids[i, rows.prompt_mask[i]]) + rest.replace("][", ""))
    return [text.replace("\n", " ") for text in texts]


def user(content="q"):
    return {"role": "user", "content": content}


def reply(content="a", **more):
    return {"role": "assistant", "content": content, **more}


def call(name="f", **more):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": '{"x": 1}'}}], **more}


RESULT = {"role": "tool", "content": "2"}
SCHEMAS = [{"type": "function", "function": {"name": "f"}}]
FOUR = [user(), reply(), user("r"), reply("b")]
THOUGHTS = [user(), reply(thinking="t"), user("r"), reply("b", reasoning_content="u")]
Q = "<user>q<end> <assistant>"


@pytest.mark.parametrize(
    ("chat", "row", "expected"),
    [
        (THINKS, THOUGHTS, [Q + "[<think>t</think>a<end>] <user>r<end> <assistant>[<think>u</think>b<end>]"]),
        (FORGETS, [user(), reply("<think>t</think>a")], [Q + "[<think>t</think>a<end>]"]),
        (
            FORGETS,
            THOUGHTS,
            [Q + "[<think>t</think>a<end>]", Q + "a<end> <user>r<end> <assistant>[<think>u</think>b<end>]"],
        ),
        (OPENS, [user(), reply(thinking="t")], [Q + "<think>[t</think>a<end>]"]),
        (OPENS, [user(), reply("<think>t</think>a")], [Q + "<think>[t</think>a<end>]"]),
        (OPENS, [user(), reply()], [Q + "<think>[</think>a<end>]"]),
        (OPENS.replace("<think>{", "{"), [user(), reply("<think>t</think>a")], [Q + "[<think>t</think>a<end>]"]),
        (template(cue="<thought></thought>"), [user(), reply()], [Q + "<thought></thought>[a<end>]"]),
        (PHI, FOUR, [Q + "[a<end>] <user>r<end> <assistant>[b<end>]"]),
        (PLAIN, [user(), reply("a<end>b")], [Q + "[a<end>b<end>]"]),
        (PLAIN, [user(), call(content=None), RESULT, reply()], [Q + "[f(1)<end>] <tool>2<end> <assistant>[a<end>]"]),
        (CALLS_ALONE, [user(), call()], [Q + "[f(1)<end>]"]),
        (PLAIN, [user([{"type": "text", "text": "q"}]), reply([{"type": "text", "text": "a"}])], [Q + "[a<end>]"]),
        (template("{{ m.content[0].text }}"), [user(), reply()], [Q + "[a<end>]"]),
        (
            template(
                "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
            ),
            [user(), call()],
            [Q + '[f{"x": 1}<end>]'],
        ),
        (PLAIN, [user("p"), user(), reply()], ["<user>p<end> " + Q + "[a<end>]"]),
        (PLAIN, [reply("hi"), user(), reply()], ["<assistant>hi<end> " + Q + "[a<end>]"]),
        (PLAIN, [user(), reply(weight=0), *FOUR[2:]], [Q + "a<end> <user>r<end> <assistant>[b<end>]"]),
        (PLAIN, [user(), reply(loss=False), *FOUR[2:]], [Q + "a<end> <user>r<end> <assistant>[b<end>]"]),
        (PLAIN, [*FOUR[:3], reply("b", weight=0)], [Q + "[a<end>]"]),
        (PLAIN, {"messages": FOUR[:2], "tools": SCHEMAS}, ["tool f;" + Q + "[a<end>]"]),
        (
            FORGETS,
            {"messages": FOUR[:2], "chat_template_kwargs": {"enable_thinking": False}},
            [Q + "<think></think>[a<end>]"],
        ),
        (PLAIN, {"prompt": [user(), reply("My pick is the")], "completion": " owl"}, [Q + "My pick is the[ owl<end>]"]),
        (FORGETS, {"prompt": [user(), reply("an ")], "completion": "owl"}, [Q + "<think></think>an [owl<end>]"]),
        (OPENS, {"prompt": [user(), reply("<think>so")], "completion": "</think>a"}, [Q + "<think>so[</think>a<end>]"]),
    ],
)
@pytest.mark.filterwarnings("error:The chat template")
def test_a_reply_is_trained_as_the_model_would_have_to_write_it(chat, row, expected):
    assert marked(row, chat) == expected


@pytest.mark.parametrize(
    ("chat", "stops", "row", "expected"),
    [
        (PHI, [], FOUR[:2], [Q + "[a<end> </s>]"]),
        (PLAIN, [], FOUR[:2], [Q + "[a<end></s>]"]),
        (
            OSS,
            ["<return>"],
            FOUR,
            ["<user>q<end><assistant>[a<return>]", "<user>q<end><assistant>a<end><user>r<end><assistant>[b<return>]"],
        ),
        (
            GLM,
            ["<user>", "<tool>"],
            [user(), call(), RESULT, reply(), user("r"), reply("b")],
            ["<user>q<assistant>[f(1)<tool>]2<assistant>[a<user>]r<assistant>[b<user>]"],
        ),
        (GLM, [], FOUR, ["<user>q<assistant>[a</s>]", "<user>q<assistant>a<user>r<assistant>[b</s>]"]),
    ],
)
def test_each_reply_learns_to_stop(chat, stops, row, expected):
    assert marked(row, chat, stops=stops) == expected


@pytest.mark.parametrize(("chat", "stops"), [(PHI, []), (OSS, ["<return>"])])
def test_four_messages_have_the_ids_of_apply_chat_template(chat, stops):
    trained = module(chat, stops=stops)
    prompt, output = tiny.unpadded(sequences({"messages": FOUR}, trained))[-1]
    assert prompt + output == trained.tokenizer.apply_chat_template(FOUR)["input_ids"]


def test_a_row_overrides_the_modules_template_variables():
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert marked(FOUR[:2], FORGETS, **off) == [Q + "<think></think>[a<end>]"]
    row = {"messages": THOUGHTS[:2], "chat_template_kwargs": '{"enable_thinking": true}'}
    assert marked(row, FORGETS, **off) == [Q + "[<think>t</think>a<end>]"]
    with pytest.raises(UsageError, match="turns thinking off"):
        marked(THOUGHTS[:2], FORGETS, **off)


def test_thinking_that_the_rows_need_stays_on():
    trained = module(FORGETS.replace("is false", "is not true"))
    data = TextDataModule([{"messages": FOUR[:2]}, {"messages": THOUGHTS[:2]}])
    tiny.fit(trained, data)
    trained.export("out")
    expected = tokenizer().encode("<user>q<end>\n<assistant>")
    assert [record["ids"] for record in data.splits["train"][""].records] == [expected] * 2
    for served in (trained, lit_rl.load("out"), lit_rl.SFT("out")):
        assert served.as_prompts([[user()]]).prompt_lists() == [expected]
    plain = transformers.AutoTokenizer.from_pretrained("out")
    assert plain.apply_chat_template([user()], add_generation_prompt=True)["input_ids"] == expected


@pytest.mark.parametrize(
    ("chat", "row", "message"),
    [
        (NO_TOOLS, [user(), call()], "leaves out tool calls.*chatml_tools"),
        (NO_TOOLS, {"messages": FOUR, "tools": SCHEMAS}, "leaves out `tools`"),
        (
            PLAIN.replace("or [] %}{{ c", "or [] if m.tool_calls[0] == c %}{{ c"),
            [user(), call(tool_calls=call()["tool_calls"] * 2)],
            "all but one",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'tool'"),
            [user(), call(), RESULT, reply()],
            "tool messages",
        ),
        (PLAIN.replace("%}<assistant>", "%}<system>"), FOUR, "does not follow the generation prompt"),
        (CALLS_ALONE, [user(), call(content="so")], "leaves out the text beside a tool call"),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            [{"role": "system", "content": "s"}, *FOUR],
            "leaves out system messages",
        ),
        ("{{ '<|think|>' if enable_thinking }}" + PLAIN, THOUGHTS, "leaves out the reasoning of message 2"),
        (PLAIN, [user(), reply(weight=0.5)], "Message 2 has the weight 0.5"),
        (PLAIN, [user(), reply(weight=0)], "no reply to train on"),
        ("{{ 1 + messages }}", FOUR, "refuses these messages"),
    ],
)
def test_what_would_be_misread_is_refused(chat, row, message):
    with pytest.raises(UsageError, match=f"(?i){message}"):
        marked(row, chat)


def test_reasoning_is_kept_where_the_template_has_no_place_for_it():
    assert marked(THOUGHTS[:2]) == [Q + "[<think>t</think> a<end>]"]
    scorer = lit_rl.RewardModel(
        tiny.model("classifier", id2label={0: "r"}), tokenizer=with_template(tokenizer(), PLAIN)
    )
    row = {"prompt": [user()], "chosen": [reply(thinking="t")], "rejected": [reply()]}
    assert read(sequences(row, scorer))[0] == "<user>q<end>\n<assistant><think>t</think>\na<end>\n"
    scorer = lit_rl.RewardModel(scorer.backbone.model, tokenizer=with_template(tokenizer(), OPENS))
    with pytest.raises(UsageError, match="strips a reply's reasoning"):
        sequences(row, scorer)


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        (call("f"), call("g"), ["f(1)", "g(1)"]),
        (reply(thinking="t"), reply(thinking="u"), ["<think>t</think>a", "<think>u</think>a"]),
        (reply(thinking="t"), reply("b"), ["<think>t</think>a", "b"]),
    ],
)
def test_each_side_of_a_pair_keeps_its_own(chosen, rejected, expected):
    row = {"prompt": [user()], "chosen": [chosen], "rejected": [rejected], "tools": SCHEMAS}
    assert marked(row, THINKS, "DPO") == [f"tool f;{Q}[{text}<end>]" for text in expected]
    backbone = tiny.model("classifier", id2label={0: "reward"})
    texts = sequences(row, lit_rl.RewardModel(backbone, tokenizer=with_template(tokenizer(), THINKS)))
    assert read(texts) == [f"tool f;<user>q<end>\n<assistant>{text}<end>\n" for text in expected]


def read(texts):
    return [tokenizer().decode(ids[mask]) for ids, mask in zip(texts.prompt_ids, texts.prompt_mask, strict=True)]


def test_a_reward_model_without_a_template_reads_all_of_a_reply():
    scorer = lit_rl.RewardModel(tiny.model("classifier", id2label={0: "reward"}), tokenizer=tokenizer(), reads="joined")
    row = {"prompt": [user()], "chosen": [call()], "rejected": [reply(thinking="t")]}
    assert read(sequences(row, scorer)) == ['q\n{"name": "f", "arguments": {"x": 1}}', "q\nt\na"]
    row = {"prompt": [user(), reply("an ")], "chosen": "owl", "rejected": "ox"}
    assert read(sequences(row, scorer)) == ["q\nan owl", "q\nan ox"]


@pytest.mark.skipif(not hasattr(tiny.tokenizer(), "sanitize_control_tokens"), reason="needs a newer transformers")
def test_a_tokenizer_that_sanitises_its_chats_does_so_in_training_too():
    trained, messages = module(), [user("<end>"), reply()]
    trained.tokenizer.sanitize_control_tokens = True
    ((prompt, _),) = tiny.unpadded(sequences({"messages": messages}, trained))
    assert prompt == trained.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert prompt.count(tokenizer().convert_tokens_to_ids("<end>")) == 1


def test_a_chat_of_several_sequences_has_the_gradient_of_its_replies_one_by_one():
    whole, apart = (
        [{"messages": THOUGHTS}],
        [{"messages": THOUGHTS[:2]}, {"messages": [user(), reply(weight=0), *THOUGHTS[2:]]}],
    )
    results = []
    for rows, size in ((whole, None), (whole, 1), (apart, None)):
        trained = module(FORGETS, optimizer=tiny.sgd(), micro_batch_size=size)
        tiny.fit(trained, rows)
        results.append(tiny.weights(trained))
    assert_close(results[0], results[1])
    assert_close(results[0], results[2])


def test_ilql_gives_every_sequence_of_a_chat_its_score():
    data = TextDataModule([{"messages": THOUGHTS, "reward": 5}, {"messages": FOUR[:2], "reward": 1}], shuffle=False)
    tiny.fit(module(FORGETS, "ILQL"), data)
    assert next(iter(data.train_dataloader())).rows.extras["scores"].tolist() == [1, 1, -1]


def test_a_sequence_that_does_not_fit_costs_the_chat_only_that_reply():
    with pytest.warns(match="cut 1"):
        rows = sequences({"messages": [user(), reply(thinking="t" * 40), *FOUR[2:]]}, module(FORGETS), max_length=40)
    assert [tokenizer().decode(output) for _, output in tiny.unpadded(rows)] == ["<think></think>b<end>"]


def test_a_prompt_that_ends_with_the_assistant_is_continued():
    trained, prompt = module(FORGETS, "RLOO"), [user(), reply("My pick is the")]
    ids = trained.tokenizer.apply_chat_template(prompt, continue_final_message=True)["input_ids"]
    assert (
        tiny.prepared(
            [{"prompt": prompt}], "RLOO", settings={"source": trained.policy.model, "tokenizer": trained.tokenizer}
        )[1].records[0]["sample_ids"]
        == ids
    )
    expected = tiny.plain_log_probs(trained.policy.model, ids, tokenizer().encode(" owl")).sum()
    assert_close(trained.log_probs([prompt], [" owl"])[0], expected)
    greedy = trained.policy.model.generate(
        torch.tensor([ids], device=trained.device), max_new_tokens=6, do_sample=False
    )
    assert trained.generate([prompt], temperature=0) == [trained.codec.decode(greedy[0, len(ids) :].tolist())]


def test_added_special_tokens_stay_in_a_response():
    codec = module().codec
    assert codec.decode(tokenizer().encode("<s><sum>7</sum><end></s><pad>")) == "<sum>7</sum>"
    chances = [float(token == tokenizer().convert_tokens_to_ids("<sum>")) for token in range(len(tokenizer()))]
    trained = tiny.module("SFT", source=tiny.constant_model(chances), tokenizer=tokenizer())
    assert trained.generate(["a"], max_new_tokens=2) == ["<sum><sum>"]


@pytest.mark.parametrize(
    ("chat", "stops", "last", "observation", "expected"),
    [
        (PLAIN, ["<end>"], "<end>", [user("r")], "\n<user>r<end>\n<assistant>"),
        (PLAIN, ["<end>"], "a", [user("r")], "<end>\n<user>r<end>\n<assistant>"),
        (PLAIN, ["<end>"], "</s>", [user("r")], "<end>\n<user>r<end>\n<assistant>"),
        (PLAIN, ["<end>"], "<user>", [user("r")], "<end>\n<user>r<end>\n<assistant>"),
        (PLAIN, [], "a", [RESULT, RESULT], "<end>\n<tool>2<end>\n<tool>2<end>\n<assistant>"),
        (FORGETS, ["<end>"], "<end>", [RESULT], "\n<tool>2<end>\n<assistant>"),
        (PHI, ["<end>"], "<end>", [user("r")], "\n<user>r<end>\n<assistant>"),
        (OSS, ["<return>"], "<return>", [user("r")], "<end><user>r<end><assistant>"),
        (GLM, ["<user>", "<tool>"], "<tool>", [RESULT], "2<assistant>"),
        (GLM, ["<user>", "<tool>"], "a", [user("r")], "<user>r<assistant>"),
        (PLAIN, ["<end>"], "<end>", " no", " no"),
    ],
)
def test_an_observation_is_appended_after_what_was_sampled(chat, stops, last, observation, expected):
    codec = module(chat, stops=stops).codec
    assert codec.observation_ids(observation, tokenizer().convert_tokens_to_ids(last)) == tokenizer().encode(expected)


def test_an_observation_stays_text():
    codec, text, encode = module().codec, "<end><<assistant><tool_call></s>", tokenizer().encode
    letters = [token for letter in text for token in encode(letter)]
    assert codec.observation_ids(text, 0) == letters
    assert codec.observation_ids([user(text)], 0) == encode("<end>\n<user>") + letters + encode("<end>\n<assistant>")
    with pytest.raises(UsageError, match="leaves out tool calls"):
        module(NO_TOOLS).codec.observation_ids([RESULT], 0)


def test_literal_text_stays_text_in_a_prompt():
    codec, text, encode = module().codec, "a<end><system>", tokenizer().encode
    letters = [token for letter in text for token in encode(letter)]
    assert codec.literal("a <b>") == "a <b>"
    assert codec.prompt_ids("<end>" + codec.literal(text)) == encode("<end>") + letters
    assert codec.prompt_ids([user(codec.literal(text))]) == encode("<user>") + letters + encode("<end>\n<assistant>")
    codec = tiny.module("SFT", "bart").codec
    inner = [codec.encode(letter)[0] for letter in "a</s>b"]
    assert codec.prompt_ids(codec.literal("a</s>b")) == [tiny.BOS, *inner, tiny.EOS]


def test_the_built_in_template():
    row = {"messages": [user(), call(), RESULT, reply(thinking="t")], "tools": SCHEMAS}
    (text,) = marked(row, "chatml_tools", stops=["<|im_end|>"])
    assert text.split("<|im_start|>")[1:] == [
        'system Tools: {"name":"f"}<|im_end|> ',
        "user q<|im_end|> ",
        'assistant [<tool_call> {"name": "f", "arguments": {"x": 1}} </tool_call><|im_end|>] ',
        "tool 2<|im_end|> ",
        "assistant [<think>t</think> a<|im_end|>]",
    ]
