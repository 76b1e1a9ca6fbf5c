"""Keeps credentials out of everything that is written down."""

import os
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from loaderbench.errors import UsageError

# In the environment, so that a launcher's jobs inherit them without a file.
VARIABLES = {
    "access_key": "LOADERBENCH_ACCESS_KEY",
    "secret_key": "LOADERBENCH_SECRET_KEY",
    "token": "LOADERBENCH_SESSION_TOKEN",
}
MASK = "***"
SHORTEST = 6  # masking anything shorter would also hit ordinary words
FRAGMENT = 2 * SHORTEST  # so much of a secret is masked even where a library has cut off the rest

SECRET_NAME = re.compile(r"(SECRET|TOKEN|PASSWORD|(SECRET|ACCESS|API)_KEY|ACCESS_KEY_ID)$", re.IGNORECASE)
SIGNED = re.compile(
    r"((?:Signature|Credential|AccessKeyId|-Token|(?<=[?&])sig)(?:=|%3D)"  # in a URL or an Authorization header
    r"|(?:Security|S3Session)-Token['\"]?: ?b?['\"]?"  # a header of its own
    r"|<(?:Token-\d+|SignatureProvided|AWSAccessKeyId)>)"  # S3's errors repeat what they were sent
    r"[^\s&,'\"<]+",
    re.IGNORECASE,
)
SIGNED_URL = re.compile(r"[?&](X-\w+-Signature|Signature|sig)=", re.IGNORECASE)
USER_INFO = re.compile(r"(?<=://)[^\s/@]+@")
# An AWS secret may hold slashes, so the password runs to the last @ of its URL.
LOGIN = re.compile(r"(?<=://)([^:/@,]+)(?::((?:(?!://).)*))?@")

_known: set[str] = set()


def take_secrets(overrides: list[str]) -> list[str]:
    """The overrides without their credentials, which move to this process's environment."""
    taken: dict[str, str] = {}

    def take(knob: str, value: str) -> None:
        remember(value)
        if taken.setdefault(knob, value) != value:
            raise UsageError(f"Two different values of storage.{knob} were given: a run uses one set of keys.")

    def take_login(match: re.Match[str]) -> str:
        take("access_key", unquote(match[1]))
        if match[2]:
            take("secret_key", unquote(match[2]))
        return ""

    kept = []
    for override in overrides:
        key, _, value = override.partition("=")
        group, _, knob = key.strip().lstrip("+").partition(".")
        if SIGNED_URL.search(value):
            raise UsageError(f"{key} would put a signed URL into the result files: pass it in the environment.")
        if group == "storage" and knob in VARIABLES:
            take(knob, _plain(value))
        elif group == "storage" and knob in ("url", "endpoint"):
            kept.append(f"{key}={LOGIN.sub(take_login, value)}")
        elif _holds_secret(group, knob, value):
            remember(_plain(value))
            raise UsageError(
                f"{key} would put a credential into the result files: "
                "use storage.access_key, storage.secret_key and storage.token, or the environment."
            )
        else:
            kept.append(override)
    os.environ.update({VARIABLES[knob]: value for knob, value in taken.items()})
    return kept


def remember(*secrets: str | None) -> None:
    """Have `scrub` mask these from now on."""
    _known.update(secret for secret in secrets if secret)


def scrub(text: str) -> str:
    """The text with every known secret masked, and whatever in a URL looks like one. Mask before cutting a text."""
    secrets = _known | {os.environ[name] for name in os.environ if SECRET_NAME.search(name)}
    forms = {form for secret in secrets if len(secret) >= SHORTEST for form in _forms(secret)}
    kept, position = [], 0
    for start, end in sorted(span for form in forms for span in _spans(form, text)):
        if start >= position:
            kept.append(text[position:start])
        position = max(position, end)
    text = MASK.join([*kept, text[position:]])
    return SIGNED.sub(rf"\1{MASK}", USER_INFO.sub(f"{MASK}@", text))


def _forms(secret: str) -> set[str]:
    """As URLs, URLs within URLs, and JSON spell it."""
    encoded = {quote(secret, safe, errors="replace") for safe in ("", "/")}
    encoded |= {re.sub("%..", lambda escape: escape[0].lower(), form) for form in encoded}
    return {secret, secret.replace("/", "\\/"), *encoded, *(form.replace("%", "%25") for form in encoded)}


def _spans(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Where the text has the secret or a fragment of it. Any fragment holds one of these blocks whole."""
    for offset in range(0, len(secret) - SHORTEST + 1, SHORTEST):
        block, end = secret[offset : offset + SHORTEST], 0
        while (start := text.find(block, end)) >= 0:
            end, shift = start + SHORTEST, start - offset
            while start > max(shift, 0) and text[start - 1] == secret[start - 1 - shift]:
                start -= 1
            while end < min(shift + len(secret), len(text)) and text[end] == secret[end - shift]:
                end += 1
            if end - start >= min(len(secret), FRAGMENT):
                yield start, end
            else:
                end = shift + offset + 1  # the block may begin again within itself


def _holds_secret(group: str, knob: str, value: str) -> bool:
    if group == "storage" and not knob:  # a mapping: storage={secret_key:…}
        return "@" in value or any(name in value for name in VARIABLES)
    return group in ("storage", "hydra") and bool(SECRET_NAME.search(knob))


def _plain(value: str) -> str:
    """What Hydra would have made of a quoted value, or of a reference to the environment."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    if reference := re.fullmatch(r"\$\{oc\.env:(\w+)\}", value):
        if reference[1] not in os.environ:
            raise UsageError(f"The environment variable {reference[1]} is not set.")
        return os.environ[reference[1]]
    return value
