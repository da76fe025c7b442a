"""Checks `connect`'s `lake` URL and `lake_options`, which have pyiceberg's names.

No error here quotes a value, since a credential may have been put in the wrong place.
"""

import re
from collections.abc import Mapping

from forebay.errors import InvalidError, did_you_mean

_SECONDS = r"(?=.*[1-9])\d{1,6}(\.\d+)?", "a positive number of seconds"
_CREDENTIAL = r"[ -~]+", "printable ASCII"
_S3 = {
    "s3.endpoint": (r"https?://[^\s/]\S*", "an http:// or https:// URL"),
    "s3.region": (r"[A-Za-z0-9-]+", "the name of a region"),
    "s3.force-virtual-addressing": ("true|false", "'true' or 'false'"),
    "s3.connect-timeout": _SECONDS,
    "s3.request-timeout": _SECONDS,
    "s3.access-key-id": _CREDENTIAL,
    "s3.secret-access-key": _CREDENTIAL,
    "s3.session-token": _CREDENTIAL,
}
_S3_CREDENTIALS = {name for name, rule in _S3.items() if rule is _CREDENTIAL}
# Any option that is not named here may be a secret, and is never stored.
_REMEMBERED = (_S3.keys() - _S3_CREDENTIALS) | {
    "name",
    "type",
    "uri",
    "warehouse",
    "prefix",
    "scope",
    "oauth2-server-uri",
    "rest.sigv4-enabled",
    "rest.signing-name",
    "rest.signing-region",
    "glue.id",
    "glue.region",
    "glue.endpoint",
}


def is_s3(location: str | None) -> bool:
    return location is not None and location.startswith("s3://")


def checked_url(url: str) -> str:
    """The URL of a lake on S3, without a closing slash."""
    _refuse_credentials("`lake`", url)
    url = url.rstrip("/")
    if not re.fullmatch(r"s3://[A-Za-z0-9][A-Za-z0-9._-]+(/(?!\.\.?(/|$))[^/#\x00-\x1f]+)*", url):
        raise InvalidError("`lake` must be a folder, or a URL like s3://bucket/prefix.")
    return url


def checked_options(options: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(options, Mapping) or not all(
        isinstance(text, str) for pair in options.items() for text in pair
    ):
        raise InvalidError("`lake_options` must be a dict whose keys and values are strings.")
    for name, value in options.items():
        if name in _REMEMBERED:
            _refuse_credentials(f"lake option '{name}'", value)
        if name.lower().startswith("s3."):
            _check_s3_option(name, value)
    if options.get("py-catalog-impl") and not options.get("name"):
        # Code to run is not stored. The name keeps a later connection from the default catalog.
        raise InvalidError("lake option 'py-catalog-impl' needs the option 'name' too.")
    given = {name for name in _S3_CREDENTIALS if options.get(name)}
    if given and not given >= {"s3.access-key-id", "s3.secret-access-key"}:
        raise InvalidError(
            "S3 credentials in `lake_options` need both 's3.access-key-id' and "
            "'s3.secret-access-key'."
        )
    return dict(options)


def _check_s3_option(name: str, value: str) -> None:
    if name not in _S3:
        hint = did_you_mean(name, _S3)
        raise InvalidError(
            f"lake option '{name}' is not supported.{hint} Those for S3 are {', '.join(_S3)}."
        )
    pattern, meaning = _S3[name]
    if value and not re.fullmatch(pattern, value):
        raise InvalidError(f"lake option '{name}' must be {meaning}.")


def _refuse_credentials(what: str, url: str) -> None:
    if re.match(r"[^/]*://[^/].*[@?]|[^/]*:///.*\?", url, re.DOTALL):
        raise InvalidError(
            f"{what} is stored in the warehouse, so it cannot hold a user, a password or a query. "
            "Pass credentials as options of their own, or in environment variables."
        )


def in_effect(stored: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """A given option replaces a stored one, and an empty one removes it."""
    return {name: value for name, value in {**stored, **given}.items() if value}


def remembered(options: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if name in _REMEMBERED}


def check_used(location: str | None, given: Mapping[str, str]) -> None:
    unused = [name for name, value in given.items() if value and name in _S3]
    if unused and not is_s3(location):
        raise InvalidError(
            f"lake option '{unused[0]}' needs a lake on S3. Pass lake='s3://bucket/prefix' too."
        )
