"""A few rows in the layout of each task."""

import json
from pathlib import Path

WORDS = ["good", "bad", "long", "odd", "fine", "dull", "warm", "slow", "new", "old", "sad", "fun"]
LABELS = ["Answerable", "Partially answerable", "Unanswerable"]

IMDB = [{"text": f"a {w} film<br />that was {w} to the end", "label": i % 2} for i, w in enumerate(WORDS)]
SST = [{"sentence": f"it is a very {w} film . ", "label": i % 2, "idx": i} for i, w in enumerate(WORDS)]
TWEETS = [
    {"keyword": "k", "main_tweet": f"a {w} day", "main_likes": 3, "reply": reply, "reply_likes": likes}
    for w in WORDS
    for reply, likes in (("so true", 7), ("no", 0))
]
API = [{"query": f"find {w}", "apis": f"get: {w}", "pseudo_label": LABELS[i % 3]} for i, w in enumerate(WORDS)]
CHATS = [{"messages": [{"role": "user", "content": w}, {"role": "assistant", "content": "yes"}]} for w in WORDS]
PAIRS = [{"prompt": f"was it {w}?", "chosen": " yes", "rejected": " go away"} for w in WORDS]
MATHS = [{"question": f"{i} and 1?", "answer": f"add\n#### {i + 1}"} for i in range(12)]
PROBLEMS = [{"prompt": f"{i} and 1?", "answer": i + 1} for i in range(12)]
SOLUTIONS = [
    {
        "conversations": [
            {"from": "human", "value": f"{i} and 1?"},
            {"from": "gpt", "value": f"<think>Add.</think>{i + 1}"},
        ]
    }
    for i in range(12)
]


def save(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name
