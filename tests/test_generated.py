from tests.generated import generate_files
from tests.harness import ROOT


def test_generated_files_match_the_code():
    stale = [
        path for path, text in generate_files().items() if (ROOT / path).read_text("utf-8") != text
    ]
    assert not stale, "run `make generated`"
