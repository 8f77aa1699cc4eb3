"""A pattern for each "format" of a string, or None where any string will do.

They leave out what the standards allow but parsers refuse, such as a leap second. llguidance has patterns of its own,
but they admit 29 February in any year, and are of no use for a string that is not written as JSON.
"""

from __future__ import annotations

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_HOUR_AND_MINUTE}:[0-5][0-9](?:[.][0-9]{{1,9}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"

_CLOCK_SPAN = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_DURATION = f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_CLOCK_SPAN})?|{_CLOCK_SPAN}|#W)".replace("#", "[0-9]{1,6}")

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = f"{_OCTET}(?:[.]{_OCTET}){{3}}"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,38}[A-Za-z0-9])?"
_HOSTNAME = f"{_LABEL}(?:[.]{_LABEL}){{0,5}}"  # which keeps it within 253 characters
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = f"{_ATOM}(?:[.]{_ATOM})*@{_LABEL}(?:[.]{_LABEL}){{1,5}}"


def _groups(least: int, most: int) -> str:
    some = f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(0, least - 1)},{most - 1}}}"
    return "" if not most else some if least else f"(?:{some})?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))])

_IN_A_URI = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_AUTHORITY = rf"(?:[A-Za-z0-9._~-]+|\[(?:{_IPV6})\])(?::[0-9]{{1,5}})?"
_QUERY_AND_FRAGMENT = f"(?:[?](?:{_IN_A_URI}|[/?])*)?(?:#(?:{_IN_A_URI}|[/?])*)?"
_SEGMENTS = f"(?:/{_IN_A_URI}*)*"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:(?://(?:{_AUTHORITY})?|/?{_IN_A_URI}+){_SEGMENTS}{_QUERY_AND_FRAGMENT}"
_URI_REFERENCE = f"{_URI}|(?:/|/?[A-Za-z0-9._~-]+{_SEGMENTS})?{_QUERY_AND_FRAGMENT}"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


STRING_FORMATS: dict[str, str | None] = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "uuid": _uuid(),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    # The rest are pydantic's.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": f"(?:{_BASE64}{{4}})*(?:{_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?",
    **dict.fromkeys(("binary", "password", "path", "file-path", "directory-path")),
}
