"""Files of samples that cannot be used."""

from pathlib import Path

import pytest

import weightsurgery as ws
from trainers.refine.run import refine


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "0 different samples"),
        ("w1 w2\n" * 40, "1 different samples"),
        ('{"prompt": "w1"}\n{"prompt": \n', "Line 2"),
        ('{"question": "w1"}', "`prompt`"),
        ('{"prompt": " "}', "empty"),
    ],
)
def test_bad_samples_get_a_clear_message(language, content, words):
    Path("samples").write_text(content)
    with pytest.raises(ws.SurgeryError, match=words):
        refine(language / "adapter", source=language / "src", target=language / "related", samples="samples", out="out")
