"""Train an agent that is written with the OpenAI Agents SDK, which needs `pip install openai-agents`.

The agent answers questions about a table of orders with SQL. A short SFT start shows it four kinds of query, but only
after requests that any of them would satisfy. Which query answers which question is left for the reward to teach.
"""

import random
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import agents
import lightning as L
from agents.models.chatcmpl_converter import Converter
from openai import AsyncOpenAI

from lit_rl import GRPO, SFT, Sampling
from lit_rl.callbacks import MetricsLogger, SampleLogger, StepProgressBar
from lit_rl.datamodules import TextDataModule

RUN = Path("runs/sql")
DATABASE = RUN / "shop.sqlite"
agents.set_tracing_disabled(True)  # The SDK would otherwise send every episode to OpenAI.


def run_query(query):
    """The first rows of the result. The model writes the query, so it may only read, and only for a second."""
    reads = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    deadline = time.monotonic() + 1
    with closing(sqlite3.connect(f"file:{DATABASE}?mode=ro", uri=True)) as database:
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reads else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
        return "\n".join(",".join(map(str, row)) for row in database.execute(query).fetchmany(3))


@agents.function_tool
def sql(query: str) -> str:
    """Reads orders(customer, price)."""
    return run_query(query)


async def ask(question, url, key, model):
    """The agent, which knows nothing of lit_rl."""
    async with AsyncOpenAI(base_url=url, api_key=key) as client:
        clerk = agents.Agent("clerk", tools=[sql], model=agents.OpenAIChatCompletionsModel(model, client))
        return await agents.Runner.run(clerk, question, max_turns=2)


OUTCOMES = Counter()


async def solve(endpoint, question, answer):
    """Plays one episode, and returns its reward."""
    try:
        result = await ask(question, endpoint.url, endpoint.key, endpoint.model)
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):  # Raised, these would leave the episode unscored.
        outcome = "bad form"
    else:
        results = [item.output for item in result.new_items if isinstance(item, agents.ToolCallOutputItem)]
        numbers = re.findall(r"\d+", result.final_output)
        # An episode is in good form if its one query gave a number, and the reply holds that number and no other.
        in_good_form = len(results) == 1 and numbers == results
        outcome = "bad form" if not in_good_form else "right" if numbers == [answer] else "wrong query"
    OUTCOMES[outcome] += 1
    return float(outcome == "right")


QUESTIONS = {
    "COUNT(*)": ["How many orders did {} place?", "How often has {} ordered?", "Give the number of orders of {}."],
    "SUM(price)": ["How much did {} spend in all?", "What is the total bill of {}?", "Add up what {} paid."],
    "MAX(price)": ["What is the most that {} paid?", "Find the highest price for {}.", "Price the top order of {}."],
    "MIN(price)": [
        "What is the least that {} paid?",
        "Find the lowest price for {}.",
        "Price the cheapest order of {}.",
    ],
}
REQUESTS = ["Give a figure about {}.", "What do we know of {}?", "Look up {} for me.", "How is {} doing?"]


def query_for(figure, customer):
    return f"SELECT {figure} FROM orders WHERE customer={customer}"


def make_database():
    """Returns the customers. Each has 3 to 9 orders at different prices, so that the four figures all differ."""
    chance = random.Random(0)
    customers = chance.sample(range(100, 1000), 900)
    orders = [(who, price) for who in customers for price in chance.sample(range(10, 100), chance.randint(3, 9))]
    RUN.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.executescript("DROP TABLE IF EXISTS orders; CREATE TABLE orders(customer INTEGER, price INTEGER)")
        database.executemany("INSERT INTO orders VALUES (?, ?)", orders)
    return customers


def problems(customers):
    for number, customer in enumerate(customers):
        figure = list(QUESTIONS)[number % 4]
        question = QUESTIONS[figure][number // 4 % 3].format(f"customer {customer}")
        yield {"question": question, "answer": run_query(query_for(figure, customer))}


def demonstrations(customers):
    for number, customer in enumerate(customers):
        query = query_for(list(QUESTIONS)[number % 4], customer)
        call = {"type": "function", "function": {"name": "sql", "arguments": {"query": query}}}
        messages = [
            {"role": "user", "content": REQUESTS[number // 4 % 4].format(f"customer {customer}")},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": run_query(query)},
            {"role": "assistant", "content": run_query(query)},
        ]
        yield {"messages": messages, "tools": [Converter.tool_to_openai(sql)]}


def trainer(name, **settings):
    callbacks = [MetricsLogger(), SampleLogger(show=0), StepProgressBar()]
    settings |= {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, "gradient_clip_val": 1.0}
    return L.Trainer(default_root_dir=RUN / name, callbacks=callbacks, **settings)


def start(customers):
    L.seed_everything(0)
    model = SFT("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template="chatml_tools", lr=2e-4, scheduler="linear")
    trainer("sft", max_epochs=1).fit(model, TextDataModule(list(demonstrations(customers)), batch_size=3))
    model.export(RUN / "start")


def measure(model, data, when):
    OUTCOMES.clear()
    trainer(when).test(model, data, verbose=False)
    print(f"{when} GRPO, of {OUTCOMES.total()} unseen problems:", dict(OUTCOMES), flush=True)


def train(customers, unseen):
    L.seed_everything(0)
    settings = {"sampling": Sampling(max_new_tokens=56), "group_size": 6, "kl_coef": 0}
    model = GRPO(RUN / "start", agent=solve, lr=4e-5, scheduler="linear", **settings)
    # In this order each batch has one question of each kind, so that no step favours one query for all questions.
    data = TextDataModule(list(problems(customers)), batch_size=4, shuffle=False)
    test = TextDataModule(test=list(problems(unseen)), batch_size=24)
    measure(model, test, "before")
    trainer("grpo", max_steps=21).fit(model, data)
    model.export(RUN / "export")
    measure(model, test, "after")


if __name__ == "__main__":
    everyone = make_database()
    if not (RUN / "start").exists():
        start(everyone[:96])
    train(everyone[96:600], unseen=everyone[-120:])
