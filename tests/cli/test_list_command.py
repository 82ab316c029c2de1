from helpers import capture_output

import kanzoo


def test_list_names_every_basis_and_config(capsys):
    first_words = {line.split()[0] for line in capture_output(capsys, "list").splitlines() if line.strip()}
    assert first_words >= {*kanzoo.list_bases(), "rational", "wavkan", "gated", "gpt/shakespeare", "pykan"}
    assert "bspline" not in capture_output(capsys, "list", "ffn")
