"""The HTML reports, as text and in a real browser."""

import html
import json
import re
import shutil
import subprocess
from datetime import date
from pathlib import Path

import pypdf
import pytest

import yolotiny
from tests.helpers import IMAGES, SHAPES, edited_shapes, flip_bit, rotate_names, write_coco
from tests.isolation import PREFIX, needs_namespace
from yolotiny.reporting.provenance import short_name

COCO = SHAPES / "instances.json"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
in_a_browser = pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
NAMES = [f"{'a very long name ' * 5 if place % 9 == 0 else ''}kind {place:02}" for place in range(80)]
# Added to a copy of the page, this writes down what is on the screen under each filter.
OBSERVER = """<script>
addEventListener("load", () => {
  const shown = (what, within = document) =>
    [...within.querySelectorAll(what)].filter(one => one.checkVisibility());
  const overlap = (a, b) => a.x < b.x + b.width - 1 && b.x < a.x + a.width - 1 && Math.abs(a.y - b.y) < a.height / 2;
  const overprints = scene => shown("text", scene).map(one => one.getBBox())
    .some((one, place, all) => all.slice(0, place).some(other => overlap(one, other)));
  const look = () => ({
    axes: shown(".chart").map(chart => [...chart.querySelectorAll("text")].filter(one => one.getBBox().width).length),
    first: shown(".scene").slice(0, 1)
      .flatMap(scene => [...scene.querySelectorAll("title")].map(one => one.textContent)),
    heading: shown("section h3")[0]?.innerText,
    overprints: shown(".scene").some(overprints),
    fits: document.documentElement.scrollWidth <= innerWidth,
  });
  const seen = {};
  for (const label of document.querySelectorAll("nav label")) {
    label.click();
    seen[label.innerText.trim()] = look();
  }
  document.querySelector("nav label").click();
  const scene = shown(".scene")[0];
  scene.click();
  document.body.innerText = JSON.stringify([seen, scene.offsetHeight / innerHeight]);
});
</script>"""


def chromium(page, *flags):
    usual = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={page.parent}"]
    return subprocess.run(
        [*PREFIX, BROWSER, *usual, *flags, page.as_uri()], capture_output=True, text=True, timeout=120
    )


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Reports on 80 classes. The first has only a false alarm, the second no mistake, and each other one a miss."""
    folder = tmp_path_factory.mktemp("many")
    boxes = [
        (image, class_id, [4 * class_id, 40 * (image % 5), 30, 30])
        for class_id in range(1, 80)
        for image in range(class_id % 12, 24, 2 + class_id % 5)
    ]
    truth = [(*box, 0) for box in boxes]
    missed = {class_id: (image, class_id, box) for image, class_id, box in boxes if class_id > 1}.values()
    perfect, data = write_coco(folder, truth, [(*box, 0.9) for box in boxes], range(24), NAMES)
    perfect = perfect.rename(folder / "perfect.json")
    found = [(*box, 0.9) for box in boxes if box not in missed] + [(3, 0, [5, 5, 20, 20], 0.8)]
    found, _ = write_coco(folder, truth, found, range(24), NAMES)
    data.write_text(re.sub(r', "width": 99, "height": 99', "", data.read_text()))
    for number, image in enumerate(IMAGES):
        shutil.copy(image, folder / f"im{number}.jpg")
    yolotiny.evaluate(found, data, report=folder / "eval.html")
    yolotiny.compare(perfect, found, data, report=folder / "compare.html")
    return folder


@pytest.fixture(scope="module")
def reports(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")

    def numbered(content):
        for category in content["categories"]:
            category["name"] = str(category["id"])

    _, data, _, images = edited_shapes(folder, numbered)
    yolotiny.freeze("demo", folder / "poor", onnx_only=True, labels=["<script>x", "b&b", "c"], masks="3,4,5;1,2,3")
    yolotiny.evaluate(folder / "poor", data, images=images, report=folder / "eval.html")
    yolotiny.compare(folder / "poor", bundle, data, images=images, report=folder / "compare.html")
    return folder


@pytest.mark.parametrize("name", ["eval", "compare"])
def test_a_report_is_self_contained_and_says_what_it_is_about(reports, name):
    page = (reports / f"{name}.html").read_text()
    assert ("<script" in page, "&lt;script&gt;x" in page, "&lt;text" in page) == (False, True, False)
    assert all(source.startswith(("data:image", "#")) for source in re.findall(r'(?:src|href)="([^"]*)', page))
    manifest = json.loads((reports / "poor/manifest.json").read_text())
    for fact in (
        manifest["sha256"],
        "hash model.onnx",
        "edited.json",
        str(date.today().year),
        "95% interval",
        "Signature",
    ):
        assert fact in page


def banner_of(page):
    tone, text = re.search(r'<header class="(\w*)">(.*)</header>', page.read_text(), re.DOTALL).groups()
    return tone, " ".join(re.sub("<.*?>", "", text).split())


def test_the_verdict_says_what_stands_against_signing(cli, own_bundle, tmp_path):
    def verdict(data):
        flags = ["--images", SHAPES / "images", "--report", tmp_path / "r.html", "--backend", "opencv"]
        return cli("eval", own_bundle, "--data", data, *flags).status, *banner_of(tmp_path / "r.html")

    assert verdict(edited_shapes(tmp_path, rotate_names)[1])[2].startswith("Verdict: the data does not fit.")
    flip_bit(own_bundle / "reference.npz")
    status, tone, text = verdict(COCO)
    assert (status, tone, text.startswith("Verdict: a check failed. AP50 1.000, AP 0.896")) == (1, "bad", True)


@pytest.mark.parametrize(
    ("flags", "status", "tone", "words"),
    [
        (["--threshold", 1], 0, "", "finds 0.0% of the true boxes"),
        (["--threshold", 1, "--min-recall", 0.5], 1, "bad", "Missed: recall 0.0000"),
        (["--min-recall", 0.5, "--min-ap50", 0.9], 0, "good", "Met: AP50 1.0000"),
        (["--nms", 0.3, "--max-boxes", 7, "--ap-cutoff", 0.05], 0, "", r"7 best .* score of 0\.05 .* NMS at 0\.3 "),
    ],
)
def test_the_banner_is_green_only_against_a_target(cli, bundle, tmp_path, flags, status, tone, words):
    result = cli("eval", bundle, "--data", COCO, "--report", tmp_path / "r.html", *flags)
    shown_tone, text = banner_of(tmp_path / "r.html")
    assert (result.status, shown_tone, "Left out: other light" in text) == (status, tone, True)
    assert re.search(words, text)


def test_a_model_without_a_mistake_has_no_worst_images(bundle, tmp_path):
    yolotiny.evaluate(bundle, COCO, report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert ("It makes no mistake" in page, "worst images" in page.lower(), '<g class="hit' in page) == (
        True,
        False,
        False,
    )


def test_files_of_one_name_are_told_apart_by_their_folders():
    paths = [Path(name) for name in ("/a/one/frames/1.jpg", "/a/two/frames/1.jpg", "/a/two/frames/2.jpg")]
    assert [short_name(path, paths) for path in paths] == ["one/frames/1.jpg", "two/frames/1.jpg", "2.jpg"]
    assert short_name(Path.home() / "bundle", [Path("/srv/bundle")]) == "bundle"


def test_stored_detections_without_images_still_get_a_report(tmp_path):
    (tmp_path / "r.json").write_text('[{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40], "score": 0.9}]')
    yolotiny.evaluate(tmp_path / "r.json", shutil.copy(COCO, tmp_path), report=tmp_path / "r.html")
    assert '<g class="false' in (tmp_path / "r.html").read_text()


@needs_namespace
@in_a_browser
@pytest.mark.parametrize(("name", "width"), [("eval", 500), ("compare", 1200)])
def test_in_a_browser_each_class_has_its_own_mistake_first(many, tmp_path, name, width):
    (tmp_path / "page.html").write_text((many / f"{name}.html").read_text() + OBSERVER)
    dom = chromium(tmp_path / "page.html", f"--window-size={width},900", "--dump-dom").stdout
    seen, enlarged = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (sorted(seen), enlarged) == (sorted(["All classes", *NAMES]), 1)
    assert all(one["fits"] and not one["overprints"] for one in seen.values())
    # Five ticks and a name on each axis.
    assert {count for one in seen.values() for count in one["axes"]} == {12}
    for label in NAMES[:1] + NAMES[2:]:
        assert all(label in title for title in seen[label]["first"])
        if name == "eval":
            assert seen[label]["first"][0].startswith("false" if label == NAMES[0] else "miss")
            assert re.fullmatch(rf"{label}: (0 of 0 missed, 1|1 of \d+ missed, 0) false", seen[label]["heading"])
        else:
            assert seen[label]["heading"].endswith("worse")
    assert seen[NAMES[1]]["first"] == []


@needs_namespace
@in_a_browser
@pytest.mark.parametrize(("name", "row"), [("eval", r"( [\d.]+| to){14}"), ("compare", r"( [-+\d.]+| to){13} \w+")])
def test_on_paper_every_class_has_every_column_whatever_the_filter(many, tmp_path, name, row):
    chosen = (many / f"{name}.html").read_text().replace('id="c5">', 'id="c5" checked>')
    (tmp_path / "page.html").write_text(chosen)
    chromium(tmp_path / "page.html", f"--print-to-pdf={tmp_path / 'page.pdf'}", "--no-pdf-header-footer")
    pages = pypdf.PdfReader(tmp_path / "page.pdf").pages
    text = " ".join(" ".join(page.extract_text() for page in pages).split())
    assert len(pages) <= 20
    assert all(re.search(rf"kind {place:02}{row}", text) for place in range(1, 80))
    assert len(re.findall(r"hit, [1-9]\d* missed", text)) > 3
