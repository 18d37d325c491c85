"""Which of Ollama's templates a GGUF file's own can stand in for."""

import pytest

from backends.chat.templates.go.comparison import lost_from_template

JINJA = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + eos_token }}"
    "{% endfor %}<|im_start|>assistant\n"
)
TRANSLATION = """
{{- if or .System .Tools }}<|im_start|>system
{{ .System }}
{{- if .Tools }}You may call {{ range .Tools }}{{ . }}{{ end }} Use JSON{{ end }}<|im_end|>
{{ end }}
{{- range .Messages }}
{{- if eq .Role "tool" }}<result>{{ .Content }}</result>
{{- else }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>{{ end }}
{{- end }}<|im_start|>assistant
"""


def test_a_translation_may_word_its_tools_differently():
    assert lost_from_template(TRANSLATION, JINJA, "<|im_end|>") is None


@pytest.mark.parametrize(
    ("template", "loss"),
    [
        (TRANSLATION + "Arr, matey!", "'arr matey'"),
        (TRANSLATION.replace("{{ .System }}", "Speak French."), "'speak french'"),
        (TRANSLATION.replace("{{ .Role }}", "captain"), "'captain'"),
        ("[INST] {{ .Prompt }} [/INST]", "'inst'"),
        ("{{ .Prompt }}", "marks no turns"),
    ],
)
def test_what_a_modelfile_has_changed_is_named(template, loss):
    assert loss in lost_from_template(template, JINJA, "<|im_end|>")
