import pytest

from loaderbench.report.overview import cautions, problems
from loaderbench.results.grouping import configurations
from loaderbench.trial.job import of_error
from simulated import trials


def found(status, *cells):
    speed = 100 if status == "ok" else None
    return configurations(
        [row for workers, own in enumerate(cells) for row in trials(speed, status=status, cells=own, workers=workers)]
    )


def test_warnings_are_of_one_kind_by_their_codes_whatever_their_words():
    first = {"warnings": "A batch of images. | Slow by 1 ms.", "warning_codes": "count_in_doubt | link_late"}
    second = {"warnings": "Slow by 2 ms. | A batch of tokens.", "warning_codes": "server_slow | count_in_doubt"}
    assert [(each.text, len(each.cases)) for each in cautions(found("ok", first, second))] == [
        ("A batch of images.", 2),
        ("Slow by 1 ms.", 1),
        ("Slow by 2 ms.", 1),
    ]


@pytest.mark.parametrize("codes", [{}, {"warning_codes": "drift"}], ids=["no codes", "edited"])
def test_warnings_without_a_code_each_are_of_one_kind_by_their_words(codes):
    cells = [{"warnings": f"Slow by {figure} ms. | {word}."} | codes for figure, word in (("1.5", "A"), ("20", "B"))]
    assert [len(each.cases) for each in cautions(found("ok", *cells))] == [2, 1, 1]


def test_failures_are_of_one_kind_by_their_cause_or_else_by_their_words():
    coded = [{"message": text, "cause_code": "out_of_memory"} for text in ("MemoryError", "Ended by SIGKILL")]
    plain = [{"message": text} for text in ("KeyError: 1", "KeyError: 22", "ValueError: 1")]
    assert [len(each.trials) for each in problems(found("failed", *coded, *plain))] == [2, 2, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:5", "lost_connection"),
        ("Read error [127.0.0.1]:5: Connection reset by peer", "lost_connection"),
        ("The skip connection has another shape", None),
    ],
)
def test_only_a_lost_connection_is_taken_for_one(text, cause):
    assert of_error(RuntimeError(text)).cause == cause
