from pathlib import Path

import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.settings import StartupError, load_settings

FILE = """\
# Zürich
grpc = "127.0.0.1:1001"
retention_bytes = "2GiB"

[[export]]
name = "loki"
endpoint = "https://loki.example/otlp/"
signals = ["logs"]
compression = "gzip"
headers = { Authorization = "Bearer hunter2" }
"""


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "collector.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def complaint(*arguments, **flags):
    with pytest.raises(StartupError) as caught:
        load_settings(*arguments, **flags)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in str(caught.value)
    return str(caught.value)


def test_defaults_are_loopback_and_a_folder_of_the_users(monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    settings = load_settings(None, grpc=None, redis=None)
    assert (settings.grpc, settings.http) == ("127.0.0.1:4317", "127.0.0.1:4318")
    assert settings.data_dir == Path.home() / ".local/share/tensortap/collector"
    assert (settings.redis, settings.export) == (None, ())


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    assert load_settings(config(FILE)).grpc == "127.0.0.1:1001"
    monkeypatch.setenv("TENSORTAP_GRPC", "127.0.0.1:1002")
    assert load_settings(config(FILE), grpc=None).grpc == "127.0.0.1:1002"
    settings = load_settings(config(FILE), grpc="[::1]:1003")
    assert (settings.grpc, settings.retention_bytes) == ("[::1]:1003", 2 << 30)


def test_a_data_dir_flag_overrides_a_redis_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORTAP_REDIS", "redis://127.0.0.1:1")
    assert load_settings(None).redis is not None
    assert load_settings(None, data_dir=tmp_path).redis is None


def test_the_file_describes_a_destination_and_its_secrets_do_not_print(config):
    settings = load_settings(config(FILE), redis="redis://:hunter2@127.0.0.1:1")
    (loki,) = settings.export
    assert (loki.name, loki.endpoint) == ("loki", "https://loki.example/otlp")
    assert (loki.signals, loki.compression, loki.uses_tls) == ({Signal.LOGS}, "gzip", True)
    assert loki.headers["authorization"].get_secret_value() == "Bearer hunter2"
    assert "hunter2" not in repr(settings)


def test_a_variable_lists_endpoints_which_take_every_signal(monkeypatch):
    monkeypatch.setenv("TENSORTAP_EXPORT", "grpc://a:1, http://b:2")
    assert [(d.name, d.signals) for d in load_settings(None).export] == [
        ("grpc://a:1", set(Signal)),
        ("http://b:2", set(Signal)),
    ]


def test_other_and_empty_variables_are_ignored(monkeypatch):
    plain = load_settings(None)
    monkeypatch.setenv("TENSORTAP_SPOOL_DIR", "/spool")
    monkeypatch.setenv("TENSORTAP_REDIS_PORT", "tcp://redis:6379")  # Kubernetes adds such ones
    monkeypatch.setenv("TENSORTAP_REDIS", "")
    assert load_settings(None) == plain


def test_a_bom_and_crlf_change_nothing(config):
    plain = load_settings(config(FILE))
    assert load_settings(config(FILE.replace("\n", "\r\n").encode("utf-8-sig"))) == plain


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('gprc = "x"', "gprc: unknown setting; did you mean grpc?"),
        ('_env_file = "x"', "_env_file: unknown setting"),
        ("grpc = 4317", "grpc: Input should be a valid string"),
        ('retention_bytes = "lots"', "retention_bytes: could not parse"),
        ("grpc = ", "not valid TOML"),
        (FILE.encode("utf-16"), "save it as UTF-8"),
        (FILE.replace("[[export]]", "[export]"), "[[export]] tables"),
        (FILE.replace("signals", "signal"), "export[0].signal: unknown setting; did you mean"),
        (FILE.replace('"logs"', '"spans"'), "export[0].signals[0]: Input should be 'traces'"),
        (FILE.replace("hunter2", "hunter2\\n"), "Authorization must be printable ASCII"),
        (FILE.replace('["logs"]', '"logs"'), "export[0].signals: expected a list"),
        (FILE.replace("Authorization", "token-bin"), "token-bin names a binary header"),
        ('data_dir = "~no-such-user/x"', "data_dir: cannot find the home folder ~no-such-user"),
        (FILE + f'ca_file = "{__file__}"', "cannot load the certificates as PEM"),
        (FILE + f'cert_file = "{__file__}"', "cert_file and key_file go together"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_a_mistake_in_the_file_is_named(config, content, expected):
    path = config(content)
    assert complaint(path).startswith(f"{path}: ")
    assert expected in complaint(path)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"http": "4318"}, "--http: expected HOST:PORT"),
        ({"grpc": "localhost:99999"}, "--grpc: expected HOST:PORT"),
        ({"export": ["jaeger:4317"]}, "expected grpc://HOST:PORT"),
        ({"export": ["grpc://jaeger"]}, "expected grpc://HOST:PORT"),
        ({"export": ["http://tempo:4318/v1/traces"]}, "leave out /v1/traces"),
        ({"export": ["http://me:hunter2@tempo"]}, "put them in `headers`"),
        ({"export": ["grpc://a:1", "grpc://a:1/"]}, "two destinations are named grpc://a:1"),
        ({"redis": ":hunter2@redis:6379"}, "--redis: expected redis://"),
        ({"redis": "redis://:hunter2#1@redis"}, "percent-encode"),
        ({"redis": "redis://redis", "data_dir": "."}, "--redis and --data-dir: give only one"),
    ],
)
def test_a_bad_flag_is_named(flags, expected):
    assert expected in complaint(None, **flags)


def test_a_bad_variable_and_a_missing_file_are_named(monkeypatch, tmp_path):
    assert "none.toml: No such file" in complaint(tmp_path / "none.toml")
    monkeypatch.setenv("TENSORTAP_RETENTION_SECONDS", "-1")
    assert complaint(None).startswith("TENSORTAP_RETENTION_SECONDS: ")


def test_webhooks_are_split_at_urls_and_kept_secret(monkeypatch):
    monkeypatch.setenv("TENSORTAP_WEBHOOK", "https://a.example/hunter2?to=x,y,https://b.example/")
    settings = load_settings()
    assert [url.get_secret_value() for url in settings.webhook] == [
        "https://a.example/hunter2?to=x,y",
        "https://b.example/",
    ]
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('webhook = "hooks.example/hunter2"', "webhook: expected a URL"),
        ('webhook = ["https://hooks.example:hunter2/"]', "webhook: expected a URL"),
        ('public_url = "https://me:hunter2@tap.example"', "no credentials"),
        ("heartbeat_seconds = 0", "heartbeat_seconds"),
        ('[[grouping]]\nfingerprint = "f"\nmessage = "("', "grouping[0].message: not an RE2"),
        ('[[grouping]]\nfingerprint = "f"\nmesage = "x"', "did you mean message?"),
        ('[grouping]\nfingerprint = "f"', "[[grouping]] tables"),
    ],
)
def test_a_bad_fleet_setting_is_named(config, content, expected):
    assert expected in complaint(config(content))


@pytest.mark.parametrize("content", [b"hunter2", b"hunter2\n", b"\xef\xbb\xbfhunter2\r\n\r\n"])
def test_a_token_comes_from_a_file_however_it_was_saved(content, config, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(content)
    monkeypatch.setenv("TENSORTAP_READ_TOKEN_FILE", str(tmp_path / "token"))
    settings = load_settings(config('read_token = "overridden"'))
    assert settings.tokens("read") == ["hunter2"]
    assert "hunter2" not in repr(settings)


def test_the_redis_url_comes_from_a_file_too(config, tmp_path):
    url = "rediss+sentinel://:hunter2@a:26379,b:26379/main"
    (tmp_path / "url").write_text(f"{url}\n")
    assert load_settings(config(f'redis_file = "{tmp_path}/url"')).redis.get_secret_value() == url


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        ("hunter2".encode("utf-16"), "UTF-8"),
        ("hunter2\u200b".encode(), "ASCII"),
        (b"hunter2" * 10_000, "longer than"),
    ],
    ids=["empty", "utf-16", "invisible", "huge"],
)
def test_a_bad_token_file_stops_the_start(content, cause, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(content)
    monkeypatch.setenv("TENSORTAP_ADMIN_TOKEN_FILE", str(tmp_path / "token"))
    assert complaint().startswith("TENSORTAP_ADMIN_TOKEN_FILE: ")
    assert cause in complaint()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('read_token = "hunter2"\nadmin_token = "new hunter2"', "must differ"),
        ('read_token = "hunter2"\nread_token_file = "x"', "give only one"),
        ('read_token = ""', "read_token: expected"),
        ('read_token_file = "hunter2"', "cannot read the file"),
        ('read_tokenfile = "x"', "did you mean read_token_file"),
        ('redis = "redis+sentinel://:hunter2/@a:26379/main"', "percent-encode"),
        (f'tls_cert_file = "{__file__}"', "go together"),
        (f'tls_client_ca_file = "{__file__}"', "needs tls_cert_file"),
        ('allowed_hosts = ["https://a.example"]', "no scheme or port"),
        ('roles = "ingest,qeury"', "'query'"),
        ("roles = []", "roles: "),
        ("workers = 0", "workers: "),
        ('workers = 2\ngrpc = "unix:/a"', "cannot share"),
    ],
)
def test_a_mistake_in_access_or_scale_is_named(text, cause, config):
    assert cause in complaint(config(text))


def test_a_no_break_space_pasted_into_the_file_is_named(tmp_path):
    (tmp_path / "c.toml").write_text("workers =\u00a02", encoding="utf-8")
    with pytest.raises(StartupError, match="no-break space"):
        load_settings(tmp_path / "c.toml")
