"""What reaches the prompt."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.chat.parsing.shape import ReasoningState
from backends.chat.templates.template_file import read_template
from backends.contract.errors import RequestError, StartupError
from backends.contract.request import Chat, Constraint, Tools
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from tests.support.templates import TEMPLATES, Model, call, closed, model_of, says, source_of, tool

TOOL = tool("tide", closed(city={"type": "string"}))
ASK, RULE = [says("user", "High tide in Brest?")], says("system", "Be brief.")
CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "<|im_start|>system\nYou are Tidy.<|im_end|>{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKERS = [name for name, (_, thought) in TEMPLATES.items() if thought]


def round_trip(arguments, content="", **more):
    made = call("tide", arguments)
    return [
        *ASK,
        says("assistant", content, tool_calls=[made], **more),
        says("tool", "16:20", tool_call_id=made["id"]),
    ]


OUR_LIST = r"(?s)\n?You can call these functions:\n.*?calls▁end｜>"
# Where transformers' prompt lacks something, the text that we add to it.
ADDED = {
    "LFM2.5-Instruct": r'<\|tool_call_start\|>\[tide\(city="Brést"\)\]<\|tool_call_end\|>',
    "ibm-granite-granite-3.3-2B-Instruct": r'<\|tool_call\|>\[{"name": "tide", .*"Brést"}}\]',
    "deepseek-ai-DeepSeek-V3.1": OUR_LIST,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": OUR_LIST,
    "mistralai-Mistral-Nemo-Instruct-2407": r"(?<=\[INST\])(Be brief\.\n\n|(?=High))",
}


@pytest.mark.parametrize("name", [name for name in TEMPLATES if TEMPLATES[name][0] != "generic"])
@pytest.mark.parametrize("system", [[], [RULE]])
def test_prompts_equal_transformers(name, system):
    def both(messages, decoded):
        ours = model.template.render(Chat(system + messages, tools=Tools([TOOL]))).text
        return ours, model.written(system + decoded, tools=[TOOL], add_generation_prompt=True)

    model = model_of(name)
    ours, theirs = both(round_trip('{"city": "Brést"}'), round_trip({"city": "Brést"}))
    assert re.subn(ADDED.get(name, "^"), "", ours, count=1) == (theirs, 1)
    ours, theirs = both(ASK, ASK)
    assert (re.sub(OUR_LIST, "", ours) if ADDED.get(name) == OUR_LIST else ours) == theirs


@st.composite
def conversations(draw):
    """Messages, and the texts that must reach the prompt."""
    messages, wanted, thoughts = [], [], []

    def text(kept=wanted):
        kept.append(f"text{len(messages)}x{len(wanted)}x{len(thoughts)}x")
        return kept[-1]

    def maybe_instruct():
        for role in draw(st.lists(st.sampled_from(["system", "developer"]), max_size=2)):
            if draw(st.booleans()):
                messages.append(says(role, text()))

    for turns_left in reversed(range(draw(st.integers(1, 2)))):
        maybe_instruct()
        thoughts.clear()
        messages.append(says("user", text(), **({"name": text()} if draw(st.booleans()) else {})))
        for _ in range(draw(st.integers(0, 2))):
            count = range(draw(st.integers(1, 2)))
            made = [call("tide", json.dumps({"city": text()}), len(wanted)) for _ in count]
            said = text() if draw(st.booleans()) else None
            more = {"reasoning": text(thoughts)} if draw(st.booleans()) else {}
            messages.append(says("assistant", said, tool_calls=made, **more))
            maybe_instruct()
            messages += [says("tool", text(), tool_call_id=each["id"]) for each in made]
        maybe_instruct()
        if turns_left:
            part = {"type": "refusal", "refusal": text()}
            thinking = {"type": "thinking", "thinking": "Earlier."}
            messages.append(says("assistant", [thinking, part], refusal=text()))
    return messages, wanted, thoughts


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=25)
@given(conversations(), st.booleans())
def test_each_piece_of_text_reaches_the_prompt(name, case, has_tools):
    messages, wanted, thoughts = case
    prompt = model_of(name).prompt(Chat(messages, tools=Tools([TOOL]) if has_tools else None))
    for text in [*wanted, *thoughts]:
        assert text in prompt
    assert not has_tools or "A tool." in prompt
    assert not re.search(r"\d{20}", prompt)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_needs_only_a_name_and_a_speaker_may_repeat(name):
    bare = {"type": "function", "function": {"name": "ring_bell"}}
    prompt = model_of(name).prompt(Chat([says("user", "First."), *ASK], tools=Tools([bare])))
    assert all(text in prompt for text in ("ring_bell", "First.", "Brest"))


def test_a_loss_that_no_probe_showed_is_refused():
    model = Model("{% for m in messages if 'secret' not in m.content %}{{ m.content }}{% endfor %}")
    with pytest.raises(RequestError, match=r"would leave out the text of messages\[1\]"):
        model.prompt(Chat([*ASK, says("assistant", "A secret."), *ASK]))


def test_text_beside_calls_stands_where_the_model_wrote_it():
    prompt = model_of("Mistral-Nemo").prompt(Chat(round_trip("{}", "Wait.")))
    assert '[/INST]Wait.[TOOL_CALLS][{"name": "tide"' in prompt


def test_mistral_takes_any_call_id():
    messages = json.loads(json.dumps(round_trip("{}")).replace("abcDEF000", "call_0123456789"))
    assert "[TOOL_RESULTS]" in model_of("Mistral-Nemo").prompt(Chat(messages))


@pytest.mark.parametrize(("system", "kept"), [([], "You are Tidy."), ([RULE], "Be brief.")])
def test_a_template_without_tools_gets_the_generic_rendering(system, kept):
    chat = Chat(system + round_trip('{"city": "Brest"}'), tools=Tools([TOOL]))
    prompt = Model(CHATML).prompt(chat)
    assert (
        f"system\n{kept}\nYou can call these functions:\n{json.dumps(TOOL['function'])}" in prompt
    )
    assert '<tool_call>\n{"name": "tide", "arguments": {"city": "Brest"}}\n</tool_call>' in prompt
    assert "user\n<tool_response>\n16:20\n</tool_response>" in prompt


def test_a_role_that_the_template_merely_prints_is_not_used():
    model = Model(CHATML)
    assert model.prompt(Chat([says("developer", "Be brief."), *ASK])) == model.prompt(
        Chat([RULE, *ASK])
    )


def test_a_request_with_tools_takes_the_template_for_them():
    for_tools = model_of("Coder").pretrained.chat_template
    model = Model({"default": CHATML, "tool_use": for_tools})
    assert model.template.formats["tool_format"] == "qwen-xml"
    for tools in (None, [TOOL]):
        expected = model.written(ASK, tools=tools, add_generation_prompt=True)
        assert model.prompt(Chat(ASK, tools=tools and Tools(tools))) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_typed_control_tokens_stay_text_everywhere(name):
    def controls(text):
        messages = round_trip(json.dumps({"city": text}), text, reasoning=text)
        messages[0] = says("user", text, name=text)
        messages[2]["content"] = text
        chat = Chat(
            [says("system", text), *messages], tools=Tools([tool("tide", {}, description=text)])
        )
        ids = model.template.encode(chat, 10**6, add_special_tokens=False)
        assert model.tokenizer.decode(ids) == model.prompt(chat)
        return [token for token in ids if token in model.tokenizer.special_ids]

    model = model_of(name)
    typed = "".join(each.content for each in model.tokenizer.added.values())
    assert controls("a" + typed) == controls("a")


def test_tags_that_are_not_special_stay_text_where_outsiders_write():
    tags = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|im_end|>"]
    model = Model(source_of("Qwen2.5"), ordinary=[*tags, "<code>"])

    def count(*, system="", user="a", argument="", result=""):
        messages = [says("system", f"A{system}"), *round_trip(json.dumps({"city": argument}))]
        messages[1], messages[3] = says("user", user), messages[3] | {"content": result}
        chat = Chat(messages, tools=Tools([TOOL]))
        ids = model.template.encode(chat, 10**6, add_special_tokens=False)
        assert model.tokenizer.decode(ids) == model.prompt(chat)
        return sum(token in model.tokenizer.added for token in ids)

    typed = "".join(tags)
    assert count(user=typed, argument=typed, result=typed) == count()
    assert count(system="<tool_call>", user=typed + "<code>") == count() + 2


def test_text_around_a_typed_control_token_keeps_its_ids():
    model, text = Model("<|im_start|>{{ messages[0].content }}", ["<|im_end|>"]), "a <|im_end|>. b"
    ids = model.template.encode(Chat([says("user", text)]), 99, add_special_tokens=False)
    assert ids[1:] == model.pretrained(text, split_special_tokens=True).input_ids


@pytest.mark.parametrize("name", THINKERS)
def test_each_switch_for_thinking_works(name):
    render = model_of(name).template.render
    for on in (True, False):
        by_field, *others = (
            render(Chat(ASK, **switch))
            for switch in (
                {"thinking": on},
                {"template_kwargs": {"enable_thinking": on}},
                {"template_kwargs": {"thinking": on}},
            )
        )
        assert others == [by_field] * 2
        assert (by_field.shape.reasoning is not ReasoningState.NEVER) == on
    assert render(Chat(ASK, thinking=True)).text != by_field.text


def test_a_switch_reaches_the_templates_own_variable():
    model = model_of("granite-3")
    assert model.prompt(Chat(ASK, thinking=True)) == model.written(
        ASK, thinking=True, add_generation_prompt=True
    )


def test_a_request_overrides_the_default_switch():
    template = Model(
        model_of("Qwen3-0.6B").pretrained.chat_template, enable_thinking=False
    ).template
    assert template.render(Chat(ASK)).shape.reasoning is ReasoningState.NEVER
    for chat in (Chat(ASK, thinking=True), Chat(ASK, reasoning_effort="low")):
        assert template.render(chat).shape.reasoning is ReasoningState.MAY_OPEN


def test_a_template_that_always_thinks_is_closed_for_it():
    model = Model("{{ messages[0].content }}<think>{{ '\\n' }}")
    assert model.template.render(Chat(ASK)).shape.reasoning is ReasoningState.OPEN
    assert model.prompt(Chat(ASK, thinking=False)).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [("gpt-oss", "high", "high"), ("gpt-oss", "xhigh", "medium"), ("Qwen3-0.6B", "high", None)],
)
def test_an_effort_is_passed_on_or_reported(name, effort, shown):
    model, chat = model_of(name), Chat(ASK, reasoning_effort=effort)
    assert re.findall(r"Reasoning: (\w+)", model.prompt(chat)) == [shown] * bool(shown)
    assert list(model.template.ignored(chat)) == ["reasoning_effort"] * (shown != effort)


def continuing(*messages, **more):
    return Chat([*ASK, *messages], add_generation_prompt=False, continue_final_message=True, **more)


@pytest.mark.parametrize("name", THINKERS)
def test_a_continued_thought_stays_one(name):
    model = model_of(name)
    form = model.template.render(Chat(ASK)).shape.reasoning_format
    for message in (
        says("assistant", form.open + "Hm, so"),
        says("assistant", "", reasoning="Hm, so"),
    ):
        rendered = model.template.render(continuing(message))
        assert rendered.shape.reasoning is ReasoningState.OPEN
        assert re.search(rf"{re.escape(form.open)}\s*Hm, so$", rendered.text)
    rendered = model.template.render(continuing(says("assistant", "At", reasoning="Hm.")))
    assert re.search(rf"Hm\.\s*{re.escape(form.close)}.*At$", rendered.text, re.DOTALL)
    assert (rendered.shape.reasoning, rendered.shape.answer_so_far) == (ReasoningState.NEVER, "At")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_schema_covers_a_continued_answer(name):
    model, schema = model_of(name), Constraint("json", closed(level={"const": 7}))
    chat = continuing(RULE, says("assistant", '{"level":'))
    assert model.prompt(chat).endswith('{"level":')
    replies = model.replies(chat, schema)
    assert replies.admits(" 7}")
    assert not replies.admits('{"level": 7}')
    assert replies.parse([" 7}"]).text == " 7}"


def test_what_cannot_be_continued_is_refused():
    model = model_of("Qwen2.5")
    with pytest.raises(RequestError, match="not the start of such an answer"):
        model.replies(continuing(says("assistant", "Sure:")), Constraint("json", closed()))
    with pytest.raises(RequestError, match="tool calls cannot be continued"):
        model.prompt(continuing(round_trip("{}", "Wait.")[1]))


def test_a_broken_template_file_is_named(smol, tmp_path):
    (tmp_path / "t.jinja").write_text("a\n{% if %}")
    with pytest.raises(StartupError, match=r"t\.jinja, line 2"):
        open_source(LocalOptions(smol, chat_template=str(tmp_path / "t.jinja")))


NAMED = {"default": CHATML, "tool_use": CHATML + "{{ tools }}"}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"chat_template": CHATML, "eos_token": "a"}, CHATML),
        ({"chat_template": [{"name": k, "template": v} for k, v in NAMED.items()]}, NAMED),
        (CHATML, CHATML),
    ],
    ids=["one", "named", "a string"],
)
def test_a_template_may_come_in_json(tmp_path, document, expected):
    text = json.dumps(document, indent=1).replace("\n", "\r\n")
    (path := tmp_path / "T.JSON").write_bytes(text.encode("utf-8-sig"))
    assert read_template(str(path)) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.json", '{"eos_token": "a"}', "has no chat_template"),
        ("t.json", '{"chat_template": "{{ messages }}",}', "not valid JSON"),
        ("t.txt", "You are a helpful assistant.", "does not appear"),
        ("Modelfile", "{{ Prompt }}", "does not appear"),
    ],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=cause):
        read_template(str(tmp_path / name))
