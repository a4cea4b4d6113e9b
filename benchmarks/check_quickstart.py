"""Measures the quickstart's export with transformers alone, on openings that the recipe does not hold."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

OPENINGS = [
    *("The production", "The third act", "The young hero", "The score and the sound", "The director's cut"),
    *("I finally saw it", "I came across this film", "My parents said", "We sat through it", "At the cinema"),
    *("This war film", "This short feature is", "Two hours later", "As a mystery, it", "For a first film"),
    "The closing minutes were",
]
START, SAMPLES = "distilbert/distilgpt2", 16


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", nargs="?", default="runs/quickstart/export")
    export = parser.parse_args().export
    judge = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    tokenizer, start = AutoTokenizer.from_pretrained(export), AutoModelForCausalLM.from_pretrained(START)
    for name, model in ((START, start), (export, AutoModelForCausalLM.from_pretrained(export))):
        torch.manual_seed(0)
        texts, kl = [], 0.0
        for opening in OPENINGS:
            prompt = tokenizer([opening] * SAMPLES, return_tensors="pt")
            ids = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=16, pad_token_id=50256)
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
            length = ids.shape[1] - prompt.input_ids.shape[1]
            ours, theirs = (m(ids[:, :-1], logits_to_keep=length).logits.log_softmax(2) for m in (model, start))
            running = (ids[:, -length - 1 : -1] == tokenizer.eos_token_id).cumsum(1) == 0
            kl += float((ours.exp() * (ours - theirs)).sum(2)[running].sum())
        scores = [r["score"] if r["label"] == "POSITIVE" else 1 - r["score"] for r in judge(texts, batch_size=32)]
        print(f"{name}: P(positive) {sum(scores) / len(texts):.3f}, KL {kl / len(texts):.2f}, {len(texts)} samples")
        print(*(f"  {text!r}" for text in texts[:: 2 * SAMPLES]), sep="\n")


if __name__ == "__main__":
    main()
