"""Patterns for the values of `format` in a schema.

llguidance has its own, but only inside JSON and with no escapes, and its calendar has 29 February
in every year.
"""

from __future__ import annotations

# RFC 3339.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_MINUTE})"
_SECONDS = r"[0-9]+(\.[0-9]+)?S"
_OF_A_DAY = f"T([0-9]+H([0-9]+M)?({_SECONDS})?|[0-9]+M({_SECONDS})?|{_SECONDS})"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"


def _ipv6() -> str:
    """Match eight groups. `::` may stand for a run, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"({group}:{group}|{_IPV4})"
    alternatives = [f"({group}:){{6}}{last_two}"]
    for after in range(8):
        most_before = 7 - after
        start = f"(({group}:){{0,{most_before - 1}}}{group})?" if most_before else ""
        end = group * after
        if after >= 2:
            end = f"({group}:){{{after - 2}}}{last_two}"
        alternatives.append(f"{start}::{end}")
    return "(" + "|".join(alternatives) + ")"


def _uri() -> str:
    """Match a URI of RFC 3986."""

    def character(others: str = "") -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"

    host = rf"(\[{_ipv6()}\]|{character()}*)"
    authority = f"({character(':')}*@)?{host}(:[0-9]*)?"
    segments = f"(/{character(':@')}*)*"
    path = f"(//{authority}{segments}|/?({character(':@')}+{segments})?)"
    trailer = f"{character(':@/?')}*"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:{path}(\?{trailer})?(#{trailer})?"


def _email() -> str:
    """Match an address of RFC 5321, without quoted names."""
    word = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
    return rf"{word}(\.{word})*@({_HOSTNAME}|\[({_IPV4}|IPv6:{_ipv6()})\])"


_WHOLE_VALUES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_OF_A_DAY})?|{_OF_A_DAY}|[0-9]+W)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "hostname": _HOSTNAME,
    "email": _email(),
    "uri": _uri(),
}
STRING_FORMATS = {name: f"^{pattern}$" for name, pattern in _WHOLE_VALUES.items()}
