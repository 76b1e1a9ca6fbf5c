"""No part of a secret reaches a message, however the message was cut or spelt."""

import base64
import os
import random
import subprocess
import sys
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.errors import UsageError
from loaderbench.storage.secrets import FRAGMENT, remember, scrub, take_secrets
from loaderbench.trial import job

TOKEN = base64.b64encode(random.Random(0).randbytes(601)).decode()
ENCODED = quote(TOKEN, safe="")
LOWER = ENCODED.replace("%2F", "%2f").replace("%2B", "%2b").replace("%3D", "%3d")
FORMS = [TOKEN, ENCODED, quote(TOKEN), quote(ENCODED), LOWER, TOKEN.replace("/", "\\/")]


@pytest.fixture(scope="module", autouse=True)
def known():
    remember(TOKEN)


@settings(deadline=None, derandomize=True)
@given(st.sampled_from(FORMS), st.integers(0, len(TOKEN) - FRAGMENT), st.integers(FRAGMENT, 1000))
def test_any_fragment_is_masked_in_any_spelling(form, start, length):
    assert scrub(f"before {form[start : start + length]} after") == "before *** after"


def test_text_that_only_resembles_a_secret_is_kept():
    remember("training-password-1")
    assert scrub("training-set, and password-1") == "training-set, and password-1"


@pytest.mark.parametrize("words_after", [0, 197, 1000])
def test_a_message_is_masked_before_it_is_cut(words_after):
    error = OSError(f"{'.' * 187} {TOKEN} {'.' * words_after}")
    assert set(job.of_error(error).message) <= set("OSError: .…*")


@pytest.mark.parametrize(
    "text",
    [
        "https://host/key?X-Amz-Credential=unknown&X-Amz-Security-Token=unknown&X-Amz-Signature=unknown",
        "https://host/key?AWSAccessKeyId=unknown&Signature=unknown",
        "https://host/?next=%3FX-Amz-Signature%3Dunknown",
        "https://host/key?sv=1&sig=unknown",
        "{'X-Amz-Security-Token': b'unknown'} x-amz-s3session-token:unknown",
        "<Error><Token-0>unknown</Token-0><SignatureProvided>unknown</SignatureProvided></Error>",
    ],
)
def test_signatures_are_masked_without_being_known(text):
    assert scrub(text) == text.replace("unknown", "***")


def test_a_signed_url_is_no_setting():
    with pytest.raises(UsageError, match=r"^storage\.url would put a signed URL into the result files"):
        take_secrets(["storage.url=s3://bucket/key?X-Amz-Signature=abc"])


def test_a_token_in_a_loaders_error_reaches_neither_terminal_nor_files(command, tmp_path):
    os.environ["AWS_SESSION_TOKEN"] = TOKEN
    (tmp_path / "mine.py").write_text(f"def make(spec):\n    raise OSError('Cannot get /key?t={ENCODED}')\n")
    done = command("run loader=custom loader.factory=mine.py:make gpus=0 repeats=1 out=out")
    files = [path.read_text() for path in (tmp_path / "out").rglob("*.*") if path.suffix != ".png"]
    assert "Cannot get /key?t=***" in (tmp_path / "out/trials.csv").read_text()
    assert not any(ENCODED[-20:-10] in text for text in [done.stdout, done.stderr, *files])


def test_debug_shows_a_trial_s_traceback_masked(command, tmp_path):
    (tmp_path / "mine.py").write_text(f"def make(spec):\n    raise OSError('Cannot get /key?t={ENCODED}')\n")
    keys = "loader=custom loader.factory=mine.py:make gpus=0 repeats=1 out=out"
    plain, debug = command(f"run {keys}"), command(f"run {keys} --debug")
    assert (plain.returncode, debug.returncode, "Traceback" in plain.stderr) == (1, 1, False)
    assert 'mine.py", line 2, in make' in debug.stderr
    assert "OSError: Cannot get /key?t=***" in debug.stderr
    assert ENCODED[-20:-10] not in debug.stderr


def test_debug_shows_what_lies_behind_a_refusal_masked(command, monkeypatch):
    def refuse(_):
        try:
            raise OSError(f"Cannot get {TOKEN}")
        except OSError:
            raise UsageError("Try again.") from None

    monkeypatch.setattr("loaderbench.cli.loaders.main", refuse)
    plain, debug = command("loaders"), command("--debug loaders")
    assert (plain.returncode, plain.stderr, debug.returncode) == (2, "loaderbench: Try again.\n", 2)
    assert "OSError: Cannot get ***\n" in debug.stderr
    assert debug.stderr.endswith(plain.stderr)


def test_an_error_of_our_own_is_masked_too():
    code = "from loaderbench.cli import loaders, main; import os; loaders.main = lambda _: {}[os.environ['A_TOKEN']]"
    command = [sys.executable, "-Pc", f"{code}; main.main(['loaders'])"]
    done = subprocess.run(command, env=os.environ | {"A_TOKEN": TOKEN}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "KeyError: '***'")
