"""A short version of examples/stress/serve_under_load.py."""

import re
import runpy

from paths import ROOT


def test_32_clients_get_their_own_answers_across_a_change_of_version(capsys):
    script = runpy.run_path(str(ROOT / "examples" / "stress" / "serve_under_load.py"))
    script["main"](["--seconds=1.5", "--rows=50", "--lengths=3"])
    output = capsys.readouterr().out
    assert re.search(r"\d+ requests, 0 failed, 0 wrong", output)
    assert "from version 2" in output
