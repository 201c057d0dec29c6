from importlib.resources import files
from pathlib import Path

import pytest
import torch

from rsablate.config.composition import ConfigComposer
from rsablate.errors import UserError
from rsablate.runs.variant import build_variant

STUDY_ROW_COUNTS = {
    "kuang_ablation": 8,
    "kuang_per_class": 3,
    "kuang_attention": 5,
    "kuang_loss": 4,
    "kuang_models": 14,
    "cheng_ablation": 8,
    "cheng_models": 5,
    "cheng_rsod": 2,
}


@pytest.mark.parametrize(
    "name", ["遥感 数据 (1)", r"D:\data\new [v2]", "a,b=c", "100% ${x} {y}", "it's", "a\\${b\\"]
)
def test_paths_work_as_typed(compose_request, name):
    settings = compose_request("-m", "data=nwpu", f"data.root={name}", f"runs_dir={name}").common
    assert settings.data.root == Path(name)
    assert settings.runs_dir.name == Path(name).name
    assert compose_request("data=nwpu", f"roots.nwpu={name}").common.data.root == Path(name)


def test_paths_may_be_quoted_for_hydra_and_swept(compose_request, tmp_path):
    assert compose_request("data=yolo", "data.root='a b'").common.data.root == Path("a b")
    paths = [tmp_path, tmp_path / "${数据} [1]"]
    paths[1].mkdir()
    rows = compose_request("-m", "data=yolo", f"data.root={paths[0]},{paths[1]}").rows
    assert [row.runs[0].data.root for row in rows] == paths
    assert [row.values for row in rows] == [{"data.root": str(path)} for path in paths]


def test_chinese_values_need_no_quotes(compose_request):
    assert compose_request("data.class_names=[飞机,油罐 2,ship]").common.data.class_names == (
        "飞机",
        "油罐 2",
        "ship",
    )


def test_any_key_can_be_swept_and_seed_is_not_an_axis(compose_request):
    request = compose_request("-m", "recipe.lr=1e-3,0.01", "attention=se,ca", "seed=range(3)", "epochs=7")
    assert request.axes == ["recipe.lr", "attention"]
    assert [row.values for row in request.rows][1] == {"recipe.lr": 0.001, "attention": "ca"}
    assert [(run.seed, run.recipe.lr, run.epochs) for run in request.rows[3].runs] == [
        (s, 0.01, 7) for s in range(3)
    ]


def test_a_slot_on_the_command_line_overrides_the_preset(compose_request):
    choices = compose_request("preset=scs_yolo", "attention=se", "model=yolov7_tiny").common.choices
    assert (choices["attention"], choices["upsampler"], choices["box_loss"]) == ("se", "csc", "siou")


def test_the_demo_has_its_own_size_and_schedule_unless_overridden(compose_request):
    demo, real, overridden = (
        compose_request(*argv).common for argv in ([], ["data=nwpu"], ["image_size=128"])
    )
    assert (real.image_size, real.epochs) == (640, "auto")
    assert demo.image_size < overridden.image_size == 128
    assert demo.epochs < 20


def test_every_shipped_study_is_listed_here():
    assert {path.stem for path in Path(str(files("rsablate.sweeps"))).glob("*.yaml")} == set(STUDY_ROW_COUNTS)


@pytest.mark.parametrize(("name", "row_count"), STUDY_ROW_COUNTS.items())
def test_every_study_composes_and_builds_all_its_rows(compose_request, name, row_count):
    request = compose_request(f"sweep={name}")
    assert len(request.rows) == row_count
    expected = (300, 16, (8, 0, 2)) if name.startswith("kuang") else (200, 8, (7, 2, 1))
    for row in request.rows:
        run = row.runs[0]
        assert [run.seed for run in row.runs] == [0, 1, 2]
        assert (run.epochs, run.batch_size, run.data.ratios) == expected
        assert (run.image_size, run.recipe.optimizer, run.data.split) == (640, "sgd", "random")
        with torch.device("meta"):
            assert build_variant(run, list("abcd")).detector.head.num_classes == 4


def test_the_command_line_overrides_a_study(compose_request):
    request = compose_request(
        "sweep=kuang_ablation", "data=demo", "epochs=2", "seed=5", "box_loss=siou", "recipe=fast"
    )
    assert request.axes == ["attention", "upsampler"]
    [run] = request.rows[0].runs
    assert (run.epochs, run.seed, run.data.kind, run.recipe.optimizer) == (2, 5, "demo", "muon")


def test_each_dataset_of_a_study_has_its_own_root(compose_request):
    rows = compose_request("sweep=kuang_models", "roots.rsod=R", "roots.nwpu=N").rows
    assert {(row.values["data"], str(row.runs[0].data.root)) for row in rows} == {
        ("rsod", "R"),
        ("nwpu", "N"),
    }


def test_the_full_rows_of_the_ablations_are_the_presets(compose_plan):
    for study, other in (("kuang_ablation", "kuang_per_class"), ("cheng_ablation", "cheng_rsod")):
        grid, named = (
            compose_plan(f"sweep={name}", "data=demo", "seed=0").study.rows for name in (study, other)
        )
        assert (grid[0].runs, grid[-1].runs) == (named[0].runs, named[-1].runs)


def test_a_users_study_is_one_file_anywhere(compose_request, tmp_path):
    path = tmp_path / "sweeps" / "我的.yaml"
    path.parent.mkdir()
    text = (
        "settings:\n  recipe: {lr: 1e-3}\nrows:\n  基线: {}\n  Ours: {attention: se}\ngrid:\n  seed: [1, 2]\n"
    )
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    for argv in ([f"sweep={path}"], ["--config-dir", str(tmp_path), "sweep=我的"]):
        request = compose_request(*argv)
        assert [(row.label, row.runs[1].choices["attention"]) for row in request.rows] == [
            ("基线", "none"),
            ("Ours", "se"),
        ]
        assert request.common.recipe.lr == 0.001


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a study"),
        ("gird: {}", "gird"),
        ("grid: {attention: []}", "grid.attention"),
        ("grid: [", "not valid YAML"),
        ("rows: {A: {}, A: {attention: se}}", "duplicate key"),
        ("rows: {A: {seed: 1}}", "row 'A' sets seed"),
    ],
)
def test_invalid_study_error_names_the_file(compose_request, tmp_path, text, cause):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(UserError, match=f"(?s)custom.*{cause}"):
        compose_request(f"sweep={tmp_path / 'custom.yaml'}")


def test_the_command_line_overrides_a_row_and_a_row_overrides_the_settings(compose_request, tmp_path):
    (tmp_path / "study.yaml").write_text(
        "settings: {epochs: 3, batch_size: 3, preset: null, runs_dir: '数据 (1)', launcher: local}\n"
        "rows: {A: {}, B: {epochs: 4, batch_size: 4, data.class_names: [飞机, 'a,b']}}\n",
        encoding="utf-8",
    )
    request = compose_request(f"sweep={tmp_path / 'study.yaml'}", "batch_size=5", "hydra.launcher.n_jobs=3")
    assert [(row.runs[0].epochs, row.runs[0].batch_size) for row in request.rows] == [(3, 5), (4, 5)]
    assert request.rows[1].values == {"epochs": 4, "data.class_names": ["飞机", "a,b"]}
    assert (request.common.runs_dir.name, request.config.hydra.launcher.n_jobs) == ("数据 (1)", 3)


def test_glob_matches_public_options_only(compose_request):
    request = compose_request("-m", "attention=glob(cbam*)", "data=glob([nwpu,_*])")
    assert [row.values for row in request.rows] == [{"attention": "cbam"}, {"attention": "cbam49"}]
    assert request.common.data.kind == "nwpu"  # not `_base`


def test_add_force_and_delete_overrides_apply_to_every_row(compose_request):
    request = compose_request(
        *("-m", "attention=se,ca", "~attention.reduction", "++epochs=3", "+callbacks.x._target_=a.B"),
        *("+attention@callbacks.y=eca,simam", "+callbacks.x.seed=${seed}", "seed=1,2"),
    )
    assert request.axes == ["attention", "attention@callbacks.y"]
    run = request.rows[1].runs[1]
    assert (list(run.attention), run.epochs) == (["_target_"], 3)
    assert run.callbacks["x"] == {"_target_": "a.B", "seed": 2}
    assert run.callbacks["y"]["_target_"].endswith("SimAM")


def test_each_row_is_composed_once(compose_request, monkeypatch):
    compose, calls = ConfigComposer.compose_config, []
    monkeypatch.setattr(ConfigComposer, "compose_config", lambda *args: calls.append(args) or compose(*args))
    assert len(compose_request("-m", "attention=se,ca", "seed=range(5)").rows) == len(calls) == 2
