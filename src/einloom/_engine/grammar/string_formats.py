"""What each "format" of a string comes to, as other keywords.

llguidance's own dates admit 29 February in any year, the year 0 and a 60th second, all of which parsers refuse.
"""

from __future__ import annotations

from typing import Any

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_HOUR_AND_MINUTE}:[0-5][0-9](?:[.][0-9]{{1,9}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"


def _matching(pattern: str) -> dict[str, Any]:
    return {"pattern": f"^{pattern}$"}


def _uuid(version: str = _HEX, variant: str = _HEX) -> dict[str, Any]:
    return _matching(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}")


STRING_FORMATS: dict[str, dict[str, Any]] = {
    "date": _matching(_DATE),
    "time": _matching(_TIME),
    "date-time": _matching(f"{_DATE}T{_TIME}"),
    "uuid": _uuid(),
    "hostname": {"format": "hostname", "maxLength": 253},
    **{name: {"format": name} for name in ("duration", "email", "ipv4", "ipv6", "uri")},
    # Each of these is a wider kind, of which the model is given a part.
    **{name: {"format": "uri"} for name in ("uri-reference", "iri", "iri-reference")},
    "idn-email": {"format": "email"},
    # The rest are pydantic's.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "base64": _matching(f"(?:{_BASE64}{{4}})*(?:{_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?"),
    **{name: {} for name in ("binary", "password", "path", "file-path", "directory-path")},
}
