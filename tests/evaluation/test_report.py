import csv
import io
import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import fastrobust as fr
from fastrobust.evaluation.column import Column
from fastrobust.evaluation.combine import Difference
from tests.evaluation.cases import linear_case, wider
from tests.helpers import BALLS, interior, smooth

HOSTILE = '=1+1 <script>alert("x")</script> 50% & $_{ü}\\input{a},\nnext'


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, samples, ball, _ = linear_case(3, BALLS[0], shape=(3, 4, 4), count=40)
    threats = {HOSTILE: ball, "wide": wider(ball, 2), "cw2": fr.CW2(steps=10)}
    report = fr.evaluate(model, samples, threats, groups={"seen": [HOSTILE, "wide"]}, seed=0)
    report.columns["wide"].warnings.append("mind <this>.")
    return model, samples, report


def test_a_saved_report_loads_whole_and_its_examples_give_the_same_verdicts(case, tmp_path):
    model, (_, y), report = case
    report.save(tmp_path / "new" / "folder")
    loaded = fr.Report.load(tmp_path / "new" / "folder")
    assert (loaded.to_json(), loaded.to_html()) == (report.to_json(), report.to_html())
    for name, verdicts in loaded.robust.items():
        assert torch.equal(model(loaded.examples[name]).argmax(1) == y, verdicts)
    with pytest.raises(ValueError, match="index of a saved report"):
        report.to_json(tmp_path / "new" / "folder" / "report.json")
    report.to_json(tmp_path / "alone.json")
    assert str(fr.Report.load(tmp_path / "alone.json")) == str(report)


def test_a_report_of_format_1_still_opens():
    report = fr.Report.load(Path(__file__).parent / "format-1")
    assert (report.clean, report.accuracy) == (7 / 12, {"linf": 1 / 3})
    assert report.examples["linf"].shape == (12, 1, 2, 2)
    assert "data:image/png" in report.to_html()


def test_a_report_of_format_2_still_opens():
    report = fr.Report.load(Path(__file__).parent / "format-2")
    flows = report.parameters["stadv"]
    assert list(flows) == (report.correct & ~report.robust["stadv"]).nonzero()[:, 0].tolist() != []
    assert all(flow.shape == (3, 3, 2) and flow.abs().max() == 0.25 for flow in flows.values())


def test_damaged_and_foreign_files_are_named_and_never_replaced(case, tmp_path):
    report, index = case[2], tmp_path / "report.json"
    with pytest.raises(FileNotFoundError, match=r"no report\.json"):
        fr.Report.load(tmp_path)
    report.save(tmp_path)
    whole, images = index.read_text(), next(tmp_path.glob("*.npz"))
    index.write_text(whole, encoding="utf-8-sig")  # As some editors save it.
    assert fr.Report.load(tmp_path).accuracy == report.accuracy
    images.write_bytes(images.read_bytes()[:200])
    with pytest.raises(ValueError, match="missing or damaged"):
        fr.Report.load(tmp_path)
    report.save(tmp_path)
    assert fr.Report.load(tmp_path).examples.keys() == report.examples.keys()
    for text, message in [
        (whole[:99], "damaged"),
        ("<html>", "not JSON"),
        ('{"mine": 1}', "not a fastrobust report"),
        (whole.replace('"version": 2', '"version": 3'), "Upgrade"),
        (whole.replace('"broken_by"', '"edited"'), "damaged"),
    ]:
        index.write_text(text)
        for use in (fr.Report.load, lambda out: fr.evaluate(*case[:2], [], out=out)):
            with pytest.raises(ValueError, match=message):
                use(tmp_path)
        assert index.read_text() == text


def test_json_and_csv_hold_the_table(case):
    report = case[2]
    table = json.loads(report.to_json())["table"]
    rows = list(csv.DictReader(io.StringIO(report.to_csv(), newline="")))
    assert [row["name"] for row in rows] == [
        "clean",
        f"'{HOSTILE}",
        "wide",
        "cw2",
        "seen",
        "union of the bounded",
    ]
    shares = [report.clean, *report.accuracy.values(), report.groups["seen"], report.union]
    assert (
        [float(row["accuracy"]) for row in rows] == [line["accuracy"] for line in table] == shares
    )
    assert [row["warnings"] for row in rows] == ["", "", "mind <this>.", "", *["mind <this>."] * 2]


def test_names_stay_text_in_latex(case):
    latex = case[2].to_latex()
    assert r"50\% \& \$\_\{ü\}\textbackslash{}\textbackslash{}input\{a\}" in latex
    assert "the fast suite" in latex
    assert latex.count(r" \\") == 7
    assert r"mind \textless{}this\textgreater{}." in latex


def test_the_page_is_self_contained_and_names_stay_text(case):
    tags, links, text = [], [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            text.append(data)

    Reader().feed(case[2].to_html())
    assert "script" not in tags
    assert HOSTILE in text
    assert (tags.count("img"), tags.count("circle")) == (3 * 6 * 3, 3)
    assert all(link.startswith("data:") for link in links)
    assert any("mind <this>." in part for part in text)


def made_up(*verdicts, attack="Linf(0.1)", data="same"):
    column = Column(attack, torch.tensor([-v for v in verdicts]).short(), suites=["fast"])
    return fr.Report(torch.ones(len(verdicts), dtype=torch.bool), {"t": column}, {}, {"data": data})


def test_runs_combine_into_a_mean_and_a_spread(tmp_path):
    made_up(1, 1, 1, 0).save(tmp_path)
    summary = fr.combine({"a&b": [made_up(1, 0, 0, 0), tmp_path], "c": made_up(1, 1, 0, 0)})
    assert summary.cells["a&b"]["t"] == pytest.approx((0.5, math.sqrt(0.125), 2))
    assert str(summary).splitlines()[2].split() == ["c", "1", "100.0", "50.0"]
    assert r"a\&b & 2 & 100.0 $\pm$ 0.0 & 50.0 $\pm$ 35.4 \\" in summary.to_latex()
    assert "c,t,0.5,,1," in summary.to_csv()


def test_reports_of_other_data_or_threats_do_not_combine():
    with pytest.raises(ValueError, match="not of the same images"):
        fr.combine([made_up(1), made_up(1, data="other")])
    with pytest.raises(ValueError, match=r"'t' is \['Linf\(0.1\)'\] in one report"):
        fr.compare(made_up(1), made_up(1, attack="L2(1)"))


def test_two_models_compare_sample_by_sample():
    comparison = fr.compare(made_up(1, 1, 0, 0, 1), made_up(1, 0, 1, 0, 0))
    assert [rows.tolist() for rows in comparison.differences["t"]] == [[1, 4], [2]]
    assert str(comparison).splitlines()[2].split() == ["t", "60.0%", "40.0%", "2", "1", "1"]
    assert Difference(torch.zeros(1), torch.zeros(9)).p_value == 22 / 1024


@pytest.mark.parametrize("ball", [fr.Linf(4.6 / 255), fr.L2(0.1), fr.L1(0.3)], ids=repr)
def test_an_8_bit_export_checks_the_radius_and_the_verdict_again(ball):
    model, x = smooth(), (interior(200, 3, 4, 4) * 255).round().byte()
    y = model(x / 255).argmax(1)
    report = fr.evaluate(model, (x, y), {"t": ball})
    images, adversarial = fr.quantize(model, (x, y), report, "t")
    assert images.dtype == torch.uint8
    assert ball.check(images / 255, x / 255).all()
    assert torch.equal(adversarial, model(images / 255).argmax(1) != y)
    assert 0.5 * (~report.robust["t"]).sum() < adversarial.sum() <= (~report.robust["t"]).sum()
    with pytest.raises(ValueError, match="other weights"):
        fr.quantize(smooth(), (x, y), report, "t")
