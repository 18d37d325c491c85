"""Replies that a mask or the parser could turn into something else, each with its right value."""

import itertools
import json
import random
from decimal import Decimal

import pytest

from backends.chat.formats.families import TOOL_FORMATS
from backends.chat.formats.notation import Tags
from backends.chat.parsing.parser import ReplyParser
from backends.contract.output import Delta
from backends.contract.request import Chat, Constraint, Tools
from tests.support.marks import slow
from tests.support.templates import call, calls_in, closed, model_for, model_of, says, tool

ASK = [says("user", "Go on.")]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SAVE = tool("save", closed(body=TEXT, path=TEXT, mode=WHOLE) | {"required": ["body", "path"]})
NAMED = {form.name: form for form in TOOL_FORMATS}
TAGGED = [form.name for form in TOOL_FORMATS if isinstance(form.arguments, Tags)]
# One for each way of writing arguments.
NOTATIONS = ["hermes", "qwen-xml", "gemma4", "lfm2"]


class Offer:
    """Some tools, on offer in one format."""

    def __init__(self, name, *tools):
        self.form = NAMED[name]
        chat = Chat(ASK, tools=Tools(tools or [SAVE]))
        self.replies = model_for(self.form).replies(chat, form=self.form)

    def written(self, arguments, name="save"):
        return self.form.write([call(name, arguments)])

    def admits(self, arguments):
        return self.replies.admits_in_any_tokens(self.written(arguments))

    def outcome(self, reply):
        assert self.replies.admits_in_any_tokens(reply)
        return outcome(self.replies, reply)


def outcome(replies, reply):
    parsed = replies.parse([reply])
    assert parsed == replies.parse(list(reply))
    return list(filter(None, [parsed.reasoning, parsed.text, *calls_in(parsed)]))


def answers(schema):
    return model_of("Qwen2.5").replies(Chat(ASK), Constraint("json", schema))


@pytest.mark.parametrize(
    "schema",
    [TEXT, {"pattern": "^M.+n$"}, {"pattern": r"^[\p{L}/]+$"}, {"enum": ["München/Isar", "Mainz"]}],
    ids=str,
)
def test_any_string_may_have_escapes(schema):
    admits = answers(closed(größe=schema | {"maxLength": 12})).admits_in_any_tokens
    is_free = "enum" not in schema
    assert admits(r'{"gr\u00F6\u00dfe": "M\u00fcnchen\/Isa%s"}' % ("n" if is_free else "r"))
    assert not admits(r'{"größe": "M\u00fcnchen\/Isarn"}')
    assert not admits(r'{"größe": "M\ud800n"}')


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("pattern", "good", "wrong"),
    [
        ("^a|b$", ["ax", "xb"], ["xa", "bx"]),
        ("(^a$)|(^b+$)", ["a", "bb"], ["ab", "xa"]),
        ("(^|/)src(/|$)", ["src", "a/src/b"], ["asrc", "srcs"]),
        ("^(?i)ab$", ["aB"], ["ac", "xab"]),
        (r"^[\]\d-]{2}\.$", ["]1.", "--."], ["]1x", "٣٣."]),
    ],
)
def test_a_pattern_is_searched_for(name, pattern, good, wrong):
    offer = Offer(name, tool("save", closed(a=TEXT | {"pattern": pattern}), strict=True))
    assert [each for each in good + wrong if offer.admits({"a": each})] == good


def test_an_escape_takes_no_key_past_its_schema():
    admits = answers({"properties": {"a": WHOLE}}).admits_in_any_tokens
    assert admits(r'{"\u0062": "x"}')
    assert not admits(r'{"\u0061": "x"}')


@pytest.mark.parametrize("seed", range(25))
def test_a_number_passes_if_and_only_if_it_is_within_its_bounds(seed):
    draw = random.Random(seed)
    values = [0, 1, -1, 9, 10, 0.5, -0.25, 0.09, 1e-5, 2.5e-7, 199, 1000, -1000.5, 1e15]
    low, high = sorted(draw.sample(values, 2))
    keywords = (
        draw.choice(["minimum", "exclusiveMinimum"]),
        draw.choice(["maximum", "exclusiveMaximum"]),
    )
    bounds = dict(draw.sample(list(zip(keywords, (low, high), strict=True)), draw.choice([1, 2])))
    admits = answers({"type": "number"} | bounds).admits_in_any_tokens
    for value in values:
        fits = bounds.get("minimum", value) <= value <= bounds.get("maximum", value)
        fits &= bounds.get("exclusiveMinimum", -1e99) < value < bounds.get("exclusiveMaximum", 1e99)
        exact = Decimal(repr(value))
        for text in {json.dumps(value), f"{exact:f}", f"{exact:e}" if value else "0.0"}:
            assert admits(text) == fits, (bounds, text)


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_date_must_exist(name):
    offer = Offer(name, tool("save", closed(day=TEXT | {"format": "date"}), strict=True))
    days = ["2024-02-29", "2000-02-29", "2031-04-30", "2031-04-31", "2031-02-29", "1900-02-29"]
    assert [each for each in days if offer.admits({"day": each})] == days[:3]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("count", [30, 64])
def test_many_arguments_come_in_any_order_and_each_once(name, count):
    keys = [f"k{number}" for number in range(count)]
    offer = Offer(
        name, tool("save", closed(**dict.fromkeys(keys, WHOLE)) | {"required": keys[::3]})
    )
    shuffled = dict.fromkeys(random.Random(0).sample(keys, count), 1)
    assert offer.outcome(offer.written(shuffled)) == [("save", shuffled)]
    assert not offer.admits({key: 1 for key in shuffled if key != "k3"})
    assert not offer.replies.admits_in_any_tokens(offer.written(shuffled).replace("k29", "k28"))


def test_more_arguments_than_bits_are_still_required():
    keys = [f"k{number}" for number in range(90)]
    offer = Offer(
        "hermes", tool("save", closed(**dict.fromkeys(keys, WHOLE)) | {"required": keys[:70]})
    )
    assert offer.admits(dict.fromkeys([*keys[:69:-1], *keys[47::-1], *keys[48:70]], 1))
    assert not offer.admits(dict.fromkeys(keys[:69], 1))


@pytest.mark.parametrize("name", NOTATIONS)
def test_members_are_counted(name):
    one_of = closed(a=WHOLE, b=WHOLE) | {"required": [], "minProperties": 1, "maxProperties": 1}
    a_few = {"patternProperties": {"^x": WHOLE}, "minProperties": 2, "maxProperties": 3}
    for schema, keys, counts in ((one_of, "ab", {1}), (a_few, ["x", "xy", "z", "w"], {2, 3})):
        offer = Offer(name, tool("save", schema, strict=True))
        for count in range(len(keys) + 1):
            for chosen in itertools.permutations(keys, count):
                assert offer.admits(dict.fromkeys(chosen, 1)) == (count in counts), chosen


@pytest.mark.parametrize("name", NOTATIONS)
def test_an_argument_with_no_type_keeps_its_schema(name):
    guest = {"properties": {"surname": TEXT}, "required": ["surname"]}
    parameters = closed(guest=guest, age={"minimum": 5}, at={"prefixItems": [WHOLE, False]})
    offer = Offer(name, tool("save", parameters, strict=True))
    good = {"guest": {"surname": "Quay", "weight": 3}, "age": 7, "at": [4]}
    assert offer.outcome(offer.written(good)) == [("save", good)]
    assert not offer.admits(good | {"guest": {"age": 3}})
    assert not offer.admits(good | {"at": [4, 5]})
    if offer.admits(young := good | {"age": 3}):
        assert offer.outcome(offer.written(young)) == [("save", good | {"age": "3"})]


def test_unlisted_keys_wait_for_the_required_only_as_arguments_or_in_a_strict_tool():
    joined = Offer(
        "hermes", tool("save", {"allOf": [{"properties": {"a": WHOLE}}], "required": ["a"]})
    )
    assert (joined.admits({"a": 1, "b": 2}), joined.admits({"b": 2, "a": 1})) == (True, False)
    parameters = closed(guest={"properties": {"surname": TEXT}, "required": ["surname"]})
    arguments = {"guest": {"age": 3, "surname": "Quay"}}
    assert Offer("hermes", tool("save", parameters)).admits(arguments)
    assert not Offer("hermes", tool("save", parameters, strict=True)).admits(arguments)


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_free_key_may_be_any_text(name):
    fields = {"First name": "Ann", "a:b": "c", "größe, {x}": "d", "": "e"}
    offer = Offer(name, tool("save", closed(fields={"additionalProperties": TEXT})))
    assert offer.outcome(offer.written({"fields": fields})) == [("save", {"fields": fields})]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_long_text_may_have_a_limit(name):
    offer = Offer(name, tool("save", closed(a=TEXT | {"minLength": 1, "maxLength": 10_000})))
    assert offer.admits({"a": "if a < b:\n    pass\n" * 9})


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("slip", ["missing", "tight"])
def test_a_closing_tag_may_be_missing_or_tight(name, place, slip):
    offer = Offer(name)
    tags = offer.form.arguments
    for keys in itertools.permutations(["body", "path", "mode"]):
        arguments = {key: 7 if key == "mode" else "a\nb" for key in keys}
        pieces = offer.written(arguments).split(tags.after_value)
        closer = tags.missing_tag if slip == "missing" else tags.after_value.strip()
        pieces[place : place + 2] = [pieces[place] + closer + pieces[place + 1]]
        assert offer.outcome(tags.after_value.join(pieces)) == [("save", arguments)]


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_may_hold_the_formats_tags(name):
    offer = Offer(name)
    tags = offer.form.arguments
    tight = tags.closing_tag
    has_layout = tight != tags.after_value
    for inside in (
        tags.after_value,
        tags.after_value + "</function>\n",
        f"\n{tags.before_key}stranger{tags.after_key}",
        f"\n{tags.close}\n",
        offer.form.marker,
        *([f'"{tight}{tags.before_key}stranger{tags.after_key}"'] if has_layout else []),
        *([f'"{tight}{"".join(tags.close.split())}"'] if has_layout else []),
    ):
        arguments = {"body": f"<job>{inside}x{inside}</job>", "path": "a"}
        assert offer.outcome(offer.written(arguments)) == [("save", arguments)], inside


@pytest.mark.parametrize("name", TAGGED)
def test_a_call_that_ends_too_soon_or_too_late_is_mended_outside_its_values(name):
    offer = Offer(name)
    tags, arguments = offer.form.arguments, {"body": "a", "mode": 7, "path": "b"}
    first, _, rest = offer.written(arguments).partition(tags.after_value)
    too_soon = first + tags.after_value + tags.close
    assert not offer.replies.admits_in_any_tokens(too_soon + offer.form.after)
    assert offer.outcome(too_soon + rest) == [("save", arguments)]
    too_late = offer.written(arguments).replace(tags.close, tags.before_key + tags.close)
    assert offer.outcome(too_late) == [("save", arguments)]


@pytest.mark.parametrize("name", ["qwen-xml", "seed"])
def test_a_call_may_lack_its_opening_tag(name):
    offer, arguments = Offer(name), {"body": "a", "path": "b"}
    bare = offer.written(arguments).removeprefix(offer.form.marker + "\n")
    assert offer.outcome(f"I will.\n\n{bare}\n{bare}") == ["I will.", *[("save", arguments)] * 2]
    assert not offer.replies.admits_in_any_tokens(bare.replace("=path", "=body"))
    for prose in ("Write `<function=save>` first.", "<function=other>\nis no tool."):
        assert offer.outcome(prose) == [prose]


@pytest.mark.parametrize("name", [form.name for form in TOOL_FORMATS if form.marker])
def test_naming_the_marker_makes_no_call(name):
    offer, arguments = Offer(name), {"body": "a", "path": "b"}
    marker = offer.form.marker
    prose = f"Look for `{marker}`, or the {marker} tag."
    assert offer.outcome(prose) == [prose]
    assert offer.outcome(f"It ends in {marker}") == [f"It ends in {marker}"]
    assert offer.outcome(f"{prose}\n{offer.written(arguments)}") == [prose, ("save", arguments)]
    assert not offer.replies.admits_in_any_tokens(prose + offer.written({"body": "a"}))


@pytest.mark.parametrize("name", [form.name for form in TOOL_FORMATS if form.repeats_marker])
@pytest.mark.parametrize("stray", ["T", "<!"])
def test_text_after_a_call_ends_the_reply_and_is_not_bent_into_another_call(name, stray):
    offer, arguments = Offer(name), {"body": "a", "path": "b"}
    first = offer.written(arguments) + "\n"
    stray = stray.replace("<", offer.form.marker[0])
    assert offer.outcome(first + stray) == [("save", arguments)]
    assert not offer.replies.admits_in_any_tokens(first + stray + "he end")
    assert offer.outcome(first * 2) == [("save", arguments)] * 2
    assert not offer.replies.admits_in_any_tokens(first + offer.written({"body": "a"}))


@pytest.mark.parametrize("name", [form.name for form in TOOL_FORMATS if form.repeats_marker])
@pytest.mark.parametrize("space", ["", " ", " \n", "\r\n", "\n\n\n"])
def test_any_whitespace_may_stand_between_calls(name, space):
    offer, arguments = Offer(name), {"body": "a", "path": "b"}
    one = offer.written(arguments)
    assert offer.outcome(one + space + one) == [("save", arguments)] * 2
    assert offer.outcome(one + space) == [("save", arguments)]


@pytest.mark.parametrize("name", ["llama3", *slow("hermes", "qwen-xml", "harmony")])
def test_as_many_tools_as_the_limit_allows_can_be_called(name):
    tools = [tool(f"mcp__server__tool_{number}", closed(q=TEXT)) for number in range(512)]
    offer, called = Offer(name, *tools), "mcp__server__tool_300"
    assert offer.outcome(offer.written({"q": "a"}, called)) == [(called, {"q": "a"})]


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("other", "texts", "value"),
    [
        ({"type": "array", "items": TEXT}, ["[a-z]+_id", "[0-9]", "[1]", "[[a]]"], ["a", "b"]),
        (closed(a=WHOLE), ["{{name}} says hi", "{ a }"], {"a": 1}),
        ({"type": "object", "additionalProperties": True}, ['{"a": 1} and so on'], {"b": [1]}),
    ],
)
def test_a_text_may_start_with_a_bracket_where_it_could_be_a_container(name, other, texts, value):
    offer = Offer(name, tool("save", closed(a={"anyOf": [TEXT, other]}), strict=True))
    for each in [*texts, value]:
        assert offer.outcome(offer.written({"a": each})) == [("save", {"a": each})]


FORMATTED = {
    "uri": (
        ["https://x.de/a?b=1&c=%20#d", "mailto:a@b.c", "http://[::1]:80/", "file:///a/b", "a:"],
        ["/a", "x.de", "https://x.de/a b", "https://x.de/%2", "http://[1]/"],
    ),
    "email": (["o'neil+a@x.de", "a.b@[10.0.0.1]"], ["a", "a..b@x.de", "a@-x.de", "a b@x.de"]),
    "hostname": (["a-1.x.de"], ["a_b", "a-", "a" * 64]),
    "ipv4": (["0.10.199.255"], ["1.2.3", "1.2.3.256", "01.2.3.4"]),
    "ipv6": (
        ["::", "::1", "1::", "1:2:3:4:5:6:7::", "1:2:3:4:5:6:7:8", "a::B:c", "::ffff:1.2.3.4"],
        ["1", "1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8", "12345::"],
    ),
    "duration": (["P1Y2DT3M", "PT1.5S", "P2W"], ["P", "PT", "P1S", "P1D2Y"]),
}


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("kind", FORMATTED)
def test_a_format_is_enforced_in_every_notation(name, kind):
    offer = Offer(name, tool("save", closed(a=TEXT | {"format": kind}), strict=True))
    good, wrong = FORMATTED[kind]
    assert [each for each in good + wrong if offer.admits({"a": each})] == good


def test_an_address_may_have_escapes():
    assert answers(TEXT | {"format": "uri"}).admits_in_any_tokens(r'"https:\/\/x.de?a\u0026b"')


@pytest.mark.parametrize(
    ("schema", "good", "wrong"),
    [
        (WHOLE, ["1e6", "25E+2"], ["1.5", "1e-3"]),
        (WHOLE | {"minimum": 5, "maximum": 30000}, ["3e4", "25e3", "1e1"], ["4e4", "1e0", "31e3"]),
        ({"type": "number", "minimum": 0, "maximum": 1}, ["0.5e-3", "250e-3"], ["0.5e1", "25e-1"]),
    ],
)
def test_an_exponent_need_not_be_in_scientific_form(schema, good, wrong):
    assert [each for each in good + wrong if answers(schema).admits_in_any_tokens(each)] == good


def test_a_length_too_great_to_count_is_reported():
    offer = Offer("qwen-xml", tool("save", closed(a=TEXT | {"maxLength": 65536})))
    assert offer.replies.relaxed == ["tools.save.maxLength"]


def test_a_bare_key_takes_no_quotes():
    offer = Offer("gemma4", tool("save", closed(a={"type": "object"})))
    assert not offer.replies.admits_in_any_tokens(
        offer.written({"a": {"n": 1}}).replace("n:", '"n":')
    )


def test_a_tools_name_may_start_with_any_of_its_characters():
    offer = Offer("glm", tool(".hidden", closed()))
    assert offer.outcome(offer.written({}, ".hidden")) == [(".hidden", {})]


def test_a_marker_inside_a_constrained_answer_is_text():
    chat = Chat(ASK, thinking=False, tools=Tools([SAVE]))
    replies = model_of("GLM-4.7").replies(chat, Constraint("json", TEXT))
    assert replies.admits(reply := '"<tool_call>save"')
    assert outcome(replies, reply) == [reply]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "opening"),
    [("Qwen3.5", ""), ("Qwen3-0.6B", "<think>"), ("GLM-4.7", ""), ("Ministral", "[THINK]")],
)
def test_calls_count_inside_a_thought_only_if_the_reply_ends_with_them(name, opening, choice):
    replies = model_of(name).replies(Chat(ASK, thinking=True, tools=Tools([SAVE], choice)))
    form, close = replies.shape.tool_format, replies.shape.reasoning_format.close
    good, other = {"body": "a", "path": "b"}, {"body": "c", "path": "d"}
    draft, final = (form.write([call("save", each)]) for each in (other, good))
    thought = f"Like {draft} but not quite."
    for ending in (f"\n\n{final}", f"{close}{final}"):
        assert replies.admits(opening + thought + ending)
        assert outcome(replies, opening + thought + ending) == [thought, ("save", good)]
    assert outcome(replies, f"{opening}{draft}{close}{final}") == [draft, ("save", good)]
    assert not replies.admits(opening + thought)
    assert not replies.admits(opening + form.write([call("save", {"body": "a"})]))
    parser, cut = ReplyParser(replies.shape), Delta()
    parser.push(opening + final, cut, last=True, is_cut=True)
    assert (cut.reasoning, cut.tool_calls) == (final, [])


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Nine."


@pytest.mark.parametrize(
    ("name", "thinking", "reply", "expected"),
    [
        ("gpt-oss", True, ANALYSIS * 2 + FINAL, ["Hm.Hm.", "Nine."]),
        (
            "gpt-oss",
            True,
            f"<|channel|>commentary<|message|>So:<|end|><|start|>assistant{ANALYSIS}{FINAL}",
            ["Hm.", "So:Nine."],
        ),
        ("Qwen3-0.6B", True, "<think>A.</think>\n\n<think>B.</think>Nine.", ["A.B.", "Nine."]),
        ("gemma-4", False, "<|channel>thought\n<channel|>Nine.", ["Nine."]),
        ("gemma-4", True, "At <|channel>thought\nHm.<channel|>nine.", ["Hm.", "At nine."]),
    ],
)
def test_tools_on_offer_cost_no_thought(name, thinking, reply, expected):
    replies = model_of(name).replies(Chat(ASK, thinking=thinking, tools=Tools([SAVE])))
    assert replies.admits(reply)
    assert outcome(replies, reply) == expected


def test_a_call_inside_an_answer_does_not_lift_the_answers_grammar():
    form = NAMED["qwen-xml"]
    chat = Chat(ASK, tools=Tools([tool("ring", closed())]))
    answer = Constraint("regex", r"(?s)Write .* then 7")
    replies = model_for(form).replies(chat, answer, form=form)
    start = "Write " + form.write([call("ring", {})]) + " "
    assert replies.admits(start + "then 7")
    assert not replies.admits(start)
