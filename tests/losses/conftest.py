from functools import partial
from importlib.resources import files

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from rsablate.assembly.detector import assemble_criterion
from rsablate.assembly.instantiation import instantiate_option
from rsablate.losses import Targets
from rsablate.models.heads import AnchorFreeHead, AnchorHead, DualHead
from rsablate.models.slots import resolve_options

CONF = files("rsablate.conf")
ANCHORS = {
    4: [[4, 5], [7, 6], [6, 11]],
    8: [[10, 13], [16, 30], [33, 23]],
    16: [[30, 61], [62, 45], [59, 119]],
    32: [[116, 90], [156, 198], [373, 326]],
}
# The number of boxes in each image, then any overrides of the defaults of `Scene`.
SCENES = {
    "sparse": {"box_counts": [3, 0, 7, 1]},
    "dense": {"box_counts": [0, 40, 25], "height": 64, "width": 64},
    "empty": {"box_counts": [0, 0]},
    "one box": {"box_counts": [1], "height": 64, "width": 64},
    "600 boxes": {"box_counts": [2, 600, 0], "height": 192, "width": 160},
    "one class": {"box_counts": [5, 9], "class_count": 1},
    "four levels": {"box_counts": [9, 12], "strides": (4, 8, 16, 32)},
    "two levels": {"box_counts": [9, 12], "strides": (8, 16)},
    "ties": {"box_counts": [12, 20], "ties": True},
}


def list_options(group):
    names = (path.name.removesuffix(".yaml") for path in (CONF / group).iterdir())
    return sorted(name for name in names if name[0] != "_" and name != "model_default")


def load_option(group, option):
    """Return the keys of an option's YAML file, with those of the files in its `defaults`."""
    config = yaml.safe_load((CONF / group / f"{option}.yaml").read_text(encoding="utf-8"))
    for base in config.pop("defaults", ["_self_"])[:-1]:
        config = load_option(group, base) | config
    return config


BOX_LOSSES = list_options("box_loss")


class Scene:
    """Random boxes, a head, and random maps of that head's shape. `assigner` is the model's own."""

    def __init__(
        self,
        assigner,
        box_counts,
        height=96,
        width=128,
        class_count=3,
        strides=(8, 16, 32),
        channels=16,
        ties=False,
        seed=0,
        dual_bins=None,
    ):
        torch.manual_seed(seed)
        self.assigner, self.class_count, self.strides, self.image_size = assigner, class_count, strides, width
        self.anchors = [ANCHORS[stride] for stride in strides]
        self.features = [
            torch.randn(len(box_counts), channels, height // stride, width // stride) for stride in strides
        ]
        if dual_bins is not None:
            self.head = DualHead([channels] * len(strides), strides, class_count, bins=dual_bins)
        elif assigner == "task_aligned":
            self.head = AnchorFreeHead([channels] * len(strides), strides, class_count)
        else:
            self.head = AnchorHead(
                [channels] * len(strides), strides, class_count, self.anchors, assigner == "simota"
            )
        self.maps = [torch.randn_like(level) * (0 if ties else 1) for level in self.head(self.features)]
        if dual_bins is False:
            for level in self.maps:
                level[:, :4] += 1.5
        elif assigner == "task_aligned":
            # Favour short distances, as a trained head does, so that predictions overlap small boxes too.
            for level in self.maps:
                level[:, :64] -= (torch.arange(64) % 16 * 0.7)[:, None, None]

        box_count, image_extent = sum(box_counts), torch.tensor([width, height])
        centres, half_sizes = torch.rand(box_count, 2) * image_extent, 2 * 25 ** torch.rand(box_count, 1)
        half_sizes = half_sizes * (0.6 + 0.8 * torch.rand(box_count, 2))
        self.boxes = torch.cat(
            ((centres - half_sizes).relu(), (centres + half_sizes).minimum(image_extent)), 1
        )
        self.labels = torch.randint(class_count, (box_count,))
        self.image_index = torch.arange(len(box_counts)).repeat_interleave(torch.tensor(box_counts))
        if ties:
            self.boxes[1::4] = self.boxes[::4]

    def build_targets(self, padding=0):
        box_count = len(self.boxes)
        padding = padding if box_count else max(padding, 1)
        columns = (self.boxes, self.labels, self.image_index, torch.ones(box_count, dtype=torch.bool))
        return Targets(*(torch.cat((part, part.new_zeros(padding, *part.shape[1:]))) for part in columns))

    def build_criterion(self, box_loss="ciou", small_box_side=0, slots=None, **options):
        """`box_loss` and the values of `slots` are option names or configs. `options` go to `model.loss`."""
        configs = {
            group: load_option(group, option) if isinstance(option, str) else option
            for group, option in {"box_loss": box_loss, **(slots or {})}.items()
        }
        anchor_free = {"box": 7.5, "cls": 0.5, "dfl": 1.5}
        anchor = {"assigner": self.assigner, "box": 0.05, "obj": 0.7, "cls": 0.3}
        settings = {
            **configs,
            "model": {
                "_target_": "rsablate.models.bases.yolov8",
                "loss": (anchor_free if self.assigner == "task_aligned" else anchor) | options,
            },
            "recipe": {"small_box_side": small_box_side},
            "image_size": self.image_size,
        }
        return assemble_criterion(OmegaConf.to_container(OmegaConf.create(settings), resolve=True), self.head)

    def compute_terms_and_gradients(self, loss):
        maps = [level.clone().requires_grad_() for level in self.maps]
        terms = loss(maps)
        return terms.detach(), torch.autograd.grad(terms.sum(), maps)


@pytest.fixture
def make_scene():
    return Scene


@pytest.fixture
def box_loss_configs():
    return {option: load_option("box_loss", option) for option in BOX_LOSSES}


@pytest.fixture
def build_box_loss():
    """Build a loss as a run does: from its YAML file and overrides, through its constructor."""

    def build(option, **overrides):
        scene = Scene("ratio", [0], height=32, width=640)
        return scene.build_criterion(load_option("box_loss", option) | overrides).box_loss

    return build


@pytest.fixture
def build_option():
    """Instantiate an option of `class_loss` or `assigner` from its YAML file and overrides."""

    def build(group, option, **overrides):
        return instantiate_option(
            resolve_options({group: load_option(group, option) | overrides}, [group])[group]
        )

    return build


@pytest.fixture(params=list_options("class_loss"))
def class_loss(request):
    return request.param


@pytest.fixture(params=["anchors", "bins", "dual bins", "dual distances"])
def make_head_scene(request):
    """Return a factory of scenes, for each type of head."""
    dual_bins = {"dual bins": True, "dual distances": False}.get(request.param)
    return partial(Scene, "ratio" if request.param == "anchors" else "task_aligned", dual_bins=dual_bins)


@pytest.fixture(params=SCENES)
def layout(request):
    return SCENES[request.param]


@pytest.fixture(params=["task_aligned", "ratio", "simota"])
def assigner(request):
    return request.param


@pytest.fixture(params=BOX_LOSSES)
def box_loss(request):
    return request.param
