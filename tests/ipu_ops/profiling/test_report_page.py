import json
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_estimator import cli
from ipu_ops.profiling.page import as_html

CAPACITY = 1472 * 624 * 1024
HOSTILE = """</title></style><script>alert("x")</script><img src=x onerror='y'> &amp; <!--"""
CATEGORIES = "weights optimizerState accumulators constants stashedActivations temporaries"
TIMES = {"compile": 4, "inputWait": 3, "compute": 2, "outfeed": 1, "checkpoints": 0, "other": 0}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self.blocks = [], [], {}
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)
        if [tag for tag, _ in self.elements[-2:]] == ["rect", "title"]:
            self.blocks.setdefault(data, self.elements[-2][1])

    def tags(self):
        return [tag for tag, _ in self.elements]

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    def after(self, text):
        return self.texts[self.texts.index(text) + 1]

    def place_of(self, tooltip):
        """Where the block with this tooltip starts and how wide it is, in percent of its bar."""
        block = self.blocks[tooltip]
        return pytest.approx([float(block[key].rstrip("%")) for key in ("x", "width")], abs=0.01)


def made_up(name="net", *, size=6 * 2**20):
    """Two stages and two micro-batches, forward only, with `name` for every string."""
    ipu = {"shard": 0, "stages": [name], "total": size, "fits": size <= CAPACITY}
    ipu["categories"] = dict.fromkeys(CATEGORIES.split(), size // 6)
    ipu["liveness"] = [[name, size // 2], [name, size]]
    tensor = {"name": name, "category": name, "dtype": name, "shape": [4, 8], "bytes": 128}
    stage = {"name": name, "forwardCycles": 10, "backwardCycles": 0}
    stage |= {"stashedCopies": 1, "stashedBytes": 64}
    event = {"backward": False, "cycles": 10}
    step = {"name": name, "ipu": 0, "cycles": 30, "flops": 9, "count": 2}
    target = {"version": name, "numIPUs": 2, "tilesPerIPU": 1472, "bytesPerIPU": CAPACITY}
    return {
        "format_version": 1,
        "name": name,
        "note": name,
        "target": target | {"clockFrequency": 1.33e9, "replicas": 1},
        "memory": {
            "fits": size <= CAPACITY,
            "byIPU": [ipu | {"ipu": i} for i in range(2)],
            "largestTensors": [tensor | {"ipu": 0, "copies": 1}] * 12,
        },
        "simulation": {"cycles": 30, "flops": 9, "bytesMoved": 512, "steps": [step]},
        "pipeline": {
            "schedule": name,
            "recomputation": False,
            "microBatches": 2,
            "cycles": 30,
            "idleShare": 1 / 3,
            "stages": [stage | {"stage": i, "shard": i, "ipu": i} for i in range(2)],
            "timeline": [
                event | {"ipu": i, "stage": i, "microBatch": batch, "start": 10 * (i + batch)}
                for i in range(2)
                for batch in range(2)
            ],
        },
        "advice": [name],
        "measured": {
            "steps": 8,
            "wallSeconds": 10,
            "seconds": dict(TIMES),
            "verdict": f"Input-bound: {name}",
            "device": name,
        },
    }


def page_of(report, file="train.json"):
    return Page(as_html({file: report}))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["report", *map(str, arguments)])
    return capsys.readouterr().err


def leaves(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(value) if isinstance(value, dict | list) else [(tree, key)]


def test_the_verdicts_come_first_and_each_section_says_where_its_figures_come_from():
    page = page_of(made_up())
    estimated = ["Memory per IPU", "Liveness", "Pipeline", "Largest tensors", "Costliest steps"]
    assert {page.after(title) for title in ["Advice", *estimated]} == {"estimated"}
    assert page.after("Time") == page.after("Input-bound: net") == "measured"
    order = ["Input-bound: net", "Fits.", "Advice", "Memory per IPU"]
    assert sorted(order, key=page.texts.index) == order


def test_what_a_report_lacks_is_left_out():
    page = page_of(made_up() | {"pipeline": None, "measured": None, "advice": []})
    assert not {"Pipeline", "Time", "Advice", "measured"} & set(page.texts)


def test_the_page_runs_and_loads_nothing():
    html = as_html({"a.json": made_up(), "b.json": made_up()})
    page = Page(html)
    assert not {"script", "link", "img", "iframe", "object", "image", "use"} & set(page.tags())
    assert not any(text in html for text in ("//", "url(", "@import", "src="))
    assert [a["href"] for a in page.all("a")] == [f"#{a['id']}" for a in page.all("article")]
    (policy,) = (meta for meta in page.all("meta") if "http-equiv" in meta)
    assert policy["http-equiv"] == "Content-Security-Policy"
    assert policy["content"].startswith("default-src 'none';")


@settings(max_examples=20)
@given(st.just(HOSTILE) | st.text("<>&\"'/;#=! aé", min_size=1))
def test_names_stay_text(name):
    page = page_of(made_up(name), name)
    assert page.elements == page_of(made_up()).elements
    assert name in page.texts


def test_no_other_value_becomes_markup():
    report, shown = made_up(), 0
    for parent, key in list(leaves(report)):
        value, parent[key] = parent[key], HOSTILE
        try:
            html = as_html({"train.json": report})
        except ValueError as error:
            assert "train.json is damaged" in str(error)
        else:
            assert "<script" not in html and "<img" not in html
            shown += "&lt;script" in html and value != "net"
        parent[key] = value
    assert shown


@pytest.mark.parametrize(
    ("share", "width", "limit"), [(0.001, 100, None), (0.5, 50, "100.000%"), (3, 100, "33.333%")]
)
def test_memory_is_legible_whatever_share_of_capacity_it_takes(share, width, limit):
    page = page_of(made_up(size=int(share * CAPACITY)))
    last = next(tooltip for tooltip in page.blocks if tooltip.startswith("Temporaries"))
    assert page.place_of(last) == [width * 5 / 6, width / 6]
    assert next((line["x1"] for line in page.all("line")), None) == limit
    assert ("Does not fit." if share > 1 else "Fits.") in page.texts
    assert f"{100 * share:.1f}" in page.after("Does not fit." if share > 1 else "Fits.")


def test_blocks_lie_where_their_time_does():
    page = page_of(made_up())
    assert page.place_of("Stage 1 forward, micro-batch 1: 10 cycles") == [200 / 3, 100 / 3]
    assert page.place_of("Input wait: 3.000 s") == [20, 30]
    assert "33.3% idle" in page.texts


def test_liveness_is_drawn_in_order_up_to_its_peak():
    # Half of the peak and then all of it, measured down from the top of the chart.
    assert page_of(made_up()).all("path")[0]["d"] == "M0 100V50.0h1V0.0h1V100Z"


def test_a_timeline_that_was_cut_short_says_so():
    report, remark = made_up(), "The timeline shows only the start of the window."
    assert remark not in page_of(report).texts
    report["pipeline"]["timeline"].pop()
    assert remark in page_of(report).texts


def test_the_command_shows_every_report_under_a_folder_and_no_other_json(tmp_path, capsys):
    folder = tmp_path / "modèle [1]"
    write(folder / "reports/eval.json", made_up("second"))
    write(folder / "reports/train.json", made_up("first"))
    write(folder / "saved/graph.json", made_up("third \ud800"))
    write(folder / "export.json", {"format_version": 7, "inputs": ["target"]})
    write(folder / "notes.json", "not JSON")
    assert cli.main(["report", str(folder)]) == 0
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    verdicts = [text for text in page.texts if text.startswith("Input-bound")]
    assert verdicts == [f"Input-bound: {name}" for name in ("first", "second", "third ?")]
    assert str(folder / "report.html") in capsys.readouterr().out


def test_the_command_takes_one_file_and_an_output(tmp_path, capsys):
    file, output = write(tmp_path / "mine.json", made_up()), tmp_path / "new/page.html"
    cli.main(["report", str(file)])
    cli.main(["report", str(file), "--output", str(output)])
    assert output.read_bytes() == (tmp_path / "report.html").read_bytes()
    assert "ends in .html" in refusal(capsys, file, "--output", file)


def test_without_reports_the_command_says_how_to_make_one(tmp_path, capsys):
    for source, problem in (tmp_path, "no reports under"), (tmp_path / "typo", "no folder or file"):
        message = refusal(capsys, source)
        assert f"{problem} {source}" in message and "ProfilerHook" in message


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("reports/train.json", ""),
        ("graph.json", json.dumps(made_up())[:300]),
        ("graph.json", made_up() | {"format_version": 2}),
        ("graph.json", made_up() | {"memory": {"byIPU": []}}),
    ],
    ids=["empty", "cut short", "newer", "without a field"],
)
def test_a_report_that_cannot_be_read_is_named(tmp_path, capsys, file, content):
    write(tmp_path / file, content)
    message = refusal(capsys, tmp_path)
    assert file in message and "ProfilerHook" in message
    assert not (tmp_path / "report.html").exists()
