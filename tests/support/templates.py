"""Real chat templates, each on a small tokenizer that has its markers as special tokens."""

import functools
import json
import re
from dataclasses import replace

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from backends.chat.grammars import worker
from backends.chat.grammars.compiler import vocabulary_of
from backends.chat.grammars.worker import Advance, Compile
from backends.chat.parsing.parameters import Parameters
from backends.chat.parsing.parser import ReplyParser
from backends.chat.templates.template import ChatTemplate
from backends.contract.output import Delta, join_deltas
from backends.text.tokenizer import Tokenizer
from tests.support.third_party import third_party_file

# Each with its formats for calls and for thoughts.
TEMPLATES = {
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ("cohere", "cohere"),
    "GLM-4.7-Flash": ("glm", "think"),
    "LFM2.5-Instruct": ("lfm2", "think"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral-args", None),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", "think"),
    "Qwen3-Coder": ("qwen-xml", None),
    "Qwen3.5-4B": ("qwen-xml", "think"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek", "think"),
    "google-gemma-2-2b-it": ("generic", None),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", "granite"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", None),
    "microsoft-Phi-3.5-mini-instruct": ("generic", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral-args", "mistral"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "openai-gpt-oss-120b": ("harmony", "harmony"),
    "unsloth-Apriel-1.5": ("apriel", "apriel"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral-args", None),
    "ByteDance-Seed-OSS": ("seed", "seed"),
    "GLM-4.6": ("glm-4.5", "think"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-v3", "think"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", "think"),
    "deepseek-ai-DeepSeek-V4": ("deepseek-v4", "think"),
    "LFM3": ("qwen-xml", "think"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen-xml", "think"),
    "NVIDIA-Nemotron-Nano-v2": ("nemotron", "think"),
    "ibm-granite-granite-4.0": ("hermes", None),
}
_MARKER = re.compile(
    r'<[|｜][\w▁"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_calls?|arg_key|arg_value)>'
)
# Those that a model has, though its template never writes them.
_UNWRITTEN = {
    "LFM2": ["<|tool_call_start|>", "<|tool_call_end|>", "<think>"],
    "gpt-oss": ["<|constrain|>"],
    "Llama": ["<|python_tag|>"],
    "DeepSeek-V3.2": ["｜DSML｜"],
    "DeepSeek-V4": ["｜DSML｜"],
    "Seed": ["<seed:think>", "</seed:think>", "<seed:tool_call>", "</seed:tool_call>"],
}
EOS = "</s>"
_WORDS = (
    '{"name": "tide", "arguments": {"city": "Brest", "days": [1, 2]}}, '
    "<function=tide>\n<parameter=city>\nthe thought\n</parameter>\n\n to=functions.tide json "
    "assistant commentary analysis final call:tide true null None (a='b')]"
)


def source_of(name):
    [name] = [each for each in TEMPLATES if name in each]
    return third_party_file(f"chat-templates/{name}.jinja").read_text()


@functools.cache
def _vocabulary():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = byte_level(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    settings = {"initial_alphabet": byte_level.alphabet(), "show_progress": False}
    made.train_from_iterator([_WORDS], tokenizers.trainers.BpeTrainer(**settings))
    return made.to_str()


class Model:
    """All of a chat model but its weights. Its grammars run in this process."""

    def __init__(self, source, markers=(), *, ordinary=(), response_template=None, **defaults):
        """The `ordinary` tokens are added ones that are not special."""
        fast = tokenizers.Tokenizer.from_str(_vocabulary())
        fast.add_special_tokens(sorted({*_MARKER.findall(str(source)), *markers} - {*ordinary}))
        fast.add_tokens(list(ordinary))
        self.pretrained = PreTrainedTokenizerFast(
            tokenizer_object=fast,
            bos_token="<s>",
            eos_token=EOS,
            response_template=response_template,
        )
        self.pretrained.chat_template = source
        self.tokenizer = Tokenizer(self.pretrained)
        self.template = ChatTemplate(self.tokenizer, defaults)

    def prompt(self, chat):
        return self.template.guard.restore(self.template.render(chat).text)

    def written(self, messages, **variables):
        """By transformers alone."""
        return self.pretrained.apply_chat_template(messages, tokenize=False, **variables)

    @functools.cached_property
    def vocabulary(self):
        ends = [self.pretrained.eos_token_id]
        return vocabulary_of(self.tokenizer, self.tokenizer.size, ends, self.template.marker_ids)

    def replies(self, chat, constraint=None, form=None):
        """With `form`, calls have that format whatever the template says."""
        shape = self.template.render(chat).shape
        shape = replace(shape, tool_format=form or shape.tool_format)
        return Replies(self, shape, constraint, chat.tools)


class Replies:
    """The grammar and the parser for replies to one chat."""

    def __init__(self, model, shape, constraint, tools):
        self._model, self._sequences = model, 0
        source = json.dumps([each and vars(each) for each in (constraint, tools)])
        self.ask = worker.prepare(model.vocabulary)
        findings, _, self.first_mask = self.ask(Compile(source, shape, "tools")).partition(b"\n")
        self.relaxed, kinds = json.loads(findings)
        tools = {name: Parameters.from_json(each) for name, each in kinds.items()}
        self.shape = replace(shape, tools=tools, is_constrained=constraint is not None)

    def admits(self, text):
        mask, self._sequences = self.first_mask, self._sequences + 1
        for token in self._model.tokenizer.encode(text + EOS, add_special_tokens=False):
            if not mask[token // 8] >> token % 8 & 1:
                return False
            if token != self._model.pretrained.eos_token_id:
                mask = self.ask(Advance(self._sequences, [token], []))
        return True

    def admits_in_any_tokens(self, text):
        """Where text is forced, llguidance allows only its own choice of tokens."""
        tokens, rest = self._model.vocabulary.tokens, text.encode()
        mask, self._sequences = self.first_mask, self._sequences + 1
        while rest:
            fitting = [each for each in _allowed(mask) if rest.startswith(tokens[each])]
            if not fitting:
                return False
            token = max(fitting, key=lambda each: len(tokens[each]))
            rest = rest.removeprefix(tokens[token])
            mask = self.ask(Advance(self._sequences, [token], []))
        return self._model.pretrained.eos_token_id in _allowed(mask)

    def sampled(self, random, most=400):
        """A reply of random allowed tokens, or None if it is longer. Markers are likely."""
        ids, _ = self.sampled_with_masks(random, most)
        return self._model.tokenizer.spell(ids).decode() if len(ids) < most else None

    def sampled_with_masks(self, random, most):
        """Up to `most` such tokens, and the mask before each and after the last."""
        self._sequences += 1
        ids = []
        masks = [self.first_mask]
        while len(ids) < most:
            allowed = _allowed(masks[-1])
            weights = [60 if each in self._closing else 1 for each in allowed]
            [token] = random.choices(allowed, weights)
            if token == self._model.pretrained.eos_token_id:
                break
            ids.append(token)
            masks.append(self.ask(Advance(self._sequences, [token], [])))
        return ids, masks

    @functools.cached_property
    def _closing(self):
        tokenizer = self._model.tokenizer
        return {*tokenizer.special_ids, *map(tokenizer.fast.token_to_id, "\"'}]),:")}

    def parse(self, pieces):
        return parse(self.shape, pieces)[0]


def _allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def parse(shape, pieces):
    parser, deltas = ReplyParser(shape), []
    for index, piece in enumerate([*pieces, ""]):
        deltas.append(Delta())
        parser.push(piece, deltas[-1], last=index == len(pieces))
    return join_deltas(deltas), parser.made_whole_calls


def calls_in(message):
    return [(call.name, json.loads(call.arguments)) for call in message.tool_calls]


@functools.cache
def model_of(name):
    """Any part of a real template's name will do."""
    markers = [token for word, tokens in _UNWRITTEN.items() if word in name for token in tokens]
    return Model(source_of(name), markers)


@functools.cache
def model_for(form):
    """One that has a format's markers, and no template of its own."""
    return Model("{{ messages | tojson }}", ordinary=_MARKER.findall(" ".join(form.texts)))


def tool(name, parameters, **more):
    function = {"name": name, "description": "A tool.", "parameters": parameters, **more}
    return {"type": "function", "function": function}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def call(name, arguments, number=0):
    function = {"name": name, "arguments": arguments}
    return {"id": f"abcDEF{number:03}", "type": "function", "function": function}


def says(role, content, **more):
    return {"role": role, "content": content, **more}
