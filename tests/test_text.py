import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from paddle_moe import LLM, SamplingParams
from paddle_moe.engine import sampler
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.detokenizer import IncrementalDetokenizer
from tests.support import tiny_models
from tests.support.tiny_models import BOS, CHAT, END_OF_TURN, EOS


def stream_pieces(tokens, stop=(), context=()):
    """Streams tokens that are simply byte strings."""
    stream = IncrementalDetokenizer(
        lambda parts: b"".join(parts).decode(errors="replace"), stop, context
    )
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.finish()]


@given(st.text("aZ 你好🙂é\n"), st.lists(st.integers(1, 5), min_size=1))
def test_text_cut_anywhere_comes_out_whole(text, sizes):
    data, tokens = text.encode(), []
    while data:
        size = sizes[len(tokens) % len(sizes)]
        tokens.append(data[:size])
        data = data[size:]
    assert "".join(stream_pieces(tokens, context=[b"x", "好".encode()])) == text


@given(st.lists(st.binary(max_size=3)))
def test_any_bytes_stream_as_they_decode(tokens):
    assert "".join(stream_pieces(tokens)) == b"".join(tokens).decode(errors="replace")


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_nothing_of_a_stop_string_is_released(tokens, stop):
    assert (
        "".join(stream_pieces([t.encode() for t in tokens], [stop]))
        == "".join(tokens).split(stop)[0]
    )


def test_a_stop_string_over_three_tokens():
    assert stream_pieces([b"aE", b"N", b"Db"], ["END"]) == ["a", "", "", ""]
    assert stream_pieces([b"aE", b"N"], ["END"]) == ["a", "", "EN"]


def test_sentencepiece_spaces_and_byte_fallback():
    vocabulary = ["▁Hello", "▁world", "▁", "<0xE4>", "<0xBD>", "<0xA0>", "<s>"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    for context, tokens, text in [
        ([], [0, 6, 1, 2, 3, 4, 5, 3, 4, 5, 1], "Hello world 你你 world"),
        ([], [2, 2, 0], "  Hello"),
        ([6, 0], [1], " world"),
        ([0, 3, 4, 5, 3, 4, 5], [1], " world"),
    ]:
        stream = IncrementalDetokenizer(tokenizer.decode, (), context)
        assert "".join(map(stream.push, tokens)) + stream.finish() == text


@given(st.text("a 你好🙂é", min_size=1), st.integers(0, 40), st.booleans())
def test_a_prompt_that_ends_inside_a_character(text, cut, completes):
    """With SentencePiece's decoder, which spoils a whole run of bytes if any of them is wrong."""
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, []))
    tokenizer.decoder = decoders.ByteFallback()
    data = text.encode()
    cut %= len(data)
    answer = data[cut:] if completes else "好a".encode()
    expected = text.removeprefix(data[:cut].decode(errors="ignore")) if completes else "好a"
    for decode in (tokenizer.decode, lambda ids: bytes(ids).decode(errors="replace")):
        stream = IncrementalDetokenizer(decode, (), list(data[:cut]))
        assert "".join(map(stream.push, answer)) + stream.finish() == expected


@pytest.mark.parametrize("before", ["\ufffd", "a\ufffd", "a\ufffd\ufffd\ufffd"])
@pytest.mark.parametrize(("character", "cut"), [("é", 1), ("你", 1), ("你", 2), ("🙂", 3)])
def test_a_literal_replacement_character_before_the_prompts_cut(before, character, cut):
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, []))
    tokenizer.decoder = decoders.ByteFallback()
    head, tail = before.encode() + character.encode()[:cut], character.encode()[cut:] + b"b"
    for decode in (tokenizer.decode, lambda ids: bytes(ids).decode(errors="replace")):
        stream = IncrementalDetokenizer(decode, (), list(head))
        assert "".join(map(stream.push, tail)) + stream.finish() == f"{character}b"
    for prompt in ([head], [before.encode(), character.encode()[:cut]]):
        assert "".join(stream_pieces([tail], context=prompt)) == f"{character}b"


def test_spaces_survive_a_tokenizer_that_drops_all_leading_ones():
    stream = IncrementalDetokenizer(lambda parts: "".join(parts).lstrip(), ())
    assert "".join(map(stream.push, ["a", " ", " ", " b"])) == "a   b"


@pytest.fixture
def answer_with(monkeypatch):
    """Makes the model say the given tokens."""

    def script(llm, *parts):
        tokens = [
            t for p in parts for t in ([p] if isinstance(p, int) else llm.tokenizer.encode(p)[1:])
        ]
        monkeypatch.setattr(
            sampler,
            "sample",
            lambda _, rows, device: [sampler.Sampled(tokens[rows[0].position - 1], 0, 0, ())],
        )
        return tokens

    return script


@pytest.mark.parametrize(
    ("parts", "text"),
    [(["aENDb"], "a"), (["aEN", EOS], "aEN"), (["你好🙂", EOS], "你好🙂")],
)
def test_streamed_or_not(model_folder, answer_with, parts, text):
    llm, params = LLM(model_folder("llama")), SamplingParams(stop="END")
    answer_with(llm, *parts)
    [answer] = llm.generate([[BOS]], params)
    assert (answer.text, answer.finish_reason) == (text, "stop")
    assert "".join(llm.stream([BOS], params)) == text


@pytest.mark.parametrize(
    ("stop", "parts", "text", "length"),
    [
        ("<turn>", ["a", END_OF_TURN, "b", EOS], "a", 2),
        ("a<turn>\n", ["xa", END_OF_TURN, "\nb", EOS], "x", 4),
        ("a<turn>\n", ["xa", END_OF_TURN, "b", EOS], "xab", 5),
        ("b</s>", ["ab", EOS], "a", 3),
        ("turn", ["a", END_OF_TURN, "b", EOS], "ab", 4),
    ],
)
def test_a_stop_string_with_a_special_token(model_folder, answer_with, stop, parts, text, length):
    llm = LLM(model_folder("llama"))
    answer_with(llm, *parts)
    [answer] = llm.generate([[BOS]], SamplingParams(stop=stop))
    assert (answer.text, len(answer.token_ids), answer.finish_reason) == (text, length, "stop")


@pytest.mark.parametrize("end", [END_OF_TURN, 260, EOS])
def test_any_eos_stops_unless_ignored(tmp_path, answer_with, end):
    folder = tiny_models.write("llama", tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [260, END_OF_TURN]}))
    llm = LLM(folder)
    tokens = answer_with(llm, "a", end, "bc")
    [stopped] = llm.generate([[BOS]])
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("a", tokens[:2], "stop")
    [whole] = llm.generate([[BOS]], SamplingParams(4, ignore_eos=True))
    assert (whole.text, whole.token_ids, whole.finish_reason) == ("abc", tokens, "length")
    [chosen] = llm.generate([[BOS]], SamplingParams(ignore_eos=True, stop_token_ids=[tokens[3]]))
    assert (chosen.text, chosen.finish_reason) == ("ab", "stop")


def test_chat_ids_equal_transformers(model_folder):
    llm = LLM(model_folder("llama"))
    answer = llm.chat(CHAT, tools=tiny_models.CHAT_TOOLS)
    assert answer.prompt_token_ids == tiny_models.expectations()["chat"].tolist()
    assert answer.prompt_token_ids.count(BOS) == 1
    assert "天气" in llm.tokenizer.decode(answer.prompt_token_ids)
    assert "".join(llm.stream(CHAT, tools=tiny_models.CHAT_TOOLS)) == answer.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_a_template_is_sandboxed_and_its_errors_are_clear(source, message):
    with pytest.raises(ValueError, match=message):
        ChatTemplate(source, {}).render(CHAT)


@pytest.mark.parametrize(
    "messages", ["hi", [], ["hi"], [{"content": "hi"}], [{"role": "user", "content": 3}]]
)
def test_malformed_messages(model_folder, messages):
    with pytest.raises(ValueError, match="messages"):
        LLM(model_folder("llama")).chat(messages)


def test_a_huge_prompt_is_refused_after_a_small_part_of_it(tmp_path, monkeypatch):
    llm = LLM(tiny_models.write("llama", tmp_path, config={"max_position_embeddings": 131072}))
    encode, lengths = llm.tokenizer.backend.encode, []
    monkeypatch.setattr(
        llm.tokenizer.backend, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    for call in (llm.generate, lambda text: llm.chat([{"role": "user", "content": text}])):
        with pytest.raises(ValueError, match="allows 131072 tokens"):
            call("7" * 4_000_000)
    assert sum(lengths) < 2 * 200_000 and max(lengths) < 100_000
    assert not llm.tokenizer.surely_exceeds("7" * 131072, 131072)
