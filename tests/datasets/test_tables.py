"""Every rule for tables beside the data holds for images, audio and video alike."""

import io
import json
from functools import cache

import numpy as np
import pytest

from layouts import image
from libraries import require_extra
from loaderbench.datasets import catalog
from loaderbench.datasets.video.sources import encode
from loaderbench.errors import UsageError
from sources import write


@cache
def recording(number):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, np.full(80, number / 100), 8000, format="wav")
    return file.getvalue()


@cache
def clip(number):
    return encode([np.full((16, 16, 3), 10 * number, np.uint8)])


class Files:
    """Names are written without their suffix, and tables have `.EXT` for it."""

    def __init__(self, root, dataset, suffix, content):
        self.root, self.dataset, self.suffix, self.content, self.names = root, dataset, suffix, content, {}

    def put(self, *names):
        for name in names:
            self.names[write(self.root / f"{name}.{self.suffix}", self.content(len(self.names))).read_bytes()] = name

    def table(self, name, *lines, encoding="utf-8"):
        return write(self.root / name, "\n".join(lines).replace("EXT", self.suffix).encode(encoding))

    def read(self, path=".", split="train", **knobs):
        """The class of each sample, by its name."""
        data = catalog.prepare(self.dataset, {"path": str(self.root / path), **knobs}, split, self.root.parent / "data")
        found = {self.names[data.payload(row["id"])]: data.manifest.classes[row["label"]] for row in data.rows()}
        assert len(found) == len(data)
        return found


@pytest.fixture(
    params=[("folder", "jpg", image), ("audio", "wav", recording), ("video", "mp4", clip)], ids=lambda one: one[0]
)
def files(request, tmp_path):
    if request.param[0] != "folder":
        require_extra(request.param[0])
    return Files(tmp_path / "set", *request.param)


def test_the_label_column_is_found_or_named(files):
    files.put(*"0123")
    files.table("metadata.csv", "file_name,species,site", "0.EXT,owl,x", "1.EXT,wren,x", "2.EXT,owl,y", "3.EXT,wren,y")
    for path in (".", "metadata.csv"):
        assert files.read(path) == {"0": "owl", "1": "wren", "2": "owl", "3": "wren"}
        assert files.read(path, label_column="site") == {"0": "x", "1": "x", "2": "y", "3": "y"}


def test_folds_are_no_classes_and_names_are_preferred_to_ids(files):
    files.put("all/fold1/a", "all/fold1/b", "all/fold2/c")
    files.table("metadata/sounds.csv", "slice,fold,classID,class", "a.EXT,1,0,dog", "b.EXT,1,1,drill", "c.EXT,2,0,dog")
    expected = {"all/fold1/a": "dog", "all/fold1/b": "drill", "all/fold2/c": "dog"}
    assert files.read() == files.read("metadata/sounds.csv") == expected


def test_a_table_for_each_split_may_give_bare_names(files):
    files.put("clips/0", "clips/1", "clips/2")
    files.table("train.tsv", "client\tpath\tsentence", "a\t0.EXT\tHello.", "b\t1.EXT\tHello.")
    files.table("test.tsv", "client\tpath\tsentence", "c\t2.EXT\tHello.")
    assert set(files.read()) == set(files.read("train.tsv")) == {"clips/0", "clips/1"}
    assert set(files.read(split="val")) == {"clips/2"}


def test_the_root_says_which_folder_the_names_refer_to(files):
    files.put("old/0", "new/0")
    files.table("lists/all.csv", "file,label", "0.EXT,x")
    with pytest.raises(UsageError, match=r"0\.\w+ may be .*dataset\.root"):
        files.read("lists/all.csv")
    assert files.read("lists/all.csv", root=str(files.root / "new")) == files.read(root="new") == {"new/0": "x"}
    with pytest.raises(UsageError, match=r"There is no folder .*gone"):
        files.read("lists/all.csv", root="gone")


def test_a_manifest_may_name_files_elsewhere(files):
    files.put("far/0", "far/1")
    rows = ({"path": f"{files.root}/far/0.EXT", "label": "a"}, {"path": "../far/1.EXT", "label": "b"})
    files.table("near/manifest.jsonl", *map(json.dumps, rows))
    assert files.read("near") == files.read("near/manifest.jsonl") == {"far/0": "a", "far/1": "b"}


@pytest.mark.parametrize("suffix", ["csv", "txt"])
def test_lists_without_a_header_give_splits_and_labels(files, suffix):
    files.put("all/0", "all/1", "all/2")
    files.table(f"train.{suffix}", "all/0.EXT 0", "all/1.EXT 1")
    files.table(f"val.{suffix}", "all/2.EXT 0")
    assert files.read() == files.read(f"train.{suffix}") == {"all/0": "0", "all/1": "1"}
    assert files.read(split="val") == {"all/2": "0"}


def test_what_no_list_holds_out_is_the_training_split(files):
    files.put("yes/0", "yes/1", "no/0", "no/1")
    files.table("validation_list.txt", "yes/1.EXT")
    files.table("testing_list.txt", "no/1.EXT")
    assert (files.read(), files.read(split="val")) == ({"yes/0": "yes", "no/0": "no"}, {"yes/1": "yes"})


def test_several_lists_for_a_split_are_refused_and_not_passed_over(files):
    files.put("run/0", "run/1", "swim/2")
    files.table("lists/trainlist01.txt", "run/0.EXT", "swim/2.EXT")
    files.table("lists/trainlist02.txt", "run/1.EXT", "swim/2.EXT")
    with pytest.raises(UsageError, match=r"set dataset\.labels to one"):
        files.read()
    assert files.read(labels="lists/trainlist01.txt") == {"run/0": "run", "swim/2": "swim"}


@pytest.mark.parametrize("header", ["file_name,label,split", "file_name,label,Part of", ""])
def test_a_split_is_one_in_any_spelling(files, header):
    files.put(*"0123")
    files.table("metadata.csv", header, "0.EXT,a,TRAIN", "1.EXT,a,train", "2.EXT,a,Training", "3.EXT,a,test")
    assert set(files.read()) == set(files.read("metadata.csv")) == set("012")


def test_splits_of_other_names_are_not_pooled(files):
    files.put(*"01")
    files.table("metadata.csv", "file_name,label,split", "0.EXT,a,A", "1.EXT,a,B")
    with pytest.raises(UsageError, match=r"dataset\.split"):
        files.read()
    assert set(files.read(split="B")) == {"1"}


@pytest.mark.parametrize("sentences", [['"It began', "plainly", 'and ended"'], ['"Wait," he said.', "one", "two"]])
def test_literal_quotes_swallow_no_row(files, sentences):
    files.put(*"012")
    files.table("a.tsv", "path\tsentence\tlabel", *(f"{n}.EXT\t{text}\tx" for n, text in enumerate(sentences)))
    assert files.read() == files.read("a.tsv") == dict.fromkeys("012", "x")


def test_transcripts_between_pipes_are_no_labels(files):
    files.put(*(f"wavs/take{n}" for n in range(3)))
    files.table("metadata.csv", *(f"take{n}|Well, take {n}|Well, take {n}" for n in range(3)))
    for path in (".", "metadata.csv"):
        found = files.read(path)
        assert (len(found), len(set(found.values()))) == (3, 1)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("label", ["scab", "rust", "scab rust"]),
        ("label", ["a|b", "c", "c"]),
        ("label", ["0 5", "1", "2"]),
        ("label", ["\"['a', 'b']\"", "['c']", "['c']"]),
        ("labels", ["haze primary", "clear primary", "haze water"]),
    ],
)
def test_several_labels_in_a_cell_are_refused_until_the_column_is_named(files, header, cells):
    files.put(*"012")
    files.table("train.csv", f"file,{header}", *(f"{n}.EXT,{cell}" for n, cell in enumerate(cells)))
    with pytest.raises(UsageError, match=rf"several labels in a cell.*dataset\.label_column={header}"):
        files.read()
    assert files.read(label_column=header)["2"] == cells[2]


def test_a_class_may_have_several_words(files):
    files.put(*"012")
    files.table("train.csv", "file,label", "0.EXT,hot dog", "1.EXT,dog", '2.EXT,"tench, Tinca tinca"')
    assert files.read() == {"0": "hot dog", "1": "dog", "2": "tench, Tinca tinca"}


def test_a_json_array_may_hold_each_label_in_a_list(files):
    files.put(*"01")
    files.table("labels.json", json.dumps([{"file": f"{n}.EXT", "label": [name]} for n, name in enumerate("ab")]))
    assert files.read() == {"0": "a", "1": "b"}
    files.table("labels.json", json.dumps([{"file": "0.EXT", "label": ["a", "b"]}]))
    with pytest.raises(UsageError, match="several labels in a cell"):
        files.read()


@pytest.mark.parametrize(
    ("encoding", "names"), [("shift_jis", "犬猫鳥"), ("gbk", "狗猫鸟"), ("cp1251", ["пёс", "кот", "чиж"])]
)
def test_labels_in_another_script_are_never_garbled(files, encoding, names):
    files.put(*"012")
    files.table("labels.csv", "file,label", *(f"{n}.EXT,{name}" for n, name in enumerate(names)), encoding=encoding)
    with pytest.raises(UsageError, match=r"dataset\.encoding"):
        files.read()
    assert files.read(encoding=encoding) == dict(zip("012", names, strict=True))


@pytest.mark.parametrize("columns", ["x,y", "start_frame,end_frame"])
def test_columns_that_mark_parts_of_a_file_are_understood_or_named(files, columns):
    files.put("0")
    files.table("a.csv", f"file,label,{columns}", "0.EXT,a,0,4", "0.EXT,a,4,8")
    for path in (".", "a.csv"):
        with pytest.raises(UsageError, match=rf"{columns.split(',')[0]}.*dataset\.whole_files=true"):
            files.read(path, skip_bad=True)
    assert files.read(whole_files=True) == {"0": "a"}


def test_of_several_unnamed_numbers_none_is_taken_for_the_label(files):
    files.put(*"01")
    files.table("train.txt", "0.EXT 300 1", "1.EXT 120 0")
    with pytest.raises(UsageError, match="column 2 and column 3 may each be the label"):
        files.read()
    assert files.read(label_column="3") == {"0": "1", "1": "0"}


def test_a_broken_row_is_named_or_skipped(files):
    files.put(*"012")
    files.table("labels.csv", "file,label", "0.EXT,a", "1.EXT,a, b", "2.EXT,b")
    with pytest.raises(UsageError, match="line 3: it has 3 cells"):
        files.read()
    assert files.read(skip_bad=True) == {"0": "a", "2": "b"}


def test_a_changed_table_is_noticed(files):
    files.put("0")
    for label in ("a", "bb"):
        files.table("a.csv", "file,label", f"0.EXT,{label}")
        assert files.read() == files.read("a.csv") == {"0": label}


@pytest.mark.parametrize("name", ["data/segments", "talks.stm"])
def test_a_list_of_segments_that_is_not_read_is_not_passed_over(tmp_path, name):
    require_extra("audio")
    files = Files(tmp_path / "set", "audio", "wav", recording)
    files.put("0")
    files.table(name, "utterance 0 0.0 0.1")
    with pytest.raises(UsageError, match=r"marks parts.*dataset\.whole_files"):
        files.read()
    assert list(files.read(whole_files=True)) == ["0"]
