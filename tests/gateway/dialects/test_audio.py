"""OpenAI's audio routes, through its own client, on a real server with whisper-tiny."""

import contextlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.fuzzing import FORM, Fuzzer
from tests.support.server import ASK, CHAT, Server, run_tidemill, sse_data, wait_until
from tests.support.speech import (
    RATE,
    SHORT_WORDS,
    clip_path,
    encoded,
    long_recording,
    samples_of,
    wav_of,
    whisper_folder,
    words_of,
)

ROUTE = "/v1/audio/transcriptions"
SILENCE = wav_of(np.zeros(RATE))
VERBOSE = {"response_format": "verbose_json", "timestamp_granularities": ["segment", "word"]}


@pytest.fixture(scope="module")
def hearing(tiny_chat, tmp_path_factory):
    config = tmp_path_factory.mktemp("hearing") / "tidemill.toml"
    config.write_text(
        "[limits]\naudio_bytes = 8_000_000\nbody_bytes = 50_000\n"
        f'[[backends]]\nmodel = "{whisper_folder()}"\nserved_model_name = "ears"\nlazy = true\n'
        "media.audio_seconds = 240\n"
        f'[[backends]]\nmodel = "{tiny_chat}"\nserved_model_name = "chat"\nlazy = true\n'
    )
    with Server("--config", config) as running:
        yield running


def create(server, audio=None, **fields):
    file = audio or clip_path().read_bytes()
    return server.client.audio.transcriptions.create(model="ears", file=file, **fields)


def post(server, audio=SILENCE, headers=None, **fields):
    fields = {"model": "ears"} | fields
    return server.http.post(ROUTE, data=fields, files={"file": audio}, headers=headers)


def test_each_format_has_the_same_words(hearing):
    plain = create(hearing, include=["logprobs"])
    assert words_of(plain.text) == SHORT_WORDS.split()
    assert "".join(each.token for each in plain.logprobs) == f" {plain.text}"
    assert (plain.usage.type, plain.usage.seconds) == ("duration", 3)
    assert create(hearing, response_format="text") == f"{plain.text}\n"

    verbose = create(hearing, **VERBOSE)
    [segment] = verbose.segments
    assert (verbose.language, verbose.duration, verbose.text) == ("english", 2.99, plain.text)
    assert [each.word for each in verbose.words] == plain.text.split()
    type(verbose).model_validate(verbose.to_dict())

    timing = f"00:00:0{segment.start:.3f} --> 00:00:0{segment.end:.3f}"
    assert create(hearing, response_format="vtt") == f"WEBVTT\n\n{timing}\n{plain.text}\n\n"
    subrip = create(hearing, response_format="srt")
    assert subrip == f"1\n{timing.replace('.', ',')}\n{plain.text}\n\n"


def test_a_stream_gives_a_browsers_recording_window_by_window(hearing):
    samples = samples_of(clip_path())
    twice = np.concatenate([samples, np.zeros(40 * RATE, np.int16), samples])
    *deltas, done = create(hearing, encoded(twice, "webm", "libopus", 48000), stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"}
    assert [bool(each.delta) for each in deltas] == [False, True, True]
    assert [int(each.position) for each in deltas] == [0, 3, 45]
    assert (done.type, done.text) == (
        "transcript.text.done",
        "".join(each.delta for each in deltas),
    )
    assert words_of(done.text).count("young") == 2
    assert done.usage.output_tokens > 16


def test_a_translation_is_in_english(hearing):
    translate = hearing.client.audio.translations.create
    reply = translate(model="ears", file=clip_path(), response_format="verbose_json")
    assert reply.task == "translate"
    assert "young man" in reply.text


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"audio": b"no sound at all"}, "file", "is broken"),
        ({"audio": bytes(8_000_001)}, None, "limits.audio_bytes"),
        ({"language": "elvish"}, "language", "it knows af,"),
        ({"prompt": "word " * 300}, "prompt", "223 tokens"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"temperature": "nan"}, "temperature", "from 0 to 2"),
        ({"response_format": "diarized_json"}, "response_format", "'verbose_json'"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "verbose_json"),
        ({"include[]": "logprobs", "response_format": "srt"}, "include", "json"),
        ({"stream": "true", "response_format": "vtt"}, "stream", "verbose_json"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy", "use auto"),
        ({"keywords[]": "tide"}, "keywords", "use prompt"),
        ({"known_speaker_names[]": "Ann"}, "known_speaker_names", "not supported"),
        ({"translate": "true"}, "translate", "/v1/audio/translations"),
        ({"languages[0]": "elvish", "languages[1]": "en"}, "language", "elvish"),
        ({"to_language": "de"}, "to_language", "/v1/audio/translations"),
        ({"model": "chat"}, "model", "cannot transcribe speech; use ears"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(hearing, fields, param, cause):
    assert post(hearing).json()["text"] == ""
    response = post(hearing, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]


def test_a_long_recording_and_a_body_without_one_are_refused(hearing):
    long = encoded(np.zeros(241 * RATE, np.int16), "flac", "flac")
    with pytest.raises(openai.BadRequestError, match=r"240 seconds \(media.audio_seconds\)"):
        create(hearing, long)
    assert "multipart/form-data" in hearing.refusal(ROUTE, model="ears")["message"]
    for parts, cause in (({"file": (None, "a.wav")}, "upload"), ({"n": (None, "1")}, "required")):
        assert cause in hearing.http.post(ROUTE, files=parts).json()["error"]["message"]
    assert "cannot generate text" in hearing.refusal(CHAT, model="ears", messages=ASK)["message"]


def test_unknown_fields_are_reported_and_empty_ones_are_absent(hearing):
    fields = {"colour": "blue", "language": "", "chunking_strategy": "auto", "stream": "true"}
    response = post(hearing, headers={"x-session-id": "an agent's"}, **fields)
    assert response.headers["x-tidemill-ignored"] == "colour"
    assert sse_data(response.text)[-1]["text"] == ""


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_no_form_gets_a_5xx(hearing, rounds):
    document, statuses = hearing.http.get("/openapi.json").json(), Counter()
    operation = document["paths"][ROUTE]["post"]
    operation["requestBody"]["content"][FORM]["example"] = {"model": "ears"}
    fuzzer = Fuzzer(document, rounds, upload=SILENCE)
    for _ in range(rounds):
        sent = fuzzer.request(ROUTE, "post", operation)
        reply = hearing.http.request(**sent)
        assert reply.status_code < 500, f"{reply.text:.300} {sent['files'][1:]!s:.900}"
        statuses[reply.status_code] += 1
    assert min(statuses[200], statuses[400]) > rounds / 20, statuses
    assert "Traceback" not in hearing.log


def test_it_is_listed_and_counted(hearing):
    post(hearing)
    tokens = hearing.metric("vllm:generation_tokens_total", model_name="ears")
    finished = hearing.metric("vllm:request_success_total", model_name="ears")
    create(hearing)
    assert hearing.client.models.retrieve("ears").tasks == ["transcribe"]
    assert hearing.metric("vllm:generation_tokens_total", model_name="ears") > tokens + 8
    assert hearing.metric("vllm:request_success_total", model_name="ears") == finished + 1


@pytest.mark.slow
def test_requests_side_by_side_get_what_they_get_alone(hearing):
    files = [wav_of(long_recording(seconds, seed=seconds)[0]) for seconds in (3, 8, 20, 50, 70)]
    alone = [create(hearing, each, **VERBOSE) for each in files]
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(lambda each: create(hearing, each, **VERBOSE), files * 2)) == alone * 2


@pytest.mark.slow
def test_a_client_that_leaves_stops_its_work(hearing):
    audio = wav_of(long_recording(230)[0])
    before = hearing.metric("vllm:generation_tokens_total")
    with create(hearing, audio, stream=True) as events:
        next(each for each in events if each.delta)
    create(hearing)
    hearing.wait_until_idle()
    create(hearing)
    # The whole recording has about 900 tokens.
    assert hearing.metric("vllm:generation_tokens_total") - before < 500


@pytest.mark.slow
def test_keys_apply_and_sound_counts_against_their_tokens(tmp_path):
    config = tmp_path / "tidemill.toml"
    config.write_text(
        '[[keys]]\nkey = "thrifty"\ntokens_per_minute = 100\n'
        f'[[backends]]\nmodel = "{whisper_folder()}"\nserved_model_name = "ears"\n'
    )
    audio = clip_path().read_bytes()
    with Server("--config", config) as server:
        assert "-F file=@" in server.log
        key = {"authorization": "Bearer thrifty"}
        statuses = [post(server, audio, headers).status_code for headers in ({}, key, key)]
    assert statuses == [401, 200, 429]


@pytest.mark.slow
def test_a_router_passes_speech_on_and_a_twin_goes_on_with_it(hearing, tmp_path):
    audio = wav_of(long_recording(120)[0])
    expected = create(hearing, audio, **VERBOSE)
    with contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(Server(whisper_folder(), "--served-model-name", "ears"))
            for _ in range(2)
        ]
        config = tmp_path / "tidemill.toml"
        config.write_text(
            "".join(
                f'[[backends]]\nkind = "upstream"\nmodel = "ears"\nurl = "{each.url}"\n'
                for each in replicas
            )
        )
        router = stack.enter_context(Server("--config", config))
        assert create(router, audio, **VERBOSE) == expected
        assert create(router, include=["logprobs"]) == create(hearing, include=["logprobs"])
        assert post(router, language="elvish").json()["error"]["param"] == "language"

        events = iter(create(router, audio, stream=True))
        next(each for each in events if each.delta)
        [busy] = wait_until(
            lambda: [each for each in replicas if each.metric("vllm:num_requests_running")]
        )
        busy.process.kill()
        *_, done = events
        assert done.text == expected.text
        assert "A reply moves" in router.log


@pytest.mark.slow
def test_the_command_prints_text_or_writes_a_new_file(tmp_path):
    command = ("transcribe", whisper_folder(), clip_path())
    printed = run_tidemill(*command)
    assert (words_of(printed.stdout), printed.stderr) == (SHORT_WORDS.split(), "")
    assert run_tidemill(*command, "--out", tmp_path / "a.SRT").returncode == 0
    assert (tmp_path / "a.SRT").read_text().startswith("1\n00:00:00,000 --> ")
    timed = json.loads(run_tidemill(*command, "--words").stdout)
    assert [each["word"] for each in timed["words"]] == printed.stdout.split()
    for more, cause in (
        (("--out", tmp_path / "a.SRT"), "exists"),
        (("--out", tmp_path / "no/a.txt"), "cannot write"),
        (("--words", "--format", "srt"), "verbose_json"),
    ):
        refused = run_tidemill(*command, *more)
        assert refused.returncode == 1
        assert cause in refused.stderr
