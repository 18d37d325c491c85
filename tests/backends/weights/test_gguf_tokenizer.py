"""A GGUF file's vocabulary, templates and ends of turns."""

import json
import subprocess

import gguf
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from backends.contract.errors import StartupError
from backends.offline.verify.corpus import BUILT_IN
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.text.detokenizer import Detokenizer
from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.gguf.tokenizer import gguf_tokenizer
from tests.support.architectures import plain
from tests.support.gguf_parts import llama_cpp
from tests.support.third_party import third_party_file

NORMAL, CONTROL, BYTE = (int(gguf.TokenType[name]) for name in ("NORMAL", "CONTROL", "BYTE"))


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_llama_cpps_tokenizer_vectors(name):
    path = third_party_file(f"gguf-vocab/ggml-vocab-{name}.gguf")
    tokenizer = gguf_tokenizer(read_gguf(path))
    *texts, _ = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(
        texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True
    ):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == list(map(int, line.split())), repr(text)
        decoder = Detokenizer(tokenizer, hidden=frozenset(), starts_text=True)
        assert "".join(map(decoder.push, ids)) == text
    assert tokenizer.encode("", add_special_tokens=True) == ([] if name == "gpt-2" else [1])


def with_pre_tokenizer(name):
    metadata = {"model": "gpt2", "tokens": ["a"], "merges": [], "pre": name}
    return gguf_tokenizer(
        GgufFile("f", {f"tokenizer.ggml.{k}": v for k, v in metadata.items()}, {})
    )


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("llama-bpe", "I|'M| |123|45| $|x|.\n"),
        ("smaug-bpe", "I|'M| |123|45| $|x|.\n"),
        ("glm4", "I|'M| |123|45| $|x|.\n"),
        ("deepseek-v3", "I|'M| |123|45| $|x|(y|.\n|你好|é"),
        ("qwen2", "I|'M| |1|2|3|4|5| $|x|.\n"),
        ("qwen35", "I|'M| |1|2|3|4|5| e\u0301x|.\n"),
        ("gpt-4o", "I'M| |123|45| camel|Case| नमस्ते|./\n"),
        ("tekken", "I|'M| |1|2| camel|Case| नमस्ते|./\n"),
        ("smollm", "I|'|M| |1|2|3|4|5| $|x|.|\n"),
        ("gpt-2", "I|'|M| 12345| $|x|.|\n"),
        ("default", "I|'|M| |123|45| |$|x|.|\n"),
    ],
)
def test_pre_tokenizers(name, pieces):
    text = pieces.replace("|", "")
    spans = with_pre_tokenizer(name).fast.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in spans] == pieces.split("|")


def test_an_unknown_pre_tokenizer_is_named():
    with pytest.raises(StartupError, match="unknown pre-tokenizer 'falcon'"):
        with_pre_tokenizer("falcon")


def test_a_missing_pre_tokenizer_is_refused():
    with pytest.raises(StartupError, match="names no pre-tokenizer"):
        with_pre_tokenizer(None)


def opened(tmp_path, markers, template="", **keys):
    """A model whose vocabulary ends with these tokens, each with its type."""
    file = plain("llama", {f"tokenizer.{key}": value for key, value in keys.items()})
    file.tokens[-1 - len(markers) : -1] = markers
    file.keys["tokenizer.chat_template"] = template
    file.keys["tokenizer.ggml.token_type"] = [markers.get(each, NORMAL) for each in file.tokens]
    return open_source(LocalOptions(str(file.write(tmp_path / "model.gguf"))))


@pytest.mark.parametrize(
    ("markers", "template", "ends"),
    [
        ({"<|end|>": CONTROL, "<|user|>": CONTROL}, "", {"<|end|>"}),
        ({"<end_of_turn>": CONTROL, "</s>": CONTROL}, "", {"<end_of_turn>", "</s>"}),
        ({"<end_of_turn>": NORMAL, "</s>": NORMAL}, "{{ m }}<end_of_turn>", {"<end_of_turn>"}),
        (
            dict.fromkeys(("<|end|>", "<|return|>", "<|call|>"), CONTROL),
            "",
            {"<|return|>", "<|call|>"},
        ),
    ],
    ids=["phi", "control tokens", "html and a marker stored as text", "gpt-oss"],
)
def test_turns_end_at_more_than_the_named_eos(tmp_path, markers, template, ends):
    source = opened(tmp_path, markers, template)
    assert set(map(source.tokenizer.fast.id_to_token, source.eos_ids)) == {*ends, "<|endoftext|>"}


def test_named_templates_are_kept(tmp_path):
    source = opened(tmp_path, {}, "plain", **{"chat_template.tool_use": "tools"})
    assert source.tokenizer.pretrained.chat_template == {"default": "plain", "tool_use": "tools"}


TEXTS = [
    BUILT_IN[:600],
    "I'M don't  they'LL camelCaseWord HTTPServer 1234567 3.14 a/b//\n\n\n  x\t\ty \r\n",
    "你好，世界 ÜBER Straße 🙂🙂 <b>$5</b>   ",
]
USUAL_SPLITS = ("qwen35", "qwen2", "lfm2", "smollm", "glm4", "deepseek-v3", "modern-bert")
WITH_MARKS = "नमस्ते दुनिया สวัสดีชาวโลก e\u0301cole"


def trained_vocabulary(pre):
    """With merges across every boundary, so that a wrong split shows in the ids."""
    fast = Tokenizer(models.BPE())
    if pre == "gemma4":
        fast.normalizer = normalizers.Replace(" ", "\u2581")
        fast.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
        first = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        fast.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        first = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=900, max_token_length=8, show_progress=False, **first)
    fast.train_from_iterator([TEXTS[0], *[*TEXTS[1:], WITH_MARKS] * 5], trainer)
    model = json.loads(fast.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, model["merges"]))


@pytest.mark.slow
@pytest.mark.parametrize("pre", [*USUAL_SPLITS, "gpt-4o", "tekken", "gemma4"])
def test_text_is_split_as_llama_cpp_splits_it(tmp_path, pre):
    program, file = llama_cpp("llama-tokenize"), plain("llama")
    file.tokens, merges = trained_vocabulary(pre)
    file.keys |= {"tokenizer.ggml.pre": pre, "tokenizer.ggml.merges": merges}
    if pre == "gemma4":
        file.keys["tokenizer.ggml.model"] = pre
        file.keys["tokenizer.ggml.token_type"] = [BYTE] * 256 + [NORMAL] * (len(file.tokens) - 256)
    file.tokens.append("<|endoftext|>")
    file.keys.get("tokenizer.ggml.token_type", []).append(CONTROL)
    tokenizer = gguf_tokenizer(read_gguf(path := file.write(tmp_path / "model.gguf")))
    # For these two, llama.cpp cuts words at combining marks, which the models' own rules do not.
    for text in [*TEXTS, "Ωmega ☂", *([] if pre in ("gpt-4o", "tekken") else [WITH_MARKS])]:
        command = [program, "--model", path, "--stdin", "--ids", "--no-bos", "--no-escape"]
        theirs = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == json.loads(theirs.stdout), text
        decoder = Detokenizer(tokenizer, hidden=frozenset(), starts_text=True)
        assert "".join(map(decoder.push, ids)) == text
