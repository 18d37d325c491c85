"""Requests within the limits that cost a server as much as they can."""

from tests.support.server import TEXT


def constrained(**constraint):
    return {"prompt": "Say:", "max_tokens": 3, "seed": 1, "structured_outputs": constraint}


def chain_of_references(links):
    chain = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(links)}
    return {"$ref": "#/$defs/0", "$defs": chain | {str(links): {"type": "integer"}}}


def chain_of_rules(links, rule="r{0}: r{1}\n", first="start: r0\n", last='r{0}: "b"'):
    return first + "".join(rule.format(n, n + 1) for n in range(links)) + last.format(links)


DEEP_GRAMMARS = {
    "references": constrained(json=chain_of_references(6000)),
    "rules": constrained(grammar=chain_of_rules(15000)),
    "terminals": constrained(
        grammar=chain_of_rules(15000, "T{0}: T{1}\n", "start: T0\n", 'T{0}: "b"')
    ),
    "groups": constrained(grammar="root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000),
    "regex": constrained(regex="(" * 50_000 + "a" + ")" * 50_000),
    "text": constrained(json='{"items":' * 900 + "{}" + "}" * 900),
}
SLOW_TO_COMPILE = constrained(
    grammar=chain_of_rules(7000, 'r{0} ::= "a" r{1}\n', "root ::= r0\n", 'r{0} ::= "b"')
)
SLOW_TO_FOLLOW = constrained(grammar="start: x\nx: x x | x x x | /./ | ") | {"n": 32}
MANY_CHOICES = {"prompt": "Once", "n": 128, "max_tokens": 1500, "ignore_eos": True}
MANY_SCORES = {
    "input_ids": list(range(1000, 1100)),
    "stream": True,
    "return_logprob": True,
    "logprob_start_len": 0,
    "token_ids_logprob": list(range(1024)),
    "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True},
}
LONG_LISTS = [
    (TEXT, {"prompt": "a", "stop": [0] * 400_000}),
    (TEXT, {"prompt": [[]] * 200_000}),
    ("/detokenize", {"tokens": ["a"] * 200_000}),
    ("/generate", {"text": "a", "logprob_start_len": ["a"] * 200_000}),
]
