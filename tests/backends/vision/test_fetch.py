"""Names are resolved by a table, and every connection ends at this test's own server."""

import socket
import ssl
import subprocess
import threading
from ipaddress import ip_address
from urllib.parse import quote

import httpx
import pytest

from backends.contract.errors import RequestError, StartupError
from backends.vision.fetch import Fetcher, is_global
from backends.vision.limits import MediaLimits
from backends.vision.sources import Sources
from tests.support.file_server import file_server

PUBLIC, OTHER_PUBLIC = "93.184.216.34", "2606:2800:220:1::1"
NOT_GLOBAL = """
    127.0.0.1 127.8.8.8 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.200
    198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fc00::1 fec0::1 ff0e::1
    ::ffff:127.0.0.1 ::ffff:100.64.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1::
    2001::1 2001:db8::1
""".split()  # noqa: SIM905


@pytest.fixture
def site():
    with file_server(b"content") as server:
        yield server


class Network:
    """Notes which address was asked for, and connects to the site whatever it was."""

    def __init__(self, site, names=None, dead=(), verify=False):
        self.names = {"site.test": [PUBLIC]} | (names or {})
        self.looked_up, self.aimed_at = [], []
        network = self

        class Transport(httpx.AsyncHTTPTransport):
            async def handle_async_request(self, request):
                network.aimed_at.append(request.url.host)
                if request.url.host in dead:
                    raise httpx.ConnectError("no route")
                request.url = request.url.copy_with(host="127.0.0.1", port=site.server_port)
                return await super().handle_async_request(request)

        self.transport = lambda: Transport(verify=verify)

    async def resolve(self, host):
        self.looked_up.append(host)
        if host not in self.names:
            raise socket.gaierror
        return self.names[host]

    async def get(self, url, max_bytes=100, **limits):
        fetcher = Fetcher(MediaLimits(**limits), self.resolve, self.transport)
        return await fetcher.get(url, max_bytes)


@pytest.mark.parametrize(
    "address", [PUBLIC, OTHER_PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]
)
def test_global_addresses(address):
    assert is_global(ip_address(address))


async def test_a_name_is_resolved_once_and_that_address_is_used(site):
    network = Network(site)
    assert await network.get("http://site.test:81/file") == b"content"
    assert (network.looked_up, network.aimed_at) == (["site.test"], [PUBLIC])
    assert site.seen == [("site.test:81", "/file")]


async def test_the_next_address_is_tried_if_one_is_dead(site):
    network = Network(site, {"site.test": [PUBLIC, OTHER_PUBLIC]}, dead=[PUBLIC])
    assert await network.get("http://site.test/file") == b"content"
    assert network.aimed_at == [PUBLIC, OTHER_PUBLIC]


@pytest.mark.parametrize("address", NOT_GLOBAL)
async def test_no_connection_is_made_to_other_addresses(site, address):
    network = Network(site, {"inner.test": [address], "mixed.test": [PUBLIC, address]})
    for url in ("http://inner.test/file", "http://mixed.test/file"):
        with pytest.raises(RequestError, match="not global"):
            await network.get(url)
    assert not network.aimed_at
    with pytest.raises(RequestError, match="not global"):
        await network.get("http://site.test/to/" + quote("http://inner.test/file", safe=""))
    assert network.aimed_at == [PUBLIC]


async def test_a_name_that_turns_private_is_caught_at_the_redirect(site):
    network, answers = Network(site), iter([[PUBLIC], ["10.0.0.1"]])

    async def resolve(_):
        return next(answers)

    network.resolve = resolve
    with pytest.raises(RequestError, match="not global"):
        await network.get("http://site.test/hops/1")
    assert network.aimed_at == [PUBLIC]


async def test_only_the_listed_networks_are_opened(site):
    network = Network(site, {"a.test": ["10.1.2.3"], "b.test": ["10.2.2.3"]})
    assert await network.get("http://a.test/file", allowed_networks=["10.1.0.0/16"]) == b"content"
    with pytest.raises(RequestError, match="not global"):
        await network.get("http://b.test/file", allowed_networks=["10.1.0.0/16"])
    with pytest.raises(StartupError, match="allowed_networks"):
        MediaLimits(allowed_networks=("everywhere",))


async def test_a_limit_may_be_reached(site):
    assert await Network(site).get("http://site.test/hops/3", 7) == b"content"
    assert len(await Network(site).get("http://site.test/unsized/100")) == 100


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        ("http://site.test/hops/4", {}, "limit of 3 times"),
        ("http://site.test/file", {"max_bytes": 6}, "limit of 6 bytes"),
        ("http://site.test/unsized/101", {}, "limit of 100 bytes"),
        ("http://site.test/drip", {"fetch_seconds": 0.3}, "limit of 0.3 seconds"),
        ("http://site.test/missing", {}, "answered 404"),
        ("http://site.test/to/file:%2F%2F%2Fpicture.png", {}, "http or https"),
        ("http://site.test:99999/file", {}, "http or https|malformed"),
        ("http://me:secret@site.test/file", {}, "password"),
        ("http://unknown.test/file", {}, "host is unknown"),
        ("http://[/file", {}, "malformed|unknown"),
        ("https://site.test/file", {}, "connection failed"),
    ],
)
async def test_a_bad_download_names_its_cause(site, url, settings, cause):
    with pytest.raises(RequestError, match=cause):
        await Network(site).get(url, **settings)


@pytest.fixture
def certificate(tmp_path):
    path = tmp_path / "site.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=site.test"
    names = ["-addext", "subjectAltName=DNS:site.test", "-keyout", path, "-out", path]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    return path


async def test_a_certificate_is_checked_against_the_name(certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with file_server(b"content", tls) as site:
        trust = ssl.create_default_context(cafile=certificate)
        network = Network(site, {"other.test": [PUBLIC]}, verify=trust)
        assert await network.get("https://site.test/file") == b"content"
        with pytest.raises(RequestError, match="connection failed"):
            await network.get("https://other.test/file")


async def test_local_files_must_lie_in_the_allowed_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (tmp_path / "media-private").mkdir()
    (secret := tmp_path / "media-private" / "secret").write_bytes(b"secret")
    (picture := folder / "a b.png").write_bytes(b"picture")
    (folder / "link").symlink_to(secret)
    sources = Sources(MediaLimits(), str(folder))
    assert await sources.read(picture.as_uri(), 7) == b"picture"
    with pytest.raises(RequestError, match="limit of 6 bytes"):
        await sources.read(picture.as_uri(), 6)
    for name in ("link", "../media-private/secret", "%2e%2e/media-private/secret", "", "no", "%00"):
        with pytest.raises(RequestError, match="no readable file"):
            await sources.read(f"{folder.as_uri()}/{name}", 100)
    with pytest.raises(RequestError, match="need the server's --allowed-local-media-path"):
        await Sources(MediaLimits(), None).read(picture.as_uri(), 100)
    with pytest.raises(StartupError, match="not a folder"):
        Sources(MediaLimits(), str(picture))


async def test_inline_data():
    sources = Sources(MediaLimits(), None)
    for text in ("+/8=", "-_8", "+/\n8=", "data:image/png;base64,+/8=", "DATA:;BASE64,+/8="):
        assert await sources.read(text, 2) == b"\xfb\xff"
    for text, cause in [
        ("AAAA", "limit of 2 bytes"),
        ("picture.png", "valid base64"),
        ("é", "valid base64"),
        ("data:image/png,AA", "must have the form"),
        ("gopher:x", "scheme"),
    ]:
        with pytest.raises(RequestError, match=cause):
            await sources.read(text, 2)


def test_a_blocking_download_shares_one_loop_with_the_others(site):
    sources = Sources(MediaLimits(allowed_networks=("127.0.0.1/32",)), None)
    for _ in range(3):
        assert sources.read_blocking(f"{site.url}/file", 7, lambda: None) == b"content"
    assert [thread.name for thread in threading.enumerate()].count("tidemill-downloads") == 1
    with pytest.raises(RequestError, match="limit of 6 bytes"):
        sources.read_blocking(f"{site.url}/file", 6, lambda: None)


def test_a_blocking_download_hangs_up_when_its_client_leaves(site):
    def raise_if_cancelled():
        if site.seen:
            raise InterruptedError

    sources = Sources(MediaLimits(allowed_networks=("127.0.0.1/32",), fetch_seconds=100), None)
    with pytest.raises(InterruptedError):
        sources.read_blocking(f"{site.url}/drip", 100, raise_if_cancelled)
    assert site.hung_up.wait(30)
