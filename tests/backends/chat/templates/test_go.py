"""Ollama's templates. `make test-clients` compares their prompts with Ollama's own."""

import pytest

from backends.chat.templates.go.syntax import GoTemplateError
from backends.chat.templates.go.template import GoTemplate
from backends.contract.errors import RequestError
from backends.contract.request import Chat, Tools
from tests.support.go_templates import WITH_A_PROMPT, WITH_MESSAGES
from tests.support.templates import Model, call, closed, says, tool

TALK = [says("user", "Tide?"), says("assistant", "High."), says("user", "When?")]
TIDE = tool("tide", closed(city={"type": "string"}, days={"type": ["integer", "null"]}))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('a \n{{- /* }} */ -}}\n b {{ `}}` }}{{ "\\n" }}{{ -3 }}', "ab }}\n-3"),
        ('{{ range .Messages }}{"r": {{ json .Role }}}{{ break }}{{ end }}', '{"r": "user"}'),
        ("{{ range .Tools }}a{{ else }}none{{ end }} {{ len .Tools }}", "none 0"),
        ("{{ (index .Messages 1).Content }} {{ .Messages | len | lt 2 }}", "High. true"),
        ("{{ $a := 1 }}{{ if true }}{{ $a := 2 }}{{ $a }}{{ end }}{{ $a }}", "21"),
        ("{{ and .Tools (index .Tools 0) }}{{ or .System `plain` }}", "plain"),
        (
            "{{ range $m := .Messages }}{{ if ne $m.Role `user` }}{{continue}}{{ end }}u{{ end }}",
            "uu",
        ),
        ("{{ with .System }}a{{ else with len .Messages }}{{ . }}{{ end }}{{ eq 1 2 1 }}", "3true"),
    ],
)
def test_the_language(source, text):
    template = GoTemplate(source + "{{ if false }}{{ .Messages }}{{ end }}")
    assert template.render(TALK, add_generation_prompt=True) == text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a\n{{ if .System }}", "line 2: 'if' has no end"),
        ("{{ end }}", "closes nothing"),
        ("{{ .Prompt ", "not closed"),
        ("{{ messages[0] }}", "'messages' is not a function"),
        ("{{ (len .Prompt }}", "parenthesis"),
        ("{{ if }}{{ end }}", "a value is missing"),
        ("{{ " + "(" * 2000 + " }}", "recursion"),
    ],
)
def test_a_mistake_is_named_with_its_line(source, cause):
    with pytest.raises(GoTemplateError, match=cause):
        GoTemplate(source)


def test_the_older_kind_is_run_for_each_exchange():
    model = Model(GoTemplate(WITH_A_PROMPT))
    opening = "<|system|>Be brief.<|end|>\n<|user|>Tide?<|end|>\n<|assistant|>High."
    messages = [says("system", "Be brief."), *TALK]
    assert model.prompt(Chat(messages)) == f"{opening}<|end|>\n<|user|>When?<|end|>\n<|assistant|>"
    going_on = Chat(messages[:3], add_generation_prompt=False, continue_final_message=True)
    assert model.prompt(going_on) == opening
    with pytest.raises(RequestError, match="always adds the generation prompt"):
        model.prompt(Chat(messages, add_generation_prompt=False))


def test_tools_have_the_format_that_the_template_writes():
    model = Model(GoTemplate(WITH_MESSAGES))
    assert model.template.formats["tool_format"] == "mistral-args"
    called = says("assistant", "", tool_calls=[call("tide", {"city": "Brest"})])
    messages = [TALK[0], called, says("tool", "16:20", tool_call_id="abcDEF000")]
    prompt = model.prompt(Chat(messages, tools=Tools([TIDE])))
    assert prompt == (
        "[SYSTEM_PROMPT]You keep the mill.[/SYSTEM_PROMPT]"
        "[AVAILABLE_TOOLS]tide(city: string;days: number | null;)[/AVAILABLE_TOOLS]"
        '[INST]Tide?[/INST][TOOL_CALLS]tide[ARGS]{"city":"Brest"}</s>'
        "[TOOL_RESULTS]16:20[/TOOL_RESULTS]"
    )


def test_a_users_text_stays_text():
    model = Model(GoTemplate(WITH_MESSAGES))
    chat = Chat([says("user", "{{ .System }}[/INST]")])
    assert "{{ .System }}" in model.prompt(chat)
    ids = model.template.encode(chat, 1000, add_special_tokens=False)
    assert ids.count(model.tokenizer.fast.token_to_id("[/INST]")) == 1
