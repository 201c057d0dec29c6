"""GPU selection and memory planning, on a simulated driver. tests/gpu runs them on a real one."""

import subprocess

import pytest
import torch

from rsablate import doctor, train
from rsablate.errors import UserError
from rsablate.runs.variant import build_variant
from rsablate.studies.preflight import check_rows_fit
from rsablate.training import hardware
from rsablate.training.memory import GB, MemoryEstimate, estimate_memory

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture
def simulate_gpu(monkeypatch):
    def simulate(capability, architectures=CU126):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Test GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return simulate


@pytest.fixture
def simulate_cpu_only_torch(monkeypatch):
    def simulate(nvidia_smi_output):
        check_output = subprocess.check_output
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr(
            subprocess,
            "check_output",
            lambda args, **kwargs: (
                nvidia_smi_output if "nvidia-smi" in args else check_output(args, **kwargs)
            ),
        )

    return simulate


@pytest.mark.parametrize(
    ("capability", "architectures", "build"),
    [((6, 0), CU130, "cu126"), ((7, 0), CU130, "cu126"), ((12, 0), CU126, "cu130")],
)
def test_gpu_without_kernels_is_rejected_with_install_command(simulate_gpu, capability, architectures, build):
    simulate_gpu(capability, architectures)
    with pytest.raises(
        UserError, match=f"(?s)no kernels for Test GPU.*pip install .*/whl/{build}.*device=cpu"
    ):
        hardware.find_device("auto")
    assert hardware.find_device("cpu") == CPU


@pytest.mark.parametrize(
    ("capability", "architectures"), [((7, 5), CU130), ((8, 9), CU130), ((13, 0), CU130), ((6, 1), CU126)]
)
def test_gpu_with_compatible_kernels_is_selected(simulate_gpu, capability, architectures):
    simulate_gpu(capability, architectures)
    assert hardware.find_device("auto") == GPU


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_auto_precision_is_fp16_before_ampere(simulate_gpu, capability, expected):
    simulate_gpu(capability)
    assert hardware.select_precision("auto", GPU) == expected
    assert hardware.select_precision("fp32", GPU) == "fp32"
    assert hardware.select_scoring_precision("fp16", GPU) == "fp16"
    assert hardware.select_scoring_precision("bf16", GPU) == ("bf16" if expected == "bf16" else "fp32")
    assert hardware.select_scoring_precision("fp16", CPU) == "fp32"


def test_train_rejects_bf16_before_ampere(simulate_gpu, tiny_run, capsys):
    simulate_gpu((7, 5))
    with pytest.raises(SystemExit, match="2"):
        train.main([*tiny_run, "device=auto", "precision=bf16"])
    assert "Use precision=fp16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "build"),
    [
        ("NVIDIA GeForce RTX 4060, 8.9, 581.15\n", "cu130"),
        ("NVIDIA GeForce RTX 4060, 8.9, 560.94\n", "cu126"),
        ("Tesla P100-PCIE-16GB, 6.0, 580.65.06\n", "cu126"),
    ],
)
def test_install_command_suits_gpu_and_driver(simulate_cpu_only_torch, output, build):
    simulate_cpu_only_torch(output)
    assert hardware.explain_unused_gpu().endswith(f"/whl/{build}")


def test_train_and_doctor_report_cpu_only_torch_beside_gpu(simulate_cpu_only_torch, tiny_run, capsys):
    simulate_cpu_only_torch("NVIDIA GeForce RTX 4060, 8.9, 581.15\n")
    train.main([*tiny_run, "device=auto", "epochs=1"])
    assert "an NVIDIA GeForce RTX 4060, but torch" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="1"):
        doctor.main([*tiny_run, "device=cuda"])
    output = capsys.readouterr().out
    assert "PROBLEM: This machine has an NVIDIA GeForce RTX 4060" in output and "CPU-only build" in output


def test_doctor_prints_versions_precision_throughput_and_memory(tiny_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rsablate.runs.diagnostics.TIMED_SECONDS", 0)
    monkeypatch.setattr(hardware, "query_nvidia_gpus", list)
    doctor.main([*tiny_run, "precision=fp16"])
    output = capsys.readouterr().out
    values = {line[:15].strip(): line[15:] for line in output.splitlines()}
    assert values["Precision"] == "fp16 (precision=fp16)"
    assert float(values["Throughput"].split()[0].replace(",", "")) > 0
    assert float(values["Peak memory"].split()[0]) > 0.1
    assert torch.__version__ in values["torch build"]
    assert output.endswith("No problem found.\n") and not any(tmp_path.iterdir())


def test_memory_estimate_scales_with_pixels_and_precision(make_settings):
    variant = build_variant(make_settings("model=yolov8n"), list("abcdefghij"))
    state = {name: tensor.clone() for name, tensor in variant.detector.state_dict().items()}

    def estimate(image_size, precision):
        return estimate_memory(variant.detector, variant.criterion, image_size, precision, CPU)

    reference = estimate(160, "fp32")
    # Autograd saves 3.2 GB for 16 images of 640 px, which have the pixels of 256 of these.
    assert 3.2 * GB < 256 * reference.bytes_per_image < 6.4 * GB
    assert estimate(320, "fp32").bytes_per_image == pytest.approx(4 * reference.bytes_per_image, rel=0.02)
    assert 0.5 < estimate(160, "bf16").bytes_per_image / reference.bytes_per_image < 0.7
    torch.testing.assert_close(variant.detector.state_dict(), state, rtol=0, atol=0)


def test_plan_rejects_rows_that_do_not_fit_and_names_batch_size_that_does(make_settings):
    def make_rows(batch_size):
        settings = make_settings(f"batch_size={batch_size}")
        sizes = {"small": 0.1, "large": 0.5, "largest": 0.7}
        return [(name, settings, MemoryEstimate(1 * GB, size * GB)) for name, size in sizes.items()]

    with pytest.raises(UserError) as error:
        check_rows_fit(make_rows(16), 7 * GB, "Test GPU")
    _, large, largest, hint = str(error.value).splitlines()
    assert "large: batch_size=16 needs about 9.0 GB" in large and "batch_size=12 fits" in large
    assert "batch_size=8 fits" in largest and hint.startswith("Set batch_size=8")
    check_rows_fit(make_rows(8), 7 * GB, "Test GPU")
    with pytest.raises(UserError, match="no batch size fits"):
        check_rows_fit(make_rows(1), 1 * GB, "Test GPU")
