from rsablate.describe import main


def test_edited_diagram_is_kept_and_an_identical_one_needs_no_backup(tmp_path, caplog):
    arguments = ["image_size=64", f"out={tmp_path}"]
    main(arguments)
    (tmp_path / "network.svg").write_text("edited")
    main(arguments)
    assert [path.name for path in tmp_path.glob("backup-1/network.*")] == ["network.svg"]
    assert (tmp_path / "backup-1" / "network.svg").read_text() == "edited"
    assert "backup-1" in caplog.text
