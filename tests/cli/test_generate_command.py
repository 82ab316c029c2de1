import transformers
from helpers import capture_error, capture_output


def test_generate_matches_the_transformers_pipeline(gpt_run, capsys):
    output = capture_output(
        capsys, "generate", gpt_run, "--prompt", "Zoë likes", "--temperature=0", "--max_new_tokens=30"
    )
    pipeline = transformers.pipeline("text-generation", str(gpt_run / "model"))
    assert output == pipeline("Zoë likes", do_sample=False, max_new_tokens=30)[0]["generated_text"] + "\n"
    assert len(output) > 40
    assert all(result[0]["generated_text"] for result in pipeline(["A", "The cat sees"], batch_size=2))


def test_generate_is_reproducible_with_a_seed(gpt_run, capsys):
    samples = [capture_output(capsys, "generate", gpt_run, "--seed", seed, "--max_new_tokens=20") for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_generate_rejects_invalid_arguments(gpt_run, tmp_path):
    assert "context is 16" in capture_error(["generate", gpt_run, "--prompt", "long " * 50])
    assert "No model at" in capture_error(["generate", tmp_path / "missing"])
    assert "temperature must be" in capture_error(["generate", gpt_run, "--temperature=-1"])
