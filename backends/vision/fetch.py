"""Downloads a URL that a client named, without letting it reach the server's own networks."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from backends.contract.errors import RequestError
from backends.contract.version import VERSION
from backends.vision.limits import SIZE_KEYS, MediaLimits

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some versions of Python call parts of these global.
_SPECIAL = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2002::/16", "3fff::/20")))
_REDIRECTS = (301, 302, 303, 307, 308)


def is_global(address: IPv4Address | IPv6Address) -> bool:
    """Return whether an address lies on the public internet."""
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_global(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    special = address.is_multicast or any(address in network for network in _SPECIAL)
    return address.is_global and not special


async def look_up(host: str) -> list[str]:
    records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in records))


class Fetcher:
    """Downloads over HTTP, and checks the address of every connection and redirect."""

    def __init__(
        self,
        limits: MediaLimits,
        resolve: Callable[[str], Awaitable[Sequence[str]]] = look_up,
        # A bare transport takes no proxy from the environment, keeps no cookies and logs no URL.
        transport: Callable[[], httpx.AsyncBaseTransport] = httpx.AsyncHTTPTransport,
    ) -> None:
        self._limits = limits
        self._resolve = resolve
        self._transport = transport
        self._allowed = [ip_network(network) for network in limits.allowed_networks]

    async def get(self, url: str, max_bytes: int) -> bytes:
        seconds = self._limits.fetch_seconds
        try:
            async with asyncio.timeout(seconds):
                return await self._follow(httpx.URL(url), max_bytes)
        except TimeoutError:
            limit = f"{seconds:g} seconds (media.fetch_seconds)"
            raise _failed(f"it took longer than the limit of {limit}") from None
        except (httpx.InvalidURL, ValueError):
            raise _failed("it is malformed") from None
        except socket.gaierror:
            raise _failed("its host is unknown") from None
        except (httpx.HTTPError, OSError) as error:
            raise _failed(f"the connection failed ({type(error).__name__})") from None

    async def _follow(self, url: httpx.URL, max_bytes: int) -> bytes:
        for _ in range(self._limits.redirects + 1):
            async with self._open(url) as response:
                if response.status_code not in _REDIRECTS or "location" not in response.headers:
                    return await _read(response, max_bytes)
                url = url.join(response.headers["location"])
        limit = f"{self._limits.redirects} times (media.redirects)"
        raise _failed(f"it redirects more than the limit of {limit}")

    @contextlib.asynccontextmanager
    async def _open(self, url: httpx.URL) -> AsyncIterator[httpx.Response]:
        has_valid_port = url.port is None or 0 <= url.port < 65536
        if url.scheme not in ("http", "https") or not url.host or not has_valid_port:
            raise _failed("it does not lead to an http or https address")
        if url.userinfo:
            raise _failed("it holds a user name or password")
        *others, last = await self._checked_addresses(url.raw_host.decode())
        # Loading the certificate authorities takes tens of milliseconds.
        async with await asyncio.to_thread(self._transport) as transport:
            for address in others:
                with contextlib.suppress(httpx.ConnectError):
                    response = await transport.handle_async_request(_request(url, address))
                    break
            else:
                response = await transport.handle_async_request(_request(url, last))
            async with contextlib.aclosing(response):
                yield response

    async def _checked_addresses(self, host: str) -> Sequence[str]:
        addresses = await self._resolve(host)
        if not addresses:
            raise _failed("its host is unknown")
        for address in map(ip_address, addresses):
            is_allowed = any(address in network for network in self._allowed)
            if not is_global(address) and not is_allowed:
                raise _failed("its address is not global, nor in media.allowed_networks")
        return addresses


def _request(url: httpx.URL, address: str) -> httpx.Request:
    """Return a request to the address that was checked: a second look-up might give another."""
    headers = {
        "host": url.netloc.decode(),
        "accept": "*/*",
        "accept-encoding": "identity",
        "user-agent": f"tidemill/{VERSION}",
    }
    extensions = {"sni_hostname": url.raw_host.decode()}
    return httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)


async def _read(response: httpx.Response, max_bytes: int) -> bytes:
    if response.status_code != 200:
        raise _failed(f"its server answered {response.status_code}")
    too_large = _failed(f"it exceeds the limit of {max_bytes} bytes ({SIZE_KEYS})")
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    # Never decompressed, so a small reply cannot grow.
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def _failed(cause: str) -> RequestError:
    return RequestError(f"the URL cannot be fetched: {cause}")
