"""A stand-in for a judge's server, on the loopback address."""

import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def replies_in(question):
    return [text for _, text in re.findall(r"(?s)\nReply:\n(`{3,})\n(.*?)\n\1(?:\n|$)", question)]


def verdict(*levels, reason="because"):
    return json.dumps({"reason": reason} | {f"criterion_{n}": level for n, level in enumerate(levels, 1)})


def by_length(question):
    """Longer is better: a level of up to 5 for one reply, and places for several."""
    lengths = [len(reply) for reply in replies_in(question)]
    if len(lengths) == 1:
        return verdict(min(lengths[0] + 1, 5))
    return verdict({f"reply_{n}": 1 + sum(x > own for x in lengths) for n, own in enumerate(lengths, 1)})


def completion(answer, finish="stop"):
    """`answer` is a text, or a dict of the first token's probabilities."""
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": str(answer)}}
    if isinstance(answer, dict):
        top = [{"token": token, "logprob": math.log(chance)} for token, chance in answer.items()]
        choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
    return 200, {}, json.dumps({"choices": [choice]})


@contextmanager
def serving():
    """Set its `answer`, a function from a question to what `completion` takes, or to (status, headers, body)."""
    state = SimpleNamespace(answer=by_length, questions=[], bodies=[], headers=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.bodies.append(body)
            state.headers.append(dict(self.headers))
            state.questions.append(question := body["messages"][0]["content"])
            answer = state.answer(question)
            status, headers, text = answer if isinstance(answer, tuple) else completion(answer)
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *args):
            """A client that has timed out is gone."""

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield state
        finally:
            server.shutdown()
