import pytest
import torch

from rsablate.assembly.detector import assemble_detector
from rsablate.evaluation import speed
from rsablate.files import write_json
from rsablate.runs.latency import format_device_name, measure_missing_latencies
from rsablate.runs.latency_records import Timing, find_timing, hash_architecture, write_timing
from rsablate.runs.study import Row, Study


@pytest.fixture
def build_result(make_identity, make_result):
    defaults = {
        "class_names": ["a", "b"],
        "metrics": dict.fromkeys(["precision", "recall", "map50", "map", "confidence"], 0.5),
        "protocol": {"confidence_rule": "", "max_detections": 100},
    }
    return lambda *arguments, **fields: make_result(make_identity(*arguments), **defaults | fields)


@pytest.fixture
def timed_rounds(monkeypatch):
    """The timer of each measured round, in order. The rounds are shortened to one frame."""
    timers, measure_round = [], speed.FrameTimer.measure_round

    def record_round(timer, seconds, min_frame_count):
        if seconds == speed.ROUND_SECONDS:
            timers.append(timer)
        return measure_round(timer, 0, 1)

    monkeypatch.setattr(speed.FrameTimer, "measure_round", record_round)
    return timers


def store_run(directory, result):
    directory.path.mkdir(parents=True)
    detector = assemble_detector(result.settings | {"seed": 0}, result.num_classes)
    torch.save(detector.state_dict(), directory.weights_file)
    directory.write_result(result)


def measure_runs(store, *run_ids):
    rows = [Row(values={"row": run_id}, runs={0: run_id}) for run_id in run_ids]
    measure_missing_latencies(store, Study(name="study", command="", axes=["row"], rows=rows), "cpu")


def test_only_inference_settings_change_the_architecture_key(build_result):
    baseline = build_result()
    arguments = "seed=1 box_loss=siou recipe.lr=1 model.loss.box=1 model.nms_iou=0.1 attention_stages=[3]"
    assert hash_architecture(build_result(*arguments.split())) == hash_architecture(baseline)
    changes = ["attention=se", "attention=se attention_stages=[4]", "image_size=96", "model.neck_depth=2"]
    results = [baseline, build_result(num_classes=3), *(build_result(*change.split()) for change in changes)]
    assert len(set(map(hash_architecture, results))) == len(results)


def test_rows_are_timed_together_and_never_mixed_with_an_earlier_timing(store, build_result, timed_rounds):
    ciou, siou, se = build_result(), build_result("box_loss=siou"), build_result("attention=se")
    store_run(store.get_run_directory("ciou"), ciou)
    store.get_run_directory("siou").write_result(siou)
    store_run(store.get_run_directory("se"), se)
    name, cached = format_device_name(torch.device("cpu")), {"fps": [0.5], "fps_with_nms": [0.25]}
    write_timing(store, Timing(device=name, speeds={hash_architecture(ciou): cached}))
    measure_runs(store, "unfinished", "ciou", "siou")
    assert timed_rounds == []

    measure_runs(store, "ciou", "siou", "se")
    first, second = dict.fromkeys(timed_rounds)
    assert timed_rounds == [first, second, second, first] * (speed.ROUND_COUNT // 2)
    timing = find_timing(store, [ciou, siou, se])
    assert (timing.device, timing.get_speeds(ciou)) == (name, timing.get_speeds(siou))
    for speeds in map(timing.get_speeds, (ciou, se)):
        assert len(speeds.fps) == speed.ROUND_COUNT
        assert all(fps > with_nms > 0 for fps, with_nms in zip(speeds.fps, speeds.fps_with_nms, strict=True))

    timed_rounds.clear()
    measure_runs(store, "ciou", "siou", "se")
    measure_runs(store, "se")
    assert timed_rounds == []


def test_run_that_cannot_be_built_is_logged_and_the_others_are_timed_once(
    store, build_result, timed_rounds, caplog
):
    invalid, valid = build_result(), build_result()
    invalid.settings["attention"] = {"_target_": "deleted_module.Attention"}
    store.get_run_directory("invalid").write_result(invalid)
    write_json(store.get_run_directory("damaged").result_file, {})
    store_run(store.get_run_directory("valid"), valid)
    for _ in range(2):
        measure_runs(store, "invalid", "damaged", "valid")
    assert str(store.get_run_directory("invalid").path) in caplog.text
    assert "deleted_module" in caplog.text
    assert list(find_timing(store, [invalid, valid]).speeds) == [hash_architecture(valid)]
    assert len(timed_rounds) == speed.ROUND_COUNT
