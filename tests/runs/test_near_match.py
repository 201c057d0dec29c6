import json
import shutil

import pytest

from rsablate.data.dataset import load_dataset
from rsablate.runs import identity as identity_module
from rsablate.runs.identity import identify_dataset_run
from rsablate.runs.near_match import explain_near_matches

GATE = "from torch import nn\nclass Gate(nn.Identity):\n    scale = 1"


@pytest.fixture
def store_identity(store, make_result):
    def store_identity(identity):
        store.get_run_directory(identity.id).write_result(make_result(identity))
        return identity

    return store_identity


def test_differing_keys_are_listed_with_both_values(store, store_identity, make_identity):
    stored = store_identity(make_identity())
    expected_differences = {
        "epochs=3 recipe.augment.mixup=0.5": "epochs (stored 2, now 3); "
        "recipe.augment.mixup (stored 0.0, now 0.5)",
        "recipe.optimizer=sgd seed=1": "recipe.optimizer (stored muon, now sgd)",
        "attention=se": "attention (stored NoAttention, now SqueezeExcite)",
        "epochs=3 batch_size=2 image_size=96": None,
        "seed=1": None,
    }
    identities = [make_identity(*arguments.split()) for arguments in expected_differences]
    assert explain_near_matches(store, identities) == [
        text and f"The stored run {stored.run_id} differs in {text}."
        for text in expected_differences.values()
    ]
    assert explain_near_matches(store, [stored, identities[0]]) == [None, None]


def test_most_similar_run_of_the_same_seed_is_chosen(store, store_identity, make_identity):
    for arguments in ("epochs=3 seed=0", "epochs=3 seed=2", "epochs=3 batch_size=2 seed=1"):
        store_identity(make_identity(*arguments.split()))
    expected = store_identity(make_identity("epochs=3", "seed=1"))
    store.get_run_directory("damaged").path.mkdir()
    store.get_run_directory("damaged").result_file.write_text("{")
    assert expected.run_id in explain_near_matches(store, [make_identity("seed=1")])[0]


def test_data_code_and_revision_are_named(store, store_identity, make_identity, write_gate, monkeypatch):
    arguments = write_gate(GATE)
    store_identity(make_identity(*arguments))
    identities = [make_identity(*arguments, data_fingerprint="relabelled")]
    monkeypatch.setattr(identity_module, "TRAINING_REVISION", 99)
    identities.append(make_identity(*write_gate(GATE.replace("1", "2"))))
    data_message, code_message = explain_near_matches(store, identities)
    assert "differs in the training data" in data_message
    assert code_message.endswith("the revision of training (stored 1, now 99); your module's code.")


def test_format_1_run_with_the_same_settings_is_explained(store, make_settings, format_1_fixture):
    index = json.loads((format_1_fixture / "index.json").read_bytes())
    shutil.copytree(format_1_fixture / "runs", store.root)
    arguments = [*index["common_arguments"], *index["single_run_arguments"]["anchor_free"]]
    settings = make_settings(*arguments, f"data.root={format_1_fixture / 'data'}")
    [message] = explain_near_matches(store, [identify_dataset_run(settings, load_dataset(settings.data))])
    assert f"{index['run_ids']['anchor_free']} has the same settings, but is in run format 1" in message


def test_format_1_run_does_not_attribute_a_changed_val_label_to_training(
    store, make_settings, format_1_fixture, tmp_path
):
    index = json.loads((format_1_fixture / "index.json").read_bytes())
    shutil.copytree(format_1_fixture / "runs", store.root)
    root = shutil.copytree(format_1_fixture / "data", tmp_path / "corrected")
    (root / "labels" / "val" / "000.txt").write_text("0 0.5 0.5 0.3 0.3\n")
    arguments = [*index["common_arguments"], *index["single_run_arguments"]["anchor_free"]]
    settings = make_settings(*arguments, f"data.root={root}")
    [message] = explain_near_matches(store, [identify_dataset_run(settings, load_dataset(settings.data))])
    assert "differs in the data (" in message
