import pytest

from rsablate.studies.plan import compute_auto_epochs


@pytest.mark.parametrize(
    ("view_count", "epochs"), [(1, 300), (520, 300), (749, 260), (5862, 90), (11_725, 60), (10**6, 20)]
)
def test_larger_datasets_get_fewer_epochs(view_count, epochs):
    assert compute_auto_epochs(view_count) == epochs


def test_auto_is_the_same_run_as_its_number(compose_plan, tiny_run):
    automatic, explicit = (compose_plan(*tiny_run, f"epochs={epochs}").jobs[0] for epochs in ("auto", 300))
    assert (automatic.settings.epochs, automatic.id) == (300, explicit.id)


def test_tiles_count_but_never_give_rows_different_epoch_counts(compose_plan, tiny_run, monkeypatch):
    monkeypatch.setattr("rsablate.studies.plan.AUTO_EPOCHS_SCALE", 700)

    def list_epoch_counts(tile_sizes):
        plan = compose_plan("-m", *tiny_run, "epochs=auto", f"data.tile_size={tile_sizes}")
        return [job.settings.epochs for job in plan.jobs]

    assert list_epoch_counts("64")[0] < list_epoch_counts("null")[0] == 200
    assert list_epoch_counts("null,64") == [200, 200]
