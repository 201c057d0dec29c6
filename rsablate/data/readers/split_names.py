"""The split, and the subset of it, that a directory name, file name or YAML key denotes."""

import re
from functools import lru_cache

SPLITS = ("train", "val", "test")
SCORED_SPLITS = ("val", "test")
# Readers also return two provisional splits, which `merging` resolves:
# "trainval" applies to an image that is in no other split, and "holdout" if there is no val or test split.
SPLIT_PRECEDENCE = {"train": 0, "val": 1, "test": 2, "trainval": 3, "holdout": 3, None: 4}
SPLIT_PATTERN = re.compile(
    r"(?:(?P<trainval>train(?:ing)?val(?:id|idation)?|训练验证)"
    r"|(?P<train>train(?:ing)?|训练)"
    r"|(?P<val>val(?:id|idation)?|验证)"
    r"|(?P<test>test(?:ing|dev)?|测试)"
    r"|(?P<holdout>eval(?:uation)?|dev|holdout|heldout))"
    r"(?:set|data|images?|imgs?|labels?|list|集)?"
)
# Scene classes that may name a directory inside any split.
RAILWAY_CLASS_PATTERN = re.compile(r"train[-_ ]?(station|yard|track|depot)s?(?![a-z])", re.IGNORECASE)
# SAR releases divide their images by these scene types, in files and directories that name no split.
SCENE_SUBSETS = {"inshore", "offshore"}
# Words that describe the type of a file, and so distinguish no subset or version of a dataset.
GENERIC_WORD_PATTERN = re.compile(
    r"(jpeg|all)?(images?|imgs?)|labels?(txt)?|annotations?|annfiles|instances|xml|json|txt|all|set|data|list"
)


def list_words(path: str) -> list[str]:
    """Return the lowercase runs of letters in `path`. Latin and other letters form separate words."""
    return re.findall(r"[a-z]+|[^\W\d_a-z]+", path.lower())


def match_split(word: str) -> str | None:
    """Return the split that the entire `word` names, in any letter case."""
    match = SPLIT_PATTERN.fullmatch(word.lower())
    return match.lastgroup if match else None


@lru_cache(maxsize=4096)
def locate_split(path: str) -> tuple[str | None, str]:
    """Return the split that `path` names, and `path` up to the last component that names it."""
    components = path.replace("\\", "/").split("/")
    holdout: tuple[str | None, str] = (None, "")
    for index in reversed(range(len(components))):
        split, prefix = _infer_component_split(components[index]), "/".join(components[: index + 1])
        if split == "holdout":
            holdout = (split, prefix)
        elif split:
            return split, prefix
    return holdout


def infer_split(path: str) -> str | None:
    """Return the last split named in `path`, as in `valid/images`, `train2017` or `JPEGImages-test`."""
    return locate_split(path)[0]


def compare_splits(first: str | None, second: str | None) -> int:
    """Return 2 if the splits are equal, 1 if one contains the other, 0 if one is None, and otherwise -1."""
    if first is None or second is None:
        return 0
    if first == second:
        return 2
    if "holdout" in (first, second):
        return -1 if "train" in (first, second) else 0
    return 1 if "trainval" in (first, second) and "test" not in (first, second) else -1


@lru_cache(maxsize=4096)
def list_qualifiers(path: str) -> tuple[str, ...]:
    """Return the words of `path` that name neither a split nor a file type, such as "inshore"."""
    words = list_words(path)
    return tuple(word for word in words if not match_split(word) and not GENERIC_WORD_PATTERN.fullmatch(word))


def derive_subset_name(path: str, superset_path: str) -> str:
    """Return the qualifiers that only `path` has, joined by underscores; empty if there is none."""
    common_words = list_qualifiers(superset_path)
    return "_".join(dict.fromkeys(word for word in list_qualifiers(path) if word not in common_words))


def _infer_component_split(component: str) -> str | None:
    component = RAILWAY_CLASS_PATTERN.sub("_", component)
    camel_case_words = re.findall("[A-Z][a-z]+", component)
    splits = set(map(match_split, list_words(component))) - {None} or set(map(match_split, camel_case_words))
    if splits & {"train", "trainval"}:
        if "test" in splits:  # such as train_test2017.json, which has every image
            return None
        return "trainval" if splits & {"val", "trainval"} else "train"
    return next((split for split in ("test", "val", "holdout") if split in splits), None)
