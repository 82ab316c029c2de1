import os
import shutil

from helpers import capture_error, run_training


def test_resume_accepts_copied_text_and_rejects_changed_validation_text(story, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.txt").write_text(story, encoding="utf-8")
    (tmp_path / "data" / "valid.txt").write_text("The cat sees the moon.")
    run_training(tmp_path / "data", tmp_path / "run", train__steps=1)
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    os.utime(copy / "train.txt", (0, 0))
    assert run_training(copy, tmp_path / "run", resume=tmp_path / "run", train__steps=2)[-1]["step"] == 2
    (copy / "valid.txt").write_text("The cat sees the noon.")
    assert "the validation text is not" in capture_error(["train", "gpt", "--resume", tmp_path / "run"])
