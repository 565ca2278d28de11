"""Downloads from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from harness import BadInput, cache_folder, clamp_hub_timeouts


def download_dataset_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    options: dict[str, Any] = {"repo_type": "dataset", "cache_dir": cache_folder("downloads")}
    if isinstance(cached := try_to_load_from_cache(repository, name, **options), str):
        return Path(cached)
    clamp_hub_timeouts()
    try:
        return Path(hf_hub_download(repository, name, **options))
    except Exception as error:
        raise BadInput(
            f"could not download {repository} from the Hugging Face hub "
            f"({type(error).__name__}); set 'root' to a directory with a local copy"
        ) from error
