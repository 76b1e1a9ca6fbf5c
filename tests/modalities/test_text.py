import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from libraries import require_extra
from loaderbench import open_loader
from loaderbench.datasets import catalog
from loaderbench.datasets.text.tokenizer import load_tokenizer
from loaderbench.errors import UsageError
from sources import write, write_parquet

PAIRS = [("Why, café?", 'Two\nlines; "quoted"'), ("NA", "=1+1"), ("\u2028日本語", "7")]
TEXTS = ["\n".join(pair) for pair in PAIRS]
BOTH = '["q", "a"]'
LINES = "".join(json.dumps({"q": q, "a": a, "other": [1]}, ensure_ascii=False) + "\n" for q, a in PAIRS).encode()


@pytest.fixture
def read(tmp_path):
    def read(path, split="train", **knobs):
        return catalog.prepare("text", {"path": str(path), **knobs}, split, tmp_path / "data")

    return read


def texts(data):
    return [row["tokens"].tobytes().decode() for row in data.rows()]


def lines(*documents):
    return "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("q", " a"), *PAIRS[:2], ("", ""), PAIRS[2]])
    return text.getvalue().encode()


def zstd(content):
    require_extra("text")
    import pyarrow

    return pyarrow.compress(content, "zstd", asbytes=True)


def parquet():
    require_extra("text")
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"a": a, "q": q} for q, a in PAIRS]), file)
    return file.getvalue()


FILES = {
    "plain.jsonl": lambda: LINES,
    "windows.JSONL": lambda: b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
    "c4.json.gz": lambda: gzip.compress(LINES),
    "a.jsonl.bz2": lambda: bz2.compress(LINES),
    "a.jsonl.XZ": lambda: lzma.compress(LINES),
    "a.jsonl.zst": lambda: zstd(LINES),
    "a.csv": lambda: table(","),
    "excel.CSV": lambda: b"\xef\xbb\xbf;\r\n" + table(";").replace(b"Two\n", b"Two\r\n"),
    "titled.csv": lambda: b"sep=|\nMy questions|\n\n" + table("|"),
    "capitals.csv": lambda: table(",").replace(b"q, a", b"Q, A"),
    "joined.csv": lambda: table(",").replace(b",\r\n", b"\xef\xbb\xbfq,a\r\n"),
    "joined.jsonl": lambda: LINES.replace(b"\n{", b"\n\xef\xbb\xbf{"),
    "a.tsv.gz": lambda: gzip.compress(table("\t")),
    "a.parquet": parquet,
    "powershell.jsonl": lambda: LINES.decode().encode("utf-16"),
    "unicode text.tsv": lambda: table("\t").decode().encode("utf-16"),
    "array.json": lambda: json.dumps([{"q": q, "a": a} for q, a in PAIRS], indent=2).encode(),
    "one line.json": lambda: json.dumps([{"q": q, "a": a} for q, a in PAIRS]).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_tokens(read, tmp_path, name):
    data = read(write(tmp_path / name, FILES[name]()), field=BOTH)
    assert texts(data) == TEXTS
    assert data.manifest.fingerprint == read(write(tmp_path / "clean.jsonl", lines(*TEXTS))).manifest.fingerprint
    assert {file.name for file in data.folder.iterdir()} == {
        "manifest.json",
        "manifest.npz",
        "notes.json",
        "payloads.bin",
    }


def test_a_tsv_of_one_column_keeps_its_commas(read, tmp_path):
    assert texts(read(write(tmp_path / "a.tsv", b"text\nWell, then; go\n"))) == ["Well, then; go"]


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("sentences", [['"It began', "plainly", 'and ended"'], ['"Wait," he said.', '"Yes"', "so"]])
def test_quotes_between_tabs_or_pipes_may_be_literal(read, tmp_path, delimiter, sentences):
    rows = [("id", "text", "votes"), *((str(n), text, "2") for n, text in enumerate(sentences))]
    assert texts(read(write(tmp_path / "a.tsv", "\n".join(map(delimiter.join, rows)).encode()))) == sentences


def test_literal_quotes_far_into_a_file_swallow_no_rows_in_silence(read, tmp_path):
    file = write(tmp_path / "a.tsv", b"id\ttext\n" + b"0\t%b\n" % (b"x" * 1000) * 300 + b'1\t"a\n2\tb"\n')
    with pytest.raises(UsageError, match="line 302: its quotes do not match"):
        read(file)


def test_without_a_header_a_field_is_a_number(read, tmp_path):
    file = write(tmp_path / "a.csv", b"1,One,first\n2,Two,second\n")
    with pytest.raises(UsageError, match="by their numbers"):
        read(file)
    assert texts(read(file, field='["2", "3"]')) == ["One\nfirst", "Two\nsecond"]


def test_a_value_is_never_taken_for_the_header(read, tmp_path):
    assert texts(read(write(tmp_path / "a.csv", b'text\none\n"a, text, b"\n'))) == ["one", "a, text, b"]
    assert texts(read(write(tmp_path / "b.csv", b"doc.id,text\n1,one\n"))) == ["one"]
    with pytest.raises(UsageError, match="no field 'text', only 'type', 'body'"):
        read(write(tmp_path / "c.csv", b"type,body\ntext,one\ntext,two\n"))


def test_a_txt_file_in_another_script_is_one_bad_document(read, tmp_path):
    write(tmp_path / "set" / "a.txt", "日本語です".encode("shift_jis"))
    write(tmp_path / "set" / "b.txt", b"fine")
    assert texts(read(tmp_path / "set", skip_bad=True)) == ["fine"]


def test_an_encoding_is_western_or_named(read, tmp_path):
    assert texts(read(write(tmp_path / "a.csv", "text\nthé — £5".encode("cp1252")))) == ["thé — £5"]
    file = write(tmp_path / "b.csv", "text\nДобрый день".encode("cp1251"))  # noqa: RUF001
    with pytest.raises(UsageError, match=r"dataset\.encoding"):
        read(file, skip_bad=True)
    assert texts(read(file, encoding="cp1251")) == ["Добрый день"]
    with pytest.raises(UsageError, match="klingon is unknown"):
        read(file, encoding="klingon")


def test_a_long_file_is_not_misread_where_its_start_ends_within_a_character(read, tmp_path):
    for shift in ("", "a", "ab"):
        documents = [shift, *["日本語" * 1000] * 40][not shift :]
        assert (
            texts(read(write(tmp_path / "a.csv", "\n".join(["text", *documents]).encode()), sequence_length=9000))
            == documents
        )


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]},
            "messages.content",
        ),
        ({"talk": [{"from": "human", "value": "Hi"}, {"content": [{"type": "text", "text": "Yes?"}]}]}, "talk"),
        ({"pair": {"en": "Hi", "de": "Yes?"}}, '["pair.en", "pair.de"]'),
    ],
)
def test_a_chat_is_the_contents_of_its_turns(read, tmp_path, row, field):
    assert texts(read(write(tmp_path / "a.jsonl", json.dumps(row).encode()), field=field)) == ["Hi\nYes?"]


def test_one_of_several_fields_may_be_null_or_absent_but_not_misspelt(read, tmp_path):
    file = write(tmp_path / "a.jsonl", b'{"q": "x"}\n{"q": "y", "a": null}\n{"q": "z", "a": "1"}')
    assert texts(read(file, field=BOTH)) == ["x\n", "y\n", "z\n1"]
    with pytest.raises(UsageError, match="no field 'b'"):
        read(file, field='["q", "b"]', skip_bad=True)


def test_a_column_may_give_the_splits(read, tmp_path):
    file = write(tmp_path / "a.csv", b"text,split\na,TRAIN\nb,valid\nc,train\nd,test\n")
    assert [texts(read(file, split)) for split in ("train", "val", "test")] == [["a", "c"], ["b"], ["d"]]


def test_txt_files_that_differ_only_in_a_split_are_not_pooled(read, tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / "set" / f"wiki.{split}.txt", split.encode())
    assert (texts(read(tmp_path / "set")), texts(read(tmp_path / "set", "val"))) == (["train"], ["valid"])


def test_a_folder_that_hugging_face_saved_is_read(read, tmp_path):
    require_extra("text")
    import pyarrow

    files = {"train/data-00000-of-00001": ["a", "b"], "train/cache-1f": ["mapped"], "test/data-00000-of-00001": ["c"]}
    for name, documents in files.items():
        folder, table = write(tmp_path / "set" / f"{name}.arrow", b"").parent, pyarrow.table({"text": documents})
        write(folder / "state.json", b"{\n}")
        with (pyarrow.ipc.new_stream if documents[1:] else pyarrow.ipc.new_file)(
            tmp_path / "set" / f"{name}.arrow", table.schema
        ) as writer:
            writer.write(table)
    assert (texts(read(tmp_path / "set")), texts(read(tmp_path / "set", "val"))) == (["a", "b"], ["c"])
    with pytest.raises(UsageError, match=r"is Arrow.*to_parquet"):
        catalog.prepare("folder", {"path": str(tmp_path / "set")}, "train", tmp_path / "data")


def tokens(data):
    return [row["tokens"].tolist() for row in data.rows()]


def test_token_ids_in_a_column_are_stored_as_they_are(read, tmp_path):
    require_extra("text")
    file = write_parquet(tmp_path / "a.parquet", {"input_ids": [[], [5, 6, 7], [70_000]]})
    data = read(file, field="input_ids")
    assert (tokens(data), data.manifest.metadata["vocab_size"]) == ([[5, 6, 7], [70_000]], 70_001)
    assert tokens(read(file, field="input_ids", packing=True, sequence_length=2)) == [[5, 6], [7, 70_000]]
    with pytest.raises(UsageError, match="token ids already"):
        read(file, field="input_ids", tokenize="live")
    with open_loader(
        {"dataset": "text", "dataset.path": file, "dataset.field": "input_ids", "workers": 0}, tmp_path / "data"
    ) as loader:
        assert [sorted(batch["input_ids"].tolist()) for batch in loader] == [[[5, 6, 7], [70_000, 0, 0]]]


def test_a_flat_file_of_token_ids_is_cut_into_sequences_and_loses_none(read, tmp_path):
    ids = np.arange(50_000, 50_005)
    expected = [[50_000, 50_001], [50_002, 50_003], [50_004]]
    assert tokens(read(write(tmp_path / "a.bin", ids.astype("<u2").tobytes()), sequence_length=2)) == expected
    np.save(tmp_path / "a.npy", ids)
    assert tokens(read(tmp_path / "a.npy", sequence_length=2)) == expected
    wide = write(tmp_path / "b.bin", np.array([*ids, 128_000], "<u4").tobytes())
    with pytest.raises(UsageError, match=r"dataset\.token_dtype"):
        read(wide)
    assert tokens(read(wide, token_dtype="uint32")) == [[*ids, 128_000]]


def test_a_long_zstandard_window_gets_the_command_that_unpacks_it(read, tmp_path):
    require_extra("text")
    line = lines("a")
    # A frame with a window of 2**31 bytes, and one last block that is not compressed.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(line) << 3 | 1).to_bytes(3, "little") + line
    with pytest.raises(UsageError, match="zstd -d --long=31"):
        read(write(tmp_path / "a.jsonl.zst", frame), skip_bad=True)


def test_a_folder_of_txt_has_a_document_in_each_file(read, tmp_path, caplog):
    for name, text in {"a/the train.TXT": "\ufeffone\r\ntwo", "b.txt": "three", "c.txt": " \n", ".d.txt": "no"}.items():
        write(tmp_path / "books" / name, text.encode())
    write(tmp_path / "books" / "dataset_info.json", b"{}")
    assert texts(read(tmp_path / "books")) == ["three", "one\ntwo"]
    assert "Left out 1 of the documents, which are empty" in caplog.text
    assert "left out the .json files" in caplog.text


@pytest.mark.parametrize(
    ("train", "val"),
    [("train-00000-of-1", "validation-00000-of-1"), ("train/0", "Test/0"), ("part-0", "valid")],
)
def test_splits_are_never_pooled(read, tmp_path, train, val):
    for name, text in ((train, "taught"), (val, "held out")):
        write(tmp_path / "set" / f"{name}.jsonl", lines(text))
    assert (texts(read(tmp_path / "set")), texts(read(tmp_path / "set", "val"))) == (["taught"], ["held out"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.jsonl", b'\n{"text": "cut', "b.jsonl, line 2: not JSON"),
        ("b.jsonl", b'{"text": null}', "line 1: its 'text' is null"),
        ("b.jsonl", b'{"text": NaN}', "line 1: its 'text' is null"),
        ("b.jsonl", b'{"body": "x"}', "line 1: it has no field 'text', only 'body'"),
        ("b.jsonl", b'{"text": "caf\xe9"}', "line 1: it is not UTF-8"),
        ("b.jsonl", b'[{"text": "x', "b.jsonl: item 1 is not JSON"),
        ("b.jsonl.gz", gzip.compress(lines("x"), mtime=0)[:12], "b.jsonl.gz: Compressed file ended"),
        ("b.jsonl", lines("x" * 300), r"line 1: .* limit of 100 characters \(dataset.max_characters\)"),
    ],
)
def test_a_broken_line_is_named_or_counted(read, tmp_path, caplog, name, content, cause):
    for file, data in {"a.jsonl": lines("first"), name: content, "c.jsonl": lines("last")}.items():
        write(tmp_path / "set" / file, data)
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / "set", max_characters=100)
    assert texts(read(tmp_path / "set", max_characters=100, skip_bad=True)) == ["first", "last"]
    assert "Skipped 1 of the documents" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "knobs", "cause"),
    [
        ("a.jsonl", LINES, {}, "only 'q', 'a', 'other'. Name one or several in dataset.field"),
        ("a.csv", b'text\n"a\nb"\nc,d\n', {}, "line 4: it has 2 cells, and the header 1"),
        ("a.csv", b'text\nfine\n"open\n', {}, "line 3: its quotes do not match"),
        ("a.csv", b"text,text\na,b\n", {}, "several columns called text"),
        ("a.csv", b"text\n" + b"x" * 500, {"max_characters": 100}, "line 2: it is longer than the limit"),
        ("a.txt", b"x" * 101, {"max_characters": 100}, "a.txt: it is longer than the limit"),
        ("a.jsonl", b"", {}, "no document with any text"),
        ("a.doc", b"x", {}, "There is no text in"),
        ("a.txt", b"x", {"samples": 2}, "has only 1 documents"),
        ("a.txt", b"x", {"packing": True}, "too few for one block"),
        ("a.txt", b"x", {"packing": True, "tokenize": "live"}, "needs dataset.tokenize=ahead"),
        ("a.txt", b"x", {"tokenizer": "./absent.json"}, "Cannot read dataset.tokenizer"),
    ],
)
def test_refusals_name_their_cause(read, tmp_path, name, content, knobs, cause):
    with pytest.raises(UsageError, match=cause):
        read(write(tmp_path / name, content), **knobs)


def test_each_line_that_an_open_quote_swallows_is_counted(read, tmp_path, caplog):
    assert texts(read(write(tmp_path / "a.csv", b'text\nfine\n"open\nlost\nlost too\n'), skip_bad=True)) == ["fine"]
    assert "Skipped 3 of the documents" in caplog.text


def test_truncation_and_the_remainder_of_packing_are_counted(read, tmp_path, caplog):
    file = write(tmp_path / "a.jsonl", lines("abcdefghi", "jk", "lmn"))
    assert texts(read(file, sequence_length=4)) == ["abcd", "jk", "lmn"]
    assert "Truncated 1 of the documents to dataset.sequence_length=4, losing 5 tokens" in caplog.text
    assert texts(read(file, sequence_length=4, packing=True)) == ["abcd", "efgh", "ijkl"]
    assert "leaves out the last 2 tokens" in caplog.text


@pytest.mark.parametrize(("last", "dtype"), [(255, "uint8"), (65_535, "uint16"), (65_536, "uint32")])
def test_a_tokenizers_ids_are_stored_in_the_smallest_type_and_are_the_same_live(read, tmp_path, last, dtype):
    require_extra("text")
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "z": last}, "unk_token": "?"}
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}  # to be ignored
    saved = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model, "truncation": truncation}
    folder = write(tmp_path / "own" / "tokenizer.json", json.dumps(saved).encode()).parent
    file = write(tmp_path / "a.jsonl", lines("z a what z a"))
    tokens = read(file, tokenizer=str(folder), sequence_length=4).row(0)["tokens"]
    assert (tokens.tolist(), tokens.dtype) == ([last, 1, 0, last], dtype)
    keys = {"dataset": "text", "dataset.path": file, "dataset.tokenizer": folder, "dataset.sequence_length": 4}
    with open_loader(keys | {"dataset.tokenize": "live", "workers": 0}, tmp_path / "data") as loader:
        assert [batch["input_ids"].tolist() for batch in loader] == [[tokens.tolist()]]


def test_a_tokenizer_travels_to_a_worker_and_keeps_to_one_thread_there():
    require_extra("text")
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 7}, "unk_token": "?"}
    sent = pickle.dumps(load_tokenizer(json.dumps({"version": "1.0", "model": model})))
    program = (
        "import pickle, sys, tokenizers as t; print(pickle.load(sys.stdin.buffer).encode(b'a'), t.get_max_threads())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-Pc", program], input=sent, env=environment) == b"[7] 1\n"


def test_a_changed_file_is_noticed(read, tmp_path):
    assert texts(read(write(tmp_path / "a.txt", b"old"))) == ["old"]
    assert texts(read(write(tmp_path / "a.txt", b"newer"))) == ["newer"]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", b"", b'{"text": "%b"}\n', b""),
        ("a.csv", b"text\n", b"%b\n", b""),
        ("a.json", b"[", b'{"text": "%b"},', b"]"),
    ],
)
def test_the_text_is_never_held_whole(read, tmp_path, name, start, row, end):
    file = write(tmp_path / name, start + (row % (b"x" * 20_000) * 1000).rstrip(b",") + end)
    tracemalloc.start()
    try:
        read(file, packing=True, sequence_length=20_000)
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_random_text_has_a_long_tail(tmp_path):
    lengths = catalog.prepare("random_text", {"samples": 2000}, "train", tmp_path).manifest.columns["length"]
    assert np.percentile(lengths, [10, 50, 90]) == pytest.approx([95, 300, 950], rel=0.15)


def test_the_padding_of_stored_token_ids_is_not_counted_as_tokens(read, tmp_path):
    columns = {"input_ids": [[5, 6, 0], [0, 0, 7]], "attention_mask": [[1, 1, 0], [0, 0, 1]]}
    assert tokens(read(write_parquet(tmp_path / "a.parquet", columns), field="input_ids")) == [[5, 6], [7]]
