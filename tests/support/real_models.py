"""The real models and texts behind tests/data/real_models.npz."""

import numpy as np

from tests.support.tiny_models import DATA

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
PASSAGE = DATA / "passage.txt"
PASSAGE_TOKENS = 384
# The distribution at each position is stored as its likeliest tokens and the rest as one.
STORED_TOKENS = 48
ANSWER_TOKENS = 40
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "请用一句话介绍北京。",
)


def chats(name):
    # The default system messages of Granite and SmolLM3 have today's date in them.
    switches = "/system_override /no_think " * (name == "smollm3")
    system = {"role": "system", "content": f"{switches}You are a helpful assistant."}
    return [[system, {"role": "user", "content": question}] for question in _QUESTIONS]


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def mean_kl(expected_logprobs, actual_logprobs):
    return float((np.exp(expected_logprobs) * (expected_logprobs - actual_logprobs)).sum(-1).mean())


def coarsen(logprobs, token_ids):
    """The log-probabilities of the given tokens, and then of all others together."""
    others = logprobs.copy()
    np.put_along_axis(others, token_ids, -np.inf, axis=-1)
    rest = np.logaddexp.reduce(others, axis=-1, keepdims=True)
    return np.concatenate([np.take_along_axis(logprobs, token_ids, axis=-1), rest], axis=-1)
