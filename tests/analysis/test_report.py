import html
import json
import re
import shutil
import subprocess

import pytest

import noisy_sed
from noisy_sed.main import main

# The report has no script, so a second page inspects it through an iframe.
INSPECTOR_PAGE = """<iframe src="report.html" width="390"></iframe><script>
onload = async () => {
  const page = frames[0].document, selectAll = selector => [...page.querySelectorAll(selector)];
  const waitForMetadata = audio => audio.readyState || new Promise(resolve => audio.onloadedmetadata = resolve);
  await Promise.all(selectAll("audio").map(waitForMetadata));
  document.body.textContent = JSON.stringify({
    title: page.title,
    scriptCount: selectAll("script").length,
    labels: selectAll("#noise bdi").map(element => element.textContent),
    imageWidths: selectAll("img").map(image => image.naturalWidth),
    durations: selectAll("audio").map(audio => audio.duration),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};</script>"""


@pytest.fixture(scope="module")
def report_path(run_directory, tmp_path_factory):
    output_path = tmp_path_factory.mktemp("report") / "report.html"
    assert main(["report", str(run_directory), f"--out={output_path}"]) == 0
    return output_path


def test_report_is_self_contained_and_escapes_names(report_path):
    page = report_path.read_text("utf-8")
    assert {uri[:11] for uri in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image/", "data:audio/"}
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "&lt;b&gt;a, é.wav" in page
    assert page.count("<audio") == 43


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_decodes_all_images_and_audio(report_path, run_directory, tmp_path):
    (inspector_path := report_path.with_name("inspector.html")).write_text(INSPECTOR_PAGE)
    offline_flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", f"--user-data-dir={tmp_path}"]
    command = ["chromium", *flags, *offline_flags, "--virtual-time-budget=60000", "--dump-dom", inspector_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180).stdout
    rendered = json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1]))
    assert (rendered["title"], rendered["scriptCount"], rendered["overflow"]) == ("run · noisy_sed", 0, 0)
    assert sorted(rendered["labels"]) == noisy_sed.load(run_directory).classes
    assert len(rendered["imageWidths"]) == 4 + 43
    assert min(rendered["imageWidths"]) > 0
    assert rendered["durations"] == pytest.approx([0.625] * 43, abs=0.1)


def test_report_does_not_overwrite_other_html_file(run_directory, tmp_path, capsys):
    (output_path := tmp_path / "notes.html").write_text("<p>notes</p>")
    assert main(["report", str(run_directory), f"--out={output_path}"]) == 1
    assert "would be overwritten" in capsys.readouterr().err
    assert output_path.read_text() == "<p>notes</p>"


def test_openset_run_loads_and_reports_tables_and_det_curves(tmp_path):
    flags = ["--config=configs/openset_kse.py", f"--workdir={tmp_path}", "--config.protocol.repeats=2"]
    assert main(["openset", *flags]) == 0
    run, results = noisy_sed.load(tmp_path), json.loads((tmp_path / "results.json").read_text())
    assert run.results.cost.dropna().to_dict() == results["cost"]
    assert run.dev_scores.selected.sum() == results["share"]["selected"]
    for _ in range(2):  # an earlier report is replaceable
        assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert f"<td>{results['cost']['selected']:.1f}</td>" in page
    assert re.findall("<figcaption>(.*?)<", page) == ["DET curves on dev", "DET curves of the detection protocol"]
