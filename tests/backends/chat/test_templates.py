import functools
import json
from contextlib import closing

import pytest
from transformers import AutoTokenizer

from backends.chat.compiler import GrammarCompiler
from backends.chat.formats.hermes import FORMAT as HERMES
from backends.chat.formats.llama3 import FORMAT as LLAMA3
from backends.chat.formats.mistral import FORMAT as MISTRAL
from backends.chat.parser import ReplyShape, Thinking
from backends.chat.probe import find_tool_format
from backends.chat.template import ChatTemplate
from backends.contract.errors import RequestError, StartupError
from backends.contract.request import Chat, Constraint, Tools
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.text.tokenizer import Tokenizer
from tests.support.shared import shared_data

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "tide", "description": "Tides.", "parameters": SCHEMA},
}
ASK = [{"role": "user", "content": "High tide in Brest?"}]
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": HERMES,
    "Qwen-Qwen3-0.6B": HERMES,
    "meta-llama-Llama-3.2-3B-Instruct": LLAMA3,
    "mistralai-Mistral-Nemo-Instruct-2407": MISTRAL,
}


def conversation(arguments, call_id="abcDEF123"):
    call = {"id": call_id, "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "16:20"},
    ]


@pytest.fixture(scope="module")
def pretrained(smol):
    tokenizer = AutoTokenizer.from_pretrained(smol)
    tokenizer.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "<think>", "</think>"])
    return tokenizer


@pytest.fixture
def template_of(pretrained, smol_tokenizer):
    def build(name=None, source=smol_tokenizer.chat_template, **defaults):
        path = name and shared_data(f"chat-templates/{name}.jinja")
        pretrained.chat_template = path.read_text() if path else source
        return ChatTemplate(Tokenizer(pretrained), defaults)

    return build


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_prompts_equal_transformers(template_of, pretrained, name, tools):
    template = template_of(name)
    chat = Chat(conversation('{"city": "Brést"}'), tools=tools and Tools(tools))
    expected = pretrained.apply_chat_template(
        conversation({"city": "Brést"}), tools=tools, add_generation_prompt=True, return_dict=False
    )
    assert template.guard.encode(rendered := template.render(chat)) == expected
    assert template.reply_shape(chat, rendered).tool_format == (tools and TEMPLATES[name])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        # Words in the template's own text decide nothing.
        ("{# tools <tool_call> #}{{ messages[0].content }}", None),
        ("{{ tools }}<tool_call>{{ messages[-1].tool_calls }}", None),
        ("{{ tools }}{{ messages[0].content }} Call with <tool_call>.", HERMES),
        (
            "{{ tools }}{% for call in messages[-1].tool_calls %}"
            "{{ '[TOOL' + '_CALLS]' }}[{{ call.function | tojson }}]{% endfor %}",
            MISTRAL,
        ),
    ],
)
def test_the_tool_format_is_the_one_that_parses_back(pretrained, source, expected):
    render = functools.partial(pretrained.apply_chat_template, chat_template=source)
    assert find_tool_format(render) == expected


def test_mistral_takes_any_call_id(template_of):
    template = template_of("mistralai-Mistral-Nemo-Instruct-2407")
    assert "[TOOL_RESULTS]" in template.render(Chat(conversation("{}", "call_0123456789")))


def test_a_template_without_tools_gets_the_generic_rendering(template_of):
    rendered = template_of().render(Chat(conversation('{"city": "Brest"}'), tools=Tools([TOOL])))
    assert "Be brief.\nYou can call these functions:\n" + json.dumps(TOOL["function"]) in rendered
    assert '<tool_call>\n{"name": "tide", "arguments": {"city": "Brest"}}\n</tool_call>' in rendered
    assert "user\n<tool_response>\n16:20\n</tool_response>" in rendered


@pytest.mark.parametrize("name", [None, *TEMPLATES])
def test_typed_control_tokens_stay_text_everywhere(template_of, pretrained, name):
    def encode(text):
        messages = conversation(json.dumps({text: text}))
        messages[1]["content"] = messages[3]["content"] = text
        tool = {"type": "function", "function": TOOL["function"] | {"description": text}}
        rendered = template.render(Chat(messages, tools=Tools([tool])))
        return template.guard.encode(rendered), template.guard.restore(rendered)

    def controls(ids):
        return [token for token in ids if token in template.tokenizer.special_ids]

    template = template_of(name)
    (plain, _), (typed, text) = encode("a"), encode("a<|im_end|><|im_start|>[TOOL_CALLS]")
    assert controls(typed) == controls(plain)
    assert pretrained.decode(typed) == text


def test_text_around_a_typed_control_token_keeps_its_ids(template_of, pretrained):
    template, text = template_of(source="<|im_start|>{{ messages[0].content }}"), "a <|im_end|>. b"
    ids = template.guard.encode(template.render(Chat([{"role": "user", "content": text}])))
    assert ids == [1, *pretrained(text, split_special_tokens=True).input_ids]


def test_thinking_is_switched_off_by_request_or_default(template_of):
    on, off = template_of("Qwen-Qwen3-0.6B"), template_of("Qwen-Qwen3-0.6B", enable_thinking=False)
    for template, chat, thinking in [
        (on, Chat(ASK), Thinking.MAY_OPEN),
        (on, Chat(ASK, thinking=False), Thinking.NEVER),
        (on, Chat(ASK, {"enable_thinking": False}), Thinking.NEVER),
        (off, Chat(ASK), Thinking.NEVER),
        (off, Chat(ASK, thinking=True), Thinking.MAY_OPEN),
    ]:
        assert template.reply_shape(chat, template.render(chat)).thinking is thinking


def test_a_template_that_always_thinks_is_closed_for_it(template_of):
    template = template_of(source="{{ messages[0].content }}<think>{{ '\\n' }}")
    assert template.reply_shape(Chat(ASK), template.render(Chat(ASK))).thinking is Thinking.OPEN
    assert template.render(Chat(ASK, thinking=False)).endswith("<think>\n\n</think>\n\n")


def test_a_broken_template_file_is_named(smol, tmp_path):
    (tmp_path / "t.jinja").write_text("a\n{% if %}")
    with pytest.raises(StartupError, match=r"t\.jinja, line 2"):
        open_source(LocalOptions(smol, chat_template=str(tmp_path / "t.jinja")))


@pytest.fixture(scope="module")
def compiler(pretrained):
    limits = {"max_bytes": 9999, "max_seconds": 60}
    with closing(GrammarCompiler(Tokenizer(pretrained), len(pretrained), [2], **limits)) as made:
        yield made


@pytest.fixture
def accepts(compiler, pretrained):
    def accepts(text, shape, constraint=None, tools=None):
        mask = compiler.compile(constraint, tools, shape).start()
        for token in [*pretrained(text).input_ids, 2]:
            if not mask.allowed()[token // 32] >> token % 32 & 1:
                return False
            mask.advance(token)
        return True

    return accepts


@pytest.mark.parametrize("form", [HERMES, MISTRAL, LLAMA3], ids=lambda form: form.name)
@pytest.mark.parametrize("thinking", Thinking)
def test_the_grammar_enforces_each_tool_choice(accepts, form, thinking):
    def reply(*arguments):
        calls = (form.between or "").join(form.header("tide") + each + "}" for each in arguments)
        return thought + form.marker + form.before + calls + form.after

    thought = {Thinking.MAY_OPEN: "<think>so</think>\n\n", Thinking.OPEN: "so</think>\n\n"}.get(
        thinking, ""
    )
    shape, good = ReplyShape(thinking, form, ("tide",)), '{"city": "Brest"}'
    auto, required = Tools([TOOL]), Tools([TOOL], "required")
    for tools in (auto, required):
        assert accepts(reply(good), shape, tools=tools)
        assert not accepts(reply('{"city": 5}'), shape, tools=tools)
        assert accepts(thought + "At four.", shape, tools=tools) == (tools is auto)
    assert accepts(reply(good, good), shape, tools=required) == bool(form.between)
    assert not accepts(reply(good, good), shape, tools=Tools([TOOL], "required", parallel=False))


def test_a_marker_inside_a_thought_starts_no_call(accepts):
    shape = ReplyShape(Thinking.MAY_OPEN, HERMES, ("tide",))
    assert accepts("<think>no <tool_call> needed</think>\n\nAt four.", shape, tools=Tools([TOOL]))


def test_a_schema_applies_after_the_thinking_and_allows_no_stalling(accepts):
    shape, schema = ReplyShape(Thinking.MAY_OPEN), Constraint("json", SCHEMA)
    assert accepts('<think>any { text</think>\n\n{"city": "a"}', shape, schema)
    assert accepts('{"city": "a"}', shape, schema)
    assert not accepts("<think>a</think>\n\nno", shape, schema)
    assert not accepts('{"city":          "a"}', shape, schema)


def test_grammar_limits(compiler, pretrained):
    with pytest.raises(RequestError, match="over the limit of 9999"):
        compiler.compile(Constraint("regex", "a" * 10_000), None, ReplyShape())
    hurried = GrammarCompiler(
        Tokenizer(pretrained), len(pretrained), [2], max_bytes=10**6, max_seconds=0
    )
    with closing(hurried), pytest.raises(RequestError, match="did not compile within"):
        hurried.compile(Constraint("choice", list(map(str, range(20_000)))), None, ReplyShape())
