import base64
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from datasets import Dataset
from PIL import Image

from hf_mtl import Task, UserError, report
from hf_mtl.analysis.audit import Audit
from hf_mtl.reporting.logs import by_task
from hf_mtl.storage.model_files import add_results

ODD = ["<i>x<i>", "$\\frac$ $5", "_hidden", "意図\x01"]


def write_run(folder, tasks, *, cosines=True):
    history = []
    for step in (10, 20, 30):
        figures = {f"{task}/{name}": 5 / step for task in tasks for name in ("loss", "share", "weight", "masked")}
        pair = {f"{tasks[0]}/cosine/{tasks[1]}": -step / 100} if cosines else {}
        history += [{"step": step, "loss": 1.0, **figures, **pair}, {"step": step, f"eval_{tasks[0]}_f1": step / 40}]
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 30, "log_history": history}))
    (folder / "all_results.json").write_text(json.dumps({f"test_{tasks[1]}_accuracy": 0.8125}))
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,"))
            texts = ElementTree.fromstring(svg).iterfind(".//{*}text")
            self.images[dict(attributes)["alt"].removeprefix("Figure: ")] = [text.text for text in texts]

    def handle_data(self, data):
        self.texts.append(data)


def test_a_run_is_shown_whole_and_names_stay_text(tmp_path):
    html = report(write_run(tmp_path, ODD)).read_text(encoding="utf-8")
    page = Page(html)
    assert not page.tags & {"i", "script", "link"} and not re.search("https?:", html)
    assert {ODD[0], ODD[1], "0.7500", "0.8125"} <= set(page.texts)
    for title in ("Losses", "Sampling shares", "Gradient conflicts", "Method weights", "Masked share"):
        assert {*ODD[:3], "意図 "} <= set(page.images[title]), title
    assert page.images["Gradient conflicts"].count("-0.20") == 2
    assert "f1" in page.images["Validation scores"]


def test_an_audit_in_the_folder_adds_confusions_and_top_suspects(tmp_path):
    rows = [{"row": n, "text": f"<b>{n}</b>", "suggested_label": "<i>", "suspicion": 1 - n / 50} for n in range(30)]
    confusions = [{"given": "<u>", "suggested": None, "count": 1234}]
    Audit(Task("topic", "classification"), Dataset.from_list(rows), 0.25, confusions, 0).save(tmp_path / "out.csv")
    page = Page(report(tmp_path).read_text())
    assert {"<b>0</b>", "<b>19</b>", "<i>", "<u>", "1,234"} <= set(page.texts) and "<b>20</b>" not in page.texts
    assert not page.tags & {"b", "i", "u"}


def test_an_audit_of_texts_has_suspects_but_no_noise_rate(tmp_path):
    rows = Dataset.from_list([{"row": 0, "target": "eine Katze", "suggested_label": None, "suspicion": 0.5}])
    Audit(Task("pairs", "seq2seq"), rows, None, [], 0).save(tmp_path / "out.csv")
    html = report(tmp_path).read_text()
    assert "no noise rate" in html and "eine Katze" in html


def test_says_what_a_run_did_not_log(tmp_path):
    assert "no gradient cosines" in report(write_run(tmp_path, ["a", "b"], cosines=False)).read_text()
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 3, "log_history": []}))
    assert "Set logging_steps" in report(tmp_path).read_text()


def test_a_stock_script_has_one_unnamed_task(tmp_path):
    history = [{"step": 1, "loss": 0.5}, {"step": 1, "eval_accuracy": 0.625}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": history}))
    page = Page(report(tmp_path).read_text())
    assert "0.6250" in page.texts and "training" in page.images["Losses"]


def test_a_users_metrics_may_be_lists_or_have_slashes(tmp_path):
    metrics = {"eval_f1/good": 0.625, "eval_f1_by_class": [0.5, 0.75]}
    history = [{"step": 1, "loss": 0.5}, {"step": 1, **metrics}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": history}))
    (tmp_path / "all_results.json").write_text(json.dumps(metrics))
    page = Page(report(tmp_path).read_text())
    assert {"f1/good", "0.6250"} <= set(page.texts) and "training" in page.images["Losses"]


def test_tasks_whose_names_begin_alike_keep_their_own_metrics():
    found = by_task({"eval_topic_f1": 1, "eval_topic_fine_f1": 2}, ["topic", "topic_fine"], "eval_")
    assert found == {"topic": {"f1": 1}, "topic_fine": {"f1": 2}}


def test_refusals(tmp_path):
    with pytest.raises(UserError, match="Name the output_dir"):
        report(tmp_path)
    for content, message in (("{", "Cannot read"), ('{"a": 1}', "not as hf-mtl wrote them")):
        (tmp_path / "comparison.json").write_text(content)
        with pytest.raises(UserError, match=message):
            report(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="not an earlier report"):
        report(tmp_path)


def test_reporting_does_not_import_torch():
    code = "import sys, hf_mtl; hf_mtl.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_browser_draws_the_figures(tmp_path):
    page, shot = report(write_run(tmp_path, ODD)), tmp_path / "shot.png"
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *("--window-size=1000,1500", f"--screenshot={shot}"),
    ]
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True, timeout=120)
    red, _, blue = np.asarray(Image.open(shot).convert("RGB"), dtype=int).transpose(2, 0, 1)
    assert (red - blue > 150).sum() > 10_000  # the second task's orange band of sampling shares


def test_sources_are_listed_worst_first_and_their_names_stay_text(tmp_path):
    sources = {
        name: {"accuracy": accuracy, "coverage": 0.5, "votes": 1200, "accuracy_by_class": {ODD[0]: accuracy}}
        for name, accuracy in (("ann", 0.9), ("<script>", 0.125), ("idle", None))
    }
    add_results(write_run(tmp_path, ODD), {"sources.json": json.dumps({"t": sources}).encode()}, keep_others=True)
    page = Page(report(tmp_path).read_text(encoding="utf-8"))
    texts = [text for text in page.texts if text.strip()]
    assert texts[texts.index("<script>") :][:7] == ["<script>", "12.5%", "50.0%", "1,200", "12.5%", "ann", "90.0%"]
    assert not page.tags & {"i", "script"}
