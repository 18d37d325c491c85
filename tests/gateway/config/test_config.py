import pytest

from backends.contract.errors import StartupError
from gateway.config.loading import load_config

FILE = """
[server]
port = 1001
host = "localhost"

[[backends]]
kind = "cpu"
model = "owner/model"
threads = 1
max_num_seqs = 1
max_model_len = 100
sampling = { temperature = 0.5 }
"""


@pytest.fixture
def load(tmp_path):
    def load(content=FILE, flags=None, environment=None):
        path = tmp_path / "tidemill.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config({"config": str(path)} | (flags or {}), environment or {})

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    variables = {"TIDEMILL_PORT": "1002", "TIDEMILL_THREADS": "2", "TIDEMILL_MAX_NUM_SEQS": "2"}
    variables["TIDEMILL_ENABLE_PREFIX_CACHING"] = "False"
    config = load(flags={"port": 1003, "threads": 3}, environment=variables)
    options = config.backends[0].options
    assert (config.server.port, config.server.host) == (1003, "localhost")
    assert (options.threads, options.max_num_seqs, options.max_model_len) == (3, 2, 100)
    assert options.enable_prefix_caching is False


def test_variables_that_are_not_ours_only_warn(load, caplog):
    variables = {"TIDEMILL_PORT": "tcp://service:80", "TIDEMILL_SERVICE_HOST": "service"}
    assert load(environment=variables).server.port == 1001
    assert all(name in caplog.text for name in variables)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("[server]", "[Server]").replace("max_model_len", "Max-Model-Len"),
        FILE.replace("1001", '"1001"'),
    ],
)
def test_a_file_as_people_save_it_loads_the_same(load, saved):
    assert load(saved) == load()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("threads", "treads", "backend 1 has the unknown key 'treads'; did you mean 'threads'"),
        ("[server]", "[servers]", "unknown key 'servers'"),
        ("threads = 1", "threads = 0", "threads must be at least 1"),
        ("threads = 1", "threads = true", "threads cannot be true or false"),
        ("threads = 1", "threads = 1\nThreads = 2", "sets 'threads' twice"),
        ("threads = 1", 'kv_cache_memory = "lots"', "'lots' is not a size"),
        ("1001", '"eighty"', "port: Input should be a valid integer.*'eighty'"),
        ("1001", "70000", "at most 65535"),
        ('"cpu"', '"abacus"', "unknown backend kind 'abacus'"),
        ('model = "owner/model"', "", "model: Field required"),
        ("0.5", "7", "sampling.temperature must be a number from 0 to 2"),
        ("temperature", "heat", "a key of sampling must be one of"),
        ("[[backends]]", "[backends]", "two brackets"),
        ("port = ", "port =\u00a0", "line 3, column 7.*no-break space"),
        ("port =", "port", "not valid TOML.*line 3"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, old, new, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        load(FILE.replace(old, new))
    assert "\n" not in str(caught.value)


def test_keys_come_from_flags_files_and_tables(load, tmp_path):
    (tmp_path / "keys").write_bytes("# team\r\n two \r\n\r\nthree\r\n".encode("utf-8-sig"))
    flags = {"api_key": ["one"], "api_key_file": str(tmp_path / "keys")}
    keys = load(FILE + '[[keys]]\nkey = "three"\nmax_concurrency = 2', flags).keys
    assert {each.key: each.max_concurrency for each in keys} == {
        "one": None,
        "two": None,
        "three": 2,
    }


def test_an_empty_key_never_opens_the_server(load):
    with pytest.raises(StartupError, match="not empty"):
        load(environment={"TIDEMILL_API_KEY": ""})


def test_a_bad_key_is_not_printed(load):
    with pytest.raises(StartupError, match="valid string") as caught:
        load(FILE + "[[keys]]\nkey = 987654")
    assert "987654" not in str(caught.value)


def test_a_name_flag_cannot_apply_to_several_backends(load):
    with pytest.raises(StartupError, match="set served_model_name on each"):
        load(FILE + '[[backends]]\nmodel = "other"', {"served_model_name": ["x"]})
