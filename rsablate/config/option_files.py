"""The Hydra config source of a --config-dir directory."""

import codecs
import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rsablate.config.overrides import CLASS_LIST_KEY, LITERAL_KEY
from rsablate.errors import UserError
from rsablate.yaml_files import load_yaml

HEADER_LENGTH = 512  # as in Hydra's file source
GLOBAL_TEXT_KEY = re.compile(f"{LITERAL_KEY.pattern}|{CLASS_LIST_KEY.pattern}")
DATA_TEXT_KEY = re.compile(r"root|annotations|label_folder|class_names|keep_classes")


class UserConfigSource(FileConfigSource):
    """Reads a user's option files with `load_yaml`, as every other YAML file of theirs."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            raise ConfigLoadError(f"Config not found: {path}")
        try:
            header = self._get_header_dict(_read_header_text(path))
            text_keys: re.Pattern[str] | None
            if header["package"] == "_global_":
                text_keys = GLOBAL_TEXT_KEY
            else:
                text_keys = DATA_TEXT_KEY if config_path.startswith("data/") else None
            content = load_yaml(path, text_keys=text_keys)
            if not isinstance(content, dict | list | None):
                raise ValueError("it is not a mapping of keys to values")
            config = OmegaConf.create({} if content is None else content)
        except (ValueError, OmegaConfBaseException) as error:
            raise UserError(f"{path} is not a valid option: {str(error).splitlines()[0]}") from error
        return ConfigResult(self.provider, self.full_path(), config, header)


def _read_header_text(path: Path) -> str:
    """Return the start of the file, in the encoding that the YAML parser selects by the byte order mark."""
    with path.open("rb") as file:
        start = file.read(HEADER_LENGTH)
    is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return start.decode("utf-16" if is_utf_16 else "utf-8-sig", errors="replace")
