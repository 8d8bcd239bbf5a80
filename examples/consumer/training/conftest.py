import json
from pathlib import Path

import pytest


@pytest.fixture
def losses():
    return json.loads(Path(__file__).with_name("losses.json").read_text())
