"""Saves and loads checkpoints. `checkpoints/step-N/` holds the model, the training state and a manifest."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import PreTrainedModel

from kanzoo.errors import KanzooError, summarize_error
from kanzoo.files import (
    compute_file_checksum,
    get_partial_path,
    remove_directory,
    remove_partial_directories,
    sync_file,
    write_directory_atomically,
)
from kanzoo.models.partial_weights import PARTIAL_WEIGHTS_FILE, PartialWeights
from kanzoo.tools.refit import copy_grids
from kanzoo.training.distributed import extract_local_state, merge_local_states

FORMAT_VERSION = 1
MANIFEST_FILE = "state.json"


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the run's complete checkpoint directories, oldest first."""
    return sorted(run_directory.glob("checkpoints/step-" + "[0-9]" * 9))


def save_checkpoint(
    run_directory: Path,
    accelerator: Accelerator,
    save_model: Callable[[Path], None],
    state: dict[str, Any],
    manifest: dict[str, Any],
) -> None:
    """Write a checkpoint atomically, adding the checksum of every file to `manifest`. Every process must call it.

    Under FSDP each process writes its shards of `state`. Otherwise the main process writes all of it.
    """
    final_directory = run_directory / "checkpoints" / f"step-{manifest['step']:09d}"
    with ExitStack() as stack:
        if accelerator.is_main_process:
            remove_partial_directories(final_directory.parent)
            stack.enter_context(write_directory_atomically(final_directory))
        accelerator.wait_for_everyone()
        directory = get_partial_path(final_directory)
        save_model(directory / "model")
        written_paths = []
        if accelerator.is_main_process or accelerator.is_fsdp2:
            state_name = f"state-{accelerator.process_index:05d}.pt" if accelerator.is_fsdp2 else "state.pt"
            state_path = directory / state_name
            # With a Python file object, a full disk raises OSError.
            with state_path.open("wb") as file:
                torch.save(extract_local_state(state), file)
            sync_file(state_path)
            written_paths.append(state_path)
        if accelerator.is_main_process:
            written_paths += [path for path in (directory / "model").rglob("*") if path.is_file()]
        checksums = gather_object(
            [(path.relative_to(directory).as_posix(), compute_file_checksum(path)) for path in written_paths]
        )
        if accelerator.is_main_process:
            full_manifest = {"format_version": FORMAT_VERSION, **manifest, "files": dict(checksums)}
            (directory / MANIFEST_FILE).write_text(json.dumps(full_manifest, indent=2))


def remove_old_checkpoints(run_directory: Path, keep_count: int) -> None:
    """Remove all checkpoints except the last `keep_count` and the one with the highest score."""
    checkpoints = list_checkpoints(run_directory)
    scores: dict[Path, list[float]] = {}
    for directory in checkpoints:
        with suppress(OSError, ValueError):
            if score := json.loads((directory / MANIFEST_FILE).read_text()).get("score"):
                scores[directory] = score
    best_directory = max(scores, key=lambda directory: scores[directory], default=None)
    for directory in checkpoints[:-keep_count]:
        if directory != best_directory:
            remove_directory(directory)


@dataclass(frozen=True)
class Checkpoint:
    """A verified checkpoint of `step`."""

    directory: Path
    step: int
    state_files: list[str]

    def load_weights(self, model: PreTrainedModel) -> None:
        """Copy the saved grids and weights into `model`, which supplies the parameters that the checkpoint omits."""
        model_directory = self.directory / "model"
        if (model_directory / PARTIAL_WEIGHTS_FILE).is_file():
            saved_model = PartialWeights.read(model_directory).build_model(model, type(model))
        else:
            saved_model = type(model).from_pretrained(model_directory)
        try:
            copy_grids(saved_model, model)
            model.load_state_dict(saved_model.state_dict())
        except (AttributeError, RuntimeError) as error:
            raise KanzooError(
                f"Cannot resume: the weights in {self.directory} do not fit the model that the settings "
                "describe. Restore the run's model.pretrained, or start a new run."
            ) from error

    def load_state(self) -> dict[str, Any]:
        """Return the unsharded training state, for any number of processes that wrote it."""
        states = [torch.load(self.directory / name, "cpu", weights_only=True) for name in self.state_files]
        return merge_local_states(states)


def find_latest_checkpoint(run_directory: Path, identity: dict[str, Any]) -> Checkpoint | None:
    """Return the run's latest checkpoint, if any. Raise if it fails its checksums or does not match `identity`."""
    checkpoints = list_checkpoints(run_directory)
    if not checkpoints:
        return None
    directory = checkpoints[-1]
    manifest = _read_verified_manifest(directory, has_earlier_checkpoint=len(checkpoints) > 1)
    check_identity(manifest["identity"], identity)
    state_files = sorted(name for name in manifest["files"] if name.startswith("state"))
    return Checkpoint(directory, manifest["step"], state_files)


def check_identity(saved_identity: dict[str, Any], identity: dict[str, Any]) -> None:
    """Raise if a saved value differs from the current one. Keys that were added since the save are not compared."""
    for name, saved in saved_identity.items():
        # Earlier releases saved the pretrained model's path, which changes when a project moves.
        if name != "model.pretrained" and identity.get(name) != saved:
            raise KanzooError(
                f"Cannot resume: {name} is not what the run was trained with (then {saved}, now {identity.get(name)}). "
                "Restore it, or start a new run."
            )


def _read_verified_manifest(directory: Path, has_earlier_checkpoint: bool) -> dict[str, Any]:
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_text())
        if manifest["format_version"] <= FORMAT_VERSION:
            for name, expected_checksum in manifest["files"].items():
                if compute_file_checksum(directory / name) != expected_checksum:
                    raise ValueError(f"{name} has changed")
            return {key: manifest[key] for key in ("step", "identity", "files")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fallback = "the one before it" if has_earlier_checkpoint else "the start"
        raise KanzooError(
            f"The checkpoint {directory} is damaged ({summarize_error(error)}). Delete it to resume from {fallback}."
        ) from error
    raise KanzooError(
        f"The checkpoint {directory} is in format {manifest['format_version']}, and this kanzoo reads up to "
        f"{FORMAT_VERSION}: upgrade kanzoo."
    )
