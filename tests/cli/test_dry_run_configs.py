from types import SimpleNamespace

import huggingface_hub
import pytest
from helpers import ROOT, capture_output


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/[!l]*/*.yaml")), ids=lambda path: path.stem)
def test_dry_run_of_each_config_reads_and_writes_nothing(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: SimpleNamespace(sha="a" * 40))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path))
    output = capture_output(capsys, "train", config.parent.name, "--config", config, "--dry-run")
    assert "FLOPs per" in output and "GB in bf16" in output and not list(tmp_path.iterdir())


def test_dry_run_counts_parameters_of_a_model_that_exceeds_memory(capsys):
    size_flags = "--model.width=8192", "--model.layers=80", "--model.heads=64", "--model.ffn=gelu", "--model.context=2"
    lines = capture_output(capsys, "train", "gpt", *size_flags, "--dry-run=4").splitlines()
    parameter_count, flops = (int(line.rpartition(" ")[2].replace(",", "")) for line in lines[:2])
    assert parameter_count == pytest.approx(12 * 80 * 8192**2, rel=1e-3) and flops == pytest.approx(
        2 * parameter_count, rel=1e-3
    )
    assert f"{3 * parameter_count / 1e9:.2f} GB with FSDP2" in lines[4]
