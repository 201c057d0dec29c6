import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from rsablate import score, train
from rsablate.config.composition import compose_config
from rsablate.data.demo import CLASS_NAMES, write_scenes
from rsablate.evaluation.inference import Inference
from rsablate.files import compute_file_digest, read_json
from rsablate.runs.load import open_run
from rsablate.scoring import scorer
from rsablate.scoring.class_matching import match_classes
from rsablate.scoring.scorer import ClassMappedInference
from rsablate.scoring.settings import ScoreSettings
from rsablate.scoring.target import resolve_target

NARROW_MODEL = ("model.widths=[8,16,16,32,32]", "model.neck_widths=[16,32,32]", "model.depths=[1,1,1,1]")
FOG_ONLY = ("robustness=true", "strengths.low_light=[]", "strengths.rain=[]", "strengths.occlusion=[]")


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_data):
    """Two rows of two seeds. Each scene gets a box of nearly its own size, so that mAP50 is above 0."""
    root = tmp_path_factory.mktemp("评分 [1]")
    data = shutil.copytree(tiny_data, root / "scenes")
    for path in data.glob("labels/*/*.txt"):
        path.write_text(f"{path.read_text()}{int(path.stem) % 3} 0.5 0.5 0.9 0.9\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rsablate.studies.execution.measure_missing_latencies", lambda *_: None)
        patch.setattr("rsablate.reporting.build._write_figures", lambda *_: [])
        train.main(
            [
                *("-m", "attention=none,se", "seed=0,1", "data=yolo", f"data.root={data}", *NARROW_MODEL),
                "evaluation.min_score=0",
                *("image_size=64", "batch_size=4", "epochs=1", "device=cpu", "precision=fp32", "threads=1"),
                *(f"runs_dir={root / 'runs'}", f"reports_dir={root / 'reports'}"),
            ]
        )
    results = {path.parent: read_json(path) for path in root.glob("runs/*/result.json")}
    run = max(results, key=lambda path: results[path]["metrics"]["map50"])
    assert results[run]["metrics"]["map50"] > 0
    [report] = (root / "reports").iterdir()
    return SimpleNamespace(data=data, runs=root / "runs", run=run, results=results, report=report)


@pytest.fixture
def run_score(study, tmp_path, capsys):
    def run(*argv, source=(f"run={study.run}",)):
        capsys.readouterr()
        score.main([*source, *argv, f"reports_dir={tmp_path / 'reports'}", "device=cpu", "json=true"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def get_error_output(run_score, capsys, tmp_path):
    def run(*argv, **source):
        with pytest.raises(SystemExit, match="2"):
            run_score(*argv, **source)
        assert not (tmp_path / "reports").exists()
        return capsys.readouterr().err

    return run


@pytest.fixture
def data_copy(study, tmp_path):
    return shutil.copytree(study.data, tmp_path / "other")


@pytest.fixture
def moved_root(study, tmp_path):
    yield study.data.rename(tmp_path / "new location")
    (tmp_path / "new location").rename(study.data)


def set_class_names(root, names):
    content = yaml.safe_load((root / "data.yaml").read_bytes()) | {"names": names}
    (root / "data.yaml").write_text(yaml.safe_dump(content), encoding="utf-8")


def read_report_file(output, name):
    return Path(output["folder"], name).read_text(encoding="utf-8-sig")


def test_default_split_reproduces_stored_metrics_and_does_not_modify_the_run(study, run_score):
    before = {path: compute_file_digest(path) for path in study.run.iterdir()}
    output = run_score()
    assert output["runs"][0]["metrics"] == pytest.approx(study.results[study.run]["metrics"])
    assert output["datasets"][0]["held_out"] is True and output["datasets"][0]["notes"] == []
    assert {path: compute_file_digest(path) for path in study.run.iterdir()} == before


def test_caption_states_the_rule_that_chose_the_confidence(study, run_score):
    rule = study.results[study.run]["protocol"]["confidence_rule"]
    assert f"stored with the run, which was {rule}" in read_report_file(run_score(), "table.md")


def test_all_of_the_training_dataset_is_not_another_version(study, run_score):
    output = run_score("data=yolo", f"data.root={study.data}", "split=all")
    assert len(output["datasets"][0]["trained_on"]) == 12 and output["runs"][0]["protocol"]["images"] == 4
    assert output["datasets"][0]["is_training_dataset"]
    assert "another version" not in read_report_file(output, "table.md")


def test_root_and_annotations_of_a_data_option_are_kept(run_score, data_copy, tmp_path):
    (data_copy / "data.yaml").rename(data_copy / "first.yaml")
    (data_copy / "second.yaml").write_text("names: [other]")
    (tmp_path / "data").mkdir()
    option = {"defaults": ["yolo", "_self_"], "root": str(data_copy), "annotations": "first.yaml"}
    (tmp_path / "data/mine.yaml").write_text(yaml.safe_dump(option))
    assert run_score("--config-dir", str(tmp_path), "data=mine")["datasets"][0]["root"] == str(data_copy)


def test_truncated_cache_files_are_rebuilt(run_score, monkeypatch, tmp_path):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    expected = run_score()
    paths = [path for name in ("scores", "signatures", "copies") for path in tmp_path.glob(f"cache/{name}/*")]
    assert {path.parent.name for path in paths} == {"scores", "signatures", "copies"}
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])
    assert run_score() == expected


def test_train_split_is_flagged_in_every_format(run_score):
    output = run_score("split=train")
    assert len(output["datasets"][0]["trained_on"]) == 12 and output["runs"][0]["protocol"]["images"] == 12
    for file_name in ("table.md", "table.csv", "table.tex", "report.html"):
        assert "not held out" in read_report_file(output, file_name)


def test_renamed_resized_jpeg_of_a_training_image_is_detected(run_score, data_copy):
    image = Image.open(data_copy / "images/train/003.png")
    image.resize((image.width * 3 // 2,) * 2).save(data_copy / "images/val/new.jpg", quality=80)
    shutil.copy(data_copy / "labels/train/003.txt", data_copy / "labels/val/new.txt")
    assert run_score("data=yolo", f"data.root={data_copy}")["datasets"][0]["trained_on"] == [
        "images/val/new.jpg"
    ]


def test_moved_dataset_requires_data_root_and_is_recognized(run_score, get_error_output, moved_root):
    assert "data.root=DIR" in get_error_output()
    assert run_score(f"data.root={moved_root}")["datasets"][0]["is_training_dataset"]


def test_changed_dataset_is_reported(run_score, data_copy):
    (data_copy / "labels/val/000.txt").write_text("")
    output = run_score(f"data.root={data_copy}")
    assert "have changed since training" in read_report_file(output, "table.md")
    assert output["datasets"][0]["is_training_dataset"] is False


def test_training_images_are_known_without_the_training_data(get_error_output, moved_root, tmp_path):
    write_scenes(tmp_path / "test only", {"test": 3})  # the first scenes of any first split are identical
    assert "all 3 images" in get_error_output("data=yolo", f"data.root={tmp_path / 'test only'}")


def test_classes_match_by_name_in_any_order_or_case(study, run_score, data_copy):
    set_class_names(data_copy, [name.upper() for name in reversed(CLASS_NAMES)])
    for path in data_copy.glob("labels/*/*.txt"):
        lines = path.read_text().splitlines()
        path.write_text("".join(f"{len(CLASS_NAMES) - 1 - int(line[0])}{line[1:]}\n" for line in lines))
    per_class = run_score("data=yolo", f"data.root={data_copy}")["runs"][0]["per_class"]
    for name, stored in study.results[study.run]["per_class"].items():
        assert per_class[name.upper()] == pytest.approx(stored)


def test_unmatched_classes_are_rejected_until_mapped_and_then_reported(
    run_score, get_error_output, data_copy
):
    first, second, *rest = CLASS_NAMES
    set_class_names(data_copy, ["飞机", "=dock", *rest])
    other = ("data=yolo", f"data.root={data_copy}")
    assert f"run: {first}, {second}\n  Only in the dataset: 飞机, =dock" in get_error_output(*other)
    output = run_score(*other, f"rename=[{first}:飞机]", "classes=shared")
    assert list(output["runs"][0]["per_class"]) == ["飞机", *rest]
    swapped = run_score(*other, f"rename=[{second}:飞机]", "classes=shared")
    assert swapped["runs"][0]["per_class"] != output["runs"][0]["per_class"]  # not read from the cache
    for expected in (f"{first} as 飞机", "not scored: =dock", f"dropped: {second}"):
        assert expected in read_report_file(output, "table.md")


def test_merged_classes_take_the_higher_score(study):
    run, images = open_run(study.run), torch.rand(1, 3, 64, 64)
    first, second, _, last = run.class_names
    mapping = match_classes(run.class_names, [last, "both"], {first: "both", second: "both"}, "shared")
    _, unmapped = Inference(run.detector, "fp32")(images)
    _, merged = ClassMappedInference(run.detector, "fp32", run.class_names, mapping)(images)
    assert torch.equal(merged, torch.stack([unmapped[..., 3], unmapped[..., :2].amax(-1)], -1))


def test_report_has_one_row_per_variant_and_overwrites_no_other_report(study, run_score, monkeypatch):
    source = (f"report={study.report}", f"runs_dir={study.runs}")
    output = run_score(*FOG_ONLY, "strengths.fog=[0.1,3]", source=source)
    table = pd.read_csv(f"{output['folder']}/table.csv").set_index("label")
    assert list(table.index) == ["No attention", "SE"]
    for label, row in table.iterrows():
        seed_metrics = [run["metrics"] for run in output["runs"] if run["label"] == label]
        means = [(metrics["map50_fog_0.1"] + metrics["map50_fog_3"]) / 2 for metrics in seed_metrics]
        assert (row["map50_corrupted_mean"], row["map50_corrupted_sd"]) == pytest.approx(
            (fmean(means), stdev(means))
        )
    assert any(run["metrics"]["map50_fog_3"] != run["metrics"]["map50"] for run in output["runs"])
    assert "simulated" in read_report_file(output, "table.tex") and "conditions.png" in read_report_file(
        output, "report.html"
    )

    monkeypatch.setattr("rsablate.scoring.scorer.evaluate_views", None)  # all scores are cached
    assert run_score(source=source)["folder"] != output["folder"]


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["split=test"], "Valid choices: train, val, all"),
        (["report=elsewhere"], "either run=DIR"),
        (["classes=[zebra]"], "'zebra'"),
        (["rename=[a,b]"], "rename="),
        (["strengths.rain=[1.5]"], "strengths.rain=1.5"),
        (["image_size=100"], "multiple of 32"),
        ([*FOG_ONLY, "strengths.fog=[]"], "at least one strength"),
    ],
)
def test_invalid_keys_are_named_in_the_error(get_error_output, argv, expected):
    assert expected in get_error_output(*argv)


def test_invalid_report_or_runs_dir_gives_a_hint(study, get_error_output, tmp_path):
    assert study.report.name in get_error_output(source=[f"report={study.report.parent}"])
    assert "Set runs_dir" in get_error_output(source=[f"report={study.report}", f"runs_dir={tmp_path}"])


def test_help_imports_no_heavy_module():
    command = [sys.executable, "-X", "importtime", "-m", "rsablate.score", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "robustness" in process.stdout and not loaded & {"torch", "pandas", "hydra"}


def test_class_list_selects_a_subset_in_dataset_order():
    mapping = match_classes(["a", "b", "c"], ["C", "B", "A", "d"], {}, ["a", "c"])
    assert list(mapping.sources.items()) == [("C", ["c"]), ("A", ["a"])]
    assert (mapping.unscored_dataset_classes, mapping.unused_run_classes) == (["B", "d"], ["b"])


def test_cache_key_covers_revisions_image_size_and_stored_confidence(study, monkeypatch, tmp_path):
    monkeypatch.setenv("RSABLATE_CACHE", str(tmp_path / "cache"))
    run = shutil.copytree(study.run, tmp_path / "runs" / study.run.name)
    config = compose_config("score")
    config |= {
        "run": run,
        "device": "cpu",
        "strengths": {"fog": 1, "low_light": [], "rain": [], "occlusion": []},
    }
    target = resolve_target([run], ScoreSettings.model_validate(config))

    def score_and_count_cache_files(**overrides):
        scores = scorer.score_runs([run], target, ScoreSettings.model_validate(config | overrides))
        return scores[run][None], len(list(tmp_path.glob("cache/scores/*.json")))

    assert score_and_count_cache_files(robustness=True)[1] == 2
    monkeypatch.setattr(scorer, "CORRUPTION_REVISION", -1)
    assert score_and_count_cache_files(robustness=True)[1] == 3
    monkeypatch.setattr(scorer, "EVALUATOR_REVISION", -1)
    assert score_and_count_cache_files()[1] == 4
    assert score_and_count_cache_files(image_size=96)[0]["protocol"]["image_size"] == 96
    result = read_json(run / "result.json")
    result.pop("checksum")
    result["metrics"]["confidence"] = 0.125
    (run / "result.json").write_text(json.dumps(result))
    assert score_and_count_cache_files()[0]["metrics"]["confidence"] == 0.125


def test_protocol_and_subsets_reach_the_table(study, run_score):
    data = ("data=yolo", f"data.root={study.data}")
    plain, output = run_score(*data), run_score(*data, "protocol=voc07", "++data.subsets={first:'*000*'}")
    assert output["runs"][0]["protocol"]["name"] == "voc07" and "map50@first" in output["runs"][0]["metrics"]
    assert "VOC 2007" in read_report_file(output, "table.md") and "COCO AP" in read_report_file(
        plain, "table.md"
    )
    assert "mAP50 first" in read_report_file(output, "table.md")


def test_code_changed_since_training_is_stated_in_the_report(run_score, monkeypatch):
    assert "has changed since training" not in read_report_file(run_score(), "table.md")
    monkeypatch.setattr("rsablate.runs.load.hash_inference_code", lambda _settings: "edited")
    output = run_score()
    for name in ("table.md", "table.csv", "table.tex"):
        assert "has changed since training" in read_report_file(output, name)
