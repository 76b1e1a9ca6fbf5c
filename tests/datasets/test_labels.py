"""Labels from a table beside the images."""

import pytest

from layouts import labelled, put
from loaderbench.datasets.location import Location
from loaderbench.errors import UsageError
from sources import class_names, prepare, write

LABELS = ["café", "NA", "a, b", "café", "NA", "a, b"]
EXPECTED = {f"images/{n:03}.jpg": label for n, label in enumerate(LABELS)}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def read(root, split="train", **knobs):
    return prepare(root.parent, "folder", split, path=root, **knobs)


def table(header="file,label\n", row='{n:03}.jpg,"{label}"\n', encoding="utf-8"):
    return (header + "".join(row.format(n=n, label=label) for n, label in enumerate(LABELS))).encode(encoding)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(table(), id="plain"),
        pytest.param(table(encoding="utf-8-sig").replace(b"\n", b"\r\n"), id="CSV UTF-8"),
        pytest.param(table().replace(b"\n", b"\r"), id="Macintosh"),
        pytest.param(table("file;label\n", "{n:03}.jpg;{label}\n", "cp1252"), id="semicolons"),
        pytest.param(table("file\tlabel\r\n", "{n:03}.jpg\t{label}\r\n", "utf-16"), id="Unicode text"),
        pytest.param(table("sep=;\nfile;label\n", "{n:03}.jpg;{label}\n"), id="sep line"),
        pytest.param(
            table("Labels,,\nExported,May,\n,,\nFile Name, LABEL ,\n", '{n:03}.JPG , "{label}",\n,,\n'), id="title"
        ),
        pytest.param(table(",label,id\n", '{n},"{label}",{n:03}\n'), id="moved columns and no suffix"),
        pytest.param(table(row='{n},"{label}"\n'), id="zeros lost"),
        pytest.param(table("", '{n:03}.jpg,"{label}"\n'), id="no header"),
        pytest.param(table("Bild,Art\n"), id="other words"),
        pytest.param(table(row='C:\\old\\images\\{n:03}.jpg,"{label}"\n'), id="another machine's paths"),
        pytest.param(table() + table(), id="joined"),
    ],
)
def test_a_table_gives_the_same_labels_however_it_was_saved(root, content):
    names = put(root, EXPECTED)
    write(root / "labels.csv", content)
    assert labelled(read(root), names) == EXPECTED


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels.csv", "id,label\n0,1.0\n1,0.0\n"),
        ("labels.csv", "id;label\n0;1,0\n1;0,0\n"),
        ("labels.csv", ",id,label\n0,1,0\n1,0,1\n"),
        ("_classes.csv", "filename, 0, 1\n0.jpg, 0, 1\n1.jpg, 1, 0\n"),
        ("train.txt", "0.jpg 1\n1.jpg 0\n"),
    ],
)
def test_numbers_are_not_mistaken_for_names(root, file, text):
    names = put(root, ["0.jpg", "1.jpg"])
    write(root / file, text.encode())
    assert labelled(read(root), names) == {"0.jpg": "1", "1.jpg": "0"}


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "file,label\n0.jpg,b\n1.jpg,c\n", "val.csv": "file,label\n2.jpg,a\n"},
        {"train.txt": "0.jpg\n1.jpg\n", "val.txt": "2.jpg\n", "labels.csv": "file,label\n0,b\n1,c\n2,a\n"},
        {"all.csv": "file,label,split\n0.jpg,b,train\n1.jpg,c\0,Train.\n2.jpg,a,valid\n"},
        {"labels.csv": "name,label,is_valid\n0.jpg,b,False\n1.jpg,c,FALSE\n2.jpg,a,True\n"},
    ],
)
def test_tables_may_split_one_folder(root, caplog, tables):
    names = put(root, [f"{n}.jpg" for n in range(3)])
    for name, text in tables.items():
        write(root / name, text.encode())
    train, val = read(root), read(root, "val")
    assert (labelled(train, names), labelled(val, names)) == ({"0.jpg": "b", "1.jpg": "c"}, {"2.jpg": "a"})
    assert train.manifest.classes == val.manifest.classes == ["a", "b", "c"]
    assert "left out 1 to which it gives no label" in caplog.text


def test_a_name_in_another_split_is_not_taken_for_this_ones(root, caplog):
    names = put(root, ["train/0.jpg", "val/0.jpg"])
    write(root / "labels.csv", b"path,label\ntrain/0.jpg,a\nval/0.jpg,b\n")
    assert labelled(read(root), names) | labelled(read(root, "val"), names) == {"train/0.jpg": "a", "val/0.jpg": "b"}
    assert "1 of its rows name no file here" in caplog.text


@pytest.mark.parametrize(
    ("tables", "refusal", "keys"),
    [
        (
            {"a.csv": "file,label\n0.jpg,x", "b.csv": "file,label\n0.jpg,y"},
            r"dataset\.labels to one",
            {"labels": "b.csv"},
        ),
        ({"a.csv": "file,class,breed\n0.jpg,x,y\n1.jpg,x,z"}, r"dataset\.label_column", {"label_column": "Breed"}),
        ({"a.csv": "file,label\n0.jpg,x\n0.jpg,z\n1.jpg,y"}, "labels it both x and z", {"skip_bad": True}),
    ],
)
def test_an_ambiguity_is_refused_with_the_key_that_settles_it(root, tables, refusal, keys):
    put(root, ["0.jpg", "1.jpg"])
    for name, text in tables.items():
        write(root / name, text.encode())
    with pytest.raises(UsageError, match=refusal):
        read(root)
    assert "y" in class_names(read(root, **keys))


def test_folders_and_a_table_must_agree_or_be_chosen_between(root):
    put(root, ["a/0.jpg", "a/1.jpg", "b/2.jpg"])
    write(root / "labels.csv", b"file,label\n0.jpg,0\n1.jpg,0\n2.jpg,1\n")
    assert sorted(class_names(read(root))) == ["a", "a", "b"]
    file = write(root / "labels.csv", b"file,label\n0.jpg,0\n1.jpg,1\n2.jpg,1\n")
    with pytest.raises(UsageError, match=rf"dataset\.labels=folders, or dataset\.labels={file}"):
        read(root)
    assert sorted(class_names(read(root, labels="folders"))) == ["a", "a", "b"]
    assert sorted(class_names(read(root, labels=str(file)))) == ["0", "1", "1"]


def test_lists_may_split_class_folders_as_in_food_101(root):
    names = put(root, [f"images/{name}/{n}.jpg" for name in ("pie", "soup") for n in range(2)])
    write(root / "meta/train.txt", b"pie/0\npie/1\nsoup/0\n")
    write(root / "meta/test.txt", b"soup/1\n")
    assert sorted(class_names(read(root))) == ["pie", "pie", "soup"]
    assert labelled(read(root, "val"), names) == {"images/soup/1.jpg": "soup"}


@pytest.mark.parametrize("other", ["val", "test"])
def test_a_table_never_labels_a_split_that_only_numbers_its_files_alike(root, other):
    put(root, [f"{split}/{n}.jpg" for split in ("train", other) for n in range(2)])
    file = write(root / "labels.csv", b"id,label\n0,a\n1,b\n")
    if other == "val":
        with pytest.raises(UsageError, match="fit files of both train and val"):
            read(root)
    else:
        assert class_names(read(root, "val")) == ["test", "test"]
    assert sorted(class_names(read(root, labels=str(file) if other == "val" else None))) == ["a", "b"]


@pytest.mark.parametrize(
    ("file", "text"), [("train_log.csv", "epoch,lr\n0,0.1\n1,0.1\n"), ("credits.csv", "file,by\n0.jpg,x\n1.jpg,x\n")]
)
def test_a_table_about_something_else_leaves_no_image_out(root, caplog, file, text):
    put(root, [f"{n}.jpg" for n in range(4)])
    write(root / file, text.encode())
    assert class_names(read(root)) == ["set"] * 4
    assert f"{file} is not used" in caplog.text


def test_captions_and_lists_of_classes_are_no_labels(root, caplog):
    put(root, [f"{n}.jpg" for n in range(6)])
    write(root / "metadata.csv", b"file_name,text\n" + b"".join(b"%d.jpg,a cat\n" % n for n in range(6)))
    write(root / "classes.csv", b"id,label\n0,cat\n1,dog\n")
    assert class_names(read(root)) == ["set"] * 6
    assert "to use one of text, name it in dataset.label_column" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no file"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"file,label\nother.jpg,x\n", "names none of the files"),
        (b"file,label\n0.jpg,x\n", r"0\.jpg may be .*a/0\.jpg or .*b/0\.jpg"),
        (b'file,label\na/0.jpg,"x\nb/0.jpg,y\n', "line 2: its quotes do not match"),
    ],
)
def test_a_table_that_cannot_be_used_is_named_with_the_cause(root, tmp_path, content, message):
    put(root, ["a/0.jpg", "b/0.jpg"])
    if content:
        write(tmp_path / "own.csv", content)
    with pytest.raises(UsageError, match=message):
        read(root, labels=str(tmp_path / "own.csv"))


def test_the_images_of_a_manifest_can_be_read_in_place(root):
    names = put(root, EXPECTED)
    file = write(root / "lists" / "all.csv", table(row='../images/{n:03}.jpg,"{label}"\n'))
    manifest = prepare(root.parent, "folder", path=file, in_place=True).manifest
    location = Location(manifest.origin.root)
    found = {names[manifest.read(location, id)]: manifest.classes[label] for id, label in enumerate(manifest.labels)}
    assert found == EXPECTED
