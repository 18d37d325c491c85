"""Questions, and transformers' decision pipeline as the oracle for their answers."""

TICKET = "I was charged twice for my order, and I want my money back today!"
QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
    "spam": {
        "type": "noul",
        "instructions": "Is this spam?",
        "criteria": {"true": "An advertisement", "false": "A real request"},
    },
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "criteria": {"technical": "Software errors", "billing": "Payments", "other": None},
    },
    "urgency": {
        "type": "score",
        "instructions": "How urgent is it?",
        "criteria": ["It can wait", "This week", "Today"],
    },
}
# Our wording, as the manual gives it.
_WORDING = """{{ state if state is string else state | tojson }}

Question: {{ question.instructions }}
{% for option in question.options %}
{% set label, text = question.labels[loop.index0], question.descriptions[loop.index0] %}
{% if question.type == "score" %}{{ label }}. {{ text }}
{% elif question.type == "choice" %}{{ label }}. {{ option ~ (": " ~ text if text else "") }}
{% elif text %}{{ label }}: {{ text }}
{% endif %}
{% endfor %}
{{ "Answer Yes or No." if question.type == "noul" else "Answer with only the label of the best option." }}"""  # noqa: E501


def reference_pipeline(folder, model=None):
    """It has the folder's own decision settings if there are any, and otherwise our prompt."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
    from transformers.decision import DecisionConfig

    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = DecisionConfig.from_pretrained(folder)
    if config.chat_template is None:
        chat = [{"role": "user", "content": "WORDING"}]
        frame = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        # Jinja drops a template's last line break.
        config.chat_template = frame.replace("WORDING", _WORDING) + "<|mark|>"
    model = model or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return pipeline("decision", model=model, tokenizer=tokenizer, decision_config=config)


def numbers_in(value):
    """All numbers of some answers, by their paths."""
    if isinstance(value, dict):
        return {
            (key, *path): number
            for key, item in value.items()
            for path, number in numbers_in(item).items()
        }
    return {(): value} if isinstance(value, float) else {}


def largest_difference(answers, wanted):
    ours, theirs = numbers_in(answers), numbers_in(wanted)
    assert ours.keys() == theirs.keys()
    return max(abs(ours[path] - theirs[path]) for path in ours)
