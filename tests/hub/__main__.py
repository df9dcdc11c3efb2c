"""Run the round trips against a stand-in. huggingface_hub reads its address once, on import."""

import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from tests.hub import stand_in

assert "huggingface_hub" not in sys.modules
stand_in.running = hub = stand_in.StandIn()
threading.Thread(target=hub.serve_forever, daemon=True).start()
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
    del os.environ[name]
with tempfile.TemporaryDirectory() as home:
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=home, HF_TOKEN=stand_in.TOKEN, no_proxy="127.0.0.1")
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", DISABLE_SAFETENSORS_CONVERSION="1")
    sys.exit(pytest.main([str(Path(__file__).with_name("round_trips.py")), "-q", *sys.argv[1:]]))
