import tiny


def test_a_mended_loader_replaces_its_failed_row(trials, results, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def make(spec):\n    return [[1 / 0]]\n")
    assert [row["status"] for row in trials(f"loader=custom loader.factory={file}:make")] == ["failed"]
    file.write_text("def make(spec):\n    return [[1, 2, 3]]\n")
    (row,) = trials(f"loader=custom loader.factory={file}:make")
    assert [record["row"] for record in results.records()] == [row]
    assert trials(f"loader=custom loader.factory={file}:make") == [row]
    assert row["samples"] == 6


def test_changed_data_is_measured_anew_and_the_old_row_is_kept(trials, results, tmp_path):
    keys = f"dataset=folder dataset.path={tmp_path / 'images'} loader=webdataset workers=0"
    tiny.image_folder(tmp_path / "images", 10)
    (before,) = trials(keys)
    tiny.image_folder(tmp_path / "images", 12)
    (after,) = trials(keys)
    assert (before["samples"], after["samples"]) == (20, 24)
    assert before["dataset_fingerprint"] != after["dataset_fingerprint"]
    assert len(list(results.records())) == 2
