"""A program that has not imported kanzoo loads, saves and uploads its models."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from test_saved_formats import FORMATS

import kanzoo

SAVED_MODELS = FORMATS / "1" / "models"

REMOTE_CODE_SCRIPT = """
import sys, json, transformers as hf
assert "kanzoo" not in sys.modules
directory = sys.argv[1]
models = [
    hf.AutoModelForCausalLM.from_pretrained(f"{directory}/llama", trust_remote_code=True),
    hf.AutoModelForCausalLM.from_pretrained(f"{directory}/rnn", trust_remote_code=True),
    hf.AutoModelForImageClassification.from_pretrained(f"{directory}/vit", trust_remote_code=True),
    hf.AutoModel.from_pretrained(f"{directory}/forecaster", trust_remote_code=True),
    hf.AutoModel.from_pretrained(f"{directory}/kan", trust_remote_code=True),
]
hf.AutoImageProcessor.from_pretrained(f"{directory}/vit", trust_remote_code=True)
models[0].save_pretrained(f"{directory}/resaved")
print(json.dumps([sum(parameter.sum().item() for parameter in model.parameters()) for model in models]))
models[0].push_to_hub("owner/tiny", token="made-up")
"""


class MockHubHandler(BaseHTTPRequestHandler):
    """Implements the Hub endpoints that an upload calls, and writes the files to `server.upload_directory`."""

    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}/owner/tiny"
        response = {"url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"}
        if "preupload" in self.path:
            files = json.loads(body)["files"]
            response["files"] = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]
        if "/commit/" in self.path:
            for operation in map(json.loads, body.splitlines()):
                if operation["key"] == "file":
                    file = operation["value"]
                    (self.server.upload_directory / file["path"]).write_bytes(base64.b64decode(file["content"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_remote_code_loads_saves_and_pushes_without_importing_kanzoo(tmp_path):
    names = ("llama", "rnn", "vit", "forecaster", "kan")
    models = {name: kanzoo.from_pretrained(SAVED_MODELS / name) for name in names}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    kanzoo.KANImageProcessor().save_pretrained(tmp_path / "vit")
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as hub:
        hub.upload_directory = tmp_path / "pushed"
        hub.upload_directory.mkdir()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        process = subprocess.run(
            [sys.executable, "-c", REMOTE_CODE_SCRIPT, tmp_path], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert process.returncode == 0, process.stderr[-2000:]
    expected_sums = [sum(parameter.sum().item() for parameter in model.parameters()) for model in models.values()]
    assert json.loads(process.stdout.splitlines()[-1]) == pytest.approx(expected_sums, rel=1e-5)
    for directory in (tmp_path / "resaved", hub.upload_directory):
        assert [file.name for file in directory.glob("*.py")] == ["modeling_kanzoo.py"]
        torch.testing.assert_close(kanzoo.from_pretrained(directory).state_dict(), models["llama"].state_dict())
