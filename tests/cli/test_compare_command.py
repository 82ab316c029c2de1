from helpers import capture_error


def test_compare_rejects_invalid_options_before_any_run(tmp_path):
    command = ["compare", "gpt", "--out", tmp_path / "out"]
    assert "Did you mean 'gated'" in capture_error([*command, "--variants=gatd"])
    assert "does not work here" in capture_error([*command, "--variants", "gated", "dense:rational"])
    assert "seeds must be" in capture_error([*command, "--seeds=1"]) and not (tmp_path / "out").exists()


def test_compare_requires_an_output_directory():
    assert "--out is required" in capture_error(["compare", "table"])
